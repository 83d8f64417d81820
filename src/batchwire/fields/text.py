"""The `Text`, `Bytes` and `Json` fields, whose values come back as Python values."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from batchwire.errors import FormatError, SchemaError
from batchwire.native.refs import Refs, object_refs
from batchwire.schema import MAX_DEPTH, Spec

TEXT, BYTES, JSON = Spec("text", torch.uint8, ()), Spec("bytes", torch.uint8, ()), Spec("json", torch.uint8, ())
OBJECTS: dict[str, Spec] = {spec.kind: spec for spec in (TEXT, BYTES, JSON)}

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"


@dataclass(frozen=True)
class Text:
    """A string of any length, stored as UTF-8. A batch holds its strings in a `NonTensorStack`.

    >>> Text()
    Text()
    """


@dataclass(frozen=True)
class Bytes:
    """Bytes of any length, or the contents of a `pathlib.Path`. A batch holds them in a `NonTensorStack`.

    >>> Bytes()
    Bytes()
    """


@dataclass(frozen=True)
class Json:
    """Dicts, lists, strings, numbers, bools and `None`, nested freely. A batch holds them in a `NonTensorStack`.

    What JSON would change is refused: tuples, keys that are not strings, NaN and infinity.

    >>> Json()
    Json()
    """


class ObjectEncoder:
    """Turns one key's Python values into bytes."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def capture(self, value: object) -> bytes:
        if self.spec.kind == "json":
            _check_json(value, 0)
            return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
        if self.spec.kind == "text":
            if not isinstance(value, str):
                raise SchemaError(f"found {type(value).__name__} where the field is text. Convert it with str()")
            return value.encode()
        if not isinstance(value, bytes | bytearray | memoryview | Path):
            raise SchemaError(f"found {type(value).__name__} where the field is bytes. Give bytes or a pathlib.Path")
        return value.read_bytes() if isinstance(value, Path) else bytes(value)


def parsed_refs(spec: Spec, stored: Iterable[bytes | memoryview]) -> Refs:
    """New Python values, from the bytes that each is stored as."""
    if spec.kind == "bytes":
        return object_refs(map(bytes, stored))
    try:
        return object_refs(str(data, "utf-8") if spec.kind == "text" else _parse_json(bytes(data)) for data in stored)
    except ValueError as error:
        raise FormatError(f"the stored {spec.kind} is damaged: {error}") from None


def _parse_json(data: bytes) -> object:
    if is_nested_past(data, MAX_DEPTH):
        raise ValueError(_TOO_DEEP)
    return json.loads(data.decode())


def is_nested_past(data: bytes, limit: int) -> bool:
    """Ask before parsing JSON: the parser overflows the stack in a program that has raised the recursion limit."""
    if data.count(b"[") + data.count(b"{") <= limit:
        return False
    marks = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    steps = (brackets & 2).view(np.int8) - 1  # That bit is set in "[" and "{", and clear in "]" and "}".
    return bool(np.cumsum(steps, dtype=np.int8).max(initial=0) > limit)  # It passes the limit before it wraps.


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
