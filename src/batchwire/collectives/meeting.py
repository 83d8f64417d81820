"""The first round of a call: one frame from each rank.

    | header | the tensors, if they fit | the note, if it fits |

The frame's size depends only on the size of the group, so ranks that disagree still complete this round.
The note holds the signature and the non-tensor leaves. It is read only if the digests differ or there are
such leaves, and takes a round of its own only if it also did not fit.
"""

import struct
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from batchwire.batch import CPU
from batchwire.collectives.agreement import Signature, Slack, parse_signature, require_agreement
from batchwire.collectives.channel import Channel
from batchwire.collectives.frames import Frames
from batchwire.collectives.layout import Layout, Node
from batchwire.collectives.transfer import ByPeer, Transfer
from batchwire.collectives.values import common, load

Steps: TypeAlias = Generator[None, None, Any]
"""The rest of a call. It yields once, when it has issued all that a backend must see in order."""

_HEADER = struct.Struct("<16sQQQd???13x")
_NOTE_BYTES = 4 << 10


class _Header(NamedTuple):
    digest: bytes
    signature_bytes: int
    values_bytes: int
    note_start: int  # 0 if the note did not fit
    weight: float
    inline: bool
    accelerated: bool
    invalid: bool


class Call(NamedTuple):
    """What one rank brings to a collective."""

    signature: Signature
    steps: Callable[["Meeting"], Steps]
    tensors: Sequence[torch.Tensor] = ()
    values: bytes = b""
    weight: float = 1.0
    slack: Slack = Slack()
    needs_metadata: bool = False
    """Whether this rank must read the others' headers even with `check=False`."""
    announces: bool = False
    """Whether another rank might, so that a header must be sent."""
    differentiable: bool = False

    def carrying(self, tensors: Sequence[torch.Tensor], values: bytes, weight: float = 1.0) -> "Call":
        return Call(self.signature, self.steps, tensors, values, weight, *self[5:])


