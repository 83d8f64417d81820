"""Stages that change values and dtypes, but not where pixels are."""

import functools
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
import torch

from batchwire.dtypes import FULL_SCALE, DTypeLike, as_dtype, dtype_name
from batchwire.errors import PlanError
from batchwire.schema import Spec
from batchwire.stages.base import Keys, Stage
from batchwire.stages.images import PerChannel, per_channel


@dataclass(frozen=True)
class Affine:
    """`value * scale + shift`, by channel, as `dtype`. Kernels and torch compute it to the same bits."""

    dtype: torch.dtype
    scale: tuple[float, ...] = (1.0,)
    shift: tuple[float, ...] = (0.0,)

    def then(self, other: "Affine") -> "Affine":
        scale, shift = (
            np.multiply(self.scale, other.scale),
            np.multiply(self.shift, other.scale) + other.shift,
        )
        return Affine(other.dtype, tuple(scale.tolist()), tuple(shift.tolist()))

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        if set(self.scale) == {1.0} and set(self.shift) == {0.0}:
            return batch.to(self.dtype)
        working = torch.float64 if self.dtype == torch.float64 else torch.float32
        scale, shift = (_constant(values, working, batch.device) for values in (self.scale, self.shift))
        return (batch.to(working) * scale + shift).to(self.dtype)


@functools.lru_cache(maxsize=64)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Cached, because making a tensor on an accelerator waits for it."""
    with torch.inference_mode(False):
        constant = torch.tensor(values, dtype=dtype, device=device)
        return constant.view(()) if len(values) == 1 else constant.view(-1, 1, 1)


class Conversion(Stage):
    """Maps each value alone, so that it can be fused into a kernel or run after the transfer."""

    works_on = frozenset()
    images_only: ClassVar[bool] = True
    """Whether a plain array that `keys=` names is taken for an image."""
    on_host = False
    """Whether it must run before the transfer."""

    @abstractmethod
    def affine(self, spec: Spec) -> Affine: ...

    def output(self, spec: Spec) -> Spec:
        return replace(spec, dtype=self.affine(spec).dtype)

    def _dtype(self, spelling: DTypeLike) -> torch.dtype:
        try:
            return as_dtype(spelling)
        except TypeError as error:
            raise PlanError(f"{type(self).__name__}: {error}") from None


class Normalize(Conversion):
    """Computes `(x - mean) / std` for each channel. uint8 and uint16 pixels are scaled to 0..1 first.

    Args:
        mean: One value, or one per channel.
        std: Likewise.
        dtype: The result's floating dtype. Half precision is computed in float32 and rounded once.
        on: With `"auto"` it runs after the transfer to an accelerator, so that uint8 crosses the bus.
            With `"host"` it runs on the CPU, fused with the resize.

    >>> Normalize(0.5, 0.25, dtype="bfloat16")
    Normalize(mean=(0.5,), std=(0.25,), dtype=torch.bfloat16)
    """

    def __init__(
        self,
        mean: PerChannel,
        std: PerChannel,
        dtype: DTypeLike = torch.float32,
        *,
        on: Literal["auto", "host"] = "auto",
        keys: Keys = None,
    ) -> None:
        self._mean, self._std = self._check.numbers("mean", mean), self._check.numbers("std", std)
        self._result = self._dtype(dtype)
        super().__init__(keys, mean=self._mean, std=self._std, dtype=self._result)
        if 0 in self._std:
            raise self._check.refusal("std", "other than 0", std)
        if not self._result.is_floating_point:
            raise self._check.refusal("dtype", "a floating dtype", dtype)
        if on not in ("auto", "host"):
            raise self._check.refusal("on", '"auto" or "host"', on)
        self.on_host = on == "host"

    def affine(self, spec: Spec) -> Affine:
        if spec.dtype not in FULL_SCALE and not spec.dtype.is_floating_point:
            raise PlanError(f"is {dtype_name(spec.dtype)}, whose range is unknown. Keep it uint8 or floating")
        full, most = FULL_SCALE.get(spec.dtype, 1), max(self._mean)
        if full > 1 and most > 1:
            raise PlanError(f"is scaled to 0..1 first, but the mean is {most:g}. Divide mean and std by {full}")
        mean, std = per_channel("mean", self._mean, spec), per_channel("std", self._std, spec)
        shift = tuple(-m / s for m, s in zip(mean, std, strict=True))
        return Affine(self._result, tuple(1 / (full * s) for s in std), shift)


class Convert(Conversion):
    """Casts to another dtype, as `Tensor.to` does.

    Args:
        dtype: In any spelling: `torch.int64`, `np.int64` or `"int64"`.
        keys: The keys to cast, of any kind. By default, every image.
        scale: Whether to map uint8 or uint16 values to 0..1.

    >>> Convert("float32", scale=True)
    Convert(dtype=torch.float32, scale=True)
    """

    images_only = False

    def __init__(self, dtype: DTypeLike, keys: Keys = None, scale: bool = False) -> None:
        self._result, self._scale = self._dtype(dtype), scale
        super().__init__(keys, dtype=self._result, scale=scale or None)
        if scale and not self._result.is_floating_point:
            raise self._check.refusal("dtype", "a floating dtype when scale=True", dtype)

    def affine(self, spec: Spec) -> Affine:
        if spec.dtype.is_complex and not self._result.is_complex:
            raise PlanError("is complex, so it would lose its imaginary part. Choose a complex dtype")
        if not self._scale or spec.dtype.is_floating_point:
            return Affine(self._result)
        if spec.dtype not in FULL_SCALE:
            raise PlanError(f"is {dtype_name(spec.dtype)}, but scale=True maps uint8 and uint16 only. Leave scale out")
        return Affine(self._result, (1 / FULL_SCALE[spec.dtype],))
