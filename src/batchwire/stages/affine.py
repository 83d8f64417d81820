"""Stages that rotate, shear, shift and scale an image and keep its size."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwire.native.jit import Ints, Records
from batchwire.pixels.programs import WARP
from batchwire.pixels.viewport import X, Y
from batchwire.stages.base import Keys
from batchwire.stages.images import PerChannel, Retouching, between


class Warping(Retouching):
    random = True
    moves = True

    def _set_sampling(self, interpolation: Any, fill: PerChannel | None, mask_fill: int) -> None:
        self._bilinear = self._check.choice("interpolation", interpolation, ("nearest", "bilinear")) == "bilinear"
        self._set_fills(fill, mask_fill)


class RandomAffine(Warping):
    """Shears, turns, scales and shifts each image by random amounts. Its size stays.

    Args:
        degrees: The range of the clockwise angle: `(least, most)`, or one number for the most either way.
        translate: The largest shifts, `(across, down)`, as shares of the width and the height.
        scale: The range of the scale.
        shear: The range of the shear along x, as for `degrees`; or four numbers, the ranges along x and y.
        interpolation: `"nearest"` or `"bilinear"`. For masks it is always the first.
        fill: The colour of what is uncovered: one value, or one per channel.
        center: The pixel `(x, y)` to turn about. By default, the middle.
        mask_fill: What is uncovered in masks.

    >>> RandomAffine(10, translate=(0.1, 0.1))
    RandomAffine(degrees=10, translate=(0.1, 0.1))
    """

    recolours = False
    draws = 6

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = "nearest",
        fill: PerChannel = 0,
        center: Sequence[float] | None = None,
        *,
        mask_fill: int = 0,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys, degrees=degrees, translate=translate, scale=scale, shear=shear, center=center)
        self._set_sampling(interpolation, fill, mask_fill)
        self._degrees = self._check.spread("degrees", degrees, 0)
        self._scale = self._check.positive_range("scale", (1, 1) if scale is None else scale)
        self._translate = self._pair("translate", (0, 0) if translate is None else translate)
        if not all(0 <= share <= 1 for share in self._translate):
            raise self._check.refusal("translate", "two shares from 0 to 1", translate)
        given = self._check.numbers("shear", 0 if shear is None else shear)
        shears = (given[:2], given[2:]) if len(given) == 4 else (given[0] if len(given) == 1 else given, 0)
        self._shears = [self._check.spread("shear", bounds, 0, -89.9, 89.9) for bounds in shears]
        self._centre = None if center is None else self._pair("center", center)

    def _pair(self, name: str, value: Any) -> tuple[float, ...]:
        pair = self._check.numbers(name, value)
        if len(pair) != 2:
            raise self._check.refusal(name, "two numbers, for x and y", value)
        return pair

    def write(self, ops: Records, draws: np.ndarray, sizes: Ints) -> None:
        op, width, height = ops[:, 0], sizes[:, X], sizes[:, Y]
        angle, across, down, scale, shear_x, shear_y = draws.T
        op["code"], op["bilinear"] = WARP, self._bilinear
        op["angle"], op["scale"] = between(self._degrees, angle), between(self._scale, scale)
        op["shear_x"], op["shear_y"] = between(self._shears[0], shear_x), between(self._shears[1], shear_y)
        op["shift_x"] = np.rint(between((-1, 1), across) * self._translate[0] * width)
        op["shift_y"] = np.rint(between((-1, 1), down) * self._translate[1] * height)
        op["centre_x"], op["centre_y"] = self._centre or (width / 2, height / 2)


class RandomRotation(RandomAffine):
    """Turns each image by a random angle, counter-clockwise. Its size stays, so `expand` must be false.

    The other arguments are those of `RandomAffine`.

    >>> RandomRotation(15, "bilinear")
    RandomRotation(degrees=15)
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Any = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: PerChannel = 0,
        *,
        mask_fill: int = 0,
        keys: Keys = None,
    ) -> None:
        super().__init__(degrees, interpolation=interpolation, fill=fill, center=center, mask_fill=mask_fill, keys=keys)
        if expand:
            raise self._check.refusal("expand", "False (to keep the corners, put Pad first)", expand)
        self._degrees = -self._degrees[1], -self._degrees[0]
