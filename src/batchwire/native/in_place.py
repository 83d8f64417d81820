"""Finds values in memory that others laid out: users' arrays and tensors, Arrow's buffers, and mapped files.

Callers speak of rows and offsets, which they have validated, and keep the memory alive.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch

from batchwire.native.indices import progressions, stretch_of
from batchwire.native.jit import Bytes, Ints, Records, brief_kernel
from batchwire.native.memory import address_of, bytes_at
from batchwire.native.refs import RAGGED_REF, Refs


class Strided(NamedTuple):
    """Contiguous rows that start `stride` bytes apart."""

    first: int
    stride: int
    nbytes: int = 0
    """The size of a row, which only `ranges` needs."""

    @classmethod
    def of_array(cls, array: np.ndarray, nbytes: int) -> Self:
        return cls(address_of(array), array.strides[0], nbytes)

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> Self:
        strides = tensor.stride()  # Another thread may just have changed the tensor to a scalar.
        return cls(tensor.data_ptr(), strides[0] * tensor.element_size() if strides else 0)

    def refs(self, rows: Ints, owner: object) -> Refs:
        return Refs(_strided(self.first, self.stride, rows), owner)

    def ranges(self, spans: Ints) -> Ints:
        """The first address and the end of each span of rows."""
        firsts, lasts = self.first + self.stride * spans[:, 0], self.first + self.stride * (spans[:, 1] - 1)
        return np.column_stack([firsts, lasts + self.nbytes])


class Scattered(NamedTuple):
    """A value for each row, which may lie anywhere."""

    addresses: Ints
    lengths: Ints

    @classmethod
    def within(cls, files: Iterable[tuple[Bytes, Ints]], lengths: Ints) -> Self:
        """`files` has each mapped file in turn, with the offsets of its rows' values."""
        return cls(np.concatenate([address_of(data) + offsets for data, offsets in files]), lengths)

    def value(self, row: int) -> bytes:
        return bytes_at(self.addresses[row], self.lengths[row]).tobytes()

    def ranges(self, spans: Ints) -> Ints:
        """The first address and the end of each row in these spans."""
        rows = progressions(spans[:, 0].copy(), spans[:, 1] - spans[:, 0], 1)
        return np.column_stack([self.addresses[rows], self.addresses[rows] + self.lengths[rows]])


def place_images(table: Records, data: Bytes, offsets: Ints, lengths: Ints) -> Scattered:
    """Points a table of `IMAGE_REF`s at images in a mapped file."""
    table["address"], table["length"], table["seek_index"] = address_of(data) + offsets, lengths, 0
    return Scattered(table["address"], table["length"])


class Chunked:
    """Rows of numbers in several Arrow arrays. Array `i` holds the rows from `starts[i]` up to `starts[i + 1]`."""

    def __init__(self, arrays: Sequence[pa.Array], starts: Ints, itemsize: int) -> None:
        self._arrays, self._starts = arrays, starts
        buffers = [(array.buffers()[1], array.offset * itemsize) for array in arrays]
        self._firsts = np.array([0 if data is None else data.address + skipped for data, skipped in buffers], np.int64)

    def even_refs(self, rows: Ints, nbytes: int) -> Refs:
        """The refs of rows that have `nbytes` each."""
        return Refs(_even_refs(self._starts, self._firsts, rows, nbytes), self._arrays)

    def ragged_refs(self, rows: Ints, bounds: Ints, item_bytes: int) -> Refs:
        """`bounds` has, for each array in turn, the byte at which each row starts, and then the last row's end."""
        return Refs(_uneven_refs(self._starts, self._firsts, bounds, rows, item_bytes), self._arrays)

    def bounded_refs(self, rows: Ints, bounds: Ints) -> Refs:
        """The refs of rows of one shape that have gaps between them. `bounds` is as for `ragged_refs`."""
        return Refs(self.ragged_refs(rows, bounds, 1).table["address"].copy(), self._arrays)


@brief_kernel
def _strided(first: int, stride: int, rows: Ints) -> Ints:
    """The addresses of rows that are evenly spaced."""
    addresses = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        addresses[i] = first + stride * rows[i]
    return addresses


@brief_kernel
def _even_refs(starts: Ints, firsts: Ints, rows: Ints, nbytes: int) -> Ints:
    addresses = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        chunk = stretch_of(starts, rows[i])
        addresses[i] = firsts[chunk] + (rows[i] - starts[chunk]) * nbytes
    return addresses


@brief_kernel
def _uneven_refs(starts: Ints, firsts: Ints, bounds: Ints, rows: Ints, nbytes: int) -> Records:
    refs = np.empty(len(rows), RAGGED_REF)
    for i in range(len(rows)):
        chunk = stretch_of(starts, rows[i])
        at = rows[i] + chunk  # Each chunk has one more bound than it has rows.
        refs[i]["address"] = firsts[chunk] + bounds[at]
        refs[i]["count"] = (bounds[at + 1] - bounds[at]) // nbytes
    return refs
