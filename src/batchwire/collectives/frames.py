"""The buffers of a call's first round, and their exchange.

A small call's cost is mostly its torch calls, so buffers on the CPU are kept, with their views, for the next call
of the same schema.
"""

import functools

import torch
import torch.distributed as dist

from batchwire.batch import CPU
from batchwire.collectives.channel import Channel
from batchwire.collectives.packing import Packing

_KEPT = 16
_DIRECT_RANKS = 8


class Frames:
    """One frame of `nbytes` for each rank, in which the tensors begin at `start`."""

    @classmethod
    def take(cls, channel: Channel, device: torch.device, nbytes: int, start: int, packing: Packing | None) -> "Frames":
        key = (device, nbytes, start, packing)
        kept: Frames | None = channel.spare.pop(key, None)
        return kept or cls(channel, *key)

    def __init__(
        self, channel: Channel, device: torch.device, nbytes: int, start: int, packing: Packing | None
    ) -> None:
        self._key, self._rank = (device, nbytes, start, packing), channel.rank
        self.device, self.nbytes = device, nbytes
        with torch.inference_mode(False), torch.no_grad():  # Later calls may be in another mode.
            self.rows = torch.zeros((channel.size, nbytes), dtype=torch.uint8, device=device)
            self._each = self.rows.unbind()
            self.payloads = self.rows[:, start:]
            self.blocks = [run.block(self.payloads) for run in packing.runs] if packing else []
            """For each run of the packing, `[size, members, *shape]`."""
            self.own_blocks = [block[channel.rank] for block in self.blocks]
        self._host = self.rows.numpy() if device == CPU else None

    @functools.cached_property
    def blocks_by_rank(self) -> list[tuple[torch.Tensor, ...]]:
        return [block.unbind() for block in self.blocks]

    def write(self, at: int, data: bytes) -> None:
        """Into this rank's frame."""
        if self._host is not None:
            self._host[self._rank].data[at : at + len(data)] = data
        else:
            source = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            self._each[self._rank][at : at + len(data)].copy_(source, non_blocking=True)

    def read(self, index: tuple[int | slice, slice]) -> bytes:
        """The one place where the host waits for data on a device."""
        return (self.rows[index].cpu().numpy() if self._host is None else self._host[index]).tobytes()

    def exchange(self, channel: Channel, used: int, may_block: bool) -> list["dist.Work"]:
        """Starts to give every rank the first `used` bytes, or more, of this rank's frame."""
        group, own, tag = channel.group, self._each[self._rank], channel.tag
        if group is None or not channel.tagged or channel.size > _DIRECT_RANKS:
            return [channel.all_gather(self.rows.view(-1), own)]
        # Unlike an all-gather, messages need no other thread, and can leave out the unused bytes. The length is the
        # sender's choice alone, and a whole frame suits every transport, so the ranks need not agree on it.
        message, works = [own[:used] if channel.allows_short_messages else own], []
        for peer in range(channel.size):
            if peer != self._rank:
                works.append(group.recv([self._each[peer]], peer, tag))
                # The higher rank speaks first. When two ranks that share cores write at once, each one's gloo
                # thread can spin for a whole time slice, on a lock whose holder the other has displaced.
                if may_block and peer > self._rank:
                    works.pop().wait()
                works.append(group.send(message, peer, tag))
        return works

    def release(self, channel: Channel) -> None:
        """Once the exchange is done, and nothing refers to the buffers."""
        if self._host is not None:
            if len(channel.spare) >= _KEPT:
                channel.spare.clear()
            channel.spare[self._key] = self
