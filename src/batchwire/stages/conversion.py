"""Stages that change values and dtypes, but not where pixels are."""

import functools
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from batchwire.dtypes import FULL_SCALE, DTypeLike, as_dtype, dtype_name
from batchwire.errors import PlanError
from batchwire.fields.table import field_of, layout_of
from batchwire.schema import Spec
from batchwire.stages.base import Keys, Stage
from batchwire.stages.images import PerChannel, as_image, can_be_image, is_image, per_channel


@dataclass(frozen=True)
class Affine:
    """`value * scale + shift`, by channel, as `dtype`. Kernels and torch compute it to the same bits."""

    dtype: torch.dtype
    scale: tuple[float, ...] = (1.0,)
    shift: tuple[float, ...] = (0.0,)

    def then(self, other: "Affine") -> "Affine":
        """The one conversion that equals this one and then `other`."""
        scale, shift = np.multiply(self.scale, other.scale), np.multiply(self.shift, other.scale) + other.shift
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Standardized(Affine):
    """`(value - mean) / std` along the last sides of a vector. No kernel runs it, so `scale` and `shift` are unused.

    The mean is subtracted first, since a scale and a shift would lose the digits of values that lie close together.
    """

    mean: np.ndarray
    std: np.ndarray
    _tensors: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = field(default_factory=dict)

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        working, device = torch.float64 if 8 in (batch.itemsize, self.dtype.itemsize) else torch.float32, batch.device
        if (working, device) not in self._tensors:  # They are kept, since making one on an accelerator waits for it.
            with torch.inference_mode(False):
                tensors = [torch.tensor(array, dtype=working, device=device) for array in (self.mean, self.std)]
            self._tensors[working, device] = tensors
        mean, std = self._tensors[working, device]
        return ((batch.to(working) - mean) / std).to(self.dtype)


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

    If `keys=` names arrays or ragged keys that are no images, it does so for each of their numbers, unscaled.
    `Dataset.stats` gives the mean and the std. Padding keeps its value.

    Args:
        mean: One value, or one per channel. For vectors, any shape that broadcasts to a value's last sides.
        std: Likewise. A number of a vector whose std is 0 never varies, and is only centred.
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
        self._arrays = {"mean": self._array("mean", mean), "std": self._array("std", std)}
        self._mean, self._std = (tuple(array.ravel().tolist()) for array in self._arrays.values())
        self._result = self._dtype(dtype)
        super().__init__(keys, mean=self._mean, std=self._std, dtype=self._result)
        if 0 in self._std and keys is None:
            raise self._check.refusal("std", "other than 0", std)
        if not self._result.is_floating_point:
            raise self._check.refusal("dtype", "a floating dtype", dtype)
        self.on_host = self._check.choice("on", on, ("auto", "host")) == "host"

    def _array(self, name: str, value: Any) -> np.ndarray:
        nested = value.tolist() if hasattr(value, "tolist") else value
        shaped = np.array(nested, object) if isinstance(nested, list | tuple) else np.empty(())
        if shaped.ndim > 1:
            return np.reshape(self._check.numbers(name, shaped.ravel()), shaped.shape)
        numbers = np.array(self._check.numbers(name, value))
        return numbers.reshape(()) if len(numbers) == 1 else numbers

    def sees_vector(self, stored: Spec) -> bool:
        """Whether a key that `keys=` names is taken for numbers. A uint8 array is an image if the mean suits one."""
        layout = layout_of(stored)
        if layout.has_size or not layout.is_tensor or field_of(stored).follows_image:
            return False
        if not can_be_image(stored):
            return True
        by_channel = all(_is_by_channel(array, as_image(stored).channels) for array in self._arrays.values())
        return not by_channel and all(_broadcasts(array, stored.dims) for array in self._arrays.values())

    def affine(self, spec: Spec) -> Affine:
        return self._of_image(spec) if is_image(spec) else self._of_vector(spec)

    def _of_vector(self, spec: Spec) -> Affine:
        if spec.dtype.is_complex:
            raise PlanError(f"is {spec}, but only real numbers can be normalised. Leave it out")
        arrays = dict(self._arrays)
        for name, array in arrays.items():
            if spec.meaning in ("image", "video") and len(spec.dims) > 2 and array.ndim == 1:
                arrays[name] = array.reshape(-1, 1, 1)  # torchvision's floats have their channels before their sides.
            if not _broadcasts(arrays[name], spec.dims):
                raise PlanError(
                    f"is {spec}, but {name} has shape {list(array.shape)}, which does not broadcast to its last sides. "
                    'Give one value, or what dataset.stats gives for this key, such as stats["mean"]'
                )
        return Standardized(self._result, mean=arrays["mean"], std=np.where(arrays["std"] == 0, 1, arrays["std"]))

    def _of_image(self, spec: Spec) -> Affine:
        for name, array in self._arrays.items():
            if array.ndim > 1 and not _is_by_channel(array, len(array)):
                raise PlanError(f"is an image, but {name} has shape {list(array.shape)}. Give a value for each channel")
        if 0 in self._std:
            raise PlanError("is an image, for which std must be other than 0")
        if spec.dtype not in FULL_SCALE and not spec.dtype.is_floating_point:
            raise PlanError(f"is {dtype_name(spec.dtype)}, whose range is unknown. Keep it uint8 or floating")
        full, most = FULL_SCALE.get(spec.dtype, 1), max(self._mean)
        if full > 1 and most > 1:
            raise PlanError(f"is scaled to 0..1 first, but the mean is {most:g}. Divide mean and std by {full}")
        mean, std = per_channel("mean", self._mean, spec), per_channel("std", self._std, spec)
        shift = tuple(-m / s for m, s in zip(mean, std, strict=True))
        return Affine(self._result, tuple(1 / (full * s) for s in std), shift)


def _is_by_channel(array: np.ndarray, channels: int) -> bool:
    return array.shape in ((), (1, 1, 1), (channels,), (channels, 1, 1))


def _broadcasts(array: np.ndarray, dims: tuple[int, ...]) -> bool:
    last = zip(reversed(array.shape), reversed(dims), strict=False)
    return array.ndim <= len(dims) and all(given in (1, side) for given, side in last)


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
