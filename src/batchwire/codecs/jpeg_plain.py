"""The codec of JPEGs that are kept as they came. Each takes a call of its own.

With a seek index, only the MCUs under a region are decoded. A file that can have none, or about which anything is in
doubt, is decoded whole, and that decides whether it is refused.
"""

from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np
import simplejpeg

from batchwire.codecs import image_files, jpeg_index
from batchwire.codecs.image_files import Rectangle
from batchwire.codecs.jpeg_splice import CUT, splice
from batchwire.native.jit import Bytes, Ints, Records, brief_kernel
from batchwire.native.memory import address_of
from batchwire.native.refs import JPEG, UPRIGHT, StoredImage, check_pixels

BYTES_AT_ONCE = 16 << 20  # Enough that the Python around each call is lost in the decoding.

_MARGIN = 16  # Whole MCUs reach about so much past a region, on its two sides together.


class Crop(NamedTuple):
    """A region of an upright image, and the points of its file's seek index."""

    image: StoredImage
    points: Ints
    region: Rectangle


@brief_kernel
def weigh(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, costs: Ints) -> None:
    """Without a stored index, any region may take the whole image: only the file tells whether it can have one."""
    for i in chosen:
        pixels = refs[i]["height"] * refs[i]["width"]
        if refs[i]["encoding"] == JPEG and refs[i]["seek_index"]:
            pixels = min(pixels, (regions[i]["height"] + _MARGIN) * (regions[i]["width"] + _MARGIN))
        costs[i] = pixels * pixel_bytes


def decode(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, lines: Ints) -> list[Bytes]:
    images = {i: StoredImage.of_ref(refs[i], pixel_bytes) for i in chosen.tolist()}
    wanted = {i: regions[i].item()[:4] for i in images}
    worth, cropped = [i for i, image in images.items() if _is_worth_cropping(image, wanted[i])], {}
    if worth:
        indexes = zip(worth, jpeg_index.points_of(refs, np.array(worth)), strict=True)
        crops = [Crop(images[i], points, wanted[i]) for i, points in indexes]
        cropped = dict(zip(worth, decode_crops(crops), strict=True))
    buffers, first_lines = [], regions["line"].tolist()
    for i, image in images.items():
        pixels = cropped.get(i)
        if pixels is None:
            pixels = _from_whole(image, wanted[i])
        _find_lines(lines, first_lines[i], len(pixels), address_of(pixels), pixels.strides[0])
        buffers.append(pixels)
    return buffers


def _is_worth_cropping(image: StoredImage, region: Rectangle) -> bool:
    check_pixels(image.height, image.width)
    area = image.height * image.width
    saves_time = area - region[2] * region[3] >= max(area // 8, jpeg_index.LEAST_SAVED_PIXELS)
    return saves_time and image.channels == 3 and image.orientation in range(1, 9)


def decode_crops(crops: list[Crop]) -> list[Bytes | None]:
    """Each region as `[H, W, 3]`, with the pixels of a whole decode. None if the splice or libjpeg finds any flaw.

    It takes each step for all of them before the next, since a decode drives Python's own code out of the cache.
    """
    cuts = [_cut_of(*crop) for crop in crops]
    jpegs, places = splice(np.array(cuts, CUT))
    starts, ends, sizes, tops, lefts = places.T.tolist()
    memory = np.empty(sum(sizes), np.uint8)  # malloc keeps one large block for the next call, but frees small ones.
    bounds = pairwise(accumulate(sizes, initial=0))
    work = [(jpegs[start:end], memory[slice(*room)]) for start, end, room in zip(starts, ends, bounds, strict=True)]
    regions: list[Bytes | None] = []
    for crop, cut, pixels, top, left in zip(crops, cuts, list(starmap(_pixels_of, work)), tops, lefts, strict=True):
        if pixels is not None:
            pixels = pixels[top : top + cut[-2], left : left + cut[-1]]
            if crop.image.orientation != UPRIGHT:
                pixels = image_files.turned(pixels, crop.image.orientation).copy()
        regions.append(pixels)
    return regions


def _cut_of(image: StoredImage, points: Ints, region: Rectangle) -> tuple[int, ...]:
    size, region = image_files.as_stored((image.height, image.width), region, image.orientation)
    return address_of(image.data), len(image.data), address_of(points), len(points), *size, *region


def _pixels_of(jpeg: Bytes, memory: Bytes) -> Bytes | None:
    try:
        return simplejpeg.decode_jpeg(jpeg, buffer=memory) if len(jpeg) else None
    except (ValueError, KeyError):  # It has no name for 4:4:1 sampling.
        return None


def _from_whole(image: StoredImage, region: Rectangle) -> Bytes:
    top, left, height, width = region
    whole = image_files.decode_jpeg(image).raw_pixels()
    pixels = whole[top : top + height, left : left + width]
    return pixels.copy() if 4 * pixels.size < whole.size else pixels  # Or a part could hold far more than it weighs.


@brief_kernel
def _find_lines(lines: Ints, first: int, count: int, address: int, stride: int) -> None:
    for y in range(count):
        lines[first + y] = address + y * stride
