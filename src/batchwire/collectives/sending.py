"""`td_send` and `td_recv`, in which two ranks take part and data goes one way.

A send is a header of fixed size, a note with the structure and the leaves that are not tensors, one bundle of the small
tensors, and then each large tensor. Each is a plain send of bytes, since NCCL may need every rank for a batch of them.
On gloo all headers have one tag, so that they arrive in order and from any rank, and each names a tag for the rest.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

from batchwire.batch import CPU
from batchwire.collectives import transfer, tree, values
from batchwire.collectives.agreement import parse_signature, signature_of
from batchwire.collectives.bundle import Bundle, as_bytes
from batchwire.collectives.channel import Channel
from batchwire.collectives.groups import GroupLike
from batchwire.collectives.handle import Handle, uncompiled
from batchwire.collectives.handshake import Rounds
from batchwire.collectives.messages import read
from batchwire.collectives.structure import Node, Structure
from batchwire.errors import MismatchError

_HEADER_TAG = 1 << 29  # The tags from here up to those of the collectives are for this module.
_SENDS = itertools.count()


@uncompiled
def td_send(td: Any, dst: int, *, group: GroupLike = None, async_op: bool = False) -> Any:
    """Send a TensorDict to one other rank, which takes it with `td_recv`. No further rank takes part.

    Args:
        td: Anything that `td_all_gather` takes. If it cannot be sent, the receiver raises too.
        dst: The global rank that receives.
        group: As for `td_all_gather`.
        async_op: Return a handle, without waiting for the receiver. Leave the input's data alone until its `wait()`.

    Returns:
        `None`, or the handle.

    Example:
        >>> td_send({"step": torch.tensor(7)}, dst=1)  # doctest: +SKIP
    """
    channel = Channel.of(group)
    peer, device, failure = _peer(channel, "dst", dst), None, None
    try:
        structure, tensors, leaves = tree.flatten(td, jagged=True)
        device = _wire_device(channel, structure.devices)
        signature, text = signature_of("td_send", (), structure), values.dump(structure, leaves)
        buffers = _outgoing(structure, [tensor.detach() for tensor in tensors], device)
    except Exception as error:
        # The receiver is on its way to this call. Raising now would leave it waiting there.
        signature, text = signature_of("td_send", (), None, f"{type(error).__name__}: {error}"), b""
        device, buffers, failure = device or channel.device(True, ()), [], error
    tag = _HEADER_TAG + 1 + next(_SENDS) % (_HEADER_TAG - 1)
    header = torch.tensor([channel.rank, tag, len(signature.text), len(text)], device=device)
    note = torch.frombuffer(bytearray(signature.text + text), dtype=torch.uint8).to(device)
    works = _post(dist.isend, channel, peer, _HEADER_TAG, [header])
    works += _post(dist.isend, channel, peer, tag, [note, *buffers])

    def rounds() -> Rounds:
        yield works
        _wait(works)
        if failure:
            raise failure
        return lambda: None

    return _Exchange.start(rounds(), channel, async_op)


@uncompiled
def td_recv(
    src: int | None = None,
    *,
    device: torch.device | str | None = None,
    return_src: bool = False,
    group: GroupLike = None,
    async_op: bool = False,
) -> Any:
    """Receive what another rank passed to `td_send`. It needs no template, and one rank's sends arrive in order.

    Args:
        src: The global rank that sends. `None` takes a send from any rank, for which the group must be gloo's alone.
        device: Where to put the tensors. By default each is on this rank's device of the type that it was sent from.
        return_src: Return `(result, src)`, with the global rank that sent it.
        group: As for `td_all_gather`.
        async_op: Return a handle whose `wait()` gives the result. Only on gloo does that return before the send begins.

    Returns:
        A new TensorDict, or whatever else was sent.

    Example:
        >>> td, sender = td_recv(return_src=True)  # doctest: +SKIP
    """
    channel, target = Channel.of(group), None if device is None else torch.empty(0, device=device).device
    if src is None and not (channel.tagged and channel.size > 1):
        raise ValueError(
            "td_recv from any rank needs a gloo group that has other ranks; pass src=, "
            'or give td_send and td_recv a group from dist.new_group(backend="gloo")'
        )
    peer, wire = None if src is None else _peer(channel, "src", src), _wire_device(channel, [target or CPU])
    header = torch.empty(4, dtype=torch.int64, device=wire)
    first = _post(dist.irecv, channel, peer, _HEADER_TAG, [header])

    def rounds() -> Rounds:
        _wait(first)
        sender, tag, signature_bytes, values_bytes = header.tolist()
        note = torch.empty(signature_bytes + values_bytes, dtype=torch.uint8, device=wire)
        _wait(_post(dist.irecv, channel, sender, tag, [note]))
        text = read(note).tobytes()
        signature = parse_signature(text[:signature_bytes])
        if signature.structure is None:
            raise MismatchError(f"td_recv: td_send is invalid on rank {channel.ranks[sender]}: {signature.error}")
        structure = _placed(signature.structure, target, wire)
        small, large, bundle = _by_size(structure)
        shared = torch.empty(bundle.nbytes, dtype=torch.uint8, device=wire)
        by_path = {node.path: torch.empty(node.shape, dtype=node.dtype, device=wire) for node in large}
        works = _post(dist.irecv, channel, sender, tag, [shared, *map(as_bytes, by_path.values())])
        yield works
        _wait(works)
        copies = bundle.copies(run.block(shared) for run in bundle.runs)
        by_path.update(zip((node.path for node in small), copies, strict=True))

        def build() -> Any:
            tensors = structure.place([by_path[path] for path in structure.tensor_paths], wire)
            leaves = map(values.leaf, structure.values, values.load(text[signature_bytes:]))
            result = tree.build(structure, tensors, leaves)
            return (result, channel.ranks[sender]) if return_src else result

        return functools.cache(build)

    # A receive from a named rank ends with that rank. One from any rank would hold up the exit until the timeout.
    return _Exchange.start(rounds(), channel, async_op, daemon=src is None)


class _Exchange(Handle):
    """Its rounds end with a function that gives the result. `wait` calls that, on the caller's device and stream."""

    @classmethod
    def start(cls, rounds: Rounds, channel: Channel, async_op: bool, daemon: bool | None = None) -> Any:
        handle = cls(rounds)
        if async_op and channel.tagged:
            handle._advance_in_thread(daemon)  # gloo completes a message only while someone waits for it.
        else:
            handle._advance(to_end=False)
        return handle if async_op else handle.wait()

    @uncompiled
    def wait(self) -> Any:
        return super().wait()()


