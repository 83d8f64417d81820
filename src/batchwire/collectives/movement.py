"""The collectives that move data without arithmetic: gather, broadcast, scatter and all-to-all."""

import functools
from typing import Any

import numpy as np
import torch

from batchwire.collectives import gradients, rows, shapes, tree, values
from batchwire.collectives.agreement import Arguments, FreeSizes, signature_of
from batchwire.collectives.channel import Channel
from batchwire.collectives.delivery import delivery_for
from batchwire.collectives.handshake import Call, Handshake, Rounds
from batchwire.collectives.outputs import Output
from batchwire.collectives.routes import Move, Route
from batchwire.collectives.structure import BYTES, CACHE_SIZE, Node, Structure, map_distinct, path_name
from batchwire.errors import SchemaError

_TEMPLATE = FreeSizes(advice="A receiver passes None, or a template that matches the source's input.")


def prepare(
    operation: str,
    td: Any,
    route: Route,
    channel: Channel,
    differentiable: bool = False,
    dst: Any = None,
    out: Any = None,
) -> Call:
    """Checks this rank's arguments and returns its call.

    The receiver of a broadcast or scatter may pass `None`. A split is even, unless `dst` has each row's global rank.
    """
    sends = route.source in (None, channel.rank)
    if td is None and route.source is not None:
        if sends:
            raise TypeError(f"rank {channel.ranks[channel.rank]} is src, so it must pass data, not None")
        if out is None:
            return _planned(operation, None, route, channel.ranks, channel.rank, differentiable)
        td = out  # It serves as the template.
    structure, tensors, leaves = tree.flatten(td, note_grads=differentiable, jagged=True)
    if route.split:
        flat = tree.Flat(structure, tensors, leaves if sends else [None] * len(leaves))  # A template's are not pickled.
        structure, tensors = rows.deal(flat, route.split, channel.ranks, dst)
        leaves = []  # They are among the tensors.
    call = _planned(operation, structure, route, channel.ranks, channel.rank, differentiable)
    output = None if out is None else Output(out, structure, tensors if sends else ())
    return call.carrying(tensors, values.dump(structure, leaves), out=output) if sends else call._replace(out=output)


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
        return call._replace(free_sizes=_TEMPLATE, announces=True, needs_metadata=bool(structure and structure.jagged))
    if structure.jagged and route.join.mode == "stack" and not route.split:
        raise SchemaError(f'{path_name(structure.jagged[0])} is jagged, and torch cannot stack that; pass mode="cat"')
    if route.padding:
        route.padding.check_keys(structure)
    if route.return_counts:
        if route.join.mode != "cat":
            raise ValueError('return_counts needs mode="cat"; stacked ranks all have one length')
        shapes.length(structure, route.join)
    sizes_differ = route.join.mode == "cat" or bool(route.padding or structure.jagged)
    return call._replace(free_sizes=FreeSizes(route.join, route.padding), needs_metadata=sizes_differ)


def _arguments(route: Route, ranks: tuple[int, ...], differentiable: bool) -> Arguments:
    """Lists the arguments that must be the same on every rank, as an error shows them."""
    pad_value, pad_side = route.padding.spelled() if route.padding else ("None", "")
    arguments = [("pad_value", pad_value), ("pad_side", pad_side), ("sync_grads", "on" if differentiable else "off")]
    axis = route.split or route.join
    if axis:
        arguments += axis.spelled()
    for name, root in (("src", route.source), ("dst", route.target)):
        if root is not None:
            arguments.append((name, str(ranks[root])))
    return (*arguments, *route.arguments)


def _rounds(route: Route, handshake: Handshake) -> Rounds:
    """Moves the tensors, joins the other leaves in the same way, and builds this rank's result."""
    move = Move(route, handshake)
    tensors = yield from delivery_for(handshake).move(handshake, move)
    arrays = []
    if move.result.values and route.split:
        parts = dict(zip(move.result.tensor_paths, tensors, strict=True))
        arrays = [
            _joined_value(handshake, move, node, _dealt_values(move, node, parts[*node.path, BYTES]))
            for node in move.result.values
        ]
    elif move.result.values:
        by_leaf = zip(move.result.values, *map(handshake.values, move.senders), strict=True)
        arrays = [_joined_value(handshake, move, node, by_sender) for node, *by_sender in by_leaf]
    if move.rank not in move.receivers:
        return None
    if handshake.call.differentiable and move.joined:
        tensors = gradients.of_gather(handshake, move.joined, tensors)
    leaves = map(values.leaf, move.result.values, arrays)
    result = (
        handshake.call.out.fill(tensors, leaves) if handshake.call.out else tree.build(move.result, tensors, leaves)
    )
    if route.return_counts and route.join:
        return result, map_distinct(functools.partial(shapes.length, axis=route.join), move.pieces)
    return result


def _dealt_values(move: Move, node: Node, data: torch.Tensor) -> list[np.ndarray]:
    """Reads each sender's piece of a leaf that is not a tensor, out of the bytes that `rows.deal` made of it."""
    sizes = [piece.nodes[*node.path, BYTES].shape[0] for piece in move.pieces]
    return [values.load(text.numpy().tobytes())[0] for text in data.split_with_sizes(sizes)]


def _joined_value(handshake: Handshake, move: Move, node: Node, by_sender: list[np.ndarray]) -> np.ndarray:
    """Joins a leaf that is not a tensor in the same way as the tensors."""
    if node.kind == "constant":
        return handshake.common_value(node, by_sender)
    if move.joined is None:
        return by_sender[0]
    joined = np.full(node.shape, None, object)
    for sender, part in enumerate(by_sender):
        joined[move.joined.slots[node.path][sender]] = part
    return joined
