"""Keypoints follow their image. They are never clamped: one that leaves the image loses its visibility instead.

`like` is an empty array with the keypoints' dtype and the shape of one value, `[0, ..., 2]` or `[0, ..., 3]`.
"""

from typing import Any

from numpy.typing import NDArray

from batchwire.native.jit import Ints, Record, Records, brief_kernel, routine
from batchwire.native.memory import array_at
from batchwire.pixels.boxes import along
from batchwire.pixels.programs import WARP
from batchwire.pixels.viewport import X, Y
from batchwire.pixels.warp import Matrix, forward


@routine
def _move(ref: Record, like: NDArray[Any], matrix: Matrix, height: int, width: int, pairs: Ints) -> None:
    a, b, c, d, e, f = matrix
    columns = like.shape[-1]
    objects, points = (ref["count"], like.shape[1]) if like.ndim == 3 else (min(ref["count"], 1), ref["count"])
    numbers = array_at(ref["address"], objects * points * columns, like.dtype)
    for at in range(0, len(numbers), columns):
        x, y = numbers[at], numbers[at + 1]
        numbers[at], numbers[at + 1] = a * x + b * y + c, d * x + e * y + f
        if columns == 3 and not (0 <= numbers[at] < width and 0 <= numbers[at + 1] < height):
            numbers[at + 2] = 0
    if a * e >= b * d:  # The image is not mirrored.
        return
    for first in range(0, objects * points, max(points, 1)):
        for pair in range(len(pairs)):
            if max(pairs[pair, 0], pairs[pair, 1]) >= points:
                raise ValueError("it has fewer points than its flip_pairs name")
            one, other = (first + pairs[pair, 0]) * columns, (first + pairs[pair, 1]) * columns
            for j in range(columns):
                numbers[one + j], numbers[other + j] = numbers[other + j], numbers[one + j]


@brief_kernel
def follow_viewports(refs: Records, like: NDArray[Any], viewports: Records, pairs: Ints) -> None:
    for i in range(len(refs)):
        (a, c), (e, f) = along(viewports[i, X]), along(viewports[i, Y])
        # As in torchvision, a flip takes a point for the index of a pixel, and so takes x to width - 1 - x.
        matrix = a, 0.0, c - (a < 0), 0.0, e, f - (e < 0)
        _move(refs[i], like, matrix, viewports[i, Y]["size"], viewports[i, X]["size"], pairs)


@brief_kernel
def follow_warps(refs: Records, like: NDArray[Any], programs: Records, sizes: Ints, pairs: Ints) -> None:
    for i in range(len(refs)):
        for slot in range(programs.shape[1]):
            if programs[i, slot]["code"] == WARP:
                _move(refs[i], like, forward(programs[i, slot]), sizes[i, Y], sizes[i, X], pairs)
