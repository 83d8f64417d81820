"""The first round of a call, in which the ranks find out whether their calls agree.

In a small group each rank gives every other one message:

    | header | the tensors, if they fit | the note, if it fits |

In a large group one all-reduce tells whether all the headers are equal, and they are gathered only if they are not.

The size of the first round depends only on the size of the group, so ranks that disagree still complete it.
The note holds the signature and the non-tensor leaves. It is read only if the digests differ or there are
such leaves, and takes a round of its own only if it also did not fit.
"""

import itertools
import struct
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from batchwire.batch import CPU
from batchwire.collectives.agreement import FreeSizes, Signature, parse_signature, ranks_by, require_agreement
from batchwire.collectives.channel import Channel, Gathering
from batchwire.collectives.messages import Messages, read, write
from batchwire.collectives.outputs import Output
from batchwire.collectives.structure import Node, Structure
from batchwire.collectives.transfer import ByPeer, Transfer
from batchwire.collectives.values import common, load
from batchwire.errors import MismatchError

Rounds: TypeAlias = Generator[Sequence["dist.Work"], None, Any]
"""The part of a call after the handshake.

It yields once, when it has issued all that a backend must see in order, and gives the work that it waits for next.
"""

_HEADER = struct.Struct("<16sQQQd???????9x")
_INVERSE = bytes(range(255, -1, -1))
_PAYLOAD_BYTES = 64 << 10
_NOTE_BYTES = 4 << 10


class _Headers(NamedTuple):
    """Each field of the header, for every rank."""

    digest: Sequence[bytes]
    signature_bytes: Sequence[int]
    values_bytes: Sequence[int]
    note_start: Sequence[int]  # 0 if the note did not fit
    weight: Sequence[float]
    inline: Sequence[bool]  # whether the rank's tensors are in its message
    accelerated: Sequence[bool]  # whether it has tensors on the group's accelerator
    invalid: Sequence[bool]  # whether it has an error to report, in the place of a call
    in_place: Sequence[bool]  # whether it passed out=
    blocks: Sequence[bool]  # whether it runs the whole call in its caller's thread
    lacks_device: Sequence[bool]  # as in `Channel.lacks_device`
    addressed: Sequence[bool]  # whether it has a signature for each receiver


class Call(NamedTuple):
    """What one rank brings to a collective."""

    signature: Signature
    rounds: Callable[["Handshake"], Rounds]
    tensors: Sequence[torch.Tensor] = ()
    values: bytes = b""
    """The leaves that are not tensors, from `values.dump`."""
    weight: float = 1.0
    out: Output | None = None
    free_sizes: FreeSizes = FreeSizes()
    needs_metadata: bool = False
    """Whether this rank must read the others' headers even with `check=False`."""
    announces: bool = False
    """Whether another rank might read the headers even with `check=False`, so that this rank must send one."""
    differentiable: bool = False

    def carrying(
        self, tensors: Sequence[torch.Tensor], values: bytes, weight: float = 1.0, out: Output | None = None
    ) -> "Call":
        """Returns this call, which was planned and cached without data, with its data."""
        return Call(self.signature, self.rounds, tensors, values, weight, out, *self[6:])


