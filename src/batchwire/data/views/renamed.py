"""The view for `Dataset.rename`: the same rows under other keys."""

import json
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from batchwire.data.class_names import LABEL, keyed_names
from batchwire.data.source import Source
from batchwire.data.views.view import View
from batchwire.errors import SchemaError
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec, clash, is_under, key_name, keys_under

_Value = TypeVar("_Value")


class Renamed(View):
    """`changes` maps old keys to new ones. A key takes all that is nested under it along, unless that is named too."""

    def __init__(self, inner: Source, changes: Mapping[Key, Key]) -> None:
        super().__init__(inner)
        self._new = {key: key for key in inner.specs}
        for old in sorted(changes, key=len):
            self._new |= {key: changes[old] + key[len(old) :] for key in keys_under(old, inner.specs, "rename")}
        self._old = {new: old for old, new in self._new.items()}
        for old, new in self._new.items():
            others = {other_new: other for other, other_new in self._new.items() if other != old}
            taken = clash(new, others) if new != old else None
            if taken is not None:
                both = f"{key_name(old)} and {key_name(others[taken])}"
                outer = taken if is_under(new, taken) else new
                raise SchemaError(f"rename: {both} would both be at {key_name(outer)}. Give one of them another name")
        self.specs, self.label_names = self._renamed(inner.specs), self._renamed(self.label_names)
        if LABEL in self.specs and self.label_names:
            self.classes = keyed_names(self.label_names, self.specs).classes

    def _renamed(self, by_key: Mapping[Key, _Value]) -> dict[Key, _Value]:
        return {self._new.get(key, key): value for key, value in by_key.items()}

    def inner_keys(self, keys: Iterable[Key]) -> Iterable[Key]:
        return [self._old[key] for key in keys]

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        return self._renamed(self.inner.read(rows, self.inner_keys(keys)))

    def sample(self, row: int) -> dict[Key, object]:
        return self._renamed(self.inner.sample(row))

    def recorded_statistics(self, key: Key) -> Mapping[str, np.ndarray] | None:
        return self.inner.recorded_statistics(self._old[key])

    def identity(self) -> bytes:
        return self.inner.identity() + json.dumps(list(self._new.items())).encode()

    def measured_specs(self) -> dict[Key, Spec]:
        return self._renamed(self.inner.measured_specs())
