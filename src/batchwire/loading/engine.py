"""Makes the batches that a sampler asks for. It knows nothing of `DataLoader`, or of any framework."""

import atexit
import contextlib
import itertools
import os
import weakref
from collections.abc import Generator, Iterable, Iterator

from tensordict import TensorDict

from batchwire.data.source import Source
from batchwire.errors import BatchwireError, PlanError, warn_user
from batchwire.loading.planning.plan import Request, make_plan
from batchwire.loading.runtime.prefetch import Prefetcher
from batchwire.loading.runtime.stats import Clock
from batchwire.loading.runtime.transfer import Transfer
from batchwire.loading.sampling.protocol import Sampler, Work, WorkItem
from batchwire.loading.steps.user import python_span
from batchwire.processes import Processes
from batchwire.threads import ENDED_AT_EXIT, thread_count

_NONE = Processes()
_open_loops: "weakref.WeakSet[Generator[TensorDict, None, None]]" = weakref.WeakSet()


@atexit.register
def _end_open_loops() -> None:
    """Left to itself, Python would end a loop only after it has cleared the modules that the loop's cleanup needs."""
    while _open_loops:
        with contextlib.suppress(KeyError, ValueError):  # It has just been freed, or a daemon thread is running it.
            _open_loops.pop().close()


class Engine:
    """Runs a plan on the work items of a sampler. All the state that outlives a loop is the sampler's."""

    def __init__(
        self, source: Source, sampler: Sampler, request: Request, num_workers: int | None, processes: Processes = _NONE
    ) -> None:
        self._source, self._sampler, self._num_workers, self._processes = source, sampler, num_workers, processes
        self._may_advise = processes.is_default
        self.clock = Clock()
        """The times of the current or latest loop."""
        self.replan(request)

    def replan(self, request: Request) -> None:
        """Makes the plan for the loops that begin from now on."""
        self.plan = make_plan(self._source, request)
        self._prefetcher = Prefetcher(self._source, self.plan, self._sampler.largest_batch, self._processes)
        self._transfer = Transfer(self.plan)

    def loop(self) -> Generator[TensorDict, None, None]:
        """Yields the batches of the sampler's next loop, which begins at the first `next`."""
        batches = self._loop()
        _open_loops.add(batches)
        yield from batches
        if batches not in _open_loops:  # An exit handler must not take this for the epoch's end.
            raise RuntimeError(ENDED_AT_EXIT)

    def _loop(self) -> Generator[TensorDict, None, None]:
        loop, process = self._sampler.begin(self.plan.sources), os.getpid()
        self.clock = clock = Clock()
        batches = self._batches(loop.work, thread_count(self._num_workers), clock)
        python_steps = [str(step) for step in self.plan.steps[: python_span(self.plan.steps).stop]]
        with contextlib.closing(batches), loop.running:
            for item, batch in batches:
                if loop.ends_before and loop.ends_before(item):
                    return
                clock.arrived(item.size)
                if python_steps and self._may_advise:
                    self._advise_processes(clock, python_steps)
                loop.deliver(item)
                yield batch
                if os.getpid() != process:
                    raise PlanError("this loop began before a fork, and its threads stayed there. Start a new loop")
                clock.asked()

    def _advise_processes(self, clock: Clock, python_steps: list[str]) -> None:
        if clock.mostly_waits_for(python_steps):
            self._may_advise = False
            warn_user(
                "This loop mostly waits for your dataset's or PerSample's Python code, which one process cannot run in "
                f"parallel. Pass the loader processes={max(thread_count(None), 2)}, as you would DataLoader's "
                "num_workers. processes=0 keeps it as it is, without this warning"
            )

    def peek(self) -> TensorDict:
        """Makes the first batch of the next loop, without threads, and changes no state."""
        work = self._sampler.upcoming()
        for _, batch in self._batches(work._replace(items=itertools.islice(work.items, 1)), None, Clock()):
            return batch
        raise PlanError("the loader has no batches: it has no rows, or drop_last=True and too few for one step")

    def _batches(
        self, work: Work, workers: int | None, clock: Clock
    ) -> Generator[tuple[WorkItem, TensorDict], None, None]:
        failures: list[BatchwireError] = []
        work = work._replace(items=_until_failure(work.items, failures))
        with contextlib.closing(self._prefetcher.batches(work, workers, clock)) as filled:
            yield from self._transfer.deliver(work, filled, clock)
        if failures:
            raise failures.pop()


def _until_failure(items: Iterable[WorkItem], failures: list[BatchwireError]) -> Iterator[WorkItem]:
    """Items are taken ahead of time, so an error among them must wait for the batches before it."""
    try:
        yield from items
    except BatchwireError as failure:
        failures.append(failure)
