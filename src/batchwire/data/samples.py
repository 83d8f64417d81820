"""Users' samples, which are dicts, tuples or TensorDicts, as flat dicts of keys."""

from collections.abc import Container, Iterator, Mapping, Sequence, Sized
from typing import Any

from tensordict import is_tensor_collection
from tensordict.utils import is_non_tensor
from torch.utils.data import IterableDataset

from batchwire.errors import SchemaError
from batchwire.schema import MAX_DEPTH, Key, key_name, key_names


def flatten(sample: object, names: Sequence[Key] | None = None, whole: Container[Key] = ()) -> dict[Key, object]:
    """The leaves in order. `names` are the keys of a tuple's items, and `whole` those where a dict is one value."""
    if isinstance(sample, tuple | list):
        keys = names or [(name,) for name in getattr(sample, "_fields", map(str, range(len(sample))))]
        if len(keys) != len(sample):
            raise SchemaError(f"it has {len(sample)} items, but the names are {key_names(keys)}")
        leaves = [leaf for key, value in zip(keys, sample, strict=True) for leaf in _leaves(key, value, whole)]
    elif not _is_node(sample):
        raise SchemaError(
            f'a sample is a dict, a tuple or a TensorDict, not {type(sample).__name__}. Wrap it: {{"x": value}}'
        )
    elif names:
        raise SchemaError("it has keys of its own. names= is for samples that are tuples")
    else:
        leaves = list(_leaves((), sample, whole))
    flat = dict(leaves)
    if not flat:
        raise SchemaError("it has no keys")
    if len(flat) < len(leaves):
        raise SchemaError(f"it has a key twice, among {key_names(key for key, _ in leaves)}")
    return flat


def tuple_names(first: object, names: Sequence[Key] | None, declared: Sequence[Key]) -> Sequence[Key] | None:
    """`names` or, failing that, the declared fields, if there is one for each item of a plain tuple."""
    if names is not None or not isinstance(first, tuple | list) or hasattr(first, "_fields"):
        return names
    return declared if len(first) == len(declared) and not any(key[0].isdigit() for key in declared) else None


def is_map_style(data: object) -> bool:
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return indexed and not isinstance(data, Mapping | IterableDataset | bytes)


def classes_of(dataset: object) -> list[str] | None:
    """The class names that torchvision's datasets have."""
    classes = getattr(dataset, "classes", None)
    return classes if isinstance(classes, list) and all(isinstance(name, str) for name in classes) else None


def _is_node(value: object) -> bool:
    return (isinstance(value, Mapping) or is_tensor_collection(value)) and not is_non_tensor(value)


def _leaves(key: Key, value: Any, whole: Container[Key]) -> Iterator[tuple[Key, object]]:
    if len(key) > MAX_DEPTH:
        raise SchemaError(f"{key_name(key[:1])} is nested more than {MAX_DEPTH} deep, or contains itself")
    if not _is_node(value) or key in whole:
        yield key, value.data if is_non_tensor(value) and not value.batch_dims else value
        return
    items = list(value.items())
    if key and not items:
        raise SchemaError(f"{key_name(key)} is empty, so nothing of it would come back. Leave it out")
    for name, child in items:
        path = name if isinstance(name, tuple) else (name,)
        if not path or not all(isinstance(part, str) for part in path):
            raise SchemaError(f"keys must be strings, not {name!r}")
        yield from _leaves(key + path, child, whole)
