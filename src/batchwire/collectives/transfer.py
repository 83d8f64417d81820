"""Sends tensors point to point over gloo, straight into their place where their memory allows."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist

from batchwire.batch import CPU
from batchwire.collectives.bundle import Bundle, as_bytes, is_plain

SMALL_BYTES = 64 << 10
"""Under this size, copying a tensor into a shared message costs less than a message of its own."""

MESSAGE_BYTES = 2 << 20
_WAVES_IN_FLIGHT, _STAGED_WAVES_IN_FLIGHT = 32, 2

_Message: TypeAlias = list[torch.Tensor]
_Staged: TypeAlias = list[tuple[torch.Tensor, _Message]]
ByPeer: TypeAlias = Mapping[int, Sequence[torch.Tensor]]


class Transfer:
    """Messages in flight. Both ends of a pair must list tensors of the same dtypes and shapes.

    Wave n holds the nth message of each pair, and few waves that need staging are open at once, which bounds that
    memory. A caller that has bounded its tensors itself turns `cut` off.
    """

    def __init__(self, group: "dist.ProcessGroup | None", tag: int, sends: ByPeer, receives: ByPeer, cut: bool) -> None:
        self._group, self._tag = group, tag
        # Peers that get the same list share its messages, which are then staged once.
        distinct = {id(tensors): tensors for tensors in sends.values()}
        messages = {key: _messages(tensors, cut) for key, tensors in distinct.items()}
        self._sends = {peer: messages[id(tensors)] for peer, tensors in sends.items()}
        self._receives = {peer: _messages(tensors, cut) for peer, tensors in receives.items()}
        self._waves = iter(range(max(map(len, [*self._sends.values(), *self._receives.values()]), default=0)))
        self._open: collections.deque[tuple[list[dist.Work], _Staged, bool]] = collections.deque()
        self._staged_waves = 0
        self._top_up()

    def _top_up(self) -> None:
        while len(self._open) < _WAVES_IN_FLIGHT and self._staged_waves < _STAGED_WAVES_IN_FLIGHT:
            wave = next(self._waves, None)
            if wave is None:
                return
            self._open.append(self._post(wave))
            self._staged_waves += self._open[-1][2]

    def wait(self) -> None:
        while self._open:
            works, staged, is_staged = self._open.popleft()
            for work in works:
                work.wait()
            for buffer, message in staged:
                for tensor, view in zip(message, Bundle.of(message).views(buffer), strict=True):
                    tensor.copy_(view.to(tensor.device))
            self._staged_waves -= is_staged
            self._top_up()

    def _post(self, wave: int) -> tuple[list["dist.Work"], _Staged, bool]:
        """Returns the wave's work, the buffers to copy out of, and whether any message in it needs staging."""
        assert self._group is not None, "a lone process has no peers, and so no waves"
        works: list[dist.Work] = []
        staged: _Staged = []
        for peer, messages in self._receives.items():
            for message in messages[wave : wave + 1]:
                buffer, in_place = _buffer(message)
                works.append(self._group.recv([buffer], peer, self._tag))
                if not in_place:
                    staged.append((buffer, message))
        outgoing: dict[int, torch.Tensor] = {}
        is_staged = bool(staged)
        for peer, messages in self._sends.items():
            for message in messages[wave : wave + 1]:
                if id(message) not in outgoing:
                    outgoing[id(message)], in_place = _buffer(message)
                    if not in_place:
                        is_staged = True
                        Bundle.of(message).write(message, outgoing[id(message)])
                works.append(self._group.send([outgoing[id(message)]], peer, self._tag))
        return works, staged, is_staged


def _messages(tensors: Sequence[torch.Tensor], cut: bool) -> list[_Message]:
    """Cuts large tensors into several messages, and gathers small ones into shared messages."""
    messages: list[_Message] = []
    shared: _Message = []
    room = 0
    for tensor in tensors:
        if tensor.nbytes >= SMALL_BYTES:
            messages += ([part] for part in (_parts(tensor) if cut else [tensor]))
        elif tensor.nbytes:
            if tensor.nbytes > room:
                shared, room = [], MESSAGE_BYTES
                messages.append(shared)
            shared.append(tensor)
            room -= tensor.nbytes
    return messages


def _buffer(message: _Message) -> tuple[torch.Tensor, bool]:
    """Returns the bytes for a message, and whether they are the tensor's own memory."""
    first = message[0]
    if len(message) == 1 and first.is_cpu and is_plain(first):
        return as_bytes(first), True
    # A lone tensor may be staged at one end only, so its padding stays behind.
    nbytes = first.nbytes if len(message) == 1 else Bundle.of(message).nbytes
    return torch.empty(nbytes, dtype=torch.uint8, device=CPU), False


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields views that each fit in a message. They depend on the shape alone, since strides differ by rank."""
    if tensor.nbytes <= MESSAGE_BYTES:
        yield tensor
    else:
        rows = MESSAGE_BYTES // (tensor.nbytes // len(tensor))
        yield from tensor.split(rows) if rows else itertools.chain.from_iterable(map(_parts, tensor))
