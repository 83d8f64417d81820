"""Tables that are stored as text, which are read into memory."""

import gzip
from pathlib import Path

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
    for index, field in enumerate(table.schema):
        table = table.set_column(index, field.name, _as_declared(field.name, table[index], options))
    return table, [doubt._replace(message=f"{quote(path)}: {doubt.message}") for doubt in doubts]


def _is_nested(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind) or isinstance(kind, pa.JsonType))


def _as_declared(name: str, column: pa.ChunkedArray, options: Options) -> pa.ChunkedArray:
    """Numbers in text have no dtype of their own, so they take that of their field."""
    field = options.field((name,))
    if not isinstance(field, Array | PaddedField) or field.dtype is None:
        return column
    try:
        return column.cast(_holding(column.type, dtype_name(field.dtype)))
    except (pa.ArrowException, ValueError) as error:
        reason = f"its numbers cannot be read as {dtype_name(field.dtype)}: {quote(error)}. Declare another dtype"
        raise SchemaError(reason).at(key=(name,)) from None


def _holding(kind: pa.DataType, dtype: str) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_holding(kind.value_type, dtype))
    return pa.type_for_alias(dtype) if kind in (pa.int64(), pa.float64()) else kind
