"""Affine maps of one flat, interleaved image, with torchvision's conventions. Pixel `p` spans `p` to `p + 1`."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchwire.native.jit import Record, routine

Matrix: TypeAlias = tuple[float, float, float, float, float, float]
"""`(a, b, c, d, e, f)` takes `(x, y)` to `(a x + b y + c, d x + e y + f)`."""


@routine
def forward(op: Record) -> Matrix:
    """Shears, turns clockwise and scales about the centre, then shifts."""
    angle, shear_x, shear_y = math.radians(op["angle"]), math.radians(op["shear_x"]), math.radians(op["shear_y"])
    a = op["scale"] * math.cos(angle - shear_y) / math.cos(shear_y)
    d = op["scale"] * math.sin(angle - shear_y) / math.cos(shear_y)
    b = -a * math.tan(shear_x) - op["scale"] * math.sin(angle)
    e = -d * math.tan(shear_x) + op["scale"] * math.cos(angle)
    x, y = op["centre_x"], op["centre_y"]
    return a, b, x + op["shift_x"] - a * x - b * y, d, e, y + op["shift_y"] - d * x - e * y


@routine
def _backward(op: Record) -> Matrix:
    """From the index of an output pixel to the index, with its fraction, of the source pixel."""
    a, b, c, d, e, f = forward(op)
    determinant = a * e - b * d
    a, b, d, e = e / determinant, -b / determinant, -d / determinant, a / determinant
    return a, b, a * (0.5 - c) + b * (0.5 - f) - 0.5, d, e, d * (0.5 - c) + e * (0.5 - f) - 0.5


@routine
def _nearest(
    source: NDArray[Any], height: int, width: int, channels: int, matrix: Matrix, fill: NDArray[Any], out: NDArray[Any]
) -> None:
    a, b, c, d, e, f = matrix
    indices = np.empty(width, np.int64)
    for y in range(height):
        for x in range(width):  # A loop of its own, which vectorises.
            column, row = np.rint(a * x + (b * y + c)), np.rint(d * x + (e * y + f))
            inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            indices[x] = int((row * width + column) * channels if inside else -1.0)
        line = out[y * width * channels :]
        for x in range(width):
            at = indices[x]
            for channel in range(channels):
                line[np.uint64(x * channels + channel)] = fill[channel] if at < 0 else source[np.uint64(at + channel)]


@routine
def _bilinear(
    source: NDArray[Any], height: int, width: int, matrix: Matrix, fill: NDArray[Any], out: NDArray[Any]
) -> None:
    a, b, c, d, e, f = matrix
    channels = len(fill)
    for y in range(height):
        for x in range(width):
            column, row = a * x + (b * y + c), d * x + (e * y + f)
            if not (-1 < column < width and -1 < row < height):
                column = row = -2.0
            left, top = math.floor(column), math.floor(row)
            for channel in range(channels):
                total = 0.5
                for v in range(2):
                    for u in range(2):
                        inside = 0 <= top + v < height and 0 <= left + u < width
                        at = np.uint64(((top + v) * width + left + u) * channels + channel)
                        weight = (1 - abs(row - top - v)) * (1 - abs(column - left - u))
                        total += weight * (source[at] if inside else fill[channel])
                out[np.uint64((y * width + x) * channels + channel)] = total


@routine
def warp(source: NDArray[Any], height: int, width: int, op: Record, fill: NDArray[Any], out: NDArray[Any]) -> None:
    """Writes the warped `source` into `out`. The pixels must be unsigned integers."""
    matrix = _backward(op)
    if op["bilinear"]:
        _bilinear(source, height, width, matrix, fill, out)
    elif len(fill) == 3:  # A constant count is unrolled.
        _nearest(source, height, width, 3, matrix, fill, out)
    else:
        _nearest(source, height, width, len(fill), matrix, fill, out)