def _peer(channel: Channel, name: str, global_rank: int) -> int:
    peer = channel.root(name, global_rank)
    if peer == channel.rank:
        raise ValueError(f"{name}={global_rank} is this rank; td_send and td_recv need two different ranks")
    return peer


def _wire_device(channel: Channel, named: Collection[torch.device]) -> torch.device:
    """Returns the device for messages. It is the accelerator if the group has one, so both ends use one backend."""
    if channel.lacks_device(named):
        raise MismatchError(channel.missing_device("this rank"))
    return channel.device(True, named)


def _by_size(structure: Structure) -> tuple[list[Node], list[Node], Bundle]:
    """Returns the small tensors, the large ones, and the bundle of the former."""
    small: list[Node] = []
    large: list[Node] = []
    for node in structure.tensors:
        (small if math.prod(node.shape) * node.dtype.itemsize < transfer.SMALL_BYTES else large).append(node)
    return small, large, Bundle((node.dtype, node.shape, "") for node in small)


def _outgoing(structure: Structure, tensors: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Returns the bytes to send: one buffer with all the small tensors, and then each large one."""
    small, large, bundle = _by_size(structure)
    by_path = dict(zip(structure.tensor_paths, tensors, strict=True))
    shared = torch.zeros(bundle.nbytes, dtype=torch.uint8, device=device)
    bundle.write([by_path[node.path] for node in small], shared)
    plain = (by_path[node.path].to(device).resolve_conj().resolve_neg().contiguous() for node in large)
    return [shared, *map(as_bytes, plain)]


def _placed(sent: Structure, target: torch.device | None, wire: torch.device) -> Structure:
    """Returns the structure with the result's devices. The one that was sent has only their types."""

    def placed(device: torch.device) -> torch.device:
        return target or (wire if device.type == wire.type else device)

    return Structure(node._replace(device=node.device and placed(node.device)) for node in sent.nodes.values())


def _post(
    start: Callable[..., Any], channel: Channel, peer: int | None, tag: int, buffers: list[torch.Tensor]
) -> list["dist.Work"]:
    """Starts a send or a receive for each buffer that is not empty. A `peer` of `None` is any rank."""
    rank = None if peer is None else channel.ranks[peer]
    return [start(buffer, rank, channel.group, tag if channel.tagged else 0) for buffer in buffers if len(buffer)]


def _wait(works: list["dist.Work"]) -> None:
    for work in works:
        work.wait()
