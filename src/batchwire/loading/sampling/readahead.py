"""Tells a source which rows a loop will read next, and which it is done with."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from batchwire.data.source import Source
from batchwire.loading.sampling.sharding import Slice
from batchwire.native.jit import Ints
from batchwire.schema import Key
from batchwire.threads import Workers

_CALL_BYTES = 32 << 20  # A window is announced bit by bit, since a `break` waits for the call under way.


class Window(NamedTuple):
    end: int
    """The position by which its rows have been delivered."""
    spans: Callable[[], Ints]


class Parts(NamedTuple):
    """Of a source that fetches whole parts, those that hold rows of an epoch."""

    spans: Ints
    """The rows of each."""
    bounds: Ints
    """Where each begins among the epoch's rows in ascending order, and where the last ends."""
    per_window: int

    @classmethod
    def of(cls, source: Source, ascending: Ints | None, window_bytes: int) -> Self | None:
        parts = source.fetched_parts()
        if parts is None:
            return None
        rows = np.concatenate([[0], np.cumsum(parts[:, 0])])
        bounds = rows if ascending is None else np.searchsorted(ascending, rows)
        used = np.flatnonzero(np.diff(bounds))
        per_window = max(window_bytes // (2 * int(parts[used, 1].max(initial=1))), 1)
        return cls(np.stack([rows[used], rows[used + 1]], axis=1), np.append(bounds[used], bounds[-1]), per_window)

    def in_order(self, start: int) -> Iterator[Window]:
        for first in range(int(np.searchsorted(self.bounds, start, "right")) - 1, len(self.spans), self.per_window):
            last = min(first + self.per_window, len(self.spans))
            yield Window(int(self.bounds[last]), self.spans[first:last].copy)


class ReadAhead:
    """Keeps two windows announced: the one being delivered, and the next. The source is told from one thread."""

    def __init__(self, source: Source, keys: Iterable[Key], windows: Iterable[Window], window_bytes: int) -> None:
        self._source, self._keys, self._windows = source, list(keys), iter(windows)
        self._calls = 1 + min(window_bytes // 2, source.stored_bytes() or window_bytes) // _CALL_BYTES
        self._announced: deque[tuple[int, list[Ints], Callable[[], None]]] = deque()
        self._held: dict[int, Ints] = {}
        self._awaited = 0
        self._ending = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        exiting = sys.is_finalizing  # The source's modules may be gone by then.
        try:
            with Workers(1) as self._thread:
                try:
                    yield
                finally:
                    self._ending = True
        finally:
            if not exiting():
                self._release(list(self._held.values()))

    def ahead_of(self, slices: Iterable[Slice]) -> Iterator[Slice]:
        """Holds each slice back until its window is announced, or workers would read it a page at a time."""
        for own in slices:
            while own.delivered >= self._awaited:  # The step that ends a window may begin the next.
                if due := next((window for window in self._announced if window[0] > self._awaited), None):
                    self._awaited, _, told = due
                    told()
                elif not self._announce():
                    self._awaited = sys.maxsize
            yield own

    def delivered(self, position: int) -> None:
        while self._announced and self._announced[0][0] <= position:
            self._thread.submit(self._release, self._announced.popleft()[1])
        while len(self._announced) < 2 and self._announce():
            pass

    def _announce(self) -> bool:
        window = next(self._windows, None)
        if window is not None:
            calls: list[Ints] = []
            self._announced.append((window.end, calls, self._thread.submit(self._tell, window, calls)))
        return window is not None

    def _tell(self, window: Window, calls: list[Ints]) -> None:
        spans = window.spans()
        for some in np.array_split(spans, min(len(spans), self._calls)):
            if self._ending:
                return
            self._source.will_read(some, self._keys)
            self._held[id(some)] = some
            calls.append(some)

    def _release(self, calls: list[Ints]) -> None:
        for some in calls:
            if self._held.pop(id(some), None) is not None:
                self._source.done_with(some, self._keys)
