"""Which positions of an epoch's order go to which rank."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from batchwire.errors import PlanError
from batchwire.native.jit import Ints


class Shard(NamedTuple):
    rank: int
    world_size: int


def is_auto(shard: Any) -> bool:
    return isinstance(shard, str) and shard == "auto"


def group_of(shard: Any) -> "dist.ProcessGroup | None":
    """The process group that a loader's `shard` argument stands for right now, if any."""
    if is_auto(shard):
        return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if isinstance(shard, DeviceMesh):
        if shard.ndim != 1:
            raise PlanError('shard is a mesh of several dimensions. Pass the data-parallel one, such as mesh["dp"]')
        return shard.get_group()
    return shard if dist.is_available() and isinstance(shard, dist.ProcessGroup) else None


def resolve(shard: Any) -> Shard:
    if (group := group_of(shard)) is not None:
        return Shard(group.rank(), group.size())
    if shard is None or is_auto(shard):
        return Shard(0, 1)
    try:
        rank, world_size = map(operator.index, shard)
    except (TypeError, ValueError):
        raise PlanError(
            'shard must be "auto", None, (rank, world_size), a mesh, or a process group that this rank is in, '
            f"not {shard!r}"
        ) from None
    if not 0 <= rank < world_size:
        raise PlanError(f"shard=({rank}, {world_size}): the rank must be from 0 to world_size - 1")
    return Shard(rank, world_size)


class Slice(NamedTuple):
    """One rank's batch, as positions in the order."""

    first: int
    size: int
    delivered: int
    """The position that all ranks together have reached after this step."""


@dataclass(frozen=True)
class Schedule:
    """The steps of an epoch of `length` positions, from `start` on.

    Each step takes the next `world_size * batch_size` positions and cuts them into one slice per rank. If the
    last step would leave a rank with nothing, it takes what it lacks from the step before.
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

    def __iter__(self) -> Iterator[Slice]:
        return self._from_step(0)

    def _from_step(self, first: int) -> Iterator[Slice]:
        rank, world_size = self.shard
        steps, begin = len(self), self.start + first * self.step_size
        borrows = not self.drop_last and not self.has_empty_batches
        for step in range(first, steps):
            room = self.length - (world_size if borrows and step == steps - 2 else 0)
            end = min(begin + world_size * self.batch_size, room)
            share, extra = divmod(end - begin, world_size)
            delivered = self.length if step == steps - 1 else end
            yield Slice(begin + rank * share + min(rank, extra), share + (rank < extra), delivered)
            begin = end

    @property
    def _plain_steps(self) -> int:
        """The steps before those that the tail may shorten."""
        return max(len(self) - 2, 0)

    def stops_at(self, position: int) -> bool:
        """Whether a step ends there."""
        steps, over = divmod(position - self.start, self.step_size)
        tail = (own.delivered for own in self._from_step(self._plain_steps))
        return (0 < steps <= self._plain_steps and not over) or position in tail

    def taken(self, position: int) -> Ints:
        """How many samples each rank has had once a step has ended at `position`."""
        world_size = self.shard.world_size
        steps = min((position - self.start) // self.step_size, self._plain_steps)
        counts, begin = np.full(world_size, steps * self.batch_size), self.start + steps * self.step_size
        for own in self._from_step(self._plain_steps):
            if own.delivered <= position:
                share, extra = divmod(min(own.delivered - begin, self.step_size), world_size)
                counts += share + (np.arange(world_size) < extra)
                begin = own.delivered
        return counts

    def outline(self) -> Ints:
        """For this rank's first slice and its last two: the first position, and how many samples came before."""
        rows, count = [(own.first, 0) for own in itertools.islice(self, 1)], self._plain_steps * self.batch_size
        for own in self._from_step(self._plain_steps):
            rows.append((own.first, count))
            count += own.size
        return np.array(rows, np.int64).reshape(-1, 2)
