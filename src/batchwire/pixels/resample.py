"""The pixels that a viewport shows, as interleaved uint8, with the antialiasing of Pillow and torchvision."""

import math

import numpy as np

from batchwire.codecs.decode import REGION
from batchwire.native import vectors
from batchwire.native.jit import Bytes, Floats, Ints, Record, Records, brief_kernel, routine
from batchwire.native.memory import array_at, borrowed, copy_bytes, keep_until_here
from batchwire.pixels.viewport import BILINEAR, X, Y, shown

_RUN = 32  # values blended at once down the columns
_PIXEL = 4  # values in the vector that holds one pixel
_ROWS = 4  # rows that share each load of a horizontal weight


@routine
def _support(axis: Record) -> float:
    """How far, in source pixels, the filter reaches to each side."""
    return float(axis["filter"] * max(axis["span"] / axis["scaled"], 1.0))


@routine
def _centre(axis: Record, pixel: int) -> float:
    return float((pixel + 0.5) * axis["span"] / axis["scaled"])


@routine
def _reach(axis: Record) -> tuple[int, int]:
    """The first of the source pixels that the shown ones draw on, and how many they are."""
    begin, last = shown(axis)
    end = last + 1
    if axis["span"] != axis["scaled"]:
        begin = max(int(_centre(axis, begin) - _support(axis) + 0.5), 0)
        end = min(int(_centre(axis, last) + _support(axis) + 0.5), axis["span"])
    return axis["start"] + begin, end - begin


@brief_kernel
def regions_of(viewports: Records) -> Records:
    """The region of each image that must be decoded for its viewport."""
    regions = np.empty(len(viewports), REGION)
    for i in range(len(viewports)):
        down, across, region = viewports[i, Y], viewports[i, X], regions[i]
        region["top"], region["height"] = _reach(down)
        region["left"], region["width"] = _reach(across)
        if down["begin"] == down["end"] or across["begin"] == across["end"]:
            region["top"] = region["left"] = region["height"] = region["width"] = 0
    return regions


@routine
def _weight(filter: int, distance: float) -> float:
    if filter == BILINEAR:
        return max(1.0 - distance, 0.0)
    if distance < 1.0:  # Keys' cubic with a = -0.5
        return (1.5 * distance - 2.5) * distance * distance + 1.0
    return ((2.5 - 0.5 * distance) * distance - 4.0) * distance + 2.0 if distance < 2.0 else 0.0


@routine
def taps(axis: Record, region_begin: int, region_size: int) -> tuple[Ints, Floats]:
    """For each shown pixel, the first region pixel that it draws on, and the weights from there on."""
    support, origin = _support(axis), region_begin - axis["start"]
    count = 1 if axis["span"] == axis["scaled"] else min(math.ceil(2 * support), region_size)
    firsts = np.empty(axis["end"] - axis["begin"], np.int64)
    weights = np.empty((len(firsts), count), np.float32)
    shrink = axis["filter"] / support
    for i in range(len(firsts)):
        pixel = axis["offset"] + axis["step"] * (axis["begin"] + i)
        centre = _centre(axis, pixel) - origin
        first = pixel - origin if axis["span"] == axis["scaled"] else int(centre - support + 0.5)
        firsts[i] = first = min(max(first, 0), region_size - count)
        total = 0.0
        for k in range(count):
            weights[i, k] = _weight(axis["filter"], abs(first + k + 0.5 - centre) * shrink)
            total += weights[i, k]
        for k in range(count):
            weights[i, k] /= np.float32(total)
    return firsts, weights


