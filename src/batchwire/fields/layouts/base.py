"""What every layout does, and the helpers for Arrow's buffers that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from batchwire.dtypes import dtype_name
from batchwire.errors import FormatError
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Spec


class Layout(ABC):
    """How the values of one spec are stored in Arrow, found as refs, copied out, weighed and put in a batch.

    A *stored* value is what a field's `encode` gives: bytes, or a `StoredImage`. A *table* is that of some `Refs`.
    """

    ref_dtype: ClassVar[np.dtype[Any]]
    """The dtype of a table."""
    is_fixed: ClassVar[bool] = False
    """Whether every value is an array of one shape, so that a ref is only an address."""
    has_lengths: ClassVar[bool] = False
    """Whether a batch pads the values, and holds their true lengths under `length_key`."""
    has_size: ClassVar[bool] = False
    """Whether each value is pixels, with a height and a width of its own."""
    is_clip: bool = False
    """Whether each value is several pictures of one size, along its first side, which share their draws."""
    decodes_when_copied: ClassVar[bool] = False
    """Whether a ref may stand for part of a file, which only `copied` turns into numbers."""
    is_tensor: ClassVar[bool] = True
    """Whether a batch holds the values in a tensor. If not, the spec's dtype and shape are unused."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    def outline(self) -> str:
        """All that rows must share to be one dataset, as text."""
        return str(self.spec)

    def entry(self) -> dict[str, Any]:
        """The members of a manifest's entry that describe the values."""
        return {"dtype": dtype_name(self.spec.dtype), "shape": self.spec.shape}

    @abstractmethod
    def arrow_type(self) -> pa.DataType:
        """The type of the column in a packed dataset."""

    @abstractmethod
    def column(self, stored: Sequence[Any]) -> pa.Array:
        """Builds a column from stored values."""

    @abstractmethod
    def locate(self, column: pa.Array) -> list[int]:
        """Finds the buffers of a column, for `read`. The column must have been validated, and be of `arrow_type`."""

    @abstractmethod
    def read(self, starts: Ints, places: Ints, rows: Ints, owner: object) -> Refs:
        """The refs of some rows of a run of columns.

        Column `i` holds the rows from `starts[i]` up to `starts[i + 1]`, and `places[i]` is what `locate` found of it.
        `owner` keeps the columns alive.
        """

    @abstractmethod
    def refs_of_stored(self, stored: Sequence[Any]) -> Refs:
        """The refs of stored values that are in no column."""

    @abstractmethod
    def refs_of_values(self, values: Sequence[Any]) -> Refs:
        """The refs of contiguous NumPy arrays that fit the spec, with any channels last, or of Python values."""

    def with_sides_rounded(self, multiple: int) -> Spec:
        """The spec for a batch that rounds the values' height and width up, if it pads those by itself."""
        return self.spec

    def owner_to_send(self, table: np.ndarray) -> object:
        """What another process needs to read these refs, beside the bytes that they lead to."""
        return None

    def no_refs(self) -> Refs:
        """The refs of no rows."""
        return Refs(np.empty(0, self.ref_dtype), None)

    @abstractmethod
    def value(self, refs: Refs, at: int = 0) -> Any:
        """A copy of one row's value that the writer stores without loss. It is unpadded, and an image is undecoded."""

    def decoded(self, refs: Refs, at: int = 0) -> Any:
        """A copy of one row's value as users see it: a tensor, which is `[C, H, W]` for an image, or a Python value."""
        return self.value(refs, at)

    @abstractmethod
    def gather(self, refs: Refs) -> Any:
        """All the rows as one new tensor, or as a list if they are Python values or pictures of several sizes."""

    @property
    @abstractmethod
    def is_measured(self) -> bool:
        """Whether the spec bounds the memory that a row takes. If not, that shows only once the row is read."""

    @abstractmethod
    def weight(self, table: np.ndarray) -> int:
        """The bytes of the values in a table."""


class CollatedLayout(Layout):
    """A layout whose values have no place in a batch until it is whole. Workers make parts, which are then joined."""

    @abstractmethod
    def part(self, table: np.ndarray) -> Any:
        """The values of one row or more. A worker makes this while their refs are still valid."""

    @abstractmethod
    def part_weight(self, table: np.ndarray, part: Any) -> int:
        """The bytes of a part, which was made from this table."""

    @abstractmethod
    def joined(self, parts: Sequence[Any]) -> Any:
        """The batch's leaf, from its parts in order."""

    def gather(self, refs: Refs) -> Any:
        return self.joined([self.part(refs.table)] if len(refs.table) else [])


class PaddedLayout(CollatedLayout):
    """A layout whose values are any number of items, which a batch pads. A ref has that number as its `count`."""

    has_lengths = True

    @property
    def outline(self) -> str:
        padding = replace(self.spec, pad_value=float(self.spec.pad_value)).padding
        return ", ".join([f"{self.spec} {padding}", *(f"{name} {value}" for name, value in self.spec.arguments)])

    def entry(self) -> dict[str, Any]:
        value = self.spec.pad_value  # JSON has no number for NaN or infinity.
        return super().entry() | {
            "length": self.spec.pad_to,
            "pad_value": value if math.isfinite(value) else str(value),
        }

    @abstractmethod
    def selected(self, refs: Refs, keeps: Iterable[np.ndarray]) -> Refs:
        """The refs of only some items. `keeps` has a bool for each item of each row."""


def whole(column: pa.Array) -> pa.Array:
    """The column, if its buffers hold just its values, from their first byte."""
    if column.null_count or column.offset:
        raise FormatError("a column has missing values")
    return column


def buffer_address(buffer: pa.Buffer | None) -> int:
    return 0 if buffer is None else int(buffer.address)
