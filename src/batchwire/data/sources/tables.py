"""The sources for tables in files, and for Hugging Face datasets, which are Arrow tables too."""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire.data.class_names import Doubt, keyed_names
from batchwire.data.mask_hints import mask_doubts
from batchwire.data.samples import is_hugging_face
from batchwire.data.source import Source, spread_rows
from batchwire.data.sources.arrow_columns import Leaf, arrow_column, arrow_columns, leaves
from batchwire.data.sources.arrow_files import column_names, read_table
from batchwire.data.sources.arrow_types import outline
from batchwire.data.sources.columns import Column, ColumnSource, locate
from batchwire.data.sources.files import map_file, naming_file, sampled_digest
from batchwire.data.sources.options import Options
from batchwire.data.sources.shards import harmonised
from batchwire.data.sources.table_extras import partitions, range_columns, range_names, repeated, unnamed_index
from batchwire.data.sources.text_tables import is_text_table, read_text_table
from batchwire.data.views.view import Selection
from batchwire.errors import SchemaError
from batchwire.fields.meaning import common_meaning
from batchwire.fields.table import layout_of
from batchwire.native.jit import Bytes
from batchwire.schema import Key, Spec, key_name, key_names, quote

TABLE_DAMAGE = (pa.ArrowException, UnicodeError, EOFError, zlib.error)
"""What the libraries raise for a file that they cannot parse."""

_ROWS_TO_IDENTIFY = 32


class _Shard(NamedTuple):
    stored: dict[Key, Leaf]
    """The columns that were read."""
    implied: dict[Key, Leaf]
    """The columns that are not stored: partitions, and an index that is a range."""
    hidden: set[Key]
    """The keys that are opened only on request."""


class _LeafSource(ColumnSource):
    """Arrow columns. Those that are `found` are the keys, and the fingerprint covers those that are `stored`."""

    def __init__(
        self,
        found: Mapping[Key, Leaf],
        stored: Mapping[Key, Leaf],
        options: Options,
        folder: Callable[[int], Path],
        arguments: tuple[Any, ...],
    ) -> None:
        columns: dict[Key, Column] = {}
        for key, leaf in found.items():
            columns |= arrow_columns(key, leaf, options, folder)
        super().__init__(sum(map(len, next(iter(found.values())).chunks)), columns, arguments)
        named = {key: leaf.classes for key, leaf in found.items() if leaf.classes}
        self.classes, self.label_names = keyed_names(named, found)
        self._plain_specs = self.specs
        with contextlib.suppress(SchemaError):  # An index may be of a type that no key holds.
            self._plain_specs = {
                key: self.specs.get(key) or arrow_column(key, leaf, options, folder).spec
                for key, leaf in stored.items()
            }
        pictures = [key for key, spec in self.specs.items() if layout_of(spec).has_size and key in found]
        undeclared = [key for key in pictures if key not in options.fields and not found[key].feature.get("mode")]
        self.doubts = mask_doubts({key: _first_file(found[key]) for key in undeclared}, len(pictures), len(found))
        self._bytes = 0

    def plain_specs(self) -> dict[Key, Spec]:
        return self._plain_specs

    def stored_bytes(self) -> int:
        return self._bytes


