"""What a table says outside its columns: pandas' index, and the partitions in a file's path."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,10}")


def unnamed_index(schema: pa.Schema) -> list[str]:
    """The columns in which pandas has stored an index that has no name of its own."""
    return [name for name in _index(schema) if isinstance(name, str) and _UNNAMED_INDEX.fullmatch(name)]


def range_names(schema: pa.Schema) -> list[str]:
    return list(_ranges(schema))


def range_columns(table: pa.Table) -> dict[str, pa.Array]:
    """A named index of evenly spaced integers, which pandas describes instead of storing it.

    A table that was cut or filtered afterwards still has the description, which then does not fit.
    """
    fitting = {name: span for name, span in _ranges(table.schema).items() if len(span) == len(table)}
    return {name: pa.array(np.arange(span.start, span.stop, span.step)) for name, span in fitting.items()}


def _ranges(schema: pa.Schema) -> dict[str, range]:
    ranges = {}
    for index in _index(schema):
        match index:
            case {"kind": "range", "name": str(name), "start": int(start), "stop": int(stop), "step": int(step)}:
                if step and max(abs(start), abs(stop), abs(step)) < 2**62 and name not in schema.names:
                    ranges[name] = range(start, stop, step)
    return ranges


def _index(schema: pa.Schema) -> list[object]:
    try:
        return list(json.loads(schema.metadata[b"pandas"])["index_columns"])
    except (TypeError, KeyError, ValueError, RecursionError):
        return []


def partitions(paths: Sequence[Path], base: Path) -> dict[str, pa.Array]:
    """The value that each file has in each `name=value` folder below `base`, or a null. Types are pyarrow's."""
    found = [_partitions_of(path, base) for path in paths]
    names = dict.fromkeys(name for folders in found for name in folders)
    return {name: _typed([folders.get(name) for folders in found]) for name in names}


def _partitions_of(path: Path, base: Path) -> Mapping[str, str | None]:
    pairs = (folder.split("=", 1) for folder in path.parent.parts[len(base.parts) :] if "=" in folder[1:])
    return {_text(name): None if value == _NULL_PARTITION else _text(value) for name, value in pairs if name}


def _text(escaped: str) -> str:
    return unquote(escaped).encode(errors="backslashreplace").decode()


def _typed(values: list[str | None]) -> pa.Array:
    if all(value is None or (_INTEGER.fullmatch(value) and -(2**31) <= int(value) < 2**31) for value in values):
        return pa.array([None if value is None else int(value) for value in values], pa.int32())
    return pa.array(values, pa.string())


def repeated(value: pa.Scalar, rows: int) -> pa.Array:
    """A partition's value for each row of its file. Text is held once."""
    if value.is_valid and pa.types.is_string(value.type):
        return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), pa.repeat(value, 1))
    return pa.repeat(value, rows)
