"""The shapes that come of splitting an input among the ranks, or of joining theirs."""

import functools
import itertools
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Literal, NamedTuple, TypeAlias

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
        dims = len(node.shape) if node.batch_dims is None else node.batch_dims
        if not -dims - adding <= self.dim < dims + adding:
            noun = "shape" if node.batch_dims is None else "batch size"
            found = f"{path_name(node.path)} has {noun} {list(node.shape[:dims])}"
            fix = "give it a batch dimension" if dims == 0 and not adding else "choose another dim"
            raise SchemaError(f'{found}, so mode="{self.mode}" finds no dim={self.dim}; {fix}')
        return self.dim % (dims + adding)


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
            node, cuts[node.path] = _split_node(node, axis, size, rank)
        nodes.append(node)
    return Piece(Structure(nodes), cuts)


@functools.lru_cache(CACHE_SIZE)
def join(structures: tuple[Structure, ...], axis: Axis, rank: int) -> Joined:
    """Joins structures that are known to agree. Key order and devices are those of `structures[rank]`."""
    nodes, slots, padded = [], {}, set()
    for path, node in structures[rank].nodes.items():
        if node.shaped:
            node, slots[path], even = _join_node(node, [each.nodes[path].shape for each in structures], axis)
            if not even:
                padded.add(path)
        nodes.append(node)
    return Joined(Structure(nodes), slots, padded)


def length(structure: Structure, axis: Axis) -> int:
    """Returns the size along `axis`, which everything in the structure must share."""
    lengths = {node.shape[axis.position(node)] for node in structure.nodes.values() if node.shaped}
    if len(lengths) != 1:
        raise SchemaError(
            f"return_counts needs one length per rank, but the parts of the input have {sorted(lengths)}; "
            "gather them in separate calls"
        )
    return lengths.pop()


def _split_node(node: Node, axis: Axis, size: int, rank: int) -> tuple[Node, Index]:
    dim = axis.position(node)
    before, total, after = tuple(node.shape[:dim]), node.shape[dim], tuple(node.shape[dim + 1 :])
    whole = (slice(None),) * dim
    if axis.mode == "cat":
        share, extra = divmod(total, size)
        start, count = rank * share + min(rank, extra), share + (rank < extra)
        return node._replace(shape=(*before, count, *after)), (*whole, slice(start, start + count), ...)
    if total != size:
        raise SchemaError(
            f"{path_name(node.path)} has size {total} at dim={axis.dim}, but the group has {size} rank(s); "
            'give one entry per rank, or pass mode="cat" to share out the entries'
        )
    names = node.names[:dim] + node.names[dim + 1 :]
    batch_dims = node.batch_dims and node.batch_dims - 1
    return node._replace(shape=before + after, names=names, batch_dims=batch_dims), (*whole, rank, ...)


def _join_node(node: Node, shapes: Sequence[tuple[int, ...]], axis: Axis) -> tuple[Node, list[Index], bool]:
    stacking = axis.mode == "stack"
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
    slots: list[Index] = [
        (*map(slice, shape[:dim]), place, *map(slice, shape[dim:]), ...)
        for shape, place in zip(shapes, places, strict=True)
    ]
    return node._replace(shape=(*widest[:dim], total, *widest[dim:])), slots, len(set(shapes)) == 1
