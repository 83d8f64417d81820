"""Ordered work on our own threads, for the writer and the loader."""

import atexit
import contextlib
import functools
import itertools
import operator
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, Self, TypeAlias, TypeVar

from batchwire.cores import share_of_cores

Task = TypeVar("Task")
Result = TypeVar("Result")

_Outcome: TypeAlias = SimpleQueue[tuple[Any, BaseException | None]]

PATIENCE = 2.0
"""Seconds that an abandoned loop waits for the tasks under way. After that they finish by themselves."""

ENDED_AT_EXIT = "the loop's threads have ended, since the process is exiting"
_working: dict[int, "Workers"] = {}
if hasattr(os, "register_at_fork"):  # A child has none of the threads, and gives their numbers to others.
    os.register_at_fork(after_in_child=_working.clear)


def thread_count(num_workers: int | None) -> int:
    """Returns the threads that a `num_workers` argument asks for. The default is this rank's share of the cores."""
    if num_workers is None:
        return share_of_cores()
    if operator.index(num_workers) < 0:
        raise ValueError(f"num_workers must be 0 or more, or None, not {num_workers}")
    return int(num_workers)


@contextlib.contextmanager
def ordered_map(
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int, ahead: int
) -> Iterator[Iterator[Result]]:
    """Works like `map`, with up to `ahead` tasks under way. `tasks` is advanced in the calling thread only.

    Leaving the block drops the tasks that have not started, and waits for the threads to end.
    """
    if not workers:
        yield map(function, tasks)
        return

    def results(threads: Workers) -> Iterator[Result]:
        submitted = (threads.submit(function, task) for task in tasks)
        pending = deque(itertools.islice(submitted, ahead))
        while pending:
            result = pending.popleft()()
            pending.extend(itertools.islice(submitted, 1))
            yield result

    with Workers(workers) as threads:
        yield results(threads)


class Workers:
    """Threads that start with the first tasks. Leaving the block drops waiting tasks, and waits for the threads.

    `ThreadPoolExecutor` takes locks in Python code, where Ctrl-C can leave them held, and where the garbage collector
    can end a loop that needs them. `SimpleQueue` is safe against both.
    """

    def __init__(self, count: int) -> None:
        self._count, self._process = count, os.getpid()
        self._exiting = sys.is_finalizing  # By then the threads have ended, and this module's names may be gone.
        self._tasks: SimpleQueue[tuple[Callable[[], Any], _Outcome] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._dismissed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # The collector may end an abandoned loop while this thread has a lock that the workers need.
        if not self._exiting():
            self._end(PATIENCE if kind is GeneratorExit else None)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
        """Returns a function, to be called once, that waits for the result."""
        if self._dismissed:
            raise RuntimeError(ENDED_AT_EXIT)
        outcome: _Outcome = SimpleQueue()
        self._tasks.put((functools.partial(function, *arguments), outcome))
        if len(self._threads) < self._count:
            # A daemon, since Ctrl-C within `start` can leave it stuck. Those that do work are waited for at exit.
            thread = threading.Thread(target=self._work, name=f"batchwire_{len(self._threads)}", daemon=True)
            thread.start()
            self._threads.append(thread)
        return functools.partial(_result, outcome)

    def _work(self) -> None:
        _working[threading.get_ident()] = self
        while task := self._tasks.get():
            self._run(*task)
            del task
        self._tasks.put(None)
        _working.pop(threading.get_ident(), None)

    def _run(self, function: Callable[[], Any], outcome: _Outcome) -> None:
        try:
            if self._dismissed:
                raise RuntimeError(ENDED_AT_EXIT)
            outcome.put((function(), None))
        except BaseException as error:
            outcome.put((None, error))
            del outcome  # Or the traceback would make a cycle, which keeps the task's memory.

    def _end(self, patience: float | None) -> None:
        if os.getpid() != self._process:  # A forked child has none of the threads.
            return
        self._dismissed = True
        self._tasks.put(None)
        deadline = time.monotonic() + (patience or 0)
        for thread in self._threads:
            if thread.ident != threading.get_ident():
                thread.join(patience and deadline - time.monotonic())


def _result(outcome: _Outcome) -> Any:
    result, error = outcome.get()
    if error is None:
        return result
    try:
        raise error
    finally:
        del error  # As in `_run`.


@atexit.register
def _end_all() -> None:
    """Waits for every worker at exit, since memory must not be freed under a running kernel."""
    for workers in list(_working.values()):
        workers._end(None)


def is_dismissed() -> bool:
    """Whether nobody wants the result of the calling worker any more, so that it can give up a long wait."""
    workers = _working.get(threading.get_ident())
    return workers is not None and workers._dismissed
