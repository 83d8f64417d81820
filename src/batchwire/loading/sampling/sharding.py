"""Which positions of an epoch's order go to which rank."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from batchwire.collectives.groups import group_in, process_group
from batchwire.errors import PlanError
from batchwire.loading.sampling.protocol import WorkItem
from batchwire.native.jit import Ints

MOST_RANKS = 1 << 24
"""A saved state that names more is damaged."""


class Shard(NamedTuple):
    rank: int
    world_size: int


class Sharding:
    """A loader's `shard` argument. It is looked up at each use, since a process group may be made after the loader."""

    def __init__(self, argument: Any) -> None:
        self._argument = argument
        self.is_auto = isinstance(argument, str) and argument == "auto"

    def group(self) -> "dist.ProcessGroup | None":
        """Returns the process group whose ranks must agree on the data, if there is one."""
        if self.is_auto:
            return process_group(None)
        wide_mesh = 'shard is a mesh of several dimensions. Pass the data-parallel one, such as mesh["dp"]'
        return group_in(self._argument, PlanError, wide_mesh)

    def shard(self) -> Shard:
        """Returns whose share of the data this process loads."""
        group = self.group()
        if group is not None:
            return Shard(group.rank(), group.size())
        if self._argument is None or self.is_auto:
            return Shard(0, 1)
        try:
            rank, world_size = map(operator.index, self._argument)
        except (TypeError, ValueError):
            raise PlanError(
                'shard must be "auto", None, (rank, world_size), a mesh, or a process group that this rank is in, '
                f"not {self._argument!r}"
            ) from None
        if not 0 <= rank < world_size:
            raise PlanError(f"shard=({rank}, {world_size}): the rank must be from 0 to world_size - 1")
        return Shard(rank, world_size)


@dataclass(frozen=True)
class Schedule:
    """The steps of an epoch of `length` positions, from `start` on.

    Each step takes the next `world_size * batch_size` positions and cuts them into one work item per rank. If
    the last step would leave a rank with nothing, it takes what it lacks from the step before.
    """

    length: int
    start: int
    batch_size: int
    drop_last: bool
    shard: Shard

    def __len__(self) -> int:
        full, left = divmod(self.length - self.start, self.step_size)
        return full + (left > 0 and not self.drop_last)

    @property
    def has_empty_batches(self) -> bool:
        return self.length - self.start < self.shard.world_size * len(self)

    @property
    def step_size(self) -> int:
        return self.shard.world_size * self.batch_size

    def __iter__(self) -> Iterator[WorkItem]:
        return self._from_step(0)

    def _from_step(self, first: int) -> Iterator[WorkItem]:
        rank, world_size = self.shard
        steps, begin = len(self), self.start + first * self.step_size
        borrows = not self.drop_last and not self.has_empty_batches
        for step in range(first, steps):
            room = self.length - (world_size if borrows and step == steps - 2 else 0)
            end = min(begin + world_size * self.batch_size, room)
            share, extra = divmod(end - begin, world_size)
            delivered = self.length if step == steps - 1 else end
            yield WorkItem(begin + rank * share + min(rank, extra), share + (rank < extra), delivered)
            begin = end

    @property
    def _plain_steps(self) -> int:
        """The number of steps before those that the tail may shorten."""
        return max(len(self) - 2, 0)

    def stops_at(self, position: int) -> bool:
        """Whether a step ends there."""
        steps, over = divmod(position - self.start, self.step_size)
        tail = (item.delivered for item in self._from_step(self._plain_steps))
        return (0 < steps <= self._plain_steps and not over) or position in tail

    def taken(self, position: int) -> Ints:
        """Counts the samples that each rank has had once a step has ended at `position`."""
        world_size = self.shard.world_size
        steps = min((position - self.start) // self.step_size, self._plain_steps)
        counts, begin = np.full(world_size, steps * self.batch_size), self.start + steps * self.step_size
        for item in self._from_step(self._plain_steps):
            if item.delivered <= position:
                share, extra = divmod(min(item.delivered - begin, self.step_size), world_size)
                counts += share + (np.arange(world_size) < extra)
                begin = item.delivered
        return counts

    def outline(self) -> Ints:
        """Returns the first position and the count of earlier samples, for this rank's first item and its last two."""
        rows, count = [(item.first, 0) for item in itertools.islice(self, 1)], self._plain_steps * self.batch_size
        for item in self._from_step(self._plain_steps):
            rows.append((item.first, count))
            count += item.size
        return np.array(rows, np.int64).reshape(-1, 2)
