"""Lays several tensors out in one buffer of bytes, so that they travel as one message."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

_ALIGNMENT = 16  # complex128, the widest dtype


class Run(NamedTuple):
    """Tensors of one dtype, shape and op. They lie side by side, so one call copies or reduces them all."""

    members: list[int]
    dtype: torch.dtype
    shape: tuple[int, ...]
    op: str
    start: int
    stop: int

    def block(self, buffer: torch.Tensor) -> torch.Tensor:
        """Views bytes of shape `[..., nbytes]` as this run's tensors, of shape `[..., members, *shape]`."""
        shape = (*buffer.shape[:-1], len(self.members), *self.shape)
        if self.start == self.stop:  # An empty buffer may have strides that `view` refuses.
            return buffer.new_empty(shape, dtype=self.dtype)
        return buffer[..., self.start : self.stop].view(self.dtype).view(shape)


class Bundle:
    """Says where each tensor lies in the buffer. It is made from each one's dtype, shape and op, and holds no data."""

    @classmethod
    def of(cls, tensors: Iterable[torch.Tensor]) -> "Bundle":
        return cls((tensor.dtype, tensor.shape, "") for tensor in tensors)

    def __init__(self, specs: Iterable[tuple[torch.dtype, tuple[int, ...], str]]) -> None:
        alike: dict[tuple[torch.dtype, tuple[int, ...], str], list[int]] = {}
        for index, spec in enumerate(specs):
            alike.setdefault(spec, []).append(index)
        bundled = [index for members in alike.values() for index in members]
        self._places = sorted(range(len(bundled)), key=bundled.__getitem__)
        self.runs: list[Run] = []
        self.spans = [(0, 0)] * len(bundled)
        """The first byte of each tensor, and the one after its last."""
        self.nbytes = 0
        for (dtype, shape, op), members in alike.items():
            stop = self.nbytes
            for index in members:
                start, stop = stop, stop + math.prod(shape) * dtype.itemsize
                self.spans[index] = start, stop
            self.runs.append(Run(members, dtype, shape, op, self.nbytes, stop))
            self.nbytes = stop + -stop % _ALIGNMENT

    def write(self, tensors: Sequence[torch.Tensor], buffer: torch.Tensor) -> None:
        """Copies tensors from any device into the buffer."""
        self.fill([run.block(buffer) for run in self.runs], [tensor.to(buffer.device) for tensor in tensors])

    def fill(self, blocks: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> None:
        """Copies the tensors into one block for each run."""
        for run, block in zip(self.runs, blocks, strict=True):
            torch.stack([tensors[index] for index in run.members], out=block)

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """Views bytes of shape `[..., nbytes]` as the tensors, each of shape `[..., *shape]`."""
        return self._in_order([run.block(buffer).unbind(buffer.ndim - 1) for run in self.runs])

    def copies(self, blocks: Iterable[torch.Tensor], dim: int = 0) -> list[torch.Tensor]:
        """Returns tensors with storage of their own, from one block for each run that has its members along `dim`."""
        unbind_copy: Any = torch.unbind_copy  # torch's stub says that it returns None
        return self._in_order([unbind_copy(block, dim) for block in blocks])

    def _in_order(self, by_run: Iterable[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
        bundled = list(itertools.chain.from_iterable(by_run))
        return [bundled[place] for place in self._places]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor's memory holds exactly its values, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Views a plain tensor's memory. A bare `view` refuses 0-d tensors, and some that have one element."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
