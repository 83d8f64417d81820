"""Runs a plan's steps ahead of the training loop, on chunks of samples."""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from batchwire.batch import Leaves
from batchwire.data import costs
from batchwire.data.source import Source
from batchwire.errors import BatchwireError
from batchwire.fields.layouts.base import CollatedLayout
from batchwire.fields.table import layout_of
from batchwire.loading.planning.plan import Plan
from batchwire.loading.runtime.pool import PinnedPool, Pool
from batchwire.loading.runtime.portions import Portions, made_by
from batchwire.loading.runtime.stats import Clock
from batchwire.loading.runtime.transfer import uses_cuda_streams
from batchwire.loading.sampling.protocol import Work, WorkItem
from batchwire.loading.steps.base import Chunk
from batchwire.loading.steps.user import RunPerSample
from batchwire.native.indices import progressions
from batchwire.native.targets import batch_targets
from batchwire.schema import Key, Spec
from batchwire.threads import Workers

# A chunk should be long enough that its Python, and its waits for the GIL, are lost in its kernels; and short enough
# to share a batch out.
_CHUNK_BYTES = 128 << 20
_JOINED_BYTES = 16 << 20  # Small batches are joined only up to this, since all that are under way take memory.
_CHUNK_BATCHES = 8
_PYTHON_SAMPLES = 32
_PHOTO_BYTES = 500 * 375 * 3  # The work that a picture is taken to be. Its memory is bounded apart, by `Portions`.

# Ragged keys and Python values may be of any size, so their batches are made ahead by what they turn out to weigh.
_LOOSE_BYTES = 256 << 20
_FEWEST_BATCHES_AHEAD = 2


@dataclass
class _Batch:
    item: WorkItem
    leaves: Leaves
    parts: dict[Key, list[Any]]
    """For each key that has no place in advance, what the pieces so far hold."""


class _Piece(NamedTuple):
    """Samples `begin` to `end` of a batch."""

    batch: _Batch
    begin: int
    end: int


