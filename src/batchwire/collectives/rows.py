"""Picks rows out of an input, and arranges an input so that each rank's piece of it is one slice of each tensor."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchwire.collectives import jagged, shapes, tree, values
from batchwire.collectives.shapes import Axis
from batchwire.collectives.structure import BYTES, LENGTHS, VALUES, Node, Path, Structure, path_name, structure_of
from batchwire.collectives.tree import Flat
from batchwire.dtypes import dtype_name
from batchwire.errors import SchemaError


class Rows:
    """The entries of an input along an axis. Picking some costs no more than those that are picked."""

    def __init__(self, flat: Flat, axis: Axis) -> None:
        self._structure, self._axis = flat.structure, axis
        self.count = shapes.length(flat.structure, axis)
        self._tensors = dict(zip(flat.structure.tensor_paths, flat.tensors, strict=True))
        self._arrays = list(map(values.as_array, flat.structure.values, flat.values))
        for node, leaf in zip(flat.structure.values, flat.values, strict=True):
            # Such a list or array would be one value for all rows, where it most likely has one for each.
            listed = node.kind == "constant" and flat.structure.nodes[node.path[:-1]].kind == "sequence"
            if listed or isinstance(leaf, np.ndarray):
                name = path_name(node.path[:-1] if listed else node.path)
                raise SchemaError(f"{name} has values that cannot follow the rows; put a list of them in a TensorDict")
        self._starts = {}
        for path in flat.structure.jagged:
            lengths = self._tensors[*path, LENGTHS].numpy()
            self._starts[path] = lengths.cumsum() - lengths

    def numbers(self, name: str, given: Any, *, whole: bool) -> np.ndarray:
        """Checks an argument that has a finite number for each row, none of which is negative."""
        array = np.asarray(given.tolist() if isinstance(given, torch.Tensor) else given)
        noun = "integer" if whole else "number"
        if array.shape != (self.count,):
            raise ValueError(
                f"{name} must have one {noun} for each of {self.count} rows, not shape {list(array.shape)}"
            )
        if array.size and array.dtype.kind not in ("iu" if whole else "iuf"):
            held = dtype_name(given.dtype) if isinstance(given, torch.Tensor) else array.dtype.name
            raise TypeError(f"{name} must hold {noun}s, not {held} values")
        checked = array.astype(np.int64 if whole else np.float64)
        for row in np.flatnonzero(~np.isfinite(checked) | (checked < 0))[:1]:
            raise ValueError(f"{name} is {array[row]} at row {row}, but must be finite and not negative")
        return checked

    def pick(self, rows: np.ndarray) -> Flat:
        """Copies these rows, in this order. The values of the result are arrays, as from `values.as_array`."""
        nodes, tensors, index = dict(self._structure.nodes), {}, torch.from_numpy(rows)
        for path, node in nodes.items():
            if not node.shaped:
                continue
            dim, size = self._axis.position(node), len(rows)
            if node.kind == "part" and path[-1] == VALUES:
                lengths = self._tensors[*path[:-1], LENGTHS].numpy()[rows]
                tensors[path] = jagged.select(self._tensors[path], self._starts[path[:-1]][rows], lengths)
                size = len(tensors[path])
            elif path in self._tensors:
                tensors[path] = self._tensors[path].index_select(dim, index.to(node.device))
            nodes[path] = node._replace(shape=(*node.shape[:dim], size, *node.shape[dim + 1 :]))
        arrays = [
            array.take(rows, self._axis.position(node)) if array.ndim else array
            for node, array in zip(self._structure.values, self._arrays, strict=True)
        ]
        return _flat(nodes, tensors, arrays)

    def take(self, rows: np.ndarray, offsets: Sequence[torch.Tensor] = ()) -> Any:
        """Returns what indexing with `rows` gives, for any input. `offsets` are as for `tree.build`."""
        structure, tensors, arrays = self.pick(rows)
        return tree.build(structure, tensors, map(values.from_array, structure.values, arrays), offsets)


def deal(flat: Flat, axis: Axis, ranks: Sequence[int], dst: Any = None) -> tuple[Structure, list[torch.Tensor]]:
    """Returns an input as the tensors to split among the global `ranks`, evenly or with each row going to its `dst`.

    The structure holds the edges of pieces that are uneven. Leaves that are not tensors become bytes for each
    receiver, so that text goes only where its row goes.
    """
    if dst is not None:
        rows = Rows(flat, axis)
        receivers = _within_group(rows.numbers("dst", dst, whole=True), ranks)
        structure, tensors, arrays = rows.pick(receivers.argsort(kind="stable"))
        root = structure.nodes[()]._replace(edges=_edges(np.bincount(receivers, minlength=len(ranks)).tolist()))
        structure = structure_of(tuple({**structure.nodes, (): root}.values()))
    else:
        structure, tensors = flat.structure, flat.tensors
        arrays = list(map(values.as_array, structure.values, flat.values))
    if not structure.jagged and not arrays:
        return structure, tensors
    nodes, by_path = dict(structure.nodes), dict(zip(structure.tensor_paths, tensors, strict=True))
    cuts = [shapes.split(structure, axis, len(ranks), rank).cuts for rank in range(len(ranks))]
    for path in structure.jagged:
        lengths = by_path[*path, LENGTHS].numpy()
        edges = _edges([int(lengths[cut[*path, LENGTHS]].sum()) for cut in cuts])
        nodes[*path, VALUES] = nodes[*path, VALUES]._replace(edges=edges)
    for node, array in zip(structure.values, arrays, strict=True):
        texts = [values.dump_arrays([node], [array[cut[node.path]] if array.ndim else array]) for cut in cuts]
        path = (*node.path, BYTES)
        data = by_path[path] = torch.frombuffer(bytearray().join(texts), dtype=torch.uint8)
        nodes[path] = Node(path, "part", data.shape, device=data.device, edges=_edges(list(map(len, texts))))
    return _flat(nodes, by_path, arrays)[:2]


def _within_group(dst: np.ndarray, ranks: Sequence[int]) -> np.ndarray:
    for row in np.flatnonzero(~np.isin(dst, ranks))[:1]:
        raise ValueError(f"dst is {dst[row]} at row {row}, which is not one of the group's global ranks, {list(ranks)}")
    order = np.argsort(ranks)
    return order[np.searchsorted(ranks, dst, sorter=order)]


def _edges(sizes: list[int]) -> tuple[int, ...]:
    return (0, *itertools.accumulate(sizes))


def _flat(nodes: dict[Path, Node], tensors: dict[Path, torch.Tensor], arrays: list[np.ndarray]) -> Flat:
    structure = structure_of(tuple(nodes.values()))
    return Flat(structure, [tensors[path] for path in structure.tensor_paths], arrays)
