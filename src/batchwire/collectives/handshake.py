"""The first round of a call: one message from each rank.

    | header | the tensors, if they fit | the note, if it fits |

The message's size depends only on the size of the group, so ranks that disagree still complete this round.
The note holds the signature and the non-tensor leaves. It is read only if the digests differ or there are
such leaves, and takes a round of its own only if it also did not fit.
"""

import functools
import struct
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from batchwire.batch import CPU
from batchwire.collectives.agreement import FreeSizes, Signature, parse_signature, require_agreement
from batchwire.collectives.bundle import Bundle
from batchwire.collectives.channel import Channel
from batchwire.collectives.structure import Node, Structure
from batchwire.collectives.transfer import ByPeer, Transfer
from batchwire.collectives.values import common, load

if TYPE_CHECKING:
    from batchwire.collectives.delivery import Delivery

Rounds: TypeAlias = Generator[None, None, Any]
"""The part of a call after the handshake. It yields once, when it has issued all that a backend must see in order."""

_HEADER = struct.Struct("<16sQQQd???13x")
_NOTE_BYTES = 4 << 10
_SPARE_BUFFERS = 16
_DIRECT_RANKS = 8  # Larger groups exchange their messages through an all-gather.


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
    rounds: Callable[["Handshake", "Delivery"], Rounds]
    tensors: Sequence[torch.Tensor] = ()
    values: bytes = b""
    """The leaves that are not tensors, from `values.dump`."""
    weight: float = 1.0
    free_sizes: FreeSizes = FreeSizes()
    needs_metadata: bool = False
    """Whether this rank must read the others' headers even with `check=False`."""
    announces: bool = False
    """Whether another rank might read the headers even with `check=False`, so that this rank must send one."""
    differentiable: bool = False

    def carrying(self, tensors: Sequence[torch.Tensor], values: bytes, weight: float = 1.0) -> "Call":
        """Returns this call, which was planned and cached without data, with its data."""
        return Call(self.signature, self.rounds, tensors, values, weight, *self[5:])


