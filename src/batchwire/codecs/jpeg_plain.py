"""The codec of JPEGs that are kept as they came. Each takes a call of its own.

It decodes only as far down as a region reaches, by lowering the height in a copy of the header.
"""

import numpy as np
import simplejpeg

from batchwire.codecs import image_files
from batchwire.codecs.jpeg_header import has_size, read_baseline, write_size
from batchwire.native.jit import Bytes, Ints, Records, brief_kernel
from batchwire.native.memory import address_of, bytes_at, copy_bytes
from batchwire.native.refs import JPEG, UNCHECKED_JPEG, UPRIGHT, StoredImage, check_pixels

BYTES_AT_ONCE = 1 << 20  # So little that the images are drawn while they are still in the cache.

_CONTEXT_LINES = 2  # Smooth chroma draws on the lines below.
_BLOCK_LINES = 16  # To leave out fewer lines than this saves nothing.
# libjpeg reports its first warning only, and in a file of one scan it gives this one after the last line.
_REST_UNREAD = "extraneous bytes before marker 0xd9"


@brief_kernel
def weigh(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, costs: Ints) -> None:
    """Any region may take the whole image, since only the header tells whether the decoder can stop early."""
    for i in chosen:
        costs[i] = refs[i]["height"] * refs[i]["width"] * pixel_bytes


def decode(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, lines: Ints) -> list[Bytes]:
    buffers = []
    for i in chosen.tolist():
        image, (top, left, height, _, line) = StoredImage.of_ref(refs[i], pixel_bytes), regions[i].item()
        # A gap shifts all that follows it, and shows only at the end, so an unchecked JPEG is decoded whole.
        pixels = decode_top(image, top + height) if image.encoding == JPEG else None
        if pixels is None:
            pixels = image_files.decode_jpeg(image).data
        if image.encoding == UNCHECKED_JPEG and refs[i]["origin"]:
            bytes_at(int(refs[i]["origin"]), 8).view(np.int64)[0] = JPEG
        stride = image.width * pixel_bytes
        corner = address_of(pixels) + top * stride + left * pixel_bytes
        lines[line : line + height] = np.arange(corner, corner + height * stride, stride)
        buffers.append(pixels)
    return buffers


def decode_top(image: StoredImage, lines: int) -> Bytes | None:
    """At least the first `lines`, flat and as a whole decode gives them, or None if the whole image is needed."""
    height = lines + _CONTEXT_LINES
    if image.channels != 3 or image.orientation != UPRIGHT or height + _BLOCK_LINES > image.height:
        return None
    check_pixels(image.height, image.width)
    jpeg = _lowered(image.data, image.height, image.width, height)
    if not len(jpeg):
        return None
    pixels = np.empty(height * image.width * 3, np.uint8)
    try:
        simplejpeg.decode_jpeg(jpeg, buffer=pixels)
    except ValueError as error:
        if not str(error).endswith(_REST_UNREAD):
            return None
    return pixels


@brief_kernel
def _lowered(data: Bytes, height: int, width: int, new_height: int) -> Bytes:
    """A copy that declares the new height. It is empty unless the JPEG is simple, and of the given size."""
    size_at, _, simple = read_baseline(data)
    jpeg = np.empty(len(data) if simple and has_size(data, size_at, height, width) else 0, np.uint8)
    if len(jpeg):
        copy_bytes(jpeg, data)
        write_size(jpeg, size_at, new_height, width)
    return jpeg
