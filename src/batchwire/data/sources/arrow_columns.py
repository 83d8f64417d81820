"""Arrow's chunks as columns. A `feature` is what Hugging Face `datasets` records of one, or `{}`."""

import bisect
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from batchwire.data.sources import arrow_types
from batchwire.data.sources.arrow_numbers import number_column
from batchwire.data.sources.columns import NO_ROWS, Column, array_column, array_spec, object_column
from batchwire.data.sources.files import map_file, naming_file
from batchwire.data.sources.missing import NO_FILL, filled, number_fill, row_fill
from batchwire.data.sources.npy import parse_npy
from batchwire.data.sources.options import Options
from batchwire.data.sources.values import encoded_column, parse_json
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.array import Array
from batchwire.fields.audio import Audio
from batchwire.fields.base import Field
from batchwire.fields.bytes import BYTES
from batchwire.fields.image import Image
from batchwire.fields.json import JSON, Json
from batchwire.fields.mask import Mask
from batchwire.fields.padded import PaddedField
from batchwire.fields.ragged import Ragged
from batchwire.fields.table import field_of, layout_of
from batchwire.fields.text import TEXT, Text
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import MAX_DEPTH, Key, key_name, length_key, quote

Value: TypeAlias = Callable[[int], Any]
"""A function from a row to its value."""

_MODES = ("RGB", "L", "RGBA")
_ROWS_TO_SHOW_JSON, _MOST_IMAGES = 100, 256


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


def leaves(key: Key, leaf: Leaf, options: Options) -> Iterator[tuple[Key, Leaf]]:
    """A struct becomes nested keys, unless it is a file or has a field declared."""
    # `keys=` may ask for the "bytes" or the "path" of a list of images, which is then taken apart like any other.
    has_images = _is_image_list(key, leaf, options) and all(inner[:-1] != key for inner in options.keys or ())
    has_files = has_images or arrow_types.is_file(leaf.chunks[0].type)
    whole = key in options.fields or has_files or len(key) == MAX_DEPTH
    parts = [] if whole else [arrow_types.members(chunk) for chunk in leaf.chunks]
    if not parts or not parts[0]:
        yield key, leaf
        return
    for name in parts[0]:
        feature = _item(leaf.feature).get(name)
        child = Leaf([part[name] for part in parts if part], feature if isinstance(feature, dict) else {})
        yield from leaves((*key, name), child, options)


def _item(feature: Mapping[str, Any]) -> Mapping[str, Any]:
    while feature.get("_type") in ("List", "LargeList", "Sequence") and isinstance(feature.get("feature"), dict):
        feature = feature["feature"]
    return feature


def _is_image_list(key: Key, leaf: Leaf, options: Options) -> bool:
    field = options.fields.get(key)
    are_images = _item(leaf.feature).get("_type") == "Image" if field is None else isinstance(field, Image | Mask)
    return are_images and arrow_types.is_file_list(leaf.chunks[0].type)


def arrow_columns(key: Key, leaf: Leaf, options: Options, folder: Callable[[int], Path]) -> dict[Key, Column]:
    """The keys that a leaf gives. That is one, except for a list of images."""
    if _is_image_list(key, leaf, options):
        return _image_columns(key, leaf, options)
    return {key: arrow_column(key, leaf, options, folder)}


def _image_columns(key: Key, leaf: Leaf, options: Options) -> dict[Key, Column]:
    """A key for each place in the lists. If they differ in length, black images pad them, beside their lengths."""
    counts = pa.chunked_array([chunk.value_lengths() for chunk in leaf.chunks]).fill_null(0).cast(pa.int64())
    lengths, lists = counts.to_numpy(), _python_values(leaf)
    if not 0 < lengths.max(initial=0) <= _MOST_IMAGES:
        raise SchemaError(f"{key_name(key)} must have 1 to {_MOST_IMAGES} images in some row. Leave it out with keys=")
    field, columns = options.fields.get(key) or _image_field(_item(leaf.feature)), {}
    for place in range(lengths.max()):

        def image(row: int, place: int = place) -> object:
            return _file_bytes(lists(row)[place] or {"bytes": None, "path": None})

        inner, absent = (*key, str(place)), np.flatnonzero(lengths <= place)
        column = encoded_column(inner, field, image, len(lengths), options, absent)
        if len(absent):
            first = layout_of(column.spec).decoded(column.refs(np.argmax(lengths > place, keepdims=True))).numpy()
            column = filled(
                inner, column, absent, np.zeros_like(first.transpose(1, 2, 0) if first.ndim == 3 else first)
            )
        columns[inner] = column
    if lengths.min() < lengths.max():
        columns[length_key(key)] = array_column(lengths)
    return columns


def _image_field(feature: Mapping[str, Any]) -> Image:
    return Image(mode=feature["mode"] if feature.get("mode") in _MODES else None)


