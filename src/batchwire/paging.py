"""The system's `madvise`, for memory that is known only by its address. Unlike a kernel, it needs no numba."""

import ctypes
import functools
from typing import Any


def advise(address: int, nbytes: int, advice: int) -> None:
    """Passes on one of `mmap`'s `MADV_` constants for the pages from `address` on. The system may ignore it."""
    _madvise()(address, nbytes, advice)


@functools.cache
def _madvise() -> Any:
    # A PYFUNCTYPE keeps the GIL, which could take longer to get back than the call takes.
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))
