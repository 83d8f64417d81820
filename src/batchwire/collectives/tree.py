"""Takes TensorDicts and the containers around them apart, and puts them together again."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import is_dataclass_instance, is_namedtuple
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, UnbatchedTensor, is_tensorclass
from tensordict.utils import is_non_tensor

from batchwire.batch import assemble
from batchwire.collectives.jagged import Offsets, known_offsets, put_together, take_apart
from batchwire.collectives.structure import (
    CACHE_SIZE,
    LENGTHS,
    VALUES,
    Kind,
    Node,
    Path,
    Structure,
    path_name,
    structure_of,
)
from batchwire.errors import SchemaError

_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


class Flat(NamedTuple):
    """An input's structure and its leaves, in the order of the wire."""

    structure: Structure
    tensors: list[torch.Tensor]
    values: list[Any]


def flatten(value: object, *, note_grads: bool = False, jagged: bool = False) -> Flat:
    """Takes an input apart.

    With `note_grads`, the structure says which tensors require grad. Without `jagged`, jagged leaves are refused.
    """
    walk = _Walk(note_grads, jagged)
    walk.visit(value, (), None)
    structure, leaves = _checked_structure(tuple(walk.nodes)), walk.leaves
    if structure.nodes[()].kind == "constant":
        raise TypeError(
            "the input must be a TensorDict, a tensorclass, a tensor, or a list, tuple, dict or dataclass "
            f"of them, not {type(value).__name__}"
        )
    return Flat(
        structure, [leaves[path] for path in structure.tensor_paths], [leaves[n.path] for n in structure.values]
    )


@functools.lru_cache(CACHE_SIZE)
def _checked_structure(nodes: tuple[tuple[Any, ...], ...]) -> Structure:
    """Refuses what the nodes alone give away. A repeated call then has fewer questions to ask of each tensor."""
    structure = structure_of(nodes)
    for node in structure.tensors:
        if node.dtype in _QUANTIZED or (node.device and node.device.type == "meta"):
            raise SchemaError(f"{path_name(node.path)} is a meta or quantized tensor; pass a plain one")
    return structure


def offsets_in(value: object) -> list[torch.Tensor]:
    """Lists the offsets of an input's jagged leaves."""
    walk = _Walk(False, True)
    walk.visit(value, (), None)
    return walk.offsets


def build(
    structure: Structure,
    tensors: Iterable[torch.Tensor],
    values: Iterable[object],
    offsets: Sequence[torch.Tensor] = (),
) -> Any:
    """Puts a result together from its leaves, which are in the order of the wire.

    Jagged leaves whose rows have the same lengths share their offsets, which are taken from `offsets` if possible.
    """
    known = known_offsets(offsets) if offsets else {}
    built: dict[Path, Any] = dict(zip(structure.tensor_paths, tensors, strict=True))
    for node, value in zip(structure.values, values, strict=True):
        built[node.path] = value
    for node, paths in structure.branches:
        children = {path[-1]: built[path] for path in paths}
        if node.kind == "tensordict" and structure.is_simple:
            built[node.path] = assemble(children, batch_size=torch.Size(node.shape), device=node.device)
        else:
            built[node.path] = _container(node, children, known)
    return built[()]


