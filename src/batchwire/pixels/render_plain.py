"""Plain kernels for what `render` does not do: masks, mirrored borders, and images that are wider than 4 bytes.

They convert nothing. The type of `finish.padding` is that of both the source and the output.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire.codecs.decode import REGION
from batchwire.native.jit import Ints, Record, Records, brief_kernel, kernel, routine
from batchwire.native.memory import address_of, array_at, copy_from_afar, keep_until_here
from batchwire.native.targets import elements_of
from batchwire.native.uncached import copy_uncached, finish_uncached_stores
from batchwire.pixels.render import Finish, paint
from batchwire.pixels.resample import taps
from batchwire.pixels.viewport import X, Y

_CONSTANT, _EDGE, _REFLECT, _SYMMETRIC = range(4)
BORDERS = {"constant": _CONSTANT, "edge": _EDGE, "reflect": _REFLECT, "symmetric": _SYMMETRIC}
_SCRATCH_BYTES = 256 << 10
"""A frame up to this size is drawn in the cache, and then written past it."""


@routine
def reflected(index: int, size: int) -> int:
    """An index of any size, mirrored about the first and the last pixel until it is in range."""
    period = max(2 * size - 2, 1)
    return min(index % period, period - index % period)


@routine
def _folded(index: int, size: int, border: int) -> int:
    if border == _REFLECT:
        return reflected(index, size)
    if border == _SYMMETRIC:
        return min(index % (2 * size), 2 * size - 1 - index % (2 * size))
    return min(max(index, 0), size - 1)


@routine
def source_pixels(axis: Record, border: int) -> Ints:
    """The source pixel of each output pixel. The ratio is a float32, as in torch's `"nearest"`."""
    indices, ratio = np.empty(axis["size"], np.int64), np.float32(axis["span"]) / np.float32(axis["scaled"])
    for i in range(len(indices)):
        pixel = _folded(axis["offset"] + axis["step"] * i, axis["scaled"], border)
        if axis["span"] != axis["scaled"]:
            pixel = min(int(np.float32(pixel) * ratio), axis["span"] - 1)
        indices[i] = axis["start"] + pixel
    return indices


@brief_kernel
def whole_regions(refs: Records) -> Records:
    """The regions that hold each image whole."""
    regions = np.empty(len(refs), REGION)
    for i in range(len(refs)):
        region = regions[i]
        region["top"] = region["left"] = 0
        region["height"], region["width"] = refs[i]["height"], refs[i]["width"]
    return regions


@routine
def _repeats(viewports: Records, i: int) -> bool:
    """Whether a viewport is the same as the one before it, as those of a clip's frames are."""
    count = viewports.strides[0] // 8
    both = array_at(address_of(viewports) + (i - 1) * viewports.strides[0], 2 * count, np.int64)
    differences = 0
    for k in range(count):
        differences |= both[k] ^ both[count + k]
    return differences == 0


@routine
def _copy_lines(rows: Ints, columns: Ints, across: Record, lines: Ints, channels: int, out: NDArray[Any]) -> None:
    """Draws interleaved pixels that are neither resized nor flipped across, so that most of each line is one run."""
    width, pixel_bytes = len(columns), channels * out.itemsize
    begin = min(max(-across["offset"], 0), width)
    end = min(max(across["scaled"] - across["offset"], begin), width)
    y, line_bytes = 0, width * pixel_bytes
    while y < len(rows) and begin < end:
        # Lines that lie as those of the output do are one copy. What lies between their runs is drawn over below.
        first, count = lines[rows[y]], 1
        while y + count < len(rows) and lines[rows[y + count]] == first + count * line_bytes:
            count += 1
        nbytes = (count - 1) * line_bytes + (end - begin) * pixel_bytes
        copy_from_afar(out, y * line_bytes + begin * pixel_bytes, first + columns[begin] * pixel_bytes, nbytes)
        y += count
    for margin in range(width - (end - begin)):
        x = margin if margin < begin else margin + end - begin
        for channel in range(channels):
            offset = (columns[x] * channels + channel) * out.itemsize
            for y in range(len(rows)):
                value = array_at(lines[np.uint64(rows[y])] + offset, 1, out.dtype)[0]
                out[np.uint64((y * width + x) * channels + channel)] = value


@kernel
def render_nearest(
    viewports: Records, regions: Records, lines: Ints, finish: Finish, targets: Records, border: int, final: bool
) -> None:
    """Like `render`, for `whole_regions`. A border other than constant needs viewports that have been cropped once."""
    channels, dtype = len(finish.padding), finish.padding.dtype
    rows = columns = np.empty(0, np.int64)
    scratch = np.empty(_SCRATCH_BYTES, np.uint8)
    for i in range(len(viewports)):
        down, across, region = viewports[i, Y], viewports[i, X], regions[i]
        if i == 0 or not _repeats(viewports, i):
            rows, columns = source_pixels(down, border), source_pixels(across, border)
        area = len(rows) * len(columns)
        out = target = elements_of(targets[i], finish.padding)
        nbytes = area * channels * out.itemsize
        is_staged = final and nbytes <= len(scratch)
        if is_staged:
            out = array_at(address_of(scratch), area * channels, dtype)
        channel_step, pixel_step = (area, 1) if finish.planar else (1, channels)
        if pixel_step == channels and across["step"] == 1 and across["span"] == across["scaled"]:
            _copy_lines(rows, columns, across, lines[region["line"] :], channels, out)
        else:
            for y in range(len(rows)):
                line = array_at(lines[region["line"] + rows[y]], region["width"] * channels, dtype)
                for channel in range(channels):
                    out_line = out[channel * channel_step + y * len(columns) * pixel_step :]
                    for x in range(len(columns)):
                        out_line[np.uint64(x * pixel_step)] = line[np.uint64(columns[x] * channels + channel)]
        if border == _CONSTANT:
            paint(down, across, finish.padding, finish.hole, finish.planar, out)
        if is_staged:
            copy_uncached(target, 0, address_of(scratch), nbytes)
    finish_uncached_stores()
    keep_until_here(scratch)


@kernel
def render_wide(
    viewports: Records, regions: Records, lines: Ints, finish: Finish, targets: Records, highest: float
) -> None:
    """Like `render`. Results are rounded and clamped to `highest`, unless that is 0."""
    channels, dtype = len(finish.padding), finish.padding.dtype
    for i in range(len(viewports)):
        down, across, region = viewports[i, Y], viewports[i, X], regions[i]
        area = down["size"] * across["size"]
        out = elements_of(targets[i], finish.padding)
        channel_step, pixel_step = (area, 1) if finish.planar else (1, channels)
        if region["height"]:
            tops, down_weights = taps(down, region["top"], region["height"])
            lefts, across_weights = taps(across, region["left"], region["width"])
            row = np.empty(region["width"] * channels, np.float32)
            for y in range(len(tops)):
                row[:] = 0
                for k in range(down_weights.shape[1]):
                    line, weight = array_at(lines[region["line"] + tops[y] + k], len(row), dtype), down_weights[y, k]
                    for j in range(len(row)):
                        row[j] += weight * np.float32(line[j])
                corner = (down["begin"] + y) * across["size"] + across["begin"]
                for x in range(len(lefts)):
                    for channel in range(channels):
                        total = np.float32(0)
                        for k in range(across_weights.shape[1]):
                            total += across_weights[x, k] * row[np.uint64((lefts[x] + k) * channels + channel)]
                        at = np.uint64(channel * channel_step + (corner + x) * pixel_step)
                        out[at] = min(max(total + 0.5, 0.0), highest) if highest else total
        paint(down, across, finish.padding, finish.hole, finish.planar, out)
