"""Stages that give images their size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchwire.native.jit import Ints, Records
from batchwire.native.refs import MAX_PIXELS
from batchwire.pixels import edits, viewport
from batchwire.schema import Size, Spec
from batchwire.stages.base import Keys
from batchwire.stages.images import Geometry, PerChannel

_FILTERS = {"bilinear": viewport.BILINEAR, "bicubic": viewport.BICUBIC}


class _Resampling(Geometry):
    resizes = True

    def __init__(self, interpolation: Any, antialias: bool, keys: Keys, **shown: object) -> None:
        name = getattr(interpolation, "value", interpolation)  # torchvision's InterpolationMode
        super().__init__(keys, **shown, interpolation=None if name == "bilinear" else name)
        if antialias is not True:
            raise self._check.refusal("antialias", "True (resizing is always antialiased)", antialias)
        self._filter = _FILTERS[self._check.choice("interpolation", interpolation, _FILTERS)]


class RandomResizedCrop(_Resampling):
    """Crops a random part of each image and resizes it: `[C, H, W]` becomes `[C, *size]`.

    Args:
        size: One side, or `(height, width)`.
        scale: The least and the most of the image's area to keep.
        ratio: The least and the most width over height of the crop.
        interpolation: `"bilinear"` or `"bicubic"`, antialiased.

    >>> RandomResizedCrop(224, scale=(0.25, 1.0))
    RandomResizedCrop(size=224, scale=(0.25, 1.0), ratio=(0.75, 1.333))
    """

    random = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool = True,
        *,
        keys: Keys = None,
    ) -> None:
        self._target = self._check.size("size", size)
        self._scale, self._ratio = self._check.range("scale", scale), self._check.positive_range("ratio", ratio)
        if self._scale[1] == 0:
            raise self._check.refusal("scale", "above 0 at its most", scale)
        rounded = tuple(round(bound, 3) for bound in self._ratio)
        super().__init__(interpolation, antialias, keys, size=size, scale=self._scale, ratio=rounded)

    def output(self, spec: Spec) -> Spec:
        return spec.sized(self._target)

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        edits.random_resized_crop(viewports, rng_key, positions, self._target, self._scale, self._ratio, self._filter)


class Resize(_Resampling):
    """Resizes each image.

    Args:
        size: `(height, width)`; or one number for the shorter side, keeping the aspect; or `None`.
        interpolation: `"bilinear"` or `"bicubic"`, antialiased.
        max_size: With one number as `size`, a limit on the longer side. With `None`, the longer side itself.

    >>> Resize((32, 48))
    Resize(size=(32, 48))
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool = True,
        *,
        keys: Keys = None,
    ) -> None:
        super().__init__(interpolation, antialias, keys, size=size, max_size=max_size)
        if size is None and max_size is None:
            raise self._check.refusal("size", "one side or (height, width), unless max_size is given", size)
        height, width = (0, 0) if size is None else self._check.size("size", size)
        self.fits_any_size = size is not None and np.size(size) == 2
        self._target = height, width if self.fits_any_size else 0  # No width: the first is the shorter side.
        if max_size is not None and self._target[1]:
            raise self._check.refusal("max_size", "None when size is (height, width)", max_size)
        self._max_size = 0 if max_size is None else self._check.integer("max_size", max_size, height + 1)

    def output(self, spec: Spec) -> Spec:
        if self._target[1]:
            return spec.sized(self._target)
        if spec.varies:
            return replace(spec, extent=None)
        return spec.sized(edits.resized(*spec.size, self._target, self._max_size))

    def covers(self, size: Size) -> bool:
        """Whether every image comes out at least this large."""
        height, width = self._target
        return not self._max_size and height >= size[0] and (width or height) >= size[1]

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        edits.resize(viewports, self._target, self._max_size, self._filter)


class ScaleJitter(_Resampling):
    """Resizes each image, keeping its aspect, to a random multiple of the size at which it just fits `target_size`.

    The results differ in size, so `RandomCrop(size, pad_if_needed=True)` or `PadToLargest` comes after it.

    Args:
        target_size: One side, or `(width, height)`, in torchvision's order.
        scale_range: The least and the most of the multiple.
        interpolation: `"bilinear"` or `"bicubic"`, antialiased.

    >>> ScaleJitter((1024, 1024))
    ScaleJitter(target_size=(1024, 1024), scale_range=(0.1, 2.0))
    """

    random = True

    def __init__(
        self,
        target_size: int | Sequence[int],
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: Any = "bilinear",
        antialias: bool = True,
        *,
        keys: Keys = None,
    ) -> None:
        width, height = self._check.size("target_size", target_size)
        self._bounds, self._scale = (height, width), self._check.positive_range("scale_range", scale_range)
        if self._scale[1] > math.sqrt(MAX_PIXELS / (height * width)):
            raise self._check.refusal("scale_range", f"so low that images keep to {MAX_PIXELS:,} pixels", scale_range)
        super().__init__(interpolation, antialias, keys, target_size=target_size, scale_range=self._scale)

    def output(self, spec: Spec) -> Spec:
        return spec.sized(None)

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        edits.scale_jitter(viewports, rng_key, positions, self._bounds, self._scale, self._filter)


class Letterbox(_Resampling):
    """Resizes each image to just fit `size`, keeping its aspect, and centres it: `[C, H, W]` becomes `[C, *size]`.

    Args:
        size: One side, or `(height, width)`.
        fill: The colour of the bars: one value, or one per channel.
        interpolation: `"bilinear"` or `"bicubic"`, antialiased.
        mask_fill: The bars of masks.

    >>> Letterbox(640, fill=114)
    Letterbox(size=640, fill=114)
    """

    def __init__(
        self,
        size: int | Sequence[int],
        fill: PerChannel = 0,
        interpolation: Any = "bilinear",
        *,
        mask_fill: int = 0,
        keys: Keys = None,
    ) -> None:
        super().__init__(interpolation, True, keys, size=size, fill=fill)
        self._target = self._check.size("size", size)
        self._set_fills(fill, mask_fill)

    def output(self, spec: Spec) -> Spec:
        return spec.sized(self._target)

    def pads(self, spec: Spec) -> bool:
        return True

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        edits.fit(viewports, self._target, self._filter)
        edits.center_crop(viewports, self._target)


class CenterCrop(Geometry):
    """Keeps the middle of each image: `[C, H, W]` becomes `[C, *size]`. A smaller image is padded with 0.

    Args:
        size: One side, or `(height, width)`.
        resize: First does `Resize(resize)`. `CenterCrop(224, resize=256)` is the usual evaluation crop.

    >>> CenterCrop(224, resize=256)
    CenterCrop(size=224, resize=256)
    """

    def __init__(
        self, size: int | Sequence[int], resize: int | Sequence[int] | None = None, *, keys: Keys = None
    ) -> None:
        super().__init__(keys, size=size, resize=resize)
        self._target = self._check.size("size", size)
        if resize is not None:
            self._check.size("resize", resize)
        self._resize = None if resize is None else Resize(resize)
        self.resizes = resize is not None

    def output(self, spec: Spec) -> Spec:
        return spec.sized(self._target)

    def pads(self, spec: Spec) -> bool:
        if self._resize is not None:
            if self._resize.covers(self._target):
                return False
            spec = self._resize.output(spec)
        return spec.varies or spec.size[0] < self._target[0] or spec.size[1] < self._target[1]

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        if self._resize is not None:
            self._resize.edit(viewports, rng_key, positions)
        edits.center_crop(viewports, self._target)
