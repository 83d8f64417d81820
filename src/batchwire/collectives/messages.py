"""The buffers in which each rank of a small group gives every other one message."""

import functools

import numpy as np
import torch
import torch.distributed as dist

from batchwire.batch import CPU
from batchwire.collectives.bundle import Bundle
from batchwire.collectives.channel import Channel

_SPARE_BUFFERS = 16


class Messages:
    """A message of `nbytes` for each rank, in which the tensors begin at `start`.

    A small call's cost is mostly its torch calls, so buffers on the CPU are kept, with their views, for the next call
    of the same structure.
    """

    @classmethod
    def take(cls, channel: Channel, device: torch.device, nbytes: int, start: int, bundle: Bundle | None) -> "Messages":
        """Returns the buffers that an earlier call left, or else new ones."""
        key = (device, nbytes, start, bundle)
        kept: Messages | None = channel.spare.pop(key, None)
        return kept or cls(channel, *key)

    def __init__(self, channel: Channel, device: torch.device, nbytes: int, start: int, bundle: Bundle | None) -> None:
        self._key, self._rank = (device, nbytes, start, bundle), channel.rank
        self.device, self.nbytes = device, nbytes
        with torch.inference_mode(False), torch.no_grad():  # Later calls may be in another mode.
            self.rows = torch.zeros((channel.size, nbytes), dtype=torch.uint8, device=device)
            self._each = self.rows.unbind()
            self.payloads = self.rows[:, start:]
            self.blocks = [run.block(self.payloads) for run in bundle.runs] if bundle else []
            """A view `[ranks, members, *shape]` for each run of the bundle."""
            self.local_blocks = [block[channel.rank] for block in self.blocks]
        self._host = self.rows.numpy() if device == CPU else None
        self._sent = self._each[self._rank]

    @functools.cached_property
    def blocks_by_rank(self) -> list[tuple[torch.Tensor, ...]]:
        return [block.unbind() for block in self.blocks]

    def write(self, at: int, data: bytes) -> None:
        """Writes into this rank's message."""
        if self._host is not None:
            self._host[self._rank].data[at : at + len(data)] = data
        else:
            write(self._each[self._rank][at:], data)

    def read(self, stop: int) -> np.ndarray:
        """Returns the first bytes of every message."""
        return read(self.rows[:, :stop]) if self._host is None else self._host[:, :stop]

    def exchange(self, channel: Channel, tag: int, used: int, may_block: bool) -> list["dist.Work"]:
        """Starts to give every rank the first `used` bytes, or more, of this rank's message."""
        group, local = channel.group, self._each[self._rank]
        if group is None or not channel.direct:
            return [channel.all_gather(self.rows.view(-1), local)]
        # Unlike an all-gather, sends need no other thread, and can leave out the unused bytes. The length is the
        # sender's choice alone, and a whole message suits every transport, so the ranks need not agree on it.
        if channel.allows_short_messages and self._sent.nbytes != used:
            self._sent = local[:used]
        works = []
        for peer in range(channel.size):
            if peer != self._rank:
                works.append(group.recv([self._each[peer]], peer, tag))
                # The higher rank speaks first. When two ranks that share cores write at once, each one's gloo
                # thread can spin for a whole time slice, on a lock whose holder the other has displaced.
                if may_block and peer > self._rank:
                    works.pop().wait()
                works.append(group.send([self._sent], peer, tag))
        return works

    def release(self, channel: Channel) -> None:
        """Leaves the buffers for a later call. The exchange must be done, and nothing may refer to them."""
        if self._host is not None:
            if len(channel.spare) >= _SPARE_BUFFERS:
                channel.spare.clear()
            channel.spare[self._key] = self


def write(buffer: torch.Tensor, data: bytes) -> None:
    """Copies `data` to the start of a buffer on any device."""
    if data:
        buffer[: len(data)].copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8), non_blocking=True)


def read(buffer: torch.Tensor) -> np.ndarray:
    """Returns a buffer's bytes. This is the one place where a handshake waits for data on a device."""
    return buffer.cpu().numpy()
