"""In a small gloo group, large inputs go from rank to rank in sends and receives.

gloo's own collectives are made of the same messages, but need packed buffers and another thread. Here data goes
straight into its place, and values are combined in rank order.
"""

from collections.abc import Callable, Sequence

import torch

from batchwire.collectives import transfer
from batchwire.collectives.arithmetic import fold, result_structure
from batchwire.collectives.delivery import native
from batchwire.collectives.delivery.buckets import Bucket, buckets, overlapped
from batchwire.collectives.handshake import Handshake, Rounds
from batchwire.collectives.outputs import allocate
from batchwire.collectives.routes import Move, copy_all
from batchwire.collectives.shapes import Index

_BROADCAST_BUCKET_BYTES = 1 << 20, 8 << 20
"""The `small` and `limit` of `buckets`. They are high, since each message costs a round trip."""

_BROADCAST_AHEAD = 16
"""How many more buckets are under way at once, if hardly any of them needs staging memory."""


def move(handshake: Handshake, plan: Move) -> Rounds:
    return _exchange(handshake, plan) if plan.route.join or plan.route.split else _broadcast(handshake, plan)


def reduce_whole(handshake: Handshake, target: int | None) -> Rounds:
    if handshake.channel.size == 2 and target is None and handshake.in_place and handshake.all_block:
        # gloo's own is quicker in place, and two values have no order. A thread of ours must not issue it.
        return (yield from native.reduce_whole(handshake, target))
    nodes = result_structure(handshake.structure(handshake.channel.rank)).tensors
    results = allocate(nodes, handshake.call.out)
    leaves = zip((node.op for node in nodes), handshake.call.tensors, results, strict=True)
    limit = transfer.MESSAGE_BYTES * handshake.channel.size
    yield from overlapped(_reduce(handshake, each, target) for each in buckets(leaves, transfer.SMALL_BYTES, limit))
    return results


def reduce_pieces(handshake: Handshake, cuts: Callable[[int], Sequence[Index]], even: bool) -> Rounds:
    tensors, channel = handshake.call.tensors, handshake.channel
    pieces = [[tensor[cut] for tensor, cut in zip(tensors, cuts(peer), strict=True)] for peer in range(channel.size)]
    parts = yield from _collect(handshake, pieces)
    nodes = handshake.structure(channel.rank).tensors
    return [fold(each, node.op, handshake.weights) for each, node in zip(parts, nodes, strict=True)]


def _exchange(handshake: Handshake, plan: Move) -> Rounds:
    """Each sender sends straight to each receiver, and copies its piece for itself while those travel."""
    rank, local = plan.rank, list(handshake.call.tensors)
    sends = {peer: plan.cut(local, rank, peer) for peer in plan.receivers} if rank in plan.senders else {}
    tensors, receives = [], {}
    if rank in plan.receivers:
        tensors = plan.allocate()
        receives = {peer: plan.slots(tensors, peer) for peer in plan.senders}
    kept, slots = sends.pop(rank, []), receives.pop(rank, [])
    messages = handshake.transfer(sends, receives)
    copy_all(slots, kept)
    yield ()
    messages.wait()
    return tensors


def _broadcast(handshake: Handshake, plan: Move) -> Rounds:
    source, results = plan.senders[0], allocate(plan.result.tensors, handshake.call.out)
    if plan.rank == source:
        copy_all(results, list(handshake.call.tensors))
    leaves = (("", result, result) for result in results)
    parts = list(buckets(leaves, *_BROADCAST_BUCKET_BYTES))
    staged = sum(len(each.targets) > 1 or not each.targets[0].is_cpu for each in parts)
    yield from overlapped((_relay(handshake, each, source) for each in parts), _BROADCAST_AHEAD if staged <= 2 else 0)
    return results


def _relay(handshake: Handshake, bucket: Bucket, source: int) -> Rounds:
    """Passes a bucket down a binary tree, so that no rank sends more than two copies."""
    size, first = handshake.channel.size, bucket.targets[0]
    place, buffer = (handshake.channel.rank - source) % size, bucket.staging(first.dtype, first.device)
    children = [(source + child) % size for child in (2 * place + 1, 2 * place + 2) if child < size]
    if place == 0:
        bucket.pack(buffer)
    else:
        messages = handshake.transfer({}, {(source + (place - 1) // 2) % size: [buffer]}, cut=False)
        yield ()
        messages.wait()
        bucket.unpack(buffer)
        if not children:
            return
    messages = handshake.transfer(dict.fromkeys(children, (buffer,)), {}, cut=False)
    yield ()
    messages.wait()


def _reduce(handshake: Handshake, bucket: Bucket, target: int | None) -> Rounds:
    """Each rank combines one share of the bucket, and then hands that share of the result to the receivers."""
    rank, size = handshake.channel.rank, handshake.channel.size
    flat = bucket.sources[0]
    if len(bucket.sources) > 1:
        flat = bucket.pack(flat.new_empty(bucket.length))
    (parts,) = yield from _collect(handshake, [[share] for share in flat.tensor_split(size)])
    total = bucket.staging(bucket.targets[0].dtype, flat.device)
    slots = {peer: [slot] for peer, slot in enumerate(total.tensor_split(size))}
    share = [fold(parts, bucket.op, handshake.weights, slots.pop(rank)[0])]
    del parts
    receives = target in (None, rank)
    sends = {peer: share for peer in slots if target in (None, peer)}
    messages = handshake.transfer(sends, slots if receives else {}, cut=False)
    yield ()
    messages.wait()
    if receives:
        bucket.unpack(total)


def _collect(handshake: Handshake, pieces: list[list[torch.Tensor]]) -> Rounds:
    """Sends each rank its `pieces`, and returns, for each tensor, this rank's piece from every rank."""
    rank = handshake.channel.rank
    sends = {peer: tensors for peer, tensors in enumerate(pieces) if peer != rank}
    receives = {peer: [piece.new_empty(piece.shape) for piece in pieces[rank]] for peer in sends}
    messages = handshake.transfer(sends, receives)
    yield ()
    messages.wait()
    return list(zip(*(receives.get(peer, kept) for peer, kept in enumerate(pieces)), strict=True))
