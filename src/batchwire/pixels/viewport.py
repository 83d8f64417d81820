"""A viewport says how an output image is cut from its source. Geometry edits viewports and touches no pixel.

Along each axis, `span` source pixels from `start` are resampled to `scaled` pixels. The output is `size`
pixels long, and its pixel `p` shows resampled pixel `offset + step * p`, for `p` in [`begin`, `end`). Outside
that range lies padding. The pixels in [`hole_begin`, `hole_end`) on both axes are erased.

So one viewport holds any number of crops and flips, around one resize, followed by padding and one hole.
"""

import numpy as np

from batchwire.native.jit import Bytes, Ints, Record, Records, brief_kernel, routine
from batchwire.native.memory import address_of
from batchwire.native.refs import IMAGE_REF, RAW, UPRIGHT
from batchwire.native.targets import TARGET

Y, X = 0, 1
BILINEAR, BICUBIC = 1, 2
"""The filters for resampling. Each one's number is its radius in pixels."""

AXIS = np.dtype(
    [(name, np.int64) for name in ("start", "span", "scaled", "filter", "size", "offset", "step")]
    + [(name, np.int64) for name in ("begin", "end", "hole_begin", "hole_end")]
)


@brief_kernel
def sizes_of(refs: Records) -> Ints:
    """The height and the width of each image, `[n, 2]`."""
    sizes = np.empty((len(refs), 2), np.int64)
    for i in range(len(refs)):
        sizes[i, Y], sizes[i, X] = refs[i]["height"], refs[i]["width"]
    return sizes


@brief_kernel
def whole_viewports(sizes: Ints) -> Records:
    """The viewports, `[n, 2]`, that show images of these sizes as they are."""
    viewports = np.empty((len(sizes), 2), AXIS)
    for i in range(len(sizes)):
        for dimension in range(2):
            axis, size = viewports[i, dimension], sizes[i, dimension]
            axis["span"] = axis["scaled"] = axis["size"] = axis["end"] = size
            axis["start"] = axis["offset"] = axis["begin"] = axis["hole_begin"] = axis["hole_end"] = 0
            axis["step"], axis["filter"] = 1, BILINEAR
    return viewports


@brief_kernel
def all_have_size(viewports: Records, height: int, width: int) -> bool:
    for i in range(len(viewports)):
        if viewports[i, Y]["size"] != height or viewports[i, X]["size"] != width:
            return False
    return True


@brief_kernel
def room_for(viewports: Records, pixel_bytes: int) -> tuple[Records, Records, Bytes]:
    """New memory for the viewports' outputs: their refs as raw images, the same places as targets, and their owner."""
    refs, targets, total = np.empty(len(viewports), IMAGE_REF), np.empty(len(viewports), TARGET), 0
    for i in range(len(viewports)):
        ref = refs[i]
        ref["height"], ref["width"] = viewports[i, Y]["size"], viewports[i, X]["size"]
        ref["address"], ref["length"] = total, ref["height"] * ref["width"] * pixel_bytes
        ref["encoding"], ref["orientation"] = RAW, UPRIGHT
        total += ref["length"]
    pixels = np.empty(total, np.uint8)
    for i in range(len(viewports)):
        refs[i]["address"] += address_of(pixels)
        targets[i]["address"], targets[i]["length"] = refs[i]["address"], refs[i]["length"]
    return refs, targets, pixels


@routine
def crop(axis: Record, begin: int, size: int) -> None:
    """Keeps `size` pixels from `begin`. What falls outside the image becomes padding."""
    axis["offset"] += axis["step"] * begin
    axis["size"] = size
    axis["begin"] = min(max(axis["begin"] - begin, 0), size)
    axis["end"] = min(max(axis["end"] - begin, 0), size)
    axis["hole_begin"] = min(max(axis["hole_begin"] - begin, 0), size)
    axis["hole_end"] = min(max(axis["hole_end"] - begin, 0), size)


@routine
def flip(axis: Record) -> None:
    size = axis["size"]
    axis["offset"] += axis["step"] * (size - 1)
    axis["step"] = -axis["step"]
    axis["begin"], axis["end"] = size - axis["end"], size - axis["begin"]
    axis["hole_begin"], axis["hole_end"] = size - axis["hole_end"], size - axis["hole_begin"]


@routine
def resize(axis: Record, size: int, filter: int) -> None:
    """Resamples to `size` pixels. The viewport may only have been cropped within the image, and flipped."""
    axis["start"] += shown(axis)[0]
    axis["span"] = axis["size"]
    axis["scaled"] = axis["size"] = axis["end"] = size
    axis["offset"] = 0 if axis["step"] > 0 else size - 1
    axis["filter"] = filter


@routine
def erase(axis: Record, begin: int, size: int) -> None:
    """Erases `size` pixels from `begin`. The viewport must have no hole yet."""
    axis["hole_begin"], axis["hole_end"] = begin, begin + size


@routine
def shown(axis: Record) -> tuple[int, int]:
    """The first and the last resampled pixel that the output shows."""
    one = axis["offset"] + axis["step"] * axis["begin"]
    other = axis["offset"] + axis["step"] * (axis["end"] - 1)
    return min(one, other), max(one, other)
