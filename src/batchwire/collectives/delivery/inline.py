"""Small inputs arrive inside the handshake's messages, so each rank makes its result without another round."""

from collections.abc import Callable, Sequence

import torch

from batchwire.collectives.arithmetic import fold
from batchwire.collectives.handshake import Handshake, Rounds
from batchwire.collectives.routes import Move, copy_all
from batchwire.collectives.shapes import Index


def move(handshake: Handshake, plan: Move) -> Rounds:
    yield handshake.works
    if plan.rank not in plan.receivers:
        return []
    messages, join = handshake.messages(), plan.route.join
    if join and not plan.route.split and join.dim == 0 and len(set(plan.pieces)) == 1:
        # The messages lie in rank order, so a gather of equal inputs along dim 0 is one copy for each run.
        tensors = plan.pieces[0].bundle.copies(messages.blocks, dim=1)
        if join.mode == "cat":
            tensors = [tensor.flatten(0, 1) for tensor in tensors]
        return plan.result.place(tensors, messages.device)
    tensors = plan.allocate()
    for sender in plan.senders:
        sent = handshake.structure(sender).bundle.views(messages.payloads[sender])
        copy_all(plan.slots(tensors, sender), plan.cut(sent, sender, plan.rank))
    return tensors


def reduce_whole(handshake: Handshake, target: int | None) -> Rounds:
    yield handshake.works
    return _reduced(handshake) if target in (None, handshake.channel.rank) else []


def reduce_pieces(handshake: Handshake, cuts: Callable[[int], Sequence[Index]], even: bool) -> Rounds:
    yield handshake.works
    whole = zip(_reduced(handshake), cuts(handshake.channel.rank), strict=True)
    return [tensor[cut].clone(memory_format=torch.contiguous_format) for tensor, cut in whole]


def _reduced(handshake: Handshake) -> list[torch.Tensor]:
    structure, messages = handshake.structure(handshake.channel.rank), handshake.messages()
    runs = zip(structure.bundle.runs, messages.blocks_by_rank, strict=True)
    blocks = (fold(parts, run.op, handshake.weights) for run, parts in runs)
    return structure.place(structure.bundle.copies(blocks), messages.device)
