"""Boxes follow their image. Each is moved, replaced by the upright box around it, and clamped to the image."""

from typing import Any

from numpy.typing import NDArray

from batchwire.native.jit import Ints, Record, Records, brief_kernel, routine
from batchwire.native.memory import array_at
from batchwire.pixels.programs import WARP
from batchwire.pixels.viewport import X, Y
from batchwire.pixels.warp import Matrix, forward


@routine
def _move(ref: Record, like: NDArray[Any], matrix: Matrix, height: int, width: int) -> None:
    a, b, c, d, e, f = matrix
    boxes = array_at(ref["address"], 4 * ref["count"], like.dtype)
    for at in range(0, len(boxes), 4):
        left, top, right, bottom = boxes[at], boxes[at + 1], boxes[at + 2], boxes[at + 3]
        if (b or d) and (right <= left or bottom <= top):  # It has left the image, and turning would give it an area.
            right, bottom = left, top
        boxes[at] = min(max(min(a * left, a * right) + min(b * top, b * bottom) + c, 0), width)
        boxes[at + 1] = min(max(min(d * left, d * right) + min(e * top, e * bottom) + f, 0), height)
        boxes[at + 2] = min(max(max(a * left, a * right) + max(b * top, b * bottom) + c, 0), width)
        boxes[at + 3] = min(max(max(d * left, d * right) + max(e * top, e * bottom) + f, 0), height)


@routine
def along(axis: Record) -> tuple[float, float]:
    """The factor and the term that take a coordinate of the source to one of the output."""
    zoom = axis["scaled"] / axis["span"]
    origin = axis["offset"] + (axis["step"] < 0) + axis["start"] * zoom
    return axis["step"] * zoom, -axis["step"] * origin


@brief_kernel
def follow_viewports(refs: Records, like: NDArray[Any], viewports: Records) -> None:
    for i in range(len(refs)):
        (a, c), (e, f) = along(viewports[i, X]), along(viewports[i, Y])
        _move(refs[i], like, (a, 0.0, c, 0.0, e, f), viewports[i, Y]["size"], viewports[i, X]["size"])


@brief_kernel
def follow_warps(refs: Records, like: NDArray[Any], programs: Records, sizes: Ints) -> None:
    for i in range(len(refs)):
        for slot in range(programs.shape[1]):
            if programs[i, slot]["code"] == WARP:
                _move(refs[i], like, forward(programs[i, slot]), sizes[i, Y], sizes[i, X])
