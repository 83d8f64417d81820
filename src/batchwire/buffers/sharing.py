"""A replay buffer that several processes use at once.

Its state is in files that have no names, which the system frees when their last user ends. The first file starts with
two numbers: where the description of the current ring is, and who has the lock. Whoever adds the first step lays the
ring out and describes it, and each other process maps it when it next takes the lock.

The lock is the system's, which releases it when its holder dies. The next holder then finds the dead one's mark, and
has the ring undo what was half done.
"""

import contextlib
import mmap
import os
import pickle
import secrets
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from pathlib import Path
from typing import Any, Self

from batchwire.buffers.arena import Arena, Block, claim_disk, nameless_file, private_memory
from batchwire.buffers.ring import Ring
from batchwire.errors import PlanError
from batchwire.files import has_memory_files, memory_file

if sys.platform != "win32":
    import fcntl

_PAGE = mmap.ALLOCATIONGRANULARITY
_DESCRIPTION, _HOLDER = range(2)


class _SharedBlock(Block):
    """A block in a file. It is mapped up to its limit from the start, so it never moves under another process."""

    def __init__(self, descriptor: int, start: int, limit: int, on_disk: bool) -> None:
        self._map = mmap.mmap(descriptor, limit, offset=start)
        self._descriptor, self._start, self._on_disk = descriptor, start, on_disk

    def grow(self, nbytes: int) -> None:
        if self._on_disk:
            claim_disk(self._descriptor, self._start, max(nbytes, 1))
        else:  # The system grants a file in memory any size, so ask whether it would grant the memory.
            private_memory(nbytes).close()


class _SharedArena(Arena):
    """Lays blocks end to end from the offsets `starts`: the bulk in the last file, and all else in the first."""

    is_shared = True

    def __init__(self, files: list[int], starts: list[int], is_current: Callable[[], bool] | None = None) -> None:
        super().__init__()
        self._files, self.ends, self._is_current = files, list(starts), is_current
        self.is_new = is_current is None

    def block(self, nbytes: int, limit: int, *, bulk: bool = False) -> Block:
        file = len(self._files) - 1 if bulk else 0
        start, limit = self.ends[file], _whole_pages(max(limit, 1))
        self.ends[file] += limit
        try:
            if self.is_new:
                os.ftruncate(self._files[file], start + limit)
            block = _SharedBlock(self._files[file], start, limit, on_disk=file > 0)
        except OverflowError:
            raise MemoryError(f"cannot allocate {nbytes / 2**30:,.1f} GiB. Lower the capacity") from None
        if self.is_new:
            block.grow(nbytes)
        return block

    def require_unchanged(self) -> None:
        if self._is_current and not self._is_current():
            raise PlanError("the contents of the shared buffer were replaced since. Call transitions() again")


