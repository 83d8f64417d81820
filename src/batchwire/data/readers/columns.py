"""A source made of independent columns, and the columns that several formats share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchwire.data.cells import Cells
from batchwire.data.source import Source
from batchwire.dtypes import as_dtype
from batchwire.errors import FormatError, SchemaError
from batchwire.jit import Ints, brief_kernel
from batchwire.memory import address_of
from batchwire.schema import Key, Spec, key_name, quote


class Column(NamedTuple):
    spec: Spec
    cells: Callable[[Ints], Cells]


class ColumnSource(Source):
    """Pickles as the `arguments` of its subclass's constructor, since its columns hold addresses."""

    def __init__(self, length: int, columns: Mapping[Key, Column], arguments: tuple[Any, ...]) -> None:
        self._length, self._columns, self._arguments = length, columns, arguments
        self.specs = {key: column.spec for key, column in columns.items()}

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (type(self), self._arguments, self.fingerprint())

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Cells]:
        return {key: self._cells(rows, key) for key in keys}

    def _cells(self, rows: Ints, key: Key) -> Cells:
        try:
            return self._columns[key].cells(rows)
        except (FormatError, SchemaError) as error:
            raise type(error)(f"{key_name(key)}: {error}") from error


def _reopen(kind: Callable[..., Source], arguments: tuple[Any, ...], fingerprint: str) -> Source:
    source = kind(*arguments)
    if source.fingerprint() != fingerprint:
        raise FormatError(f"the data changed after it was opened, from {source.name(0)} on or later. Open it again")
    return source


def array_spec(dtype: np.dtype[Any], shape: Iterable[int]) -> Spec:
    if dtype.kind not in "biufc" or dtype.type in (np.longdouble, np.clongdouble):
        raise SchemaError(f"torch has no dtype for {quote(dtype)}")
    return Spec("array", as_dtype(dtype.newbyteorder("=")), tuple(shape))


def array_column(array: np.ndarray) -> Column:
    """Rows along the first axis. They are read in place, or else copied to put their bytes in order."""
    spec = array_spec(array.dtype, array.shape[1:])

    def in_place(rows: Ints) -> Cells:
        return Cells(_strided(first, array.strides[0], rows), array)

    first = address_of(array)
    if array.dtype.isnative and array[:1].flags.c_contiguous:
        return Column(spec, in_place)
    return Column(spec, lambda rows: copied_cells(array[rows]))


def copied_cells(values: np.ndarray) -> Cells:
    """The cells of rows in any order of bytes and axes."""
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    return Cells(address_of(values) + values[:1].nbytes * np.arange(len(values)), values)


def table_column(spec: Spec, table: np.ndarray, owner: object) -> Column:
    """From the cell of every row, each of which has been validated."""
    return Column(spec, lambda rows: Cells(_picked(table, rows), owner))


def object_column(spec: Spec, value: Callable[[int], object]) -> Column:
    return Column(spec, lambda rows: Cells(np.fromiter(map(value, rows.tolist()), object, len(rows)), None))


@brief_kernel
def _strided(first: int, stride: int, rows: Ints) -> Ints:
    addresses = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        addresses[i] = first + stride * rows[i]
    return addresses


@brief_kernel
def _picked(table: np.ndarray, rows: Ints) -> np.ndarray:
    picked = np.empty(len(rows), table.dtype)
    for i in range(len(rows)):
        picked[i] = table[rows[i]]
    return picked
