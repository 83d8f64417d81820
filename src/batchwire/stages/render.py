"""The main pixel kernel: resamples, converts and pads each uint8 image straight into its place in a batch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire.jit import Bytes, Floats, Ints, Record, Records, kernel, routine
from batchwire.memory import CACHE_LINE, array_at, borrowed, keep_until_here, prefetch
from batchwire.stages.formats import narrow
from batchwire.stages.resample import resample
from batchwire.stages.view import X, Y

MOST_CHANNELS = 4
_RUN = 768  # a multiple of any number of channels, and of any vector's length
_PREFETCH_BYTES = 4096


class Finish(NamedTuple):
    """What becomes of the resampled pixels. Each array has a value per channel."""

    scale: Floats
    shift: Floats
    padding: NDArray[Any]
    """In the output's element type, which it thereby tells the kernel."""
    hole: NDArray[Any]
    planar: bool
    """`[C, H, W]` rather than `[H, W, C]`."""


@routine
def _convert_interleaved(pixels: Bytes, scales: Floats, shifts: Floats, out: NDArray[Any]) -> None:
    for begin in range(0, len(out), _RUN):
        source, target = pixels[begin:], out[begin : begin + _RUN]
        for j in range(len(target)):
            target[j] = narrow(np.float32(source[j]) * scales[j] + shifts[j], out)


@routine
def _convert_planar(pixels: Bytes, scale: Floats, shift: Floats, out: NDArray[Any]) -> None:
    channels = len(scale)
    area = len(out) // channels
    if channels == 3:  # A constant stride lets LLVM vectorise the usual case.
        red, green, blue = out[:area], out[area:], out[2 * area :]
        a, b, c, d, e, f = scale[0], scale[1], scale[2], shift[0], shift[1], shift[2]
        for j in range(area):
            x, y, z = np.float32(pixels[3 * j]), np.float32(pixels[3 * j + 1]), np.float32(pixels[3 * j + 2])
            red[j], green[j], blue[j] = narrow(x * a + d, out), narrow(y * b + e, out), narrow(z * c + f, out)
        return
    for channel in range(channels):
        source, plane = pixels[channel:], out[channel * area :]
        for j in range(area):
            plane[j] = narrow(np.float32(source[np.uint64(j * channels)]) * scale[channel] + shift[channel], out)


@routine
def paint(down: Record, across: Record, finish: Finish, out: NDArray[Any]) -> None:
    """Fills the padding above, below, left and right, and then the hole."""
    height, width, channels = down["size"], across["size"], len(finish.scale)
    channel_step, pixel_step = (height * width, 1) if finish.planar else (1, channels)
    rectangles = (
        (np.int64(0), down["begin"], np.int64(0), width),
        (down["end"], height, np.int64(0), width),
        (down["begin"], down["end"], np.int64(0), across["begin"]),
        (down["begin"], down["end"], across["end"], width),
        (down["hole_begin"], down["hole_end"], across["hole_begin"], across["hole_end"]),
    )
    for index in range(len(rectangles)):
        top, bottom, left, right = rectangles[index]
        if left == right:
            continue
        colour = finish.hole if index == len(rectangles) - 1 else finish.padding
        if channels == 3:  # The usual case, in a third as many short loops.
            red, green, blue, step = colour[0], colour[1], colour[2], np.uint64(channel_step)
            for y in range(top, bottom):
                for x in range(left, right):
                    at = np.uint64((y * width + x) * pixel_step)
                    out[at], out[at + step], out[at + step + step] = red, green, blue
            continue
        for channel in range(channels):
            value = colour[channel]
            for y in range(top, bottom):
                for x in range(left, right):
                    out[np.uint64(channel * channel_step + (y * width + x) * pixel_step)] = value


@routine
def _prefetch_start(window: Record, lines: Ints, channels: int) -> None:
    """A small image ends before the CPU's own prefetcher has caught on."""
    length = window["width"] * channels
    for line in lines[window["line"] : window["line"] + min(window["height"], _PREFETCH_BYTES // max(length, 1))]:
        for offset in range(0, length, CACHE_LINE):
            prefetch(line + offset)


@kernel
def render(views: Records, windows: Records, lines: Ints, finish: Finish, targets: Ints) -> None:
    """Writes image `i` at the address `targets[i]`, which must have room for the size of `views[i]`."""
    channels, largest = len(finish.scale), 0
    for i in range(len(views)):
        largest = max(largest, views[i, Y]["size"] * views[i, X]["size"])
    scratch = np.empty(largest * channels, np.uint8)  # One image at a time, so that it stays in the cache.
    pixels, addresses = borrowed(scratch), borrowed(lines)
    scales, shifts = np.empty(_RUN, np.float32), np.empty(_RUN, np.float32)
    for j in range(_RUN):
        scales[j], shifts[j] = finish.scale[j % channels], finish.shift[j % channels]
    for i in range(len(views)):
        down, across, window = views[i, Y], views[i, X], windows[i]
        out = array_at(targets[i], down["size"] * across["size"] * channels, finish.padding.dtype)
        if i + 1 < len(views):
            _prefetch_start(windows[i + 1], addresses, channels)
        if window["height"]:
            resample(
                down,
                across,
                window,
                addresses[window["line"] : window["line"] + window["height"]],
                channels,
                pixels,
            )
        if finish.planar and channels > 1:
            _convert_planar(pixels, finish.scale, finish.shift, out)
        else:
            _convert_interleaved(pixels, scales, shifts, out)
        paint(down, across, finish, out)
    keep_until_here((scratch, lines))
