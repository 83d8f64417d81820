"""Fuses conversions and fills into the `Finish` with which a kernel writes each pixel."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from batchwire.dtypes import to_numpy
from batchwire.loading.steps.base import Cast, Fill
from batchwire.native.float_formats import ELEMENTS
from batchwire.native.jit import Floats
from batchwire.pixels.render import Finish
from batchwire.schema import Spec
from batchwire.stages.conversion import Affine

_UNCHANGED = Affine(torch.uint8)


def fusable(casts: Sequence[Cast]) -> int:
    """How many conversions of uint8, from the first, a kernel can do as one. Only the last may round."""
    before = torch.uint8
    for count, cast in enumerate(casts):
        after = cast.affine.dtype
        if after not in ELEMENTS or before not in (after, torch.uint8, torch.float32):
            return count
        if (after == torch.uint8 and before != after) or (before.itemsize == 2 and cast.affine != Affine(after)):
            return count
        before = after
    return len(casts)


def compose(casts: Sequence[Cast]) -> Affine:
    """The one conversion of uint8 that equals these in turn."""
    return functools.reduce(Affine.then, (cast.affine for cast in casts), _UNCHANGED)


def by_channel(affine: Affine, channels: int) -> tuple[Floats, Floats]:
    return np.full(channels, affine.scale, np.float32), np.full(channels, affine.shift, np.float32)


def converting_finish(padding: Fill, hole: Fill, casts: Sequence[Cast], channels: int, planar: bool) -> Finish:
    """For uint8 pixels that are converted as they are written."""
    fills = converted_pixel(padding, casts, channels), converted_pixel(hole, casts, channels)
    return Finish(*by_channel(compose(casts), channels), *fills, planar)


def converted_pixel(fill: Fill, casts: Sequence[Cast], channels: int) -> np.ndarray:
    """A fill as one pixel, after those of the conversions that apply to it."""
    dtype, pixel = compose(casts).dtype, torch.tensor(fill.colour, dtype=torch.float32, device="cpu").view(1, -1, 1, 1)
    converted = replace(compose(casts[fill.casts_before :]), dtype=dtype)(pixel.expand(1, channels, 1, 1))
    return np.array(to_numpy(converted.flatten()).view(ELEMENTS[dtype]))


def plain_finish(padding: Fill, hole: Fill, spec: Spec, planar: bool, as_bits: bool) -> Finish:
    """For pixels that keep their dtype."""
    fills = pixel_of(padding.colour, spec, as_bits), pixel_of(hole.colour, spec, as_bits)
    return Finish(*by_channel(_UNCHANGED, spec.channels), *fills, planar)


def pixel_of(colour: tuple[float, ...], spec: Spec, as_bits: bool) -> np.ndarray:
    """A colour as one pixel. `as_bits` gives unsigned integers, so that one kernel serves all dtypes of a width."""
    exact = torch.float64 if spec.dtype.is_floating_point else torch.int64
    pixel = np.full(spec.channels, to_numpy(torch.tensor(colour, dtype=exact, device="cpu").to(spec.dtype)))
    return pixel.view(f"u{pixel.itemsize}") if as_bits else pixel