@routine
def _blend_runs(lines: Ints, weights: Floats, count: int, length: int, row: Floats) -> None:
    for run in range((length + _RUN - 1) // _RUN):
        at = min(run * _RUN, length - _RUN)  # The last run overlaps, so as not to read past the line.
        total = vectors.zeros(_RUN)
        for k in range(count):
            total = vectors.add_weighted(total, array_at(lines[k], length, np.uint8), at, weights[k])
        vectors.store(row, at, total)


@routine
def _blend_lines(lines: Ints, weights: Floats, length: int, row: Floats) -> None:
    count = len(weights)
    while weights[count - 1] == 0:
        count -= 1
    if length < _RUN:
        for j in range(length):
            row[j] = 0
            for k in range(count):
                row[j] += weights[k] * np.float32(array_at(lines[k], length, np.uint8)[j])
    elif count == 2:  # A constant count is unrolled, which halves the time.
        _blend_runs(lines, weights, 2, length, row)
    elif count == 3:
        _blend_runs(lines, weights, 3, length, row)
    elif count == 4:
        _blend_runs(lines, weights, 4, length, row)
    else:
        _blend_runs(lines, weights, count, length, row)


@routine
def _blend_pixels(rows: Floats, firsts: Ints, weights: Floats, count: int, channels: int, out: Floats) -> None:
    """The rest of a pixel's vector holds the next pixel's values, which the next store overwrites."""
    pitch, out_pitch = len(rows) // _ROWS, len(out) // _ROWS
    for j in range(len(firsts)):
        a = b = c = d = vectors.zeros(_PIXEL)
        at = firsts[j] * channels
        for k in range(count):
            weight = weights[j, k]
            a = vectors.add_weighted(a, rows, at, weight)
            b = vectors.add_weighted(b, rows, at + pitch, weight)
            c = vectors.add_weighted(c, rows, at + 2 * pitch, weight)
            d = vectors.add_weighted(d, rows, at + 3 * pitch, weight)
            at += channels
        vectors.store(out, j * channels, a)
        vectors.store(out, j * channels + out_pitch, b)
        vectors.store(out, j * channels + 2 * out_pitch, c)
        vectors.store(out, j * channels + 3 * out_pitch, d)


@routine
def _blend_across(rows: Floats, firsts: Ints, weights: Floats, channels: int, out: Floats) -> None:
    count = weights.shape[1]
    if count == 2:
        _blend_pixels(rows, firsts, weights, 2, channels, out)
    elif count == 3:
        _blend_pixels(rows, firsts, weights, 3, channels, out)
    elif count == 4:
        _blend_pixels(rows, firsts, weights, 4, channels, out)
    else:
        _blend_pixels(rows, firsts, weights, count, channels, out)


@routine
def _round(values: Floats, out: Bytes) -> None:
    for j in range(len(out)):
        out[j] = min(max(np.int32(values[j] + np.float32(0.5)), np.int32(0)), np.int32(255))


@routine
def _mirror(line: Bytes, channels: int, out: Bytes) -> None:
    last = len(line) // channels - 1
    if channels == 3:  # A constant stride lets LLVM vectorise the usual case.
        for j in range(last + 1):
            at = np.uint64(3 * (last - j))
            out[3 * j], out[3 * j + 1], out[3 * j + 2] = (
                line[at],
                line[at + np.uint64(1)],
                line[at + np.uint64(2)],
            )
        return
    for channel in range(channels):
        for j in range(last + 1):
            out[np.uint64(j * channels + channel)] = line[np.uint64((last - j) * channels + channel)]


@routine
def resample(down: Record, across: Record, region: Record, lines: Ints, channels: int, out: Bytes) -> None:
    """Writes the shown pixels of one image into `out`, `[size, size, channels]` but flat. Padding is skipped."""
    length, stride = region["width"] * channels, across["size"] * channels
    height, width = down["end"] - down["begin"], (across["end"] - across["begin"]) * channels
    corner = down["begin"] * stride + across["begin"] * channels
    if down["span"] == down["scaled"] and across["span"] == across["scaled"]:
        downward, forward = down["step"] > 0, across["step"] > 0
        for y in range(height):
            line = array_at(lines[y if downward else height - 1 - y], length, np.uint8)
            if forward:
                copy_bytes(out[corner + y * stride :], line)
            else:
                _mirror(line, channels, out[corner + y * stride :])
        return

    tops, owner_down = taps(down, region["top"], region["height"])
    owner_lefts, owner_across = taps(across, region["left"], region["width"])
    pitch, out_pitch = length + _PIXEL, width + _PIXEL
    scratch = np.zeros(_ROWS * (pitch + out_pitch), np.float32)
    down_weights, across_weights, lefts = borrowed(owner_down), borrowed(owner_across), borrowed(owner_lefts)
    rows, blended = borrowed(scratch)[: _ROWS * pitch], borrowed(scratch)[_ROWS * pitch :]
    for y in range(0, height, _ROWS):
        for r in range(min(_ROWS, height - y)):
            _blend_lines(lines[tops[y + r] :], down_weights[y + r], length, rows[r * pitch :])
        _blend_across(rows, lefts, across_weights, channels, blended)
        for r in range(min(_ROWS, height - y)):
            at = corner + (y + r) * stride
            _round(blended[r * out_pitch :], out[at : at + width])
    keep_until_here((owner_down, owner_across, owner_lefts, scratch))
