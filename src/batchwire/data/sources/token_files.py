"""The source for tokens in a `.bin` file: Megatron's, which has an `.idx` beside it, or a flat one."""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from batchwire.data.source import ReadAhead
from batchwire.data.sources.columns import Column, ColumnSource, array_column, ragged_column
from batchwire.data.sources.files import map_file, naming_file, sampled_digest
from batchwire.data.sources.options import Options
from batchwire.data.views.token_keys import TOKENS
from batchwire.dtypes import as_dtype, carrier, dtype_name
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.array import Array
from batchwire.fields.base import Field
from batchwire.fields.padded import check_pad_value
from batchwire.fields.ragged import Ragged
from batchwire.native.in_place import Chunked, Strided
from batchwire.native.jit import Bytes, Ints
from batchwire.native.pages import fetch_ranges
from batchwire.schema import Key, Spec, quote

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the type, and the numbers of sequences and of bounds.
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float64", 7: "float32", 8: "uint16"}
_CHECKED_AT_ONCE = 1 << 20
_FLAT_FIELDS = 'fields={"input_ids": fields.Ragged("uint16")}'

# The headers of other tools' `.bin` files, which would be read as tokens.
_FOREIGN = {b"PK\3\4": "a zip archive, such as a PyTorch checkpoint", b"\x93NUMPY": "a .npy file"}
_LLM_C_MAGIC, _LLM_C_HEADER_BYTES = {20240520: "uint16", 20240801: "uint32"}, 1024


class _Index(NamedTuple):
    data: Bytes
    dtype: torch.dtype
    bounds: Ints
    """The byte of the `.bin` file at which each document starts, and then the end of the last."""


class TokenFileSource(ColumnSource):
    """A row is one of Megatron's documents; or all of a flat file, unless that is declared to hold arrays."""

    def __init__(self, path: Path, options: Options) -> None:
        """`path` is either file of a pair."""
        self._path = (path.with_suffix(".bin") if path.suffix.lower() == ".idx" else path).absolute()
        if not self._path.exists():
            raise FormatError(f"{quote(path)} is the index of tokens in {quote(self._path)}, which is missing")
        with naming_file(self._path):
            self._data = map_file(self._path)
        self._index, index_path = None, self._path.with_suffix(".idx")
        if index_path.exists():
            with naming_file(index_path):
                self._index = _parse_index(map_file(index_path), len(self._data))
        with naming_file(self._path):
            key, field = next(iter(options.fields.items()), (TOKENS, Ragged()))
            options.chosen([key])
            length, column = _indexed(self._data, self._index, field) if self._index else _flat(self._data, field)
        super().__init__(length, {key: column}, (self._path, options))

    def identity(self) -> bytes:
        return sampled_digest(self._data) + sampled_digest(self._index.data if self._index else self._data[:0])

    def stored_bytes(self) -> int:
        return len(self._data)

    def name(self, row: int) -> str:
        return f"sample {row} (in {quote(self._path)})"

    @property
    def read_ahead(self) -> ReadAhead:
        """A flat file that is one row gets no hints, since each would ask for all of it."""
        return _Pages(self._data, self._index.bounds) if self._index else super().read_ahead


class _Pages(ReadAhead):
    def __init__(self, data: Bytes, bounds: Ints) -> None:
        self._data, self._bounds = data, bounds

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        fetch_ranges(Strided.of_array(self._data, 1).ranges(self._bounds[spans]))


def _indexed(data: Bytes, index: _Index, field: Field) -> tuple[int, Column]:
    """The number of rows of a Megatron file, and their column."""
    if isinstance(field, Ragged) and field.dtype not in (None, index.dtype):
        raise SchemaError(
            f"its index says that it holds {dtype_name(index.dtype)}, not {dtype_name(field.dtype or index.dtype)}. "
            "Leave the dtype out"
        )
    return len(index.bounds) - 1, _documents(data, index.bounds, _ragged_spec(field, index.dtype))


def _flat(data: Bytes, field: Field) -> tuple[int, Column]:
    """The number of rows of a flat file, and their column."""
    if not isinstance(field, Ragged | Array) or field.dtype is None:
        raise SchemaError(f"it has no .idx file beside it, so its dtype is not known. Give that as in {_FLAT_FIELDS}")
    item = Spec(Array.kind, field.dtype, field.shape or ())
    tokens = _flat_tokens(data, item)
    if isinstance(field, Ragged):
        return 1, _documents(tokens, np.array([0, len(tokens)]), _ragged_spec(field, field.dtype))
    rows = tokens.view(carrier(field.dtype)).reshape(-1, *item.dims)
    return len(rows), array_column(rows)._replace(spec=item)


