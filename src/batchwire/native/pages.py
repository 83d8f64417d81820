"""Advice to the system about the pages of mapped files. Without `madvise`, as on Windows, none is given."""

import contextlib
import mmap
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numba import types

from batchwire.native.jit import Ints, kernel
from batchwire.native.memory import array_at
from batchwire.paging import advise

_CAN_ADVISE = hasattr(mmap, "MADV_WILLNEED")
# Linux ignores what one call asks beyond a limit of the device. Large calls are cheaper; small ones fill any gaps.
_CALL_SIZES = (1 << 20, 128 << 10)
_STRINGS = (pa.large_binary(), pa.large_string())
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


def buffer_table(columns: Sequence[pa.Array]) -> Ints:
    """Describes the buffers of one key's column in each block of a dataset, for `fetch_rows`."""
    blocks = [list(_buffers(column)) for column in columns]
    most = max(map(len, blocks), default=0)  # Only some parts may have seek indexes.
    padded = [buffers + [(0, 0, 0, 0)] * (most - len(buffers)) for buffers in blocks]
    return np.array(padded, np.int64).reshape(len(columns), most, 4)


def fetch_rows(pieces: Ints, tables: Sequence[Ints]) -> None:
    """Starts reading rows into the page cache, and no others. A piece is a block, and a first row and an end in it."""
    for indirect in (False, True):  # Offsets first: reading one that is not on its way would fetch much around it.
        for table in tables:
            fetch_ranges(_ranges(pieces, table, indirect))


def fetch_ranges(ranges: Ints) -> None:
    """Starts reading mapped bytes into the page cache. `ranges` is `[n, 2]`: the first address, and the end."""
    if _CAN_ADVISE:
        _fetch(ranges, mmap.PAGESIZE, mmap.MADV_WILLNEED)


def release(mappings: Sequence[pa.Buffer]) -> None:
    """Takes whole read-only mappings of files out of the process's memory. Any other memory would be zeroed.

    Their pages stay cached while there is room. Less than a whole mapping would not do, since touching a page also
    maps its cached neighbours.
    """
    if _CAN_ADVISE:
        ranges = [(mapping.address, mapping.address + mapping.size) for mapping in mappings]
        _advise(np.array(ranges, np.int64).reshape(-1, 2), mmap.MADV_DONTNEED)


@contextlib.contextmanager
def sparingly(mapping: pa.Buffer) -> Iterator[None]:
    """Within this, touching a page reads no others. The headers of a file then cost pages, not megabytes."""
    if _CAN_ADVISE:
        advise(mapping.address, mapping.size, mmap.MADV_RANDOM)  # Not a kernel: opening must not wait for numba.
    yield
    if _CAN_ADVISE:
        advise(mapping.address, mapping.size, mmap.MADV_NORMAL)


def _buffers(column: pa.Array, width: int = 1, offsets: int = 0) -> Iterator[tuple[int, int, int, int]]:
    """For each buffer: its address, its size, the bytes of an item, and the address of each row's first item, or 0."""
    kind = column.type
    if isinstance(column, pa.ExtensionArray):
        yield from _buffers(column.storage, width, offsets)
    elif pa.types.is_struct(kind):
        for number in range(kind.num_fields):
            yield from _buffers(column.field(number), width, offsets)
    elif pa.types.is_fixed_size_list(kind):
        yield from _buffers(column.values, width * kind.list_size, offsets)
    elif pa.types.is_primitive(kind):
        yield *_extent(column.buffers()[1]), width * kind.bit_width // 8, offsets
    elif width == 1 and not offsets and (pa.types.is_large_list(kind) or kind in _STRINGS):
        address, size = _extent(column.buffers()[1])
        yield address, size, 8, 0
        if pa.types.is_large_list(kind):
            yield from _buffers(column.values, 1, address)
        else:
            yield *_extent(column.buffers()[2]), 1, address


def _extent(buffer: pa.Buffer | None) -> tuple[int, int]:
    return (0, 0) if buffer is None else (buffer.address, buffer.size)


@kernel
def _ranges(pieces: Ints, buffers: Ints, indirect: bool) -> Ints:
    """The addresses of each piece in each buffer that has offsets, or in each that has none."""
    ranges = np.zeros((buffers.shape[1] * len(pieces), 2), np.int64)
    for buffer in range(buffers.shape[1]):
        for i in range(len(pieces)):
            address, size, width, offsets = buffers[pieces[i, 0], buffer]
            if (offsets != 0) == indirect:
                first, end = pieces[i, 1], pieces[i, 2]
                if indirect:
                    items = array_at(offsets, end + 1, np.int64)
                    first, end = items[first], items[end]
                # Damaged offsets stay inside the buffer. The 8 bytes more hold the offset that ends the last row.
                low, high = min(max(first * width, 0), size), min(max(end * width + 8, 0), size)
                ranges[buffer * len(pieces) + i, 0], ranges[buffer * len(pieces) + i, 1] = address + low, address + high
    return ranges


@kernel
def _fetch(ranges: Ints, page: int, advice: int) -> None:
    """Joins ranges that follow one another within a page."""
    low = high = 0
    for i in range(len(ranges) + 1):
        address, end = (ranges[i, 0], ranges[i, 1]) if i < len(ranges) else (-1, -1)
        if not low <= address < high + page:
            for most in _CALL_SIZES:
                for at in range(low, high, most):
                    _madvise(at, min(high - at, most), advice)
            low = high = address - address % page
        if end > address:
            high = max(high, end)


@kernel
def _advise(ranges: Ints, advice: int) -> None:
    for i in range(len(ranges)):
        _madvise(ranges[i, 0], ranges[i, 1] - ranges[i, 0], advice)
