"""Targets: the places that kernels write to, each with its length.

A target's length comes from the memory itself, and not from what is to be written there. So under
`NUMBA_BOUNDSCHECK=1`, a kernel that would write past its sample's place in a batch raises an `IndexError`.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from batchwire.native.jit import Bytes, Ints, Record, Records, brief_kernel, kernel, routine
from batchwire.native.memory import CACHE_LINE, address_of, array_at, copy, prefetch

TARGET = np.dtype([("address", np.int64), ("length", np.int64)])
"""`length` is in bytes. Whoever makes a target keeps its memory alive."""

_ROWS_AHEAD = 8


def aligned_bytes(count: int) -> Bytes:
    """New memory that starts on a cache line, so that `store_uncached` can write to it past the cache."""
    block = np.empty(count + CACHE_LINE, np.uint8)
    return block[-address_of(block) % CACHE_LINE :][:count]


def batch_targets(pieces: Iterable[tuple[torch.Tensor, int, int]]) -> Records:
    """For each `(leaf, begin, end)` in turn, a target for each of those rows. A leaf's rows must follow each other."""
    return _targets(np.array([(leaf.data_ptr(), leaf.nbytes, leaf.shape[0], *rows) for leaf, *rows in pieces]))


def array_targets(array: np.ndarray) -> Records:
    """A target for each row of a contiguous array."""
    return _targets(np.array([(address_of(array), array.nbytes, len(array), 0, len(array))]))


@brief_kernel
def _targets(pieces: Ints) -> Records:
    total = 0
    for i in range(len(pieces)):
        total += pieces[i, 4] - pieces[i, 3]
    targets, at = np.empty(total, TARGET), 0
    for i in range(len(pieces)):
        address, nbytes, rows, begin, end = pieces[i, 0], pieces[i, 1], pieces[i, 2], pieces[i, 3], pieces[i, 4]
        if begin < 0 or end > rows:
            raise IndexError("a target lies outside its array")
        length = nbytes // max(rows, 1)
        for row in range(begin, end):
            targets[at]["address"], targets[at]["length"] = address + row * length, length
            at += 1
    return targets


@routine
def elements_of(target: Record, like: NDArray[Any]) -> NDArray[Any]:
    """A target, or the ref of a raw image, as a flat array with the element type of `like`."""
    return array_at(target["address"], target["length"] // like.itemsize, like.dtype)  # type: ignore[no-any-return]


@kernel
def copy_rows(targets: Records, sources: Ints, nbytes: int) -> None:
    """Copies `nbytes` from each of the addresses `sources` to the start of its target."""
    for i in range(len(targets)):
        if i + _ROWS_AHEAD < len(sources):  # Shuffled rows are cache misses; overlap them.
            for offset in range(0, min(nbytes, 8 * CACHE_LINE), CACHE_LINE):
                prefetch(sources[i + _ROWS_AHEAD] + offset)
        copy(array_at(targets[i]["address"], targets[i]["length"], np.uint8), 0, sources[i], nbytes)
