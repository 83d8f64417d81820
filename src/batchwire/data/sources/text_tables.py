"""Tables that are stored as text, which are read into memory."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchwire.data.class_names import Doubt
from batchwire.data.sources.options import Options
from batchwire.dtypes import dtype_name
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.array import Array
from batchwire.fields.padded import PaddedField
from batchwire.schema import quote

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;"}
SUFFIXES = tuple(plain + packed for packed in ("", ".gz") for plain in (*_SEPARATORS, ".jsonl", ".ndjson", ".json"))


def is_text_table(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def read_text_table(path: Path, options: Options) -> tuple[pa.Table, list[Doubt]]:
    """All the columns, and what may be amiss in them."""
    from batchwire.data.sources import csv_files, json_files  # pyarrow.compute is slow to import.

    name = path.name.lower()
    separators = _SEPARATORS.get(Path(name.removesuffix(".gz")).suffix)
    try:
        with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
            read = csv_files.read_csv(file, separators, options) if separators else json_files.read_json(file, options)
    except UnicodeDecodeError:
        raise FormatError('it is not UTF-8 text. Save it as that, which spreadsheets call "CSV UTF-8"') from None
    table, doubts = read
    if ".json" in path.suffixes[-2:] and len(table) == 1 and all(map(_is_nested, table.schema.types)):
        message = (
            "it is read as one row, but may hold whole columns. For a row each, save one array of objects, as pandas' "
            'to_json(orient="records") does. If it is one row, name the columns with keys='
        )
        doubts.append(Doubt(None, message))
    names = table.column_names
    columns = [_as_declared(name, column, options) for name, column in zip(names, table.columns, strict=True)]
    table = pa.table(columns, names, metadata=table.schema.metadata)
    return table, [doubt._replace(message=f"{quote(path)}: {doubt.message}") for doubt in doubts]


def _is_nested(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind) or isinstance(kind, pa.JsonType))


def _as_declared(name: str, column: pa.ChunkedArray, options: Options) -> pa.ChunkedArray:
    """Numbers in text have no dtype of their own, so they take that of their field. Only a float may round them."""
    field = options.field((name,))
    if not isinstance(field, Array | PaddedField) or field.dtype is None:
        return column
    may_round = field.dtype.is_floating_point
    try:
        cast = column.cast(_holding(column.type, dtype_name(field.dtype)), safe=not may_round)
        if cast.type != column.type:  # Arrow lets a float overflow, and takes any number for a bool.
            written, read = _numbers_in(column), _numbers_in(cast)
            lost = np.isinf(written) != np.isinf(read) if may_round else written != read
            if lost.any():
                raise ValueError(f"{written[lost.argmax()]} would become {read[lost.argmax()]}")
    except (pa.ArrowException, ValueError) as error:
        reason = f"its numbers cannot be read as {dtype_name(field.dtype)}: {quote(error)}. Declare another dtype"
        raise SchemaError(reason).at(key=(name,)) from None
    return cast


def _numbers_in(column: pa.ChunkedArray) -> np.ndarray:
    """The numbers at any depth of lists, without the nulls."""
    while pa.types.is_list(column.type):
        column = pa.chunked_array([chunk.flatten() for chunk in column.chunks], column.type.value_type)
    return np.asarray(column.drop_null())


def _holding(kind: pa.DataType, dtype: str) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_holding(kind.value_type, dtype))
    return pa.type_for_alias(dtype) if kind in (pa.int64(), pa.float64()) else kind
