"""Where a replay buffer's state lies. Every array of a ring comes from one `Arena`."""

import contextlib
import math
import mmap
import os
import sys
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from batchwire.buffers.processes import WriteCounter
from batchwire.native.jit import Bytes

_PRIVATE: dict[str, int] = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}


class Block:
    """Zeroed, page-aligned bytes of this process, which cost RAM only once they are touched."""

    def __init__(self, nbytes: int) -> None:
        self._map = private_memory(nbytes)

    def view(self) -> Bytes:
        """Returns at least as many bytes as were asked for. The view must be dropped before the block grows."""
        return np.frombuffer(self._map, np.uint8)

    def grow(self, nbytes: int) -> None:
        """Enlarges the block. It keeps its contents, but may not keep its address."""
        try:
            self._map.resize(nbytes)  # Moves no data, where the system can do it.
        except (SystemError, BufferError, OSError):
            larger = private_memory(nbytes)
            np.frombuffer(larger, np.uint8, len(self._map))[:] = self.view()
            self._map = larger


class _FileBlock(Block):
    """A block that is mapped from a file of its own."""

    def __init__(self, nbytes: int, folder: Path) -> None:
        self._file = nameless_file(folder)
        weakref.finalize(self, self._file.close)
        self.grow(max(nbytes, 1))

    def grow(self, nbytes: int) -> None:
        claim_disk(self._file.fileno(), 0, nbytes)
        self._file.truncate(nbytes)
        self._map = mmap.mmap(self._file.fileno(), nbytes)


class Arena:
    """Gives a ring its memory. With a folder, the *bulk*, which is the rows and the frames, is mapped from there.

    A ring asks for the same blocks in the same order whenever it has the same schema. So a subclass can give it blocks
    that another process has filled, and then `is_new` is False.
    """

    is_new, is_shared = True, False

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self.writes = None if folder is None else WriteCounter()

    def block(self, nbytes: int, limit: int, *, bulk: bool = False) -> Block:
        """Returns a block of `nbytes`, which will never grow past `limit`."""
        return _FileBlock(nbytes, self._folder) if bulk and self._folder else Block(nbytes)

    def array(self, shape: tuple[int, ...], dtype: DTypeLike, *, bulk: bool = False) -> NDArray[Any]:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        return self.block(nbytes, nbytes, bulk=bulk).view()[:nbytes].view(dtype).reshape(shape)

    def require_unchanged(self) -> None:
        """Raises if another process has changed the memory in a way that this ring cannot follow."""
        if self.writes:
            self.writes.require_none_since_fork()


def private_memory(nbytes: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, max(nbytes, 1), **_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(
            f"cannot allocate {nbytes / 2**30:,.1f} GiB. Lower the capacity, or pass compact=True or path="
        ) from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # With small pages, each random row also misses the TLB.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def nameless_file(folder: Path) -> IO[bytes]:
    """Returns a new file that has no name, so that the system frees it however its users end."""
    folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder)


def claim_disk(descriptor: int, start: int, nbytes: int) -> None:
    """Makes a full disk an error at once, and not a SIGBUS at some later write."""
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, start, nbytes)
