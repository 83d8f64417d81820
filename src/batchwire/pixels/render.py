"""The main pixel kernel: resamples, converts and pads each uint8 image straight into its place in a batch."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire.native.float_formats import narrow
from batchwire.native.jit import Bytes, Floats, Ints, Record, Records, kernel, routine
from batchwire.native.memory import (
    CACHE_LINE,
    address_of,
    array_at,
    borrowed,
    copy,
    keep_until_here,
    prefetch,
)
from batchwire.native.targets import elements_of
from batchwire.native.uncached import finish_uncached_stores, store_uncached
from batchwire.pixels.edits import FIRST_NOISE_DRAW
from batchwire.pixels.resample import resample
from batchwire.pixels.viewport import X, Y
from batchwire.rng import uniform

MOST_CHANNELS = 4
_RUN = 192  # A multiple of any number of channels, and of a cache line.
_SMALL_BYTES = 16 << 10


class Finish(NamedTuple):
    """What becomes of the resampled pixels. Each array has a value per channel."""

    scale: Floats
    shift: Floats
    padding: NDArray[Any]
    """The colour of the padding. Its dtype tells the kernel the element type of the output."""
    hole: NDArray[Any]
    planar: bool
    """Whether the output is `[C, H, W]` rather than `[H, W, C]`."""


@routine
def paint(
    down: Record, across: Record, padding: NDArray[Any], hole: NDArray[Any], planar: bool, out: NDArray[Any]
) -> None:
    """Fills the padding above, below, left and right, and then the hole."""
    height, width, channels = down["size"], across["size"], len(padding)
    channel_step, pixel_step = (height * width, 1) if planar else (1, channels)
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
        colour = hole if index == len(rectangles) - 1 else padding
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
def _separate(pixels: Bytes, channels: int, area: int, planes: Bytes) -> None:
    if channels == 3:  # A constant stride lets LLVM vectorise the usual case.
        red, green, blue = planes, planes[area:], planes[2 * area :]
        for j in range(area):
            red[j], green[j], blue[j] = pixels[3 * j], pixels[3 * j + 1], pixels[3 * j + 2]
        return
    for j in range(area):
        for channel in range(channels):
            planes[np.uint64(channel * area + j)] = pixels[np.uint64(j * channels + channel)]


@routine
def _start_if_small(region: Record, lines: Ints, channels: int) -> int:
    """The address of a small region, to prefetch it, or else 0. It ends before the CPU's prefetcher catches on."""
    if not region["height"]:
        return 0
    first, last = lines[region["line"]], lines[region["line"] + region["height"] - 1]
    return first if 0 <= last - first <= _SMALL_BYTES - region["width"] * channels else 0


@routine
def _convert(
    pixels: Bytes, scales: Floats, shifts: Floats, run: NDArray[Any], target: Record, at: int, final: bool, ahead: int
) -> None:
    """Converts `pixels` into the target, from its element `at` on.

    It converts, writes out and prefetches by short turns, so that the arithmetic hides the waits for memory.
    """
    out, size, begin = elements_of(target, run), run.itemsize, 0
    end = -(target["address"] + at * size) % CACHE_LINE // size  # Then each run is whole cache lines.
    while begin < len(pixels):
        part = pixels[begin:end]
        if ahead:
            for offset in range(0, _RUN, CACHE_LINE):
                prefetch(ahead + begin + offset)
        made = address_of(part)
        if size > 1:
            scale, shift, made = scales[begin % _RUN :], shifts[begin % _RUN :], address_of(run)
            for j in range(len(part)):
                run[j] = narrow(np.float32(part[j]) * scale[j] + shift[j], run)
        if final:
            store_uncached(out, (at + begin) * size, made, len(part) * size)
        else:
            copy(out, (at + begin) * size, made, len(part) * size)
        begin, end = end, end + _RUN


