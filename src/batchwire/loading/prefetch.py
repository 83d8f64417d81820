"""Runs a plan's steps ahead of the training loop, on chunks of samples."""

import contextlib
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from batchwire.batch import Leaves
from batchwire.data.loose import Objects, Padded
from batchwire.data.source import Source
from batchwire.errors import BatchwireError
from batchwire.loading.order import Order, Rows
from batchwire.loading.plan import Plan
from batchwire.loading.pool import PinnedPool, Pool
from batchwire.loading.sharding import Slice
from batchwire.loading.stats import Clock
from batchwire.loading.steps.base import Chunk, run_steps
from batchwire.loading.steps.batch import Moment
from batchwire.loading.steps.pictures import Render
from batchwire.loading.steps.user import RunPerSample
from batchwire.loading.transfer import Ticket, uses_streams
from batchwire.memory import progressions
from batchwire.schema import Key, Spec
from batchwire.threads import ordered_map

# A chunk should be long enough that its Python, and its waits for the GIL, are lost in its kernels; and short enough
# to share a batch out.
_CHUNK_BYTES = 128 << 20
_JOINED_BYTES = 16 << 20  # Small batches are joined only up to this, since all that are under way take memory.
_CHUNK_BATCHES = 8
_PYTHON_SAMPLES = 32
_PHOTO_BYTES = 500 * 375 * 3
_RAGGED_ITEMS = 4096


@dataclass
class _Batch:
    slice: Slice
    leaves: Leaves
    addresses: dict[Key, int]
    parts: dict[Key, list[Any]]
    """For each key that has no place in advance, what the pieces so far hold."""


class _Piece(NamedTuple):
    """Samples `begin` to `end` of a batch."""

    batch: _Batch
    begin: int
    end: int


class _Filled(NamedTuple):
    """What became of a chunk."""

    pieces: deque[tuple[_Piece, dict[Key, Any]]]
    """Those before any failure, each with its part of the keys that have no place in advance."""
    failure: BatchwireError | None
    seconds: dict[str, float]


