"""A replay buffer's transitions as a dataset, which reads them from the ring when they are asked for."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from batchwire.buffers.columns import END, Tensors
from batchwire.buffers.ring import Ring
from batchwire.data.dataset import Dataset
from batchwire.data.source import Source
from batchwire.dtypes import to_numpy
from batchwire.errors import PlanError
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, array_refs
from batchwire.schema import Key, Spec

Lock = Callable[[], contextlib.AbstractContextManager[Any]]
"""Gives the buffer's lock, which is another one after a fork."""


class _RingSource(Source):
    def __init__(self, ring: Ring, lock: Lock) -> None:
        self._ring, self._lock = ring, lock
        self._counts, self._stops = ring.counts.copy(), np.cumsum(ring.stored)
        self.specs = {**ring.columns.specs, END: Spec("array", torch.bool, ())}

    def __len__(self) -> int:
        return int(self._stops[-1])

    def identity(self) -> bytes:
        return b"Transitions"

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        leaves = self.leaves(rows, rows.shape)
        return {key: array_refs(to_numpy(leaves[key])) for key in keys}

    def leaves(self, rows: Ints, batch: tuple[int, ...]) -> Tensors:
        ring, envs = self._ring, self._stops.searchsorted(rows, "right")
        steps = self._counts[envs] - (self._stops[envs] - rows)
        slots = envs * ring.length + steps % ring.length
        with self._lock():
            if (steps < ring.counts[envs] - ring.length).any():
                raise PlanError("the buffer has overwritten this transition. Add nothing while it is being exported")
            leaves = ring.read(slots, slots, batch)
            ring.require_unchanged()
            ends = (ring.ends[slots] != 0) | (steps == self._counts[envs] - 1)
        return {**leaves, END: torch.from_numpy(ends.reshape(batch))}


class Transitions(Dataset):
    """The transitions that a buffer held when this was made: each environment's in turn, oldest first."""

    _source: _RingSource

    def __init__(self, ring: Ring, lock: Lock) -> None:
        super().__init__(_RingSource(ring, lock))
        self._build = ring.columns.build

    def __getitem__(self, index: Any) -> Any:
        """Unlike other datasets, it takes rows in any shape, and keeps the batch sizes of nested TensorDicts."""
        if isinstance(index, str) or (isinstance(index, tuple) and index and isinstance(index[0], str)):
            return super().__getitem__(index)
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        chosen = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
        return self._build(self._source.leaves(self._rows(chosen.reshape(-1)), chosen.shape), chosen.shape)
