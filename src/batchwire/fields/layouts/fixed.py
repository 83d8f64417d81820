"""The fixed layout: every value has one dtype and one shape. A ref is the value's address."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchwire.dtypes import carrier, to_torch
from batchwire.fields.layouts.base import Layout, buffer_address, whole
from batchwire.native.indices import stretch_of
from batchwire.native.jit import Ints, brief_kernel
from batchwire.native.memory import address_of, bytes_at, copy_of
from batchwire.native.refs import Refs, array_refs
from batchwire.native.targets import array_targets, copy_rows

MAX_ELEMENTS = 2**31 - 1
"""The most numbers in an array, or in one item of a ragged value. Arrow counts them in 32 bits."""


class FixedLayout(Layout):
    """A column is a number or a tensor of fixed shape for each row."""

    ref_dtype = np.dtype(np.int64)
    is_fixed = True

    def arrow_type(self) -> pa.DataType:
        dtype, shape = self.spec.dtype, self.spec.dims
        if dtype == torch.bool:
            return pa.fixed_shape_tensor(pa.uint8(), shape) if shape else pa.bool8()
        if dtype.is_complex:
            dtype, shape = dtype.to_real(), (*shape, 2)
        element = pa.from_numpy_dtype(carrier(dtype))
        return pa.fixed_shape_tensor(element, shape) if shape else element

    def column(self, stored: Sequence[bytes]) -> pa.Array:
        return self.column_over(b"".join(stored), len(stored))

    def column_over(self, data: Any, rows: int) -> pa.Array:
        """Builds a column over one buffer, in which the values lie one after another."""
        arrow_type, buffers = self.arrow_type(), [None, pa.py_buffer(data)]
        if not isinstance(arrow_type, pa.FixedShapeTensorType):
            return pa.Array.from_buffers(arrow_type, rows, buffers)
        elements = pa.Array.from_buffers(arrow_type.value_type, rows * math.prod(arrow_type.shape), buffers)
        lists = pa.Array.from_buffers(arrow_type.storage_type, rows, [None], children=[elements])
        return pa.ExtensionArray.from_storage(arrow_type, lists)

    def column_of_refs(self, refs: Refs) -> pa.Array:
        """Builds a column from a copy of the values that some refs lead to."""
        return self.column_over(self._gathered(refs).reshape(-1), len(refs.table))

    def locate(self, column: pa.Array) -> list[int]:
        """The address of the values."""
        if isinstance(column, pa.FixedShapeTensorArray):
            column = whole(column.storage.values)
        return [buffer_address(column.buffers()[1])]

    def read(self, starts: Ints, places: Ints, rows: Ints, owner: object) -> Refs:
        return Refs(_addresses(starts, places, rows, self.spec.nbytes), owner)

    def refs_of_stored(self, stored: Sequence[bytes]) -> Refs:
        return array_refs(np.frombuffer(b"".join(stored), np.uint8).reshape(len(stored), self.spec.nbytes))

    def refs_of_values(self, values: Sequence[np.ndarray]) -> Refs:
        return Refs(np.array([address_of(array) for array in values], np.int64), values)

    def copied(self, refs: Refs) -> Refs:
        """The refs of a copy of the values, which may be changed in place."""
        return Refs(*copy_of(refs.table, np.full(len(refs.table), self.spec.nbytes)))

    def value(self, refs: Refs, at: int = 0) -> torch.Tensor:
        return tensor_from(int(refs.table[at]), self.spec.dims, self.spec.dtype)

    def gather(self, refs: Refs) -> torch.Tensor:
        return to_torch(self._gathered(refs), self.spec.dtype)

    def _gathered(self, refs: Refs) -> np.ndarray:
        out = np.empty((len(refs.table), *self.spec.dims), carrier(self.spec.dtype))
        copy_rows(array_targets(out), refs.table, self.spec.nbytes)
        return out

    @property
    def is_measured(self) -> bool:
        return True

    def weight(self, table: Ints) -> int:
        return len(table) * self.spec.nbytes


def tensor_from(address: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A copy of the contiguous array at an address."""
    out = np.empty(shape, carrier(dtype))
    out.reshape(-1).view(np.uint8)[:] = bytes_at(address, out.nbytes)
    return to_torch(out, dtype)


@brief_kernel
def _addresses(starts: Ints, places: Ints, rows: Ints, nbytes: int) -> Ints:
    addresses = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        block = stretch_of(starts, rows[i])
        addresses[i] = places[block, 0] + (rows[i] - starts[block]) * nbytes
    return addresses
