"""Stages that paint over a rectangle of each image. Masks and boxes stay as they are."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from batchwire.arguments import Range
from batchwire.errors import PlanError
from batchwire.native.float_formats import narrow
from batchwire.native.jit import Floats, Ints, Records, brief_kernel, kernel
from batchwire.native.targets import elements_of
from batchwire.pixels import viewport
from batchwire.pixels.render import Finish
from batchwire.pixels.viewport import X, Y
from batchwire.rng import below, uniform
from batchwire.schema import Size, Spec
from batchwire.stages.base import Keys
from batchwire.stages.images import Geometry, PerChannel

_TRIES = 10
_FIRST_NOISE_DRAW = 3 + 2 * _TRIES


class _Erasing(Geometry):
    random = True
    erases = True
    moves = False


class Cutout(_Erasing):
    """Paints a rectangle at a random place, wholly inside each image.

    Args:
        size: One side, or `(height, width)`.
        fill: Its colour: one value, or one per channel. After `Normalize`, 0 is the mean colour.

    >>> Cutout(8)
    Cutout(size=8, fill=0)
    """

    def __init__(self, size: int | Sequence[int], fill: PerChannel = 0, *, keys: Keys = None) -> None:
        super().__init__(keys, size=size, fill=fill)
        self._hole = self._check.size("size", size)
        self.fill = self._check.numbers("fill", fill)

    def output(self, spec: Spec) -> Spec:
        if not spec.varies and (spec.size[0] < self._hole[0] or spec.size[1] < self._hole[1]):
            raise PlanError("is {}x{}, which the cutout does not fit in. Lower its size".format(*spec.size))
        return spec

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        _cutout(viewports, rng_key, positions, self._hole)


@brief_kernel
def _cutout(viewports: Records, rng_key: int, positions: Ints, size: Size) -> None:
    for i in range(len(viewports)):
        for dimension in range(2):
            axis = viewports[i, dimension]
            if axis["size"] < size[dimension]:
                raise ValueError("the cutout does not fit in the image. Put it after a crop, or lower its size")
            begin = below(rng_key, positions[i], dimension, axis["size"] - size[dimension] + 1)
            viewport.erase(axis, begin, size[dimension])


class RandomErasing(_Erasing):
    """With probability `p`, paints a rectangle of random size at a random place in each image.

    Args:
        scale: The least and the most of the image's area to erase.
        ratio: The least and the most height over width of the rectangle.
        value: Its colour: one value, or one per channel. After `Normalize`, 0 is the mean colour, and `"random"`
            is standard normal noise.

    >>> RandomErasing(0.25, value="random")
    RandomErasing(p=0.25, scale=(0.02, 0.33), ratio=(0.3, 3.3), value='random')
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: PerChannel | Literal["random"] = 0,
        *,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys, p=p, scale=scale, ratio=ratio, value=value)
        self._p = self._check.number("p", p)
        self._scale, self._ratio = self._check.range("scale", scale, 0, 1), self._check.positive_range("ratio", ratio)
        self.noise = isinstance(value, str) and value == "random"
        self.fill = self._check.numbers("value", 0 if self.noise else value)

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        _erase(viewports, rng_key, positions, self._p, self._scale, self._ratio)


@brief_kernel
def _erase(viewports: Records, rng_key: int, positions: Ints, p: float, scale: Range, ratio: Range) -> None:
    for i in range(len(viewports)):
        down, across, position = viewports[i, Y], viewports[i, X], positions[i]
        if uniform(rng_key, position, 2) >= p:
            continue
        for attempt in range(_TRIES):
            share = scale[0] + (scale[1] - scale[0]) * uniform(rng_key, position, 3 + 2 * attempt)
            aspect = ratio[0] * (ratio[1] / ratio[0]) ** uniform(rng_key, position, 4 + 2 * attempt)
            area = share * down["size"] * across["size"]
            height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if height < down["size"] and width < across["size"]:
                viewport.erase(down, below(rng_key, position, 0, down["size"] - height + 1), height)
                viewport.erase(across, below(rng_key, position, 1, across["size"] - width + 1), width)
                break


@kernel
def paint_noise(
    viewports: Records, finish: Finish, scale: Floats, shift: Floats, rng_key: int, positions: Ints, targets: Records
) -> None:
    """Fills the hole of each rendered image with `normal * scale + shift`."""
    channels = len(scale)
    for i in range(len(viewports)):
        down, across = viewports[i, Y], viewports[i, X]
        area = down["size"] * across["size"]
        out = elements_of(targets[i], finish.hole)
        channel_step, pixel_step = (area, 1) if finish.planar else (1, channels)
        draw, spare = _FIRST_NOISE_DRAW, 0.0
        for y in range(down["hole_begin"], down["hole_end"]):
            for x in range(across["hole_begin"], across["hole_end"]):
                for channel in range(channels):
                    normal = spare
                    if (draw - _FIRST_NOISE_DRAW) % 2 == 0:  # Box and Muller's method gives two at a time.
                        radius = math.sqrt(-2 * math.log(1 - uniform(rng_key, positions[i], draw)))
                        angle = 2 * math.pi * uniform(rng_key, positions[i], draw + 1)
                        normal, spare = radius * math.cos(angle), radius * math.sin(angle)
                    draw += 1
                    at = channel * channel_step + (y * across["size"] + x) * pixel_step
                    out[at] = narrow(np.float32(normal) * scale[channel] + shift[channel], out)
