"""Memory for results. Half the time of a large gather on the CPU goes to page faults, unless its pages are huge."""

import mmap
import sys

import torch

from batchwire.collectives.structure import Node
from batchwire.paging import advise

_HUGE_BYTES = 4 << 20


def empty(node: Node, device: torch.device | None = None) -> torch.Tensor:
    """Returns a new tensor for a node, on `device` or on the node's own."""
    tensor = torch.empty(node.shape, dtype=node.dtype, device=device or node.device)
    if tensor.nbytes >= _HUGE_BYTES and tensor.is_cpu and sys.platform == "linux":
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        advise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor
