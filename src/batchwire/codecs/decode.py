"""From the refs of images, however encoded, to the pixels inside a region of each."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from batchwire.codecs import jpeg_plain, jpeg_tiles, planar, raw, video
from batchwire.errors import FormatError
from batchwire.native.jit import Bytes, Ints, Records, brief_kernel, routine
from batchwire.native.refs import IMAGE_REF, JPEG, PLANAR, RAW, TILED, UNCHECKED_JPEG, VIDEO, StoredImage
from batchwire.native.targets import array_targets, copy_rows

REGION = np.dtype([(name, np.int64) for name in ("top", "left", "height", "width", "line")])
"""A rectangle inside an image. `line` is set here, to the index of its top line in `Lines.addresses`."""


class Codec(Protocol):
    """A module that decodes regions of images in one encoding, and says what they cost.

    Its functions handle the images whose indices are in `chosen`. Their regions are inside them, and not empty.
    """

    BYTES_AT_ONCE: int
    """The most that one call should decode, unless a single region takes more."""

    def weigh(self, refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, costs: Ints) -> None:
        """Sets `costs[i]` to the bytes of pixels that must be decoded to get region `i`."""

    def decode(self, refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, lines: Ints) -> list[Bytes]:
        """Writes the address of each of the regions' lines into `lines`. Returns the buffers that they point into."""


_CODECS: dict[int, Codec] = {
    RAW: raw,
    PLANAR: planar,
    TILED: jpeg_tiles,
    JPEG: jpeg_plain,
    UNCHECKED_JPEG: jpeg_plain,
    VIDEO: video,
}
_ENCODINGS = np.array(list(_CODECS))
_LIMITS = np.array([codec.BYTES_AT_ONCE for codec in _CODECS.values()])


class Lines(NamedTuple):
    """Decoded regions, as the address of each line of interleaved pixels."""

    addresses: Ints
    owner: object
    """Whatever keeps the decoded pixels alive."""


def decode(refs: Records, regions: Records, pixel_bytes: int) -> Lines:
    """Decodes a region of each image. Raw pixels are not copied, so the refs' owner must outlive the result."""
    work = _by_codec(refs, regions)
    lines, buffers = _number_lines(regions), []
    for codec, chosen in work:
        buffers += codec.decode(refs, regions, pixel_bytes, chosen, lines)
    return Lines(lines, buffers)


def decode_image(image: StoredImage) -> Bytes:
    """One whole image as a new `[H, W, C]` array."""
    region = np.array([(0, 0, image.height, image.width, 0)], REGION)
    lines = decode(np.array([image.ref()], IMAGE_REF), region, image.channels)
    pixels = np.empty((image.height, image.width, image.channels), np.uint8)
    copy_rows(array_targets(pixels), lines.addresses, image.width * image.channels)
    return pixels


def parts_to_decode(refs: Records, regions: Records, pixel_bytes: int) -> tuple[Iterator[slice], int]:
    """Cuts the images into runs to decode together, by what their regions cost and their codecs want to hold.

    It also returns the work in all, as the bytes of pixels that are decoded and of those that are then read.
    """
    costs = np.empty(len(refs), np.int64)  # `np.zeros` would let go of the GIL.
    for codec, chosen in _by_codec(refs, regions):
        codec.weigh(refs, regions, pixel_bytes, chosen, costs)
    cuts, touched = _cuts(refs, regions, pixel_bytes, costs, _ENCODINGS, _LIMITS)
    return itertools.starmap(slice, itertools.pairwise(cuts.tolist())), touched


def _by_codec(refs: Records, regions: Records) -> list[tuple[Codec, Ints]]:
    """Each codec that has work, with the indices of its images."""
    indices, counts = _sort_out(refs, regions, _ENCODINGS)
    work = enumerate(zip(_CODECS.values(), counts.tolist(), strict=True))
    return [(codec, indices[number, :count]) for number, (codec, count) in work if count]


@routine
def _codec_number(encoding: int, encodings: Ints) -> int:
    for number in range(len(encodings)):
        if encodings[number] == encoding:
            return number
    raise FormatError(raw.MISFIT)


@brief_kernel
def _sort_out(refs: Records, regions: Records, encodings: Ints) -> tuple[Ints, Ints]:
    """Checks the regions. For each encoding, it returns a row of indices of images, and how many of those count."""
    indices, counts = np.empty((len(encodings), len(refs)), np.int64), np.empty(len(encodings), np.int64)
    for number in range(len(encodings)):
        counts[number] = 0
    for i in range(len(refs)):
        ref, region = refs[i], regions[i]
        if region["height"] == 0:
            continue
        bottom, right = region["top"] + region["height"], region["left"] + region["width"]
        if min(region["top"], region["left"]) < 0 or bottom > ref["height"] or right > ref["width"]:
            raise FormatError("the image is smaller than its dataset's schema says")
        number = _codec_number(ref["encoding"], encodings)
        indices[number, counts[number]] = i
        counts[number] += 1
    return indices, counts


@brief_kernel
def _number_lines(regions: Records) -> Ints:
    """Sets each region's `line`, and returns room for the addresses of all their lines."""
    total = 0
    for i in range(len(regions)):
        regions[i]["line"] = total
        total += regions[i]["height"]
    return np.empty(total, np.int64)


@brief_kernel
def _cuts(
    refs: Records, regions: Records, pixel_bytes: int, costs: Ints, encodings: Ints, limits: Ints
) -> tuple[Ints, int]:
    cuts, count, held, touched = np.empty(len(refs) + 1, np.int64), 1, 0.0, 0
    cuts[0] = 0
    for i in range(len(refs)):
        if regions[i]["height"] == 0:
            continue
        touched += costs[i] + regions[i]["height"] * regions[i]["width"] * pixel_bytes
        if costs[i] == 0:
            continue
        share = costs[i] / limits[_codec_number(refs[i]["encoding"], encodings)]
        if held and held + share > 1:
            cuts[count], count, held = i, count + 1, 0.0
        held += share
    cuts[count] = len(refs)
    return cuts[: count + 1], touched