def arrow_column(key: Key, leaf: Leaf, options: Options, folder: Callable[[int], Path]) -> Column:
    """`folder` gives the folder from which a path in a row counts."""
    field, nulls = options.fields.get(key), _nulls(leaf)
    fill = row_fill(key, None, options) if len(nulls) else NO_FILL
    if leaf.chunks[0].type == pa.null() and fill is not NO_FILL:  # Only the fill tells what the key holds.
        leaf = leaf._replace(chunks=[pa.repeat(pa.scalar(fill), len(nulls))])
        field, nulls = None if fill is None else field, _nulls(leaf)
    if fill is None and field is None and arrow_types.fits_json(leaf.chunks[0].type):
        column = object_column(JSON, _values(leaf, None, folder), nulls)
    else:
        is_padded = len(nulls) and fill is not NO_FILL and isinstance(options.field(key), PaddedField)
        column = _column(key, leaf, options.field(key) if is_padded else field, options, folder)
    if column.spec == TEXT and _reads_files(options.stored_as.get(key)):
        column = column._replace(file=_values(leaf, options.stored_as[key], folder))
    return filled(key, column, np.intersect1d(nulls, column.missing), row_fill(key, column.spec, options))


def _column(key: Key, leaf: Leaf, field: Field | None, options: Options, folder: Callable[[int], Path]) -> Column:
    kind, length = leaf.chunks[0].type, sum(map(len, leaf.chunks))
    dtype = None if isinstance(field, Json) else arrow_types.number_dtype(kind)
    fill = None if dtype is None else number_fill(key, array_spec(dtype, ()).dtype, options)
    numbers = None if dtype is None else number_column(leaf.chunks, isinstance(field, Ragged), fill)
    if numbers is not None:
        column = numbers if field is None else _declared_numbers(key, field, numbers, length, options)
        if not field_of(column.spec).takes_meaning:
            return column
        return column._replace(spec=replace(column.spec, meaning=leaf.meaning))
    if field is None and leaf.feature.get("_type") == "Image":
        field = _image_field(leaf.feature)
    stored, value = arrow_types.plain_type(kind), _values(leaf, field, folder)
    if field is not None:
        return encoded_column(key, field, value, length, options, _nulls(leaf))
    if arrow_types.is_bytes(stored) or arrow_types.is_file(stored):
        return object_column(BYTES, value, _nulls(leaf))
    if arrow_types.is_text(stored) and not _is_marked_json(leaf):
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
    return column._replace(refs=in_place, has_offsets=numbers.has_offsets) if same else column


def _values(leaf: Leaf, field: Field | None, folder: Callable[[int], Path]) -> Value:
    """Each row's value, for a field to take. Text may stand for JSON or for a file."""
    kind, value = arrow_types.plain_type(leaf.chunks[0].type), _python_values(leaf)
    if arrow_types.is_file(kind):
        return lambda row: _file_bytes(value(row))
    if not arrow_types.is_text(kind):
        return value
    if _is_marked_json(leaf) or (isinstance(field, Json) and _holds_json(leaf)):
        return lambda row: _parsed(value(row))
    if isinstance(field, Array | PaddedField) and not isinstance(field, Audio):
        return lambda row: _array(value(row), folder(row))
    return (lambda row: _existing(value(row), folder(row))) if _reads_files(field) else value


def _reads_files(field: Field | None) -> bool:
    return field is not None and not isinstance(field, Text | Json)


def _is_marked_json(leaf: Leaf) -> bool:
    return isinstance(leaf.chunks[0].type, pa.JsonType) or leaf.feature.get("_type") == "Json"


def _holds_json(leaf: Leaf) -> bool:
    """Whether text is JSON that was dumped, by its first values. A plain caption may well be "42"."""
    texts = (text for chunk in leaf.chunks for text in chunk if text.is_valid)
    sampled, parsed = list(itertools.islice(texts, _ROWS_TO_SHOW_JSON)), []
    for text in sampled:
        with contextlib.suppress(ValueError):
            parsed.append(parse_json(text.as_py()))
    return len(parsed) == len(sampled) or any(isinstance(value, dict | list) for value in parsed)


def _parsed(text: str) -> object:
    try:
        return parse_json(text)
    except FormatError:
        raise FormatError(f"{quote(text[:40])} is not JSON. Mend it, or declare it as fields.Text()") from None


def _array(text: str, folder: Path) -> object:
    """The array in a `.npy` file, or in a cell such as `[1, 2]`. Other text stays, since `classes=` may number it."""
    if text.lower().endswith(".npy"):
        path = _existing(text, folder)
        with naming_file(path):
            return parse_npy(map_file(path))
    with contextlib.suppress(FormatError):
        return parse_json(text)
    return text


def _existing(text: str, folder: Path) -> Path:
    if not os.path.isfile(folder / text):  # noqa: PTH113  `Path.is_file` raises for text that is too long for a path.
        raise FormatError(
            f"there is no file {quote(text[:200])}. A path that is not absolute counts from {quote(folder)}"
        )
    return folder / text


def _python_values(leaf: Leaf) -> Value:
    chunks = [chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk for chunk in leaf.chunks]
    starts = [0, *itertools.accumulate(map(len, chunks))]

    def value(row: int) -> object:
        index = bisect.bisect_right(starts, row) - 1
        try:
            stored = chunks[index][row - starts[index]].as_py()
        except UnicodeDecodeError as error:
            raise FormatError(f"the stored text is damaged: {error}") from None
        if stored is None:
            raise SchemaError("it is null")
        return stored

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
