"""Host memory for one key of the batches, reused only once nothing refers to it."""

import math
import weakref
from collections import deque

import numpy as np
import torch

from batchwire.dtypes import carrier, to_torch
from batchwire.native.jit import Bytes
from batchwire.native.targets import aligned_bytes
from batchwire.schema import Spec
from batchwire.stages.images import is_image

_WORTH_POOLING = 128 << 10  # malloc reuses smaller blocks by itself
_SPARE_BYTES = 64 << 20


class Pool:
    """Reuses blocks, since fresh memory costs a fault for every page, which can take longer than filling it.

    A block comes back when the last tensor or view on it dies, so a batch that is kept is never overwritten.
    """

    def __init__(self, spec: Spec, batch_size: int, channels_last: bool) -> None:
        self._dtype, self._dims = spec.dtype, spec.dims
        self._interleaved = channels_last and is_image(spec)
        self._block_bytes = batch_size * spec.nbytes
        spare = 0 if spec.varies else _SPARE_BYTES // max(self._block_bytes, 1)
        self._free: deque[Bytes] = deque(maxlen=max(4, spare))

    def take(self, rows: int, dims: tuple[int, ...] = ()) -> torch.Tensor:
        """Memory for a batch's leaf. `dims` is the shape of a row, where the spec leaves that open."""
        dims = dims or self._dims
        if self._interleaved:
            return self._empty((rows, *dims[:-3], *dims[-2:], dims[-3])).movedim(-1, -3)
        return self._empty((rows, *dims))

    def free_spare_blocks(self) -> None:
        self._free.clear()

    def _empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        lease = self._lease(math.prod(shape) * self._dtype.itemsize)
        return to_torch(lease.view(carrier(self._dtype)).reshape(shape), self._dtype)

    def _lease(self, nbytes: int) -> Bytes:
        if nbytes < _WORTH_POOLING:
            return np.empty(nbytes, np.uint8)
        try:
            block = self._free.pop()
        except IndexError:
            block = np.empty(0, np.uint8)
        if len(block) < nbytes:
            block = aligned_bytes(max(nbytes, self._block_bytes))
        # Through a memoryview, or NumPy would make the lease's views refer to the block instead.
        lease = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(lease, self._free.append, block).atexit = False
        return lease


class PinnedPool(Pool):
    """Pinned memory for CUDA. torch's host allocator is the pool, and holds a block back until its copy is done."""

    def _empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=self._dtype, device="cpu", pin_memory=True)
