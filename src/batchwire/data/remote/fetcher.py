"""Gets a dataset's parts into the cache: ahead of time where they are announced, and otherwise when they are read."""

import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import BinaryIO

from batchwire.data.remote.cache import Cache
from batchwire.data.remote.download import download
from batchwire.data.remote.location import Location, Stopped
from batchwire.data.remote.locks import Hold
from batchwire.data.store.manifest import Part
from batchwire.errors import warn_user
from batchwire.schema import quote
from batchwire.threads import is_dismissed

_THREADS = 4
_ROOM_SECONDS, _DISMISSAL_SECONDS = 0.2, 0.02


@dataclass
class _Wish:
    """A part that loops have announced."""

    part: Part
    serial: int
    soon: bool
    """Whether it will be read next, rather than at any time in a whole epoch."""
    count: int = 0
    hold: Hold | None = None
    withdrawn: threading.Event = field(default_factory=threading.Event)


class Fetcher:
    """One process's downloads. A request cannot be cut short, so nobody waits for the threads to end."""

    def __init__(self, location: Location, parts: Sequence[Part], cache: Cache) -> None:
        self._location, self._parts, self.cache = location, parts, cache
        self._mutex = threading.RLock()  # The garbage collector may end a loop while this thread has it.
        self._wishes: dict[int, _Wish] = {}
        self._queue: deque[_Wish] = deque()
        self._without_room: set[int] = set()
        self._serials, self._threads, self._warned = itertools.count(), 0, False

    def is_announced(self, index: int) -> bool:
        return index in self._wishes

    def announce(self, indices: Iterable[int], soon: bool) -> None:
        with self._mutex:
            for index in indices:
                if index not in self._wishes:
                    self._wishes[index] = _Wish(self._parts[index], next(self._serials), soon)
                    self._queue.append(self._wishes[index])
                self._wishes[index].count += 1
            for _ in range(min(_THREADS - self._threads, len(self._queue))):
                self._threads += 1
                _start(self._run_ahead)

    def withdraw(self, indices: Iterable[int]) -> None:
        with self._mutex:
            for index in indices:
                wish = self._wishes.get(index)
                if wish:  # A forked child has none of its parent's.
                    wish.count -= 1
                    if not wish.count:
                        del self._wishes[index]
                        wish.withdrawn.set()
                        wish.hold = None

    def _run_ahead(self) -> None:
        while wish := self._next_wish():
            # The read that needs this part tries again, and reports the failure in its place in the order.
            with contextlib.suppress(Exception):
                try:
                    self._grant(wish)
                finally:
                    with self._mutex:
                        self._without_room.discard(wish.serial)

    def _next_wish(self) -> _Wish | None:
        with self._mutex:
            while self._queue:
                wish = self._queue.popleft()
                if wish.count:
                    wish.hold = self.cache.hold(wish.part)
                    return wish
            self._threads -= 1
            return None

    def _grant(self, wish: _Wish) -> None:
        def fill(file: BinaryIO) -> None:
            with self._mutex:
                self._without_room.discard(wish.serial)
            download(self._location, wish.part, wish.withdrawn, file)

        while not wish.withdrawn.is_set():
            with self._mutex:  # Room goes to the part that is needed first.
                first = wish.serial <= min(self._without_room, default=wish.serial)
            if first and self.cache.fill(wish.part, fill, wish.withdrawn, needed=False):
                if wish.soon:
                    self.cache.warm(wish.part, wish.withdrawn)
                return
            with self._mutex:
                self._without_room.add(wish.serial)
            wish.withdrawn.wait(_ROOM_SECONDS)

    def fetch(self, index: int) -> Hold:
        """Waits until the part is in the cache, where it stays for as long as the result is kept."""
        part = self._parts[index]
        hold = self.cache.hold(part)
        if self.cache.has(part):
            return hold
        try:
            self._wait_for(part)
        except BaseException:
            del hold  # A traceback that is kept would keep it.
            raise
        if self.cache.exceeded and not self._warned:
            self._warned = True
            warn_user(
                f"The cache in {quote(self.cache.folder)} is over its limit of {self.cache.limit:,} bytes, since all "
                "its parts are in use. Raise cache_limit=, or lower the loader's window_bytes=."
            )
        return hold

    def _wait_for(self, part: Part) -> None:
        stop, outcome = threading.Event(), Future[bool]()

        def fill() -> None:
            try:
                fetch = functools.partial(download, self._location, part, stop)
                outcome.set_result(self.cache.fill(part, fetch, stop, needed=True))
            except Exception as error:
                outcome.set_exception(error)

        if is_dismissed():
            raise Stopped
        try:
            _start(fill)
            while not wait([outcome], _DISMISSAL_SECONDS).done:
                if is_dismissed():
                    raise Stopped
        finally:
            stop.set()
        outcome.result()


def _start(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="download-batchwire", daemon=True).start()
