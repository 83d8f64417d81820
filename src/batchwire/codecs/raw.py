"""The codec of raw pixels, which are read where they lie."""

from batchwire.errors import FormatError
from batchwire.native.jit import Bytes, Ints, Records, brief_kernel

BYTES_AT_ONCE = 1  # Any amount would do, since nothing is held.

MISFIT = "the stored image is damaged: its bytes do not fit its size and encoding"


@brief_kernel
def weigh(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, costs: Ints) -> None:
    """Raw pixels cost nothing to decode."""
    for i in chosen:
        costs[i] = 0


def decode(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, lines: Ints) -> list[Bytes]:
    _find_lines(refs, regions, pixel_bytes, chosen, lines)
    return []


@brief_kernel
def _find_lines(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, lines: Ints) -> None:
    for i in chosen:
        ref, region = refs[i], regions[i]
        stride = ref["width"] * pixel_bytes
        if ref["length"] != ref["height"] * stride:
            raise FormatError(MISFIT)
        corner = ref["address"] + region["top"] * stride + region["left"] * pixel_bytes
        region_lines = lines[region["line"] :]
        for y in range(region["height"]):
            region_lines[y] = corner + y * stride
