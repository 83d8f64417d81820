"""Adjustments of colour and sharpness to one flat, interleaved uint8 image. They round down where torchvision does."""

import math
from typing import Any

import numpy as np

from batchwire.native.jit import Bytes, Floats, Ints, Record, routine
from batchwire.pixels.render_plain import reflected

_ZERO, _HALF, _ONE, _TWO, _FOUR, _SIX = map(np.float32, (0, 0.5, 1, 2, 4, 6))
_RED, _GREEN, _BLUE = map(np.float32, (0.2989, 0.587, 0.114))
_LIFT = np.float32(255.999 / 255)  # so that a level which a turn of hue keeps is not rounded down to the next
_SIGMAS = 5  # A Gaussian has under a millionth of its weight further out.


@routine
def _level(value: Any) -> Any:
    return np.uint8(np.int32(min(max(value, _ZERO), np.float32(255))))


@routine
def _grey(red: Any, green: Any, blue: Any) -> Any:
    return np.int32(np.float32(red) * _RED + np.float32(green) * _GREEN + np.float32(blue) * _BLUE)


@routine
def mean_grey(pixels: Bytes, channels: int) -> float:
    total = 0
    if channels == 3:
        for j in range(len(pixels) // 3):
            total += _grey(pixels[3 * j], pixels[3 * j + 1], pixels[3 * j + 2])
    else:
        for j in range(len(pixels)):
            total += pixels[j]
    return total * channels / len(pixels)


@routine
def blend(pixels: Bytes, other: float, factor: Any) -> None:
    rest = np.float32(other) * (_ONE - factor)
    for j in range(len(pixels)):
        pixels[j] = _level(np.float32(pixels[j]) * factor + rest)


@routine
def saturate(pixels: Bytes, factor: Any) -> None:
    for j in range(len(pixels) // 3):
        red, green, blue = np.float32(pixels[3 * j]), np.float32(pixels[3 * j + 1]), np.float32(pixels[3 * j + 2])
        rest = np.float32(_grey(red, green, blue)) * (_ONE - factor)
        pixels[3 * j] = _level(red * factor + rest)
        pixels[3 * j + 1] = _level(green * factor + rest)
        pixels[3 * j + 2] = _level(blue * factor + rest)


@routine
def _at_hue(sextant: Any, most: Any, chroma: Any) -> Any:
    sextant -= _SIX * np.float32(np.int32(sextant / _SIX))
    return _level((most - chroma * min(max(min(sextant, _FOUR - sextant), _ZERO), _ONE)) * _LIFT)


@routine
def turn_hue(pixels: Bytes, turns: Any) -> None:
    for j in range(len(pixels) // 3):
        red, green, blue = np.float32(pixels[3 * j]), np.float32(pixels[3 * j + 1]), np.float32(pixels[3 * j + 2])
        most = max(red, green, blue)
        chroma = most - min(red, green, blue)
        base = _ZERO if most == red else _TWO if most == green else _FOUR
        lean = green - blue if most == red else blue - red if most == green else red - green
        hue = base + lean / max(chroma, _ONE) + _SIX * (turns + _ONE)
        pixels[3 * j] = _at_hue(hue + np.float32(5), most, chroma)
        pixels[3 * j + 1] = _at_hue(hue + np.float32(3), most, chroma)
        pixels[3 * j + 2] = _at_hue(hue + _ONE, most, chroma)


@routine
def posterize(pixels: Bytes, bits: int) -> None:
    kept = np.uint8(0xFF << (8 - bits) & 0xFF)
    for j in range(len(pixels)):
        pixels[j] &= kept


@routine
def solarize(pixels: Bytes, threshold: float) -> None:
    least = np.int32(math.ceil(threshold))
    for j in range(len(pixels)):
        pixels[j] = pixels[j] ^ np.uint8(0xFF if np.int32(pixels[j]) >= least else 0)


@routine
def _levels(counts: Ints, equalize: bool, table: Bytes) -> None:
    """What each level of a channel becomes, given its histogram."""
    low, high, total = 255, 0, 0
    for level in range(256):
        table[level] = level
        total += counts[level]
        if counts[level]:
            low, high = min(low, level), level
    step, darker = (total - counts[high]) // 255, 0
    for level in range(256):
        if equalize and step:
            table[level] = min((darker + step // 2) // step, 255)
        elif not equalize and high > low:
            table[level] = _level(np.float32(level - low) / (np.float32(high - low) * np.float32(1 / 255)))
        darker += counts[level]


@routine
def spread_levels(pixels: Bytes, channels: int, equalize: bool) -> None:
    """Equalises each channel's histogram, or else stretches it to span 0 to 255."""
    counts, table = np.empty(256, np.int64), np.empty(256, np.uint8)
    for channel in range(channels):
        levels = pixels[channel:]
        counts[:] = 0
        for j in range(len(pixels) // channels):
            counts[levels[np.uint64(j * channels)]] += 1
        _levels(counts, equalize, table)
        for j in range(len(pixels) // channels):
            levels[np.uint64(j * channels)] = table[levels[np.uint64(j * channels)]]


@routine
def sharpen(source: Bytes, height: int, width: int, channels: int, factor: Any, out: Bytes) -> None:
    """Blends with a 3x3 smoothing in which the centre weighs 5 of 13. The outermost pixels stay."""
    stride = width * channels
    columns = np.empty(stride, np.float32)
    left, middle, right = columns, columns[channels:], columns[2 * channels :]
    for y in range(1, height - 1):
        above, line, under = source[(y - 1) * stride :], source[y * stride :], source[(y + 1) * stride :]
        for j in range(stride):
            columns[j] = np.float32(above[j]) + np.float32(line[j]) + np.float32(under[j])
        centres, out_line = line[channels:], out[y * stride + channels :]
        for j in range(stride - 2 * channels):
            centre = np.float32(centres[j])
            smooth = np.int32((left[j] + middle[j] + right[j] + _FOUR * centre) * np.float32(1 / 13) + _HALF)
            out_line[j] = _level(centre + (np.float32(smooth) - centre) * (_ONE - factor))


@routine
def _gaussian(radius: int, sigma: float) -> Floats:
    radius = min(radius, int(_SIGMAS * sigma))
    weights, total = np.empty(2 * radius + 1, np.float32), 0.0
    for k in range(len(weights)):
        weights[k] = math.exp(-0.5 * ((k - radius) / sigma) ** 2)
        total += weights[k]
    for k in range(len(weights)):
        weights[k] /= np.float32(total)
    return weights


@routine
def blur(source: Bytes, height: int, width: int, channels: int, op: Record, out: Bytes) -> None:
    """A Gaussian, down the columns and then along each line, with the image reflected at its edges."""
    down, across = _gaussian(op["radius_y"], op["amount"]), _gaussian(op["radius_x"], op["amount"])
    stride, margin = width * channels, len(across) // 2
    padded, totals = np.empty(stride + 2 * margin * channels, np.float32), np.empty(stride, np.float32)
    row = padded[margin * channels :]
    for y in range(height):
        row[:] = 0
        for k in range(len(down)):
            line, weight = source[reflected(y + k - len(down) // 2, height) * stride :], down[k]
            for j in range(stride):
                row[j] += weight * np.float32(line[j])
        for x in range(margin):
            for channel in range(channels):
                padded[x * channels + channel] = row[reflected(x - margin, width) * channels + channel]
                row[(width + x) * channels + channel] = row[reflected(width + x, width) * channels + channel]
        totals[:] = _HALF
        for k in range(len(across)):
            shifted, weight = padded[k * channels :], across[k]
            for j in range(stride):
                totals[j] += weight * shifted[j]
        out_line = out[y * stride :]
        for j in range(stride):
            out_line[j] = _level(totals[j])
