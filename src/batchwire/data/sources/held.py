"""The source for columns that Python holds: a dict of arrays or lists, or a pandas DataFrame."""

import hashlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from tensordict import is_tensor_collection

from batchwire.data.class_names import keyed_names
from batchwire.data.source import spread_rows
from batchwire.data.sources.arrow_columns import Leaf, arrow_column, leaves
from batchwire.data.sources.columns import Column, ColumnSource
from batchwire.data.sources.npy import numpy_column
from batchwire.data.sources.options import Options
from batchwire.data.sources.values import encoded_column
from batchwire.dtypes import has_data, to_numpy
from batchwire.errors import SchemaError
from batchwire.fields.meaning import meaning_of
from batchwire.fields.table import inferred_field
from batchwire.schema import MAX_DEPTH, Key, as_key, key_name, nested_in_value

_ROWS_TO_IDENTIFY = 32


def is_pandas(data: object, kind: str = "DataFrame") -> bool:
    """Whether this is a `pandas.<kind>`. That package is never imported here."""
    theirs = getattr(sys.modules.get("pandas"), kind, None)
    return isinstance(theirs, type) and isinstance(data, theirs)


def held_columns(data: Any, outer: Key = ()) -> dict[Key, Any] | None:
    """The columns of a DataFrame or of nested dicts, or `None` for any other data."""
    if is_pandas(data):
        frame = data.reset_index([name for name in data.index.names if name is not None and name not in data])
        columns = {(*outer, *map(str, name if type(name) is tuple else [name])): one for name, one in frame.items()}
        if len(columns) < len(frame.columns):
            raise SchemaError("two of the DataFrame's columns have one name")
        return columns
    if isinstance(data, Mapping) and not is_tensor_collection(data) and len(outer) < MAX_DEPTH:
        columns = {}
        for name, value in data.items():
            inner = held_columns(value, outer + as_key(name))
            if inner is None:
                return None
            columns |= inner
        return columns or None
    is_column = isinstance(data, list | tuple | range | pa.Array | pa.ChunkedArray) or getattr(data, "ndim", 0) > 0
    return {outer: data} if outer and is_column else None


class HeldSource(ColumnSource):
    """Arrays are read in place, and other columns as Arrow would hold them, or else as Python values."""

    def __init__(self, given: Mapping[Key, Any], options: Options, folder: Path) -> None:
        """Paths in the columns count from `folder`."""
        outer = set(options.touched({key[:1]: None for key in given}))
        given = {key: values for key, values in given.items() if key[:1] in outer}
        found: dict[Key, Any] = {}
        for key, values in given.items():
            held = _held(values)
            found.update(leaves(key, held, options) if isinstance(held, Leaf) else {key: held})
        nested = nested_in_value(found)
        if nested is not None:
            raise SchemaError(f"{key_name(nested[0])} is a column, so it cannot also hold {key_name(nested[1])}")
        self._found = {key: found[key] for key in options.chosen(found)}
        lengths = {len(values): key for key, values in given.items()}
        if len(lengths) > 1:
            sizes = ", ".join(f"{key_name(key)} has {length}" for length, key in lengths.items())
            raise SchemaError(f"the columns need one number of rows, but {sizes}. Choose among them with keys=")
        columns = {key: _column(key, held, options, folder) for key, held in self._found.items()}
        super().__init__(min(lengths), columns, (given, options, folder))
        named = {key: held.classes for key, held in self._found.items() if isinstance(held, Leaf) and held.classes}
        self.classes, self.label_names = keyed_names(named, columns)

    def identity(self) -> bytes:
        digest, rows = hashlib.sha256(), spread_rows(len(self), _ROWS_TO_IDENTIFY).tolist()
        for held in self._found.values():
            for value in map((pa.chunked_array(held.chunks) if isinstance(held, Leaf) else held).__getitem__, rows):
                if isinstance(value, pa.Scalar):
                    digest.update(ascii(value.as_py()).encode())
                elif isinstance(value, torch.Tensor | np.ndarray | np.generic):
                    digest.update((to_numpy(value) if isinstance(value, torch.Tensor) else value).tobytes())
        return digest.digest()


def _held(values: Any) -> Any:
    """A column as a tensor, an array, a `Leaf`, or a list of values that Arrow cannot hold."""
    if isinstance(values, torch.Tensor):
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufcUS" and not np.ma.isMaskedArray(values):
        return values
    try:
        array = values if isinstance(values, pa.ChunkedArray) else pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return list(values)
    if is_pandas(values, "Series") and values.dtype == "category" and values.cat.categories.dtype.kind not in "biuf":
        names = list(map(str, values.cat.categories))
        return Leaf([array.indices.cast(pa.int64())], {"_type": "ClassLabel", "names": names})
    return Leaf((array.chunks or [pa.nulls(0, array.type)]) if isinstance(array, pa.ChunkedArray) else [array], {})


def _column(key: Key, held: Any, options: Options, folder: Path) -> Column:
    is_text = isinstance(held, np.ndarray) and held.dtype.kind == "U" and held.ndim == 1
    if is_text or isinstance(held, Leaf):
        return arrow_column(key, Leaf([pa.array(held)], {}) if is_text else held, options, lambda row: folder)
    if isinstance(held, np.ndarray):
        return numpy_column(key, held, options)
    if isinstance(held, torch.Tensor) and has_data(held) and key not in options.fields:
        column = numpy_column(key, to_numpy(held).copy(), options)  # A tensor's storage may move at any time.
        return column._replace(spec=replace(column.spec, dtype=held.dtype, meaning=meaning_of(held)))
    column = encoded_column(key, options.field(key) or inferred_field(held[0]), held.__getitem__, len(held), options)
    return column if key in options.fields else column._replace(file=held.__getitem__)  # The writer encodes them once.