@kernel
def render(
    viewports: Records, regions: Records, lines: Ints, finish: Finish, fills: Bytes, targets: Records, final: bool
) -> None:
    """Writes image `i` into `targets[i]`, which must have room for the size of `viewports[i]`.

    `fills` has the colours of the padding and of the hole, before they are converted. `final` says that no step reads
    the result, which then goes past the cache.
    """
    channels, dtype, largest = len(finish.scale), finish.padding.dtype, 0
    planes = channels if finish.planar else 1
    for i in range(len(viewports)):
        largest = max(largest, viewports[i, Y]["size"] * viewports[i, X]["size"] * channels)
    # One image at a time, so that it stays in the cache. The rest is for its planes, and for a run of any dtype.
    scratch, factors = np.empty(2 * largest + 4 * _RUN, np.uint8), np.empty((2 * planes, 2 * _RUN), np.float32)
    for plane in range(planes):
        for j in range(2 * _RUN):
            channel = plane if finish.planar else j % channels
            factors[plane, j], factors[planes + plane, j] = finish.scale[channel], finish.shift[channel]
    run = array_at(address_of(scratch), _RUN, dtype)
    pixels, separated = borrowed(scratch)[4 * _RUN :], borrowed(scratch)[4 * _RUN + largest :]
    addresses, repeated, padding, hole = borrowed(lines), borrowed(factors), borrowed(fills)[0], borrowed(fills)[1]
    for i in range(len(viewports)):
        down, across, region = viewports[i, Y], viewports[i, X], regions[i]
        if region["height"]:
            resample(
                down, across, region, addresses[region["line"] : region["line"] + region["height"]], channels, pixels
            )
        paint(down, across, padding, hole, False, pixels)
        source, count = pixels, down["size"] * across["size"] * channels // planes
        if planes > 1:
            _separate(pixels, channels, count, separated)
            source = separated
        ahead = _start_if_small(regions[i + 1], addresses, channels) if i + 1 < len(viewports) else 0
        for plane in range(planes):
            at = plane * count
            _convert(
                source[at : at + count],
                repeated[plane],
                repeated[planes + plane],
                run,
                targets[i],
                at,
                final,
                ahead and ahead + at,
            )
    finish_uncached_stores()
    keep_until_here((scratch, factors, lines, fills))


@kernel
def repaint(viewports: Records, finish: Finish, targets: Records) -> None:
    """Paints rendered images with fills that were given after a conversion, which no uint8 pixel may convert to."""
    for i in range(len(viewports)):
        down, across = viewports[i, Y], viewports[i, X]
        out = elements_of(targets[i], finish.padding)
        paint(down, across, finish.padding, finish.hole, finish.planar, out)


@kernel
def paint_noise(
    viewports: Records, finish: Finish, scale: Floats, shift: Floats, rng_key: int, positions: Ints, targets: Records
) -> None:
    """Fills the hole of each rendered image with `normal * scale + shift`."""
    channels = len(scale)
    for i in range(len(viewports)):
        down, across = viewports[i, Y], viewports[i, X]
        area = down["size"] * across["size"]
        out = elements_of(targets[i], finish.hole)
        channel_step, pixel_step = (area, 1) if finish.planar else (1, channels)
        draw, spare = FIRST_NOISE_DRAW, 0.0
        for y in range(down["hole_begin"], down["hole_end"]):
            for x in range(across["hole_begin"], across["hole_end"]):
                for channel in range(channels):
                    normal = spare
                    if (draw - FIRST_NOISE_DRAW) % 2 == 0:  # Box and Muller's method gives two at a time.
                        radius = math.sqrt(-2 * math.log(1 - uniform(rng_key, positions[i], draw)))
                        angle = 2 * math.pi * uniform(rng_key, positions[i], draw + 1)
                        normal, spare = radius * math.cos(angle), radius * math.sin(angle)
                    draw += 1
                    at = channel * channel_step + (y * across["size"] + x) * pixel_step
                    out[at] = narrow(np.float32(normal) * scale[channel] + shift[channel], out)
