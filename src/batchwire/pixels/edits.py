"""The kernels by which geometric stages edit viewports. None of them touches a pixel.

Those that are random draw for `viewports[i]` at `positions[i]`. The number of each draw is part of saved state.
"""

import math

from batchwire.arguments import Range
from batchwire.native.jit import Ints, Record, Records, brief_kernel, routine
from batchwire.pixels import viewport
from batchwire.pixels.viewport import X, Y
from batchwire.rng import below, uniform
from batchwire.schema import Size

_TRIES = 10
FIRST_NOISE_DRAW = 3 + 2 * _TRIES
"""The first draw that `random_erase` leaves for the noise in its hole."""


@brief_kernel
def random_resized_crop(
    viewports: Records, rng_key: int, positions: Ints, size: Size, scale: Range, ratio: Range, filter: int
) -> None:
    for i in range(len(viewports)):
        down, across, position = viewports[i, Y], viewports[i, X], positions[i]
        full_height, full_width = down["size"], across["size"]
        for attempt in range(_TRIES):
            share = scale[0] + (scale[1] - scale[0]) * uniform(rng_key, position, 2 + 2 * attempt)
            aspect = ratio[0] * (ratio[1] / ratio[0]) ** uniform(rng_key, position, 3 + 2 * attempt)
            area = share * full_height * full_width
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= full_height and 0 < width <= full_width:
                top = below(rng_key, position, 0, full_height - height + 1)
                left = below(rng_key, position, 1, full_width - width + 1)
                break
        else:  # The middle of the image, at the nearest allowed aspect.
            height = max(1, round(min(full_height, full_width / ratio[0])))
            width = max(1, round(min(full_width, full_height * ratio[1])))
            top, left = (full_height - height) // 2, (full_width - width) // 2
        viewport.crop(down, top, height)
        viewport.crop(across, left, width)
        viewport.resize(down, size[0], filter)
        viewport.resize(across, size[1], filter)


@routine
def resized(height: int, width: int, target: Size, max_size: int) -> Size:
    """The size after `resize`. A target with a width of 0 gives the shorter side. That or `max_size` may be 0."""
    if target[1]:
        return target
    if not target[0]:
        return _fitted(height, width, (max_size, max_size))
    short, long = target[0], int(target[0] * max(height, width) / min(height, width))
    if 0 < max_size < long:
        short, long = max(1, int(max_size * short / long)), max_size
    return (long, short) if width <= height else (short, long)


@brief_kernel
def resize(viewports: Records, target: Size, max_size: int, filter: int) -> None:
    for i in range(len(viewports)):
        height, width = resized(viewports[i, Y]["size"], viewports[i, X]["size"], target, max_size)
        viewport.resize(viewports[i, Y], height, filter)
        viewport.resize(viewports[i, X], width, filter)


@routine
def _fitted(height: int, width: int, bounds: Size) -> Size:
    """The largest size of this aspect within `bounds`. The side that falls short is rounded down."""
    if bounds[0] * width <= bounds[1] * height:
        return bounds[0], max(1, bounds[0] * width // height)
    return max(1, bounds[1] * height // width), bounds[1]


@brief_kernel
def fit(viewports: Records, bounds: Size, filter: int) -> None:
    for i in range(len(viewports)):
        height, width = _fitted(viewports[i, Y]["size"], viewports[i, X]["size"], bounds)
        viewport.resize(viewports[i, Y], height, filter)
        viewport.resize(viewports[i, X], width, filter)


@brief_kernel
def scale_jitter(viewports: Records, rng_key: int, positions: Ints, bounds: Size, scale: Range, filter: int) -> None:
    for i in range(len(viewports)):
        down, across = viewports[i, Y], viewports[i, X]
        factor = scale[0] + (scale[1] - scale[0]) * uniform(rng_key, positions[i], 0)
        factor *= min(bounds[0] / down["size"], bounds[1] / across["size"])
        viewport.resize(down, max(1, int(down["size"] * factor)), filter)
        viewport.resize(across, max(1, int(across["size"] * factor)), filter)


@routine
def _center(axis: Record, size: int) -> None:
    spare = axis["size"] - size  # torchvision rounds a crop's margin to even, and padding's down.
    viewport.crop(axis, round(spare / 2) if spare >= 0 else -(-spare // 2), size)


@brief_kernel
def center_crop(viewports: Records, size: Size) -> None:
    for i in range(len(viewports)):
        _center(viewports[i, Y], size[0])
        _center(viewports[i, X], size[1])


@brief_kernel
def pad(viewports: Records, before: Size, added: Size) -> None:
    for i in range(len(viewports)):
        for dimension in range(2):
            axis = viewports[i, dimension]
            viewport.crop(axis, -before[dimension], axis["size"] + added[dimension])


@brief_kernel
def random_crop(
    viewports: Records, rng_key: int, positions: Ints, size: Size, before: Size, added: Size, if_needed: bool
) -> None:
    for i in range(len(viewports)):
        for dimension in range(2):
            axis = viewports[i, dimension]
            spare = axis["size"] + added[dimension] - size[dimension]
            if spare < 0 and not if_needed:
                raise ValueError("the image is smaller than the crop. Give pad_if_needed=True, or resize it first")
            begin = min(spare, 0) + below(rng_key, positions[i], dimension, abs(spare) + 1)
            viewport.crop(axis, begin - before[dimension], size[dimension])


@brief_kernel
def random_flip(viewports: Records, rng_key: int, positions: Ints, dimension: int, p: float) -> None:
    for i in range(len(viewports)):
        if uniform(rng_key, positions[i], 0) < p:
            viewport.flip(viewports[i, dimension])


@brief_kernel
def random_translate(viewports: Records, rng_key: int, positions: Ints, padding: int) -> None:
    for i in range(len(viewports)):
        for dimension in range(2):
            axis = viewports[i, dimension]
            viewport.crop(axis, below(rng_key, positions[i], dimension, 2 * padding + 1) - padding, axis["size"])


@brief_kernel
def cutout(viewports: Records, rng_key: int, positions: Ints, size: Size) -> None:
    for i in range(len(viewports)):
        for dimension in range(2):
            axis = viewports[i, dimension]
            if axis["size"] < size[dimension]:
                raise ValueError("the cutout does not fit in the image. Put it after a crop, or lower its size")
            begin = below(rng_key, positions[i], dimension, axis["size"] - size[dimension] + 1)
            viewport.erase(axis, begin, size[dimension])


@brief_kernel
def random_erase(viewports: Records, rng_key: int, positions: Ints, p: float, scale: Range, ratio: Range) -> None:
    for i in range(len(viewports)):
        down, across, position = viewports[i, Y], viewports[i, X], positions[i]
        if uniform(rng_key, position, 2) >= p:
            continue
        for attempt in range(_TRIES):
            share = scale[0] + (scale[1] - scale[0]) * uniform(rng_key, position, 3 + 2 * attempt)
            aspect = ratio[0] * (ratio[1] / ratio[0]) ** uniform(rng_key, position, 4 + 2 * attempt)
            area = share * down["size"] * across["size"]
            height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if height < down["size"] and width < across["size"]:
                viewport.erase(down, below(rng_key, position, 0, down["size"] - height + 1), height)
                viewport.erase(across, below(rng_key, position, 1, across["size"] - width + 1), width)
                break
