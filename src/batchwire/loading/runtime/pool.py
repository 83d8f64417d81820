"""Host memory for one key of the batches, reused only once nothing refers to it."""

import weakref
from collections import deque

import numpy as np
import torch

from batchwire.dtypes import carrier, to_torch
from batchwire.fields.table import layout_of
from batchwire.native.jit import Bytes
from batchwire.native.targets import aligned_bytes
from batchwire.schema import Spec

_WORTH_POOLING = 128 << 10  # malloc reuses smaller blocks by itself
_SPARE_BYTES = 64 << 20


class Pool:
    """Reuses blocks, since fresh memory costs a fault for every page, which can take longer than filling it.

    A block comes back when the last tensor or view on it dies, so a batch that is kept is never overwritten.
    """

    def __init__(self, spec: Spec, batch_size: int, channels_last: bool) -> None:
        self._dtype, self._row_bytes = spec.dtype, spec.nbytes
        self._interleaved = channels_last and layout_of(spec).has_size and len(spec.dims) == 3
        self._shape = (*spec.dims[1:], spec.dims[0]) if self._interleaved else spec.dims
        self._block_bytes = batch_size * spec.nbytes
        self._free: deque[Bytes] = deque(maxlen=max(4, _SPARE_BYTES // max(self._block_bytes, 1)))

    def take(self, rows: int) -> torch.Tensor:
        values = self._lease(rows * self._row_bytes).view(carrier(self._dtype)).reshape(rows, *self._shape)
        return to_torch(values.transpose(0, 3, 1, 2) if self._interleaved else values, self._dtype)

    def _lease(self, nbytes: int) -> Bytes:
        if nbytes < _WORTH_POOLING:
            return np.empty(nbytes, np.uint8)
        try:
            block = self._free.pop()
        except IndexError:
            block = aligned_bytes(self._block_bytes)
        # Through a memoryview, or NumPy would make the lease's views refer to the block instead.
        lease = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(lease, self._free.append, block).atexit = False
        return lease


class PinnedPool(Pool):
    """Pinned memory for CUDA. torch's host allocator is the pool, and holds a block back until its copy is done."""

    def take(self, rows: int) -> torch.Tensor:
        values = torch.empty((rows, *self._shape), dtype=self._dtype, device="cpu", pin_memory=True)
        return values.permute(0, 3, 1, 2) if self._interleaved else values
