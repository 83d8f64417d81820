"""Leaves that are not tensors. They travel as JSON, and are rearranged as NumPy arrays of that JSON."""

import base64
import contextlib
import itertools
import json
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tensordict import NonTensorData, NonTensorStack

from batchwire.collectives.agreement import ranks_by
from batchwire.collectives.structure import Node, Structure, path_name
from batchwire.errors import MismatchError, SchemaError


def as_array(node: Node, leaf: Any) -> np.ndarray:
    """Returns a leaf's objects. The array has the leaf's batch size, or is 0-d if one value stands for the batch."""
    if node.kind == "constant" or leaf is None:
        return _array((), [leaf])
    if not isinstance(leaf, NonTensorStack):
        return _array((), [leaf.data])
    items = leaf.tolist()
    for _ in node.shape[1:]:
        items = list(itertools.chain.from_iterable(items))
    return _array(node.shape, items)


def from_array(node: Node, array: np.ndarray) -> Any:
    """Undoes `as_array`."""
    if node.kind == "constant":
        return array.item()
    if array.ndim == 0:
        return NonTensorData(data=array.item(), batch_size=node.shape)
    if array.size == 0:
        return NonTensorStack() if array.ndim == 1 else NonTensorData(data=None, batch_size=array.shape)
    return _stack(array)


def dump(structure: Structure, leaves: Sequence[Any]) -> bytes:
    """Encodes the leaves of `structure.values` for the handshake's note."""
    return dump_arrays(structure.values, map(as_array, structure.values, leaves)) if leaves else b""


def dump_arrays(nodes: Sequence[Node], arrays: Iterable[np.ndarray]) -> bytes:
    entries = []
    for node, array in zip(nodes, arrays, strict=True):
        try:
            entries.append((array.shape, [_encode(item) for item in array.flat]))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise SchemaError(f"{path_name(node.path)} cannot be pickled, so exclude it: {error}") from error
    return json.dumps(entries).encode()


def load(text: bytes) -> list[np.ndarray]:
    """Returns an array for each leaf, as `as_array` does, but of objects that are still encoded."""
    return [_array(shape, items) for shape, items in json.loads(text or "[]")]


def common(operation: str, ranks: Sequence[int], node: Node, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the value of a leaf that cannot be combined, and so must be the same on every rank."""
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    first, *others = (np.broadcast_to(array, shape).tolist() for array in arrays)
    verdicts = ["same", *("same" if _equal(first, other) else "other" for other in others)]
    if "other" not in verdicts:
        return arrays[0]
    holders = ranks_by(zip(ranks, verdicts, strict=True))
    found = f"has one value on {holders['same']} but another on {holders['other']}"
    fix = "Make it a tensor, or gather it in a TensorDict"
    raise MismatchError(f"{operation}: {path_name(node.path)} is not a tensor, and {found}. {fix}.")


def leaf(node: Node, array: np.ndarray) -> Any:
    """Decodes an array from `load` into the leaf that a result holds."""
    return from_array(node, _array(array.shape, [_decode(item) for item in array.flat]))


def _array(shape: Sequence[int], items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _stack(array: np.ndarray) -> NonTensorStack:
    if array.ndim > 1:
        return NonTensorStack(*map(_stack, array))
    return NonTensorStack(*(item if type(item) is str else NonTensorData(data=item) for item in array))


def _equal(left: Any, right: Any) -> bool:
    if json.dumps(left) == json.dumps(right):
        return True
    # Equal objects can pickle differently; arrays among them have no single truth value.
    with contextlib.suppress(ValueError, RuntimeError):
        return bool(_decode(left) == _decode(right))
    return False


def _encode(value: Any) -> Any:
    cls = type(value)
    if value is None or cls in (str, bool, int, float):
        return value
    if cls is list:
        return [_encode(item) for item in value]
    if cls is tuple:
        return {"tuple": [_encode(item) for item in value]}
    if cls is dict:
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if cls is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    return {"pickle": base64.b64encode(pickle.dumps(value)).decode()}


def _decode(encoded: Any) -> Any:
    match encoded:
        case list():
            return [_decode(item) for item in encoded]
        case {"tuple": items}:
            return tuple(_decode(items))
        case {"dict": pairs}:
            return dict(_decode(pairs))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"pickle": text}:
            return pickle.loads(base64.b64decode(text))
    return encoded
