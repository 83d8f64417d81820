"""Finds the process group behind the `group=` of a collective or a write, or behind the `shard=` of a loader."""

from typing import Any, Protocol, TypeAlias

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_WIDE_MESH = 'group is a {ndim}-D DeviceMesh; pass one dimension, such as mesh["dp"]'
_NOT_A_MEMBER = "rank {rank} is not in the group; make the call only on the group's ranks"


class Fabric(Protocol):
    @property
    def world_size(self) -> int: ...


GroupLike: TypeAlias = "dist.ProcessGroup | DeviceMesh | Fabric | None"


def process_group(group: Any) -> "dist.ProcessGroup | None":
    """Returns the live group for a `GroupLike`, where `None` means all ranks. A lone process gets `None`."""
    running = dist.is_available() and dist.is_initialized()
    if group is None:
        return dist.group.WORLD if running else None
    if running and isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, DeviceMesh):
        return group_in(group, ValueError, _WIDE_MESH)
    if any(cls.__name__ == "Fabric" and cls.__module__.startswith("lightning") for cls in type(group).__mro__):
        if group.world_size > 1 and not running:
            raise ValueError("group is a Fabric with no process group; call fabric.launch() first")
        return dist.group.WORLD if group.world_size > 1 else None
    if running and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(_NOT_A_MEMBER.format(rank=dist.get_rank()))
    raise TypeError(f"group must be a live process group, a 1-D DeviceMesh or a Fabric, not {group!r}")


def group_in(value: Any, error: type[Exception], wide_mesh: str) -> "dist.ProcessGroup | None":
    """Returns the group that `value` is, or that it gives this rank if it is a mesh. Any other value gives `None`.

    A mesh raises `error` if this rank is not in it, or, with the message `wide_mesh`, if it has several dimensions.
    """
    if not isinstance(value, DeviceMesh):
        return value if dist.is_available() and isinstance(value, dist.ProcessGroup) else None
    if value.ndim != 1:
        raise error(wide_mesh.format(ndim=value.ndim))
    if value.get_coordinate() is None:
        raise error(_NOT_A_MEMBER.format(rank=dist.get_rank()))
    return value.get_group()