class _Walk:
    """Visits an input from its root, and collects a node for each container and leaf, and each leaf by its path."""

    def __init__(self, note_grads: bool, jagged: bool) -> None:
        self.note_grads, self.jagged = note_grads, jagged
        self.offsets: list[torch.Tensor] = []
        self.nodes: list[tuple[Any, ...]] = []
        self.leaves: dict[Path, Any] = {}

    def visit(self, value: Any, path: Path, batch_dims: int | None) -> None:
        if isinstance(value, torch.Tensor):
            if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_nested:
                if self.jagged and value.layout is torch.jagged and not value.is_meta:
                    self._visit_jagged(value, path, batch_dims)
                    return
                _require_dense(value, path)
            # A bare tuple of a node's fields: this line runs for each leaf of each call.
            grad = self.note_grads and value.requires_grad
            self.nodes.append((path, "tensor", value.shape, batch_dims, value.dtype, value.device, grad))
            self.leaves[path] = value
        elif type(value) is TensorDict:
            self._visit_tensordict(value, path, batch_dims)
        elif is_non_tensor(value):
            dims = value.batch_dims if batch_dims is None else batch_dims
            self.nodes.append(Node(path, "non-tensor", value.batch_size, dims))
            self.leaves[path] = value
        elif isinstance(value, TensorDictBase) or is_tensorclass(value):
            self._visit_tensordict(value, path, batch_dims)
        elif is_dataclass_instance(value):
            fields = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
            self._visit_container("dataclass", type(value), fields, path)
        elif isinstance(value, Mapping):
            cls = dict if isinstance(value, collections.defaultdict) else type(value)
            self._visit_container("mapping", cls, value.items(), path)
        elif isinstance(value, list | tuple | collections.deque):
            kind: Kind = "namedtuple" if is_namedtuple(value) else "sequence"
            self._visit_container(kind, type(value), enumerate(value), path)
        else:
            self.nodes.append(Node(path, "constant"))
            self.leaves[path] = value

    def _visit_jagged(self, tensor: Any, path: Path, batch_dims: int | None) -> None:
        above = (node for node in self.nodes if node[0] == path[: len(node[0])])
        if any(not isinstance(size, int) or size < 0 for node in above for size in node[2]):
            raise SchemaError(f"{path_name(path)} is ragged in a batch dimension; end the batch size before that one")
        shape, values, lengths = take_apart(tensor)
        self.offsets.append(tensor.offsets())
        self.nodes.append(Node(path, "jagged", shape, batch_dims, tensor.dtype))
        for key, part in (VALUES, values), (LENGTHS, lengths):
            grad = self.note_grads and part.requires_grad
            self.nodes.append(Node((*path, key), "part", part.shape, None, part.dtype, part.device, grad))
            self.leaves[*path, key] = part

    def _visit_tensordict(self, td: Any, path: Path, batch_dims: int | None) -> None:
        batch_size = td.batch_size
        dims = len(batch_size) if batch_dims is None else batch_dims
        node = Node(path, "tensordict", batch_size, dims, device=td.device, names=tuple(td.names))
        plain = type(td) is TensorDict  # isinstance is slow for abstract classes
        if not plain and not isinstance(td, TensorDictBase):
            node = node._replace(kind="tensorclass", type=type(td))
        self.nodes.append(node)
        lazy = not plain and isinstance(td, LazyStackedTensorDict)
        for key, child in _stacked_items(td, path) if lazy else td.items():
            self.visit(child, (*path, key), dims)

    def _visit_container(self, kind: Kind, cls: type, items: Iterable[tuple[Any, Any]], path: Path) -> None:
        self.nodes.append(Node(path, kind, type=cls))
        for key, child in items:
            if type(key) not in (str, int):
                raise SchemaError(f"{path_name(path)} has the key {key!r}; use strings or ints as keys")
            self.visit(child, (*path, key), None)


def _require_dense(tensor: torch.Tensor, path: Path) -> None:
    if isinstance(tensor, UnbatchedTensor):
        raise SchemaError(f"{path_name(path)} is an UnbatchedTensor; send its data beside the TensorDict")
    if tensor.layout is torch.jagged:
        raise SchemaError(f"{path_name(path)} is jagged, which this call cannot take; pass its values(), or pad it")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise SchemaError(f"{path_name(path)} is sparse or nested; make it dense, or give it layout=torch.jagged")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise SchemaError(f"{path_name(path)} is a {type(tensor).__name__}; pass its local, plain tensor")


def _stacked_items(stack: LazyStackedTensorDict, path: Path) -> list[tuple[str, Any]]:
    # A lazy stack hides the keys that some of its members lack.
    keys = [set(member.keys()) for member in stack.tensordicts]
    partial = set().union(*keys).difference(stack.keys())
    if partial:
        name = path_name((*path, min(partial)))
        raise SchemaError(f"{name} is in only some members of a lazy stack; add it to all, or exclude it")
    try:
        return list(stack.items())
    except RuntimeError as error:
        raise SchemaError(
            f"{path_name(path)} is a lazy stack that needs padding, since its members differ in shape. Pad them first, "
            "as tensordict.pad_sequence(stack.tensordicts) does"
        ) from error


def _container(node: Node, children: dict[Any, Any], offsets: Offsets) -> Any:
    """Builds what a node stands for from its children."""
    if node.kind == "jagged":
        return put_together(node.shape, children[VALUES], children[LENGTHS], offsets)
    if node.shaped:
        names: Any = node.names if any(node.names) else None
        td = TensorDict(children, node.shape, device=node.device, names=names)
        return td if node.kind == "tensordict" else _class_of(node).from_tensordict(td)
    cls = _class_of(node)
    if node.kind == "mapping":
        return cls(children)
    if node.kind == "sequence":
        return cls(list(children.values()))
    if node.kind == "namedtuple":
        return cls(*children.values())
    # Not through __init__, which would apply __post_init__ to the values a second time.
    instance = cls.__new__(cls)
    for name, child in children.items():
        object.__setattr__(instance, name, child)
        if isinstance(instance, dict) and child is not None:  # as transformers' ModelOutput is
            instance[name] = child
    return instance


def _class_of(node: Node) -> Any:
    """Returns a container's class. Another rank names it, and it is looked up only in modules that are imported."""
    if not isinstance(node.type, str):
        return node.type
    module, _, name = node.type.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        raise SchemaError(
            f"{path_name(node.path)} is a {module}.{name}, which this rank cannot find. "
            "Define the class at the top of a module that this rank imports, or pass a template, not None."
        )
    return found
