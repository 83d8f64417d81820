"""Values of varying length that lie one after another, as Arrow's 64-bit offsets mark them out.

The *place* of such a column starts with the address of its items, their number, and the address of its offsets.
"""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire.errors import FormatError
from batchwire.fields.layouts.base import buffer_address
from batchwire.native.indices import stretch_of
from batchwire.native.jit import Ints, Records, brief_kernel, routine
from batchwire.native.memory import array_at
from batchwire.native.refs import RAGGED_REF

ANY_LENGTH = 2**63 - 1


def offsets_of(values: Iterable[Sized]) -> Ints:
    return np.cumsum([0, *map(len, values)], dtype=np.int64)


def bytes_column(arrow_type: pa.DataType, offsets: Ints, data: Any) -> pa.Array:
    """Builds a column of strings or bytes over one buffer."""
    return pa.Array.from_buffers(arrow_type, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def locate_bytes(column: pa.Array) -> list[int]:
    """The place of a column of strings or bytes."""
    _, offsets, data = column.buffers()
    return [buffer_address(data), 0 if data is None else data.size, buffer_address(offsets)]


@routine
def span(place: Ints, count: int, at: int, item_bytes: int) -> tuple[int, int]:
    """The address of value `at` in a column of `count` values, and its number of items."""
    offsets = array_at(place[2], count + 1, np.int64)
    if not 0 <= offsets[at] <= offsets[at + 1] <= place[1]:
        raise FormatError("the stored value is damaged: it lies outside its part")
    return place[0] + offsets[at] * item_bytes, offsets[at + 1] - offsets[at]


@brief_kernel
def spans(starts: Ints, places: Ints, rows: Ints, item_bytes: int, longest: int) -> Records:
    """A `RAGGED_REF` for each row. The first three arguments are those of `Layout.read`."""
    refs = np.empty(len(rows), RAGGED_REF)
    for i in range(len(rows)):
        block = stretch_of(starts, rows[i])
        ref, at, count = refs[i], rows[i] - starts[block], starts[block + 1] - starts[block]
        ref["address"], ref["count"] = span(places[block], count, at, item_bytes)
        if ref["count"] > longest:
            raise FormatError("the stored value is damaged: it is longer than its field's length")
    return refs
