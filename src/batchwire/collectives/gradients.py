"""The backward passes of all-gather and all-reduce.

One autograd node stands for a whole call. A rank that uses any floating leaf of the result therefore
joins the one backward exchange, with zeros for the leaves that it did not use.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd.function import once_differentiable

from batchwire.batch import CPU
from batchwire.collectives import arithmetic, tree
from batchwire.collectives.agreement import signature_of
from batchwire.collectives.channel import Channel
from batchwire.collectives.delivery import delivery_for
from batchwire.collectives.handle import run
from batchwire.collectives.handshake import Call, Handshake, Rounds
from batchwire.collectives.shapes import Index, Joined

_Tensors: TypeAlias = list[torch.Tensor]


def of_gather(handshake: Handshake, joined: Joined, results: _Tensors) -> _Tensors:
    """Attaches the results of a gather to the graph. Each rank's input gets the sum of its slots' gradients."""
    wanted = _wanted(handshake)
    paths = [joined.structure.tensor_paths[index] for index in wanted]
    even = handshake.uniform

    def cuts(rank: int) -> list[Index]:
        return [joined.slots[path][rank] for path in paths]

    exchange = _exchange(handshake, lambda backward: delivery_for(backward).reduce_pieces(backward, cuts, even))
    return _attach(handshake, wanted, results, lambda grads, _: exchange(grads, ["sum"] * len(grads)), [])


def of_reduction(handshake: Handshake, results: _Tensors) -> _Tensors:
    """Attaches the results of an all-reduce to the graph."""
    wanted = _wanted(handshake)
    ops = [handshake.structure(handshake.channel.rank).tensors[index].op for index in wanted]
    weight = handshake.weights[handshake.channel.rank]
    share = weight and weight / math.fsum(handshake.weights)
    exchange = _exchange(handshake, lambda backward: delivery_for(backward).reduce_whole(backward, None))
    nonlinear = [(place, op) for place, op in enumerate(ops) if op not in ("sum", "mean")]
    saved = [t for place, _ in nonlinear for t in (handshake.call.tensors[wanted[place]], results[wanted[place]])]

    def backward(grads: _Tensors, saved: _Tensors) -> _Tensors:
        tensors = [_widen(grad) for grad in grads]
        rules = ["sum"] * len(grads)
        for (_, op), local, result in zip(nonlinear, saved[::2], saved[1::2], strict=True):
            local, result = _widen(local), _widen(result)
            if op == "prod":
                tensors += [local == 0, local.masked_fill(local == 0, 1)]
                rules += ["sum", "prod"]
            else:
                tensors.append((local == result) | local.isnan())
                rules.append("sum")
        totals = exchange(tensors, rules)
        extras = zip(tensors[len(grads) :], totals[len(grads) :], strict=True)
        factors: list[Any] = [share if op == "mean" else 1 for op in ops]
        for place, op in nonlinear:
            marked, count = next(extras)
            if op == "prod":
                # The product of the other ranks, found without dividing by zero.
                factor, product = next(extras)
                factors[place] = (product / factor).masked_fill(count > marked, 0).conj()
            else:
                factors[place] = marked.to(totals[place].dtype) / count  # ties share, as in torch.amax
        return [(totals[place] * factors[place]).to(grad.dtype) for place, grad in enumerate(grads)]

    return _attach(handshake, wanted, results, backward, saved)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(arithmetic.working_dtype(tensor.dtype, "sum"))


def _wanted(handshake: Handshake) -> list[int]:
    """Lists the numbers of the tensors that require grad on some rank."""
    columns = zip(*(structure.tensors for structure in set(handshake.structures) if structure), strict=True)
    return [index for index, nodes in enumerate(columns) if any(node.requires_grad for node in nodes)]


def _exchange(
    forward: Handshake, rounds: Callable[[Handshake], Rounds]
) -> Callable[[_Tensors, Sequence[str]], _Tensors]:
    """Returns a function that reduces tensors, each by its op, in a call of its own on the forward call's group."""
    operation = f"the backward pass of {forward.call.signature.operation}"
    group, check = forward.channel.group, forward.check
    # Ranks that run backward through different calls of one schema would otherwise mix their gradients.
    arguments = (("the forward call", f"number {forward.channel.serial}"),)

    def exchange(tensors: _Tensors, ops: Sequence[str]) -> _Tensors:
        def prepare(channel: Channel) -> Call:
            keys = [f"{index:09}" for index in range(len(tensors))]  # these sort as they count
            flat = tree.flatten(dict(zip(keys, tensors, strict=True)))
            structure = arithmetic.with_ops(flat.structure, dict(zip(keys, ops, strict=True)))
            return Call(signature_of(operation, arguments, structure), rounds, flat.tensors)

        return list(run(operation, prepare, Channel(group), False, check))

    return exchange


def _attach(
    handshake: Handshake,
    wanted: list[int],
    results: _Tensors,
    backward: Callable[[_Tensors, _Tensors], _Tensors],
    saved: _Tensors,
) -> _Tensors:
    if not wanted:
        return results
    # A rank whose own leaves need no gradient still owes the other ranks its part of theirs.
    anchor = torch.empty(0, dtype=torch.float32, device=CPU, requires_grad=True)
    inputs = [handshake.call.tensors[index] for index in wanted]
    with torch.enable_grad():
        return list(_Collective.apply((wanted, results, backward, saved), anchor, *inputs))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, anchor: torch.Tensor, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.wanted, results, ctx.exchange, saved = plan
        ctx.save_for_backward(*saved)
        return tuple(result.detach() for result in results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.exchange([grads[index] for index in ctx.wanted], list(ctx.saved_tensors))
