"""Programs: what retouching stages ask to be done to each image, and the kernels that do it in place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire.native.jit import Bytes, Records, kernel
from batchwire.native.memory import array_at, copy_bytes
from batchwire.native.targets import elements_of
from batchwire.pixels import adjust
from batchwire.pixels.warp import warp

NOTHING, WARP, BRIGHTNESS, CONTRAST, SATURATION, HUE = range(6)
SHARPNESS, POSTERIZE, SOLARIZE, STRETCH, EQUALIZE, BLUR = range(6, 12)

OP = np.dtype(
    [(name, np.int64) for name in ("code", "bilinear", "radius_x", "radius_y")]
    + [(name, np.float64) for name in ("amount", "angle", "scale", "shear_x", "shear_y")]
    + [(name, np.float64) for name in ("shift_x", "shift_y", "centre_x", "centre_y")]
)
"""`amount` is the one argument of a colour op. The fields after it are those of a warp, in degrees and pixels."""


@kernel
def run_warps(refs: Records, programs: Records, fills: NDArray[Any]) -> None:
    """Runs only the warps of each program. `fills`, `[slots, channels]`, has the pixels' type."""
    for i in range(len(refs)):
        height, width = refs[i]["height"], refs[i]["width"]
        pixels = elements_of(refs[i], fills)
        for slot in range(programs.shape[1]):
            if programs[i, slot]["code"] == WARP:
                warp(pixels.copy(), height, width, programs[i, slot], fills[slot], pixels)


@kernel
def run_programs(refs: Records, programs: Records, fills: Bytes) -> None:
    """Runs each program whole, on uint8 images of 1 or 3 channels."""
    channels, largest = fills.shape[1], 0
    for i in range(len(refs)):
        largest = max(largest, refs[i]["length"])
    scratch = np.empty(largest, np.uint8)
    for i in range(len(refs)):
        height, width = refs[i]["height"], refs[i]["width"]
        pixels = elements_of(refs[i], fills)
        for slot in range(programs.shape[1]):
            op = programs[i, slot]
            code, amount = op["code"], np.float32(op["amount"])
            if code in (WARP, SHARPNESS, BLUR):
                copy_bytes(scratch, pixels)
            if code == WARP:
                warp(scratch, height, width, op, fills[slot], pixels)
            elif code == SHARPNESS:
                adjust.sharpen(scratch, height, width, channels, amount, pixels)
            elif code == BLUR:
                adjust.blur(scratch, height, width, channels, op, pixels)
            elif code in (BRIGHTNESS, CONTRAST):
                adjust.blend(pixels, adjust.mean_grey(pixels, channels) if code == CONTRAST else 0.0, amount)
            elif code == SATURATION and channels == 3:
                adjust.saturate(pixels, amount)
            elif code == HUE and channels == 3:
                adjust.turn_hue(pixels, amount)
            elif code == POSTERIZE:
                adjust.posterize(pixels, int(amount))
            elif code == SOLARIZE:
                adjust.solarize(pixels, op["amount"])
            elif code in (STRETCH, EQUALIZE):
                adjust.spread_levels(pixels, channels, code == EQUALIZE)


@kernel
def copy_grey(refs: Records, channels: int, targets: Records, target_channels: int) -> None:
    """Copies uint8 images whose channels are all alike into others with another number of them."""
    for i in range(len(refs)):
        pixels = array_at(refs[i]["address"], refs[i]["length"], np.uint8)
        out = array_at(targets[i]["address"], targets[i]["length"], np.uint8)
        for j in range(refs[i]["height"] * refs[i]["width"]):
            for channel in range(target_channels):
                out[j * target_channels + channel] = pixels[j * channels]
