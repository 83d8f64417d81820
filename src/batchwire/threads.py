"""Ordered work on our own threads, for the writer and the loader."""

import contextlib
import itertools
import operator
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_THREAD_NAME = "batchwire"
_worker = threading.local()


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # No cgroup, or the quota "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


def thread_count(num_workers: int | None, sharers: int = 1) -> int:
    """What a `num_workers` argument means, when `sharers` processes share the machine."""
    if num_workers is None:
        # A launcher that pins each rank to its own cores has shared them out already.
        return max(1, min(usable_cores(), (os.cpu_count() or 1) // sharers))
    if operator.index(num_workers) < 0:
        raise ValueError(f"num_workers must be 0 or more, or None, not {num_workers}")
    return int(num_workers)


@contextlib.contextmanager
def ordered_map(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int, ahead: int
) -> Iterator[Iterator[Result]]:
    """Like `map`, with up to `ahead` tasks under way. `tasks` is advanced in the calling thread only.

    Leaving the block drops the tasks that have not started, and waits for the threads to end.
    """
    if not workers:
        yield map(function, tasks)
        return

    def results(executor: Executor) -> Iterator[Result]:
        futures = (executor.submit(function, task) for task in tasks)
        pending = deque(itertools.islice(futures, ahead))
        while pending:
            result = pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
            yield result

    with pool(workers) as executor:
        yield results(executor)


@contextlib.contextmanager
def pool(workers: int) -> Iterator[Executor]:
    """Threads start with the first task. Leaving the block drops waiting tasks, and waits for the threads to end."""
    dismissed, process, owner = threading.Event(), os.getpid(), threading.get_ident()
    exiting = sys.is_finalizing  # By then the threads have ended, and this module's names may be gone.
    executor = ThreadPoolExecutor(workers, _THREAD_NAME, setattr, (_worker, "dismissal", dismissed))
    try:
        yield executor
    finally:
        # A forked child has none of the threads, but may have their locks, held.
        if not exiting() and os.getpid() == process:
            dismissed.set()
            # The garbage collector can end an abandoned loop in any thread, even one that is still starting and holds
            # locks that the workers need to end. So only the thread that began it waits.
            executor.shutdown(wait=threading.get_ident() == owner, cancel_futures=True)


def dismissal() -> threading.Event:
    """Set once nobody wants the result of the calling worker, so that it can give up a long wait."""
    return getattr(_worker, "dismissal", None) or threading.Event()
