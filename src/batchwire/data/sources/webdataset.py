"""The source for WebDataset's tar shards, read in place through an index of their members."""

import functools
import gzip
import io
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from batchwire.data.mask_hints import mask_doubts
from batchwire.data.sources.columns import Column, ColumnSource, locate, object_column
from batchwire.data.sources.files import map_file, naming_file, sampled_digest, unpacked
from batchwire.data.sources.missing import NO_FILL, filled
from batchwire.data.sources.npy import parse_npy
from batchwire.data.sources.options import Options
from batchwire.data.sources.tar import tar_members
from batchwire.data.sources.values import encoded_column, parse_json, parse_text
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.array import Array
from batchwire.fields.bytes import BYTES
from batchwire.fields.bytes import Bytes as BytesField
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
_MOST_KEYS, _MOST_UNPACKED_BYTES = 256, 1 << 28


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

    def spans_of(self, extensions: Iterable[str]) -> Ints:
        """The offset and size of each sample's member, which has one of these extensions."""
        spans = np.broadcast_to(np.array(_ABSENT), (len(self.names), 2))
        for found in (self.spans[extension] for extension in extensions if extension in self.spans):
            spans = np.where(found[:, 1:] < 0, spans, found)
        return spans


class WebDatasetSource(ColumnSource):
    """Files that share a name up to its first dot are a sample, and the rest of each name is its key."""

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        self._shards = [_Shard(path) for path in paths]
        self._starts = np.cumsum([0, *(len(shard.names) for shard in self._shards)])
        extensions = dict.fromkeys(extension for shard in self._shards for extension in shard.spans)
        present = {extension: self._spans([extension])[:, 1] >= 0 for extension in extensions}
        with naming_file(paths[0]):
            if not present:
                raise FormatError("it has no samples, which are files with names such as 0001.jpg and 0001.cls")
            self._spellings = _spellings(present, options)
            found = [as_key(name) for name in (self._spellings if options.keys else _usual(self._spellings, present))]
            keys = options.chosen([*found, _NAME] if options.keys else found)
            columns = {key: self._column(key, options, present) for key in keys}
        pictures = [key for key, column in columns.items() if layout_of(column.spec).has_size]
        undeclared = {key: self._first_member(key[0]) for key in pictures if key not in options.fields}
        self.doubts = mask_doubts(undeclared, len(pictures), len(keys))
        for shard in self._shards:
            shard.spans.clear()  # The columns have their own.
        super().__init__(int(self._starts[-1]), columns, (paths, options))

    def _spans(self, extensions: Sequence[str]) -> Ints:
        return np.concatenate([shard.spans_of(extensions) for shard in self._shards])

    def _column(self, key: Key, options: Options, present: Mapping[str, np.ndarray]) -> Column:
        if key == _NAME:
            return object_column(TEXT, [name for shard in self._shards for name in shard.names].__getitem__)
        spellings, field = self._spellings[key[0]], options.fields.get(key)
        sizes = self._spans(spellings)[:, 1].copy()
        members = Scattered.within(((shard.data, shard.spans_of(spellings)[:, 0]) for shard in self._shards), sizes)
        stays_packed = isinstance(field, BytesField) or (field is None and key[0].endswith(".gz"))
        extension = (key[0] if stays_packed else key[0].removesuffix(".gz")).rpartition(".")[2]
        packed = [present[spelling] for spelling in spellings if spelling.endswith(".gz") and not stays_packed]
        parse, missing = _parser(extension), np.flatnonzero(sizes < 0)

        def value(row: int) -> object:
            data = members.value(row)
            return parse(_gunzipped(data) if packed and any(rows[row] for rows in packed) else data)

        if field is None and extension == "npy":
            field = Array() if len(np.unique(sizes[sizes >= 0])) == 1 else Ragged()
        elif field is None and extension in _IMAGES + _INTEGERS:
            field = Image() if extension in _IMAGES else Array(torch.int64, ())
        if field is not None:
            column = encoded_column(key, field, value, len(sizes), options, missing)
        else:
            column = object_column(
                TEXT if extension in _TEXTS else JSON if extension in _JSONS else BYTES, value, missing
            )
        index, at = locate(self._starts, np.argmax(sizes >= 0))
        example = quote(f"{self._shards[index].names[at]}.{key[0]}")
        missing_as = (
            f"is missing from its shard ({len(sizes) - len(missing)} of {len(sizes)} samples have it, as {example} "
            "does, and a sample's name ends at its first dot)"
        )
        column = column._replace(place=members, missing_as=missing_as)
        return filled(key, column, missing, options.fill.get(key, NO_FILL))

    def _first_member(self, name: str) -> list[bytes]:
        spans = ((shard, span) for shard in self._shards for span in shard.spans_of(self._spellings[name]))
        shard, (start, size) = next((shard, span) for shard, span in spans if span[1] >= 0)
        return [shard.data[start : start + size].tobytes()]

    def identity(self) -> bytes:
        return b"".join(sampled_digest(shard.data) for shard in self._shards)

    def stored_bytes(self) -> int:
        return sum(len(shard.data) for shard in self._shards)

    def name(self, row: int) -> str:
        index, at = locate(self._starts, row)
        return f"sample {row} ({quote(self._shards[index].names[at])} in {quote(self._shards[index].path)})"


def _spellings(present: Mapping[str, np.ndarray], options: Options) -> dict[str, list[str]]:
    """The extensions that each key is read from. `present` says which samples have each extension.

    Extensions that differ only in the format of an image, or in ".gz", are one key if no sample has two of them.
    """
    groups: dict[tuple[str, str], list[str]] = {}
    for extension in present:
        stem, _, last = extension.removesuffix(".gz").rpartition(".")
        groups.setdefault((stem, _IMAGES[0] if last in _IMAGES else last), []).append(extension)
    named = [key[0] for key in (*(options.keys or ()), *options.fields, *options.fill)]
    spellings: dict[str, list[str]] = {}
    for group in groups.values():
        if np.sum([present[extension] for extension in group], 0).max() > 1:
            spellings |= {extension: [extension] for extension in group}
        else:
            asked = [name for name in named if name in group or f"{name}.gz" in group]
            spellings |= dict.fromkeys(asked or [min(group, key=lambda name: (len(name), name))], group)
    order = list(present)
    return dict(sorted(spellings.items(), key=lambda item: order.index(item[1][0])))


def _usual(spellings: Mapping[str, list[str]], present: Mapping[str, np.ndarray]) -> list[str]:
    """The keys that some sample has beside the commonest. A stray file, such as a README, brings no key of its own."""
    having = {name: np.any([present[extension] for extension in group], 0) for name, group in spellings.items()}
    commonest = max(having.values(), key=np.sum)
    return [name for name, rows in having.items() if (rows & commonest).any()]


def _gunzipped(data: bytes) -> bytes:
    try:
        with gzip.open(io.BytesIO(data)) as file:
            whole = file.read(_MOST_UNPACKED_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise FormatError(f"it is not a whole gzip file: {quote(error)}") from error
    if len(whole) > _MOST_UNPACKED_BYTES:
        raise FormatError(f"it unpacks to over {_MOST_UNPACKED_BYTES:,} bytes. Declare it as fields.Bytes()")
    return whole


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
