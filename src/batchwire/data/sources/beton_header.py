"""The header and tables of FFCV's `.beton` format. It has no checksum, so each is checked against the others."""

import enum
import json
import math
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from batchwire.errors import FormatError
from batchwire.native.jit import Bytes, Ints, Records
from batchwire.schema import quote

_VERSION = 2
_HEADER = struct.Struct("<HHIQQ")
_DESCRIPTOR = struct.Struct("<B16s1024s")
_ARRAY_ARGUMENTS = struct.Struct("<32QQ")
_ALLOCATION = np.dtype([("sample", "<i8"), ("pointer", "<i8"), ("size", "<i8")])
_CUSTOM = 255


class Type(enum.IntEnum):
    FLOAT, INT, IMAGE, BYTES, NDARRAY, JSON, TENSOR = range(7)


# Unsigned numbers are read as signed, so that one too large for any file is negative, and no sum wraps.
_SPAN = np.dtype([("pointer", "<i8"), ("size", "<i8")])
_ENTRIES: dict[Type, np.dtype[Any]] = {
    Type.FLOAT: np.dtype("<f8"),
    Type.INT: np.dtype("<i8"),
    Type.IMAGE: np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("pointer", "<i8")]),
    Type.BYTES: _SPAN,
    Type.NDARRAY: np.dtype("<i8"),
    Type.JSON: _SPAN,
    Type.TENSOR: np.dtype("<i8"),
}


class Field(NamedTuple):
    name: str
    type: Type
    arguments: bytes


class Allocations:
    """Where each value that is not a scalar lies, and whose it is."""

    def __init__(self, table: Records, start: int, end: int) -> None:
        used = table[table["size"] != 0]  # Empty values share their pointer with a neighbour.
        used = used[np.argsort(used["pointer"], kind="stable")]
        self._samples, self._pointers, self._sizes = (np.array(used[name]) for name in ("sample", "pointer", "size"))
        limits = np.append(self._pointers[1:], end)
        if ((self._pointers < start) | (self._sizes < 0) | (self._sizes > limits - self._pointers)).any():
            raise FormatError("it is damaged: its values overlap, or lie outside its pages")

    def sizes(self, pointers: Ints) -> Ints:
        """Takes a pointer for each sample in turn, and returns the bytes allocated there to that sample, or 0."""
        if not len(self._pointers):
            return np.zeros(len(pointers), np.int64)
        at = np.minimum(np.searchsorted(self._pointers, pointers), len(self._pointers) - 1)
        matches = (self._pointers[at] == pointers) & (self._samples[at] == np.arange(len(pointers)))
        return np.where(matches, self._sizes[at], 0)


class Header(NamedTuple):
    fields: list[Field]
    rows: Records
    """Each sample's scalars and pointers, by field name."""
    allocations: Allocations


def read_header(data: Bytes) -> Header:
    if len(data) < _HEADER.size:
        raise FormatError("it is truncated: it ends inside its header")
    version, count, _, samples, table_at = _HEADER.unpack_from(data.data)
    if version != _VERSION:
        raise FormatError(f"it is not a .beton file of version {_VERSION}: its header says version {version}")
    if not table_at:
        raise FormatError("it is unfinished: its writer never completed it. Write it again")
    if table_at > len(data) or (len(data) - table_at) % _ALLOCATION.itemsize:
        raise FormatError("it is truncated: the allocation table at its end is missing or cut short")
    rows_at = _HEADER.size + count * _DESCRIPTOR.size
    if not count or rows_at > table_at:
        raise FormatError(f"it is damaged: it cannot hold {count} fields")
    fields = [_field(*descriptor) for descriptor in _DESCRIPTOR.iter_unpack(data[_HEADER.size : rows_at].data)]
    if len({field.name for field in fields}) < count:
        raise FormatError("two of its fields have one name. FFCV keeps only the first 16 bytes of each")
    row = np.dtype([(field.name, _ENTRIES[field.type]) for field in fields], align=True)
    rows_end = rows_at + samples * row.itemsize
    if rows_end > table_at:
        raise FormatError(f"it is damaged: it cannot hold {samples} samples")
    table = data[table_at:].view(_ALLOCATION)
    expected = samples * sum(field.type not in (Type.FLOAT, Type.INT) for field in fields)
    if len(table) != expected:
        raise FormatError(f"it is truncated or damaged: its allocation table has {len(table)} entries, not {expected}")
    return Header(fields, data[rows_at:rows_end].view(row), Allocations(table, rows_end, table_at))


def _field(code: int, padded: bytes, arguments: bytes) -> Field:
    name = padded.partition(b"\0")[0].decode(errors="replace")
    if code == _CUSTOM:
        raise FormatError(
            f"{quote(name)} is a custom field, whose size only its own class knows. "
            "Pack the original samples with batchwire.write instead"
        )
    if not name or code not in _ENTRIES:
        raise FormatError(f"it is damaged: it has a field {quote(name)} of type {code}")
    return Field(name, Type(code), arguments)


def array_type(field: Field, file_size: int) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The dtype and shape of an ndarray or tensor field."""
    *shape, length = _ARRAY_ARGUMENTS.unpack_from(field.arguments)
    while shape and not shape[-1]:
        shape.pop()
    if math.prod(filter(None, shape)) > file_size:
        raise FormatError(f"it is damaged: {quote(field.name)} cannot have the shape {shape}")
    text = field.arguments[_ARRAY_ARGUMENTS.size :][:length].decode(errors="replace")
    try:
        ((name, code),) = json.loads(text)
        if not name and re.fullmatch(r"[<>|](b1|[iu][1248]|f[248]|c8|c16)", code):
            return np.dtype(code), tuple(shape)
    except (ValueError, TypeError, RecursionError):
        pass
    raise FormatError(f"{quote(field.name)} has the dtype {quote(text[:80])}, which is damaged or not one of torch's")
