"""A process group, as one call sees it."""

import itertools
import operator
import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from batchwire.batch import CPU
from batchwire.collectives.groups import GroupLike, process_group

_FIRST_TAG = 1 << 30  # far from the tags that programs choose


class _Facts:
    """What is remembered about a group. It holds no reference to the group, which can then be freed."""

    def __init__(self, ranks: Iterable[int], rank: int, config: str) -> None:
        self.ranks, self.rank = tuple(ranks), rank
        backends = dict(pair.split(":") for pair in config.split(","))
        self.has_cpu = "cpu" in backends
        self.tagged = set(backends.values()) == {"gloo"}
        self.allows_short_messages = sys.platform == "linux" and os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") == "TCP"
        self.accelerator = next((d for d, name in backends.items() if d != "cpu" and name != "gloo"), None)
        self.accelerator_used = False
        self.calls = itertools.count()
        self.spare: dict[object, Any] = {}


_FACTS: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Facts]" = weakref.WeakKeyDictionary()
_ALONE = _Facts([0], 0, "cpu:gloo")


class Channel:
    """The ranks of one call. `rank` and all peers count within the group; `ranks` are the global ones."""

    @classmethod
    def of(cls, group: GroupLike) -> "Channel":
        return cls(process_group(group))

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.group = group
        self._facts = facts = _ALONE if group is None else _facts_of(group)
        self.ranks, self.rank, self.size = facts.ranks, facts.rank, len(facts.ranks)
        self.tagged = facts.tagged
        """Whether messages are matched by tag (gloo), and not by the order of the calls (NCCL)."""
        self.allows_short_messages = facts.allows_short_messages
        """Whether a message may be shorter than the buffer that receives it.

        gloo's TCP transport on Linux allows that. Its libuv transport, on macOS and Windows, waits for the rest.
        """
        self.serial = next(facts.calls)
        """The number of this call on the group, the same on every rank."""
        self.tag = _FIRST_TAG + self.serial % _FIRST_TAG
        self.spare = facts.spare
        """Buffers that earlier calls have left."""

    def root(self, name: str, global_rank: int) -> int:
        """Converts the global rank in the argument `name` to a rank within the group."""
        if operator.index(global_rank) not in self.ranks:
            raise ValueError(f"{name}={global_rank} is not one of the group's global ranks, {list(self.ranks)}")
        return self.ranks.index(global_rank)

    def accelerates(self, devices: Iterable[torch.device]) -> bool:
        """Whether the group has a backend, other than gloo, for one of these devices."""
        kind = self._facts.accelerator
        return kind is not None and any(device.type == kind for device in devices)

    def device(self, accelerated: bool, leaves: Iterable[torch.device]) -> torch.device:
        """Returns the device for buffers. It prefers the CPU, since reading there does not stall a GPU."""
        kind = self._facts.accelerator
        if kind is None or (self._facts.has_cpu and not accelerated):
            return CPU
        known = (getattr(self.group, "bound_device_id", None), *sorted(leaves, key=str))
        found = next((device for device in known if device and device.type == kind), None)
        return found or torch.device(kind, torch.get_device_module(kind).current_device())

    def all_gather(self, rows: torch.Tensor, local: torch.Tensor) -> "dist.Work":
        """Starts to gather each rank's `local` bytes into the flat `rows`."""
        gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # before the rename
        self._facts.accelerator_used |= local.device != CPU
        work: dist.Work = gather(rows, local, group=self.group, async_op=True)
        return work

    def connect(self, device: torch.device) -> None:
        """Makes the group's first call on a device. NCCL needs every rank in it, and a transfer may lack some."""
        if device != CPU and not self._facts.accelerator_used:
            rows = torch.zeros(self.size, dtype=torch.uint8, device=device)
            self.all_gather(rows, rows.new_zeros(1)).wait()


def _facts_of(group: "dist.ProcessGroup") -> _Facts:
    facts = _FACTS.get(group)
    if facts is None:
        ranks = dist.get_process_group_ranks(group)
        facts = _FACTS[group] = _Facts(ranks, dist.get_rank(group), dist.get_backend_config(group))
    return facts
