"""The source for NumPy's `.npy` and `.npz` files. Nothing is ever unpickled."""

import functools
import io
import math
import shutil
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from batchwire.data.sources.columns import Column, ColumnSource, array_column, object_column, refusing_key
from batchwire.data.sources.files import map_file, naming_file, sampled_digest, unpacked
from batchwire.data.sources.options import Options
from batchwire.data.sources.values import encoded_column
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.bytes import BYTES
from batchwire.fields.text import TEXT
from batchwire.native.jit import Bytes
from batchwire.schema import Key, key_name, quote

_MOST_HEADER_BYTES = 1 << 16
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extras that follow it.
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, UnicodeDecodeError)


class NumpySource(ColumnSource):
    """One NumPy file, or a `.npy` file for each key. Rows run along the first axis of every array."""

    def __init__(self, files: Path | Mapping[Key, Path], options: Options) -> None:
        paths = [files] if isinstance(files, Path) else list(files.values())
        self._where = ", ".join(map(quote, paths))
        self._stored: list[Bytes] = []
        arrays: dict[Key, np.ndarray] = {}
        if isinstance(files, Path) and files.suffix.lower() == ".npz":
            with naming_file(files, *_ZIP_DAMAGE):
                for key, data in _members(files, options).items():
                    arrays |= self._leaves(key, data)
        else:
            for key, path in ({(): files} if isinstance(files, Path) else files).items():
                with naming_file(path):
                    arrays |= self._leaves(key, map_file(path))
        try:
            arrays = {key: arrays[key] for key in options.chosen(arrays)}
            length = _rows(arrays)
            columns = {key: numpy_column(key, array, options) for key, array in arrays.items()}
        except SchemaError as error:
            raise error.at(self._where) from error
        super().__init__(length, columns, (files, options))

    def _leaves(self, key: Key, data: Bytes) -> dict[Key, np.ndarray]:
        self._stored.append(data)
        return _leaves(key, parse_npy(data))

    def identity(self) -> bytes:
        return b"".join(map(sampled_digest, self._stored))

    def stored_bytes(self) -> int:
        return sum(map(len, self._stored))

    def name(self, row: int) -> str:
        return f"sample {row} (in {self._where})"


def parse_npy(data: Bytes) -> np.ndarray:
    """The array in these bytes, as a view of them."""
    header = io.BytesIO(data[:_MOST_HEADER_BYTES].data)
    try:
        major, _ = npy.read_magic(header)
        shape, fortran, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(header)
        if major == 3 and dtype.names:  # It differs from version 2 only in that names are UTF-8.
            dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise FormatError(f"it is not a .npy array: {quote(error)}") from error
    if dtype.hasobject:
        raise FormatError("it holds pickled Python objects, which are never loaded. Save arrays of numbers or strings")
    needed = header.tell() + math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or needed > len(data):
        raise FormatError(f"it is truncated or damaged: {len(data)} bytes cannot hold the shape {list(shape)}")
    try:
        return np.ndarray(shape, dtype, data, header.tell(), order="F" if fortran else "C")
    except ValueError as error:
        raise FormatError(f"it is damaged: {error}") from error


def _members(path: Path, options: Options) -> dict[Key, Bytes]:
    data, members = map_file(path), {}
    with zipfile.ZipFile(path) as archive:
        listed: dict[Key, zipfile.ZipInfo] = {
            (info.filename.removesuffix(".npy"),): info for info in archive.infolist()
        }
        for key in options.touched(listed):
            info = listed[key]
            with archive.open(info) as member:  # This also checks the member's header.
                if info.compress_type == zipfile.ZIP_STORED:
                    name_and_extras = sum(_ZIP_HEADER.unpack_from(data.data, info.header_offset))
                    start = info.header_offset + _ZIP_HEADER.size + name_and_extras
                    members[key] = data[start : start + info.file_size]
                else:
                    members[key] = unpacked(functools.partial(shutil.copyfileobj, member))
    return members


def _leaves(key: Key, array: np.ndarray) -> dict[Key, np.ndarray]:
    if array.dtype.names is None:
        return {key or ("data",): array}
    return {leaf: part for name in array.dtype.names for leaf, part in _leaves((*key, name), array[name]).items()}


def _rows(arrays: Mapping[Key, np.ndarray]) -> int:
    firsts = {array.shape[:1] for array in arrays.values()}
    if len(firsts) != 1 or () in firsts:
        shapes = ", ".join(f"{key_name(key)} is {list(array.shape)}" for key, array in arrays.items())
        raise SchemaError(f"the arrays need one number of rows, but {shapes}. Choose among them with keys=")
    return int(firsts.pop()[0])


def numpy_column(key: Key, array: np.ndarray, options: Options) -> Column:
    strings = array.dtype.kind in "US" and array.ndim == 1
    value = array.item if strings else array.__getitem__
    if key in options.fields:
        return encoded_column(key, options.fields[key], value, len(array), options)
    if strings:
        return object_column(TEXT if array.dtype.kind == "U" else BYTES, value)
    with refusing_key(key):
        return array_column(array)