def payload_capacity(size: int) -> int:
    """The bytes of tensors that fit in a frame. Each rank receives every frame, so large groups get less."""
    return max(1 << 10, min(64 << 10, (512 << 10) // size // 16 * 16))


class Meeting:
    """Sends this rank's frame when it is made. After `agree()`, it knows what every rank brought."""

    def __init__(self, channel: Channel, call: Call, check: bool, may_block: bool) -> None:
        self.channel, self.call, self.check = channel, call, check
        layout = call.signature.layout
        self._devices = layout.devices if layout else set()
        self._accelerated = channel.accelerates(self._devices)
        self.device = channel.device(self._accelerated, self._devices)
        """Where the backend wants the tensors."""
        self.layouts: tuple[Layout | None, ...] = (layout,) * channel.size
        self.weights = [call.weight] * channel.size
        self._values = [call.values] * channel.size
        self._reads = check or call.needs_metadata or layout is None or bool(layout.values)
        self._start = _HEADER.size if self._reads or call.announces else 0
        self._frames: Frames | None = None
        self._works: list[torch.distributed.Work] = []
        self.inline = False
        """Whether the tensors travelled in the frames."""
        if channel.size == 1:
            self._reads = False
        else:
            self._send(layout, may_block)

    def agree(self) -> None:
        """Wait for the headers, and raise if the ranks differ."""
        if self._reads:
            raw = self.frames().read((slice(None), slice(_HEADER.size)))
            if self.call.values or raw != raw[: _HEADER.size] * self.channel.size:
                self._reconcile([_Header(*fields) for fields in _HEADER.iter_unpack(raw)])
        if not self.inline and self.channel.size > 1 and not self.call.signature.error:
            self.channel.connect(self.device)

    def layout(self, rank: int) -> Layout:
        layout = self.layouts[rank]
        assert layout is not None, "only the receivers of a broadcast or scatter lack a layout"
        return layout

    def values(self, rank: int) -> list[np.ndarray]:
        return load(self._values[rank])

    def common_value(self, node: Node, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return common(self.call.signature.operation, self.channel.ranks, node, arrays)

    def frames(self) -> Frames:
        """What each rank sent. The buffers are this call's until `close()`."""
        assert self._frames is not None
        self._wait()
        return self._frames

    def close(self) -> None:
        self._wait()
        if self._frames is not None:
            self._frames.release(self.channel)
            self._frames = None

    def _wait(self) -> None:
        while self._works:
            self._works.pop().wait()

    def transfer(self, sends: ByPeer, receives: ByPeer) -> Transfer:
        return Transfer(self.channel, self.device, sends, receives)

    def _send(self, layout: Layout | None, may_block: bool) -> None:
        capacity = payload_capacity(self.channel.size)
        nbytes = layout.packing.nbytes if layout else 0
        device = self.channel.device(False, self._devices) if self._start else self.device
        self.inline = nbytes <= capacity and device == self.device
        if not self._start and not (self.inline and nbytes):
            self.inline = False
            return
        packing = layout.packing if layout and self.inline else None
        used = self._start + (nbytes if self.inline else 0)
        size = self._start + capacity + _NOTE_BYTES if self._start else nbytes
        frames = self._frames = Frames.take(self.channel, device, size, self._start, packing)
        if packing and (tensors := self.call.tensors):
            packing.fill(frames.own_blocks, tensors if self._devices == {device} else [t.to(device) for t in tensors])
        if self._start:
            used = self._describe(frames, used)
        self._works = frames.exchange(self.channel, used, may_block)

    def _describe(self, frames: Frames, start: int) -> int:
        """Writes the header, and the note at `start` if it fits. Returns the bytes of the frame now in use."""
        call, text = self.call, self.call.signature.text
        stop = start + len(text) + len(call.values)
        if stop <= frames.nbytes:
            frames.write(start, text + call.values)
        else:
            start, stop = 0, start
            self._reads = True  # a rank that asks for the note expects every rank in that round
        flags = self.inline, self._accelerated, bool(call.signature.error)
        frames.write(0, _HEADER.pack(call.signature.digest, len(text), len(call.values), start, call.weight, *flags))
        return stop

    def _reconcile(self, headers: list[_Header]) -> None:
        if all(header.invalid for header in headers):
            return  # each rank raises its own error
        self.inline = all(header.inline for header in headers)
        self.weights = [header.weight for header in headers]
        if not self._accelerated and any(header.accelerated for header in headers):
            self.device = self.channel.device(True, self._devices)
        if any(header.digest != headers[0].digest or header.values_bytes for header in headers):
            self._compare(headers)

    def _compare(self, headers: list[_Header]) -> None:
        own = self.call.signature
        signatures = []
        for rank, (header, note) in enumerate(zip(headers, self._notes(headers), strict=True)):
            text, self._values[rank] = note[: header.signature_bytes], note[header.signature_bytes :]
            signatures.append(own if header.digest == own.digest else parse_signature(text))
        require_agreement(tuple(signatures), self.channel.ranks, self.call.slack)
        self.layouts = tuple(signature.layout for signature in signatures)

    def _notes(self, headers: list[_Header]) -> list[bytes]:
        rank, frames = self.channel.rank, self.frames()
        notes, receives, sends = {}, {}, {}
        for peer, header in enumerate(headers):
            nbytes = header.signature_bytes + header.values_bytes
            if header.note_start:
                notes[peer] = frames.read((peer, slice(header.note_start, header.note_start + nbytes)))
            elif peer == rank:
                notes[peer] = self.call.signature.text + self.call.values
                own = [torch.frombuffer(bytearray(notes[peer]), dtype=torch.uint8)]
                sends = {other: own for other in range(len(headers)) if other != rank}
            else:
                receives[peer] = [torch.empty(nbytes, dtype=torch.uint8, device=CPU)]
        if sends or receives:
            Transfer(self.channel, frames.device, sends, receives).wait()
        notes.update((peer, buffer.numpy().tobytes()) for peer, (buffer,) in receives.items())
        return [notes[peer] for peer in range(len(headers))]
