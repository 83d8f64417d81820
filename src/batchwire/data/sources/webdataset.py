"""The source for WebDataset's tar shards, read in place through an index of their members."""

import functools
import gzip
import re
import shutil
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from batchwire.data.mask_hints import mask_doubts
from batchwire.data.sources.columns import Column, ColumnSource, object_column
from batchwire.data.sources.files import map_file, naming_file, sampled_digest, unpacked
from batchwire.data.sources.npy import parse_npy
from batchwire.data.sources.options import Options
from batchwire.data.sources.tar import tar_members
from batchwire.data.sources.values import encoded_column, parse_json, parse_text
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.array import Array
from batchwire.fields.bytes import BYTES
from batchwire.fields.image import Image
from batchwire.fields.json import JSON
from batchwire.fields.ragged import Ragged
from batchwire.fields.table import layout_of
from batchwire.fields.text import TEXT
from batchwire.native.in_place import Scattered
from batchwire.native.jit import Bytes, Ints
from batchwire.schema import Key, as_key, quote

_NAME = ("__key__",)
_IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "ppm", "pgm", "pbm", "tif", "tiff")
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS, _JSONS = ("txt", "text", "transcript"), ("json", "jsn")
# A sample's name runs to the first dot of the file name. Hidden files and WebDataset's own `__names__` have none.
_MEMBER = re.compile(r"(?!__[^/]*__/)((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_ABSENT = (0, -1)
_MOST_KEYS = 256


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        with naming_file(path, EOFError, zlib.error):
            self.data = _unzipped(path) if path.suffix.lower() in (".gz", ".tgz") else map_file(path)
            self.names, samples = _samples(self.data)
            extensions = dict.fromkeys(extension for sample in samples for extension in sample)
            if len(extensions) > _MOST_KEYS:
                raise FormatError(
                    f"it has {len(extensions)} keys, such as {quote([*extensions][-1])}. A key is all that follows the "
                    "first dot of a file's name, so keep dots out of the samples' names"
                )
        self.spans = {name: np.array([sample.get(name, _ABSENT) for sample in samples]) for name in extensions}

    def spans_of(self, extension: str) -> Ints:
        """The offset and size of this member of each sample."""
        return self.spans.get(extension, np.broadcast_to(np.array(_ABSENT), (len(self.names), 2)))


class WebDatasetSource(ColumnSource):
    """Files that share a name up to its first dot are a sample, and the rest of each name is its key."""

    missing_as = "is missing from its shard"

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        self._shards = [_Shard(path) for path in paths]
        self._starts = np.cumsum([0, *(len(shard.names) for shard in self._shards)])
        found = list(dict.fromkeys(as_key(extension) for shard in self._shards for extension in shard.spans))
        with naming_file(paths[0]):
            if not found:
                raise FormatError("it has no samples, which are files with names such as 0001.jpg and 0001.cls")
            keys = options.chosen([*found, _NAME] if options.keys else found)
            columns = {key: self._column(key, options) for key in keys}
        pictures = [key for key, column in columns.items() if layout_of(column.spec).has_size]
        undeclared = {key: self._first_member(key[0]) for key in pictures if key not in options.fields}
        self.doubts = mask_doubts(undeclared, len(pictures), len(keys))
        for shard in self._shards:
            shard.spans.clear()  # The columns have their own.
        super().__init__(int(self._starts[-1]), columns, (paths, options))

    def _column(self, key: Key, options: Options) -> Column:
        if key == _NAME:
            return object_column(TEXT, self._sample_name)
        sizes = np.concatenate([shard.spans_of(key[0])[:, 1] for shard in self._shards])
        members = Scattered.within(((shard.data, shard.spans_of(key[0])[:, 0]) for shard in self._shards), sizes)
        extension, missing = key[0].rpartition(".")[2], np.flatnonzero(sizes < 0)
        parse = _parser(extension)

        def value(row: int) -> object:
            return parse(members.value(row))

        field = options.fields.get(key)
        if field is None and extension == "npy":
            field = Array() if len(np.unique(sizes[sizes >= 0])) == 1 else Ragged()
        elif field is None and extension in _IMAGES + _INTEGERS:
            field = Image() if extension in _IMAGES else Array(torch.int64, ())
        if field is not None:
            return encoded_column(key, field, value, len(sizes), options, missing)._replace(place=members)
        spec = TEXT if extension in _TEXTS else JSON if extension in _JSONS else BYTES
        return object_column(spec, value, missing)._replace(place=members)

    def _first_member(self, extension: str) -> list[bytes]:
        shard = next(shard for shard in self._shards if extension in shard.spans)
        start, size = next(span for span in shard.spans[extension] if span[1] >= 0)
        return [shard.data[start : start + size].tobytes()]

    def _locate(self, row: int) -> tuple[_Shard, int]:
        index = int(self._starts.searchsorted(row, "right")) - 1
        return self._shards[index], row - int(self._starts[index])

    def _sample_name(self, row: int) -> str:
        shard, at = self._locate(row)
        return shard.names[at]

    def identity(self) -> bytes:
        return b"".join(sampled_digest(shard.data) for shard in self._shards)

    def stored_bytes(self) -> int:
        return sum(len(shard.data) for shard in self._shards)

    def name(self, row: int) -> str:
        return f"sample {row} ({quote(self._sample_name(row))} in {quote(self._locate(row)[0].path)})"


def _unzipped(path: Path) -> Bytes:
    with gzip.open(path) as file:
        return unpacked(functools.partial(shutil.copyfileobj, file))


def _samples(data: Bytes) -> tuple[list[str], list[dict[str, tuple[int, int]]]]:
    """The samples' names and members, in the order of their first members. The others need not follow those."""
    names, samples, latest = [], [], dict[str, dict[str, tuple[int, int]]]()
    for path, start, size in tar_members(data):
        match = _MEMBER.fullmatch(path)
        if match:
            name, extension = match[1], match[2].lower()
            if name not in latest or extension in latest[name]:
                latest[name] = {}
                names.append(name)
                samples.append(latest[name])
            latest[name][extension] = start, size
    return names, samples


def _parser(extension: str) -> Callable[[bytes], object]:
    """The parser for members with this extension. An unknown one stays bytes, so a pickle is never loaded."""
    if extension == "npy":
        return lambda data: parse_npy(np.frombuffer(data, np.uint8))
    if extension in _INTEGERS:
        return _parse_integer
    return parse_text if extension in _TEXTS else parse_json if extension in _JSONS else bytes


def _parse_integer(data: bytes) -> int:
    try:
        return int(data)
    except ValueError:
        raise SchemaError(f"{quote(data[:40].decode(errors='replace'))} is not an integer") from None
