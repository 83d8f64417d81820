"""Users' samples, which are dicts, tuples or TensorDicts, as flat dicts of keys."""

import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import PIL.Image
from tensordict import is_tensor_collection
from tensordict.utils import is_non_tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from batchwire.data.class_names import Doubt, Names, keyed_names, names_in, shared_names
from batchwire.data.dataset import Dataset, source_of
from batchwire.errors import SchemaError
from batchwire.fields.numbers import with_dtype
from batchwire.native.refs import StoredImage
from batchwire.schema import MAX_DEPTH, Key, key_name, key_names

_NUMBERS = {bool, int, float}


def flatten(
    sample: object,
    names: Sequence[Key] | None = None,
    whole: Container[Key] = (),
    declared: Container[Key] | None = None,
) -> dict[Key, object]:
    """The leaves in order. `names` are the keys of a tuple's items, and `whole` those where a dict is one value.

    Given the keys that are `declared`, a tuple or list under any other becomes nested keys if it is no one value.
    """
    if _is_node(sample):
        if names:
            raise SchemaError("it has keys of its own. names= is for samples that are tuples")
        leaves = list(_leaves((), sample, whole, declared))
    elif isinstance(sample, tuple | list) or (declared is not None and sample is not None):
        items = sample if isinstance(sample, tuple | list) else (sample,)
        keys = names or [(name,) for name in _item_names(items)]
        if len(keys) != len(items):
            raise SchemaError(f"it has {len(items)} items, but the names are {key_names(keys)}")
        leaves = [leaf for key, item in zip(keys, items, strict=True) for leaf in _leaves(key, item, whole, declared)]
    else:
        raise SchemaError(
            f'a sample is a dict, a tuple or a TensorDict, not {type(sample).__name__}. Wrap it: {{"x": value}}'
        )
    flat = dict(leaves)
    if not flat:
        raise SchemaError("it has no keys")
    if len(flat) < len(leaves):
        raise SchemaError(f"it has a key twice, among {key_names(key for key, _ in leaves)}")
    return flat


def tuple_names(first: object, names: Sequence[Key] | None, declared: Sequence[Key]) -> Sequence[Key] | None:
    """The keys of a tuple's items: `names`, or else the declared fields if there is one for each item."""
    if names is not None or _is_node(first) or hasattr(first, "_fields"):
        return names
    count = len(first) if isinstance(first, tuple | list) else 1
    return declared if count == len(declared) and not any(key[0].isdigit() for key in declared) else None


def is_map_style(data: object) -> bool:
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return indexed and not isinstance(data, Mapping | IterableDataset | bytes)


def reads_like(dataset: object, kind: Any) -> bool:
    """Whether the dataset is a `kind`, and gives the rows that one would."""
    inherits = (getattr(type(dataset), name) is getattr(kind, name) for name in ("__getitem__", "__len__"))
    return isinstance(dataset, kind) and all(inherits)


def parts_of(dataset: Any) -> list[Any]:
    """The datasets in a `Subset` or a `ConcatDataset` that passes their samples on as they are."""
    if reads_like(dataset, Subset):
        return [dataset.dataset]
    return list(dataset.datasets) if reads_like(dataset, ConcatDataset) else []


def is_hugging_face(data: object, kind: str = "Dataset") -> bool:
    """Whether this is a `datasets.<kind>`. That package is never imported here, and a user's may have its name."""
    theirs = getattr(sys.modules.get("datasets"), kind, None)
    return isinstance(theirs, type) and "datasets.arrow_dataset" in sys.modules and isinstance(data, theirs)


def classes_of(dataset: object) -> list[str] | None:
    return class_names_of(dataset)[0].classes


def class_names_of(dataset: Any) -> tuple[Names, list[Doubt]]:
    """The names that our datasets, torchvision's and Hugging Face's record, also inside torch's wrappers."""
    if isinstance(dataset, Dataset):
        return names_in(source_of(dataset)), []
    if is_hugging_face(dataset) or is_hugging_face(dataset, "IterableDataset"):
        features = dict(_feature_names((), dataset.features or {}))
        return keyed_names({key: names for key, names in features.items() if names}, features), []
    classes, parts = _listed(getattr(dataset, "classes", None)), parts_of(dataset)
    if classes is not None or not parts:
        return Names(classes), []
    found = {f"dataset {index}": class_names_of(part) for index, part in enumerate(parts) if len(part)}
    names, doubts = shared_names({title: names for title, (names, _) in found.items()}, strict=False)
    return names, [*(doubt for _, inner in found.values() for doubt in inner), *doubts]


def _listed(classes: object) -> list[str] | None:
    """A `classes` attribute as a list of names. torchvision's ImageNet has a tuple of synonyms for each class."""
    if not isinstance(classes, list | tuple | np.ndarray):
        return None
    synonyms = [name if isinstance(name, tuple) else (name,) for name in classes]
    return list(map(", ".join, synonyms)) if all(isinstance(one, str) for name in synonyms for one in name) else None


def _feature_names(key: Key, feature: Any) -> Iterator[tuple[Key, list[str] | None]]:
    if isinstance(feature, Mapping):
        for name, inner in feature.items():
            yield from _feature_names((*key, name), inner)
    elif hasattr(feature, "feature"):  # A list.
        yield from _feature_names(key, feature.feature)
    else:
        yield key, list(map(str, feature.names)) if is_hugging_face(feature, "ClassLabel") else None


def _is_node(value: object) -> bool:
    return (isinstance(value, Mapping) or is_tensor_collection(value)) and not is_non_tensor(value)


def _item_names(items: Sequence[object]) -> Iterable[str]:
    return getattr(items, "_fields", map(str, range(len(items))))


def _is_record(items: Sequence[Any]) -> bool:
    """Whether the items are separate values, as crops of two sizes are, and form neither an array nor a JSON list."""
    if set(map(type, items)) <= _NUMBERS or (isinstance(items, list) and _is_json(items, 0)):
        return False
    if isinstance(items, list) and isinstance(items[0], PIL.Image.Image):  # They may as well be the frames of a clip.
        return False
    if all(hasattr(item, "dtype") and hasattr(item, "shape") for item in items):
        return len({(tuple(item.shape), str(item.dtype).removeprefix("torch.")) for item in items}) > 1
    try:
        with_dtype(items, None)
    except (ValueError, TypeError):
        return True
    return False


def _is_json(value: object, depth: int) -> bool:
    if not isinstance(value, list | tuple | dict):
        return value is None or isinstance(value, str | int | float | np.generic)
    items = value.values() if isinstance(value, dict) else value
    return depth < MAX_DEPTH and (set(map(type, items)) <= _NUMBERS or all(_is_json(item, depth + 1) for item in items))


def _leaves(
    key: Key, value: Any, whole: Container[Key], declared: Container[Key] | None
) -> Iterator[tuple[Key, object]]:
    if len(key) > MAX_DEPTH:
        raise SchemaError(f"{key_name(key[:1])} is nested more than {MAX_DEPTH} deep, or contains itself")
    may_split = isinstance(value, tuple | list) and declared is not None and key not in declared and key not in whole
    if may_split and not isinstance(value, StoredImage) and _is_record(value):
        value = dict(zip(_item_names(value), value, strict=True))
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
        yield from _leaves(key + path, child, whole, declared)
