"""torch's `Subset` and `ConcatDataset` of our datasets or of `TensorDataset`s, read without calling them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from batchwire.data.class_names import Doubt
from batchwire.data.dataset import Dataset, as_rows, source_of
from batchwire.data.samples import class_names_of, flatten, parts_of, reads_like
from batchwire.data.source import ReadAhead, Source, spread_rows
from batchwire.data.sources.indexed import identity_of, inferred_specs, plain_bytes, with_plain_keys
from batchwire.data.views.joined import JoinedSource
from batchwire.data.views.view import MappedReadAhead, Selection, View
from batchwire.errors import SchemaError
from batchwire.fields.meaning import common_meaning
from batchwire.fields.table import layout_of
from batchwire.schema import Key, Spec

_ROWS_TO_MEASURE = 32


def wraps_only_ours(data: object) -> bool:
    """Whether this is made of `Subset` and `ConcatDataset`, at any depth, around datasets that we opened."""
    parts = parts_of(data)
    return bool(parts) and all(reads_like(part, Dataset) or wraps_only_ours(part) for part in parts)


def check_meanings(data: object) -> None:
    """Refuses wrappers of our datasets whose meanings differ, even where they would be read sample by sample."""
    schemas = list(_schemas_in(data))
    for key in schemas[0]:
        common_meaning(key, {f"in dataset {n}": specs[key].meaning for n, specs in enumerate(schemas) if key in specs})


def _schemas_in(data: Any) -> Iterator[dict[Key, Spec]]:
    for part in parts_of(data):
        yield from _schemas_in(part) if parts_of(part) else [source_of(part).specs]


def unwrapped(data: Any, source_for: Callable[[Any], Source], doubts: list[Doubt]) -> Source:
    """The same rows as a source. `source_for` opens each dataset that is inside."""
    parts = [unwrapped(part, source_for, doubts) if parts_of(part) else source_for(part) for part in parts_of(data)]
    named_classes = class_names_of(data)[0].classes if hasattr(data, "classes") else None
    source: Source
    if isinstance(data, Subset):
        source = Selection(parts[0], as_rows(data.indices, len(parts[0])))
    else:
        source = JoinedSource(parts, [f"dataset {index}" for index in range(len(parts))], strict=False)
        doubts += source.doubts if named_classes is None else []
    if named_classes is not None and named_classes != source.classes:  # The user has named the wrapper's labels.
        source.classes, source.label_names = named_classes, {}
    return source


class WrapperSource(View):
    """For loader state, this is a map-style dataset like any other: it is known by its wrappers, and has no parts.

    `inner` has the same rows, with a fingerprint that covers their data.
    """

    def __init__(self, data: Subset[Any] | ConcatDataset[Any], make: Callable[[], Source]) -> None:
        super().__init__(make())
        self._data, self._make, self._identity = data, make, identity_of(data)
        self._followed = self._identity

    def identity(self) -> bytes:
        return self._identity

    def plain_specs(self) -> dict[Key, Spec]:
        return self._plain_specs

    @functools.cached_property
    def _plain_specs(self) -> dict[Key, Spec]:
        rows = Dataset(self.inner)
        specs = inferred_specs(lambda row: flatten(rows[row]), self, {}, may_be_random=self.runs_python)
        return with_plain_keys(specs, self.inner)

    def stored_bytes(self) -> int | None:
        return plain_bytes(self)

    @property
    def read_ahead(self) -> ReadAhead:
        return _WithoutParts(self)

    @contextlib.contextmanager
    def looping(self, scattered: bool) -> Iterator[None]:
        """Each loop has the rows that the wrappers pick as it starts, since programs resample `subset.indices`."""
        identity = identity_of(self._data)
        if identity != self._followed:
            source = self._make()
            if len(source) != len(self):
                raise SchemaError(f"the dataset had {len(self)} rows and now has {len(source)}. Open it again")
            self.inner, self._followed = source, identity
        with super().looping(scattered):
            yield

    def measured_specs(self) -> dict[Key, Spec]:
        """Measures anew, since the rows that were picked may be of one size, in a dataset that has several."""
        specs = dict(self.specs)
        varying = [key for key, spec in specs.items() if layout_of(spec).has_size and spec.varies]
        for key in varying if len(self) else ():
            specs[key] = specs[key].sized(None)
            for row in spread_rows(len(self), _ROWS_TO_MEASURE).tolist():
                specs[key] = specs[key].covering(self.read_one(row, [key])[key].table[["height", "width"]].tolist())
                if specs[key].varies:
                    specs[key] = specs[key].covering(self.specs[key].extent or ())
                    break
        return specs


class _WithoutParts(MappedReadAhead):
    """Passes no hints on to data that is fetched in parts, since each span could lie in any number of them."""

    @property
    def _inner(self) -> ReadAhead:
        inner = super()._inner
        return inner if inner.parts() is None else ReadAhead()
