"""Random stages that keep an image's size."""

from collections.abc import Sequence

from batchwire.errors import PlanError
from batchwire.jit import Ints, Records, brief_kernel
from batchwire.rng import below, uniform
from batchwire.schema import Size, Spec
from batchwire.stages import view
from batchwire.stages.base import Geometry, Keys, PerChannel
from batchwire.stages.view import X


class RandomHorizontalFlip(Geometry):
    """Mirrors each image left to right, with probability `p`.

    >>> RandomHorizontalFlip()
    RandomHorizontalFlip(p=0.5)
    """

    random = True

    def __init__(self, p: float = 0.5, *, keys: Keys = None) -> None:
        super().__init__(keys, p=p)
        self._p, *more = self._numbers("p", p)
        if more or not 0 <= self._p <= 1:
            raise self._refuse("p", "a probability, from 0 to 1", p)

    def output(self, spec: Spec) -> Spec:
        return spec

    def edit(self, views: Records, stream: int, positions: Ints) -> None:
        _flip(views, stream, positions, self._p)


@brief_kernel
def _flip(views: Records, stream: int, positions: Ints, p: float) -> None:
    for i in range(len(views)):
        if uniform(stream, positions[i], 0) < p:
            view.flip(views[i, X])


class RandomTranslate(Geometry):
    """Shifts each image by whole pixels, as torchvision's `RandomCrop(size, padding)` does at its own size.

    Args:
        padding: The largest shift, in either direction on either axis.
        fill: The colour of the uncovered edge: one value, or one per channel.

    >>> RandomTranslate(2)
    RandomTranslate(padding=2, fill=0)
    """

    random = True

    def __init__(self, padding: int, fill: PerChannel = 0, *, keys: Keys = None) -> None:
        super().__init__(keys, padding=padding, fill=fill)
        self._padding = self._integer("padding", padding, 0)
        self.fill = self._numbers("fill", fill)

    def output(self, spec: Spec) -> Spec:
        return spec

    def pads(self, spec: Spec) -> bool:
        return True

    def edit(self, views: Records, stream: int, positions: Ints) -> None:
        _translate(views, stream, positions, self._padding)


@brief_kernel
def _translate(views: Records, stream: int, positions: Ints, padding: int) -> None:
    for i in range(len(views)):
        for dimension in range(2):
            axis = views[i, dimension]
            view.crop(axis, below(stream, positions[i], dimension, 2 * padding + 1) - padding, axis["size"])


class Cutout(Geometry):
    """Paints a rectangle at a random place, wholly inside each image.

    Args:
        size: One side, or `(height, width)`.
        fill: Its colour: one value, or one per channel. After `Normalize`, 0 is the mean colour.

    >>> Cutout(8)
    Cutout(size=8, fill=0)
    """

    random = True
    erases = True

    def __init__(self, size: int | Sequence[int], fill: PerChannel = 0, *, keys: Keys = None) -> None:
        super().__init__(keys, size=size, fill=fill)
        self._hole = self._size("size", size)
        self.fill = self._numbers("fill", fill)

    def output(self, spec: Spec) -> Spec:
        if not spec.varies and (spec.dims[1] < self._hole[0] or spec.dims[2] < self._hole[1]):
            raise PlanError(f"is {spec.dims[1]}x{spec.dims[2]}, which the cutout does not fit in. Lower its size")
        return spec

    def edit(self, views: Records, stream: int, positions: Ints) -> None:
        _cutout(views, stream, positions, self._hole)


@brief_kernel
def _cutout(views: Records, stream: int, positions: Ints, size: Size) -> None:
    for i in range(len(views)):
        for dimension in range(2):
            axis = views[i, dimension]
            if axis["size"] < size[dimension]:
                raise ValueError("the cutout does not fit in the image. Put it after a crop, or lower its size")
            begin = below(stream, positions[i], dimension, axis["size"] - size[dimension] + 1)
            view.erase(axis, begin, size[dimension])
