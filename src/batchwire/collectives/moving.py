"""The steps of the collectives that move data without arithmetic."""

from typing import Any, NamedTuple

import numpy as np
import torch

from batchwire.collectives import geometry, gradients, tree, values
from batchwire.collectives.geometry import Axis, Index, Joined
from batchwire.collectives.layout import Layout, Node, Path, path_name
from batchwire.collectives.meeting import Meeting, Steps
from batchwire.dtypes import dtype_name, holds
from batchwire.errors import SchemaError


class Route(NamedTuple):
    """Who sends what to whom. With no `source` every rank sends, and with no `target` every rank receives."""

    source: int | None = None
    target: int | None = None
    split: Axis | None = None
    join: Axis | None = None
    pad_value: float | None = None
    return_counts: bool = False


def move(route: Route, meeting: Meeting) -> Steps:
    return _Move(route, meeting).steps()


class _Move:
    def __init__(self, route: Route, meeting: Meeting) -> None:
        self.route, self.meeting = route, meeting
        self.rank, self.size = meeting.channel.rank, meeting.channel.size
        self.senders = range(self.size) if route.source is None else [route.source]
        self.receivers = range(self.size) if route.target is None else [route.target]
        self.pieces = tuple(self._piece(meeting.layout(sender)) for sender in self.senders)
        self.joined: Joined | None = None
        if route.join:
            self.joined = geometry.join(self.pieces, route.join, self.rank)
            self.result = self.joined.layout
            if route.pad_value is not None:
                _check_pad_value(self.joined, route.pad_value)
        else:
            template = meeting.layouts[self.rank]
            self.result = self._piece(template) if template else self.pieces[0]

    def steps(self) -> Steps:
        route, meeting = self.route, self.meeting
        if meeting.inline:
            yield
            tensors = self._from_frames() if self.rank in self.receivers else []
        elif route.join or route.split:
            tensors = yield from self._exchange()
        else:
            tensors = yield from self._relay()
        arrays = self._values() if self.result.values else []
        if self.rank not in self.receivers:
            return None
        if meeting.call.differentiable and self.joined:
            tensors = gradients.of_gather(meeting, self.joined, tensors)
        result = tree.build(self.result, tensors, map(values.leaf, self.result.values, arrays))
        if route.return_counts and route.join:
            return result, [geometry.length(piece, route.join) for piece in self.pieces]
        return result

    def _from_frames(self) -> list[torch.Tensor]:
        frames, join = self.meeting.frames(), self.route.join
        if join and not self.route.split and join.dim == 0 and len(set(self.pieces)) == 1:
            tensors = self.pieces[0].packing.copies(frames.blocks, dim=1)
            if join.mode == "cat":
                tensors = [tensor.flatten(0, 1) for tensor in tensors]
            return self.result.place(tensors, frames.device)
        tensors = self._allocate()
        for sender in self.senders:
            packed = self.meeting.layout(sender).packing.views(frames.payloads[sender])
            _copy(self._slots(tensors, sender), self._cut(packed, sender, self.rank))
        return tensors

    def _exchange(self) -> Steps:
        rank, own = self.rank, list(self.meeting.call.tensors)
        sends = {peer: self._cut(own, rank, peer) for peer in self.receivers} if rank in self.senders else {}
        tensors, receives = [], {}
        if rank in self.receivers:
            tensors = self._allocate()
            receives = {peer: self._slots(tensors, peer) for peer in self.senders}
        kept, slots = sends.pop(rank, []), receives.pop(rank, [])
        transfer = self.meeting.transfer(sends, receives)
        _copy(slots, kept)
        yield
        transfer.wait()
        return tensors

    def _relay(self) -> Steps:
        """Broadcast down a binary tree, so that no rank sends more than two copies."""
        source, tensors = self.senders[0], self._allocate()
        place = (self.rank - source) % self.size
        children = [(source + child) % self.size for child in (2 * place + 1, 2 * place + 2) if child < self.size]
        if place == 0:
            _copy(tensors, list(self.meeting.call.tensors))
        else:
            transfer = self.meeting.transfer({}, {(source + (place - 1) // 2) % self.size: tensors})
            if children:
                transfer.wait()
        if children or place == 0:
            transfer = self.meeting.transfer(dict.fromkeys(children, tensors), {})
        yield
        transfer.wait()
        return tensors

    def _values(self) -> list[np.ndarray]:
        loaded = [self.meeting.values(sender) for sender in self.senders]
        return [self._value(node, arrays) for node, *arrays in zip(self.result.values, *loaded, strict=True)]

    def _value(self, node: Node, arrays: list[Any]) -> np.ndarray:
        if node.kind == "constant":
            return self.meeting.common_value(node, arrays)
        parts = [
            array[self._cuts(sender, self.rank)[node.path]] if array.ndim and self.route.split else array
            for sender, array in zip(self.senders, arrays, strict=True)
        ]
        if self.joined is None:
            return np.asarray(parts[0])
        joined = np.full(node.shape, None, object)
        for slot, part in zip(self.joined.slots[node.path], parts, strict=True):
            joined[slot] = part
        return joined

    def _piece(self, layout: Layout) -> Layout:
        axis = self.route.split
        return geometry.split(layout, axis, self.size, self.rank).layout if axis else layout

    def _cuts(self, sender: int, receiver: int) -> dict[Path, Index]:
        return geometry.split(self.meeting.layout(sender), self.route.split, self.size, receiver).cuts

    def _cut(self, tensors: list[torch.Tensor], sender: int, receiver: int) -> list[torch.Tensor]:
        """The views of a sender's tensors that are meant for a receiver."""
        if not self.route.split:
            return tensors
        cuts = self._cuts(sender, receiver)
        return [tensor[cuts[path]] for tensor, path in zip(tensors, self.result.tensor_paths, strict=True)]

    def _slots(self, tensors: list[torch.Tensor], sender: int) -> list[torch.Tensor]:
        """The views of the result that a sender fills."""
        if self.joined is None:
            return tensors
        slots, paths = self.joined.slots, self.result.tensor_paths
        return [tensor[slots[path][sender]] for tensor, path in zip(tensors, paths, strict=True)]

    def _allocate(self) -> list[torch.Tensor]:
        tensors = [torch.empty(node.shape, dtype=node.dtype, device=node.device) for node in self.result.tensors]
        if self.joined and self.route.pad_value is not None:
            for tensor, path in zip(tensors, self.result.tensor_paths, strict=True):
                if path in self.joined.padded:
                    tensor.fill_(self.route.pad_value)
        return tensors


def _check_pad_value(joined: Joined, value: float) -> None:
    # Every rank knows every shape by now, so all raise or none does.
    for node in joined.layout.tensors:
        if node.path in joined.padded and not holds(node.dtype, value):
            raise SchemaError(
                f"{path_name(node.path)} needs padding, but {dtype_name(node.dtype)} cannot hold "
                f"pad_value={value}; choose another value, or gather this key in a call of its own"
            )


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source.to(target.device))
