"""Cuts the MCUs under a region out of a JPEG, as a smaller JPEG that decodes to the very same pixels.

A row of MCUs is a run of bits, which is copied as it is. Only the DC differences of its first MCU are coded anew, since
that now follows the end of another row. Where the file has restart markers, each starts a new run, and is left out.
"""

from typing import Any

import numpy as np

from batchwire.codecs.jpeg_header import DC_TABLE, END, HUFFMAN_TABLES, RESTART_INTERVAL, Scan, read_scan, write_size
from batchwire.codecs.jpeg_huffman import (
    AFTER_DC,
    BROKEN,
    FIRST_DC,
    MARKS,
    PREDICTOR,
    START,
    Coded,
    bits_from,
    read_coded,
    walk,
)
from batchwire.codecs.jpeg_index import mcu_count, rounded_up, start_from
from batchwire.native.jit import Bytes, Ints, Record, Records, kernel, routine
from batchwire.native.memory import address_of, array_at, copy, keep_until_here
from batchwire.native.words import find_byte, set_word, swapped, word_at

_FILE = ("address", "length", "points", "count", "image_height", "image_width")
CUT = np.dtype([(name, np.int64) for name in (*_FILE, "top", "left", "height", "width")])
"""A file's bytes, the points of its seek index, its size, and a region of it."""

_DC_SIZES = 12  # A difference of two DCs has from 0 to 11 bits.
_RECODED_BYTES = 12  # The most that new DC codes add to a run.
_TABLE_BYTES = 5 + 16 + 16 * 255 + _DC_SIZES  # The most in the segment of one table.
_PADDING = 512 * 10  # libjpeg-turbo leaves its fast path once there are fewer than 512 bytes for each block of an MCU.


@kernel
def splice(cuts: Records) -> tuple[Bytes, Ints]:
    """Makes a JPEG for each `CUT`, all in one buffer.

    It also returns, for each, where it starts and ends there, the bytes of its pixels, and the region's top and left in
    it. A JPEG is empty if its file is not of the size given, or if the points do not fit the file.
    """
    room = _PADDING
    for i in range(len(cuts)):
        room += cuts[i]["length"] + _RECODED_BYTES * cuts[i]["image_height"] + 3 * _TABLE_BYTES
    jpegs, places, at = np.empty(room, np.uint8), np.empty((len(cuts), 5), np.int64), 0
    for i in range(len(cuts)):
        jpeg, places[i, 2], places[i, 3], places[i, 4] = _splice_one(cuts[i])
        places[i, 0] = places[i, 1] = at
        if 0 < len(jpeg) <= room - _PADDING - at:
            copy(jpegs, at, address_of(jpeg), len(jpeg))
            at += len(jpeg)
            places[i, 1] = at + _PADDING
        keep_until_here(jpeg)
    return jpegs, places


@routine
def _splice_one(cut: Record) -> tuple[Bytes, int, int, int]:
    data, points = array_at(cut["address"], cut["length"], np.uint8), array_at(cut["points"], cut["count"], np.int64)
    scan, nothing = read_scan(data), (np.empty(0, np.uint8), 0, 0, 0)
    if not (len(scan.components) and len(points)):
        return nothing
    if scan.height != cut["image_height"] or scan.width != cut["image_width"]:
        return nothing
    top, bottom = _mcu_range(cut["top"], cut["height"], scan.mcu_height, scan.height)
    left, right = _mcu_range(cut["left"], cut["width"], scan.mcu_width, scan.width)
    coded, codes = read_coded(data, scan), np.empty((3, _DC_SIZES), np.int64)
    room = len(data) + _RECODED_BYTES * (bottom - top + coded.restarts)
    jpeg = np.empty(scan.coded_at + 3 * _TABLE_BYTES + 2 * room + 16, np.uint8)

    copy(jpeg, 0, address_of(data), scan.start)
    height = min(bottom * scan.mcu_height, scan.height) - top * scan.mcu_height
    width = min(right * scan.mcu_width, scan.width) - left * scan.mcu_width
    write_size(jpeg, scan.size_at, height, width)
    end = scan.start
    for number in range(len(scan.components)):
        end = _write_dc_table(jpeg, end, data, scan.components[number, DC_TABLE], codes[number])
    set_word(jpeg, end, swapped(np.uint64(0xFF00_0004_0000_0000) | np.uint64(RESTART_INTERVAL << 48)))  # It is 0.
    copy(jpeg, end + 6, address_of(data) + scan.start, scan.coded_at - scan.start)
    end += 6 + scan.coded_at - scan.start

    bits = np.empty(room + 32, np.uint8)
    count = _join_runs(data, scan, coded, points, (top, bottom, left, right), codes, bits, 8 * room)
    if count == BROKEN:
        return nothing
    _append(bits, count, np.uint64(2**64 - 1))
    end = _stuff(bits, rounded_up(count, 8), jpeg, end)
    jpeg[end], jpeg[end + 1] = 0xFF, END
    return jpeg[: end + 2], 3 * height * width, cut["top"] - top * scan.mcu_height, cut["left"] - left * scan.mcu_width


@routine
def _mcu_range(begin: int, length: int, mcu_side: int, side: int) -> tuple[int, int]:
    """The MCUs that some pixels need along one axis.

    Where chroma is subsampled, libjpeg smooths it with the next sample on each side, unless there are only two in all.
    """
    if mcu_side == 8:
        return begin // 8, rounded_up(begin + length, 8)
    return max(min(begin - 1, side - 5), 0) // mcu_side, rounded_up(min(begin + length + 1, side), mcu_side)