class TableSource(_LeafSource):
    """Files that are read as one table, so that a column is ragged in all of them or in none."""

    def __init__(self, paths: Sequence[Path], options: Options, base: Path) -> None:
        """Folders below `base` that are named `key=value` give their files' rows that key."""
        self._paths, digest, tables, doubts = paths, hashlib.sha256(), [], list[Doubt]()
        folders = partitions(paths, base)
        partial = [name for name, values in folders.items() if values.null_count]
        for path in paths:
            with naming_file(path, *TABLE_DAMAGE):
                data = map_file(path)
                table, amiss = read_file(path, data, options, folders)
            tables.append(table)
            doubts += amiss
            digest.update(sampled_digest(data))
        self._identity = digest.digest()
        self._starts = starts = np.cumsum([0, *map(len, tables)])
        stored_bytes = sum(table.get_total_buffer_size() for table in tables)
        tables = harmonised(tables, all(map(is_text_table, paths)))
        # A file without rows says nothing of the columns.
        telling = [index for index, table in enumerate(tables) if len(table)] or [0]
        shards = []
        for index in telling:
            with naming_file(paths[index], *TABLE_DAMAGE):
                table = tables[index]
                if is_text_table(paths[index]):
                    table = table.select(column_names(table.schema, options, folders))
                implied = {name: repeated(values[index], len(table)) for name, values in folders.items()}
                shards.append(_shard(table, _recorded_features(table.schema), options, implied, partial))
        stored_anywhere = {key for shard in shards for key in shard.stored if key not in shard.hidden}
        chosen = []
        for index, shard in zip(telling, shards, strict=True):
            with naming_file(paths[index]):
                chosen.append(_chosen(shard._replace(hidden=shard.hidden - stored_anywhere), options))
                _check_alike(chosen[-1], chosen[0], paths[telling[0]])
        found = _joined(chosen)
        stored = _joined([shard.stored for shard in shards]) if options.keys is None else found
        with naming_file(paths[telling[0]]):
            super().__init__(
                found, stored, options, lambda row: paths[locate(starts, row)[0]].parent, (paths, options, base)
            )
        self.doubts += [doubt for doubt in doubts if doubt.key in found or (doubt.key, options.keys) == (None, None)]
        if options.keys is None:
            self.doubts += [_partial_partition(name, paths, folders[name]) for name in partial if (name,) not in found]
        self._bytes = stored_bytes

    def identity(self) -> bytes:
        return self._identity

    def name(self, row: int) -> str:
        index, at = locate(self._starts, row)
        inside = f"row {at} of" if index else "in"
        return f"sample {row} ({inside} {quote(self._paths[index])})"


class HeldTable(_LeafSource):
    """A pyarrow table, or all the rows under a Hugging Face dataset. It pickles as they do."""

    def __init__(self, data: Any, options: Options, folder: Path) -> None:
        """Paths in the columns count from `folder`."""
        if isinstance(data, pa.Table):
            table, features = data, _recorded_features(data.schema)
        else:  # It has no index: whatever pandas stored is one of its columns.
            table, features, shown = data.data.table.replace_schema_metadata(), data.features.to_dict(), data.format
            if not shown["output_all_columns"]:
                hidden = set(table.column_names) - set(shown["columns"])
                table = table.select([name for name in table.column_names if name not in hidden])
        table = table.select(column_names(table.schema, options))
        shard = _shard(table, features, options, {}, ())
        found = _chosen(shard, options)
        self._leaves = shard.stored if options.keys is None else found
        super().__init__(found, self._leaves, options, lambda row: folder, (data, options, folder))
        self._bytes = table.get_total_buffer_size()

    def identity(self) -> bytes:
        digest = hashlib.sha256()
        rows = spread_rows(len(self), _ROWS_TO_IDENTIFY)
        for leaf in self._leaves.values():
            column = pa.chunked_array(leaf.chunks)
            for row in rows.tolist():
                digest.update(ascii(column[row].as_py()).encode())
        return digest.digest()


def is_table(data: Any) -> bool:
    """Whether to read this as Arrow. A Hugging Face dataset with a transform is read through its `__getitem__`."""
    is_arrow = hasattr(type(data), "__arrow_c_stream__") and hasattr(data, "columns")  # As polars' frames are.
    return is_arrow or (is_hugging_face(data) and data.format["type"] != "custom")


def held_table(data: Any, options: Options) -> tuple[Source, list[Doubt]]:
    data = data if is_hugging_face(data) or isinstance(data, pa.Table) else pa.table(data)
    table = HeldTable(data, options, Path.cwd())
    # What select, shuffle and filter leave has no public name.
    mapping = None if isinstance(data, pa.Table) else data._indices
    source = table if mapping is None else Selection(table, mapping.column(0).to_numpy().astype(np.int64))
    return source, table.doubts


