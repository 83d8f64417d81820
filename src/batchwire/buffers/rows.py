"""A ring's rows as kernels see them, and the kernel that copies rows out."""

import numpy as np

from batchwire.native.jit import Bytes, Ints, Record, kernel, routine
from batchwire.native.memory import CACHE_LINE, array_at, clear, copy, prefetch
from batchwire.native.uncached import copy_uncached, finish_uncached_stores

# The table has a row for each leaf that is not pooled: its place in the schema, its bytes in a slot, and its roles.
PLACE, OFFSET, NBYTES, IS_NEXT, IS_FLAG, IS_INIT_MARK, IS_ID = range(7)
_ADDRESSES = ("table", "rows", "ends", "counts", "dropped_ends", "sums", "lows", "writers", "undo")
_SIZES = ("num_envs", "length", "width", "env_stride", "step_stride", "leaves", "nodes", "inner_nodes", "writer")
RING = np.dtype([(name, np.int64) for name in (*_ADDRESSES, *_SIZES)])
"""A ring as a kernel sees it. Passing one address takes a fraction of the time that passing its arrays would."""
_ROWS_AHEAD = 32
_LONG_VALUE, _LARGE_LEAF = 2048, 4 << 20
"""A leaf of so many bytes would not stay in the cache until it is used, so it is written past it."""


@routine
def table_of(ring: Record) -> Ints:
    return array_at(ring.table, 7 * ring.leaves, np.int64).reshape(ring.leaves, 7)  # type: ignore[no-any-return]


@routine
def bytes_of(ring: Record) -> Bytes:
    return array_at(ring.rows, ring.num_envs * ring.length * ring.width, np.uint8)  # type: ignore[no-any-return]


@routine
def remainder(count: int, length: int) -> int:
    """Returns `count % length`. Without signs it is one instruction."""
    return np.int64(np.uint64(count) % np.uint64(length))  # type: ignore[return-value]


@routine
def start_of(ring: Record, slot: int) -> int:
    """Where a slot's row starts among the ring's bytes."""
    if ring.step_stride == ring.width:
        return slot * ring.width  # type: ignore[no-any-return]
    return slot // ring.length * ring.env_stride + slot % ring.length * ring.step_stride  # type: ignore[no-any-return]


@routine
def prefetch_row(address: int, width: int) -> None:
    """Scattered rows are cache misses, which this lets overlap."""
    for offset in range(0, min(width, 8 * CACHE_LINE) + CACHE_LINE - 1, CACHE_LINE):
        prefetch(address + min(offset, width - 1))


@routine
def copy_value(target: Bytes, at: int, source: int, nbytes: int) -> None:
    """A copy of constant size is one instruction and not a call, so a short value goes in such pieces."""
    if nbytes == 1:
        copy(target, at, source, 1)
    elif nbytes == 4:
        copy(target, at, source, 4)
    elif 32 <= nbytes <= 256:
        for done in range(0, nbytes - 32, 32):
            copy(target, at + done, source + done, 32)
        copy(target, at + nbytes - 32, source + nbytes - 32, 32)
    elif 16 <= nbytes < 32:
        copy(target, at, source, 16)
        copy(target, at + nbytes - 16, source + nbytes - 16, 16)
    else:
        copy(target, at, source, nbytes)


@kernel
def read_rows(address: int, packed: bytes, firsts: Ints, lasts: Ints) -> None:
    """`packed` has the address of each leaf to fill, in the schema's order, or 0 for one that is not wanted."""
    copy_out(array_at(address, 1, RING)[0], np.frombuffer(packed, np.int64), firsts, lasts)


@routine
def copy_out(ring: Record, targets: Ints, firsts: Ints, lasts: Ints) -> None:
    table, rows = table_of(ring), np.empty((len(firsts), 2), np.int64)
    for start in range(-_ROWS_AHEAD, len(firsts), _ROWS_AHEAD):
        stop = min(start + _ROWS_AHEAD, len(firsts))
        for i in range(stop, min(stop + _ROWS_AHEAD, len(firsts))):
            rows[i, 0] = rows[i, 1] = _fetch(ring, firsts[i])
            if lasts[i] != firsts[i]:
                rows[i, 1] = _fetch(ring, lasts[i])
        for leaf in range(len(table) if start >= 0 else 0):
            target, offset, nbytes = targets[table[leaf, PLACE]], table[leaf, OFFSET], table[leaf, NBYTES]
            values, which = array_at(target, len(firsts) * nbytes, np.uint8), np.uint64(table[leaf, IS_NEXT])
            is_large = nbytes >= _LONG_VALUE and len(values) >= _LARGE_LEAF
            for i in range(start, stop if target else start):
                row = rows[np.uint64(i), which]
                if row and is_large:
                    copy_uncached(values, i * nbytes, row + offset, nbytes)
                elif row:
                    copy_value(values, i * nbytes, row + offset, nbytes)
                else:
                    clear(target + i * nbytes, nbytes)
    finish_uncached_stores()


@routine
def _fetch(ring: Record, slot: int) -> int:
    """Starts to load a slot's row, and returns its address, or 0 for padding."""
    if slot < 0:
        return 0
    row = ring.rows + start_of(ring, slot)
    prefetch_row(row, ring.width)
    return row  # type: ignore[no-any-return]
