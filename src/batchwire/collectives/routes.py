"""Which part of each sender's input goes to which rank, and where it lands in that rank's result."""

from typing import NamedTuple

import torch

from batchwire.collectives import shapes
from batchwire.collectives.agreement import Arguments
from batchwire.collectives.allocation import empty
from batchwire.collectives.handshake import Handshake
from batchwire.collectives.padding import Padding
from batchwire.collectives.shapes import Axis, Index, Joined
from batchwire.collectives.structure import Path, Structure, path_name, structure_of
from batchwire.dtypes import dtype_name, holds
from batchwire.errors import SchemaError


class Route(NamedTuple):
    """Says who sends what to whom. With no `source` every rank sends, and with no `target` every rank receives."""

    source: int | None = None
    target: int | None = None
    split: Axis | None = None
    join: Axis | None = None
    padding: Padding | None = None
    return_counts: bool = False
    arguments: Arguments = ()
    """What else must be the same on every rank."""


class Move:
    """A route applied to the structures that the ranks brought. `result` is the structure of this rank's result."""

    def __init__(self, route: Route, handshake: Handshake) -> None:
        self.route, self._handshake = route, handshake
        self.rank, self.size = handshake.channel.rank, handshake.channel.size
        self.senders = range(self.size) if route.source is None else [route.source]
        self.receivers = range(self.size) if route.target is None else [route.target]
        self.pieces: tuple[Structure, ...]
        """The structure of what this rank gets from each sender."""
        if handshake.uniform:
            self.pieces = (self._piece(handshake.structure(self.rank)),) * len(self.senders)
        else:
            self.pieces = tuple(self._piece(handshake.structure(sender)) for sender in self.senders)
        self.joined: Joined | None = None
        if route.join:
            self.joined = shapes.join(self.pieces, route.join, self.rank, route.padding)
            self.result = self.joined.structure
            if route.padding:
                _check_pad_values(self.joined, route.padding)
        else:
            template = handshake.structures[self.rank]
            self.result = _resized(self._piece(template), self.pieces[0]) if template else self.pieces[0]

    def cuts(self, sender: int, receiver: int) -> dict[Path, Index]:
        """For each leaf of a sender, the index of the part that is meant for a receiver."""
        return shapes.split(self._handshake.structure(sender), self.route.split, self.size, receiver).cuts

    def cut(self, tensors: list[torch.Tensor], sender: int, receiver: int) -> list[torch.Tensor]:
        """Returns the views of a sender's tensors that are meant for a receiver."""
        if not self.route.split:
            return tensors
        cuts = self.cuts(sender, receiver)
        return [tensor[cuts[path]] for tensor, path in zip(tensors, self.result.tensor_paths, strict=True)]

    def slots(self, tensors: list[torch.Tensor], sender: int) -> list[torch.Tensor]:
        """Returns the views of the result's tensors that a sender fills."""
        if self.joined is None:
            return tensors
        slots, paths = self.joined.slots, self.result.tensor_paths
        return [tensor[slots[path][sender]] for tensor, path in zip(tensors, paths, strict=True)]

    def allocate(self, device: torch.device | None = None) -> list[torch.Tensor]:
        """Returns new tensors for the result, on `device` or on their own, in which only the padding is written."""
        nodes = self.result.tensors
        tensors = [empty(node, device) for node in nodes]
        if self.joined and self.route.padding:
            for tensor, path in zip(tensors, self.result.tensor_paths, strict=True):
                if path in self.joined.padded:
                    tensor.fill_(self.route.padding.value(path) or 0)
        return tensors

    def _piece(self, structure: Structure) -> Structure:
        axis = self.route.split
        return shapes.split(structure, axis, self.size, self.rank).structure if axis else structure


def _resized(template: Structure, sent: Structure) -> Structure:
    """Returns the template with the sender's sizes, from which those of its parts may differ."""
    if template is sent or not (template.jagged or template.values):
        return template
    return structure_of(tuple(node._replace(shape=sent.nodes[path].shape) for path, node in template.nodes.items()))


def _check_pad_values(joined: Joined, padding: Padding) -> None:
    # Every rank knows every shape by now, so all raise or none does.
    for node in joined.structure.tensors:
        value = padding.value(node.path)
        if node.path in joined.padded and value is not None and not holds(node.dtype, value):
            raise SchemaError(
                f"{path_name(node.path)} needs padding, but {dtype_name(node.dtype)} cannot hold "
                f"pad_value={value}; give each key a value of its own, as in pad_value={{key: 0}}"
            )


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source.to(target.device))
