"""What all views of one source share, and the simplest of them, which picks rows by number."""

import contextlib
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from batchwire.data.class_names import keyed_names, label_key, names_in
from batchwire.data.source import ReadAhead, Source, picked, sampled_specs
from batchwire.errors import FormatError, sample_name
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints, Records
from batchwire.native.refs import Refs, Typed
from batchwire.schema import Key, Spec


class View(Source):
    """A source whose rows come from another, `inner`. This base class keeps every row, and can drop keys.

    A subclass with other rows writes `__len__`, `inner_rows` and `identity`, and one with other values writes `read`.
    Names in errors, known faults, sizes and read-ahead follow from the mapping of rows.
    """

    keeps_order = True
    """Whether later rows come from later inner rows. Rows are fetched ahead only then."""

    def __init__(self, inner: Source, keys: Sequence[Key] | None = None) -> None:
        self.inner, self._keys = inner, keys
        self.specs = {key: inner.specs[key] for key in keys or inner.specs}
        self.skipped, self.runs_python = inner.skipped, inner.runs_python
        names = names_in(inner)
        self.classes, self.label_names = keyed_names(names.by_key, self.specs)
        if names.classes is not None and label_key(inner.specs, names) in (None, *self.specs):
            self.classes = names.classes

    def __len__(self) -> int:
        return len(self.inner)

    def inner_rows(self, rows: Ints) -> Ints:
        """The inner row that each of these rows comes from."""
        return rows

    def inner_keys(self, keys: Iterable[Key]) -> Iterable[Key]:
        """The inner keys that these keys are made from."""
        return keys

    def identity(self) -> bytes:
        return self.inner.identity()

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        return self.inner.read(self.inner_rows(rows), keys)

    def lengths(self, rows: Ints, keys: Sequence[Key]) -> dict[Key, Ints] | None:
        inner_keys = list(self.inner_keys(keys))
        if [self.inner.specs[key] for key in inner_keys] != [self.specs[key] for key in keys]:
            return None
        found = self.inner.lengths(self.inner_rows(rows), inner_keys)
        return found and {key: found[inner_key] for key, inner_key in zip(keys, inner_keys, strict=True)}

    def reads_into(self, keys: Iterable[Key]) -> bool:
        """A view with a `read` of its own may change the values."""
        return type(self).read is View.read and self.inner.reads_into(keys)

    def read_into(self, rows: Ints, targets: Mapping[Key, Records]) -> None:
        self.inner.read_into(self.inner_rows(rows), targets)

    def _inner_row(self, row: int) -> int:
        return int(self.inner_rows(np.array([row], np.int64))[0])

    @property
    def read_ahead(self) -> ReadAhead:
        return MappedReadAhead(self)

    def looping(self, scattered: bool) -> contextlib.AbstractContextManager[object]:
        return self.inner.looping(scattered or not self.keeps_order)

    def name(self, row: int) -> str:
        inner_row = self._inner_row(row)
        name = self.inner.name(inner_row)
        return name if inner_row == row else f"{sample_name(row)}, which was {name}"

    def known_faults(self) -> Ints:
        faults = self.inner.known_faults()
        return np.flatnonzero(np.isin(self.inner_rows(np.arange(len(self))), faults)) if len(faults) else faults

    def stored_bytes(self) -> int | None:
        whole = self.inner.stored_bytes()
        return None if whole is None else whole * len(self) // max(1, len(self.inner))

    def measured_specs(self) -> dict[Key, Spec]:
        return sampled_specs(self)

    def plain_specs(self) -> dict[Key, Spec]:
        plain = self.inner.plain_specs()
        return {key: plain.get(key, self.specs[key]) for key in self._keys} if self._keys else plain

    def sample(self, row: int) -> dict[Key, object]:
        if self.specs != self.inner.specs:
            return super().sample(row)
        return self._inner_sample(row)

    def _inner_sample(self, row: int, changed: Collection[Key] = ()) -> dict[Key, object]:
        """The inner source's sample, which keeps image files as they are, with this view's values of `changed`."""
        sample = self.inner.sample(self._inner_row(row))
        for key, refs in self.read_one(row, changed).items() if changed else ():
            sample[key] = Typed(self.specs[key], layout_of(self.specs[key]).value(refs))
        return {key: sample[key] for key in self.specs}


class MappedReadAhead(ReadAhead):
    """The inner source's read-ahead, in the row numbers of a view."""

    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def _inner(self) -> ReadAhead:
        """The inner read-ahead, or one that does nothing if the view reorders rows, since its spans then scatter."""
        return self._view.inner.read_ahead if self._view.keeps_order else ReadAhead()

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        self._inner.will_read(self._inner_spans(spans), self._view.inner_keys(keys))

    def done_with(self, spans: Ints, keys: Iterable[Key]) -> None:
        self._inner.done_with(self._inner_spans(spans), self._view.inner_keys(keys))

    def parts(self) -> Ints | None:
        parts = self._inner.parts()
        if parts is None:
            return None
        return np.column_stack([np.diff(self._rows_before(np.cumsum([0, *parts[:, 0]]))), parts[:, 1]])

    def window_bytes(self) -> int:
        return self._view.inner.read_ahead.window_bytes()

    def _inner_spans(self, spans: Ints) -> Ints:
        firsts, lasts = spans[:, 0].copy(), spans[:, 1] - 1
        return np.column_stack([self._view.inner_rows(firsts), self._view.inner_rows(lasts) + 1])

    def _rows_before(self, inner_rows: Ints) -> Ints:
        """How many of the view's rows come from before each inner row. A binary search needs no table of all rows."""
        counts, length = np.zeros(len(inner_rows), np.int64), len(self._view)
        for bit in reversed(range(length.bit_length())):
            more = np.minimum(counts + (1 << bit), length)
            counts = np.where(self._view.inner_rows(more - 1) < inner_rows, more, counts)
        return counts


class Selection(View):
    """The given rows of a source, which may repeat and be in any order."""

    def __init__(self, inner: Source, rows: Ints) -> None:
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(inner):
            raise FormatError(f"it selects rows outside the {len(inner)} that there are")
        super().__init__(inner)
        self._rows, self.keeps_order = rows, bool((np.diff(rows) > 0).all())

    def __len__(self) -> int:
        return len(self._rows)

    def inner_rows(self, rows: Ints) -> Ints:
        return picked(self._rows, rows)

    def identity(self) -> bytes:
        return self.inner.identity() + hashlib.sha256(self._rows.data).digest()
