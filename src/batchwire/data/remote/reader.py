"""Reads rows from the parts in the cache, and keeps mapped those that will be read again."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire.data.remote.cache import Cache
from batchwire.data.remote.fetcher import Fetcher
from batchwire.data.remote.location import Location
from batchwire.data.remote.locks import Hold
from batchwire.data.sources.packed import open_part
from batchwire.data.store.blocks import Blocks, Located, locate
from batchwire.data.store.manifest import Manifest
from batchwire.errors import FormatError
from batchwire.native.indices import stretch_of
from batchwire.native.jit import Ints, brief_kernel
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec, quote

_UNANNOUNCED = 2
"""The parts that a read may hold on its own account: enough for rows on both sides of a border."""
_FETCHES = 3
"""A node that shares the cache's folder but not its locks may remove a part before it is mapped here."""


class _Mapped(NamedTuple):
    blocks: list[Located]
    hold: Hold


class _MappedParts:
    """Some of the parts, read as one."""

    def __init__(self, specs: Mapping[Key, Spec], starts: Ints, parts: dict[int, _Mapped]) -> None:
        self.parts, self._starts = parts, starts
        self._blocks = Blocks(specs, [block for part in parts.values() for block in part.blocks])
        indices = np.array(list(parts), np.int64)
        counts = starts[indices + 1] - starts[indices]
        self._firsts = np.full(len(starts) - 1, -1, np.int64)
        self._firsts[indices] = np.cumsum(counts) - counts

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs] | None:
        """The refs of these rows, or `None` if one of them is in another part."""
        mapped_rows = _renumbered(self._starts, self._firsts, rows)
        if len(mapped_rows) < len(rows):
            return None
        found = self._blocks.read(mapped_rows, keys)
        return {key: Refs(refs.table, (refs.owner, self)) for key, refs in found.items()}


@brief_kernel
def _renumbered(starts: Ints, firsts: Ints, rows: Ints) -> Ints:
    numbers = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        part = stretch_of(starts, rows[i])
        if firsts[part] < 0:
            return numbers[:0]
        numbers[i] = firsts[part] + rows[i] - starts[part]
    return numbers


class Reader:
    """One process's reader. A part is held in the cache for as long as it is mapped, so the limit counts it."""

    def __init__(self, location: Location, manifest: Manifest, starts: Ints, cache: Cache) -> None:
        self._location, self._specs, self._parts, self._starts = location, manifest.specs, manifest.parts, starts
        self.cache, self._fetcher = cache, Fetcher(location, manifest.parts, cache)
        self._mutex = threading.RLock()  # The garbage collector may end a loop while this thread has it.
        self._mapped = _MappedParts(self._specs, starts, {})
        self._loops = 0
        self._failures: dict[int, tuple[type[Exception], str]] = {}

    def announce(self, indices: Iterable[int]) -> None:
        self._fetcher.announce(indices, soon=True)

    def withdraw(self, indices: Iterable[int]) -> None:
        self._fetcher.withdraw(indices)
        self._keep({})

    @contextlib.contextmanager
    def looping(self, throughout: list[int]) -> Iterator[None]:
        """Within a loop, a part that failed stays failed: the loader reads again to find the sample at fault."""
        pid = os.getpid()
        with self._mutex:
            self._loops, self._failures = self._loops + 1, {}
        try:
            self._fetcher.announce(throughout, soon=False)
            yield
        finally:
            if pid == os.getpid():  # A forked child may drop its parent's loop.
                with self._mutex:
                    self._loops, self._failures = self._loops - 1, {}
                self.withdraw(throughout)
                self.cache.trim()

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        refs = self._mapped.read(rows, keys)
        if refs is not None:
            return refs
        indices = np.searchsorted(self._starts, rows, side="right") - 1
        needed = list(dict.fromkeys(indices.tolist()))
        if sum(not self._fetcher.is_announced(index) for index in needed) > _UNANNOUNCED:
            return self._read_copies(rows, indices, keys)
        refs = self._keep({index: self._map(index) for index in needed}).read(rows, keys)
        assert refs is not None
        return refs

    def _keep(self, parts: dict[int, _Mapped]) -> _MappedParts:
        """Lets go of all but these and the announced parts."""
        with self._mutex:
            announced = {index: part for index, part in self._mapped.parts.items() if self._fetcher.is_announced(index)}
            self._mapped = mapped = _MappedParts(self._specs, self._starts, announced | parts)
        return mapped

    def _map(self, index: int) -> _Mapped:
        mapped = self._mapped.parts.get(index)
        if mapped is not None:
            return mapped
        failures, part = self._failures if self._loops else {}, self._parts[index]
        if index in failures:
            kind, message = failures[index]
            raise kind(message)
        tries_left = _FETCHES
        while True:
            try:
                hold = self._fetcher.fetch(index)
            except (OSError, FormatError) as error:
                failures[index] = type(error), str(error)
                raise
            try:
                return _Mapped(open_part(self.cache.path(part), part, self._specs), hold)
            except FormatError as error:
                tries_left -= 1
                if self.cache.has(part) or not tries_left:
                    raise FormatError(f"the copy of {quote(self._location.name(part.file))} at {error}") from error

    def _read_copies(self, rows: Ints, indices: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        """Visits one part at a time, for rows that lie in more of them than the cache may hold."""
        copies, order = [], []
        for index in sorted(set(indices.tolist()), key=lambda index: not self.cache.has(self._parts[index])):
            chosen = np.flatnonzero(indices == index)
            chosen = chosen[np.argsort(rows[chosen])]
            copies += self._copies(self._map(index), rows[chosen] - self._starts[index])
            order.append(chosen)
        return Blocks(self._specs, copies).read(np.argsort(np.concatenate(order)), keys)

    def _copies(self, part: _Mapped, rows: Ints) -> list[Located]:
        copies, first = [], 0
        for block in part.blocks:
            inside = rows[(rows >= first) & (rows < first + len(block.batch))] - first
            if len(inside):
                try:
                    block.batch.validate(full=True)  # `take` trusts the offsets.
                except pa.ArrowException as error:
                    raise FormatError(f"the stored values are damaged: {error}") from error
                copies.append(locate(block.batch.take(inside), self._specs))
            first += len(block.batch)
        return copies
