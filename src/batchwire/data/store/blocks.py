"""The Arrow record batches of a packed dataset: how keys become their columns, and their rows become refs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire.batch import nest
from batchwire.errors import FormatError
from batchwire.fields.layouts.base import whole
from batchwire.fields.layouts.encoded import INDEXED_TYPE, PLAIN_TYPE
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec


def arrow_schema(specs: Mapping[Key, Spec]) -> pa.Schema:
    """The schema has a column for each top-level key. Nested keys are structs."""

    def type_of(node: Any) -> pa.DataType:
        if isinstance(node, Spec):
            return layout_of(node).arrow_type()
        return pa.struct({name: type_of(child) for name, child in node.items()})

    return pa.schema(type_of(nest(specs)))


def is_schema_of(specs: Mapping[Key, Spec], schema: pa.Schema) -> bool:
    """Whether a part's schema is `arrow_schema(specs)`, apart from the seek indexes that its images may have."""

    def fits(node: Any, found: pa.DataType) -> bool:
        if isinstance(node, Spec):
            wanted = layout_of(node).arrow_type()
            return bool(found == wanted or (wanted == PLAIN_TYPE and found == INDEXED_TYPE))
        if not pa.types.is_struct(found) or len(found) != len(node):
            return False
        members = zip(found, node.items(), strict=True)  # Arrow compares the names: a damaged one may not be UTF-8.
        return all(field == pa.field(name, field.type) and fits(child, field.type) for field, (name, child) in members)

    return fits(nest(specs), pa.struct(schema))


def widened(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The batch under a schema in which more of its images have seek indexes. Those that it gains are empty."""

    def widen(column: pa.Array, wanted: pa.DataType) -> pa.Array:
        if column.type == wanted:
            return column
        members = [widen(column.field(field.name), wanted.field(field.name).type) for field in column.type]
        added = [pa.repeat(pa.scalar(b"", field.type), len(column)) for field in list(wanted)[len(members) :]]
        return pa.StructArray.from_arrays(members + added, fields=list(wanted))

    return pa.RecordBatch.from_struct_array(widen(batch.to_struct_array(), pa.struct(schema)))


def record_batch(columns: Mapping[Key, pa.Array]) -> pa.RecordBatch:
    def join(node: Any) -> pa.Array:
        if not isinstance(node, dict):
            return node
        return pa.StructArray.from_arrays([join(child) for child in node.values()], names=list(node))

    return pa.RecordBatch.from_struct_array(join(nest(columns)))


def column_of(batch: pa.RecordBatch, key: Key) -> pa.Array:
    column = whole(batch.column(key[0]))
    for name in key[1:]:
        column = whole(column.field(name))
    return column


class Located(NamedTuple):
    """A record batch, and where each key's values lie in it."""

    batch: pa.RecordBatch
    places: dict[Key, list[int]]


def locate(batch: pa.RecordBatch, specs: Mapping[Key, Spec]) -> Located:
    """Finds the values in a batch, which must have been validated, and have a schema that fits the specs."""
    return Located(batch, {key: layout_of(spec).locate(column_of(batch, key)) for key, spec in specs.items()})


class Blocks:
    """Reads a run of record batches, whose rows are numbered from 0 through all of them."""

    def __init__(self, specs: Mapping[Key, Spec], blocks: Sequence[Located]) -> None:
        self.specs, self._blocks = specs, blocks
        self._layouts = {key: layout_of(spec) for key, spec in specs.items()}
        self._starts = np.cumsum([0, *(len(block.batch) for block in blocks)], dtype=np.int64)
        self._places = {key: np.array([block.places[key] for block in blocks], np.int64, ndmin=2) for key in specs}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        refs = {}
        for key in keys:
            try:
                refs[key] = self._layouts[key].read(self._starts, self._places[key], rows, self._blocks)
            except FormatError as error:
                raise FormatError(str(error)).at(key=key) from None
        return refs
