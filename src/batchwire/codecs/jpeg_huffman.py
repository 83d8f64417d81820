"""Walks a JPEG's Huffman codes from one MCU to another, without decoding any pixels.

Each block codes its first coefficient, the DC, as a difference from the block before. So to go on from some MCU takes
the place of its first bit, and the latest DC of each component, which is called its predictor.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire.codecs.jpeg_header import AC_TABLE, BLOCKS, DC_TABLE, END, FIRST_RESTART, Scan
from batchwire.native.jit import Bytes, Ints, routine
from batchwire.native.memory import address_of, copy
from batchwire.native.words import find_byte, swapped, word_at

BROKEN = -1
"""In the place of a bit's number, this says that the data is not what a whole JPEG has."""

# A walk keeps a row of *marks* for each component. Besides the predictor, they tell of the component's first block in
# the latest MCU: the bit at which it starts, its DC, and the bit that follows the DC.
PREDICTOR, START, FIRST_DC, AFTER_DC = 0, 1, 2, 3
MARKS = (3, 4)

_LOOKUP_BITS = 10
_PADDING = 272  # The end is checked after each block, which has up to 64 symbols of 31 bits.


class Coded(NamedTuple):
    """The coded data of a scan, ready to be walked."""

    bits: Bytes
    """The data without the zero that follows each 0xFF in the file. Restart markers stay."""
    end: int
    """The number of bits before the end marker, or `BROKEN` if another marker or nothing ends them."""
    restarts: int
    lookups: NDArray[np.uint16]
    """For each component's DC table and AC table, the `_entry` that some next bits start with. 0 for a longer code."""


@routine
def read_coded(data: Bytes, scan: Scan) -> Coded:
    lookups = np.empty((2 * len(scan.components), 1 << _LOOKUP_BITS), np.uint16)
    for number in range(len(lookups)):
        _fill_lookup(data, scan.components[number >> 1, number & 1], lookups[number])
    bits, at, size, restarts = np.empty(len(data) + _PADDING, np.uint8), scan.coded_at, 0, 0
    while at < len(data):
        found = find_byte(data, 0xFF, at, len(data) - 1)
        if found == len(data) - 1:
            break
        is_restart = int(data[found + 1] & 0xF8 == FIRST_RESTART)
        copy(bits, size, address_of(data) + at, found + 2 - at)
        size += found - at
        if data[found + 1] and not is_restart:
            return Coded(bits, 8 * size if data[found + 1] == END else BROKEN, restarts, lookups)
        size, at, restarts = size + 1 + is_restart, found + 2, restarts + is_restart
    return Coded(bits, BROKEN, restarts, lookups)


@routine
def _entry(symbol: Any, length: int) -> int:
    """A symbol in the high byte, and in the low one the bits that its code and its value take. A block's end is 0."""
    size = symbol & 15
    return int((symbol if size or symbol == 0xF0 else 0) << 8 | length + size)


@routine
def _fill_lookup(data: Bytes, table: int, lookup: NDArray[np.uint16]) -> None:
    filled, symbol_at = 0, table + 16
    for length in range(1, _LOOKUP_BITS + 1):
        for _ in range(data[table + length - 1]):
            entry, end = _entry(np.int64(data[symbol_at]), length), min(filled + (len(lookup) >> length), len(lookup))
            for at in range(filled, end):
                lookup[np.uint64(at)] = entry
            filled, symbol_at = end, symbol_at + 1
    for at in range(filled, len(lookup)):
        lookup[np.uint64(at)] = 0


@routine
def _search(data: Bytes, table: int, window: Any) -> int:
    """The `_entry` of the code at the top of a word, or 0 if the table has no such code."""
    rest, symbol_at, length = np.int64(window >> 48), table + 16, 1
    while length <= 16:
        count = int(np.int64(data[table + length - 1]))
        if rest >> (16 - length) < count:
            return _entry(np.int64(data[symbol_at + (rest >> (16 - length))]), length)
        rest, symbol_at, length = rest - (count << (16 - length)), symbol_at + count, length + 1
    return 0


@routine
def bits_from(bits: Bytes, at: int) -> Any:
    """A word with bit `at` at its top. At least 57 of its bits count."""
    return swapped(word_at(bits, at >> 3)) << (at & 7)


@routine
def walk(data: Bytes, scan: Scan, coded: Coded, at: int, first: int, end: int, marks: Ints) -> int:
    """Passes the MCUs from `first`, which starts at bit `at`, up to `end`. Returns the bit after them, or `BROKEN`."""
    bits, lookups, components, interval = coded.bits, coded.lookups, scan.components, scan.restart_interval
    if not 0 <= at <= coded.end:
        return BROKEN
    for mcu in range(first, end):
        is_restart = interval > 0 and mcu > 0 and mcu % interval == 0
        if is_restart:
            at = (at + 7 & -8) + 16
            if np.int64(bits_from(bits, at - 16) >> 48) != 0xFF00 | FIRST_RESTART + (mcu // interval - 1) % 8:
                return BROKEN
        for number in range(len(components)):
            predictor, marks[number, START] = 0 if is_restart else marks[number, PREDICTOR], at
            for block in range(components[number, BLOCKS]):
                window = bits_from(bits, at)
                entry = int(np.int64(lookups[2 * number, window >> (64 - _LOOKUP_BITS)]))
                entry = entry or _search(data, components[number, DC_TABLE], window)
                if not entry:
                    return BROKEN
                size, at = entry >> 8 & 15, at + (entry & 63)
                value = np.int64(window >> (64 - (entry & 63))) & (1 << size) - 1
                predictor += value if value >= 1 << size >> 1 else value - (1 << size) + 1
                if block == 0:
                    marks[number, FIRST_DC], marks[number, AFTER_DC] = predictor, at
                coefficient = 1
                while coefficient < 64:
                    # The lookup uses what is left of the last word, so that it need not wait for the next.
                    head, window = window << (entry & 63), bits_from(bits, at)
                    entry = int(np.int64(lookups[2 * number + 1, head >> (64 - _LOOKUP_BITS)]))
                    if entry < 256:
                        entry = entry or _search(data, components[number, AC_TABLE], window)
                        if not entry:
                            return BROKEN
                        if entry < 256:
                            coefficient = 64
                    at, coefficient = at + (entry & 63), coefficient + (entry >> 12) + 1
                if at > coded.end:
                    return BROKEN
            marks[number, PREDICTOR] = predictor
    return at
