"""The first round of a call: one frame from each rank.

    | header | the tensors, if they fit | the note, if it fits |

The frame's size depends only on the size of the group, so ranks that disagree still complete this round.
The note holds the signature and the non-tensor leaves. It is read only if the digests differ or there are
such leaves, and takes a round of its own only if it also did not fit.
"""

import struct
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from batchwire.collectives.agreement import Signature, Slack, parse_signature, require_agreement
from batchwire.collectives.channel import CPU, Channel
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


@dataclass
class Call:
    """What one rank brings to a collective."""

    signature: Signature
    steps: Callable[["Meeting"], Steps]
    tensors: Sequence[torch.Tensor] = ()
    values: bytes = b""
    weight: float = 1.0
    slack: Slack = Slack()  # noqa: RUF009
    needs_metadata: bool = False
    """Whether this rank must read the others' headers even with `check=False`."""
    announces: bool = False
    """Whether another rank might, so that a header must be sent."""
    differentiable: bool = False


def payload_capacity(size: int) -> int:
    """The bytes of tensors that fit in a frame. Each rank receives every frame, so large groups get less."""
    return max(1 << 10, min(64 << 10, (512 << 10) // size // 16 * 16))


class Meeting:
    """Sends this rank's frame when it is made. After `agree()`, it knows what every rank brought."""

    def __init__(self, channel: Channel, call: Call, check: bool) -> None:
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
        self._work: torch.distributed.Work | None = None
        self.inline = False
        """Whether the tensors travelled in the frames."""
        if channel.size == 1:
            self._reads = False
        else:
            self._send(layout)

    def agree(self) -> None:
        """Wait for the headers, and raise if the ranks differ."""
        if self._reads:
            headers = self._read_headers()
            if all(header.invalid for header in headers):
                return  # each rank raises its own error
            self.inline = all(header.inline for header in headers)
            self.weights = [header.weight for header in headers]
            if not self._accelerated and any(header.accelerated for header in headers):
                self.device = self.channel.device(True, self._devices)
            if any(header.digest != headers[0].digest or header.values_bytes for header in headers):
                self._compare(headers)
        if not self.inline and self.channel.size > 1:
            self.channel.connect(self.device)

    def layout(self, rank: int) -> Layout:
        layout = self.layouts[rank]
        assert layout is not None, "only the receivers of a broadcast or scatter lack a layout"
        return layout

    def values(self, rank: int) -> list[np.ndarray]:
        return load(self._values[rank])

    def common_value(self, node: Node, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return common(self.call.signature.operation, self.channel.ranks, node, arrays)

    def payloads(self) -> torch.Tensor:
        """The packed tensors of each rank, as `[size, nbytes]`, in a buffer that belongs to this call."""
        self.wait()
        return self._frames[:, self._start :]

    def wait(self) -> None:
        if self._work is not None:
            self._work.wait()
            self._work = None

    def transfer(self, sends: ByPeer, receives: ByPeer) -> Transfer:
        return Transfer(self.channel, self.device, sends, receives)

    def _send(self, layout: Layout | None) -> None:
        capacity = payload_capacity(self.channel.size)
        nbytes = layout.packing.nbytes if layout else 0
        device = self.channel.device(False, self._devices) if self._start else self.device
        self.inline = nbytes <= capacity and device == self.device
        if self._start:
            frame = self._frame(nbytes if self.inline else 0, capacity).to(device, non_blocking=True)
        elif self.inline and nbytes:
            frame = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        else:
            self.inline = False
            return
        if self.inline and layout and self.call.tensors:
            tensors = self.call.tensors
            moved = tensors if self._devices == {device} else [tensor.to(device) for tensor in tensors]
            layout.packing.pack(moved, frame[self._start :])
        self._frames, self._work = self.channel.all_gather(frame)

    def _frame(self, payload_bytes: int, capacity: int) -> torch.Tensor:
        call, text = self.call, self.call.signature.text
        frame = bytearray(_HEADER.size + capacity + _NOTE_BYTES)
        start = _HEADER.size + payload_bytes
        stop = start + len(text) + len(call.values)
        if stop <= len(frame):
            frame[start:stop] = text + call.values
        else:
            start = 0
            self._reads = True  # a rank that asks for the note expects every rank in that round
        flags = self.inline, self._accelerated, bool(call.signature.error)
        _HEADER.pack_into(frame, 0, call.signature.digest, len(text), len(call.values), start, call.weight, *flags)
        return torch.frombuffer(frame, dtype=torch.uint8)

    def _read_headers(self) -> list[_Header]:
        self.wait()
        return [_Header(*fields) for fields in _HEADER.iter_unpack(_read(self._frames[:, : _HEADER.size]))]

    def _compare(self, headers: list[_Header]) -> None:
        own = self.call.signature
        signatures = []
        for rank, (header, note) in enumerate(zip(headers, self._notes(headers), strict=True)):
            text, self._values[rank] = note[: header.signature_bytes], note[header.signature_bytes :]
            signatures.append(own if header.digest == own.digest else parse_signature(text))
        require_agreement(tuple(signatures), self.channel.ranks, self.call.slack)
        self.layouts = tuple(signature.layout for signature in signatures)

    def _notes(self, headers: list[_Header]) -> list[bytes]:
        rank, device = self.channel.rank, self._frames.device
        notes, receives, sends = [], {}, {}
        for peer, header in enumerate(headers):
            nbytes = header.signature_bytes + header.values_bytes
            if header.note_start:
                notes.append(self._frames[peer, header.note_start : header.note_start + nbytes])
            elif peer == rank:
                own = [torch.frombuffer(bytearray(self.call.signature.text + self.call.values), dtype=torch.uint8)]
                sends = {other: own for other in range(len(headers)) if other != rank}
                notes += own
            else:
                receives[peer] = [torch.empty(nbytes, dtype=torch.uint8, device=CPU)]
                notes += receives[peer]
        if sends or receives:
            Transfer(self.channel, device, sends, receives).wait()
        return [_read(note) for note in notes]


def _read(buffer: torch.Tensor) -> bytes:
    """The one place where the host waits for data on a device."""
    return buffer.cpu().numpy().tobytes()
