"""Stages that pick ops at random from the fourteen of the RandAugment paper."""

from typing import Any, NamedTuple

import numpy as np

from batchwire.native.jit import Ints, Records
from batchwire.pixels import programs
from batchwire.pixels.viewport import X, Y
from batchwire.stages.affine import Warping
from batchwire.stages.base import Keys
from batchwire.stages.images import PerChannel

_CHOICES = 14


class _Strongest(NamedTuple):
    """The ops' arguments at the highest magnitude."""

    slope: float
    shift: float
    degrees: float
    factor: float
    bits_dropped: int


def _table(strongest: _Strongest, bins: int, bilinear: bool) -> Records:
    """Every op, `[choice, sign, magnitude]`. A centre is given as a share of the image's size."""
    table = np.zeros((_CHOICES, 2, bins), programs.OP)
    strength = np.linspace(0, 1, bins)
    signed = np.outer((1, -1), strength)
    shear = np.degrees(np.arctan(signed * strongest.slope))
    factor = 1 + signed * strongest.factor
    choices: list[tuple[int, dict[str, Any]]] = [
        (programs.NOTHING, {}),
        (programs.WARP, {"shear_x": shear}),
        (programs.WARP, {"shear_y": shear}),
        (programs.WARP, {"shift_x": signed * strongest.shift}),
        (programs.WARP, {"shift_y": signed * strongest.shift}),
        (programs.WARP, {"angle": signed * strongest.degrees, "centre_x": 0.5, "centre_y": 0.5}),
        *(
            (code, {"amount": factor})
            for code in (programs.BRIGHTNESS, programs.SATURATION, programs.CONTRAST, programs.SHARPNESS)
        ),
        (programs.POSTERIZE, {"amount": np.rint(8 - strength * strongest.bits_dropped)}),
        (programs.SOLARIZE, {"amount": 255 * (1 - strength)}),
        (programs.STRETCH, {}),
        (programs.EQUALIZE, {}),
    ]
    for ops, (code, arguments) in zip(table, choices, strict=True):
        for name, value in {"code": code, "scale": 1, "bilinear": bilinear, **arguments}.items():
            ops[name] = value
    return table


def _pick(ops: Records, table: Records, draws: np.ndarray, sizes: Ints, shifts_are_shares: bool) -> None:
    choice, sign, magnitude = (draws.reshape(*ops.shape, 3) * table.shape).astype(np.int64).transpose(2, 0, 1)
    ops[...] = table[choice, sign, magnitude]
    for name, side in (("x", sizes[:, X, None]), ("y", sizes[:, Y, None])):
        ops[f"centre_{name}"] *= side
        ops[f"shift_{name}"] = np.trunc(ops[f"shift_{name}"] * (side if shifts_are_shares else 1))


class RandAugment(Warping):
    """Applies `num_ops` random ops to each image, all at one magnitude. Masks and boxes follow those that move it.

    Args:
        num_ops: How many ops, one after another.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        interpolation: As for `RandomAffine`, as are `fill` and `mask_fill`.

    >>> RandAugment()
    RandAugment(num_ops=2, magnitude=9)
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: PerChannel | None = None,
        *,
        mask_fill: int = 0,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys, num_ops=num_ops, magnitude=magnitude)
        self._set_sampling(interpolation, fill, mask_fill)
        self.slots = self._check.integer("num_ops", num_ops, 0)
        self.draws = 3 * self.slots
        bins = self._check.integer("num_magnitude_bins", num_magnitude_bins, 2)
        if self._check.integer("magnitude", magnitude, 0) >= bins:
            raise self._check.refusal("magnitude", f"under num_magnitude_bins, which is {bins}", magnitude)
        self._table = _table(_Strongest(0.3, 150 / 331, 30, 0.9, 4), bins, self._bilinear)[..., [magnitude]]

    def write(self, ops: Records, draws: np.ndarray, sizes: Ints) -> None:
        _pick(ops, self._table, draws, sizes, shifts_are_shares=True)


class TrivialAugmentWide(Warping):
    """Applies one random op to each image, at a random magnitude. The arguments are those of `RandAugment`.

    >>> TrivialAugmentWide()
    TrivialAugmentWide(num_magnitude_bins=31)
    """

    draws = 3

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: PerChannel | None = None,
        *,
        mask_fill: int = 0,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys, num_magnitude_bins=num_magnitude_bins)
        self._set_sampling(interpolation, fill, mask_fill)
        bins = self._check.integer("num_magnitude_bins", num_magnitude_bins, 2)
        self._table = _table(_Strongest(0.99, 32, 135, 0.99, 6), bins, self._bilinear)

    def write(self, ops: Records, draws: np.ndarray, sizes: Ints) -> None:
        _pick(ops, self._table, draws, sizes, shifts_are_shares=False)
