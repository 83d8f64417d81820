"""Runs a plan's steps ahead of the training loop, on chunks of samples."""

import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from batchwire.batch import Leaves
from batchwire.data.source import Source
from batchwire.errors import BatchwireError, FormatError, SchemaError, StageError
from batchwire.loading.order import Order, Rows
from batchwire.loading.plan import Plan
from batchwire.loading.pool import PinnedPool, Pool
from batchwire.loading.sharding import Slice
from batchwire.loading.steps import Chunk
from batchwire.loading.transfer import uses_streams
from batchwire.memory import progressions
from batchwire.schema import Key, Spec
from batchwire.threads import ordered_map

# A chunk should be long enough that its Python is lost in its kernels, and short enough to share a batch out.
_CHUNK_BYTES = 24 << 20
_CHUNK_BATCHES = 8
_PYTHON_SAMPLES = 32
_PHOTO_BYTES = 500 * 375 * 3


@dataclass
class _Batch:
    slice: Slice
    leaves: Leaves
    addresses: dict[Key, int]


class _Piece(NamedTuple):
    """Samples `begin` to `end` of a batch."""

    batch: _Batch
    begin: int
    end: int


class _Failure(NamedTuple):
    position: int
    error: BatchwireError


class Prefetcher:
    """Fills batches in host memory. What a sample holds does not depend on how the work is cut up."""

    def __init__(self, source: Source, order: Order, plan: Plan, batch_size: int) -> None:
        self._source, self._order, self._plan = source, order, plan
        self._texts = [key for key, spec in plan.staged.items() if spec.kind == "text"]
        self._nbytes = {key: spec.nbytes for key, spec in plan.staged.items() if spec.kind != "text"}
        pool = PinnedPool if uses_streams(plan.device) else Pool
        most = min(batch_size, len(order))
        self._pools = {key: pool(plan.staged[key], most, plan.channels_last) for key in self._nbytes}
        touched = sum(self._nbytes.values()) + sum(map(_bytes_read, plan.sources.values()))
        share = max(touched, 1) * batch_size / _CHUNK_BYTES
        if source.runs_python:  # A chunk cannot be stopped, and a `break` waits for it.
            share = max(share, batch_size / _PYTHON_SAMPLES)
        self._pieces_per_batch = math.ceil(share)
        # Small batches are joined only up to a third of that, since all that are under way take memory.
        self._pieces_per_chunk = min(max(int(1 / (3 * share)), 1), _CHUNK_BATCHES)

    def batches(self, epoch: int, slices: Iterable[Slice], workers: int) -> Generator[tuple[Slice, Leaves], None, None]:
        """Raises a sample's error when its batch is due."""
        ahead = max(2 * workers, self._pieces_per_batch + workers)
        rows = self._order.of(epoch)

        def fill(pieces: list[_Piece]) -> tuple[deque[_Piece], _Failure | None]:
            return deque(pieces), self._fill(epoch, rows, pieces)

        with ordered_map(fill, self._chunks(slices), workers, ahead) as chunks:
            for pieces, failure in chunks:
                while pieces:
                    batch, _, end = pieces.popleft()
                    if failure and failure.position < batch.slice.first + end:
                        raise failure.error
                    if end == batch.slice.size:
                        yield batch.slice, {key: batch.leaves.pop(key) for key in self._plan.staged}

    def _chunks(self, slices: Iterable[Slice]) -> Iterator[list[_Piece]]:
        pieces: list[_Piece] = []
        for own in slices:
            with torch.inference_mode(False):  # The mode now need not be the mode when the batch is due.
                leaves = {key: pool.take(own.size) for key, pool in self._pools.items()}
            batch = _Batch(own, leaves, {key: leaf.data_ptr() for key, leaf in leaves.items()})
            batch.leaves.update({key: [""] * own.size for key in self._texts})
            count = max(min(self._pieces_per_batch, own.size), 1)
            for n in range(count):
                pieces.append(_Piece(batch, own.size * n // count, own.size * (n + 1) // count))
                if len(pieces) == self._pieces_per_chunk:
                    yield pieces
                    pieces = []
        if pieces:
            yield pieces

    def _fill(self, epoch: int, rows: Rows, pieces: list[_Piece]) -> _Failure | None:
        counts = np.array([end - begin for _, begin, end in pieces])
        positions = progressions(np.array([batch.slice.first + begin for batch, begin, _ in pieces]), counts, 1)
        if not len(positions):
            return None
        targets = {
            key: progressions(
                np.array([batch.addresses[key] + begin * nbytes for batch, begin, _ in pieces]),
                counts,
                nbytes,
            )
            for key, nbytes in self._nbytes.items()
        }
        texts = {key: np.empty(len(positions), object) for key in self._texts}
        chunk = Chunk(self._order.seed, epoch, positions, rows(positions), targets | texts)
        failure = self._run(chunk)
        if failure and len(positions) > 1:
            # Steps work on whole chunks. Samples are independent, so running each alone finds the one at fault.
            failure = next(filter(None, (self._run(chunk.only(i)) for i in range(len(positions)))), failure)
        for key, column in texts.items():
            remaining = iter(column)
            for batch, begin, end in pieces:
                batch.leaves[key][begin:end] = itertools.islice(remaining, end - begin)
        return failure

    def _run(self, chunk: Chunk) -> _Failure | None:
        for step in self._plan.steps:
            try:
                step.run(chunk)
            except Exception as cause:
                name = self._source.name(int(chunk.rows[0]))
                if len(chunk.rows) > 1:
                    name = f"{name} or one of the {len(chunk.rows) - 1} after it"
                error: BatchwireError
                if isinstance(cause, FormatError | SchemaError):
                    error = type(cause)(f"{name}, {step}: {cause}")
                else:
                    error = StageError(f"{name}, {step}: {type(cause).__name__}: {cause}")
                error.__cause__ = cause
                return _Failure(int(chunk.positions[0]), error)
        return None


def _bytes_read(spec: Spec) -> int:
    if not spec.varies:
        return spec.nbytes
    return min(spec.dims[0] * math.prod(spec.extent[1]), _PHOTO_BYTES) if spec.extent else _PHOTO_BYTES
