"""Stages that paint over a rectangle of each image. Masks, boxes and keypoints stay as they are."""

from collections.abc import Sequence
from typing import Literal

from batchwire.errors import PlanError
from batchwire.native.jit import Ints, Records
from batchwire.pixels import edits
from batchwire.schema import Spec
from batchwire.stages.base import Keys
from batchwire.stages.images import Geometry, PerChannel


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
        edits.cutout(viewports, rng_key, positions, self._hole)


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
        edits.random_erase(viewports, rng_key, positions, self._p, self._scale, self._ratio)
