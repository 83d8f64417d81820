"""The shapes that come of splitting an input among the ranks, or of joining theirs."""

import functools
import itertools
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Literal, NamedTuple, TypeAlias

from batchwire.collectives.padding import Padding
from batchwire.collectives.structure import CACHE_SIZE, Node, Path, Structure, path_name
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
        return self.mode == "stack" and node.kind != "part"


class Piece(NamedTuple):
    """The part of an input that goes to one rank: its structure, and the index that cuts it out of each leaf."""

    structure: Structure
    cuts: dict[Path, Index]


class Joined(NamedTuple):
    """The structure of a gather's result, the slot that each rank fills in each leaf, and the leaves with padding."""

    structure: Structure
    slots: dict[Path, list[Index]]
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
    has_edges = any(node.edges for node in structure.nodes.values())
    return not has_edges and not any(node.shape[axis.position(node)] % size for node in structure.tensors)


@functools.lru_cache(CACHE_SIZE)
def join(structures: tuple[Structure, ...], axis: Axis, rank: int, padding: Padding | None = None) -> Joined:
    """Joins structures that are known to agree. Key order and devices are those of `structures[rank]`."""
    nodes, slots, padded = [], {}, set()
    for path, node in structures[rank].nodes.items():
        if node.shaped:
            left = padding is not None and padding.is_left(path)
            node, slots[path], even = _join_node(node, [each.nodes[path].shape for each in structures], axis, left)
            if not even:
                padded.add(path)
        nodes.append(node)
    return Joined(Structure(nodes), slots, padded)


def length(structure: Structure, axis: Axis) -> int:
    """Returns the size along `axis`, which everything in the structure must share."""
    nodes = (node for node in structure.nodes.values() if node.shaped and node.kind != "part")
    lengths = {node.shape[axis.position(node)] for node in nodes}
    if len(lengths) != 1:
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
        start, stop = edges[rank : rank + 2] or (edge * share + min(edge, extra) for edge in (rank, rank + 1))
        return node._replace(shape=(*before, stop - start, *after), edges=()), (*whole, slice(start, stop), ...)
    if total != size:
        raise SchemaError(
            f"{path_name(node.path)} has size {total} at dim={axis.dim}, but the group has {size} rank(s); "
            'give one entry per rank, or pass mode="cat" to share out the entries'
        )
    names = node.names[:dim] + node.names[dim + 1 :]
    batch_dims = node.batch_dims and node.batch_dims - 1
    return node._replace(shape=before + after, names=names, batch_dims=batch_dims), (*whole, rank, ...)


def _join_node(node: Node, shapes: Sequence[tuple[int, ...]], axis: Axis, left: bool) -> tuple[Node, list[Index], bool]:
    stacking = axis.stacks(node)
    dim = axis.position(node, adding=stacking)
    places: Sequence[int | slice]
    if stacking:
        total, places = len(shapes), range(len(shapes))
        names = node.names and (*node.names[:dim], None, *node.names[dim:])
        node = node._replace(names=names, batch_dims=None if node.batch_dims is None else node.batch_dims + 1)
    else:
        edges = [0, *itertools.accumulate(shape[dim] for shape in shapes)]
        total, places = edges[-1], list(itertools.starmap(slice, itertools.pairwise(edges)))
        shapes = [(*shape[:dim], *shape[dim + 1 :]) for shape in shapes]
    widest = [max(sides) for sides in zip(*shapes, strict=True)]
    slots: list[Index] = []
    for shape, place in zip(shapes, places, strict=True):
        spans = [slice(most - size, most) if left else slice(size) for size, most in zip(shape, widest, strict=True)]
        slots.append((*spans[:dim], place, *spans[dim:], ...))
    return node._replace(shape=(*widest[:dim], total, *widest[dim:])), slots, len(set(shapes)) == 1
