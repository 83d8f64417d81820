"""Sends tensors point to point, straight into their place where their memory allows."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist

from batchwire.collectives.bundle import Bundle
from batchwire.collectives.channel import Channel

SMALL_BYTES = 64 << 10
"""Under this size, copying a tensor into a shared message costs less than a message of its own."""

_MESSAGE_BYTES = 2 << 20
_WAVES_IN_FLIGHT = 2

_Message: TypeAlias = list[torch.Tensor]
_Staged: TypeAlias = list[tuple[torch.Tensor, _Message]]
ByPeer: TypeAlias = Mapping[int, Sequence[torch.Tensor]]


class Transfer:
    """Messages in flight. Both ends of a pair must list tensors of the same dtypes and shapes.

    On gloo, wave n holds the nth message of each pair, and few waves are open at once, which bounds the
    memory for staging. Other backends match by order, so there the constructor issues everything.
    """

    def __init__(self, channel: Channel, device: torch.device, sends: ByPeer, receives: ByPeer) -> None:
        self._channel, self._device = channel, device
        # Peers that get the same list share its messages, which are then staged once.
        distinct = {id(tensors): tensors for tensors in sends.values()}
        messages = {key: self._messages(tensors) for key, tensors in distinct.items()}
        self._sends = {peer: messages[id(tensors)] for peer, tensors in sends.items()}
        self._receives = {peer: self._messages(tensors) for peer, tensors in receives.items()}
        longest = max(map(len, [*self._sends.values(), *self._receives.values()]), default=0)
        per_wave = 1 if channel.tagged else max(longest, 1)
        self._waves = (self._post(slice(start, start + per_wave)) for start in range(0, longest, per_wave))
        self._open = collections.deque(itertools.islice(self._waves, _WAVES_IN_FLIGHT))

    def wait(self) -> None:
        while self._open:
            works, _, staged = self._open.popleft()
            for work in works:
                work.wait()
            for buffer, message in staged:
                for tensor, view in zip(message, _bundle(message).views(buffer), strict=True):
                    tensor.copy_(view.to(tensor.device))
            self._open.extend(itertools.islice(self._waves, 1))

    def _messages(self, tensors: Sequence[torch.Tensor]) -> list[_Message]:
        """Cuts large tensors into several messages on gloo, and gathers small ones into shared messages."""
        messages: list[_Message] = []
        shared: _Message = []
        room = 0
        for tensor in tensors:
            if tensor.nbytes >= SMALL_BYTES:
                messages += ([part] for part in (_parts(tensor) if self._channel.tagged else [tensor]))
            elif tensor.nbytes:
                if tensor.nbytes > room:
                    shared, room = [], _MESSAGE_BYTES
                    messages.append(shared)
                shared.append(tensor)
                room -= tensor.nbytes
        return messages

    def _post(self, wave: slice) -> tuple[list["dist.Work"], list["dist.P2POp"], _Staged]:
        """Starts a wave. It returns the ops too, because they keep the buffers alive."""
        group, ranks, tag = self._channel.group, self._channel.ranks, self._channel.tag
        ops: list[dist.P2POp] = []
        staged: _Staged = []
        for peer, messages in self._receives.items():
            for message in messages[wave]:
                buffer, in_place = self._buffer(message)
                ops.append(dist.P2POp(dist.irecv, _wire(buffer, message), ranks[peer], group, tag))
                if not in_place:
                    staged.append((buffer, message))
        outgoing: dict[int, torch.Tensor] = {}
        for peer, messages in self._sends.items():
            for message in messages[wave]:
                if id(message) not in outgoing:
                    outgoing[id(message)], in_place = self._buffer(message)
                    if not in_place:
                        _bundle(message).write([t.to(self._device) for t in message], outgoing[id(message)])
                ops.append(dist.P2POp(dist.isend, _wire(outgoing[id(message)], message), ranks[peer], group, tag))
        return dist.batch_isend_irecv(ops), ops, staged

    def _buffer(self, message: _Message) -> tuple[torch.Tensor, bool]:
        """Returns the bytes for a message, and whether they are the tensor's own memory."""
        first = message[0]
        plain = first.is_contiguous() and not first.is_conj() and not first.is_neg()
        if len(message) == 1 and plain and first.device == self._device:
            return first.as_strided((first.numel(),), (1,)).view(torch.uint8), True
        return torch.empty(_bundle(message).nbytes, dtype=torch.uint8, device=self._device), False


def _bundle(message: _Message) -> Bundle:
    return Bundle((tensor.dtype, tensor.shape, "") for tensor in message)


def _wire(buffer: torch.Tensor, message: _Message) -> torch.Tensor:
    # A lone tensor may be staged at one end only, so its padding stays behind.
    return buffer[: message[0].nbytes] if len(message) == 1 else buffer


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields views that each fit in a message. They depend on the shape alone, since strides differ by rank."""
    rows = _MESSAGE_BYTES // (tensor.nbytes // len(tensor))
    if rows:
        yield from (tensor[start : start + rows] for start in range(0, len(tensor), rows))
    else:
        for row in tensor:
            yield from _parts(row)
