"""A source made of independent columns, and the columns that several formats share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchwire.data.source import ReadAhead, Source, counts_in, picked, sampled_specs
from batchwire.dtypes import as_dtype
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.table import layout_of
from batchwire.native.in_place import Chunked, Scattered, Strided
from batchwire.native.jit import Ints
from batchwire.native.pages import fetch_ranges
from batchwire.native.refs import Refs, Typed, array_refs, object_refs
from batchwire.schema import Key, Spec, key_name, quote

NO_ROWS = np.empty(0, np.int64)


class Column(NamedTuple):
    """One key of a source: its spec, and a function from rows to their refs."""

    spec: Spec
    refs: Callable[[Ints], Refs]
    missing: Ints = NO_ROWS
    """The rows that have no value, in order. `refs` is never asked for them."""
    file: Callable[[int], object] | None = None
    """A row's file, for the writer to decode on its own threads and in its own way."""
    place: Strided | Scattered | None = None
    """Where the rows lie, for a column that is in mapped files."""
    missing_as: str = "is null"
    """What an error says of a row that has no value."""
    has_offsets: bool = False
    """Whether the refs of a ragged key come from stored offsets, so that finding them touches no value."""


class ColumnSource(Source):
    """A source that pickles as the `arguments` of its subclass's constructor, since its columns hold addresses.

    No column may refer to its source. That cycle would keep files open and temporary files on disk after the dataset.
    """

    def __init__(self, length: int, columns: Mapping[Key, Column], arguments: tuple[Any, ...]) -> None:
        self._length, self._columns, self._arguments = length, columns, arguments
        self.specs = {key: column.spec for key, column in columns.items()}

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (type(self), self._arguments, self.fingerprint())

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        refs, keys = {}, list(keys)
        for key in keys:
            self._require(key, rows)
        for key in keys:
            try:
                refs[key] = self._columns[key].refs(rows)
            except (FormatError, SchemaError) as error:
                raise error.at(key=key) from error
        return refs

    def lengths(self, rows: Ints, keys: Sequence[Key]) -> dict[Key, Ints] | None:
        return counts_in(self.read(rows, keys)) if all(self._columns[key].has_offsets for key in keys) else None

    def _require(self, key: Key, rows: Ints) -> None:
        missing = self._columns[key].missing
        if len(missing) and is_among(rows, missing).any():
            raise SchemaError(
                f"{key_name(key)} {self._columns[key].missing_as}. Give it a value with batchwire.open(..., fill=), or "
                'leave out the key with keys=, or such rows with on_error="skip"'
            )

    @property
    def read_ahead(self) -> ReadAhead:
        return _MappedColumns(self._columns)

    def known_faults(self) -> Ints:
        return np.unique(np.concatenate([column.missing for column in self._columns.values()]))

    def sample(self, row: int) -> dict[Key, object]:
        files = {key: column.file for key, column in self._columns.items() if column.file}
        others = self.read_one(row, [key for key in self.specs if key not in files])
        values = {key: layout_of(self.specs[key]).value(refs) for key, refs in others.items()}
        with self.naming(row):
            for key, file in files.items():
                self._require(key, np.array([row]))
                values[key] = file(row)
        return {key: Typed(spec, values[key]) for key, spec in self.specs.items()}

    def measured_specs(self) -> dict[Key, Spec]:
        return sampled_specs(self)


class _MappedColumns(ReadAhead):
    """Has the system read the columns that lie in mapped files into its page cache."""

    def __init__(self, columns: Mapping[Key, Column]) -> None:
        self._columns = columns

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        for place in filter(None, (self._columns[key].place for key in keys)):
            fetch_ranges(place.ranges(spans))


def _reopen(kind: Callable[..., Source], arguments: tuple[Any, ...], fingerprint: str) -> Source:
    source = kind(*arguments)
    if source.fingerprint() != fingerprint:
        raise FormatError(f"the data changed after it was opened, from {source.name(0)} on or later. Open it again")
    return source


def array_spec(dtype: np.dtype[Any], shape: Iterable[int]) -> Spec:
    if dtype.kind in "biufc":
        with contextlib.suppress(TypeError):
            return Spec("array", as_dtype(dtype.newbyteorder("=")), tuple(shape))
    raise SchemaError(f"torch has no dtype for {quote(dtype)}")


@contextlib.contextmanager
def refusing_key(key: Key) -> Iterator[None]:
    """Makes the refusal of a dtype name its key, and say how to open the other keys."""
    try:
        yield
    except SchemaError as error:
        raise SchemaError(f"{error}. Leave it out with keys=").at(key=key) from None


def locate(starts: Ints, rows: Any) -> tuple[Any, Any]:
    """The part that a row, or each of several, is in, and its place there. `starts` ends with the number of rows."""
    parts = starts[:-1].searchsorted(rows, "right") - 1
    return parts, rows - starts[parts]


def is_among(rows: Any, ordered: Ints) -> Any:
    """Whether a row, or each of several, is one of the `ordered` rows, of which there must be some."""
    return ordered.take(ordered.searchsorted(rows), mode="clip") == rows


def array_column(array: np.ndarray) -> Column:
    """A column of a mapped array's rows. They are read in place, or copied to put their bytes in order."""
    spec = array_spec(array.dtype, array.shape[1:])
    if array.dtype.isnative and array[:1].flags.c_contiguous:
        strided = Strided.of_array(array, spec.nbytes)
        return Column(spec, lambda rows: strided.refs(rows, array), place=strided)
    return Column(spec, lambda rows: copied_refs(array[rows]))


def ragged_column(spec: Spec, items: Chunked, bounds: Ints, missing: Ints = NO_ROWS) -> Column:
    """A ragged column that is read in place. `bounds` is as for `Chunked.ragged_refs`."""
    return Column(spec, lambda rows: items.ragged_refs(rows, bounds, spec.nbytes), missing, has_offsets=True)


def copied_refs(values: np.ndarray) -> Refs:
    """The refs of rows in any order of bytes and axes."""
    return array_refs(np.ascontiguousarray(values, values.dtype.newbyteorder("=")))


def table_column(spec: Spec, table: np.ndarray, owner: object) -> Column:
    """A column that picks from the refs of all rows, each of which has been validated."""
    return Column(spec, lambda rows: Refs(picked(table, rows), owner))


def object_column(spec: Spec, value: Callable[[int], object], missing: Ints = NO_ROWS) -> Column:
    return Column(spec, lambda rows: object_refs(map(value, rows.tolist())), missing)
