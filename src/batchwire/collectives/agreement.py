"""What each rank asks for, and the error that says how the ranks differ."""

import functools
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from batchwire.collectives.geometry import Axis
from batchwire.collectives.layout import CACHE_SIZE, Layout, Node, path_name
from batchwire.dtypes import dtype_name
from batchwire.errors import MismatchError

Arguments: TypeAlias = tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False)
class Signature:
    """One rank's call. A rank that passes no template has no layout, nor has one whose call is invalid."""

    operation: str
    arguments: Arguments
    layout: Layout | None
    error: str = ""

    @functools.cached_property
    def text(self) -> bytes:
        return self._json(self.layout.nodes.values() if self.layout else ())

    @functools.cached_property
    def digest(self) -> bytes:
        """Equal for calls that differ only in key order and devices."""
        nodes = (node._replace(device=None) for node in (self.layout.sorted if self.layout else ()))
        return hashlib.blake2b(self._json(nodes), digest_size=16).digest()

    def _json(self, nodes: Iterable[Node]) -> bytes:
        fields = [self.operation, self.arguments, [node.to_json() for node in nodes], self.error]
        return json.dumps(fields, separators=(",", ":")).encode()


signature_of = functools.lru_cache(CACHE_SIZE)(Signature)


@functools.lru_cache(CACHE_SIZE)
def parse_signature(text: bytes) -> Signature:
    operation, arguments, nodes, error = json.loads(text)
    layout = Layout(map(Node.from_json, nodes)) if nodes else None
    return Signature(operation, tuple(map(tuple, arguments)), layout, error)


class Slack(NamedTuple):
    """Which sizes may differ between ranks, and the advice for those that may not."""

    join: Axis | None = None
    pad: bool = False
    advice: str = ""

    def fixed_shape(self, node: Node) -> tuple[int | None, ...]:
        """The node's shape, with `None` for each size that is free."""
        if self.join is None or not node.shaped:
            return tuple(node.shape)
        along = self.join.position(node) if self.join.mode == "cat" else None
        return tuple(
            None if dim == along or (self.pad and dim >= (node.batch_dims or 0)) else size
            for dim, size in enumerate(node.shape)
        )


@functools.lru_cache(CACHE_SIZE)
def require_agreement(signatures: tuple[Signature, ...], ranks: tuple[int, ...], slack: Slack) -> None:
    """Raise a `MismatchError` for the first difference. `ranks` are the global ranks of the signatures."""
    calls = dict(zip(ranks, signatures, strict=True))
    if problem := _difference_in_calls(calls) or _difference_in_layouts(calls, slack):
        operations = " and ".join(dict.fromkeys(signature.operation for signature in signatures))
        raise MismatchError(f"{operations}: {problem}")


def ranks_by(found: Iterable[tuple[int, str]]) -> dict[str, str]:
    """For each description, the ranks that it fits, as in `ranks 0-2, 5`."""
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
    """`a on rank 0 but b on ranks 1-2`, or nothing where the ranks agree."""
    first, *others = (f"{description} on {ranks}" for description, ranks in ranks_by(found.items()).items())
    return f"{first} but {' and '.join(others)}" if others else ""


def _difference_in_calls(calls: dict[int, Signature]) -> str:
    if errors := ranks_by((rank, call.error) for rank, call in calls.items() if call.error):
        return "; ".join(f"the call is invalid on {ranks}: {error}" for error, ranks in errors.items())
    if found := _contrast({rank: call.operation for rank, call in calls.items()}):
        return f"the operation is {found}. Every rank must make the same calls in the same order."
    arguments = {rank: dict(call.arguments) for rank, call in calls.items()}
    for name in next(iter(arguments.values())):
        if found := _contrast({rank: given[name] for rank, given in arguments.items()}):
            return f"{name} is {found}. It must be the same on every rank."
    return ""


def _difference_in_layouts(calls: dict[int, Signature], slack: Slack) -> str:
    layouts = {rank: call.layout for rank, call in calls.items() if call.layout}
    paths = {path for layout in layouts.values() for path in layout.nodes}
    for path in sorted(paths, key=lambda path: (len(path), repr(path))):
        name = path_name(path)
        nodes = {rank: layout.nodes[path] for rank, layout in layouts.items() if path in layout.nodes}
        if len(nodes) < len(layouts):
            found = _contrast({rank: "present" if rank in nodes else "missing" for rank in layouts})
            return f"{name} is {found}. {slack.advice or 'Every rank must have the same keys.'}"
        if advice := _advice_for(list(nodes.values()), slack):
            found = _contrast({rank: _describe(node) for rank, node in nodes.items()})
            return f"{name} is {found}. {slack.advice or advice}"
        if len({node.op for node in nodes.values()}) > 1:
            found = _contrast({rank: f'"{node.op}"' for rank, node in nodes.items()})
            return f"the op for {name} is {found}. It must be the same on every rank."
    return ""


def _advice_for(nodes: list[Node], slack: Slack) -> str:
    """What to do about nodes of one path that differ, or nothing if they agree."""
    if len({(node.kind, node.type_name, node.dtype, len(node.shape), node.names) for node in nodes}) == 1:
        if len({slack.fixed_shape(node) for node in nodes}) == 1:
            return ""
        if slack.join:
            can_pad = len({slack._replace(pad=True).fixed_shape(node) for node in nodes}) == 1
            if can_pad and (slack.join.mode == "cat" or nodes[0].batch_dims is not None):
                return "Pass pad_value= to pad it to the largest size."
            if slack.join.mode == "stack":
                return 'Pass mode="cat" to join ranks of different lengths.'
            return f"Batch sizes may differ only at dim={slack.join.dim}."
    return "Make it the same on every rank."


def _describe(node: Node) -> str:
    if node.kind == "tensor":
        return f"{dtype_name(node.dtype)} {list(node.shape)}"
    plain = {"tensordict": "TensorDict", "non-tensor": "non-tensor leaf", "constant": "plain value"}
    noun = plain.get(node.kind) or node.type_name.removeprefix("builtins:").replace(":", ".")
    size = f" of batch size {list(node.shape)}" if node.shaped else ""
    return f"a {noun}{size}" + (f" with names {list(node.names)}" if any(node.names) else "")
