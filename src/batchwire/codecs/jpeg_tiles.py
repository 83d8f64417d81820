"""The codec of JPEGs that can be cropped before they are decoded.

A restart marker after every 16x16 block makes a JPEG a grid of tiles that decode independently. To read
crops, the tiles under them are spliced into one new JPEG, the mosaic, which is decoded in a single call
however many images it draws on. Chroma is upsampled within each tile (`fastupsample`), so a pixel does not
depend on its tile's neighbours in the mosaic.
"""

import tempfile
from typing import Any

import numpy as np
import PIL.Image
import simplejpeg
from llvmlite import ir
from numba import types

from batchwire.codecs.jpeg_header import END, FIRST_RESTART, has_size, read_baseline, write_size
from batchwire.codecs.raw import MISFIT
from batchwire.errors import FormatError
from batchwire.native.jit import Bytes, Ints, Records, brief_kernel, intrinsic, kernel, routine
from batchwire.native.memory import address_of, array_at, copy_bytes

TILE = 16
MAX_SIDE = 65500 // TILE * TILE
"""libjpeg's limit, in whole tiles."""
BYTES_AT_ONCE = 28 << 20  # With its padding, a mosaic stays under 32 MiB, above which malloc maps fresh pages.

_MOSAIC_COLUMNS = 250
_MOSAIC_TILES = (MAX_SIDE // TILE - 1) * _MOSAIC_COLUMNS // 2
"""So many fit in a JPEG's height, even if half of the mosaic is padding."""
_GREY_TILE = (0x28, 0xA2, 0x8A, 0x00)  # six empty blocks, in the standard Huffman codes
_SEARCHED = 64  # So many bytes are searched for markers at once.


def encode_tiled(image: PIL.Image.Image, quality: int) -> Bytes:
    """A baseline 4:2:0 JPEG with the standard Huffman tables, which any decoder reads."""
    colour = image.convert("RGB")
    colour.info = {}  # Pillow would copy a comment, and only images with equal headers share a mosaic.
    with tempfile.TemporaryFile() as file:  # Pillow releases the GIL only when it encodes to a real file.
        colour.save(file, "JPEG", quality=quality, subsampling="4:2:0", restart_marker_blocks=1)
        file.seek(0)
        return np.frombuffer(file.read(), np.uint8)


@brief_kernel
def weigh(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, costs: Ints) -> None:
    """A region takes the tiles under it, which reach about half a tile past it on each side."""
    for i in chosen:
        costs[i] = (regions[i]["height"] + TILE) * (regions[i]["width"] + TILE) * pixel_bytes


def decode(refs: Records, regions: Records, pixel_bytes: int, chosen: Ints, lines: Ints) -> list[Bytes]:
    if pixel_bytes not in (1, 3):
        raise FormatError(MISFIT)
    mosaics = []
    while len(chosen):
        pixels, chosen = _decode_mosaic(refs, regions, pixel_bytes, chosen, lines)
        mosaics.append(pixels)
    return mosaics


def _decode_mosaic(refs: Records, regions: Records, channels: int, pending: Ints, lines: Ints) -> tuple[Bytes, Ints]:
    """Decodes the regions of the first pending image and of those that have its tables, as far as they fit.

    Fills their entries in `lines`. Returns the pixels that those point into, and the images still pending.
    """
    jpeg, pixels, height, width, others = _splice(refs, regions, channels, pending, lines)
    colorspace = "RGB" if channels == 3 else "GRAY"
    try:
        decoded = simplejpeg.decode_jpeg(jpeg, colorspace, fastupsample=True, buffer=pixels)
    except ValueError as error:
        raise FormatError(f"the stored JPEG is damaged: {error}") from error
    if decoded.shape != (height, width, channels):
        raise FormatError("the stored JPEG is damaged: it declares two sizes")
    return pixels, others


@intrinsic
def _marker_bits(_: Any, address: Any) -> Any:
    """Bit `i` is set where a marker (0xFF, then 0xD0 to 0xDF) starts at byte `i`. Reads `_SEARCHED + 1` bytes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), _SEARCHED)
        here, after = (
            builder.load(builder.inttoptr(at, vector.as_pointer()), align=1)
            for at in (args[0], builder.add(args[0], args[0].type(1)))
        )
        prefixed = builder.icmp_unsigned("==", here, vector([0xFF] * _SEARCHED))
        code = builder.and_(after, vector([0xF0] * _SEARCHED))
        marked = builder.and_(prefixed, builder.icmp_unsigned("==", code, vector([FIRST_RESTART] * _SEARCHED)))
        return builder.bitcast(marked, ir.IntType(_SEARCHED))

    return types.uint64(types.int64), generate


@intrinsic
def _lowest_bit(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate


@routine
def _same_tables(data: Bytes, header: Bytes, size_at: int) -> bool:
    if len(data) < len(header):
        return False
    differences = 0
    for i in range(len(header)):
        differences += (data[i] != header[i]) & ((i < size_at) | (i >= size_at + 4))
    return differences == 0


@routine
def _find_tiles(data: Bytes, count: int, starts: Ints) -> bool:
    """Given `starts[0]`, finds where each of `count` tiles ends, its marker included."""
    found, at = 0, starts[0]
    while found < count and at + _SEARCHED < len(data):
        markers = _marker_bits(address_of(data) + at)
        while markers and found < count:
            found += 1
            starts[found] = at + _lowest_bit(markers) + 2
            markers &= markers - np.uint64(1)
        at += _SEARCHED
    while found < count and at + 1 < len(data):
        if data[at] == 0xFF and data[at + 1] & 0xF0 == FIRST_RESTART:
            found += 1
            starts[found] = at + 2
        at += 1
    if found < count:
        return False
    # Markers count from 0 to 7, which shows a lost or spurious one before it shifts the picture.
    for tile in range(count):
        code = data[starts[tile + 1] - 1]
        if code != FIRST_RESTART + tile % 8 and not (code == END and tile == count - 1):
            return False
    return True


@routine
def _tile_range(begin: int, length: int) -> tuple[int, int]:
    return begin // TILE, (begin + length + TILE - 1) // TILE


@routine
def _pad_row(jpeg: Bytes, end: int, placed: int, columns: int) -> tuple[int, int]:
    while placed % columns:
        for k in range(4):
            jpeg[end + k] = _GREY_TILE[k]
        jpeg[end + 4], jpeg[end + 5] = 0xFF, FIRST_RESTART + placed % 8
        end, placed = end + 6, placed + 1
    return end, placed


@kernel
def _splice(
    refs: Records, regions: Records, channels: int, pending: Ints, lines: Ints
) -> tuple[Bytes, Bytes, int, int, Ints]:
    """Lays each region's rows of tiles side by side in the mosaic. A row that does not fit starts the next."""
    lead = array_at(refs[pending[0]]["address"], refs[pending[0]]["length"], np.uint8)
    size_at, header_end = read_baseline(lead)
    if not size_at:
        raise FormatError("the stored JPEG is damaged: it has no header")
    header = lead[:header_end]

    chosen, others = np.empty(len(pending), np.int64), np.empty(len(pending), np.int64)
    n_chosen = n_others = n_bytes = n_tiles = widest = most_tiles = 0
    for i in pending:
        ref, region = refs[i], regions[i]
        data = array_at(ref["address"], ref["length"], np.uint8)
        top, bottom = _tile_range(region["top"], region["height"])
        left, right = _tile_range(region["left"], region["width"])
        full = n_chosen > 0 and n_tiles + (bottom - top) * (right - left) > _MOSAIC_TILES
        if full or not _same_tables(data, header, size_at):
            others[n_others] = i
            n_others += 1
            continue
        if not has_size(data, size_at, ref["height"], ref["width"]):
            raise FormatError("the stored JPEG is damaged: its size is not the recorded one")
        chosen[n_chosen] = i
        n_chosen += 1
        n_bytes += len(data)
        n_tiles += (bottom - top) * (right - left)
        widest = max(widest, right - left)
        most_tiles = max(most_tiles, bottom * ((ref["width"] + TILE - 1) // TILE))

    columns = max(widest, min(n_tiles, _MOSAIC_COLUMNS))
    stride = columns * TILE * channels
    # A row is padded with fewer tiles than the next one starts with, hence the bound on grey tiles.
    jpeg = np.empty(n_bytes + 6 * (n_tiles + columns), np.uint8)
    starts = np.empty(most_tiles + 1, np.int64)
    copy_bytes(jpeg, header)
    starts[0] = end = header_end
    placed = 0
    for i in chosen[:n_chosen]:
        ref, region = refs[i], regions[i]
        data = array_at(ref["address"], ref["length"], np.uint8)
        top, bottom = _tile_range(region["top"], region["height"])
        left, right = _tile_range(region["left"], region["width"])
        per_row = (ref["width"] + TILE - 1) // TILE
        if not _find_tiles(data, (bottom - 1) * per_row + right, starts):
            raise FormatError("the stored JPEG is damaged: a restart marker is missing")
        for row in range(top, bottom):
            if placed % columns + right - left > columns:
                end, placed = _pad_row(jpeg, end, placed, columns)
            corner = placed // columns * TILE * stride
            corner += (placed % columns * TILE + region["left"] % TILE) * channels
            for y in range(max(row * TILE, region["top"]), min((row + 1) * TILE, region["top"] + region["height"])):
                lines[region["line"] + y - region["top"]] = corner + y % TILE * stride
            first, last = row * per_row + left, row * per_row + right
            copy_bytes(jpeg[end:], data[starts[first] : starts[last]])
            for tile in range(first, last):
                end += starts[tile + 1] - starts[tile]
                jpeg[end - 1] = FIRST_RESTART + placed % 8
                placed += 1
    end, placed = _pad_row(jpeg, end, placed, columns)
    jpeg[end - 1] = END

    height, width = placed // columns * TILE, columns * TILE
    write_size(jpeg, size_at, height, width)
    pixels = np.empty(height * stride, np.uint8)
    for i in chosen[:n_chosen]:
        for line in range(regions[i]["line"], regions[i]["line"] + regions[i]["height"]):
            lines[line] += address_of(pixels)
    return jpeg[:end], pixels, height, width, others[:n_others]
