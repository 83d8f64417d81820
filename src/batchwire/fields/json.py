"""The `Json` field, for the Python values that JSON gives back unchanged."""

import contextlib
import json
import marshal
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from batchwire.errors import SchemaError
from batchwire.fields.layouts.objects import ObjectLayout, Stored
from batchwire.fields.objects import ObjectField
from batchwire.schema import MAX_DEPTH, Spec

JSON = Spec("json", torch.uint8, ())

_JSON_TYPE = pa.json_(pa.large_string())
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"


@dataclass(frozen=True)
class Json(ObjectField):
    """Dicts, lists, strings, numbers, bools and `None`, nested freely. A batch holds them in a `NonTensorStack`.

    What JSON would change is refused: tuples, keys that are not strings, NaN and infinity.

    >>> Json()
    Json()
    """

    kind = "json"
    python_type = object
    takes_dicts = True

    @classmethod
    def layout(cls, spec: Spec) -> ObjectLayout:
        return ObjectLayout(spec, _JSON_TYPE, _parse_json, _compact_bytes)

    @classmethod
    def inferred(cls, value: Any) -> Self | None:
        return cls() if isinstance(value, list) and value and all(isinstance(item, str) for item in value) else None

    @classmethod
    def kept_spec(cls, former: Spec, value: object, is_untouched: bool) -> Spec | None:
        return former if _is_only_json(value) else None

    def capture(self, value: object, spec: Spec | None) -> tuple[bytes, Spec]:
        _check_json(value, 0)
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode(), JSON


def _compact_bytes(values: list[Any]) -> int:
    with contextlib.suppress(ValueError):  # A user's function may put any object under such a key.
        return len(marshal.dumps(values))
    return 0


def _is_only_json(value: object) -> bool:
    """Whether this is JSON that no other field is inferred for."""
    if isinstance(value, list):
        return any(isinstance(item, str) or _is_only_json(item) for item in value)
    return value is None or isinstance(value, dict)


def _parse_json(stored: Stored) -> object:
    data = bytes(stored)
    if is_nested_past(data, MAX_DEPTH):
        raise ValueError(_TOO_DEEP)
    return json.loads(data.decode())


def is_nested_past(data: bytes, limit: int) -> bool:
    """Whether JSON nests deeper than `limit`. Ask first: under a raised recursion limit, the parser would crash."""
    if data.count(b"[") + data.count(b"{") <= limit:
        return False
    marks = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    changes = (brackets & 2).view(np.int8) - 1  # That bit is set in "[" and "{", and clear in "]" and "}".
    return bool(np.cumsum(changes, dtype=np.int8).max(initial=0) > limit)  # It passes the limit before it wraps.


def _check_json(value: object, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth == MAX_DEPTH:
            raise SchemaError(f"{_TOO_DEEP}, or contains itself")
        if isinstance(value, dict) and not all(isinstance(name, str) for name in value):
            raise SchemaError("JSON's keys are strings, so other keys would not come back. Convert them with str()")
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in (str, int, float):
                _check_json(item, depth + 1)
    elif not (value is None or isinstance(value, str | int | float)):
        fix = "Convert it with list()" if isinstance(value, tuple) else "Convert it, or give it a key of its own"
        raise SchemaError(f"a value of type {type(value).__name__} would not come back from JSON. {fix}")
