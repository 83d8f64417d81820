"""A transform that normalises images."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from batchwire.dtypes import DTypeLike, as_dtype
from batchwire.errors import SchemaError
from batchwire.ffcv.chain import Call, Chain
from batchwire.ffcv.pipeline.operation import Operation
from batchwire.schema import Spec
from batchwire.stages.conversion import Affine, Normalize
from batchwire.stages.images import PerChannel, per_channel


@dataclass(eq=False)
class NormalizeImage(Operation):
    """Computes `(x - mean) / std` for each channel, with `mean` and `std` on the 0..255 scale, as dtype `type`.

    Wherever it stands, it runs after the transfer to an accelerator, so that uint8 crosses the bus.
    """

    mean: PerChannel | np.ndarray
    std: PerChannel | np.ndarray
    type: DTypeLike

    def _extend(self, chain: Chain) -> None:
        stage = Normalize255(np.ravel(self.mean).tolist(), np.ravel(self.std).tolist(), self.type, keys=[chain.key])
        if chain.changed_by:
            channels_at = 3 if chain.memory_format is None else 1
            chain.add_call(Call("NormalizeImage", functools.partial(_normalize, stage, channels_at)))
        else:
            chain.add_stage(stage)
            chain.dtype = as_dtype(self.type)


class Normalize255(Normalize):
    @property
    def name(self) -> str:
        return "NormalizeImage"

    def sees_vector(self, stored: Spec) -> bool:
        return False

    def affine(self, spec: Spec) -> Affine:
        mean, std = per_channel("mean", self._mean, spec), per_channel("std", self._std, spec)
        return Affine(self._result, tuple(1 / s for s in std), tuple(-m / s for m, s in zip(mean, std, strict=True)))


def _normalize(stage: Normalize255, channels_at: int, batch: torch.Tensor) -> torch.Tensor:
    if batch.ndim != 4:
        raise SchemaError(f"it needs images, not samples of shape {list(batch.shape[1:])}")
    images = batch.movedim(channels_at, 1)
    return stage.affine(Spec("image", images.dtype, tuple(images.shape[1:])))(images).movedim(1, channels_at)
