"""Runs a plan's steps ahead of the training loop, on chunks of samples."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Mapping
from typing import Any

import numpy as np

from batchwire.batch import Leaves
from batchwire.data.source import Source
from batchwire.errors import BatchwireError, faults_in
from batchwire.loading.planning.plan import Plan
from batchwire.loading.runtime.chunking import Batch, Chunker, Collator, Piece
from batchwire.loading.runtime.python_steps import CHUNKS_PER_PROCESS, Run, Runner
from batchwire.loading.runtime.stats import Clock
from batchwire.loading.sampling.protocol import Work, WorkItem
from batchwire.loading.steps.base import Chunk
from batchwire.native.indices import progressions
from batchwire.native.targets import batch_targets
from batchwire.processes import Processes, WorkerLost
from batchwire.schema import Key
from batchwire.threads import Workers

# Collated values may be of any size, so their batches are made ahead by what they turn out to weigh.
_COLLATED_BYTES = 256 << 20
_FEWEST_BATCHES_AHEAD = 2


class _Result:
    """What a worker has made of a chunk."""

    def __init__(self, pieces: list[Piece], collated: dict[Key, Collator]) -> None:
        self._collated = collated
        self._unfinished = deque(pieces)
        self._taken = 0  # The samples that the first unfinished piece has so far.
        self.samples = 0
        """How many of the chunk's samples are finished."""
        self.finished: deque[Piece] = deque()
        self._parts: list[tuple[Batch, Key, Any, int]] = []  # Values of the collated keys, each with its bytes.
        self.failure: BatchwireError | None = None
        self.seconds: Mapping[str, float] = {}
        self.touched: list[int] = []

    def add(self, portion: Chunk) -> None:
        """Takes the chunk's next portion, while its refs are still valid."""
        at = 0
        while self._unfinished:
            batch, begin, end = self._unfinished[0]
            count = min(end - begin - self._taken, len(portion.rows) - at)
            for key, layout in self._collated.items() if count else ():
                table = portion.refs[key].table[at : at + count]
                part = layout.part(table)
                self._parts.append((batch, key, part, layout.part_weight(table, part)))
            at, self._taken = at + count, self._taken + count
            if self._taken < end - begin:
                break
            self.finished.append(self._unfinished.popleft())
            self._taken = 0
        self.samples += at

    def hand_over(self) -> int:
        """Gives the parts to their batches, in the caller's thread and so in order. Returns their bytes."""
        parts, self._parts = self._parts, []
        for batch, key, part, _ in parts:
            batch.parts[key].append(part)
        return sum(weight for *_, weight in parts)


class Prefetcher:
    """Fills batches in host memory. What a sample holds does not depend on how the work is cut up."""

    def __init__(self, source: Source, plan: Plan, largest_batch: int, processes: Processes) -> None:
        self._runner = Runner(plan.steps, source, processes)
        self._chunker = Chunker(source, plan, largest_batch, self._runner.processes > 0)
        self._keys, self._collated = list(plan.staged), self._chunker.collated
        self._placed_keys = [key for key in self._keys if key not in self._collated]

    def batches(self, work: Work, workers: int | None, clock: Clock) -> Generator[tuple[WorkItem, Leaves], None, None]:
        """Yields each work item with its leaves, in order. A sample's error is raised when its batch is due.

        `workers` is the number of threads. `None` is for a single batch, which gets no thread and at most one process.
        """
        chunker, processes = self._chunker, 1 if workers is None else self._runner.processes
        workers = 0 if workers is None else max(workers, CHUNKS_PER_PROCESS * processes)
        ahead, weights = self._ahead(workers, _COLLATED_BYTES), deque[int](maxlen=self._ahead(workers, 0))
        if self._runner.starts_processes:
            chunker.free_spare_blocks()
        with Workers(workers) as threads, self._runner.running(work, processes) as run:
            fill, chunks = functools.partial(self._fill, run, work), chunker.chunks(work.items, not work.most_ahead)
            start = threads.submit if workers else functools.partial
            pending: deque[Callable[[], _Result]] = deque()

            def top_up() -> None:
                most = min(ahead, work.most_ahead * chunker.pieces_per_batch) if work.most_ahead else ahead
                wanted = max((most if workers else 1) - len(pending), 0)
                pending.extend(start(fill, pieces) for pieces in itertools.islice(chunks, wanted))

            top_up()
            while pending:
                result = pending.popleft()()
                weights.append(result.hand_over())
                if result.touched and result.samples:
                    chunker.observe(sum(result.touched), result.samples)
                ahead = self._ahead(workers, max(weights))
                if workers:
                    top_up()
                for title, taken in result.seconds.items():
                    if taken:
                        clock.steps[title] += taken
                while result.finished:
                    batch, _, end = result.finished.popleft()
                    if end == batch.item.size:
                        yield batch.item, self._take(batch)
                if result.failure:
                    raise result.failure
                top_up()

    def _ahead(self, workers: int, weight: int) -> int:
        """How many chunks may be under way, if the collated values of each have this many bytes."""
        pieces = self._chunker.pieces_per_batch
        most = workers + max(min(workers, 4), pieces)
        if self._chunker.is_measured:
            return most
        return min(max(_COLLATED_BYTES // max(weight, 1), _FEWEST_BATCHES_AHEAD * pieces), most)

    def _take(self, batch: Batch) -> Leaves:
        for key, layout in self._collated.items():
            batch.leaves[key] = layout.joined(batch.parts.pop(key))
        return {key: batch.leaves.pop(key) for key in self._keys}

    def _fill(self, run: Run, work: Work, pieces: list[Piece]) -> _Result:
        """Runs the plan's steps on one chunk. This is a worker's task."""
        counts = np.array([end - begin for _, begin, end in pieces])
        positions = progressions(np.array([batch.item.first + begin for batch, begin, _ in pieces]), counts, 1)
        result = _Result(pieces, self._collated)
        if not len(positions):
            result.finished += pieces
            return result
        targets = {
            key: batch_targets((batch.leaves[key], begin, end) for batch, begin, end in pieces)
            for key in self._placed_keys
        }
        chunk = Chunk(work.seed, work.epoch, positions, work.rows(positions), targets)
        result.seconds, result.touched = chunk.seconds, chunk.touched
        whole = slice(0, len(positions))
        failure = self._attempt(run, chunk, result, whole)
        if isinstance(failure, WorkerLost):
            result.failure = failure
        elif failure:
            finished = len(result.finished)
            fault = next(faults_in(whole, failure, functools.partial(self._attempt, run, chunk, result)), None)
            result.failure = failure if fault is None else fault[1]
            while fault is None and len(result.finished) > finished:  # No sample fails alone, so none is trusted.
                result.finished.pop()
        return result

    def _attempt(self, run: Run, chunk: Chunk, result: _Result, part: slice) -> BatchwireError | None:
        """Runs the samples of `part` that are not yet finished, and returns the error that stopped them, if any."""
        begin = max(part.start, result.samples)
        try:
            if begin < part.stop:
                run(chunk.part(slice(begin, part.stop)), result.add)
        except BatchwireError as failure:
            return failure.with_traceback(None)
        return None
