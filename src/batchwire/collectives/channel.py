"""A process group, as one call sees it."""

import itertools
import operator
import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from batchwire.batch import CPU
from batchwire.collectives.groups import GroupLike, process_group

_SMALL_GROUP = 8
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
        self._facts = facts = _ALONE if group is None else _FACTS.get(group) or _learn(group)
        self.ranks, self.rank, self.size = facts.ranks, facts.rank, len(facts.ranks)
        self.tagged = facts.tagged
        """Whether messages are matched by tag (gloo), and not by the order of the calls (NCCL)."""
        self.small = self.size <= _SMALL_GROUP
        """Whether the group is so small that each rank can afford a message from every other."""
        self.direct = (self.tagged and self.small) or self.size == 1
        """Whether a collective is made of sends and receives, and not of the backend's own collectives."""
        self.allows_short_messages = facts.allows_short_messages
        """Whether a message may be shorter than the buffer that receives it.

        gloo's TCP transport on Linux allows that. Its libuv transport, on macOS and Windows, waits for the rest.
        """
        self.accelerator = facts.accelerator
        """The type of device, if any, for which the group has a backend other than gloo."""
        self.serial = -1
        """After `begin`, the number of this collective on the group, which is the same on every rank."""
        self.spare = facts.spare
        """Buffers that earlier calls have left."""

    def begin(self) -> int:
        """Counts a collective, and returns the tag for its messages."""
        self.serial = next(self._facts.calls)
        return _FIRST_TAG + self.serial % _FIRST_TAG

    def root(self, name: str, global_rank: int) -> int:
        """Converts the global rank in the argument `name` to a rank within the group."""
        if operator.index(global_rank) not in self.ranks:
            raise ValueError(f"{name}={global_rank} is not one of the group's global ranks, {list(self.ranks)}")
        return self.ranks.index(global_rank)

    def accelerates(self, devices: Iterable[torch.device]) -> bool:
        """Whether the group has a backend, other than gloo, for one of these devices."""
        return any(device.type == self.accelerator for device in devices)

    def device(self, accelerated: bool, leaves: Iterable[torch.device]) -> torch.device:
        """Returns the device for buffers. It prefers the CPU, since reading there does not stall a GPU."""
        kind = self.accelerator
        if kind is None or (self._facts.has_cpu and not accelerated):
            return CPU
        if self.lacks_device(leaves):
            # On the device that it should have set, this rank can still tell the others of its mistake.
            return torch.device(kind, dist.get_node_local_rank())
        return self._named_device(leaves) or torch.device(kind, torch.get_device_module(kind).current_device())

    def lacks_device(self, leaves: Iterable[torch.device]) -> bool:
        """Whether this rank would fall back on device 0, although the launcher means another one for it."""
        if self.accelerator is None or self.size == 1 or self._named_device(leaves):
            return False
        module = torch.get_device_module(self.accelerator)
        if not 0 < dist.get_node_local_rank(fallback_rank=0) < module.device_count():
            return False
        # Asking for the current device would start CUDA, which a call on the CPU backend may never need.
        return bool((self._facts.has_cpu and not module.is_initialized()) or module.current_device() == 0)

    def missing_device(self, who: str) -> str:
        """The error message for ranks that `lacks_device` is true of."""
        return (
            f"{who} would use {self.accelerator}:0, but LOCAL_RANK names another device. "
            f"Call torch.{self.accelerator}.set_device(local_rank) first, or pass device_id= to init_process_group."
        )

    def all_gather(self, rows: torch.Tensor, local: torch.Tensor) -> "dist.Work":
        """Starts to gather each rank's `local` into the flat `rows`."""
        gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # before the rename
        work: dist.Work = gather(rows, local, group=self.group, async_op=True)
        return work

    def all_reduce(self, tensor: torch.Tensor, op: "dist.ReduceOp.RedOpType") -> "dist.Work":
        """Starts to combine the ranks' tensors in place."""
        work: dist.Work = dist.all_reduce(tensor, op, self.group, async_op=True)
        return work

    def reduce_scatter(self, piece: torch.Tensor, rows: torch.Tensor, op: "dist.ReduceOp.RedOpType") -> "dist.Work":
        """Starts to combine the ranks' flat `rows`, of which this rank gets its own in `piece`."""
        scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor  # before the rename
        work: dist.Work = scatter(piece, rows, op, group=self.group, async_op=True)
        return work

    def all_to_all(
        self, incoming: torch.Tensor, outgoing: torch.Tensor, received: list[int], sent: list[int]
    ) -> "dist.Work":
        """Starts to exchange parts of flat buffers, whose sizes are listed by rank."""
        work = dist.all_to_all_single(incoming, outgoing, received, sent, self.group, async_op=True)
        assert work is not None, "torch gives None only to a blocking call, or to a rank outside the group"
        return work

    def _named_device(self, leaves: Iterable[torch.device]) -> torch.device | None:
        known = (getattr(self.group, "bound_device_id", None), *sorted(leaves, key=str))
        return next((device for device in known if device and device.type == self.accelerator), None)


class Gathering:
    """Gives every rank the bytes of every rank, `sizes[rank]` of them, in one of the backend's collectives.

    Write this rank's bytes to `local`, and then `start`. Those of a rank arrive in `buffer`, from `starts[rank]` on.
    """

    def __init__(self, channel: Channel, device: torch.device, sizes: Sequence[int]) -> None:
        self._channel, longest = channel, max(sizes)
        # An all-gather pads every rank to the longest. A sum, to which each rank gives zeros outside its own place,
        # needs no padding, but moves each byte twice.
        self._padded = longest * channel.size <= 2 * sum(sizes)
        lengths = [longest] * channel.size if self._padded else sizes
        self.starts = [0, *itertools.accumulate(lengths)]
        allocate = torch.empty if self._padded else torch.zeros
        self.buffer = allocate(self.starts[-1], dtype=torch.uint8, device=device)
        self.local = self.buffer[self.starts[channel.rank] : self.starts[channel.rank + 1]]

    def start(self) -> "dist.Work":
        if self._padded:
            return self._channel.all_gather(self.buffer, self.local)
        return self._channel.all_reduce(self.buffer, dist.ReduceOp.SUM)


def _learn(group: "dist.ProcessGroup") -> _Facts:
    """Asks torch about a group, at the first call on it."""
    ranks = dist.get_process_group_ranks(group)
    facts = _FACTS[group] = _Facts(ranks, dist.get_rank(group), dist.get_backend_config(group))
    return facts
