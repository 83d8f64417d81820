"""Flips and shifts: random stages that keep an image's size."""

from typing import ClassVar

from batchwire.native.jit import Ints, Records
from batchwire.pixels import edits
from batchwire.pixels.viewport import X, Y
from batchwire.schema import Spec
from batchwire.stages.base import Keys
from batchwire.stages.images import Geometry, PerChannel


class _Flip(Geometry):
    random = True
    fits_any_size = True
    _dimension: ClassVar[int]

    def __init__(self, p: float = 0.5, *, keys: Keys = None) -> None:
        super().__init__(keys, p=p)
        self._p = self._check.number("p", p)

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        edits.random_flip(viewports, rng_key, positions, self._dimension, self._p)


class RandomHorizontalFlip(_Flip):
    """Mirrors each image left to right, with probability `p`.

    >>> RandomHorizontalFlip()
    RandomHorizontalFlip(p=0.5)
    """

    _dimension = X


class RandomVerticalFlip(_Flip):
    """Mirrors each image top to bottom, with probability `p`.

    >>> RandomVerticalFlip(0.2)
    RandomVerticalFlip(p=0.2)
    """

    _dimension = Y


class RandomTranslate(Geometry):
    """Shifts each image by whole pixels, as torchvision's `RandomCrop(size, padding)` does at its own size.

    Args:
        padding: The largest shift, in either direction on either axis.
        fill: The colour of the uncovered edge: one value, or one per channel.
        mask_fill: The same for masks.

    >>> RandomTranslate(2)
    RandomTranslate(padding=2, fill=0)
    """

    random = True

    def __init__(self, padding: int, fill: PerChannel = 0, *, mask_fill: int = 0, keys: Keys = None) -> None:
        super().__init__(keys, padding=padding, fill=fill)
        self._padding = self._check.integer("padding", padding, 0)
        self._set_fills(fill, mask_fill)

    def pads(self, spec: Spec) -> bool:
        return True

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        edits.random_translate(viewports, rng_key, positions, self._padding)
