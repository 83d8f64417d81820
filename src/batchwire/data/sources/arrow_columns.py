"""Arrow's chunks as columns. A `feature` is what Hugging Face `datasets` records of one, or `{}`."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire.data.sources import arrow_types
from batchwire.data.sources.arrow_numbers import number_column
from batchwire.data.sources.columns import NO_ROWS, Column, object_column
from batchwire.data.sources.options import Options
from batchwire.data.sources.values import encoded_column, parse_json
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.base import Field
from batchwire.fields.bytes import BYTES
from batchwire.fields.image import Image
from batchwire.fields.json import JSON, Json
from batchwire.fields.ragged import Ragged
from batchwire.fields.table import field_of, layout_of
from batchwire.fields.text import TEXT
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import MAX_DEPTH, Key, key_name, quote

_MODES = ("RGB", "L", "RGBA")


class Leaf(NamedTuple):
    """The chunks of a column, or of one member of a struct, that become one key."""

    chunks: list[pa.Array]
    feature: Mapping[str, Any]
    metadata: Mapping[bytes, bytes] | None = None
    """The metadata of the column's Arrow field."""

    @property
    def meaning(self) -> str | None:
        return arrow_types.meaning(self.chunks[0].type, self.metadata)

    @property
    def classes(self) -> list[str] | None:
        """The names in a `ClassLabel`, or in a list of them."""
        names = _item(self.feature).get("names")
        return list(map(str, names)) if _item(self.feature).get("_type") == "ClassLabel" and names else None


def leaves(key: Key, leaf: Leaf, fields: Mapping[Key, Field]) -> Iterator[tuple[Key, Leaf]]:
    """A struct becomes nested keys, unless it is a file or has a field declared."""
    whole = key in fields or arrow_types.is_file(leaf.chunks[0].type) or len(key) == MAX_DEPTH
    parts = [] if whole else [arrow_types.members(chunk) for chunk in leaf.chunks]
    if not parts or not parts[0]:
        yield key, leaf
        return
    for name in parts[0]:
        feature = _item(leaf.feature).get(name)
        child = Leaf([part[name] for part in parts if part], feature if isinstance(feature, dict) else {})
        yield from leaves((*key, name), child, fields)


def _item(feature: Mapping[str, Any]) -> Mapping[str, Any]:
    while feature.get("_type") in ("List", "LargeList", "Sequence") and isinstance(feature.get("feature"), dict):
        feature = feature["feature"]
    return feature


def arrow_column(key: Key, leaf: Leaf, options: Options) -> Column:
    kind, field, length = leaf.chunks[0].type, options.fields.get(key), sum(map(len, leaf.chunks))
    numbers = None if isinstance(field, Json) else number_column(leaf.chunks, ragged=isinstance(field, Ragged))
    if numbers is not None:
        column = numbers if field is None else _declared_numbers(key, field, numbers, length, options)
        if not field_of(column.spec).takes_meaning:
            return column
        return column._replace(spec=replace(column.spec, meaning=leaf.meaning))
    if field is None and leaf.feature.get("_type") == "Image":
        field = Image(mode=leaf.feature["mode"] if leaf.feature.get("mode") in _MODES else None)
    stored = arrow_types.plain_type(kind)
    marked = isinstance(field, Json) or isinstance(kind, pa.JsonType) or leaf.feature.get("_type") == "Json"
    value = _python_values(leaf, is_json=marked and arrow_types.is_text(stored))
    if field is not None:
        return encoded_column(key, field, value, length, options, _nulls(leaf))
    if arrow_types.is_bytes(stored) or arrow_types.is_file(stored):
        return object_column(BYTES, value, _nulls(leaf))
    if arrow_types.is_text(stored) and not marked:
        return object_column(TEXT, value, _nulls(leaf))
    if arrow_types.fits_json(kind):
        return object_column(JSON, value, _nulls(leaf))
    raise SchemaError(
        f"{key_name(key)} is of type {quote(kind)}, which no key holds. Cast it, or leave it out with keys="
    )


def _declared_numbers(key: Key, field: Field, numbers: Column, length: int, options: Options) -> Column:
    def value(row: int) -> object:
        return np.asarray(layout_of(numbers.spec).value(numbers.refs(np.array([row]))))

    column = encoded_column(key, field, value, length, options, numbers.missing)
    pad_to = column.spec.pad_to

    def in_place(rows: Ints) -> Refs:
        refs = numbers.refs(rows)
        too_long = pad_to is not None and (refs.table["count"] > pad_to).any()
        return column.refs(rows) if too_long else refs  # The field says what is wrong.

    same = replace(column.spec, pad_to=None, pad_value=0) == numbers.spec
    return column._replace(refs=in_place) if same else column


def _python_values(leaf: Leaf, is_json: bool) -> Callable[[int], object]:
    chunks = [chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk for chunk in leaf.chunks]
    starts = [0, *itertools.accumulate(map(len, chunks))]
    is_file = arrow_types.is_file(chunks[0].type)

    def value(row: int) -> object:
        index = bisect.bisect_right(starts, row) - 1
        try:
            stored = chunks[index][row - starts[index]].as_py()
        except UnicodeDecodeError as error:
            raise FormatError(f"the stored text is damaged: {error}") from None
        if stored is None:
            raise SchemaError("it is null")
        return _file_bytes(stored) if is_file else parse_json(stored) if is_json else stored

    return value


def _file_bytes(file: Mapping[str, Any]) -> object:
    if file["bytes"] is not None:
        return file["bytes"]
    try:
        if file["path"] is None or not Path(file["path"]).is_file():
            raise FormatError(f"it has no bytes, and its path {quote(file['path'])} is no local file")
        return Path(file["path"]).read_bytes()
    except OSError as error:
        raise FormatError(f"{quote(file['path'])} cannot be read: {error.strerror}") from error


def _nulls(leaf: Leaf) -> Ints:
    found, start = [NO_ROWS], 0
    for chunk in leaf.chunks:
        if chunk.null_count:
            found.append(start + np.flatnonzero(chunk.is_null().to_numpy(zero_copy_only=False)))
        start += len(chunk)
    return np.concatenate(found)
