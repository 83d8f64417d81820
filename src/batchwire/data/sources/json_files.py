"""JSON Lines, or one JSON array of objects, as an Arrow table.

The standard library parses. pyarrow's reader would turn some text into times, and round large integers.
"""

import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from batchwire.data.class_names import Doubt
from batchwire.data.sources.options import Options
from batchwire.errors import FormatError
from batchwire.fields.json import Json, is_nested_past
from batchwire.schema import MAX_DEPTH, quote

_ROWS_AT_ONCE = 1024
_MOST_MEMBERS = 1024  # Each takes room in every row, so objects that are maps would take quadratic memory.


def read_json(file: IO[str], options: Options, as_json: frozenset[str] = frozenset()) -> tuple[pa.Table, list[Doubt]]:
    """The table, and what may be amiss in it. The columns `as_json` keep each value whole, as those declared so do."""
    records, rows = _records(file), 0
    chunks: dict[str, list[pa.Array]] = {}
    kinds: dict[str, pa.DataType] = {}
    mixed: dict[str, Exception] = {}
    while batch := list(itertools.islice(records, _ROWS_AT_ONCE)):
        names = dict.fromkeys(itertools.chain(chunks, mixed, *batch))
        if len(names) > _MOST_MEMBERS:
            raise FormatError(
                f"its rows have over {_MOST_MEMBERS:,} keys between them, such as {quote(list(names)[-1])}. If those "
                "name the samples, save an object for each sample. Or read the file with pandas.read_json, and open "
                "the DataFrame"
            )
        for name in names:
            values = [record.get(name) for record in batch]
            try:
                is_whole = name in as_json or isinstance(options.field((name,)), Json)
                chunk = _dumped(values) if is_whole else pa.array(values, _inferred(values))
                kinds[name] = _common(kinds.get(name, chunk.type), chunk.type)
                chunks.setdefault(name, [pa.nulls(rows, chunk.type)]).append(chunk)
            except (pa.ArrowException, OverflowError, ValueError) as error:
                mixed.setdefault(name, error)
        rows += len(batch)
    columns = {}
    for name in (name for name in chunks if name not in mixed):
        try:
            columns[name] = pa.chunked_array([chunk.cast(kinds[name]) for chunk in chunks[name]])
        except pa.ArrowException as error:
            mixed[name] = error
    if not mixed:
        return pa.table(columns), []
    if as_json:
        raise FormatError(f"{quote(min(mixed))} cannot be read: {quote(mixed[min(mixed)])}")
    file.seek(0)
    advice = "Mend the odd values, or declare it as fields.Json()"
    return read_json(file, options, frozenset(mixed))[0], [
        Doubt((name,), f"{quote(name)} has no one type ({quote(str(why)[:120])}), so it is JSON. {advice}", True)
        for name, why in mixed.items()
    ]


def _records(file: IO[str]) -> Iterator[dict[str, Any]]:
    is_first = True
    for number, line in enumerate(file, 1):
        if line.isspace():
            continue
        is_array, is_first = is_first and line.lstrip().startswith("["), False
        text = line + file.read() if is_array else line.rstrip()
        try:
            if is_nested_past(text.encode(), MAX_DEPTH):
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            parsed = json.loads(text)
            records = parsed if is_array else [parsed]
            if not all(isinstance(record, dict) for record in records):
                raise ValueError("a row must be an object")
        except ValueError as error:
            raise FormatError(
                f"line {number + getattr(error, 'lineno', 1) - 1}: {getattr(error, 'msg', error)}. Give an object such "
                'as {"x": 1} on each line and nothing else, or one array of them'
            ) from None
        yield from records


def _dumped(values: list[Any]) -> pa.Array:
    texts = pa.array([None if value is None else json.dumps(value) for value in values], pa.large_string())
    return texts.cast(pa.json_(pa.large_string()))


def _inferred(values: list[Any]) -> pa.DataType:
    if {bool, float} <= set(map(type, values)):
        raise ValueError("it has both bools and numbers")
    return _common(pa.null(), pa.infer_type(values))


def _common(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    kind = pa.unify_schemas([pa.schema({"": one}), pa.schema({"": other})], promote_options="permissive").types[0]
    if _members(kind) > _MOST_MEMBERS:
        raise ValueError(f"its objects have over {_MOST_MEMBERS} keys")
    return kind


def _members(kind: pa.DataType) -> int:
    return sum(_members(kind.field(index).type) for index in range(kind.num_fields)) or 1
