"""Packs a rank's pieces into one buffer of bytes, and unpacks a result from one."""

from collections.abc import Sequence

import torch

from batchwire.collectives import shapes
from batchwire.collectives.bundle import Bundle, as_bytes
from batchwire.collectives.handshake import Handshake
from batchwire.collectives.routes import Move
from batchwire.collectives.structure import map_distinct


def pack(handshake: Handshake, plan: Move) -> tuple[torch.Tensor, list[int]]:
    """Returns a bundle for each receiver, end to end on the backend's device, and their sizes."""
    axis, device = plan.route.split, handshake.device
    if plan.rank not in plan.senders:
        return torch.empty(0, dtype=torch.uint8, device=device), [0] * len(plan.receivers)
    structure, tensors = handshake.structure(plan.rank), [tensor.to(device) for tensor in handshake.call.tensors]
    if axis and shapes.splits_evenly(structure, axis, plan.size):
        bundle = plan.pieces[plan.senders.index(plan.rank)].bundle
        rows = torch.empty((plan.size, bundle.nbytes), dtype=torch.uint8, device=device)
        for node, tensor, view in zip(structure.tensors, tensors, bundle.views(rows), strict=True):
            view.copy_(by_rank(tensor, view.shape[1:], axis.position(node), plan.size))
        return rows.view(-1), [bundle.nbytes] * plan.size
    pieces = [plan.cut(tensors, plan.rank, receiver) for receiver in plan.receivers]
    bundles = list(map(Bundle.of, pieces))
    sizes = [bundle.nbytes for bundle in bundles]
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    for bundle, piece, part in zip(bundles, pieces, buffer.split_with_sizes(sizes), strict=True):
        bundle.write(piece, part)
    return buffer, sizes


def unpack(plan: Move, buffer: torch.Tensor, starts: Sequence[int]) -> list[torch.Tensor]:
    """Returns the result, from a buffer that holds each sender's bundle at its start.

    The result is put together beside the buffer, so that a leaf for another device is read from this one only once.
    """
    results, join = plan.allocate(buffer.device), plan.route.join
    if join and len(set(plan.pieces)) == 1:
        bundle = plan.pieces[0].bundle
        views = bundle.views(buffer.view(plan.size, bundle.nbytes))
        for node, result, view in zip(plan.result.tensors, results, views, strict=True):
            by_rank(result, view.shape[1:], join.position(node), plan.size).copy_(view)
        return plan.result.place(results, buffer.device)
    spans = map_distinct(lambda piece: piece.bundle.spans, plan.pieces)
    for node, result, *by_sender in zip(plan.result.tensors, results, *spans, strict=True):
        parts = [buffer[at + start : at + stop] for at, (start, stop) in zip(starts, by_sender, strict=False)]
        if join and plan.joined and (join.position(node) or node.path in plan.joined.padded):
            for sender, part in enumerate(parts):
                slot = result[plan.joined.slots[node.path][sender]]
                slot.copy_(part.view(node.dtype).view(slot.shape))
        else:
            torch.cat(parts, out=as_bytes(result))
    return plan.result.place(results, buffer.device)


def incoming_bytes(plan: Move) -> list[int]:
    """Returns the size of each sender's bundle for this rank."""
    return map_distinct(lambda piece: piece.bundle.nbytes, plan.pieces)


def by_rank(whole: torch.Tensor, piece: Sequence[int], dim: int, size: int) -> torch.Tensor:
    """Views a tensor in which the ranks' pieces are stacked or joined along `dim` as `[ranks, *piece]`."""
    return whole.reshape(*piece[:dim], size, *piece[dim:]).movedim(dim, 0)
