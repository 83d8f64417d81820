"""The one parser of a JPEG's segments, for kernels and for Python code."""

from collections.abc import Iterator

import numpy as np

from batchwire.native.jit import Bytes, brief_kernel, routine

# Markers, by the byte that follows their 0xFF. There are eight restart markers and sixteen application markers.
BASELINE, HUFFMAN_TABLES, FIRST_RESTART, END, SCAN = 0xC0, 0xC4, 0xD0, 0xD9, 0xDA
QUANTISATION_TABLES, FIRST_APPLICATION, COMMENT = 0xDB, 0xE0, 0xFE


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


@routine
def read_baseline(data: Bytes) -> tuple[int, int, bool]:
    """Where a baseline JPEG's size is written, where its coded data starts, and whether it is simple.

    A simple one is grey or has three components, in one scan with no restarts. The places are 0 for any other kind of
    JPEG than baseline, and for a header with stray bytes.
    """
    at, size_at, simple = 2, 0, True
    while True:
        marker, start, end = _next_segment(data, at)
        if marker == END or start != at:
            return 0, 0, False
        if marker == SCAN and size_at:
            components = data[size_at + 4]
            return size_at, end, simple and end > start + 4 and data[start + 4] == components and components in (1, 3)
        if marker == BASELINE and end >= start + 10:
            size_at, simple = start + 5, simple and not size_at
        elif marker not in (HUFFMAN_TABLES, QUANTISATION_TABLES, COMMENT) and marker & 0xF0 != FIRST_APPLICATION:
            simple = False
        at = end


@routine
def has_size(data: Bytes, size_at: int, height: int, width: int) -> bool:
    return _uint16_at(data, size_at) == height and _uint16_at(data, size_at + 2) == width


@routine
def write_size(data: Bytes, size_at: int, height: int, width: int) -> None:
    data[size_at], data[size_at + 1] = height >> 8, height & 0xFF
    data[size_at + 2], data[size_at + 3] = width >> 8, width & 0xFF
