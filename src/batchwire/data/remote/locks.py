"""Locks between the threads and processes that share a folder, on single bytes of one file.

Record locks cost one descriptor however many are held, end with their process, and do not pass to a forked child.
They belong to a whole process, so its threads are told apart here. Nothing that is read depends on them: if one is
lost, a part is downloaded twice, or its room is miscounted.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":  # There a dataset at a URL can be written and opened, but it gets no cache.
    import fcntl


class Hold:
    """A shared lock, which lasts as long as this object."""


class Locks:
    def __init__(self, path: Path) -> None:
        self._pid = os.getpid()
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, _close, self._file, self._pid).atexit = False
        self._mutex = threading.RLock()  # The garbage collector may end a hold while this thread has it.
        self._shared: Counter[int] = Counter()
        self._exclusive: set[int] = set()

    def hold(self, byte: int) -> Hold:
        hold = Hold()
        with self._mutex:
            self._shared[byte] += 1
            weakref.finalize(hold, self._release, byte).atexit = False
            fcntl.lockf(self._file, fcntl.LOCK_SH, 1, byte)
        return hold

    def _release(self, byte: int) -> None:
        if self._pid != os.getpid():
            return
        with self._mutex:
            self._shared[byte] -= 1
            if not self._shared[byte]:
                del self._shared[byte]
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)

    @contextlib.contextmanager
    def claim(self, byte: int) -> Iterator[bool]:
        """Whether this thread got the byte to itself. It never waits, so it cannot deadlock."""
        with self._mutex:
            got = byte not in self._shared and byte not in self._exclusive and self._try(byte)
            if got:
                self._exclusive.add(byte)
        try:
            yield got
        finally:
            if got:
                with self._mutex:
                    self._exclusive.remove(byte)
                    fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)

    def remove_unless_held(self, byte: int, path: Path) -> bool:
        with self._mutex, self.claim(byte) as got:
            if got:
                path.unlink(missing_ok=True)
            return got

    def _try(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _close(file: int, pid: int) -> None:
    if pid == os.getpid():  # In a child, it would also end the locks that the child took through its own descriptor.
        os.close(file)


_open: weakref.WeakValueDictionary[tuple[int, Path], Locks] = weakref.WeakValueDictionary()
_opening: dict[int, threading.Lock] = {}


def locks_at(path: Path) -> Locks:
    """A process has one `Locks` for a file, since closing any descriptor of it ends all the process's locks."""
    key = os.getpid(), path.resolve()
    with _opening.setdefault(os.getpid(), threading.Lock()):
        locks = _open.get(key) or Locks(path)
        _open[key] = locks
        return locks
