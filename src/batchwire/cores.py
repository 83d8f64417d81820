"""How many cores this process should use, given its container and the other ranks on its machine."""

import contextlib
import math
import os
from pathlib import Path, PurePosixPath

import torch
import torch.distributed as dist

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def share_of_cores() -> int:
    """This rank's share of the cores that its launcher may use, and of its container's quota."""
    ranks, allowed = _ranks_on_this_machine(), _affinity(0)
    # A launcher may pin each rank to cores of its own, or leave them all on the same ones. So divide the launcher's.
    share = len(allowed | _affinity(os.getppid())) // ranks
    if ranks == _count_in("SLURM_NTASKS_PER_NODE"):  # Each rank is a task, whose parent may be a pinned script.
        share = _count_in("SLURM_CPUS_PER_TASK") or share
    return max(1, int(min(share, len(allowed), _quota() / ranks)))


def _ranks_on_this_machine() -> int:
    for variable in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if ranks := _count_in(variable):
            return ranks
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    return min(dist.get_world_size(), torch.cuda.device_count() or dist.get_world_size())


def _count_in(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _affinity(process: int) -> set[int]:
    with contextlib.suppress(AttributeError, OSError):  # macOS and Windows do not tell, and a parent may have ended.
        return os.sched_getaffinity(process)
    return set(range(os.cpu_count() or 1))


def _quota() -> float:
    """The cores' worth of time that the strictest of this process's control groups allows, rounded up."""
    quotas = [math.inf]
    for folder in _control_groups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, and v1.
            with contextlib.suppress(OSError, ValueError):  # No such file, or the quota "max".
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas.append(math.ceil(quota / period) if quota > 0 else math.inf)
    return min(quotas)


def _control_groups() -> list[Path]:
    """The folders of its own groups and of those above them. In a container, only the topmost may exist."""
    folders = [_CGROUPS, _CGROUPS / "cpu"]
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
                folders += [_CGROUPS / controllers / level for level in (group, *group.parents)]
    return folders
