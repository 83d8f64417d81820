"""Kernels that find the rows of windows in their episodes, and put each window's values one after another."""

import numpy as np
from numpy.typing import NDArray

from batchwire.native.indices import stretch_of
from batchwire.native.jit import Bytes, Ints, hot_brief_kernel, kernel, routine
from batchwire.native.memory import address_of, copy, prefetch
from batchwire.native.refs import Refs

_BRIEF_BYTES = 2 << 20
"""Copying this much takes less time than winning the GIL back can."""
_VALUES_AHEAD = 32


@hot_brief_kernel
def rows_around(bounds: Ints, rows: Ints, offsets: Ints) -> tuple[Ints, Ints, NDArray[np.bool_]]:
    """The rows at some offsets from each of `rows` in turn, clamped to its episode.

    Episode `e` has the rows from `bounds[e]` up to `bounds[e + 1]`. It also returns refs, as their table and their
    owner, of a bool for each offset that says whether it was clamped.
    """
    around, addresses = np.empty(len(rows) * len(offsets), np.int64), np.empty(len(rows), np.int64)
    is_pad = np.empty(len(around), np.bool_)
    for i in range(len(rows)):
        episode, at = stretch_of(bounds, rows[i]), i * len(offsets)
        first, last = bounds[episode], bounds[episode + 1] - 1
        addresses[i] = address_of(is_pad) + at
        for k in range(len(offsets)):
            row = rows[i] + offsets[k]
            around[at + k], is_pad[at + k] = min(max(row, first), last), (row < first) | (row > last)
    return around, addresses, is_pad


@hot_brief_kernel
def rows_kept(starts: Ints, firsts: Ints, rows: Ints) -> Ints:
    """Renumbers rows that come in runs. The run that begins at `starts[e]` is to begin at `firsts[e]`."""
    kept = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        run = stretch_of(starts, rows[i])
        kept[i] = firsts[run] + rows[i] - starts[run]
    return kept


def stacked(refs: Refs, count: int, nbytes: int) -> Refs:
    """Makes one value of each `count` fixed values of `nbytes`. Those that already follow each other are not copied."""
    stack = _stack_briefly if len(refs.table) * nbytes <= _BRIEF_BYTES else _stack_without_gil
    addresses, copies = stack(refs.table, count, nbytes)
    return Refs(addresses, (refs.owner, copies))


@routine
def _stack(values: Ints, count: int, nbytes: int) -> tuple[Ints, Bytes]:
    addresses, is_apart = np.empty(len(values) // count, np.int64), np.empty(len(values) // count, np.bool_)
    windows_apart = 0
    for i in range(len(addresses)):
        addresses[i], gaps = values[i * count], 0
        for k in range(1, count):
            gaps |= values[i * count + k] - addresses[i] - k * nbytes
        is_apart[i] = gaps != 0
        windows_apart += gaps != 0
    copies, at = np.empty(windows_apart * count * nbytes, np.uint8), 0
    for i in range(len(addresses)):
        if is_apart[i]:
            addresses[i] = address_of(copies) + at
            for k in range(i * count, (i + 1) * count):
                prefetch(values[min(k + _VALUES_AHEAD, len(values) - 1)])
                copy(copies, at, values[k], nbytes)
                at += nbytes
    return addresses, copies


@hot_brief_kernel
def _stack_briefly(values: Ints, count: int, nbytes: int) -> tuple[Ints, Bytes]:
    return _stack(values, count, nbytes)


@kernel
def _stack_without_gil(values: Ints, count: int, nbytes: int) -> tuple[Ints, Bytes]:
    return _stack(values, count, nbytes)
