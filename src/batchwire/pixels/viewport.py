"""A viewport: how an output image is cut from its source. Geometry edits viewports and touches no pixel.

Along each axis, `span` source pixels from `start` are resampled to `scaled` pixels. The output is `size`
pixels long, and its pixel `p` shows resampled pixel `offset + step * p`, for `p` in [`begin`, `end`). Outside
that range lies padding. The pixels in [`hole_begin`, `hole_end`) on both axes are erased.

So one viewport holds any number of crops and flips, around one resize, followed by padding and one hole.
"""

import numpy as np

from batchwire.native.jit import Record, Records, brief_kernel, routine

Y, X = 0, 1
BILINEAR, BICUBIC = 1, 2
"""A filter, as its radius in pixels."""

_FIELDS = (
    "start",
    "span",
    "scaled",
    "filter",
    "size",
    "offset",
    "step",
    "begin",
    "end",
    "hole_begin",
    "hole_end",
)
AXIS = np.dtype([(name, np.int64) for name in _FIELDS])


@brief_kernel
def whole_viewports(refs: Records) -> Records:
    """The viewports, `[n, 2]`, that show each image as it is."""
    viewports = np.empty((len(refs), 2), AXIS)
    for i in range(len(refs)):
        for dimension in range(2):
            axis = viewports[i, dimension]
            size = refs[i]["height"] if dimension == Y else refs[i]["width"]
            axis["span"] = axis["scaled"] = axis["size"] = axis["end"] = size
            axis["start"] = axis["offset"] = axis["begin"] = axis["hole_begin"] = axis["hole_end"] = 0
            axis["step"], axis["filter"] = 1, BILINEAR
    return viewports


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
    """For a viewport that has only been cropped within the image, and flipped."""
    axis["start"] += shown(axis)[0]
    axis["span"] = axis["size"]
    axis["scaled"] = axis["size"] = axis["end"] = size
    axis["offset"] = 0 if axis["step"] > 0 else size - 1
    axis["filter"] = filter


@routine
def erase(axis: Record, begin: int, size: int) -> None:
    """For a viewport that has no hole yet."""
    axis["hole_begin"], axis["hole_end"] = begin, begin + size


@routine
def shown(axis: Record) -> tuple[int, int]:
    """The first and the last resampled pixel that the output shows."""
    one = axis["offset"] + axis["step"] * axis["begin"]
    other = axis["offset"] + axis["step"] * (axis["end"] - 1)
    return min(one, other), max(one, other)
