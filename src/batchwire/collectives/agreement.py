"""What each rank asks for, and the error that says how the ranks differ."""

import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from batchwire.collectives.jagged import RAGGED
from batchwire.collectives.padding import Padding
from batchwire.collectives.shapes import Axis
from batchwire.collectives.structure import CACHE_SIZE, Node, Structure, cached_for_few, path_name
from batchwire.dtypes import dtype_name
from batchwire.errors import MismatchError

Arguments: TypeAlias = tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False)
class Signature:
    """Describes one rank's call. It has no structure if the call is invalid, or if a receiver passed no template."""

    operation: str
    arguments: Arguments
    structure: Structure | None
    error: str = ""

    @functools.cached_property
    def text(self) -> bytes:
        return self._json(self.structure.nodes.values() if self.structure else ())

    @functools.cached_property
    def digest(self) -> bytes:
        """A hash that is equal for calls that differ only in key order and devices."""
        nodes = (node._replace(device=None) for node in (self.structure.sorted if self.structure else ()))
        return hashlib.blake2b(self._json(nodes), digest_size=16).digest()

    def text_for(self, rank: int) -> bytes:
        """The text with only the edges of one rank's piece, which does not grow with the number of ranks."""
        nodes = self.structure.nodes.values() if self.structure else ()
        return self._json(node._replace(edges=node.edges[rank : rank + 2]) if node.edges else node for node in nodes)

    def _json(self, nodes: Iterable[Node]) -> bytes:
        fields = [self.operation, self.arguments, [node.to_json() for node in nodes], self.error]
        return json.dumps(fields, separators=(",", ":")).encode()


signature_of = functools.lru_cache(CACHE_SIZE)(Signature)


@functools.lru_cache(CACHE_SIZE)
def parse_signature(text: bytes) -> Signature:
    operation, arguments, nodes, error = json.loads(text)
    structure = Structure(map(Node.from_json, nodes)) if nodes else None
    return Signature(operation, tuple(map(tuple, arguments)), structure, error)


class FreeSizes(NamedTuple):
    """Says which sizes may differ between ranks: the one along `join`, and those that `padding` fills out.

    `advice`, if there is any, replaces the usual advice in the error for any other difference.
    """

    join: Axis | None = None
    padding: Padding | None = None
    advice: str = ""

    def fixed_shape(self, node: Node) -> tuple[int | None, ...]:
        """The node's shape, with `None` for each size that is free."""
        if node.kind == "part":
            return ()  # Its parent has every size that must agree.
        if self.join is None or not node.shaped:
            return tuple(node.shape)
        pads = self.padding is not None and node.kind != "jagged"
        if self.padding and node.kind == "tensor":
            pads = self.padding.value(node.path) is not None
        along = self.join.position(node) if self.join.mode == "cat" else None
        return tuple(
            None if dim == along or (pads and dim >= (node.batch_dims or 0)) else size
            for dim, size in enumerate(node.shape)
        )


def require_agreement(signatures: Sequence[Signature], ranks: Sequence[int], free_sizes: FreeSizes) -> None:
    """Raises a `MismatchError` for the first difference. `ranks` are the global ranks of the signatures."""
    if not _agree(frozenset(signatures), free_sizes):
        operations = " and ".join(dict.fromkeys(signature.operation for signature in signatures))
        raise MismatchError(f"{operations}: {_difference(dict(zip(ranks, signatures, strict=True)), free_sizes)}")


def ranks_by(found: Iterable[tuple[int, str]]) -> dict[str, str]:
    """Takes pairs of a rank and a description, and names the ranks of each description, as in `ranks 0-2, 5`."""
    spans: dict[str, list[list[int]]] = {}
    for rank, description in sorted(found):
        runs = spans.setdefault(description, [])
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    return {
        description: ("rank " if sum(map(len, runs)) == 1 else "ranks ")
        + ", ".join("-".join(map(str, run)) for run in runs)
        for description, runs in spans.items()
    }


def _contrast(found: dict[int, str]) -> str:
    """Returns a phrase such as `a on rank 0 but b on ranks 1-2`, which is empty where the ranks agree."""
    first, *others = (f"{description} on {ranks}" for description, ranks in ranks_by(found.items()).items())
    return f"{first} but {' and '.join(others)}" if others else ""


