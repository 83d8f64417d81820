"""The structure of a collective's input, without its data."""

import builtins
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch

from batchwire.batch import CPU
from batchwire.collectives.bundle import Bundle
from batchwire.dtypes import as_dtype, dtype_name
from batchwire.schema import key_name

CACHE_SIZE = 256
"""How many plans of each kind are kept. Ragged batches bring new shapes for ever."""

Path: TypeAlias = tuple[str | int, ...]
Kind: TypeAlias = Literal[
    "tensor",
    "jagged",
    "part",  # a tensor that carries some of its parent's data, and is always split and joined along its dim 0
    "non-tensor",  # in a TensorDict, so it has a batch size
    "constant",  # in any other container, so it has none
    "tensordict",
    "tensorclass",
    "mapping",
    "sequence",
    "namedtuple",
    "dataclass",
]

VALUES, LENGTHS, BYTES = "values", "lengths", "bytes"
"""The keys of parts. A jagged leaf has the first two, and a leaf that is not a tensor has the last when it is split."""

_CACHED_RANKS = 16
_Rule = TypeVar("_Rule")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Node(NamedTuple):
    """One leaf or container."""

    path: Path
    kind: Kind
    shape: tuple[int, ...] = ()
    batch_dims: int | None = None
    """The batch dimensions of the outermost TensorDict at or above this node, if there is one."""
    dtype: torch.dtype = torch.uint8
    device: torch.device | None = None
    requires_grad: bool = False
    names: tuple[str | None, ...] = ()
    type: builtins.type | str = ""
    """A container's class, or its name when the node came from another rank."""
    op: str = ""
    edges: tuple[int, ...] = ()
    """Where the ranks' pieces begin and end, if a split is not even. The root's hold for each node that has none.

    A node from another rank may have only the two of this rank's piece.
    """

    @property
    def shaped(self) -> bool:
        """Whether the node has a shape or a batch size, along which it can be split and joined."""
        return self.kind in ("tensor", "jagged", "part", "non-tensor", "tensordict", "tensorclass")

    @property
    def type_name(self) -> str:
        if isinstance(self.type, str):
            return self.type
        # A spawned process knows the main script by another name.
        return f"{self.type.__module__.replace('__mp_main__', '__main__')}:{self.type.__qualname__}"

    def to_json(self) -> list[Any]:
        device = self.device and self.device.type
        head = [self.path, self.kind, self.shape, self.batch_dims, dtype_name(self.dtype), device]
        return [*head, self.requires_grad, self.names, self.type_name, self.op, *self.edges]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Node":
        path, kind, shape, batch_dims, dtype, device, requires_grad, names, type_name, op, *edges = fields
        head = (tuple(path), kind, tuple(shape), batch_dims, as_dtype(dtype), device and torch.device(device))
        return cls(*head, requires_grad, tuple(names), type_name, op, tuple(edges))


class Structure:
    """The nodes of one input. Structures are cached, so they hash by identity.

    `nodes` keeps this rank's insertion order, parents first. `tensors` and `values` list the leaves in the
    order of the wire, which is the same on every rank.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.path: node for node in nodes}
        self.sorted = sorted(self.nodes.values(), key=lambda node: repr(node.path))
        self.tensors = [node for node in self.sorted if node.kind in ("tensor", "part")]
        self.jagged = [node.path for node in self.sorted if node.kind == "jagged"]
        self.values = [node for node in self.sorted if node.kind in ("non-tensor", "constant")]
        self.tensor_paths = [node.path for node in self.tensors]
        self.has_edges = any(node.edges for node in self.sorted)
        self.devices = {node.device for node in self.tensors if node.device}

    @functools.cached_property
    def bundle(self) -> Bundle:
        return Bundle((node.dtype, node.shape, node.op) for node in self.tensors)

    @functools.cached_property
    def is_simple(self) -> bool:
        """Whether TensorDict() would have nothing to do: no leaf to wrap or move, and no name to pass on."""
        holders = [node for node in self.sorted if node.kind in ("tensordict", "tensorclass")]
        unusual = any(any(node.names) or node.device not in (None, CPU) for node in holders)
        return not (self.values or self.jagged or unusual)

    @functools.cached_property
    def branches(self) -> list[tuple[Node, list[Path]]]:
        """Lists each container with the paths of its children. Children come before their parents."""
        leaves = {node.path for node in self.tensors + self.values}
        children: dict[Path, list[Path]] = {path: [] for path in self.nodes if path not in leaves}
        for path in self.nodes:
            if path and path[:-1] in children:
                children[path[:-1]].append(path)
        return [(self.nodes[path], paths) for path, paths in reversed(children.items())]

    def place(self, tensors: list[torch.Tensor], found_on: torch.device) -> list[torch.Tensor]:
        """Moves tensors that are all on `found_on` to the devices of their nodes."""
        if self.devices <= {found_on}:
            return tensors
        return [tensor.to(node.device) for tensor, node in zip(tensors, self.tensors, strict=True)]


@functools.lru_cache(CACHE_SIZE)
def structure_of(nodes: tuple[tuple[Any, ...], ...]) -> Structure:
    """Returns the one structure that has these nodes, each of which may be a bare tuple of its first fields."""
    return Structure(Node(*fields) for fields in nodes)


def cached_for_few(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Caches a plan whose first argument has an item for each rank, unless there are so many as to fill the memory."""
    cached = functools.lru_cache(CACHE_SIZE)(function)
    return lambda items, *others: (cached if len(items) <= _CACHED_RANKS else function)(items, *others)


def map_distinct(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Calls the function once for each distinct item. Among many ranks, most bring the same."""
    results = {item: function(item) for item in set(items)}
    return list(map(results.__getitem__, items))


def rules_of(argument: Any) -> tuple[tuple[Path, Any], ...]:
    """Lists the paths and values of an argument that is a dict by key, or else one value for the whole input."""
    if not isinstance(argument, Mapping):
        return (((), argument),)
    return tuple((key if isinstance(key, tuple) else (key,), value) for key, value in argument.items())


def rule_for(path: Path, rules: Mapping[Path, _Rule]) -> _Rule | None:
    """Returns the rule of the longest prefix of `path` that has one."""
    prefixes = (path[:length] for length in range(len(path), -1, -1))
    return next((rules[prefix] for prefix in prefixes if prefix in rules), None)


def path_name(path: Path) -> str:
    """Spells a path for an error message."""
    if not path:
        return "the input"
    if all(isinstance(part, str) for part in path):
        return key_name(tuple(map(str, path)))
    return "input" + "".join(f"[{key_name((part,)) if isinstance(part, str) else part}]" for part in path)
