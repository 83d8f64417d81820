"""FFCV's centre crop, which crops and then resizes. torchvision's resizes and then crops."""

from collections.abc import Sequence

from batchwire.native.jit import Ints, Records, brief_kernel
from batchwire.pixels import viewport
from batchwire.pixels.viewport import X, Y
from batchwire.schema import Size, Spec
from batchwire.stages.base import Keys
from batchwire.stages.images import Geometry


class CentralSquare(Geometry):
    resizes = True

    def __init__(self, size: Sequence[int], ratio: float, *, keys: Keys) -> None:
        super().__init__(keys, size=size, ratio=ratio)
        self._target, self._ratio = self._check.size("output_size", size), self._check.number("ratio", ratio)
        if not self._ratio:
            raise self._check.refusal("ratio", "above 0", ratio)

    def output(self, spec: Spec) -> Spec:
        return spec.sized(self._target)

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        _central_square(viewports, self._target, self._ratio, viewport.BILINEAR)


@brief_kernel
def _central_square(viewports: Records, size: Size, ratio: float, filter: int) -> None:
    for i in range(len(viewports)):
        side = max(1, int(ratio * min(viewports[i, Y]["size"], viewports[i, X]["size"])))
        for dimension in range(2):
            axis = viewports[i, dimension]
            viewport.crop(axis, (axis["size"] - side) // 2, side)
            viewport.resize(axis, size[dimension], filter)
