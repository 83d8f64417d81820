"""Reduces tensors across ranks. The backend only moves bytes, so its own arithmetic never matters."""

from collections.abc import Sequence

import torch

from batchwire.collectives.arithmetic import fold, result_dtype
from batchwire.collectives.geometry import Index
from batchwire.collectives.meeting import Meeting, Steps
from batchwire.collectives.transfer import SMALL_BYTES


def reduce_whole(meeting: Meeting, target: int | None = None) -> Steps:
    """The reduced tensors, on `target` or on every rank. The other ranks get an empty list."""
    rank, size = meeting.channel.rank, meeting.channel.size
    receivers = range(size) if target is None else [target]
    if meeting.inline:
        yield
        return _from_frames(meeting) if rank in receivers else []

    # Each rank reduces one share of each bucket, and then hands its share of the result to the others.
    nodes, tensors = meeting.layout(rank).tensors, meeting.call.tensors
    buckets = _buckets(meeting)
    flats = [_flat([tensors[index] for index in bucket]) for bucket in buckets]
    ops = [nodes[bucket[0]].op for bucket in buckets]
    shares = [flat.tensor_split(size) for flat in flats]
    parts = yield from _collect(meeting, [[share[peer] for share in shares] for peer in range(size)], last=False)
    if rank not in receivers:
        own = [fold(each, op, meeting.weights) for each, op in zip(parts, ops, strict=True)]
        transfer = meeting.transfer(dict.fromkeys(receivers, own), {})
        yield
        transfer.wait()
        return []
    totals = [f.new_empty(len(f), dtype=result_dtype(f.dtype, op)) for f, op in zip(flats, ops, strict=True)]
    slots = [total.tensor_split(size) for total in totals]
    own = [fold(each, op, meeting.weights, s[rank]) for each, op, s in zip(parts, ops, slots, strict=True)]
    del parts
    transfer = meeting.transfer(
        {peer: own for peer in receivers if peer != rank},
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


def reduce_pieces(meeting: Meeting, cuts: Sequence[Sequence[Index]]) -> Steps:
    """This rank's piece of the reduced tensors. `cuts[rank][leaf]` selects a rank's piece of a leaf."""
    rank = meeting.channel.rank
    if meeting.inline:
        yield
        whole = zip(_from_frames(meeting), cuts[rank], strict=True)
        return [tensor[cut].clone(memory_format=torch.contiguous_format) for tensor, cut in whole]
    pieces = [[tensor[cut] for tensor, cut in zip(meeting.call.tensors, row, strict=True)] for row in cuts]
    parts = yield from _collect(meeting, pieces, last=True)
    nodes = meeting.layout(rank).tensors
    return [fold(each, node.op, meeting.weights) for each, node in zip(parts, nodes, strict=True)]


def _from_frames(meeting: Meeting) -> list[torch.Tensor]:
    layout, frames = meeting.layout(meeting.channel.rank), meeting.frames()
    runs = zip(layout.packing.runs, frames.blocks_by_rank, strict=True)
    blocks = (fold(parts, run.op, meeting.weights) for run, parts in runs)
    return layout.place(layout.packing.copies(blocks), frames.device)


def _collect(meeting: Meeting, pieces: list[list[torch.Tensor]], *, last: bool) -> Steps:
    """Send each rank its `pieces`. Returns, for each tensor, this rank's piece from every rank."""
    rank = meeting.channel.rank
    sends = {peer: tensors for peer, tensors in enumerate(pieces) if peer != rank}
    receives = {peer: [piece.new_empty(piece.shape) for piece in pieces[rank]] for peer in sends}
    transfer = meeting.transfer(sends, receives)
    if last:
        yield
    transfer.wait()
    return list(zip(*(receives.get(peer, own) for peer, own in enumerate(pieces)), strict=True))


def _buckets(meeting: Meeting) -> list[list[int]]:
    """Each large tensor alone, and the small ones together by dtype and op."""
    buckets: dict[object, list[int]] = {}
    nodes = meeting.layout(meeting.channel.rank).tensors
    for index, (node, tensor) in enumerate(zip(nodes, meeting.call.tensors, strict=True)):
        buckets.setdefault((node.dtype, node.op) if tensor.nbytes < SMALL_BYTES else index, []).append(index)
    return list(buckets.values())


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first.reshape(-1)
    # With out=, autocast leaves the call alone.
    return torch.cat([tensor.reshape(-1).to(first.device) for tensor in tensors], out=first.new_empty(0))
