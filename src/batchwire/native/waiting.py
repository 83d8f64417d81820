"""While a kernel compiles: the garbage collector rests, and a user who has waited for a second is told why, once."""

import gc
import logging
import os
import time
import weakref
from typing import Any

from numba.core import event

from batchwire.native.kernel_cache import writable_folder

_PATIENCE = 1.0  # seconds
_log = logging.getLogger("batchwire.compiling")


class Watcher(event.Listener):  # type: ignore[misc]
    """Hears of each function that numba compiles. numba holds its lock meanwhile, so one thread is here at a time."""

    def __init__(self) -> None:
        self.kernels: weakref.WeakSet[Any] = weakref.WeakSet()
        self._outermost: object = None
        self._began = self._waited = 0.0
        self._collecting = self._told = False

    def on_start(self, compiling: Any) -> None:
        if self._outermost is None:
            if compiling.data["dispatcher"] not in self.kernels:
                return
            self._outermost, self._began = compiling.data, time.monotonic()
            # The compiler makes millions of objects, and each full collection also visits all of torch's.
            self._collecting = gc.isenabled()
            gc.disable()
        if not self._told and self._waited + time.monotonic() - self._began >= _PATIENCE:
            self._told = True
            _tell()

    def on_end(self, compiling: Any) -> None:
        if compiling.data is self._outermost:
            self._outermost = None
            self._waited += time.monotonic() - self._began
            if self._collecting:
                gc.enable()


def _tell() -> None:
    """It is logged, since a warning would end a program that turns warnings into errors."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    if writable_folder() is None:
        later = "No cache folder is writable, so every process will. Set NUMBA_CACHE_DIR to one that is."
    else:
        later = "Later runs load them from a cache, which `batchwire compile` can fill ahead of time."
    _log.warning("batchwire: compiling kernels for this machine, which takes some seconds. %s", later)
