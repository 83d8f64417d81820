"""Decodes an ordinary JPEG only as far down as a crop reaches, by lowering the height in a copy of its header."""

import numpy as np
import simplejpeg

from batchwire.codecs.jpeg_tiles import SOF0, SOS, TILE, uint16_at
from batchwire.native.jit import Bytes, brief_kernel
from batchwire.native.memory import copy_bytes
from batchwire.native.refs import UPRIGHT, StoredImage, check_pixels

_CONTEXT = 2  # Smooth chroma draws on the lines below.
_DHT, _DQT, _COMMENT, _APP0 = 0xC4, 0xDB, 0xFE, 0xE0
# libjpeg reports its first warning only, and in a file of one scan it gives this one after the last line.
_REST_UNREAD = "extraneous bytes before marker 0xd9"


def decode_upper(image: StoredImage, lines: int) -> Bytes | None:
    """At least the first `lines`, flat and with the pixels of a whole decode; or None where that is needed."""
    height = lines + _CONTEXT
    if image.channels != 3 or image.orientation != UPRIGHT or height + TILE > image.height:
        return None
    check_pixels(image.height, image.width)
    if not len(jpeg := _lowered(image.data, image.height, image.width, height)):
        return None
    pixels = np.empty(height * image.width * 3, np.uint8)
    try:
        simplejpeg.decode_jpeg(jpeg, buffer=pixels)
    except ValueError as error:
        if not str(error).endswith(_REST_UNREAD):
            return None
    return pixels


@brief_kernel
def _lowered(data: Bytes, height: int, width: int, lower: int) -> Bytes:
    """Empty unless it is a baseline JPEG of this size, grey or of three components, with one scan and no restarts."""
    at, size_at, plain = 2, 0, False
    while at + 10 <= len(data) and data[at] == 0xFF and uint16_at(data, at + 2) >= 2:
        marker = data[at + 1]
        if marker == SOF0 and uint16_at(data, at + 5) == height and uint16_at(data, at + 7) == width:
            size_at = at + 5
        elif not (marker in (_DHT, _DQT, _COMMENT) or marker & 0xF0 == _APP0):
            components = data[size_at + 4]
            plain = marker == SOS and size_at > 0 and data[at + 4] == components and components in (1, 3)
            break
        at += 2 + uint16_at(data, at + 2)
    jpeg = np.empty(len(data) if plain else 0, np.uint8)
    if plain:
        copy_bytes(jpeg, data)
        jpeg[size_at], jpeg[size_at + 1] = lower >> 8, lower & 0xFF
    return jpeg
