"""Host memory for one key of the batches, reused only once nothing refers to it."""

import math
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


class _Lease(np.ndarray):
    """An array over a block. Only a tensor's storage refers to it, and the block goes back when that dies."""

    loan: tuple[deque[Bytes], Bytes] | None = None

    def __del__(self) -> None:
        if self.loan:
            free, block = self.loan
            free.append(block)


class Pool:
    """Reuses blocks, since fresh memory costs a fault for every page, which can take longer than filling it.

    A block comes back when the last tensor or view on it dies, so a batch that is kept is never overwritten.
    """

    def __init__(self, spec: Spec, batch_size: int, channels_last: bool) -> None:
        self._dtype, self._carrier, self._dims = spec.dtype, carrier(spec.dtype), spec.dims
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
        nbytes = math.prod(shape) * self._dtype.itemsize
        if nbytes < _WORTH_POOLING:
            return to_torch(np.empty(shape, self._carrier), self._dtype)
        try:
            block = self._free.pop()
        except IndexError:
            block = np.empty(0, np.uint8)
        if len(block) < nbytes:
            block = aligned_bytes(max(nbytes, self._block_bytes))
        lease = _Lease(shape, self._carrier, block)
        lease.loan = self._free, block
        return to_torch(lease, self._dtype)


class PinnedPool(Pool):
    """Pinned memory for CUDA. torch's host allocator is the pool, and holds a block back until its copy is done."""

    def _empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=self._dtype, device="cpu", pin_memory=True)
