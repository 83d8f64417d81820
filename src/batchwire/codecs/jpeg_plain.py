"""The codec of JPEGs that are kept as they came. Each takes a call of its own.

With a seek index, only the MCUs under a region are decoded. A file that can have none, or about which anything is in
doubt, is decoded whole, and that decides whether it is refused.
"""

import numpy as np
import simplejpeg

from batchwire.codecs import image_files, jpeg_index
from batchwire.codecs.image_files import Rectangle
from batchwire.codecs.jpeg_splice import splice
from batchwire.native.jit import Bytes, Ints, Records, brief_kernel
from batchwire.native.memory import address_of
from batchwire.native.refs import JPEG, UPRIGHT, StoredImage, check_pixels

BYTES_AT_ONCE = 1 << 20  # So little that the images are drawn while they are still in the cache.

_MARGIN = 16  # Whole MCUs reach about so much past a region, on its two sides together.


@brief_kernel
def weigh(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, costs: Ints) -> None:
    """Without a stored index, any region may take the whole image: only the file tells whether it can have one."""
    for i in chosen:
        pixels = refs[i]["height"] * refs[i]["width"]
        if refs[i]["encoding"] == JPEG and refs[i]["seek_index"]:
            pixels = min(pixels, (regions[i]["height"] + _MARGIN) * (regions[i]["width"] + _MARGIN))
        costs[i] = pixels * pixel_bytes


def decode(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, lines: Ints) -> list[Bytes]:
    images = {i: (StoredImage.of_ref(refs[i], pixel_bytes), regions[i].item()) for i in chosen.tolist()}
    croppable = [i for i, (image, region) in images.items() if _is_worth_cropping(image, region[:4])]
    points = dict(zip(croppable, jpeg_index.points_of(refs, np.array(croppable)) if croppable else (), strict=True))
    buffers = []
    for i, (image, region) in images.items():
        pixels = decode_region(image, points[i], region[:4]) if len(points.get(i, ())) else None
        if pixels is None:
            pixels = _from_whole(image, region[:4])
        _find_lines(lines, region[4], len(pixels), address_of(pixels), pixels.strides[0])
        buffers.append(pixels)
    return buffers


def _is_worth_cropping(image: StoredImage, region: Rectangle) -> bool:
    check_pixels(image.height, image.width)
    area = image.height * image.width
    saves_time = area - region[2] * region[3] >= max(area // 8, jpeg_index.LEAST_SAVED_PIXELS)
    return saves_time and image.channels == 3 and image.orientation in range(1, 9)


def decode_region(image: StoredImage, points: Ints, region: Rectangle) -> Bytes | None:
    """A region as `[H, W, 3]`, with the pixels of a whole decode. None if the splice or libjpeg finds any flaw."""
    size = image.height, image.width
    if image.orientation != UPRIGHT:
        size, region = image_files.as_stored(size, region, image.orientation)
    jpeg, top, left = splice(image.data, points, size, region)
    if not len(jpeg):
        return None
    try:
        pixels: Bytes = simplejpeg.decode_jpeg(jpeg)[top : top + region[2], left : left + region[3]]
    except (ValueError, KeyError):  # It has no name for 4:4:1 sampling.
        return None
    return pixels if image.orientation == UPRIGHT else image_files.turned(pixels, image.orientation).copy()


def _from_whole(image: StoredImage, region: Rectangle) -> Bytes:
    top, left, height, width = region
    whole = image_files.decode_jpeg(image).raw_pixels()
    pixels = whole[top : top + height, left : left + width]
    return pixels.copy() if 4 * pixels.size < whole.size else pixels  # Or a part could hold far more than it weighs.


@brief_kernel
def _find_lines(lines: Ints, first: int, count: int, address: int, stride: int) -> None:
    for y in range(count):
        lines[first + y] = address + y * stride
