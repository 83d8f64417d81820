"""Large inputs go from rank to rank in sends and receives. The backend only moves bytes, and does no arithmetic."""

from collections.abc import Sequence

import torch

from batchwire.collectives.arithmetic import fold, result_dtype
from batchwire.collectives.handshake import Handshake, Rounds
from batchwire.collectives.routes import Move, copy_all
from batchwire.collectives.shapes import Index
from batchwire.collectives.transfer import SMALL_BYTES


def move(handshake: Handshake, plan: Move) -> Rounds:
    return _exchange(handshake, plan) if plan.route.join or plan.route.split else _relay(handshake, plan)


def reduce_whole(handshake: Handshake, target: int | None) -> Rounds:
    """Each rank reduces one share of each bucket, and then hands its share of the result to the receivers."""
    rank, size = handshake.channel.rank, handshake.channel.size
    receivers = range(size) if target is None else [target]
    nodes, tensors = handshake.structure(rank).tensors, handshake.call.tensors
    buckets = _buckets(handshake)
    flats = [_flat([tensors[index] for index in bucket]) for bucket in buckets]
    ops = [nodes[bucket[0]].op for bucket in buckets]
    shares = [flat.tensor_split(size) for flat in flats]
    parts = yield from _collect(handshake, [[share[peer] for share in shares] for peer in range(size)], last=False)
    if rank not in receivers:
        reduced = [fold(each, op, handshake.weights) for each, op in zip(parts, ops, strict=True)]
        transfer = handshake.transfer(dict.fromkeys(receivers, reduced), {})
        yield
        transfer.wait()
        return []
    totals = [
        flat.new_empty(len(flat), dtype=result_dtype(flat.dtype, op)) for flat, op in zip(flats, ops, strict=True)
    ]
    slots = [total.tensor_split(size) for total in totals]
    reduced = [fold(each, op, handshake.weights, slot[rank]) for each, op, slot in zip(parts, ops, slots, strict=True)]
    del parts
    transfer = handshake.transfer(
        {peer: reduced for peer in receivers if peer != rank},
        {peer: [slot[peer] for slot in slots] for peer in range(size) if peer != rank},
    )
    yield
    transfer.wait()
    results = {}
    for bucket, total in zip(buckets, totals, strict=True):
        sizes = [tensors[index].numel() for index in bucket]
        for index, flat in zip(bucket, total.split(sizes), strict=True):
            results[index] = flat.view(nodes[index].shape).to(nodes[index].device, copy=len(bucket) > 1).detach()
    return [results[index] for index in range(len(nodes))]


def reduce_pieces(handshake: Handshake, cuts: Sequence[Sequence[Index]]) -> Rounds:
    rank = handshake.channel.rank
    pieces = [[tensor[cut] for tensor, cut in zip(handshake.call.tensors, row, strict=True)] for row in cuts]
    parts = yield from _collect(handshake, pieces, last=True)
    nodes = handshake.structure(rank).tensors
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
    transfer = handshake.transfer(sends, receives)
    copy_all(slots, kept)
    yield
    transfer.wait()
    return tensors


def _relay(handshake: Handshake, plan: Move) -> Rounds:
    """Broadcasts down a binary tree, so that no rank sends more than two copies."""
    source, tensors = plan.senders[0], plan.allocate()
    place = (plan.rank - source) % plan.size
    children = [(source + child) % plan.size for child in (2 * place + 1, 2 * place + 2) if child < plan.size]
    if place == 0:
        copy_all(tensors, list(handshake.call.tensors))
    else:
        transfer = handshake.transfer({}, {(source + (place - 1) // 2) % plan.size: tensors})
        if children:
            transfer.wait()
    if children or place == 0:
        transfer = handshake.transfer(dict.fromkeys(children, tensors), {})
    yield
    transfer.wait()
    return tensors


def _collect(handshake: Handshake, pieces: list[list[torch.Tensor]], *, last: bool) -> Rounds:
    """Sends each rank its `pieces`, and returns, for each tensor, this rank's piece from every rank.

    `last` says that no round follows, so the call may pause here.
    """
    rank = handshake.channel.rank
    sends = {peer: tensors for peer, tensors in enumerate(pieces) if peer != rank}
    receives = {peer: [piece.new_empty(piece.shape) for piece in pieces[rank]] for peer in sends}
    transfer = handshake.transfer(sends, receives)
    if last:
        yield
    transfer.wait()
    return list(zip(*(receives.get(peer, kept) for peer, kept in enumerate(pieces)), strict=True))


def _buckets(handshake: Handshake) -> list[list[int]]:
    """Groups the tensors' numbers: each large tensor is alone, and small ones of one dtype and op are together."""
    buckets: dict[object, list[int]] = {}
    nodes = handshake.structure(handshake.channel.rank).tensors
    for index, (node, tensor) in enumerate(zip(nodes, handshake.call.tensors, strict=True)):
        buckets.setdefault((node.dtype, node.op) if tensor.nbytes < SMALL_BYTES else index, []).append(index)
    return list(buckets.values())


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first.reshape(-1)
    # With out=, autocast leaves the call alone.
    return torch.cat([tensor.reshape(-1).to(first.device) for tensor in tensors], out=first.new_empty(0))
