"""What the samplers for rows, streams and replay buffers share."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchwire.data.source import Source
from batchwire.loading.sampling.agreement import Agreement
from batchwire.loading.sampling.cursor import Cursor, Place
from batchwire.loading.sampling.protocol import Sampler
from batchwire.loading.sampling.sharding import Schedule, Sharding


class ShardedSampler(Sampler):
    """A sampler of one rank's share of the data, with all that a loader and the frameworks ask of it."""

    source: Source
    """What the plan is made for."""
    device: torch.device | None = None
    """Where batches go if the loader is given no device."""

    def __init__(self, sharding: Sharding, largest_batch: int, drop_last: bool) -> None:
        self.sharding, self.largest_batch, self.drop_last = sharding, largest_batch, drop_last
        self.cursor = Cursor()
        self._agreement: Agreement | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_agreement": None}

    @abstractmethod
    def schedule(self) -> Schedule:
        """Returns this rank's steps of an epoch. Like `len`, it raises a `TypeError` if those are not known."""

    def samples(self) -> int:
        """Returns how many samples this rank has in a whole epoch."""
        return sum(item.size for item in self.schedule())

    def next_start(self) -> Place:
        """Returns where the next loop would start."""
        return self.cursor.upcoming(epoch_is_over=False)

    def set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(epoch)

    def _agree_with_ranks(self, start: Place, steps: int, facts: Callable[[], dict[str, Any]]) -> Iterator[None]:
        """Returns the checks to make before each step. A lone rank has none, and never works out its `facts`."""
        group = self.sharding.group()
        if group is None or group.size() == 1:
            self._agreement = None
            return itertools.repeat(None)
        if self._agreement is None or self._agreement.group is not group:
            self._agreement = Agreement(group)
        return self._agreement.begin(start, steps, facts(), self.cursor.is_placed)