class Handshake:
    """Starts the first round when it is made. After `agree()`, it knows what every rank brought."""

    def __init__(self, channel: Channel, call: Call, check: bool, may_block: bool) -> None:
        self.channel, self.call, self.check = channel, call, check
        self._tag = channel.begin()
        structure = call.signature.structure
        self._devices = structure.devices if structure else set()
        self.device = self._header_device = CPU
        """The device on which the backend wants the tensors."""
        self._accelerated = self._lacks_device = False
        if channel.accelerator:
            self._accelerated = channel.accelerates(self._devices)
            self._lacks_device = channel.lacks_device(self._devices)
            self.device = channel.device(self._accelerated, self._devices)
            self._header_device = channel.device(False, self._devices)
        self.structures: tuple[Structure | None, ...] = (structure,) * channel.size
        self.uniform = True
        """Whether every rank brought the same structure, but for key order and devices."""
        self.weights: Sequence[float] = (call.weight,) * channel.size
        self.in_place = call.out is not None
        """Whether some rank passed `out=`, as far as this rank has read the headers."""
        self.all_block = may_block and check and channel.direct
        """Whether every rank is known to run the whole call in its caller's thread."""
        self.inline = False
        """Whether the tensors travelled in the messages."""
        self._values = [call.values] * channel.size
        self._reads_headers = check or call.needs_metadata or structure is None or bool(structure.values)
        self._header = b""
        self._texts: list[bytes] = []
        self._messages: Messages | None = None
        self.works: list[dist.Work] = []
        """What is still open of the first round."""
        if channel.size == 1:
            self._reads_headers = False
        elif channel.small:
            self._send(structure, may_block)
        elif self._reads_headers or call.announces:
            self._reads_headers = True
            self._vote()

    def agree(self) -> None:
        """Waits for the headers, and raises if the ranks' calls differ."""
        raw = self._read_headers() if self._reads_headers else b""
        if raw:
            self._reconcile(_Headers(*zip(*_HEADER.iter_unpack(raw), strict=True)))
        elif self._lacks_device and not self.call.signature.error:
            self._require_devices([self.channel.ranks[self.channel.rank]])

    def structure(self, rank: int) -> Structure:
        structure = self.structures[rank]
        assert structure is not None, "only the receivers of a broadcast or scatter lack a structure"
        return structure

    def values(self, rank: int) -> list[np.ndarray]:
        """Returns a rank's leaves that are not tensors, still encoded."""
        return load(self._values[rank])

    def common_value(self, node: Node, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return common(self.call.signature.operation, self.channel.ranks, node, arrays)

    def messages(self) -> Messages:
        """Waits for every rank's message. The buffers belong to this call until `close()`."""
        assert self._messages is not None
        while self.works:
            self.works.pop().wait()
        return self._messages

    def close(self) -> None:
        """Waits for the messages, and leaves their buffers for a later call."""
        if self._messages is not None:
            self.messages().release(self.channel)
            self._messages = None

    def transfer(self, sends: ByPeer, receives: ByPeer, *, cut: bool = True) -> Transfer:
        """Starts sends and receives under this call's tag."""
        return Transfer(self.channel.group, self._tag, sends, receives, cut)

    def _send(self, structure: Structure | None, may_block: bool) -> None:
        """Starts the first round of a small group."""
        call = self.call
        start = _HEADER.size if self._reads_headers or call.announces else 0
        nbytes = structure.bundle.nbytes if structure else 0
        device = self._header_device if start else self.device
        self.inline = nbytes <= _PAYLOAD_BYTES and device == self.device and start + nbytes > 0
        if not start and not self.inline:
            return
        bundle = structure.bundle if structure and self.inline else None
        used = start + nbytes if self.inline else start
        size = start + _PAYLOAD_BYTES + _NOTE_BYTES if start else nbytes
        messages = self._messages = Messages.take(self.channel, device, size, start, bundle)
        if bundle and call.tensors:
            tensors = call.tensors if self._devices == {device} else [tensor.to(device) for tensor in call.tensors]
            bundle.fill(messages.local_blocks, tensors)
        if start:
            note = call.signature.text + call.values
            fits = used + len(note) <= size
            messages.write(0, self._make_header(used if fits else 0))
            if fits:
                messages.write(used, note)
                used += len(note)
            else:
                self._reads_headers = True  # a rank that asks for the note expects every rank in that round
        self.works = messages.exchange(self.channel, self._tag, used, may_block)

    def _vote(self) -> None:
        """Starts the first round of a large group.

        A byte is the same on every rank if, on this rank, both it and its inverse are the largest.
        """
        signature = self.call.signature
        if signature.structure and signature.structure.has_edges:
            # If each rank heard the edges of all pieces, its notes would grow with the square of the ranks.
            texts = list(map(signature.text_for, range(self.channel.size)))
            longest = max(map(len, texts))
            self._texts = [text.ljust(longest) for text in texts]
        header = self._make_header(0)
        self._ballot = header + header.translate(_INVERSE)
        self._largest = torch.empty(len(self._ballot), dtype=torch.uint8, device=self._header_device)
        write(self._largest, self._ballot)
        self.works = [self.channel.all_reduce(self._largest, dist.ReduceOp.MAX)]

    def _make_header(self, note_start: int) -> bytes:
        call, signature = self.call, self.call.signature
        sizes = len(self._texts[0] if self._texts else signature.text), len(call.values), note_start
        flags = self.inline, self._accelerated, bool(signature.error), self.in_place, self.all_block
        self._header = _HEADER.pack(
            signature.digest, *sizes, call.weight, *flags, self._lacks_device, bool(self._texts)
        )
        return self._header

    def _read_headers(self) -> bytes:
        """Returns every rank's header, or nothing if they are all like this rank's and no note is needed."""
        size = self.channel.size
        if self.channel.small:
            raw = self.messages().read(_HEADER.size).tobytes()
            return raw if self.call.values or raw != self._header * size else b""
        self.works.pop().wait()
        if read(self._largest).tobytes() != self._ballot:
            return self._gather(self._header, [_HEADER.size] * size)[0]
        return self._header * size if self.call.values else b""

    def _reconcile(self, headers: _Headers) -> None:
        """Takes over what the other ranks' headers say, and compares the notes if the digests call for it."""
        if all(headers.invalid):
            return  # each rank raises its own error
        self.inline, self.in_place, self.weights = all(headers.inline), any(headers.in_place), headers.weight
        self.all_block = all(headers.blocks)
        self.uniform = len(set(headers.digest)) == 1
        if not self.uniform or any(headers.values_bytes):
            self._compare(headers)
        if not self._accelerated and any(headers.accelerated):
            self.device = self.channel.device(True, self._devices)
        if any(headers.lacks_device):
            self._require_devices(np.compress(headers.lacks_device, self.channel.ranks).tolist())

    def _require_devices(self, lacking: list[int]) -> None:
        if self.device != CPU:
            (ranks,) = ranks_by((rank, "") for rank in lacking).values()
            raise MismatchError(f"{self.call.signature.operation}: {self.channel.missing_device(ranks)}")

    def _compare(self, headers: _Headers) -> None:
        """Reads the ranks' values and structures from their notes, and raises if the calls do not agree."""
        local, notes = self.call.signature, self._notes(headers)
        self._values = [note[length:] for note, length in zip(notes, headers.signature_bytes, strict=True)]
        if not self.uniform:
            described = zip(headers.digest, notes, headers.signature_bytes, strict=True)
            signatures = [
                local if digest == local.digest else parse_signature(note[:n]) for digest, note, n in described
            ]
            require_agreement(signatures, self.channel.ranks, self.call.free_sizes)
            self.structures = tuple([signature.structure for signature in signatures])

    def _notes(self, headers: _Headers) -> list[bytes]:
        """Returns each rank's note. If one did not fit in its message, they are all exchanged now."""
        sizes = [text + values for text, values in zip(headers.signature_bytes, headers.values_bytes, strict=True)]
        local, rank = self.call.signature.text + self.call.values, self.channel.rank
        if all(headers.note_start):
            rows = self.messages().read(max(headers.note_start) + max(sizes))
            return [row[at : at + n].tobytes() for row, at, n in zip(rows, headers.note_start, sizes, strict=True)]
        if not self.channel.direct:
            data, starts = self._deal_notes(sizes) if any(headers.addressed) else self._gather(local, sizes)
            return [data[at : at + n] for at, n in zip(starts, sizes, strict=False)]
        notes = torch.empty(sum(sizes), dtype=torch.uint8, device=CPU).split_with_sizes(sizes)
        write(notes[rank], local)
        receives = {peer: [note] for peer, note in enumerate(notes) if peer != rank}
        self.transfer(dict.fromkeys(receives, notes[rank : rank + 1]), receives).wait()
        return [read(note).tobytes() for note in notes]

    def _gather(self, local: bytes, sizes: Sequence[int]) -> tuple[bytes, list[int]]:
        """Returns the bytes of all ranks, and where those of each rank start."""
        gathering = Gathering(self.channel, self._header_device, sizes)
        write(gathering.local, local)
        gathering.start().wait()
        return read(gathering.buffer).tobytes(), gathering.starts

    def _deal_notes(self, sizes: list[int]) -> tuple[bytes, list[int]]:
        """Returns the notes that all ranks have for this one, and where each starts."""
        channel, call = self.channel, self.call
        data = b"".join([text + call.values for text in self._texts or [call.signature.text] * channel.size])
        outgoing = torch.empty(len(data), dtype=torch.uint8, device=self._header_device)
        incoming = outgoing.new_empty(sum(sizes))
        write(outgoing, data)
        channel.all_to_all(incoming, outgoing, sizes, [sizes[channel.rank]] * channel.size).wait()
        return read(incoming).tobytes(), [0, *itertools.accumulate(sizes)]
