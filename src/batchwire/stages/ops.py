"""Programs: what retouching stages ask to be done to each image, and the kernels that do it in place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire.jit import Bytes, Records, kernel
from batchwire.memory import array_at, copy_bytes
from batchwire.stages import recolour
from batchwire.stages.warp import warp

NOTHING, WARP, BRIGHTNESS, CONTRAST, SATURATION, HUE = range(6)
SHARPNESS, POSTERIZE, SOLARIZE, STRETCH, EQUALIZE, BLUR = range(6, 12)

OP = np.dtype(
    [(name, np.int64) for name in ("code", "bilinear", "radius_x", "radius_y")]
    + [(name, np.float64) for name in ("amount", "angle", "scale", "shear_x", "shear_y")]
    + [(name, np.float64) for name in ("shift_x", "shift_y", "centre_x", "centre_y")]
)
"""`amount` is the one argument of a colour op. The fields after it are those of a warp, in degrees and pixels."""


@kernel
def run_warps(cells: Records, programs: Records, fills: NDArray[Any]) -> None:
    """Runs the warps of each program alone. `fills`, `[slots, channels]`, has the pixels' type."""
    for i in range(len(cells)):
        height, width = cells[i]["height"], cells[i]["width"]
        pixels = array_at(cells[i]["address"], height * width * fills.shape[1], fills.dtype)
        for slot in range(programs.shape[1]):
            if programs[i, slot]["code"] == WARP:
                warp(pixels.copy(), height, width, programs[i, slot], fills[slot], pixels)


@kernel
def run_programs(cells: Records, programs: Records, fills: Bytes) -> None:
    """For uint8 images of 1 or 3 channels."""
    channels, largest = fills.shape[1], 0
    for i in range(len(cells)):
        largest = max(largest, cells[i]["length"])
    scratch = np.empty(largest, np.uint8)
    for i in range(len(cells)):
        height, width = cells[i]["height"], cells[i]["width"]
        pixels = array_at(cells[i]["address"], height * width * channels, np.uint8)
        for slot in range(programs.shape[1]):
            op = programs[i, slot]
            code, amount = op["code"], np.float32(op["amount"])
            if code in (WARP, SHARPNESS, BLUR):
                copy_bytes(scratch, pixels)
            if code == WARP:
                warp(scratch, height, width, op, fills[slot], pixels)
            elif code == SHARPNESS:
                recolour.sharpen(scratch, height, width, channels, amount, pixels)
            elif code == BLUR:
                recolour.blur(scratch, height, width, channels, op, pixels)
            elif code in (BRIGHTNESS, CONTRAST):
                recolour.blend(pixels, recolour.mean_grey(pixels, channels) if code == CONTRAST else 0.0, amount)
            elif code == SATURATION and channels == 3:
                recolour.saturate(pixels, amount)
            elif code == HUE and channels == 3:
                recolour.turn_hue(pixels, amount)
            elif code == POSTERIZE:
                recolour.posterize(pixels, int(amount))
            elif code == SOLARIZE:
                recolour.solarize(pixels, op["amount"])
            elif code in (STRETCH, EQUALIZE):
                recolour.spread_levels(pixels, channels, code == EQUALIZE)


@kernel
def copy_grey(cells: Records, channels: int, targets: Records, target_channels: int) -> None:
    """Copies uint8 images whose channels are all alike into others with another number of them."""
    for i in range(len(cells)):
        pixels = array_at(cells[i]["address"], cells[i]["length"], np.uint8)
        out = array_at(targets[i]["address"], targets[i]["length"], np.uint8)
        for j in range(cells[i]["height"] * cells[i]["width"]):
            for channel in range(target_channels):
                out[j * target_channels + channel] = pixels[j * channels]
