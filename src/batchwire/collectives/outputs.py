"""The `out=` of a broadcast or an all-reduce: what it must be, and which of its tensors the data can arrive in."""

import collections
import functools
from collections.abc import Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch

from batchwire.collectives import tree
from batchwire.collectives.agreement import describe
from batchwire.collectives.allocation import empty
from batchwire.collectives.bundle import is_plain
from batchwire.collectives.structure import CACHE_SIZE, Node, Path, Structure, path_name
from batchwire.errors import SchemaError


class Output:
    """Checks that `out` can hold a result of the structure `expected`, which this rank makes from `inputs`."""

    def __init__(self, out: Any, expected: Structure, inputs: Sequence[torch.Tensor]) -> None:
        try:
            structure, self._tensors, _ = tree.flatten(out)
        except (SchemaError, TypeError) as error:
            raise SchemaError(f"out cannot hold a result: {error}") from error
        _require_fit(structure, expected)
        self._out, self._structure = out, structure
        for node, tensor in zip(structure.tensors, self._tensors, strict=True):
            _require_writable(out, node.path, tensor)
        for node in structure.values:
            parent = _find(out, node.path[:-1])
            if not isinstance(parent, MutableMapping | MutableSequence) or getattr(parent, "is_locked", False):
                raise SchemaError(
                    f"{path_name(node.path)} is not a tensor, and out does not let it be replaced; "
                    "send it in a call without out"
                )
        shared = _sharing_memory(self._tensors, inputs)
        if shared:
            _require_tied_inputs(structure, self._tensors, inputs)
        self.places = [
            tensor.detach() if is_plain(tensor) and index not in shared else None
            for index, tensor in enumerate(self._tensors)
        ]
        """For each tensor of the result, the memory of `out` in which it may arrive, if there is any."""

    def fill(self, tensors: Sequence[torch.Tensor], values: Iterable[object]) -> Any:
        """Copies into `out` the leaves that did not arrive there, and returns it."""
        for target, place, tensor in zip(self._tensors, self.places, tensors, strict=True):
            if tensor is not place:
                target.detach().copy_(tensor.to(target.device))
        # Autograd does not see a backend's writes, and would use a changed weight in an earlier graph's backward pass.
        torch.autograd.graph.increment_version(self._tensors)
        for node, value in zip(self._structure.values, values, strict=True):
            _find(self._out, node.path[:-1])[node.path[-1]] = value
        return self._out


def allocate(nodes: Sequence[Node], out: Output | None) -> list[torch.Tensor]:
    """Returns a plain tensor for each node of a result, which is one of `out` where that is possible."""
    places = out.places if out else [None] * len(nodes)
    return [empty(node) if place is None else place for node, place in zip(nodes, places, strict=True)]


@functools.lru_cache(CACHE_SIZE)
def _require_fit(out: Structure, expected: Structure) -> None:
    found, wanted = ({node.path: describe(node) for node in s.tensors + s.values} for s in (out, expected))
    for path in {**wanted, **found}:
        if found.get(path) != wanted.get(path):
            raise SchemaError(
                f"{path_name(path)} is {wanted.get(path, 'missing')} in the result, but {found.get(path, 'missing')} "
                "in out; give out the result's keys, dtypes and shapes"
            )


def _require_writable(out: Any, path: Path, tensor: torch.Tensor) -> None:
    parent = _find(out, path[:-1])
    # A locked lazy stack keeps the copy that it made, so only its attribute gives it away.
    if path and (hasattr(parent, "stack_dim") or _find(parent, path[-1:]).data_ptr() != tensor.data_ptr()):
        problem = "a copy that a lazy stack or view makes"
    elif not tensor.is_contiguous() and any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        problem = "an expanded tensor"
    elif tensor.is_inference() and not torch.is_inference_mode_enabled():
        problem = "a tensor from inference mode"
    else:
        return
    raise SchemaError(f"{path_name(path)} in out is {problem}, which cannot be written; pass out.contiguous().clone()")


def _require_tied_inputs(structure: Structure, outs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
    """Refuses one tensor under two keys of `out`, unless the input has one tensor there too."""
    first: dict[object, int] = {}
    for index, (target, source) in enumerate(zip(outs, inputs, strict=False)):
        twin = first.setdefault(_memory(target), index)
        if twin != index and target.numel() and _memory(source) != _memory(inputs[twin]):
            names = " and ".join(path_name(structure.tensor_paths[each]) for each in (twin, index))
            raise SchemaError(f"{names} are one tensor in out, but not in the input; clone one of them")


def _sharing_memory(outs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> set[int]:
    """Returns the numbers of the tensors of `out` that may overlap another one, or an input other than themselves."""
    pairs = zip(outs, inputs, strict=False)
    others = [source for target, source in pairs if source is not target and _memory(source) != _memory(target)]
    spans = collections.defaultdict(list)
    for index, tensor in enumerate([*outs, *others]):
        if tensor.numel():
            start = tensor.data_ptr()
            spans[tensor.device].append((start, start + _bytes_spanned(tensor), index))
    shared = set()
    for on_device in spans.values():
        reach, furthest = 0, 0
        for start, stop, index in sorted(on_device):
            if start < reach:
                shared |= {furthest, index}
            if stop > reach:
                reach, furthest = stop, index
    return shared


def _bytes_spanned(tensor: torch.Tensor) -> int:
    """Returns the distance from a tensor's first byte to the end of its last element."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _memory(tensor: torch.Tensor) -> tuple[object, ...]:
    """Returns a key that is equal for tensors that are the same view of the same memory."""
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, is_plain(tensor)


def _find(container: Any, path: Path) -> Any:
    """Returns what is at a path in an input."""
    for key in path:
        if isinstance(container, Mapping):
            container = container.get(key)
        else:
            container = container[key] if isinstance(key, int) else getattr(container, key)
    return container
