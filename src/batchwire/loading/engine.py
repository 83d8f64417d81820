"""Makes the batches that a sampler asks for. It knows nothing of `DataLoader`, or of any framework."""

import contextlib
import itertools
import os
from collections.abc import Generator

from tensordict import TensorDict

from batchwire.data.source import Source
from batchwire.errors import PlanError
from batchwire.loading.planning.plan import Request, make_plan
from batchwire.loading.runtime.prefetch import Prefetcher
from batchwire.loading.runtime.stats import Clock
from batchwire.loading.runtime.transfer import Transfer
from batchwire.loading.sampling.protocol import Sampler, Work, WorkItem
from batchwire.threads import thread_count


class Engine:
    """Runs a plan on the work items of a sampler. All the state that outlives a loop is the sampler's."""

    def __init__(self, source: Source, sampler: Sampler, request: Request, num_workers: int | None) -> None:
        self._source, self._sampler, self._num_workers = source, sampler, num_workers
        self.clock = Clock()
        """The times of the current or latest loop."""
        self.replan(request)

    def replan(self, request: Request) -> None:
        """Makes the plan for the loops that begin from now on."""
        self.plan = make_plan(self._source, request)
        self._prefetcher = Prefetcher(self._source, self.plan, self._sampler.largest_batch)
        self._transfer = Transfer(self.plan)

    def loop(self) -> Generator[TensorDict, None, None]:
        """Yields the batches of the sampler's next loop, which begins at the first `next`."""
        loop, process = self._sampler.begin(self.plan.sources), os.getpid()
        self.clock = clock = Clock()
        batches = self._batches(loop.work, thread_count(self._num_workers), clock)
        with contextlib.closing(batches), loop.running:
            for item, batch in batches:
                clock.arrived(item.size)
                loop.deliver(item)
                yield batch
                if os.getpid() != process:
                    raise PlanError("this loop began before a fork, and its threads stayed there. Start a new loop")
                clock.asked()

    def peek(self) -> TensorDict:
        """Makes the first batch of the next loop, in the calling thread, and changes no state."""
        work = self._sampler.upcoming()
        for _, batch in self._batches(work._replace(items=itertools.islice(work.items, 1)), 0, Clock()):
            return batch
        raise PlanError("the loader has no batches: it has no rows, or drop_last=True and too few for one step")

    def _batches(self, work: Work, workers: int, clock: Clock) -> Generator[tuple[WorkItem, TensorDict], None, None]:
        with contextlib.closing(self._prefetcher.batches(work, workers, clock)) as filled:
            yield from self._transfer.deliver(work, filled, clock)
