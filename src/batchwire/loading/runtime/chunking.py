"""Gives each batch its memory, and cuts or joins batches into chunks of about the right amount of work."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from batchwire.batch import Leaves
from batchwire.data.source import Source
from batchwire.fields.layouts.base import CollatedLayout
from batchwire.fields.table import layout_of
from batchwire.loading.planning.plan import Plan
from batchwire.loading.runtime.padding import Padder
from batchwire.loading.runtime.pool import PinnedPool, Pool
from batchwire.loading.runtime.portions import made_by
from batchwire.loading.runtime.transfer import uses_cuda_streams
from batchwire.loading.sampling.protocol import WorkItem
from batchwire.loading.steps.pictures import Render
from batchwire.loading.steps.user import RunPerSample
from batchwire.schema import Key

# A chunk should be long enough that its Python, and its waits for the GIL, are lost in its kernels; and short enough
# to share a batch out.
_CHUNK_BYTES = 128 << 20
_JOINED_BYTES = 16 << 20  # Small batches are joined only up to this, since all that are under way take memory.
_CHUNK_BATCHES = 8
_SHORT_CHUNK = 32  # The most samples in a chunk whose work is not known.
_PROCESS_BYTES, _PROCESS_SAMPLES = 16 << 20, 256  # Each chunk that a process has under way takes shared memory.

Collator: TypeAlias = CollatedLayout | Padder


@dataclass
class Batch:
    """A batch that is being filled."""

    item: WorkItem
    leaves: Leaves
    parts: dict[Key, list[Any]]
    """What the finished pieces hold of each collated key."""


class Piece(NamedTuple):
    """The samples of a batch from `begin` up to `end`."""

    batch: Batch
    begin: int
    end: int


class Chunker:
    """Either cuts each batch into several chunks, or joins several batches into one.

    The work on pictures whose size varies is that which the latest chunk took. Until there is one, chunks are short.
    """

    def __init__(self, source: Source, plan: Plan, largest_batch: int, has_processes: bool) -> None:
        self._has_processes = has_processes
        self._batch_size = batch_size = max(largest_batch, 1)
        pool = PinnedPool if uses_cuda_streams(plan.device) else Pool
        layouts = {key: layout_of(spec) for key, spec in plan.staged.items()}
        self.collated: dict[Key, Collator] = {
            key: layout for key, layout in layouts.items() if isinstance(layout, CollatedLayout)
        }
        """The keys that have no place in a batch until it is whole."""
        for step in plan.steps:
            if isinstance(step, Render) and step.margin:
                memory = pool(step.result, batch_size, plan.channels_last)
                self.collated[step.key] = Padder(step.result, step.margin, memory)
        self.is_measured = all(layout.is_measured for layout in self.collated.values())
        """Whether the memory that a batch takes is known before it is made."""
        placed = {key: spec for key, spec in plan.staged.items() if key not in self.collated}
        self._pools = {key: pool(spec, batch_size, plan.channels_last) for key, spec in placed.items()}

        specs = [*(spec for step in plan.steps for spec in made_by(step).values()), *plan.staged.values()]
        known = [spec for spec in specs if not (spec.varies and layout_of(spec).has_size)]
        self._known_bytes = sum(spec.nbytes * (spec.pad_to or 1) for spec in known)
        self._is_known = len(known) == len(specs)
        self._least_bytes = _copied_bytes(source)
        # A chunk cannot be stopped, and a `break` waits for it.
        self._runs_python = source.runs_python or any(isinstance(step, RunPerSample) for step in plan.steps)
        self._cut(0, is_short=not self._is_known)

    def free_spare_blocks(self) -> None:
        """Call this before workers are forked, or they would keep the old pages of each block that is written again."""
        for pool in self._pools.values():
            pool.free_spare_blocks()

    def observe(self, touched: int, samples: int) -> None:
        """Hears what a finished chunk has read and written beyond what the specs tell, and cuts later ones by it."""
        self._cut(touched // samples, is_short=False)

    def _cut(self, varying_bytes: int, is_short: bool) -> None:
        """The work on a sample is the bytes that it reads or writes. `Portions` bounds its memory apart."""
        if self._has_processes:  # `__getitems__` is seeded for each chunk, so these cuts use nothing that varies.
            fitting = max(_PROCESS_BYTES // max(self._known_bytes, 1), 1)
            most = min(fitting, _PROCESS_SAMPLES if self._is_known else _SHORT_CHUNK)
            self.pieces_per_batch, self._pieces_per_chunk = math.ceil(self._batch_size / most), 1
            return
        batch_bytes = max(self._known_bytes + varying_bytes, self._least_bytes, 1) * self._batch_size
        most_samples = _SHORT_CHUNK if is_short or self._runs_python else math.inf
        self.pieces_per_batch = math.ceil(max(batch_bytes / _CHUNK_BYTES, self._batch_size / most_samples))
        joined = min(_JOINED_BYTES / batch_bytes, most_samples / (3 * self._batch_size), _CHUNK_BATCHES)
        self._pieces_per_chunk = max(int(joined), 1) if self.is_measured else 1

    def chunks(self, items: Iterable[WorkItem], joins_batches: bool = True) -> Iterator[list[Piece]]:
        """Yields the pieces of each chunk in turn."""
        pieces: list[Piece] = []
        for item in items:
            # The mode now need not be the mode when the batch is due.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
                leaves = {key: pool.take(item.size) for key, pool in self._pools.items()}
            batch = Batch(item, leaves, {key: [] for key in self.collated})
            count = max(min(self.pieces_per_batch, item.size), 1)
            for n in range(count):
                pieces.append(Piece(batch, item.size * n // count, item.size * (n + 1) // count))
                if len(pieces) >= self._pieces_per_chunk or not joins_batches:
                    yield pieces
                    pieces = []
        if pieces:
            yield pieces


def _copied_bytes(source: Source) -> int:
    """Rows that lie in many parts are copied whole, with all their keys. This is the size of the largest such."""
    parts = source.read_ahead.parts()
    return 0 if parts is None else int((parts[:, 1] // np.maximum(parts[:, 0], 1)).max(initial=0))
