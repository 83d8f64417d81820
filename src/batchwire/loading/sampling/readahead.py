"""Tells a source which rows a loop will read next, and which it is done with."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from batchwire.data.source import Source
from batchwire.loading.sampling.protocol import WorkItem
from batchwire.native.jit import Ints
from batchwire.schema import Key
from batchwire.threads import Workers

_CALL_BYTES = 32 << 20  # Rows are announced bit by bit, since a `break` waits for the call under way.


class Announcement(NamedTuple):
    """Rows that a source is told of together, and that are let go of together."""

    end: int
    """The position by which its rows have been delivered."""
    spans: Callable[[], Ints]
    """Works out the spans of rows. The announcing thread calls it."""


class Parts(NamedTuple):
    """The parts that hold rows of an epoch, for a source that fetches whole parts."""

    spans: Ints
    """The first row of each part, and the row after its last."""
    bounds: Ints
    """Where each begins among the epoch's rows in ascending order, and where the last ends."""
    at_once: int
    """How many parts are announced together."""

    @classmethod
    def of(cls, source: Source, ascending: Ints | None, window_bytes: int) -> Self | None:
        parts = source.read_ahead.parts()
        if parts is None:
            return None
        rows = np.concatenate([[0], np.cumsum(parts[:, 0])])
        bounds = rows if ascending is None else np.searchsorted(ascending, rows)
        used = np.flatnonzero(np.diff(bounds))
        at_once = max(window_bytes // (2 * int(parts[used, 1].max(initial=1))), 1)
        return cls(np.stack([rows[used], rows[used + 1]], axis=1), np.append(bounds[used], bounds[-1]), at_once)

    def in_order(self, start: int) -> Iterator[Announcement]:
        for first in range(int(np.searchsorted(self.bounds, start, "right")) - 1, len(self.spans), self.at_once):
            last = min(first + self.at_once, len(self.spans))
            yield Announcement(int(self.bounds[last]), self.spans[first:last].copy)


class _Open(NamedTuple):
    """An announcement that has been handed to the announcing thread."""

    end: int
    calls: list[Ints]
    """The spans of each call that has been made to the source so far."""
    wait: Callable[[], None]


class Announcer:
    """Keeps two announcements open: the one being delivered, and the next. The source is told from one thread."""

    def __init__(
        self, source: Source, keys: Iterable[Key], announcements: Iterable[Announcement] | None, window_bytes: int
    ) -> None:
        """Without `announcements`, the source is told that its rows will be read in a scattered order."""
        self._source, self._keys, self._is_scattered = source, list(keys), announcements is None
        self._upcoming = iter(announcements or ())
        self._calls = 1 + min(window_bytes // 2, source.stored_bytes() or window_bytes) // _CALL_BYTES
        self._open: deque[_Open] = deque()
        self._held: dict[int, Ints] = {}  # The spans of each call to the source that is not yet taken back, by `id`.
        self._awaited = 0  # The source is known to have been told of the rows up to this position.
        self._ending = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._source.looping(self._is_scattered):
            try:
                with Workers(1) as self._thread:
                    try:
                        yield
                    finally:
                        self._ending = True
            finally:
                self._release(list(self._held.values()))

    def await_rows(self, item: WorkItem) -> None:
        """Holds an item back until its rows are announced, or workers would read them a page at a time."""
        while item.delivered >= self._awaited:  # The step that ends one announcement may begin the next.
            due = next((entry for entry in self._open if entry.end > self._awaited), None)
            if due is not None:
                self._awaited = due.end
                due.wait()
            elif not self._announce():
                self._awaited = sys.maxsize

    def delivered(self, position: int) -> None:
        """Lets go of the rows that are used up at this position, and announces others in their place."""
        while self._open and self._open[0].end <= position:
            self._thread.submit(self._release, self._open.popleft().calls)
        while len(self._open) < 2 and self._announce():
            pass

    def _announce(self) -> bool:
        announcement = next(self._upcoming, None)
        if announcement is not None:
            calls: list[Ints] = []
            self._open.append(_Open(announcement.end, calls, self._thread.submit(self._tell, announcement, calls)))
        return announcement is not None

    def _tell(self, announcement: Announcement, calls: list[Ints]) -> None:
        spans = announcement.spans()
        for some in np.array_split(spans, min(len(spans), self._calls)):
            if self._ending:
                return
            self._source.read_ahead.will_read(some, self._keys)
            self._held[id(some)] = some
            calls.append(some)

    def _release(self, calls: list[Ints]) -> None:
        for some in calls:
            if self._held.pop(id(some), None) is not None:
                self._source.read_ahead.done_with(some, self._keys)