@routine
def _write_dc_table(jpeg: Bytes, at: int, data: Bytes, table: int, codes: Ints) -> int:
    """Writes a segment that defines a table again, with a code for every size of difference. Returns its end.

    An optimised table lacks the sizes that its file did not need. They get 16-bit codes after the last one, where JPEG
    always leaves room, so no other code changes. `codes` gets each size's code, as 16 bits above 8 for its length.
    """
    for size in range(_DC_SIZES):
        codes[size] = 0
    code, symbol_at = 0, table + 16
    for length in range(1, 17):
        for _ in range(data[table + length - 1]):
            if data[symbol_at] < _DC_SIZES:
                codes[data[symbol_at]] = code << 8 | length
            code, symbol_at = code + (1 << 16 >> length), symbol_at + 1
    copy(jpeg, at + 4, address_of(data) + table - 1, symbol_at - table + 1)
    end = at + 5 + symbol_at - table
    for size in range(_DC_SIZES):
        if not codes[size]:
            codes[size], jpeg[end] = code << 8 | 16, size
            code, end, jpeg[at + 20] = code + 1, end + 1, jpeg[at + 20] + 1
    jpeg[at], jpeg[at + 1], jpeg[at + 2], jpeg[at + 3] = 0xFF, HUFFMAN_TABLES, end - at - 2 >> 8, end - at - 2 & 0xFF
    return end


@routine
def _join_runs(
    data: Bytes, scan: Scan, coded: Coded, points: Ints, mcus: tuple[int, ...], codes: Ints, bits: Bytes, room: int
) -> int:
    """Fills `bits` with the coded data of a rectangle of MCUs. Returns how many bits that is, or `BROKEN`.

    `head` has the marks of a run's first MCU, with each `FIRST_DC` as a difference from the run before.
    """
    top, bottom, left, right = mcus
    columns, step = rounded_up(scan.width, scan.mcu_width), rounded_up(mcu_count(scan), len(points))
    interval, last = scan.restart_interval or mcu_count(scan), len(scan.components) - 1
    marks, head = np.empty(MARKS, np.int64), np.empty(MARKS, np.int64)
    for number in range(len(head)):
        head[number, PREDICTOR] = 0
    count, at, reached = 0, 0, -1
    for row in range(top, bottom):
        first = row * columns + left
        while first < row * columns + right:
            end = min(row * columns + right, (first // interval + 1) * interval)
            for leg in range(2):  # It walks through the first MCU, and then through the last.
                mcu = end - 1 if leg else first
                if reached < mcu // step * step:
                    at, reached = start_from(points[mcu // step], marks), mcu // step * step
                at, reached = walk(data, scan, coded, at, reached, mcu + 1, marks), mcu + 1
                if at == BROKEN:
                    return BROKEN
                for number in range(last + 1):
                    if leg:
                        head[number, PREDICTOR] = marks[number, PREDICTOR]  # The next run follows this one.
                    else:
                        head[number, START], head[number, AFTER_DC] = marks[number, START], marks[number, AFTER_DC]
                        head[number, FIRST_DC] = marks[number, FIRST_DC] - head[number, PREDICTOR]
            if at < head[last, AFTER_DC] or count + at - head[0, START] + 8 * _RECODED_BYTES > room:
                return BROKEN
            for number in range(last + 1):
                if abs(head[number, FIRST_DC]) >> _DC_SIZES - 1:
                    return BROKEN
                count = _append_dc(bits, count, head[number, FIRST_DC], codes[number])
                stop = head[number + 1, START] if number < last else at
                count = _append_run(bits, count, coded.bits, head[number, AFTER_DC], stop)
            first = end
    return count


@routine
def _append(bits: Bytes, count: int, word: Any) -> None:
    """Writes the top 57 bits of a word, or more, after the first `count` bits."""
    kept = swapped(word_at(bits, count >> 3)) >> 8 >> 56 - (count & 7) << 8 << 56 - (count & 7)
    set_word(bits, count >> 3, swapped(kept | word >> (count & 7)))


@routine
def _append_dc(bits: Bytes, count: int, difference: int, codes: Ints) -> int:
    size = 0
    while abs(difference) >> size:
        size += 1
    value, length = difference if difference >= 0 else difference + (1 << size) - 1, codes[size] & 0xFF
    _append(bits, count, np.uint64(codes[size] >> 8) << 48 | np.uint64(value) << 64 - length - size)
    return int(count + length + size)


@routine
def _append_run(bits: Bytes, count: int, source: Bytes, start: int, stop: int) -> int:
    _append(bits, count, bits_from(source, start))
    to, at = (count >> 3) + 1, start + 8 - (count & 7)
    while at < stop:
        set_word(bits, to, swapped(bits_from(source, at)))
        to, at = to + 7, at + 56
    return count + stop - start


@routine
def _stuff(bits: Bytes, size: int, jpeg: Bytes, end: int) -> int:
    """Copies coded data to the end of a file, in which a zero must follow each 0xFF. Returns the new end."""
    at = 0
    while at < size:
        found = find_byte(bits, 0xFF, at, size)
        copy(jpeg, end, address_of(bits) + at, found - at)
        end += found - at
        jpeg[end], jpeg[end + 1] = 0xFF, 0
        at, end = found + 1, end + 2 * (found < size)
    return end
