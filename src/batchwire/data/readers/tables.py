"""The sources for Parquet and Arrow files, and for Hugging Face datasets, which are Arrow tables too."""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire.data.class_names import Doubt, keyed_names
from batchwire.data.kinds.meaning import common_meaning
from batchwire.data.mask_hints import mask_doubts
from batchwire.data.readers.arrow_columns import Leaf, arrow_column, leaves
from batchwire.data.readers.arrow_files import column_names, read_table
from batchwire.data.readers.arrow_types import outline
from batchwire.data.readers.columns import ColumnSource
from batchwire.data.readers.files import map_file, naming_file, sampled_digest
from batchwire.data.readers.fingerprints import Interpreted
from batchwire.data.readers.options import Options
from batchwire.data.readers.selection import Selection
from batchwire.data.readers.table_extras import partitions, range_columns, range_names, repeated, unnamed_index
from batchwire.data.samples import is_hugging_face
from batchwire.data.source import Source, spread_rows
from batchwire.errors import SchemaError
from batchwire.schema import Key, Spec, key_name, key_names, quote

_ROWS_TO_IDENTIFY = 32


class _Shard(NamedTuple):
    stored: dict[Key, Leaf]
    """The columns that were read."""
    implied: dict[Key, Leaf]
    """The columns that are not stored: partitions, and an index that is a range."""
    hidden: set[Key]
    """The keys that are opened only on request."""


class _LeafSource(ColumnSource, Interpreted):
    """The fingerprint covers the columns that are `stored`, whichever are `found` to be the keys."""

    def __init__(
        self, found: Mapping[Key, Leaf], stored: Mapping[Key, Leaf], options: Options, arguments: tuple[Any, ...]
    ) -> None:
        columns = {key: arrow_column(key, leaf, options) for key, leaf in found.items()}
        super().__init__(sum(map(len, next(iter(found.values())).chunks)), columns, arguments)
        named = {key: leaf.classes for key, leaf in found.items() if leaf.classes}
        self.classes, self.label_names = keyed_names(named, found)
        self._plain_specs = self.specs
        with contextlib.suppress(SchemaError):  # An index may be of a type that no key holds.
            self._plain_specs = {
                key: self.specs.get(key) or arrow_column(key, leaf, options).spec for key, leaf in stored.items()
            }
        pictures = [key for key, spec in self.specs.items() if spec.is_picture]
        undeclared = [key for key in pictures if key not in options.fields and not found[key].feature.get("mode")]
        self.doubts = mask_doubts({key: _first_file(found[key]) for key in undeclared}, len(pictures), len(found))
        self._bytes = 0

    def plain_specs(self) -> dict[Key, Spec]:
        return self._plain_specs

    def stored_bytes(self) -> int:
        return self._bytes


class TableSource(_LeafSource):
    """Shards are one table, so that a column is ragged in all of them or in none."""

    def __init__(self, paths: Sequence[Path], options: Options, base: Path) -> None:
        """Folders below `base` that are named `key=value` give their files' rows that key."""
        self._paths, digest, shards, sizes = paths, hashlib.sha256(), list[_Shard](), []
        folders = partitions(paths, base)
        partial = [name for name, values in folders.items() if values.null_count]
        for index, path in enumerate(paths):
            with naming_file(path, pa.ArrowException, UnicodeDecodeError):
                data = map_file(path)
                table = read_table(path, data, options, folders)
                implied = {name: repeated(values[index], len(table)) for name, values in folders.items()}
                shards.append(_shard(table, _recorded_features(table.schema), options, implied, partial))
            digest.update(sampled_digest(data))
            sizes.append((len(table), table.get_total_buffer_size()))
        self._identity, self._ends = digest.digest(), np.cumsum([rows for rows, _ in sizes])
        stored_anywhere = {key for shard in shards for key in shard.stored if key not in shard.hidden}
        chosen = []
        for path, shard in zip(paths, shards, strict=True):
            with naming_file(path):
                chosen.append(_chosen(shard._replace(hidden=shard.hidden - stored_anywhere), options))
                _check_alike(chosen[-1], chosen[0], paths[0])
        found = _joined(chosen)
        stored = _joined([shard.stored for shard in shards]) if options.keys is None else found
        with naming_file(paths[0]):
            super().__init__(found, stored, options, (paths, options, base))
        if options.keys is None:
            self.doubts += [_partial_partition(name, paths, folders[name]) for name in partial if (name,) not in found]
        self._bytes = sum(size for _, size in sizes)

    def identity(self) -> bytes:
        return self._identity

    def name(self, row: int) -> str:
        index = min(int(self._ends.searchsorted(row, "right")), len(self._paths) - 1)
        inside = f"row {row - self._ends[index - 1]} of" if index else "in"
        return f"sample {row} ({inside} {quote(self._paths[index])})"


class _HeldTable(_LeafSource):
    """A pyarrow table, or all the rows under a Hugging Face dataset. It pickles as they do."""

    def __init__(self, data: Any, options: Options) -> None:
        if isinstance(data, pa.Table):
            table, features = data, _recorded_features(data.schema)
        else:  # It has no index: whatever pandas stored is one of its columns.
            table, features, shown = data.data.table.replace_schema_metadata(), data.features.to_dict(), data.format
            if not shown["output_all_columns"]:
                table = table.select([name for name in table.column_names if name in shown["columns"]])
        table = table.select(column_names(table.schema, options))
        shard = _shard(table, features, options, {}, ())
        found = _chosen(shard, options)
        self._leaves = shard.stored if options.keys is None else found
        super().__init__(found, self._leaves, options, (data, options))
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
    """With a transform, a Hugging Face dataset is whatever its `__getitem__` returns."""
    return isinstance(data, pa.Table) or (is_hugging_face(data) and data.format["type"] != "custom")


def held_table(data: Any, options: Options) -> tuple[Source, list[Doubt]]:
    table = _HeldTable(data, options)
    # What select, shuffle and filter leave has no public name.
    mapping = None if isinstance(data, pa.Table) else data._indices
    source = table if mapping is None else Selection(table, mapping.column(0).to_numpy().astype(np.int64))
    return source, table.doubts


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
            metadata = table.field(name).metadata if name in table.column_names else None
            whole = Leaf(chunks, feature if isinstance(feature, dict) else {}, metadata)
            found.update(leaves((name,), whole, options.fields))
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
        own, other = outline(leaf.chunks[0].type), outline(first[key].chunks[0].type)
        if own != other:
            raise SchemaError(f"{key_name(key)} is {quote(own)}, but {quote(other)} in {quote(path)}. Cast one")
        common_meaning(key, {"here": leaf.meaning, f"in {quote(path)}": first[key].meaning})
        if leaf.classes != first[key].classes:
            raise SchemaError(
                f"{key_name(key)} has other class names than in {quote(path)}, so labels would be mixed. "
                "Open each file with the same classes=, and then the list of those datasets"
            )
