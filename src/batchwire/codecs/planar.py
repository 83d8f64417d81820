"""The codec of uint8 pixels that lie as `[C, H, W]`, as torch has them. It interleaves just the regions."""

import numpy as np

from batchwire.native.jit import Bytes, Ints, Records, brief_kernel, kernel
from batchwire.native.memory import address_of, array_at

BYTES_AT_ONCE = 8 << 20


@brief_kernel
def weigh(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, costs: Ints) -> None:
    for i in chosen:
        costs[i] = regions[i]["height"] * regions[i]["width"] * pixel_bytes


def decode(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, lines: Ints) -> list[Bytes]:
    return [_interleaved(refs, regions, pixel_bytes, chosen, lines)]


@kernel
def _interleaved(refs: Records, regions: Records, channels: int, chosen: Ints, lines: Ints) -> Bytes:
    total = 0
    for i in chosen:
        total += regions[i]["height"] * regions[i]["width"] * channels
    pixels, at = np.empty(total, np.uint8), 0
    for i in chosen:
        ref, region = refs[i], regions[i]
        planes = array_at(ref["address"], ref["length"], np.uint8)
        area, width = ref["height"] * ref["width"], region["width"]
        for y in range(region["height"]):
            source, line = planes[(region["top"] + y) * ref["width"] + region["left"] :], pixels[at:]
            lines[region["line"] + y], at = address_of(line), at + width * channels
            if channels == 3:  # A constant stride lets LLVM vectorise the usual case.
                red, green, blue = source, source[area:], source[2 * area :]
                for x in range(width):
                    line[3 * x], line[3 * x + 1], line[3 * x + 2] = red[x], green[x], blue[x]
                continue
            for x in range(width):
                for channel in range(channels):
                    line[x * channels + channel] = source[channel * area + x]
    return pixels