def read_file(path: Path, data: Bytes, options: Options, others: Collection[str] = ()) -> tuple[pa.Table, list[Doubt]]:
    """The table in a file of any format, and what may be amiss in it. The arguments are those of `read_table`."""
    return read_text_table(path, options) if is_text_table(path) else (read_table(path, data, options, others), [])


def _recorded_features(schema: pa.Schema) -> Mapping[str, Any]:
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}


def _shard(
    table: pa.Table,
    features: Mapping[str, Any],
    options: Options,
    partition: Mapping[str, pa.Array],
    hidden: Collection[str],
) -> _Shard:
    def as_leaves(columns: Mapping[str, list[pa.Array]]) -> dict[Key, Leaf]:
        found: dict[Key, Leaf] = {}
        for name, chunks in columns.items():
            feature = features.get(name)
            metadata = table.field(name).metadata if name in stored else None
            whole = Leaf(chunks, feature if isinstance(feature, dict) else {}, metadata)
            found.update(leaves((name,), whole, options))
        return found

    ranges = range_columns(table)
    for name in range_names(table.schema):
        if name not in ranges and (name,) in (options.keys or ()):
            raise SchemaError(f"the rows were cut or filtered without their index {quote(name)}. Leave it out of keys=")
    stored = {name: table[name].chunks or [pa.nulls(0, table[name].type)] for name in table.column_names}
    implied = {name: [column] for name, column in {**ranges, **partition}.items() if name not in stored}
    index = [*unnamed_index(table.schema), *(name for name in ranges if name not in partition)]
    return _Shard(
        as_leaves(stored), as_leaves(implied), {(name,) for name in (*index, *(implied.keys() & set(hidden)))}
    )


def _chosen(shard: _Shard, options: Options) -> dict[Key, Leaf]:
    found = {**shard.stored, **shard.implied}
    if options.keys is None:
        found = {key: leaf for key, leaf in found.items() if key[:1] not in shard.hidden or key in options.fields}
    return {key: found[key] for key in options.chosen(found)}


def _joined(shards: Sequence[Mapping[Key, Leaf]]) -> dict[Key, Leaf]:
    """The keys that all shards have, and in one type."""
    return {
        key: first._replace(chunks=[chunk for shard in shards for chunk in shard[key].chunks])
        for key, first in shards[0].items()
        if all(key in shard and outline(shard[key].chunks[0].type) == outline(first.chunks[0].type) for shard in shards)
    }


def _first_file(leaf: Leaf) -> list[object]:
    """The image in the first row, as Hugging Face stores one, if that is not null."""
    value = next((chunk[0].as_py() for chunk in leaf.chunks if len(chunk)), None)
    if not isinstance(value, dict):
        return [value] if isinstance(value, bytes) else []
    if value.get("bytes") is not None:
        return [value["bytes"]]
    return [Path(value["path"])] if value.get("path") and os.path.isfile(value["path"]) else []  # noqa: PTH113


def _partial_partition(name: str, paths: Sequence[Path], values: pa.Array) -> Doubt:
    lacking = paths[values.to_pylist().index(None)]
    return Doubt(
        None,
        f"the folders' names give the column {quote(name)}, but no value for {quote(lacking)}, so it is left out. "
        'Name the keys that you want with keys=, and leave out the rows that lack one with on_error="skip"',
    )


def _check_alike(shard: Mapping[Key, Leaf], first: Mapping[Key, Leaf], path: Path) -> None:
    if shard.keys() != first.keys():
        raise SchemaError(f"it has {key_names(shard)}, but {quote(path)} has {key_names(first)}. Choose with keys=")
    for key, leaf in shard.items():
        here, other = outline(leaf.chunks[0].type), outline(first[key].chunks[0].type)
        if here != other:
            raise SchemaError(f"{key_name(key)} is {quote(here)}, but {quote(other)} in {quote(path)}. Cast one")
        common_meaning(key, {"here": leaf.meaning, f"in {quote(path)}": first[key].meaning})
        if leaf.classes != first[key].classes:
            raise SchemaError(
                f"{key_name(key)} has other class names than in {quote(path)}, so labels would be mixed. "
                "Open each file with the same classes=, and then the list of those datasets"
            )
