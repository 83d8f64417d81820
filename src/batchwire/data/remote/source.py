"""The source for a packed dataset at a URL."""

import contextlib
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchwire.data.remote.cache import Cache, default_folder
from batchwire.data.remote.download import read_manifest
from batchwire.data.remote.location import Location
from batchwire.data.remote.reader import Reader
from batchwire.data.source import ReadAhead, Source, counts_in
from batchwire.data.store.manifest import MANIFEST, Manifest
from batchwire.errors import warn_user
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, quote

_WINDOW_BYTES = 4 << 30  # A window holds whole parts, and needs several to mix.


def open_url(
    url: str, options: Mapping[str, Any] | None, folder: str | os.PathLike[str] | None, limit: int | None
) -> "RemoteSource":
    location = Location(url, options)
    if limit is not None and (isinstance(limit, bool) or not hasattr(limit, "__index__") or limit < 1):
        raise ValueError(f"cache_limit must be a whole number of bytes, such as 100 * 2**30, not {limit!r}")
    try:
        manifest, _ = read_manifest(location)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"there is no dataset at {quote(location)}: it has no {MANIFEST}. Only what batchwire.write made is read "
            "from a URL"
        ) from None
    cache = None if folder is None else Path(folder).expanduser().absolute()
    return RemoteSource(location, manifest, cache, None if limit is None else operator.index(limit))


class RemoteSource(Source):
    """It never gives rows of a later write, since each download is checked against the manifest that was opened."""

    def __init__(self, location: Location, manifest: Manifest, folder: Path | None, limit: int | None) -> None:
        self._location, self._manifest, self._folder, self._limit = location, manifest, folder, limit
        self.specs, self.classes, self._parts = manifest.specs, manifest.classes, manifest.parts
        self.label_names = manifest.label_names
        self._sizes = np.array([(part.rows, part.bytes) for part in self._parts], np.int64)
        self._starts = np.cumsum([0, *self._sizes[:, 0]], dtype=np.int64)
        self._readers: dict[int, Reader] = {}
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteSource, (self._location, self._manifest, self._folder, self._limit)

    @property
    def _reader(self) -> Reader:
        """Made at the first read, and again in a forked child, which has neither its parent's threads nor its locks."""
        reader = self._readers.get(os.getpid())
        if reader is None:
            cache = Cache(self._folder or default_folder(), self._limit)
            reader = self._readers.setdefault(os.getpid(), Reader(self._location, self._manifest, self._starts, cache))
        return reader

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        return self._reader.read(rows, keys)

    def lengths(self, rows: Ints, keys: Sequence[Key]) -> dict[Key, Ints]:
        """Visits one part at a time, so that no value is copied."""
        lengths, order = {key: np.empty(len(rows), np.int64) for key in keys}, rows.argsort(kind="stable")
        for places in filter(len, np.split(order, rows.searchsorted(self._starts, sorter=order))):
            for key, counts in counts_in(self.read(rows[places], keys)).items():
                lengths[key][places] = counts
        return lengths

    def identity(self) -> bytes:
        return " ".join(part.sha256 for part in self._parts).encode()

    def name(self, row: int) -> str:
        part = self._parts[np.searchsorted(self._starts, row, side="right") - 1]
        return f"sample {row} (in {quote(self._location.name(part.file))})"

    def stored_bytes(self) -> int:
        return sum(part.bytes for part in self._parts)

    @property
    def read_ahead(self) -> ReadAhead:
        return _Downloads(self)

    @contextlib.contextmanager
    def looping(self, scattered: bool) -> Iterator[None]:
        cache, everything = self._reader.cache, []
        with cache.pledge(self._parts if scattered else ()) as fits:
            if scattered and fits:
                # Ranks start at different parts, so that they do not all wait for the same few downloads.
                everything = np.roll(np.arange(len(self._parts)), os.getpid() * 7919).tolist()
            elif scattered and not self._warned:
                self._warned = True
                warn_user(
                    f"A cache of {cache.limit:,} bytes has no room for the {self.stored_bytes():,} of "
                    f"{quote(self._location)}, so a random order downloads each part many times. "
                    'Give the loader shuffle="quasi", or raise cache_limit=.'
                )
            with self._reader.looping(everything):
                yield


class _Downloads(ReadAhead):
    """Downloads the parts that hold the rows of some spans, and keeps them in the cache while they are needed."""

    def __init__(self, source: RemoteSource) -> None:
        self._source = source

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        self._source._reader.announce(self._parts_in(spans))

    def done_with(self, spans: Ints, keys: Iterable[Key]) -> None:
        self._source._reader.withdraw(self._parts_in(spans))

    def parts(self) -> Ints:
        return self._source._sizes

    def window_bytes(self) -> int:
        limit = self._source._limit
        return _WINDOW_BYTES if limit is None else min(_WINDOW_BYTES, max(limit // 3, 1))

    def _parts_in(self, spans: Ints) -> list[int]:
        firsts = np.searchsorted(self._source._starts, spans[:, 0], side="right") - 1
        ends = np.searchsorted(self._source._starts, spans[:, 1], side="left")
        return [index for first, end in zip(firsts, ends, strict=True) for index in range(first, end)]
