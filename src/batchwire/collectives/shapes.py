"""The shapes that come of splitting an input among the ranks, or of joining theirs."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Literal, NamedTuple, TypeAlias

from batchwire.collectives.padding import Padding
from batchwire.collectives.structure import CACHE_SIZE, Node, Path, Structure, cached_for_few, map_distinct, path_name
from batchwire.errors import SchemaError

Mode: TypeAlias = Literal["stack", "cat"]

Index: TypeAlias = tuple[int | slice | EllipsisType, ...]
"""Selects a view of a tensor or, thanks to a closing ellipsis, of a NumPy array."""


class Axis(NamedTuple):
    """The dimension along which the ranks lie: one of their own ("stack"), or a shared one ("cat")."""

    mode: Mode
    dim: int

    @classmethod
    def parse(cls, mode: Mode, dim: int) -> "Axis":
        if mode not in ("stack", "cat"):
            raise ValueError(f'mode must be "stack" or "cat", not {mode!r}')
        return cls(mode, operator.index(dim))

    def spelled(self) -> list[tuple[str, str]]:
        """Both arguments by name, as an error shows them."""
        return [("mode", f'"{self.mode}"'), ("dim", str(self.dim))]

    def position(self, node: Node, *, adding: bool = False) -> int:
        """Counts `dim` from the front of the node's shape. `adding` makes room for a new dimension."""
        if node.kind == "part":
            return 0
        dims = len(node.shape) if node.batch_dims is None else node.batch_dims
        if not -dims - adding <= self.dim < dims + adding:
            noun = "shape" if node.batch_dims is None else "batch size"
            found = f"{path_name(node.path)} has {noun} {list(node.shape[:dims])}"
            fix = "give it a batch dimension" if dims == 0 and not adding else "choose another dim"
            raise SchemaError(f'{found}, so mode="{self.mode}" finds no dim={self.dim}; {fix}')
        dim = self.dim % (dims + adding)
        if dim and node.kind == "jagged":
            raise SchemaError(f"{path_name(node.path)} is jagged, so it splits and joins only by rows; pass dim=0")
        return dim

    def stacks(self, node: Node) -> bool:
        """Whether the ranks have a dimension of their own in this node."""
        return self.mode == "stack" and node.kind != "part"


class Piece(NamedTuple):
    """The part of an input that goes to one rank: its structure, and the index that cuts it out of each leaf."""

    structure: Structure
    cuts: dict[Path, Index]


@dataclass(frozen=True)
class Slots:
    """Gives the index of the slot that each rank fills in one leaf of a gather's result."""

    shapes: Sequence[tuple[int, ...]]
    """Each rank's shape, without the dimension along which the ranks lie."""
    widest: Sequence[int]
    dim: int
    edges: Sequence[int] | None
    """Where the ranks lie along `dim`, unless they are stacked."""
    left: bool

    def __getitem__(self, rank: int) -> Index:
        sides = zip(self.shapes[rank], self.widest, strict=True)
        spans = [slice(most - size, most) if self.left else slice(size) for size, most in sides]
        place = rank if self.edges is None else slice(self.edges[rank], self.edges[rank + 1])
        return (*spans[: self.dim], place, *spans[self.dim :], ...)


class Joined(NamedTuple):
    """The structure of a gather's result, the slot that each rank fills in each leaf, and the leaves with padding."""

    structure: Structure
    slots: dict[Path, Slots]
    padded: set[Path]


@functools.lru_cache(CACHE_SIZE)
def split(structure: Structure, axis: Axis, size: int, rank: int) -> Piece:
    """Returns the piece that `rank` gets when an input is split among `size` ranks."""
    nodes, cuts = [], {}
    for node in structure.nodes.values():
        if node.shaped:
            node, cuts[node.path] = _split_node(node, axis, size, rank, node.edges or structure.nodes[()].edges)
        nodes.append(node)
    return Piece(Structure(nodes), cuts)


def splits_evenly(structure: Structure, axis: Axis, size: int) -> bool:
    """Whether all ranks get pieces of the same shapes."""
    return not structure.has_edges and not any(node.shape[axis.position(node)] % size for node in structure.tensors)


@cached_for_few
def join(structures: tuple[Structure, ...], axis: Axis, rank: int, padding: Padding | None = None) -> Joined:
    """Joins structures that are known to agree. Key order and devices are those of `structures[rank]`."""
    nodes, slots, padded = [], {}, set()
    for path, node in structures[rank].nodes.items():
        if node.shaped:
            left = padding is not None and padding.is_left(path)
            node, slots[path] = _join_node(node, structures, axis, left)
            if len(set(slots[path].shapes)) > 1:
                padded.add(path)
        nodes.append(node)
    return Joined(Structure(nodes), slots, padded)


def length(structure: Structure, axis: Axis) -> int:
    """Returns the size along `axis`, which everything in the structure must share."""
    nodes = (node for node in structure.nodes.values() if node.shaped and node.kind != "part")
    lengths = {node.shape[axis.position(node)] for node in nodes}
    if not lengths:
        raise SchemaError("the input has no tensor or TensorDict, so it has no rows; put a list in a TensorDict")
    if len(lengths) > 1:
        raise SchemaError(
            f"this call needs one length per rank, but the leaves of the input have {sorted(lengths)}; "
            "pass them in separate calls"
        )
    return lengths.pop()


def _split_node(node: Node, axis: Axis, size: int, rank: int, edges: tuple[int, ...]) -> tuple[Node, Index]:
    dim = axis.position(node)
    before, total, after = tuple(node.shape[:dim]), node.shape[dim], tuple(node.shape[dim + 1 :])
    whole = (slice(None),) * dim
    if not axis.stacks(node):
        share, extra = divmod(total, size)
        edges = edges[rank : rank + 2] if len(edges) > 2 else edges
        start, stop = edges or (edge * share + min(edge, extra) for edge in (rank, rank + 1))
        return node._replace(shape=(*before, stop - start, *after), edges=()), (*whole, slice(start, stop), ...)
    if total != size:
        raise SchemaError(
            f"{path_name(node.path)} has size {total} at dim={axis.dim}, but the group has {size} rank(s); "
            'give one entry per rank, or pass mode="cat" to share out the entries'
        )
    names = node.names[:dim] + node.names[dim + 1 :]
    batch_dims = node.batch_dims and node.batch_dims - 1
    return node._replace(shape=before + after, names=names, batch_dims=batch_dims), (*whole, rank, ...)


def _join_node(node: Node, structures: Sequence[Structure], axis: Axis, left: bool) -> tuple[Node, Slots]:
    stacking, path = axis.stacks(node), node.path
    dim = axis.position(node, adding=stacking)
    shapes = map_distinct(lambda structure: tuple(structure.nodes[path].shape), structures)
    if stacking:
        total, edges = len(shapes), None
        names = node.names and (*node.names[:dim], None, *node.names[dim:])
        node = node._replace(names=names, batch_dims=None if node.batch_dims is None else node.batch_dims + 1)
    else:
        edges = [0, *itertools.accumulate(map(operator.itemgetter(dim), shapes))]
        total, shapes = edges[-1], map_distinct(lambda shape: (*shape[:dim], *shape[dim + 1 :]), shapes)
    widest = [max(sides) for sides in zip(*set(shapes), strict=True)]
    return node._replace(shape=(*widest[:dim], total, *widest[dim:])), Slots(shapes, widest, dim, edges, left)
