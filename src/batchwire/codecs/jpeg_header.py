"""The one parser of a JPEG's segments, for kernels and for Python code."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchwire.native.jit import Bytes, Ints, brief_kernel, routine

# Markers, by the byte that follows their 0xFF. There are eight restart markers and sixteen application markers.
BASELINE, EXTENDED, PROGRESSIVE, HUFFMAN_TABLES, FIRST_RESTART, END, SCAN = 0xC0, 0xC1, 0xC2, 0xC4, 0xD0, 0xD9, 0xDA
QUANTISATION_TABLES, RESTART_INTERVAL, FIRST_APPLICATION, EXIF_OR_XMP, COMMENT = 0xDB, 0xDD, 0xE0, 0xE1, 0xFE

_USUAL_MARKERS = {BASELINE, EXTENDED, PROGRESSIVE, HUFFMAN_TABLES, QUANTISATION_TABLES, RESTART_INTERVAL, COMMENT}
_USUAL_MARKERS |= set(range(FIRST_APPLICATION, FIRST_APPLICATION + 16)) - {EXIF_OR_XMP}

# The columns of `Scan.components`.
DC_TABLE, AC_TABLE, BLOCKS = 0, 1, 2


class Scan(NamedTuple):
    """The header of a sequential JPEG that has all its components in one scan.

    The scan is a grid of MCUs, row after row. An MCU has one or more 8x8 blocks of each component in turn.
    """

    components: Ints
    """For each component, where its two Huffman tables start, and its blocks in an MCU. A table is the number of codes
    of each length from 1 to 16, and then their symbols."""
    size_at: int
    start: int
    """Where the scan's own segment starts."""
    coded_at: int
    restart_interval: int
    """The MCUs between restart markers, or 0."""
    height: int
    width: int
    mcu_height: int
    mcu_width: int


@routine
def _uint16_at(data: Bytes, at: int) -> int:
    return int(np.int64(data[at]) * 256 + np.int64(data[at + 1]))


@routine
def _next_segment(data: Bytes, at: int) -> tuple[int, int, int]:
    """The marker, start and end of the first segment from `at` on, past any stray bytes and coded data.

    The marker is `END` also if the file stops before a whole segment.
    """
    for start in range(at, len(data) - 1):
        if data[start] != 0xFF:
            continue
        marker = int(np.int64(data[start + 1]))
        if marker <= 1 or marker == 0xFF or marker & 0xF8 == FIRST_RESTART:  # These are part of coded data.
            continue
        end = start + 2 + (max(_uint16_at(data, start + 2), 2) if start + 4 <= len(data) else 2)
        return marker if end <= len(data) else END, start, end
    return END, len(data), len(data)


@brief_kernel
def _segment_from(data: Bytes, at: int) -> tuple[int, int, int]:
    return _next_segment(data, at)


def coded_data(data: memoryview, at: int) -> memoryview:
    """The coded data of the scan whose segment ends at `at`."""
    return data[at : _segment_from(np.frombuffer(data, np.uint8), at)[1]]


def segments(data: memoryview) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each whole segment before the end marker. A segment's body starts 4 bytes in."""
    array = np.frombuffer(data, np.uint8)
    marker, start, end = _segment_from(array, 2)
    while marker != END:
        yield marker, start, end
        marker, start, end = _segment_from(array, end)


def untagged_size(data: bytes) -> tuple[int, int] | None:
    """The height and width of a usual JPEG that has no EXIF or XMP to turn it. None for any other file."""
    at, size = 2, None
    for marker, start, end in segments(memoryview(data)):
        if start != at or marker not in _USUAL_MARKERS:
            return size if start == at and marker == SCAN else None
        if marker in (BASELINE, EXTENDED, PROGRESSIVE):
            frame = data[start + 4 : end]
            if size or len(frame) not in (9, 15) or frame[0] != 8 or frame[5] != len(frame) // 3 - 2:
                return None
            size = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
        at = end
    return None


@routine
def read_baseline(data: Bytes) -> tuple[int, int]:
    """Where a baseline JPEG's size is written, and where its coded data starts.

    Both are 0 for any other kind of JPEG, and for a header with stray bytes.
    """
    at, size_at = 2, 0
    while True:
        marker, start, end = _next_segment(data, at)
        if marker == END or start != at:
            return 0, 0
        if marker == SCAN and size_at:
            return size_at, end
        if marker == BASELINE and end >= start + 10:
            size_at = start + 5
        at = end


@routine
def read_scan(data: Bytes) -> Scan:
    """The header of a grey or three-component JPEG. It has no components for any other kind than `Scan` describes.

    This checks what its readers rely on. All else is for libjpeg to refuse.
    """
    tables, components = np.empty(256, np.int64), np.empty((3, 3), np.int64)
    for name in range(len(tables)):
        tables[name] = 0
    at, size_at, count, interval = 2, 0, 0, 0
    while True:
        marker, start, end = _next_segment(data, at)
        if marker in (END, SCAN) or start != at:
            break
        if marker in (BASELINE, EXTENDED) and end >= start + 10 and end == start + 10 + 3 * data[start + 9]:
            size_at, count = start + 5, int(np.int64(data[start + 9]))
        elif marker == RESTART_INTERVAL and end == start + 6:
            interval = _uint16_at(data, start + 4)
        elif marker == HUFFMAN_TABLES:
            _find_tables(data, start + 4, end, tables)
        at = end
    if marker != SCAN or start != at or count not in (1, 3) or end != start + 8 + 2 * count:
        return Scan(components[:0], 0, 0, 0, 0, 0, 0, 0, 0)

    is_usual, most_down, most_across = data[start + 4] == count, 1, 1
    for number in range(count):
        in_frame, in_scan, component = size_at + 5 + 3 * number, start + 5 + 2 * number, components[number]
        sampling = int(np.int64(data[in_frame + 1])) if count > 1 else 0x11
        most_down, most_across = max(most_down, sampling & 15), max(most_across, sampling >> 4)
        component[BLOCKS] = (sampling & 15) * (sampling >> 4)
        component[DC_TABLE] = tables[data[in_scan + 1] >> 4]
        component[AC_TABLE] = tables[16 + (data[in_scan + 1] & 15)]
        is_usual &= data[in_frame] == data[in_scan] and component[BLOCKS] > 0
        is_usual &= component[DC_TABLE] > 0 and component[AC_TABLE] > 0
    height, width = _uint16_at(data, size_at), _uint16_at(data, size_at + 2)
    count = count if is_usual and height and width else 0
    return Scan(components[:count], size_at, start, end, interval, height, width, 8 * most_down, 8 * most_across)


@routine
def _find_tables(data: Bytes, at: int, end: int, tables: Ints) -> None:
    """Notes where each whole table in a segment starts, under the byte that names it."""
    while at + 17 <= end:
        table_end = at + 17
        for length in range(1, 17):
            table_end += data[at + length]
        if table_end <= end:
            tables[data[at]] = at + 1
        at = table_end


@routine
def has_size(data: Bytes, size_at: int, height: int, width: int) -> bool:
    return _uint16_at(data, size_at) == height and _uint16_at(data, size_at + 2) == width


@routine
def write_size(data: Bytes, size_at: int, height: int, width: int) -> None:
    data[size_at], data[size_at + 1] = height >> 8, height & 0xFF
    data[size_at + 2], data[size_at + 3] = width >> 8, width & 0xFF
