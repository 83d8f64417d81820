"""Memory for results. Half the time of a large gather on the CPU goes to page faults, unless its pages are huge."""

import ctypes
import functools
import mmap
import sys
from typing import Any

import torch

from batchwire.collectives.structure import Node

_HUGE_BYTES = 4 << 20


def empty(node: Node, device: torch.device | None = None) -> torch.Tensor:
    """Returns a new tensor for a node, on `device` or on the node's own."""
    tensor = torch.empty(node.shape, dtype=node.dtype, device=device or node.device)
    if tensor.nbytes >= _HUGE_BYTES and tensor.is_cpu and sys.platform == "linux":
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)  # A refusal is harmless.
    return tensor


@functools.cache
def _madvise() -> Any:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))