def _ragged_spec(field: Field, dtype: torch.dtype) -> Spec:
    if not isinstance(field, Ragged) or field.length is not None or field.shape:
        raise SchemaError("declare its tokens as Ragged(dtype, pad_value=). For rows of one length, use pack_sequences")
    check_pad_value(field.pad_value, dtype)
    return Spec(Ragged.kind, dtype, (None,), pad_value=field.pad_value)


def _documents(data: Bytes, bounds: Ints, spec: Spec) -> Column:
    return ragged_column(spec, Chunked([pa.array(data)], np.array([0, len(bounds) - 1]), 1), bounds)


def _flat_tokens(data: Bytes, item: Spec) -> Bytes:
    """The bytes of a flat file's tokens. Those of llm.c follow a header of 256 int32."""
    for magic, kind in _FOREIGN.items():
        if data[: len(magic)].tobytes() == magic:
            raise FormatError(f"it is {kind}, not a flat file of tokens")
    magic, _, count = struct.unpack_from("<3i", data.data) if len(data) >= _LLM_C_HEADER_BYTES else (0, 0, 0)
    if magic in _LLM_C_MAGIC:
        data, recorded = data[_LLM_C_HEADER_BYTES:], np.dtype(_LLM_C_MAGIC[magic])
        if item.dtype.itemsize != recorded.itemsize:
            raise SchemaError(f"its header says that it holds {recorded}, not {dtype_name(item.dtype)}")
        if len(data) != count * recorded.itemsize:
            raise FormatError(f"it is truncated or damaged: its header counts {count} tokens, in {len(data)} bytes")
    if not item.nbytes or len(data) % item.nbytes:
        raise FormatError(f"it is truncated, or holds something else: {len(data)} bytes are no whole number of {item}")
    return data


def _parse_index(index: Bytes, token_bytes: int) -> _Index:
    """The sequences must follow each other and fill the `.bin` file, as Megatron writes them."""
    if len(index) < _HEADER.size or index[: len(_MAGIC)].tobytes() != _MAGIC:
        raise FormatError("it is not a Megatron index, which starts with MMIDIDX and a header")
    _, version, code, sequences, bounds = _HEADER.unpack_from(index.data)
    if version != 1 or code not in _TYPES:
        raise FormatError(f"it has version {version} and type {code}, but only version 1 with types 1 to 8 is known")
    needed, dtype = _HEADER.size + 12 * sequences + 8 * bounds, as_dtype(_TYPES[code])
    if len(index) not in (needed, needed + sequences):  # A multimodal index ends with a byte for each sequence.
        raise FormatError(f"it is truncated or damaged: it has {len(index)} bytes, and its header asks for {needed}")
    lengths = np.frombuffer(index, "<i4", sequences, _HEADER.size)
    offsets = np.frombuffer(index, "<i8", sequences, _HEADER.size + 4 * sequences)
    firsts = np.frombuffer(index, "<i8", bounds, _HEADER.size + 12 * sequences)
    starts = np.zeros(sequences + 1, np.int64)
    for first in range(0, sequences, _CHECKED_AT_ONCE):
        some = slice(first, min(first + _CHECKED_AT_ONCE, sequences))
        starts[1:][some] = starts[first] + np.cumsum(lengths[some], dtype=np.int64) * dtype.itemsize
        wrong = np.flatnonzero((lengths[some] < 0) | (offsets[some] != starts[some]))
        if len(wrong):
            raise FormatError(f"it is damaged: sequence {first + wrong[0]} does not follow the one before it")
        if starts[some.stop] > token_bytes:  # Before a sum can overflow.
            break
    if starts[-1] != token_bytes or starts.max() > token_bytes:
        raise FormatError(
            f"it does not fit the {token_bytes} bytes of its .bin file. That is truncated, or belongs to another index"
        )
    if bounds <= 1:  # A writer that never ends a document means each sequence as one.
        return _Index(index, dtype, starts)
    if firsts[0] != 0 or firsts[-1] != sequences or (firsts[1:] < firsts[:-1]).any():
        raise FormatError("it is damaged: its documents do not hold each sequence once")
    return _Index(index, dtype, starts[firsts])
