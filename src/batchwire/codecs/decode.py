"""From image refs, however encoded, to the pixels inside a region on each."""

from typing import NamedTuple

import numpy as np

from batchwire.codecs import image_files, jpeg_tiles
from batchwire.codecs.jpeg_partial import decode_upper
from batchwire.errors import FormatError
from batchwire.native.jit import Bytes, Ints, Records, brief_kernel
from batchwire.native.memory import address_of, bytes_at
from batchwire.native.refs import IMAGE_REF, JPEG, RAW, TILED, UNCHECKED_JPEG, StoredImage
from batchwire.native.targets import array_targets, copy_rows

REGION = np.dtype([(name, np.int64) for name in ("top", "left", "height", "width", "line")])
"""A rectangle inside an image. `decode` sets `line`, the index of its top line in `Lines.addresses`."""


class Lines(NamedTuple):
    """Decoded regions, as the address of each line of interleaved uint8 pixels."""

    addresses: Ints
    owner: object


def decode(refs: Records, regions: Records, channels: int) -> Lines:
    """Raw pixels are not copied, so the refs' owner must outlive the result."""
    lines, whole, pending = _sort_out(refs, regions, channels)
    owners = []
    for i in whole:
        image, (top, left, height, _, line) = StoredImage.of_ref(refs[i], channels), regions[i].item()
        # A gap shifts all that follows it, and shows only at the end, so an unchecked JPEG is decoded whole.
        pixels = decode_upper(image, top + height) if image.encoding == JPEG else None
        if pixels is None:
            pixels = image_files.decode_jpeg(image).data
        if image.encoding == UNCHECKED_JPEG and refs[i]["origin"]:
            bytes_at(int(refs[i]["origin"]), 8).view(np.int64)[0] = JPEG
        stride = image.width * channels
        corner = address_of(pixels) + top * stride + left * channels
        lines[line : line + height] = np.arange(corner, corner + height * stride, stride)
        owners.append(pixels)
    while len(pending):
        pixels, pending = jpeg_tiles.decode_tiles(refs, regions, channels, pending, lines)
        owners.append(pixels)
    return Lines(lines, owners)


def decode_image(image: StoredImage) -> Bytes:
    """One whole image as a new `[H, W, C]` array."""
    region = np.array([(0, 0, image.height, image.width, 0)], REGION)
    lines = decode(np.array([image.ref()], IMAGE_REF), region, image.channels)
    pixels = np.empty((image.height, image.width, image.channels), np.uint8)
    copy_rows(array_targets(pixels), lines.addresses, image.width * image.channels)
    return pixels


@brief_kernel
def _sort_out(refs: Records, regions: Records, channels: int) -> tuple[Ints, Ints, Ints]:
    """The lines, filled in for raw images; then the images to decode whole, and those to decode by tile."""
    total = 0
    for i in range(len(refs)):
        regions[i]["line"] = total
        total += regions[i]["height"]
    lines = np.empty(total, np.int64)
    whole, tiled = np.empty(len(refs), np.int64), np.empty(len(refs), np.int64)
    n_whole = n_tiled = 0
    for i in range(len(refs)):
        ref, region = refs[i], regions[i]
        stride = ref["width"] * channels
        if region["height"] == 0:
            continue
        bottom, right = region["top"] + region["height"], region["left"] + region["width"]
        if min(region["top"], region["left"]) < 0 or bottom > ref["height"] or right > ref["width"]:
            raise FormatError("the image is smaller than its dataset's schema says")
        if ref["encoding"] == RAW and ref["length"] == ref["height"] * stride:
            corner = ref["address"] + region["top"] * stride + region["left"] * channels
            own = lines[region["line"] :]
            for y in range(region["height"]):
                own[y] = corner + y * stride
        elif ref["encoding"] == JPEG or ref["encoding"] == UNCHECKED_JPEG:
            whole[n_whole] = i
            n_whole += 1
        elif ref["encoding"] == TILED and (channels == 1 or channels == 3):
            tiled[n_tiled] = i
            n_tiled += 1
        else:
            raise FormatError("the stored image is damaged: its bytes do not fit its size and encoding")
    return lines, whole[:n_whole], tiled[:n_tiled]
