"""Leaves that are not tensors. They travel as JSON, and are rearranged as NumPy arrays of that JSON."""

import base64
import contextlib
import itertools
import json
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
from tensordict import NonTensorData, NonTensorStack

from batchwire.collectives.agreement import ranks_by
from batchwire.collectives.structure import Node, Structure, path_name
from batchwire.errors import MismatchError, SchemaError


def dump(structure: Structure, leaves: Sequence[Any]) -> bytes:
    """Encodes the leaves of `structure.values` for the handshake's note."""
    if not leaves:
        return b""
    entries = []
    shape: tuple[int, ...]
    for node, leaf in zip(structure.values, leaves, strict=True):
        if node.kind == "constant":
            shape, items = (), [leaf]
        elif isinstance(leaf, NonTensorStack):
            shape, items = node.shape, leaf.tolist()
            for _ in node.shape[1:]:
                items = list(itertools.chain.from_iterable(items))
        else:
            shape, items = (), [leaf.data]
        try:
            entries.append((shape, [_encode(item) for item in items]))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise SchemaError(f"{path_name(node.path)} cannot be pickled, so exclude it: {error}") from error
    return json.dumps(entries).encode()


def load(text: bytes) -> list[np.ndarray]:
    """Returns an array for each leaf. It has the leaf's batch size, or is 0-d if one value stands for the batch."""
    return [np.fromiter(items, object, len(items)).reshape(shape) for shape, items in json.loads(text or "[]")]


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
    if node.kind == "constant":
        return _decode(array.item())
    if array.ndim == 0:
        return NonTensorData(data=_decode(array.item()), batch_size=node.shape)
    if array.size == 0:
        return NonTensorStack() if array.ndim == 1 else NonTensorData(data=None, batch_size=array.shape)
    return _stack(array)


def _stack(array: np.ndarray) -> NonTensorStack:
    if array.ndim > 1:
        return NonTensorStack(*map(_stack, array))
    return NonTensorStack(*(item if type(item) is str else NonTensorData(data=_decode(item)) for item in array))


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