class Prefetcher:
    """Fills batches in host memory. What a sample holds does not depend on how the work is cut up."""

    def __init__(self, source: Source, order: Order, plan: Plan, batch_size: int) -> None:
        self._source, self._order, self._plan = source, order, plan
        self._loose = {
            key: Objects() if spec.is_object else Padded(spec)
            for key, spec in plan.staged.items()
            if spec.is_object or spec.is_padded
        }
        self._nbytes = {key: spec.nbytes for key, spec in plan.staged.items() if key not in self._loose}
        self._steps = [(step.drawing if isinstance(step, Render) else str(step), step) for step in plan.steps]
        pool = PinnedPool if uses_streams(plan.device) else Pool
        most = min(batch_size, len(order))
        self._pools = {key: pool(plan.staged[key], most, plan.channels_last) for key in self._nbytes}
        touched = sum(self._nbytes.values()) + sum(map(_bytes_read, plan.sources.values()))
        batch_bytes, most_samples = max(touched, 1) * batch_size, math.inf
        if source.runs_python or any(isinstance(step, RunPerSample) for step in plan.steps):
            most_samples = _PYTHON_SAMPLES  # A chunk cannot be stopped, and a `break` waits for it.
        self._pieces_per_batch = math.ceil(max(batch_bytes / _CHUNK_BYTES, batch_size / most_samples))
        joined = min(_JOINED_BYTES / batch_bytes, most_samples / (3 * batch_size), _CHUNK_BATCHES)
        self._pieces_per_chunk = max(int(joined), 1)

    def batches(
        self, epoch: int, slices: Iterable[Slice], workers: int, clock: Clock
    ) -> Generator[tuple[Ticket, Leaves], None, None]:
        """Raises a sample's error when its batch is due."""
        ahead = workers + max(min(workers, 4), self._pieces_per_batch)
        rows = self._order.of(epoch)

        def fill(pieces: list[_Piece]) -> _Filled:
            return self._fill(epoch, rows, pieces)

        with ordered_map(fill, self._chunks(slices), workers, ahead) as chunks:
            for pieces, failure, seconds in chunks:
                for title, taken in seconds.items():
                    clock.steps[title] += taken
                while pieces:
                    (batch, _, end), parts = pieces.popleft()
                    for key, part in parts.items():
                        batch.parts[key].append(part)
                    if end == batch.slice.size:
                        yield Ticket(batch.slice, Moment(self._order.seed, epoch, batch.slice.first)), self._take(batch)
                if failure:
                    raise failure

    def _take(self, batch: _Batch) -> Leaves:
        for key, loose in self._loose.items():
            batch.leaves[key] = loose.joined(batch.parts.pop(key))
        return {key: batch.leaves.pop(key) for key in self._plan.staged}

    def _chunks(self, slices: Iterable[Slice]) -> Iterator[list[_Piece]]:
        pieces: list[_Piece] = []
        for own in slices:
            # The mode now need not be the mode when the batch is due.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
                leaves = {key: pool.take(own.size) for key, pool in self._pools.items()}
            addresses = {key: leaf.data_ptr() for key, leaf in leaves.items()}
            batch = _Batch(own, leaves, addresses, {key: [] for key in self._loose})
            count = max(min(self._pieces_per_batch, own.size), 1)
            for n in range(count):
                pieces.append(_Piece(batch, own.size * n // count, own.size * (n + 1) // count))
                if len(pieces) == self._pieces_per_chunk:
                    yield pieces
                    pieces = []
        if pieces:
            yield pieces

    def _fill(self, epoch: int, rows: Rows, pieces: list[_Piece]) -> _Filled:
        counts = np.array([end - begin for _, begin, end in pieces])
        positions = progressions(np.array([batch.slice.first + begin for batch, begin, _ in pieces]), counts, 1)
        if not len(positions):
            return _Filled(deque((piece, {}) for piece in pieces), None, {})
        targets = {
            key: progressions(
                np.array([batch.addresses[key] + begin * nbytes for batch, begin, _ in pieces]),
                counts,
                nbytes,
            )
            for key, nbytes in self._nbytes.items()
        }
        whole = Chunk(self._order.seed, epoch, positions, rows(positions), targets)
        chunk, failure = self._run(whole)
        done: deque[tuple[_Piece, dict[Key, Any]]] = deque()
        begin = 0
        for piece in pieces:
            own = slice(begin, begin := begin + piece.end - piece.begin)
            if own.stop > len(chunk.rows):
                break
            wanted = self._loose.items() if own.stop > own.start else ()
            done.append((piece, {key: loose.part(chunk.cells[key].table[own]) for key, loose in wanted}))
        return _Filled(done, failure, ({"decode images": chunk.decoding} if chunk.decoding else {}) | chunk.seconds)

    def _run(self, whole: Chunk) -> tuple[Chunk, BatchwireError | None]:
        """The samples up to the first faulty one, finished, and that one's error."""

        def run(chunk: Chunk) -> BatchwireError | None:
            return run_steps(self._steps, chunk, self._source)

        if not (failure := run(whole)):
            return whole, None
        # Steps work on whole chunks. Samples are independent, so running each alone finds the one at fault.
        for i in range(len(whole.rows) if len(whole.rows) > 1 else 0):
            if own := run(whole.restarted(slice(i, i + 1))):
                good = whole.restarted(slice(i))
                if not i or not run(good):
                    return good, own
                break
        return whole.restarted(slice(0)), failure


def _bytes_read(spec: Spec) -> int:
    if spec.is_padded:
        return spec.nbytes * (spec.pad_to or _RAGGED_ITEMS)
    if not spec.varies:
        return spec.nbytes
    return min(spec.nbytes * math.prod(spec.extent[1]), _PHOTO_BYTES) if spec.extent else _PHOTO_BYTES
