"""Arrow columns of numbers, or of lists of them, read where they lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire.data.sources.arrow_types import is_list, number_dtype, plain
from batchwire.data.sources.columns import NO_ROWS, Column, array_spec, ragged_column
from batchwire.native.in_place import Chunked
from batchwire.native.jit import Ints
from batchwire.schema import Spec


class _Flat(NamedTuple):
    """A chunk with its lists taken apart."""

    numbers: pa.Array
    bounds: Ints | None
    """Where each row's numbers start, and the last row's end. `None` if rows are equally long."""
    sides: list[set[int]]
    """The shortest and the longest list at each depth."""
    nulls: Ints


def number_column(chunks: Sequence[pa.Array], ragged: bool = False, fill: float | None = None) -> Column | None:
    """The column that these chunks form, or `None` if they are not numbers that an array or a ragged key can hold.

    It is an array if every list is as long as the others at its depth, and ragged if only the outermost differ.
    `fill` stands in for the numbers that are null. A list that is null is missing all the same.
    """
    dtype = number_dtype(chunks[0].type)
    if dtype is None:
        return None
    flats = [_flatten(chunk, dtype, fill) for chunk in chunks]
    sides = [set[int]().union(*seen) for seen in zip(*(flat.sides for flat in flats), strict=True)]
    if any(len(seen) != 1 or 0 in seen for seen in sides[1:]):
        return None
    spec = array_spec(dtype, [min(seen) for seen in sides[1:]])
    is_ragged = bool(sides) and (ragged or len(sides[0]) != 1 or 0 in sides[0])
    if is_ragged:
        spec = Spec("ragged", spec.dtype, (None, *spec.shape))
    elif sides:
        spec = Spec("array", spec.dtype, (*sides[0], *spec.shape))
    starts, width = np.cumsum([0, *map(len, chunks)]), spec.dtype.itemsize
    nulls = np.concatenate([flat.nulls + start for flat, start in zip(flats, starts, strict=False)])
    numbers = Chunked([flat.numbers for flat in flats], starts, width)
    if not is_ragged and all(flat.bounds is None for flat in flats):
        return Column(spec, lambda rows: numbers.even_refs(rows, spec.nbytes), nulls)
    bounds = width * np.concatenate(
        [_bounds(flat.numbers, flat.bounds, len(chunk)) for flat, chunk in zip(flats, chunks, strict=True)]
    )
    if is_ragged:
        return ragged_column(spec, numbers, bounds, nulls)
    return Column(spec, lambda rows: numbers.bounded_refs(rows, bounds), nulls)


def _flatten(chunk: pa.Array, dtype: np.dtype[Any], fill: float | None) -> _Flat:
    array, bounds, sides, nulls = chunk, None, list[set[int]](), [NO_ROWS]
    while True:
        kind, array = array.type, plain(array)
        if array.null_count and (fill is None or is_list(array.type)):
            at = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
            rows = _bounds(array, bounds, len(chunk)).searchsorted(at, "right") - 1
            nulls.append(rows)
        if not is_list(array.type):
            break
        if pa.types.is_fixed_size_list(array.type):
            seen, even = {array.type.list_size}, not array.null_count
        else:
            lengths = array.value_lengths().drop_null().to_numpy()
            seen = {int(lengths.min()), int(lengths.max())} if len(lengths) else set()
            even = len(seen) <= 1 and not array.null_count
        if bounds is not None or not even:
            ends = np.cumsum(array.value_lengths().fill_null(0).to_numpy(), dtype=np.int64)
            bounds = np.append(0, ends)[_bounds(array, bounds, len(chunk))]
        sides += [{side} for side in kind.shape] if isinstance(kind, pa.FixedShapeTensorType) else [seen]
        array = array.flatten()
    # Arrow's bools are bits, or bytes of which any but 0 is true.
    numbers = array.cast(pa.bool_()).cast(pa.uint8()) if dtype.kind == "b" else array
    if numbers.null_count and fill is not None:
        values = np.frombuffer(numbers.buffers()[1], dtype, len(numbers), numbers.offset * dtype.itemsize).copy()
        values[numbers.is_null().to_numpy(zero_copy_only=False)] = fill
        numbers = pa.array(values.view(f"u{dtype.itemsize}"))
    return _Flat(numbers, bounds, sides, np.unique(np.concatenate(nulls)))


def _bounds(items: pa.Array, uneven: Ints | None, rows: int) -> Ints:
    return np.arange(rows + 1) * (len(items) // max(rows, 1)) if uneven is None else uneven
