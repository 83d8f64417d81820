"""A buffer that is not shared belongs to one process. Any other process gets a copy of it."""

import mmap
import pickle
import platform
from multiprocessing.reduction import ForkingPickler
from typing import Any

from batchwire.errors import PlanError
from batchwire.native.jit import brief_kernel
from batchwire.native.uncached import finish_uncached_stores

_MAY_REORDER = platform.machine() not in ("x86_64", "AMD64")
"""Whether a core may see another's stores in a different order than they were made, as on Arm."""


class SentByValue:
    """Makes `multiprocessing` send an instance as plain `pickle` would.

    torch has it send tensors as shared memory. That would share a buffer's rows but not its cursors, and it fails for
    tensors that are made only to be pickled, whose descriptors are closed before the new process starts.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, cls._reduce_for_process)

    def _reduce_for_process(self) -> Any:
        return pickle.loads, (pickle.dumps(self),)


class WriteCounter:
    """Counts the writes to mapped files, so that a forked child can tell when they have changed under its cursors."""

    def __init__(self) -> None:
        self._known = 0
        self._begun = memoryview(mmap.mmap(-1, 8)).cast("q")  # A fork shares this, and copies `_known`.

    def begin(self) -> None:
        self._known += 1
        self._begun[0] = self._known
        if _MAY_REORDER:  # A child that sees any of the write must also see its count.
            _fence()

    def require_none_since_fork(self) -> None:
        """Call it after reading, so that it also covers a write that began during the read."""
        if _MAY_REORDER:  # The rows must have been read before the count is.
            _fence()
        if self._begun[0] > self._known:
            raise PlanError(
                "this process was forked from one that has since added to the buffer, and they share its files "
                "(path=). Add nothing while a forked process reads, or start that process by spawn, which copies"
            )


@brief_kernel
def _fence() -> None:
    """Completes this core's loads and stores of every kind before it starts any more."""
    finish_uncached_stores()