class _Harvest:
    """What became of a chunk. Its portions are added in order, while their refs are still valid."""

    def __init__(self, pieces: list[_Piece], loose: dict[Key, CollatedLayout]) -> None:
        self._loose = loose
        self._open = deque(pieces)
        self._taken = 0
        """Of the first open piece's samples."""
        self.samples = 0
        self.pieces: deque[_Piece] = deque()
        """Those that are finished."""
        self._parts: list[tuple[_Batch, Key, Any, int]] = []
        """Values that have no place in advance, with their bytes."""
        self.failure: BatchwireError | None = None
        self.seconds: Mapping[str, float] = {}

    def add(self, portion: Chunk) -> None:
        at = 0
        while self._open:
            batch, begin, end = self._open[0]
            count = min(end - begin - self._taken, len(portion.rows) - at)
            for key, loose in self._loose.items() if count else ():
                table = portion.refs[key].table[at : at + count]
                part = loose.part(table)
                self._parts.append((batch, key, part, loose.part_weight(table, part)))
            at, self._taken = at + count, self._taken + count
            if self._taken < end - begin:
                break
            self.pieces.append(self._open.popleft())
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

    def __init__(self, source: Source, plan: Plan, largest_batch: int) -> None:
        self._source, self._plan = source, plan
        batch_size = max(largest_batch, 1)
        layouts = {key: layout_of(spec) for key, spec in plan.staged.items()}
        self._loose = {key: layout for key, layout in layouts.items() if isinstance(layout, CollatedLayout)}
        self._nbytes = {key: spec.nbytes for key, spec in plan.staged.items() if key not in self._loose}
        self._portions = Portions(plan.steps, source)
        pool = PinnedPool if uses_cuda_streams(plan.device) else Pool
        self._pools = {key: pool(plan.staged[key], batch_size, plan.channels_last) for key in self._nbytes}
        made = [spec for step in plan.steps for spec in made_by(step).values()]
        touched = sum(map(_bytes_made, [*made, *plan.staged.values()]))
        parts = source.read_ahead.parts()
        if parts is not None:  # Rows that lie in many parts are copied whole, with all their keys.
            touched = max(touched, int((parts[:, 1] // np.maximum(parts[:, 0], 1)).max(initial=0)))
        batch_bytes, most_samples = max(touched, 1) * batch_size, math.inf
        if source.runs_python or any(isinstance(step, RunPerSample) for step in plan.steps):
            most_samples = _PYTHON_SAMPLES  # A chunk cannot be stopped, and a `break` waits for it.
        self._pieces_per_batch = math.ceil(max(batch_bytes / _CHUNK_BYTES, batch_size / most_samples))
        joined = min(_JOINED_BYTES / batch_bytes, most_samples / (3 * batch_size), _CHUNK_BATCHES)
        self._is_unmeasured = bool(costs.unmeasured({key: plan.staged[key] for key in self._loose}))
        self._pieces_per_chunk = 1 if self._is_unmeasured else max(int(joined), 1)

    def batches(self, work: Work, workers: int, clock: Clock) -> Generator[tuple[WorkItem, Leaves], None, None]:
        """Raises a sample's error when its batch is due."""
        most = workers + max(min(workers, 4), self._pieces_per_batch)
        fewest = min(most, _FEWEST_BATCHES_AHEAD * self._pieces_per_batch) if self._is_unmeasured else most
        ahead, weights = fewest, deque[int](maxlen=most)
        fill, chunks = functools.partial(self._fill, work), self._chunks(work.items)
        with Workers(workers) as threads:
            start = threads.submit if workers else functools.partial
            pending: deque[Callable[[], _Harvest]] = deque()

            def top_up() -> None:
                wanted = max((ahead if workers else 1) - len(pending), 0)
                pending.extend(start(fill, pieces) for pieces in itertools.islice(chunks, wanted))

            top_up()
            while pending:
                harvest = pending.popleft()()
                weights.append(harvest.hand_over())
                ahead = min(max(_LOOSE_BYTES // max(*weights, 1), fewest), most)
                if workers:
                    top_up()
                for title, taken in harvest.seconds.items():
                    if taken:
                        clock.steps[title] += taken
                while harvest.pieces:
                    batch, _, end = harvest.pieces.popleft()
                    if end == batch.item.size:
                        yield batch.item, self._take(batch)
                if harvest.failure:
                    raise harvest.failure
                top_up()

    def _take(self, batch: _Batch) -> Leaves:
        for key, loose in self._loose.items():
            batch.leaves[key] = loose.joined(batch.parts.pop(key))
        return {key: batch.leaves.pop(key) for key in self._plan.staged}

    def _chunks(self, items: Iterable[WorkItem]) -> Iterator[list[_Piece]]:
        pieces: list[_Piece] = []
        for item in items:
            # The mode now need not be the mode when the batch is due.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
                leaves = {key: pool.take(item.size) for key, pool in self._pools.items()}
            batch = _Batch(item, leaves, {key: [] for key in self._loose})
            count = max(min(self._pieces_per_batch, item.size), 1)
            for n in range(count):
                pieces.append(_Piece(batch, item.size * n // count, item.size * (n + 1) // count))
                if len(pieces) == self._pieces_per_chunk:
                    yield pieces
                    pieces = []
        if pieces:
            yield pieces

    def _fill(self, work: Work, pieces: list[_Piece]) -> _Harvest:
        counts = np.array([end - begin for _, begin, end in pieces])
        positions = progressions(np.array([batch.item.first + begin for batch, begin, _ in pieces]), counts, 1)
        harvest = _Harvest(pieces, self._loose)
        if not len(positions):
            harvest.pieces += pieces
            return harvest
        targets = {
            key: batch_targets((batch.leaves[key], begin, end) for batch, begin, end in pieces) for key in self._nbytes
        }
        whole = Chunk(work.seed, work.epoch, positions, work.rows(positions), targets)
        harvest.seconds = whole.seconds
        failure = self._attempt(whole, slice(None), harvest)
        # Steps work on many samples at once. Samples are independent, so running each alone finds the one at fault.
        if failure and len(positions) > 1:
            finished = len(harvest.pieces)
            alone = (self._attempt(whole, slice(i, i + 1), harvest) for i in range(harvest.samples, len(positions)))
            named = next(filter(None, alone), None)
            while named is None and len(harvest.pieces) > finished:
                harvest.pieces.pop()
            failure = named or failure
        harvest.failure = failure
        return harvest

    def _attempt(self, whole: Chunk, part: slice, harvest: _Harvest) -> BatchwireError | None:
        try:
            self._portions.run(whole.part(part), harvest.add)
        except BatchwireError as failure:
            return failure.with_traceback(None)
        return None


def _bytes_made(spec: Spec) -> int:
    """For one row, as far as the schema tells."""
    if spec.is_padded:
        return spec.nbytes * (spec.pad_to or 1)
    if not spec.varies:
        return spec.nbytes
    return min(spec.nbytes * math.prod(spec.extent[1]), _PHOTO_BYTES) if spec.extent else _PHOTO_BYTES
