"""The object layout: a value is a Python value, which is stored as bytes. A ref is the value itself."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from batchwire.errors import FormatError
from batchwire.fields.layouts.base import CollatedLayout
from batchwire.fields.layouts.spans import ANY_LENGTH, bytes_column, locate_bytes, offsets_of, spans
from batchwire.native.jit import Ints
from batchwire.native.memory import bytes_at
from batchwire.native.refs import Refs, object_refs
from batchwire.schema import Spec

Stored: TypeAlias = bytes | memoryview


def _total_length(values: list[Any]) -> int:
    return sum(map(len, values))


class ObjectLayout(CollatedLayout):
    """A column is a string or bytes for each row, and a batch is a list.

    `parse` makes a new value from its bytes, or raises a `ValueError`. `weigh` estimates the bytes of some values.
    """

    ref_dtype = np.dtype(object)
    is_tensor = False

    def __init__(
        self,
        spec: Spec,
        arrow_type: pa.DataType,
        parse: Callable[[Stored], object],
        weigh: Callable[[list[Any]], int] = _total_length,
    ) -> None:
        self.spec, self._arrow_type, self._parse, self._weigh = spec, arrow_type, parse, weigh

    def entry(self) -> dict[str, Any]:
        return {}

    def arrow_type(self) -> pa.DataType:
        return self._arrow_type

    def column(self, stored: Sequence[bytes]) -> pa.Array:
        return bytes_column(self._arrow_type, offsets_of(stored), b"".join(stored))

    def locate(self, column: pa.Array) -> list[int]:
        return locate_bytes(column)

    def read(self, starts: Ints, places: Ints, rows: Ints, owner: object) -> Refs:
        found = spans(starts, places, rows, 1, ANY_LENGTH).tolist()
        return self.refs_of_stored(bytes_at(address, length).data for address, length in found)

    def refs_of_stored(self, stored: Iterable[Stored]) -> Refs:
        try:
            return object_refs(map(self._parse, stored))
        except ValueError as error:
            raise FormatError(f"the stored {self.spec.kind} is damaged: {error}") from None

    def refs_of_values(self, values: Sequence[object]) -> Refs:
        return object_refs(values)

    def value(self, refs: Refs, at: int = 0) -> Any:
        return refs.table[at]

    @property
    def is_measured(self) -> bool:
        return False

    def weight(self, table: np.ndarray) -> int:
        return self._weigh(table.tolist())

    def part(self, table: np.ndarray) -> Any:
        return table.tolist()

    def part_weight(self, table: np.ndarray, part: list[Any]) -> int:
        return self._weigh(part)

    def joined(self, parts: Sequence[list[Any]]) -> list[Any]:
        return list(itertools.chain.from_iterable(parts))