@cached_for_few
def _agree(signatures: frozenset[Signature], free_sizes: FreeSizes) -> bool:
    return not _difference(dict(enumerate(signatures)), free_sizes)


def _difference(calls: dict[int, Signature], free_sizes: FreeSizes) -> str:
    return _difference_in_calls(calls) or _difference_in_structures(calls, free_sizes)


def _difference_in_calls(calls: dict[int, Signature]) -> str:
    errors = ranks_by((rank, call.error) for rank, call in calls.items() if call.error)
    if errors:
        return "; ".join(f"the call is invalid on {ranks}: {error}" for error, ranks in errors.items())
    found = _contrast({rank: call.operation for rank, call in calls.items()})
    if found:
        return f"the operation is {found}. Every rank must make the same calls in the same order."
    arguments = {rank: dict(call.arguments) for rank, call in calls.items()}
    for name in next(iter(arguments.values())):
        found = _contrast({rank: given[name] for rank, given in arguments.items()})
        if found:
            return f"{name} is {found}. It must be the same on every rank."
    return ""


def _difference_in_structures(calls: dict[int, Signature], free_sizes: FreeSizes) -> str:
    structures = {rank: call.structure for rank, call in calls.items() if call.structure}
    paths = {path for structure in structures.values() for path in structure.nodes}
    for path in sorted(paths, key=lambda path: (len(path), repr(path))):
        name = path_name(path)
        nodes = {rank: structure.nodes[path] for rank, structure in structures.items() if path in structure.nodes}
        if len(nodes) < len(structures):
            found = _contrast({rank: "present" if rank in nodes else "missing" for rank in structures})
            return f"{name} is {found}. {free_sizes.advice or 'Every rank must have the same keys.'}"
        advice = _advice_for(list(nodes.values()), free_sizes)
        if advice:
            found = _contrast({rank: describe(node) for rank, node in nodes.items()})
            return f"{name} is {found}. {free_sizes.advice or advice}"
        if len({node.op for node in nodes.values()}) > 1:
            found = _contrast({rank: f'"{node.op}"' for rank, node in nodes.items()})
            return f"the op for {name} is {found}. It must be the same on every rank."
    return ""


def _advice_for(nodes: list[Node], free_sizes: FreeSizes) -> str:
    """Says what to do about nodes of one path that differ. The text is empty if they agree."""
    if len({(node.kind, node.type_name, node.dtype, len(node.shape), node.names) for node in nodes}) == 1:
        if len({free_sizes.fixed_shape(node) for node in nodes}) == 1:
            return ""
        if free_sizes.join and nodes[0].kind != "jagged":
            padded = free_sizes._replace(padding=Padding.parse(0, "right"))
            can_pad = len({padded.fixed_shape(node) for node in nodes}) == 1
            if can_pad and (free_sizes.join.mode == "cat" or nodes[0].batch_dims is not None):
                fix = "Add its key to pad_value" if free_sizes.padding else "Pass pad_value="
                return f"{fix} to pad it to the largest size."
            if free_sizes.join.mode == "stack":
                return 'Pass mode="cat" to join ranks of different lengths.'
            return f"Batch sizes may differ only at dim={free_sizes.join.dim}."
    return "Make it the same on every rank."


def describe(node: Node) -> str:
    """Spells a node's kind, dtype and shape for an error message."""
    if node.kind == "tensor":
        return f"{dtype_name(node.dtype)} {list(node.shape)}"
    if node.kind == "jagged":
        return f"jagged {dtype_name(node.dtype)} {list(node.shape)}".replace(str(RAGGED), "j")
    plain = {"tensordict": "TensorDict", "non-tensor": "non-tensor leaf", "constant": "plain value"}
    noun = plain.get(node.kind) or node.type_name.removeprefix("builtins:").replace(":", ".")
    size = f" of batch size {list(node.shape)}" if node.shaped else ""
    return f"a {noun}{size}" + (f" with names {list(node.names)}" if any(node.names) else "")
