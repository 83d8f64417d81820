"""Recognises the values of our datasets in users' samples, so that a wrapper or a list of rows keeps their fields."""

import itertools
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import StackDataset
from torch.utils.weak import WeakIdKeyDictionary

from batchwire.data.class_names import Doubt, Names, keyed_names, longest_classes, names_in
from batchwire.data.source import Source
from batchwire.errors import SchemaError
from batchwire.fields.meaning import torchvision_type
from batchwire.fields.table import field_of, layout_of
from batchwire.native.refs import Typed
from batchwire.schema import Key, Spec, key_name, length_key

_MOST_WRAPPERS = 8


class _Origin(NamedTuple):
    """Where a tensor was read from. `copy` is kept only if a change in place would cost it its field or names."""

    specs: Mapping[Key, Spec]
    names: Names
    key: Key
    copy: torch.Tensor | None


# Not an attribute of the tensors, which would be saved with them.
_origins: Any = WeakIdKeyDictionary()


class Inherited(NamedTuple):
    """The specs and class names that a sample keeps, and the warnings about what it does not."""

    specs: dict[Key, Spec]
    names: Names
    doubts: list[Doubt]


def remember(row: Mapping[Key, object], source: Source) -> None:
    """Notes where the tensors of a row come from, for as long as they live."""
    names = names_in(source)
    if not names.by_key and all(field_of(spec).is_plain and not spec.meaning for spec in source.specs.values()):
        return
    for key, value in row.items():
        if isinstance(value, torch.Tensor):
            field = field_of(source.specs[key])
            watched = field.holds_coordinates or (key in names.by_key and not field.follows_image)
            _origins[value] = _Origin(source.specs, names, key, value.clone() if watched else None)


def inherited(sample: Mapping[Key, object], dataset: object, declared: Container[Key]) -> Inherited:
    """What a sample of `dataset` keeps from the datasets of ours that it was made from.

    A value that is as we gave it keeps its field and class names, under any key. Another value keeps the field of
    the key that it is under only where its type shows that the field still fits.
    """
    tagged = {key: _origins[value] for key, value in sample.items() if _is_tagged(value)}
    held = list(sources_in(dataset))
    former = {key: spec for source in held for key, spec in source.specs.items()}
    for key, origin in tagged.items():
        prefix = key[: -len(origin.key)] if key[-len(origin.key) :] == origin.key else ()
        former |= {prefix + inner: spec for inner, spec in origin.specs.items()}
    untouched = {key: origin for key, origin in tagged.items() if _is_untouched(sample[key], origin)}
    specs = {}
    for key, value in sample.items():
        was = untouched[key].specs[untouched[key].key] if key in untouched else former.get(key)
        spec = None if was is None else field_of(was).kept_spec(was, value, key in untouched)
        if spec is not None and layout_of(spec).has_lengths and length_key(key) in sample:
            continue  # The wrapper gives the lengths itself, so a batch has no room for ours.
        if spec is not None and (spec.meaning or key not in declared):  # No field declares what numbers mean.
            specs[key] = spec
    named = {key: _classes(origin, held) for key, origin in untouched.items()}
    lost = [
        Doubt(key, _left_behind(key, former[key]), is_about_field=True)
        for key, value in sample.items()
        if key in former and field_of(former[key]).follows_image and key not in specs and key not in declared
        if isinstance(value, torch.Tensor | np.ndarray) and torchvision_type(value) is None
    ]
    has_image = any(spec.kind == "image" for spec in specs.values())
    names = keyed_names({key: classes for key, classes in named.items() if classes}, sample)
    return Inherited(specs, names, lost if has_image else [])


def with_specs(sample: Mapping[Key, object], specs: Mapping[Key, Spec]) -> dict[Key, object]:
    """The sample, with the inherited `specs` on its values. Each has its own meaning, which the encoder compares."""

    def typed(value: object, spec: Spec) -> Typed:
        if spec.meaning and _is_tagged(value):
            origin = _origins[value]
            spec = replace(spec, meaning=origin.specs[origin.key].meaning)
        return Typed(spec, value)

    return {key: typed(value, specs[key]) if key in specs else value for key, value in sample.items()}


def _is_tagged(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value in _origins


def _is_untouched(value: Any, origin: _Origin) -> bool:
    return origin.copy is None or torch.equal(value, origin.copy)


def _classes(origin: _Origin, held: list[Source]) -> list[str] | None:
    """A value's class names, unless other samples may come from a dataset in which that key means something else."""
    classes = origin.names.by_key.get(origin.key)
    others = {
        f"in {index}": names_in(source).by_key.get(origin.key) for index, source in enumerate(held if classes else ())
    }
    try:
        return longest_classes({"here": classes, **others})
    except SchemaError:
        return None


def sources_in(dataset: object, depth: int = _MOST_WRAPPERS) -> Iterator[Source]:
    """The sources of the datasets that a wrapper holds, itself or through other wrappers."""
    if isinstance(dataset, Source):
        yield dataset
    elif depth and isinstance(dataset, list | tuple):  # It may also be a million samples.
        for part in itertools.takewhile(lambda item: isinstance(item, torch.utils.data.Dataset), dataset):
            yield from sources_in(part, depth - 1)
    elif depth and not isinstance(dataset, StackDataset):
        for held in getattr(dataset, "__dict__", {}).values():
            if hasattr(type(held), "__len__") and held is not dataset:
                yield from sources_in(held, depth - 1)


def _left_behind(key: Key, was: Spec) -> str:
    field = field_of(was)
    needs = "coordinates in pixels" if field.holds_coordinates else "integers"
    return (
        f"{key_name(key)} is {was} in the dataset that these samples are made from, but was changed, so it is read as "
        f"a plain array, which stages do not move with the image. Declare it: fields={{{key_name(key)}: "
        f"fields.{field.__name__}()}}, which takes {needs}, or fields.Array() to leave it in place"
    )