class SharedState:
    """One process's hold on a shared buffer. As a context manager it is the lock, which a thread may take again.

    Args:
        files: The descriptors of the file in memory and, for `path=`, of the one on disk. This object closes them.
        lock_path: What a process opens to have a lock of its own. `None` is the first file, through `/proc`.
    """

    def __init__(self, files: list[int], lock_path: str | None) -> None:
        self._files, self._lock_path = files, lock_path or f"/proc/self/fd/{files[0]}"
        self._given_path, self._lock_file = lock_path, list[int]()
        weakref.finalize(self, _close, files, self._lock_file).atexit = False  # Handlers at exit may still save.
        self._header = memoryview(mmap.mmap(files[0], _PAGE)).cast("q")
        self._listener: Callable[[], Any] = lambda: None
        self.note_fork()

    @classmethod
    def create(cls, folder: Path | None) -> Self:
        if sys.platform == "win32":
            raise PlanError(
                "shared=True needs Linux or macOS. On Windows, send the steps to one process that adds them"
            )
        if has_memory_files():
            state = cls(_with_disk(memory_file("batchwire-replay"), folder), None)
        else:
            descriptor, lock_path = tempfile.mkstemp(prefix="batchwire-", suffix=".lock")
            os.close(descriptor)
            state = cls(_with_disk(_open_nameless(Path(lock_path).parent), folder), lock_path)
            weakref.finalize(state, _remove_if_creator, lock_path, os.getpid())
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, ([reduction.DupFd(file) for file in self._files], self._given_path)

    def tell(self, listener: Callable[[Ring | None, int], None]) -> None:
        """Has a method called with the ring and the seed whenever they were replaced. It keeps no buffer alive."""
        self._listener = weakref.WeakMethod(listener)

    def note_fork(self) -> None:
        """Lets go of the parent's lock, which the child would otherwise keep alive after the parent's death."""
        _close(self._lock_file)
        self._threads, self._depth, self._mark = threading.RLock(), 0, 1 + secrets.randbits(62)
        self._described_at = 0  # So the ring is mapped anew, and writes under this process's id.
        self._ring: Ring | None = None

    @property
    def was_replaced(self) -> bool:
        """Whether there is another ring than when this process last took the lock."""
        return self._header[_DESCRIPTION] != self._described_at

    def __enter__(self) -> None:
        self._threads.acquire()
        self._depth += 1
        try:
            if not self._lock_file:
                self._lock_file.append(os.open(self._lock_path, os.O_RDWR))
            fcntl.flock(self._lock_file[0], fcntl.LOCK_EX)  # At any depth: a signal's handler may run during a wait.
            if self.was_replaced:
                self._follow()
            if self._header[_HOLDER] not in (0, self._mark) and self._ring:
                self._ring.recover()
            self._header[_HOLDER] = self._mark
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._depth -= 1
            if self._header[_HOLDER] == self._mark and not self._depth:
                self._header[_HOLDER] = 0
        finally:
            try:
                if self._lock_file and not self._depth:
                    fcntl.flock(self._lock_file[0], fcntl.LOCK_UN)
            finally:
                self._threads.release()

    def replace(self, make: Callable[[Arena], Ring | None], seed: int) -> None:
        """Gives every process the ring that `make` builds, in one step or not at all. The caller has the lock."""
        starts = [_whole_pages(os.fstat(file).st_size) for file in self._files]
        arena = _SharedArena(self._files, starts)
        try:
            ring = make(arena)
            description = pickle.dumps((ring and ring.arguments, starts, seed))
            os.pwrite(self._files[0], description, arena.ends[0])
        except BaseException:
            for file, start in zip(self._files, starts, strict=True):
                _free(file, start, os.fstat(file).st_size)
            raise
        self._header[_DESCRIPTION] = arena.ends[0]
        self._follow()
        for file, start in zip(self._files, starts, strict=True):
            _free(file, _PAGE, start)

    def _follow(self) -> None:
        header, at = self._header, self._header[_DESCRIPTION]
        with open(self._files[0], "rb", closefd=False) as file:
            file.seek(at)  # All processes share this position, and move it only with the lock.
            arguments, starts, seed = pickle.load(file)
        arena = _SharedArena(self._files, starts, lambda: header[_DESCRIPTION] == at)
        self._ring = arguments and Ring(*arguments, arena)  # type: ignore[call-arg]
        self._listener()(self._ring, seed)
        self._described_at = at


def _receive(duplicates: list[Any], lock_path: str | None) -> SharedState:
    files = [duplicate.detach() for duplicate in duplicates]
    for file in files:
        os.set_inheritable(file, False)
    return SharedState(files, lock_path)


def _with_disk(memory: int, folder: Path | None) -> list[int]:
    files = [memory]
    try:
        if folder is not None:
            files.append(_open_nameless(folder))
        for file in files:
            os.ftruncate(file, _PAGE)
    except BaseException:
        _close(files)
        raise
    return files


def _open_nameless(folder: Path) -> int:
    with nameless_file(folder) as file:
        return os.dup(file.fileno())


def _whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % _PAGE


def _free(descriptor: int, start: int, stop: int) -> None:
    """Gives a part of a file back to the system, where that can be done. It then reads as zeros."""
    if sys.platform == "linux" and start < stop:
        with contextlib.suppress(OSError), mmap.mmap(descriptor, stop - start, offset=start) as part:
            part.madvise(mmap.MADV_REMOVE)


def _close(*lists: list[int]) -> None:
    for descriptors in lists:
        while descriptors:
            os.close(descriptors.pop())


def _remove_if_creator(path: str, creator: int) -> None:
    if os.getpid() == creator:
        Path(path).unlink(missing_ok=True)
