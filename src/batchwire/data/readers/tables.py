"""The sources for Parquet and Arrow files, and for Hugging Face datasets, which are Arrow tables too."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire.data.readers.arrow_columns import Leaf, arrow_column, leaves
from batchwire.data.readers.arrow_files import column_names, read_table
from batchwire.data.readers.arrow_types import outline
from batchwire.data.readers.columns import ColumnSource
from batchwire.data.readers.files import map_file, naming_file, sampled_digest
from batchwire.data.readers.options import Options
from batchwire.data.readers.selection import Selection
from batchwire.data.source import Source, spread_rows
from batchwire.errors import SchemaError
from batchwire.schema import Key, key_name, key_names, quote

_ROWS_TO_IDENTIFY = 32


class _LeafSource(ColumnSource):
    def __init__(self, found: Mapping[Key, Leaf], options: Options, arguments: tuple[Any, ...]) -> None:
        columns = {key: arrow_column(key, leaf, options) for key, leaf in found.items()}
        super().__init__(sum(map(len, next(iter(found.values())).chunks)), columns, arguments)
        self.label_names = {key: leaf.classes for key, leaf in found.items() if leaf.classes}
        only = next(iter(self.label_names.values())) if len(self.label_names) == 1 else None
        self.classes = self.label_names.get(("label",)) if ("label",) in found else only
        self._bytes = 0

    def stored_bytes(self) -> int:
        return self._bytes


class TableSource(_LeafSource):
    """Shards are one table, so that a column is ragged in all of them or in none."""

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        self._paths, digest, shards, sizes = paths, hashlib.sha256(), list[dict[Key, Leaf]](), []
        for path in paths:
            with naming_file(path, pa.ArrowException, UnicodeDecodeError):
                data = map_file(path)
                table = read_table(path, data, options)
                shards.append(_leaves(table, _recorded_features(table.schema), options))
                _check_alike(shards[-1], shards[0], paths[0])
            digest.update(sampled_digest(data))
            sizes.append((len(table), table.get_total_buffer_size()))
        self._identity, self._ends = digest.digest(), np.cumsum([rows for rows, _ in sizes])
        joined = {
            key: Leaf([chunk for shard in shards for chunk in shard[key].chunks], first.feature)
            for key, first in shards[0].items()
        }
        with naming_file(paths[0]):
            super().__init__(joined, options, (paths, options))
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
        else:
            table, features, shown = data.data.table, data.features.to_dict(), data.format
            if not shown["output_all_columns"]:
                table = table.select([name for name in table.column_names if name in shown["columns"]])
        table = table.select(column_names(table.schema, options))
        self._leaves = _leaves(table, features, options)
        super().__init__(self._leaves, options, (data, options))
        self._bytes = table.get_total_buffer_size()

    def identity(self) -> bytes:
        digest = hashlib.sha256()
        rows = spread_rows(len(self), _ROWS_TO_IDENTIFY)
        for leaf in self._leaves.values():
            column = pa.chunked_array(leaf.chunks)
            for row in rows.tolist():
                digest.update(ascii(column[row].as_py()).encode())
        return digest.digest()


def is_hugging_face(data: object, kind: str = "Dataset") -> bool:
    """Whoever has such a dataset has imported `datasets`. A user's own package may have that name too."""
    theirs = getattr(sys.modules.get("datasets"), kind, None)
    return isinstance(theirs, type) and "datasets.arrow_dataset" in sys.modules and isinstance(data, theirs)


def is_table(data: Any) -> bool:
    """With a transform, a Hugging Face dataset is whatever its `__getitem__` returns."""
    return isinstance(data, pa.Table) or (is_hugging_face(data) and data.format["type"] != "custom")


def held_table(data: Any, options: Options) -> Source:
    table = _HeldTable(data, options)
    # What select, shuffle and filter leave has no public name.
    mapping = None if isinstance(data, pa.Table) else data._indices
    return table if mapping is None else Selection(table, mapping.column(0).to_numpy().astype(np.int64))


def _recorded_features(schema: pa.Schema) -> Mapping[str, Any]:
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}


def _leaves(table: pa.Table, features: Mapping[str, Any], options: Options) -> dict[Key, Leaf]:
    found: dict[Key, Leaf] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        feature = features.get(name)
        whole = Leaf(column.chunks or [pa.nulls(0, column.type)], feature if isinstance(feature, dict) else {})
        found.update(leaves((name,), whole, options.fields))
    return {key: found[key] for key in options.chosen(found)}


def _check_alike(shard: Mapping[Key, Leaf], first: Mapping[Key, Leaf], path: Path) -> None:
    if shard.keys() != first.keys():
        raise SchemaError(f"it has {key_names(shard)}, but {quote(path)} has {key_names(first)}. Choose with keys=")
    for key, leaf in shard.items():
        own, other = outline(leaf.chunks[0].type), outline(first[key].chunks[0].type)
        if own != other:
            raise SchemaError(f"{key_name(key)} is {quote(own)}, but {quote(other)} in {quote(path)}. Cast one")
        if leaf.classes != first[key].classes:
            raise SchemaError(f"{key_name(key)} has other class names than in {quote(path)}, so labels would be mixed")
