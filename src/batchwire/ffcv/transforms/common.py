"""A transform that changes a batch's shape."""

import functools

import torch

from batchwire.ffcv.chain import Chain
from batchwire.ffcv.pipeline.operation import Operation


class Squeeze(Operation):
    """Removes the dimensions of size 1, or those among `dims`. Dimension 0, the batch's, always stays."""

    def __init__(self, *dims: int) -> None:
        self.dims = dims

    def _extend(self, chain: Chain) -> None:
        chain.add_reshape("Squeeze", functools.partial(_squeeze, self.dims))


def _squeeze(dims: tuple[int, ...], batch: torch.Tensor) -> torch.Tensor:
    return batch.squeeze([dim for dim in dims or range(batch.ndim) if dim not in (0, -batch.ndim)])
