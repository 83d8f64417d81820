"""The collectives that move data without arithmetic: gather, broadcast, scatter and all-to-all."""

import functools
import numbers
from typing import Any

import numpy as np

from batchwire.collectives import gradients, shapes, tree, values
from batchwire.collectives.agreement import Arguments, FreeSizes, signature_of
from batchwire.collectives.channel import Channel
from batchwire.collectives.delivery import Delivery
from batchwire.collectives.handshake import Call, Handshake, Rounds
from batchwire.collectives.routes import Move, Route
from batchwire.collectives.structure import CACHE_SIZE, Node, Structure

_TEMPLATE = FreeSizes(advice="A receiver passes None, or a template that matches the source's input.")


def prepare(operation: str, td: Any, route: Route, channel: Channel, differentiable: bool = False) -> Call:
    """Checks this rank's arguments and returns its call. The receiver of a broadcast or scatter may pass `None`."""
    sends = route.source in (None, channel.rank)
    if route.pad_value is not None and (
        isinstance(route.pad_value, bool) or not isinstance(route.pad_value, numbers.Real)
    ):
        raise TypeError(f"pad_value is the number to pad with, such as 0, not {route.pad_value!r}")
    if td is None and route.source is not None:
        if sends:
            raise TypeError(f"rank {channel.ranks[channel.rank]} is src, so it must pass data, not None")
        return _planned(operation, None, route, channel.ranks, channel.rank, differentiable)
    structure, tensors, leaves = tree.flatten(td, note_grads=differentiable)
    call = _planned(operation, structure, route, channel.ranks, channel.rank, differentiable)
    return call.carrying(tensors, values.dump(structure, leaves)) if sends else call


@functools.lru_cache(CACHE_SIZE)
def _planned(
    operation: str, structure: Structure | None, route: Route, ranks: tuple[int, ...], rank: int, differentiable: bool
) -> Call:
    """Returns the call without its data.

    It tries the split or join now, so that a bad dim is this rank's error, which the handshake reports to the others.
    """
    signature = signature_of(operation, _arguments(route, ranks, differentiable), structure)
    call = Call(signature, functools.partial(_rounds, route), differentiable=differentiable)
    if structure and route.split:
        shapes.split(structure, route.split, len(ranks), rank)
    elif structure and route.join:
        shapes.join((structure,), route.join, 0)
    if structure is None or route.join is None:
        return call._replace(free_sizes=_TEMPLATE, announces=True)
    if route.return_counts:
        if route.join.mode != "cat":
            raise ValueError('return_counts needs mode="cat"; stacked ranks all have one length')
        shapes.length(structure, route.join)
    free_sizes = FreeSizes(route.join, pad=route.pad_value is not None)
    return call._replace(free_sizes=free_sizes, needs_metadata=route.join.mode == "cat" or free_sizes.pad)


def _arguments(route: Route, ranks: tuple[int, ...], differentiable: bool) -> Arguments:
    """Lists the arguments that must be the same on every rank, as an error shows them."""
    arguments = [
        ("pad_value", "None" if route.pad_value is None else f"{float(route.pad_value):.17g}"),
        ("sync_grads", "on" if differentiable else "off"),
    ]
    axis = route.split or route.join
    if axis:
        arguments += [("mode", f'"{axis.mode}"'), ("dim", str(axis.dim))]
    for name, root in (("src", route.source), ("dst", route.target)):
        if root is not None:
            arguments.append((name, str(ranks[root])))
    return tuple(arguments)


def _rounds(route: Route, handshake: Handshake, delivery: Delivery) -> Rounds:
    move = Move(route, handshake)
    tensors = yield from delivery.move(handshake, move)
    arrays = []
    if move.result.values:
        by_leaf = zip(move.result.values, *map(handshake.values, move.senders), strict=True)
        arrays = [_received_value(handshake, move, node, by_sender) for node, *by_sender in by_leaf]
    if move.rank not in move.receivers:
        return None
    if handshake.call.differentiable and move.joined:
        tensors = gradients.of_gather(handshake, move.joined, tensors)
    result = tree.build(move.result, tensors, map(values.leaf, move.result.values, arrays))
    if route.return_counts and route.join:
        return result, [shapes.length(piece, route.join) for piece in move.pieces]
    return result


def _received_value(handshake: Handshake, move: Move, node: Node, by_sender: list[Any]) -> np.ndarray:
    """Splits and joins a leaf that is not a tensor in the same way as the tensors."""
    if node.kind == "constant":
        return handshake.common_value(node, by_sender)
    parts = [
        array[move.cuts(sender, move.rank)[node.path]] if array.ndim and move.route.split else array
        for sender, array in zip(move.senders, by_sender, strict=True)
    ]
    if move.joined is None:
        return np.asarray(parts[0])
    joined = np.full(node.shape, None, object)
    for slot, part in zip(move.joined.slots[node.path], parts, strict=True):
        joined[slot] = part
    return joined
