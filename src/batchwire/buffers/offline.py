"""Moves transitions between a replay buffer and a dataset a piece at a time, so that neither need fit in memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection

from batchwire.buffers.columns import END, leaves_of
from batchwire.buffers.ring import Ring
from batchwire.errors import PlanError, SchemaError

_PIECE_BYTES = 16 << 20


class Transitions:
    """The transitions that a buffer held when this was made: each environment's in turn, oldest first."""

    def __init__(self, ring: Ring, lock: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """`lock()` gives the buffer's lock, which is another one after a fork."""
        self._ring, self._lock = ring, lock
        self._counts, self._stops = ring.counts.copy(), np.cumsum(ring.stored)

    def __len__(self) -> int:
        return int(self._stops[-1])

    def __getitem__(self, index: Any) -> TensorDict:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        chosen = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
        if chosen.size and chosen.dtype.kind not in "iu":
            raise TypeError(f"rows are chosen by an integer, a slice or a list of integers, not {repr(index)[:60]}")
        rows, ring = chosen.reshape(-1).astype(np.int64), self._ring
        if ((rows < -len(self)) | (rows >= len(self))).any():
            raise IndexError(f"there are only {len(self)} transitions")
        rows %= len(self)
        envs = self._stops.searchsorted(rows, "right")
        steps = self._counts[envs] - (self._stops[envs] - rows)
        slots = envs * ring.length + steps % ring.length
        with self._lock():
            if (steps < ring.counts[envs] - ring.length).any():
                raise PlanError("the buffer has overwritten this transition. Add nothing while it is being exported")
            leaves = ring.read(slots, slots, chosen.shape)
            ring.require_unchanged()
            ends = (ring.ends[slots] != 0) | (steps == self._counts[envs] - 1)
        return ring.columns.build({**leaves, END: torch.from_numpy(ends.reshape(chosen.shape))}, chosen.shape)


def is_dataset(data: Any) -> bool:
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return indexed and not is_tensor_collection(data) and not isinstance(data, dict | list | tuple | str | torch.Tensor)


def pieces(dataset: Any, num_envs: int) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields steps of batch size `[num_envs, T]` with their mask. Each environment gets consecutive rows."""
    total = len(dataset)
    if not total:
        return
    first = dataset[0]
    if not is_tensor_collection(first):
        raise SchemaError(f"the dataset gives {type(first).__name__}, not TensorDicts. Pass batchwire.open(dataset)")
    row_bytes = sum(leaf.nbytes for leaf in leaves_of(first).values())
    piece = max(1, _PIECE_BYTES // (num_envs * max(row_bytes, 1)))
    bounds, longest = np.arange(num_envs + 1)[:, None] * total // num_envs, -(-total // num_envs)
    for start in range(0, longest, piece):
        rows = bounds[:-1] + np.arange(start, min(start + piece, longest))
        yield dataset[np.minimum(rows, total - 1).reshape(-1)].reshape(rows.shape), rows < bounds[1:]
