"""Which positions of an epoch's order go to which rank."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from batchwire.errors import PlanError


class Shard(NamedTuple):
    rank: int
    world_size: int


def group_of(shard: Any) -> "dist.ProcessGroup | None":
    """The process group that a loader's `shard` argument stands for right now, if any."""
    if isinstance(shard, str) and shard == "auto":
        return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if isinstance(shard, DeviceMesh):
        if shard.ndim != 1:
            raise PlanError('shard is a mesh of several dimensions. Pass the data-parallel one, such as mesh["dp"]')
        return shard.get_group()
    return shard if dist.is_available() and isinstance(shard, dist.ProcessGroup) else None


def resolve(shard: Any) -> Shard:
    if (group := group_of(shard)) is not None:
        return Shard(group.rank(), group.size())
    if shard is None or (isinstance(shard, str) and shard == "auto"):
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
        full, left = divmod(self.length - self.start, self.shard.world_size * self.batch_size)
        return full + (left > 0 and not self.drop_last)

    @property
    def has_empty_batches(self) -> bool:
        return self.length - self.start < self.shard.world_size * len(self)

    def __iter__(self) -> Iterator[Slice]:
        rank, world_size = self.shard
        steps, begin = len(self), self.start
        borrows = not self.drop_last and not self.has_empty_batches
        for step in range(steps):
            room = self.length - (world_size if borrows and step == steps - 2 else 0)
            end = min(begin + world_size * self.batch_size, room)
            share, extra = divmod(end - begin, world_size)
            delivered = self.length if step == steps - 1 else end
            yield Slice(begin + rank * share + min(rank, extra), share + (rank < extra), delivered)
            begin = end
