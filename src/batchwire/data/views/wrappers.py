"""torch's `Subset` and `ConcatDataset` of our datasets, read without calling them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from batchwire.data.class_names import Doubt
from batchwire.data.dataset import Dataset, as_rows, source_of
from batchwire.data.samples import class_names_of, flatten, parts_of, reads_like
from batchwire.data.source import Source, spread_rows
from batchwire.data.sources.fingerprints import plain_bytes, with_plain_keys
from batchwire.data.sources.indexed import identity_of, inferred_specs
from batchwire.data.views.joined import JoinedSource
from batchwire.data.views.selection import Selection
from batchwire.errors import SchemaError
from batchwire.fields.meaning import common_meaning
from batchwire.native.jit import Ints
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
    own_classes = class_names_of(data)[0].classes if hasattr(data, "classes") else None
    source: Source
    if isinstance(data, Subset):
        source = Selection(parts[0], as_rows(data.indices, len(parts[0])))
    else:
        source = JoinedSource(parts, [f"dataset {index}" for index in range(len(parts))], strict=False)
        doubts += source.doubts if own_classes is None else []
    if own_classes is not None and own_classes != source.classes:  # The user has named the wrapper's labels.
        source.classes, source.label_names = own_classes, {}
    return source


class WrapperSource(Selection):
    """For loader state, this is a map-style dataset like any other: it is known by its wrappers, and has no parts."""

    def __init__(self, data: Subset[Any] | ConcatDataset[Any], make: Callable[[], Source]) -> None:
        super().__init__(make())
        self._data, self._make, self._identity = data, make, identity_of(data)
        self._followed = self._identity

    @property
    def unwrapped(self) -> Source:
        """The same rows, with a fingerprint that covers their data."""
        return self._source

    def identity(self) -> bytes:
        return self._identity

    def plain_specs(self) -> dict[Key, Spec]:
        return self._plain_specs

    @functools.cached_property
    def _plain_specs(self) -> dict[Key, Spec]:
        rows = Dataset(self._source)
        specs = inferred_specs(lambda row: flatten(rows[row]), self, {}, may_be_random=self.runs_python)
        return with_plain_keys(specs, self._source)

    def stored_bytes(self) -> int | None:
        return plain_bytes(self)

    def fetched_parts(self) -> None:
        return None

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        if self._source.fetched_parts() is None:  # The spans would lie in any number of parts.
            super().will_read(spans, keys)

    def done_with(self, spans: Ints, keys: Iterable[Key]) -> None:
        if self._source.fetched_parts() is None:
            super().done_with(spans, keys)

    @contextlib.contextmanager
    def looping(self, scattered: bool) -> Iterator[None]:
        """Each loop has the rows that the wrappers pick as it starts, since programs resample `subset.indices`."""
        identity = identity_of(self._data)
        if identity != self._followed:
            source = self._make()
            if len(source) != len(self):
                raise SchemaError(f"the dataset had {len(self)} rows and now has {len(source)}. Open it again")
            self._source, self._followed = source, identity
        with super().looping(scattered):
            yield

    def measured_specs(self) -> dict[Key, Spec]:
        """The rows that were picked may be of one size, in a dataset that has several."""
        specs = dict(self.specs)
        for key in (key for key, spec in self.specs.items() if spec.is_picture and spec.varies and len(self)):
            specs[key] = specs[key].sized(None)
            for row in spread_rows(len(self), _ROWS_TO_MEASURE).tolist():
                specs[key] = specs[key].covering(self.read_one(row, [key])[key].table[["height", "width"]].tolist())
                if specs[key].varies:
                    specs[key] = specs[key].covering(self.specs[key].extent or ())
                    break
        return specs
