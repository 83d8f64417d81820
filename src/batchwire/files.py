"""What differs between systems about files: syncs, locks that end with their holder, and files in memory."""

import contextlib
import ctypes
import errno
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The errors of a disk that is full."""

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)  # The last two differ on macOS.
# `os.memfd_create` is missing from Pythons that were built for an old C library, as conda-forge's are.
_memfd_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None) if sys.platform == "linux" else None
_CLOSE_ON_EXEC = 1


def has_memory_files() -> bool:
    return _memfd_create is not None


def memory_file(label: str) -> int:
    """Returns the descriptor of a new file in memory. It has no path, so the system frees it however its users end."""
    assert _memfd_create is not None
    descriptor: int = _memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "darwin":  # There `fsync` leaves the data in the drive's own cache.
        with contextlib.suppress(OSError):  # Not every file system can.
            fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@dataclass
class Held:
    """A file whose lock this process holds."""

    path: Path
    descriptor: int
    exclusive: bool = False
    """Whether the lock is real, which it is not on a file system that has none."""
    remove_when_closed: bool = False

    def remove(self) -> None:
        """Removes the file if it can: while the lock is held, or on Windows, which refuses that, once it is closed."""
        if sys.platform == "win32":
            self.remove_when_closed = True
        else:
            _try_to_remove(self.path)


@contextlib.contextmanager
def locked(path: Path, *, create: bool = True, wait: bool = True) -> Iterator[Held]:
    """Holds a file's lock, and may remove the file. Without `wait`, a lock that is taken raises `BlockingIOError`."""
    while True:
        held = Held(path, _open(path, create))
        try:
            held.exclusive = lock(held.descriptor, wait)
            # Else the holder before us removed it, and another may lock its successor.
            if _is_at(held.descriptor, path):
                yield held
                return
        finally:
            if sys.platform != "win32" and held.exclusive:  # Closing is not enough, if the process has forked.
                with contextlib.suppress(OSError):
                    fcntl.flock(held.descriptor, fcntl.LOCK_UN)
            os.close(held.descriptor)
            if held.remove_when_closed:
                _try_to_remove(path)


def _try_to_remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _open(path: Path, create: bool) -> int:
    flags = (os.O_CREAT if create else 0) | getattr(os, "O_NOFOLLOW", 0)
    try:
        return os.open(path, flags | os.O_RDWR, 0o666)  # NFS locks only files that are open for writing.
    except PermissionError:  # Another user's, in a folder that they share.
        return os.open(path, flags | os.O_RDONLY, 0o666)


def lock(descriptor: int, wait: bool) -> bool:
    """Locks an open file, and returns False on a file system that has no locks."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return False
        raise
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
