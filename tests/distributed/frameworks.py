"""Real frameworks on the harness's ranks, which they take for processes that a launcher has started."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from tensordict import TensorDict

from tests.helpers import flat


@contextlib.contextmanager
def launched():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, variables, MASTER_ADDR="127.0.0.1", MASTER_PORT="29500"):
        yield


@contextlib.contextmanager
def accelerated(**options):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    with launched():
        try:
            yield Accelerator(cpu=True, **options)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def start(cls, **options):
    fabric = cls(accelerator="cpu", devices=dist.get_world_size(), **options)
    fabric.launch()
    return fabric


def points(rows):
    x = torch.randn(rows, 2, generator=torch.Generator().manual_seed(0))
    return TensorDict({"x": x, "label": (x[:, 0] > 0).long(), "row": torch.arange(rows)}, [rows])


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 2)


def interleaved(by_rank):
    """The rows in the global order, from each rank's list of batches."""
    return flat(flat(zip(*by_rank, strict=True)))
