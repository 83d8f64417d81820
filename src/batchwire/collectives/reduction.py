"""The collectives that combine the ranks' data: all-reduce, reduce and reduce-scatter."""

import functools
import math
from typing import Any, SupportsFloat

from batchwire.collectives import gradients, shapes, tree, values
from batchwire.collectives.agreement import signature_of
from batchwire.collectives.arithmetic import OpLike, require_no_plain_sums, result_structure, with_ops
from batchwire.collectives.channel import Channel
from batchwire.collectives.delivery import delivery_for
from batchwire.collectives.handshake import Call, Handshake, Rounds
from batchwire.collectives.outputs import Output
from batchwire.collectives.shapes import Axis, Index
from batchwire.collectives.structure import CACHE_SIZE, Structure


def prepare(
    operation: str,
    td: Any,
    op: OpLike,
    weight: SupportsFloat | None,
    channel: Channel,
    *,
    target: int | None = None,
    split: Axis | None = None,
    differentiable: bool = False,
    out: Any = None,
) -> Call:
    """Checks this rank's arguments and returns its call. With no `target`, every rank gets a result."""
    structure, tensors, leaves = tree.flatten(td, note_grads=differentiable)
    structure = with_ops(structure, op)
    require_no_plain_sums(structure, leaves)
    call = _planned(
        operation, structure, weight is not None, channel.ranks, channel.rank, target, split, differentiable
    )
    number = 1.0 if weight is None else _weight(weight, structure)
    output = None if out is None else Output(out, result_structure(structure), tensors)
    return call.carrying(tensors, values.dump(structure, leaves), number, output)


@functools.lru_cache(CACHE_SIZE)
def _planned(
    operation: str,
    structure: Structure,
    weighted: bool,
    ranks: tuple[int, ...],
    rank: int,
    target: int | None,
    split: Axis | None,
    differentiable: bool,
) -> Call:
    """Returns the call without its data."""
    arguments = [("weight", "given" if weighted else "absent"), ("sync_grads", "on" if differentiable else "off")]
    if target is not None:
        arguments.append(("dst", str(ranks[target])))
    if split:
        shapes.split(structure, split, len(ranks), rank)  # a bad dim is this rank's error, which the others hear of
        arguments += split.spelled()
    signature = signature_of(operation, tuple(arguments), structure)
    return Call(
        signature, functools.partial(_rounds, target, split), needs_metadata=weighted, differentiable=differentiable
    )


def _weight(weight: SupportsFloat, structure: Structure) -> float:
    number = float(weight) if isinstance(weight, SupportsFloat) else math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"weight must be a finite number that is not negative, not {weight!r}")
    if structure.tensors and all(node.op != "mean" for node in structure.tensors):
        raise ValueError('weight applies to op "mean", which no key has; leave weight out')
    return number


def _rounds(target: int | None, split: Axis | None, handshake: Handshake) -> Rounds:
    """Checks that the ranks' other leaves are equal, combines their tensors, and builds this rank's result."""
    rank, size, delivery = handshake.channel.rank, handshake.channel.size, delivery_for(handshake)
    structure = whole = handshake.structure(rank)
    arrays = []
    if structure.values:  # They are compared first, so that a difference leaves `out` as it was.
        by_leaf = zip(structure.values, *map(handshake.values, range(size)), strict=True)
        arrays = [handshake.common_value(node, by_rank) for node, *by_rank in by_leaf]
    if split:

        def cuts(peer: int) -> list[Index]:
            by_path = shapes.split(whole, split, size, peer).cuts
            return [by_path[path] for path in whole.tensor_paths]

        tensors = yield from delivery.reduce_pieces(handshake, cuts, shapes.splits_evenly(whole, split, size))
        structure, local_cuts = shapes.split(whole, split, size, rank)
        arrays = [a[local_cuts[node.path]] if a.ndim else a for node, a in zip(structure.values, arrays, strict=True)]
    else:
        tensors = yield from delivery.reduce_whole(handshake, target)
    if target not in (None, rank):
        return None
    if handshake.call.differentiable:
        tensors = gradients.of_reduction(handshake, tensors)
    leaves = map(values.leaf, structure.values, arrays)
    return handshake.call.out.fill(tensors, leaves) if handshake.call.out else tree.build(structure, tensors, leaves)
