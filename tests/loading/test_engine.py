"""The engine takes any sampler, and not only the one for numbered rows."""

import contextlib
import itertools

import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire.data.dataset import source_of
from batchwire.loading.engine import Engine
from batchwire.loading.planning.plan import Request
from batchwire.loading.sampling.protocol import Loop, Work, WorkItem

ROWS = 7


class Endless:
    """Goes round the rows for ever, in batches of 1, 2, 3, 1, 2, 3 and so on."""

    largest_batch = 3

    def __init__(self):
        self.position, self.is_running = 0, False

    def items(self, first):
        for size in itertools.cycle((1, 2, 3)):
            yield WorkItem(first, size, first + size)
            first += size

    def upcoming(self):
        return Work(0, 0, lambda positions: positions % ROWS, self.items(self.position))

    def begin(self, keys):
        return Loop(self.upcoming(), self.running(), self.deliver)

    @contextlib.contextmanager
    def running(self):
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False

    def deliver(self, item):
        self.position = item.delivered


@pytest.mark.parametrize("workers", [0, 3])
def test_the_engine_follows_an_endless_sampler_whose_batches_vary_in_size(workers):
    source, sampler = source_of(bw.open(TensorDict({"row": torch.arange(ROWS)}, [ROWS]))), Endless()
    engine = Engine(source, sampler, Request([], None, False, torch.contiguous_format), workers)
    with contextlib.closing(engine.loop()) as loop:
        batches = [batch["row"].tolist() for batch in itertools.islice(loop, 5)]
        assert sampler.is_running
    assert batches == [[0], [1, 2], [3, 4, 5], [6], [0, 1]]
    assert not sampler.is_running
    assert engine.peek()["row"].tolist() == [2]
    assert sampler.position == 9, "neither making batches ahead nor peeking may move the state"
