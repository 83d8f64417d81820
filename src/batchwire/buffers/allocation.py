"""The memory of a buffer, in RAM or in a file."""

import contextlib
import mmap
import os
import sys
import tempfile
import weakref
from pathlib import Path

import numpy as np

from batchwire.native.jit import Bytes, routine
from batchwire.native.memory import array_at

_PRIVATE: dict[str, int] = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}


class Allocation:
    """Zeroed, page-aligned bytes that cost RAM only once they are touched.

    With a folder they are mapped from a file there. It has no name, so the system frees it however the process ends.
    """

    def __init__(self, nbytes: int, folder: Path | None = None) -> None:
        self._file = None
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self.nbytes, self._map = nbytes, self._mapped(max(nbytes, 1))

    def view(self) -> Bytes:
        return np.frombuffer(self._map, np.uint8, self.nbytes)

    def grow(self, nbytes: int) -> None:
        """Enlarges the memory. It keeps its contents, but not its address."""
        if self._file is not None:
            self._map = self._mapped(nbytes)
        else:
            try:
                self._map.resize(nbytes)  # Moves no data, where the system can do it.
            except (SystemError, BufferError, OSError):
                larger = self._mapped(nbytes)
                np.frombuffer(larger, np.uint8, self.nbytes)[:] = self.view()
                self._map = larger
        self.nbytes = nbytes

    def _mapped(self, nbytes: int) -> mmap.mmap:
        if self._file is not None:
            if sys.platform == "linux":  # A full disk is an error now, and not a SIGBUS at some later write.
                os.posix_fallocate(self._file.fileno(), 0, nbytes)
            self._file.truncate(nbytes)
            return mmap.mmap(self._file.fileno(), nbytes)
        try:
            memory = mmap.mmap(-1, nbytes, **_PRIVATE)
        except (OSError, OverflowError):
            raise MemoryError(
                f"cannot allocate {nbytes / 2**30:,.1f} GiB. Lower the capacity, or pass compact=True or path="
            ) from None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # With small pages, each random row also misses the TLB.
                memory.madvise(mmap.MADV_HUGEPAGE)
        return memory


@routine
def clear(target: int, nbytes: int) -> None:
    out = array_at(target, nbytes, np.uint8)
    for i in range(nbytes):
        out[i] = 0