def payload_capacity(size: int) -> int:
    """How many bytes of tensors fit in a message. Each rank receives every message, so large groups get fewer."""
    return max(1 << 10, min(64 << 10, (512 << 10) // size // 16 * 16))


class Messages:
    """The buffers of a handshake: a message of `nbytes` for each rank, in which the tensors begin at `start`.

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

    @functools.cached_property
    def blocks_by_rank(self) -> list[tuple[torch.Tensor, ...]]:
        return [block.unbind() for block in self.blocks]

    def write(self, at: int, data: bytes) -> None:
        """Writes into this rank's message."""
        if self._host is not None:
            self._host[self._rank].data[at : at + len(data)] = data
        else:
            source = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            self._each[self._rank][at : at + len(data)].copy_(source, non_blocking=True)

    def read(self, index: tuple[int | slice, slice]) -> bytes:
        """Copies bytes out of the messages. This is the one place where the host waits for data on a device."""
        return (self.rows[index].cpu().numpy() if self._host is None else self._host[index]).tobytes()

    def exchange(self, channel: Channel, used: int, may_block: bool) -> list["dist.Work"]:
        """Starts to give every rank the first `used` bytes, or more, of this rank's message."""
        group, local, tag = channel.group, self._each[self._rank], channel.tag
        if group is None or not channel.tagged or channel.size > _DIRECT_RANKS:
            return [channel.all_gather(self.rows.view(-1), local)]
        # Unlike an all-gather, sends need no other thread, and can leave out the unused bytes. The length is the
        # sender's choice alone, and a whole message suits every transport, so the ranks need not agree on it.
        sent, works = [local[:used] if channel.allows_short_messages else local], []
        for peer in range(channel.size):
            if peer != self._rank:
                works.append(group.recv([self._each[peer]], peer, tag))
                # The higher rank speaks first. When two ranks that share cores write at once, each one's gloo
                # thread can spin for a whole time slice, on a lock whose holder the other has displaced.
                if may_block and peer > self._rank:
                    works.pop().wait()
                works.append(group.send(sent, peer, tag))
        return works

    def release(self, channel: Channel) -> None:
        """Leaves the buffers for a later call. The exchange must be done, and nothing may refer to them."""
        if self._host is not None:
            if len(channel.spare) >= _SPARE_BUFFERS:
                channel.spare.clear()
            channel.spare[self._key] = self


class Handshake:
    """Sends this rank's message when it is made. After `agree()`, it knows what every rank brought."""

    def __init__(self, channel: Channel, call: Call, check: bool, may_block: bool) -> None:
        self.channel, self.call, self.check = channel, call, check
        structure = call.signature.structure
        self._devices = structure.devices if structure else set()
        self._accelerated = channel.accelerates(self._devices)
        self.device = channel.device(self._accelerated, self._devices)
        """The device on which the backend wants the tensors."""
        self.structures: tuple[Structure | None, ...] = (structure,) * channel.size
        self.weights = [call.weight] * channel.size
        self._values = [call.values] * channel.size
        self._reads_headers = check or call.needs_metadata or structure is None or bool(structure.values)
        self._payload_start = _HEADER.size if self._reads_headers or call.announces else 0
        self._messages: Messages | None = None
        self._works: list[dist.Work] = []
        self.inline = False
        """Whether the tensors travelled in the messages."""
        if channel.size == 1:
            self._reads_headers = False
        else:
            self._send(structure, may_block)

    def agree(self) -> None:
        """Waits for the headers, and raises if the ranks' calls differ."""
        if self._reads_headers:
            raw = self.messages().read((slice(None), slice(_HEADER.size)))
            if self.call.values or raw != raw[: _HEADER.size] * self.channel.size:
                self._reconcile([_Header(*fields) for fields in _HEADER.iter_unpack(raw)])
        if not self.inline and self.channel.size > 1 and not self.call.signature.error:
            self.channel.connect(self.device)

    def structure(self, rank: int) -> Structure:
        structure = self.structures[rank]
        assert structure is not None, "only the receivers of a broadcast or scatter lack a structure"
        return structure

    def values(self, rank: int) -> list[np.ndarray]:
        return load(self._values[rank])

    def common_value(self, node: Node, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return common(self.call.signature.operation, self.channel.ranks, node, arrays)

    def messages(self) -> Messages:
        """Waits for every rank's message. The buffers belong to this call until `close()`."""
        assert self._messages is not None
        self._wait()
        return self._messages

    def close(self) -> None:
        """Waits for the messages, and leaves their buffers for a later call."""
        self._wait()
        if self._messages is not None:
            self._messages.release(self.channel)
            self._messages = None

    def _wait(self) -> None:
        while self._works:
            self._works.pop().wait()

    def transfer(self, sends: ByPeer, receives: ByPeer) -> Transfer:
        return Transfer(self.channel, self.device, sends, receives)

    def _send(self, structure: Structure | None, may_block: bool) -> None:
        capacity = payload_capacity(self.channel.size)
        nbytes = structure.bundle.nbytes if structure else 0
        device = self.channel.device(False, self._devices) if self._payload_start else self.device
        self.inline = nbytes <= capacity and device == self.device
        if not self._payload_start and not (self.inline and nbytes):
            self.inline = False
            return
        bundle = structure.bundle if structure and self.inline else None
        used = self._payload_start + (nbytes if self.inline else 0)
        size = self._payload_start + capacity + _NOTE_BYTES if self._payload_start else nbytes
        messages = self._messages = Messages.take(self.channel, device, size, self._payload_start, bundle)
        tensors = self.call.tensors
        if bundle and tensors:
            if self._devices != {device}:
                tensors = [tensor.to(device) for tensor in tensors]
            bundle.fill(messages.local_blocks, tensors)
        if self._payload_start:
            used = self._describe(messages, used)
        self._works = messages.exchange(self.channel, used, may_block)

    def _describe(self, messages: Messages, start: int) -> int:
        """Writes the header, and the note at `start` if it fits. Returns how many bytes of the message are in use."""
        call, text = self.call, self.call.signature.text
        stop = start + len(text) + len(call.values)
        if stop <= messages.nbytes:
            messages.write(start, text + call.values)
        else:
            start, stop = 0, start
            self._reads_headers = True  # a rank that asks for the note expects every rank in that round
        flags = self.inline, self._accelerated, bool(call.signature.error)
        messages.write(0, _HEADER.pack(call.signature.digest, len(text), len(call.values), start, call.weight, *flags))
        return stop

    def _reconcile(self, headers: list[_Header]) -> None:
        """Takes over what the other ranks' headers say, and compares the notes if the digests call for it."""
        if all(header.invalid for header in headers):
            return  # each rank raises its own error
        self.inline = all(header.inline for header in headers)
        self.weights = [header.weight for header in headers]
        if not self._accelerated and any(header.accelerated for header in headers):
            self.device = self.channel.device(True, self._devices)
        if any(header.digest != headers[0].digest or header.values_bytes for header in headers):
            self._compare(headers)

    def _compare(self, headers: list[_Header]) -> None:
        local = self.call.signature
        signatures = []
        for rank, (header, note) in enumerate(zip(headers, self._notes(headers), strict=True)):
            text, self._values[rank] = note[: header.signature_bytes], note[header.signature_bytes :]
            signatures.append(local if header.digest == local.digest else parse_signature(text))
        require_agreement(tuple(signatures), self.channel.ranks, self.call.free_sizes)
        self.structures = tuple(signature.structure for signature in signatures)

    def _notes(self, headers: list[_Header]) -> list[bytes]:
        """Returns each rank's note. Those that did not fit in their messages are exchanged now."""
        rank, messages = self.channel.rank, self.messages()
        notes, receives, sends = {}, {}, {}
        for peer, header in enumerate(headers):
            nbytes = header.signature_bytes + header.values_bytes
            if header.note_start:
                notes[peer] = messages.read((peer, slice(header.note_start, header.note_start + nbytes)))
            elif peer == rank:
                notes[peer] = self.call.signature.text + self.call.values
                note = [torch.frombuffer(bytearray(notes[peer]), dtype=torch.uint8)]
                sends = {other: note for other in range(len(headers)) if other != rank}
            else:
                receives[peer] = [torch.empty(nbytes, dtype=torch.uint8, device=CPU)]
        if sends or receives:
            Transfer(self.channel, messages.device, sends, receives).wait()
        notes.update((peer, buffer.numpy().tobytes()) for peer, (buffer,) in receives.items())
        return [notes[peer] for peer in range(len(headers))]
