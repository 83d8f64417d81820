"""Transforms that change a batch's device, order of dimensions or dtype."""

import functools
from dataclasses import dataclass

import torch

from batchwire import stages
from batchwire.dtypes import DTypeLike, as_dtype
from batchwire.errors import PlanError, SchemaError
from batchwire.ffcv.chain import Call, Chain
from batchwire.ffcv.pipeline.operation import Operation
from batchwire.loading.arguments import as_device


class ToTensor(Operation):
    """Changes nothing: a batch holds tensors with or without it."""

    def _extend(self, chain: Chain) -> None:
        pass


@dataclass(eq=False)
class ToDevice(Operation):
    """Names the device of the whole batch. The loader overlaps the copy with training, whatever `non_blocking` is."""

    device: torch.device | str | int
    non_blocking: bool = True

    def _extend(self, chain: Chain) -> None:
        chain.device = as_device(self.device)


@dataclass(eq=False)
class ToTorchImage(Operation):
    """Makes `[B, H, W, C]` into `[B, C, H, W]`.

    Args:
        channels_last: Whether the result has the memory format `torch.channels_last`, or is contiguous.
        convert_back_int16: Whether int16 is taken for the bits of float16.
    """

    channels_last: bool = True
    convert_back_int16: bool = True

    def _extend(self, chain: Chain) -> None:
        if chain.memory_format is not None:
            raise PlanError("the pipeline has it twice. Leave one out")
        chain.memory_format = torch.channels_last if self.channels_last else torch.contiguous_format
        halves = self.convert_back_int16 and (chain.dtype == torch.int16 or bool(chain.changed_by))
        function = functools.partial(_to_torch_image, chain.memory_format, halves)
        if halves and not chain.changed_by:
            chain.add_call(Call("ToTorchImage", function))
        else:
            chain.add_reshape("ToTorchImage", function)


def _to_torch_image(memory_format: torch.memory_format, halves: bool, batch: torch.Tensor) -> torch.Tensor:
    if batch.ndim != 4:
        raise SchemaError(f"it needs samples of shape [H, W, C], not {list(batch.shape[1:])}")
    if halves and batch.dtype == torch.int16:
        batch = batch.view(torch.float16)
    return batch.permute(0, 3, 1, 2).contiguous(memory_format=memory_format)


@dataclass(eq=False)
class Convert(Operation):
    """Casts to `target_dtype`, which is NumPy's or torch's."""

    target_dtype: DTypeLike

    def _extend(self, chain: Chain) -> None:
        dtype = as_dtype(self.target_dtype)
        if chain.changed_by:
            chain.add_call(Call("Convert", functools.partial(torch.Tensor.to, dtype=dtype)))
        else:
            chain.add_stage(stages.Convert(dtype, keys=[chain.key]))
            chain.dtype = dtype


@dataclass(eq=False)
class View(Operation):
    """Takes the same bits for `target_dtype`, as `Tensor.view` does."""

    target_dtype: DTypeLike

    def _extend(self, chain: Chain) -> None:
        chain.add_call(Call("View", functools.partial(torch.Tensor.view, dtype=as_dtype(self.target_dtype))))
