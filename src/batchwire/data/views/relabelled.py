"""`classes=`: labels numbered by the names that the user gives."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from batchwire.data.class_names import Names, holds_integers, keyed_names, label_key, names_in
from batchwire.data.source import Source, with_sizes
from batchwire.data.views.view import View
from batchwire.dtypes import carrier, dtype_name, to_numpy
from batchwire.errors import SchemaError
from batchwire.fields.table import field_of, layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, array_refs
from batchwire.schema import Key, KeyLike, Spec, as_key, key_names, quote

ClassesLike: TypeAlias = Sequence[str] | Mapping[KeyLike, Sequence[str]]


def given_names(classes: ClassesLike | None) -> Names | None:
    """Checks a `classes=` argument, and returns its names."""
    if classes is None:
        return None
    if isinstance(classes, Mapping):
        return Names(None, {as_key(key): _checked(names) for key, names in classes.items()})
    return Names(_checked(classes))


def _checked(names: Any) -> list[str]:
    ordered = isinstance(names, Iterable) and not isinstance(names, str | set | frozenset | Mapping)
    listed = list(names) if ordered else []
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"classes= is a list of names in the order of their labels, not {repr(names)[:60]}")
    return list(map(str, listed))


def label_numbers(found: Iterable[str], classes: list[str]) -> list[int]:
    """The label that each name has in `classes`."""
    found = list(found)
    if found == classes[: len(found)]:  # Even if a name comes twice, as "crane" does in ImageNet.
        return list(range(len(found)))
    numbers = _numbering(classes)
    return [numbers(name) for name in found]


def _numbering(classes: list[str]) -> Callable[[str], int]:
    places: dict[str, list[int]] = {}
    for number, name in enumerate(classes):
        places.setdefault(name, []).append(number)

    def number_of(name: str) -> int:
        if name not in places:
            raise SchemaError(f"the class {quote(name)} is not in classes=. Add it at the end")
        if len(places[name]) > 1:
            raise SchemaError(f"the class {quote(name)} is in classes= twice, so it has no one label. Rename one")
        return places[name][0]

    return number_of


class Numbering:
    """How each key's labels change so that they follow the `given` class names.

    Labels that are text, or whose names the data has `recorded`, get new numbers. Other numbers stay, and gain names.
    """

    def __init__(self, specs: Mapping[Key, Spec], recorded: Names, given: Names, is_narrowed: bool = False) -> None:
        """`is_narrowed` is whether the user chose the keys, and so may have left the labels out."""
        self.specs = dict(specs)
        main = label_key(specs, recorded)
        wanted = dict(given.by_key) if given.classes is None or main is None else {main: given.classes}
        has_numbers = any(holds_integers(spec) for spec in specs.values())
        if is_narrowed:
            wanted = {key: classes for key, classes in wanted.items() if key in specs}
        if given.classes is not None and main is None and (has_numbers or not is_narrowed):
            _check_unchanged(recorded, given.classes, specs)
        self._tables: dict[Key, np.ndarray] = {}
        self._texts: dict[Key, dict[str, int]] = {}
        for key, classes in wanted.items():
            # Where it is unknown which key the data's `classes` are about, they are about the one that the user names.
            unplaced = recorded.classes if main is None and len(wanted) == 1 else None
            try:
                self._plan(key, recorded.by_key.get(key, unplaced), classes)
            except SchemaError as error:
                raise error.at(key=key) from None
        names = keyed_names({**recorded.by_key, **wanted}, specs)
        of_main = (main and names.by_key.get(main)) or names.classes or (given.classes if has_numbers else None)
        self.names = Names(of_main, names.by_key)
        self.changed = [*self._texts, *self._tables]
        """The keys whose values change."""

    def _plan(self, key: Key, recorded: list[str] | None, classes: list[str]) -> None:
        if key not in self.specs:
            raise SchemaError(f"classes= names this key, but the keys are {key_names(self.specs)}")
        spec = self.specs[key]
        if field_of(spec).python_type is str:
            self._texts[key] = dict(zip(classes, map(_numbering(classes), classes), strict=True))
            self.specs[key] = Spec("array", torch.int64, ())
        elif recorded is not None and recorded != classes[: len(recorded)]:
            numbers = label_numbers(recorded, classes)
            if not holds_integers(spec) or max(numbers) > np.iinfo(carrier(spec.dtype)).max:
                raise SchemaError(f"it is {spec}, which cannot be numbered as in classes=. Store it as int64 labels")
            if layout_of(spec).is_fixed and spec.shape[-1:] == (len(recorded),):
                raise SchemaError(
                    f"it is {spec}, which may be a flag for each class, so it cannot be numbered as in classes=. "
                    "If it is a list of labels, declare it as fields.Ragged()"
                )
            self._tables[key] = np.array(numbers, dtype_name(spec.dtype))

    def numbered(self, key: Key, value: Any) -> Any:
        """The new numbers of a label, or of an array of labels.

        A number that has no name, such as -1 or 255 for "unlabelled", stays, unless it would get one.
        """
        if key in self._texts:
            if not isinstance(value, str) or value not in self._texts[key]:
                raise SchemaError(f"the class {quote(value)} is not in classes=. Add it at the end").at(key=key)
            return self._texts[key][value]
        labels, table = np.array(to_numpy(value) if isinstance(value, torch.Tensor) else value), self._tables[key]
        if labels.dtype.kind not in "iu":
            return labels  # There are none, or the field refuses them.
        named = (labels >= 0) & (labels < len(table))
        taken = labels[~named & (labels >= 0) & (labels < len(self.names.by_key[key]))]
        if taken.size:
            reason = f"label {taken[0]} has no name in the data, so it cannot be numbered as in classes="
            raise SchemaError(reason).at(key=key)
        labels[named] = table[labels[named]]
        return labels


class Relabelled(View):
    """A source whose labels are numbered by the given class names."""

    def __init__(self, source: Source, given: Names, is_narrowed: bool = False) -> None:
        super().__init__(source)
        self._numbering = Numbering(source.specs, names_in(source), given, is_narrowed)
        self.specs, (self.classes, self.label_names) = self._numbering.specs, self._numbering.names

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        found = super().read(rows, keys)
        return found | {key: self._numbered(key, found[key]) for key in self._numbering.changed if key in found}

    def _numbered(self, key: Key, refs: Refs) -> Refs:
        layout = layout_of(self.inner.specs[key])
        if layout.is_fixed:
            return array_refs(self._numbering.numbered(key, layout.gather(refs)))
        values = [self._numbering.numbered(key, layout.value(refs, at)) for at in range(len(refs.table))]
        return layout.refs_of_values(values) if layout.is_tensor else array_refs(np.array(values, np.int64))

    def sample(self, row: int) -> dict[Key, object]:
        return self._inner_sample(row, self._numbering.changed)

    def identity(self) -> bytes:
        changed = [self.label_names[key] for key in self._numbering.changed]
        return super().identity() + (hashlib.sha256(json.dumps(changed).encode()).digest() if changed else b"")

    def measured_specs(self) -> dict[Key, Spec]:
        return with_sizes(self.specs, self.inner.measured_specs())


def _check_unchanged(recorded: Names, classes: list[str], specs: Mapping[Key, Spec]) -> None:
    """For data whose key of labels is unknown: refuses `classes` unless they only name the labels as they are."""
    if not any(holds_integers(spec) or field_of(spec).python_type is str for spec in specs.values()):
        raise SchemaError(f"classes= names labels, but the data has only {key_names(specs)}. Leave it out")
    if recorded.classes is None:
        is_plain = not recorded.by_key and any(map(holds_integers, specs.values()))
    else:
        is_plain = recorded.classes == classes[: len(recorded.classes)]
    if not is_plain:
        raise SchemaError(
            f"it is not clear which of {key_names(specs)} holds the labels. Name it: classes={{key: names}}"
        )
