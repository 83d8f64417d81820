"""The ragged layout: a value is any number of items of one dtype and shape. A ref is a `RAGGED_REF`."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import torch

from batchwire.dtypes import carrier, to_numpy, to_torch
from batchwire.fields.layouts.base import PaddedLayout, buffer_address, whole
from batchwire.fields.layouts.fixed import FixedLayout, tensor_from
from batchwire.fields.layouts.spans import ANY_LENGTH, offsets_of, spans
from batchwire.native.jit import Bytes, Ints, Records, kernel
from batchwire.native.memory import address_of, array_at, bytes_at, copy_bytes, copy_of
from batchwire.native.refs import RAGGED_REF, Refs, ragged_refs
from batchwire.schema import Spec


class RaggedLayout(PaddedLayout):
    """A column is a list of items for each row. A batch pads the values at their ends."""

    ref_dtype = RAGGED_REF

    @property
    def _items(self) -> FixedLayout:
        return FixedLayout(Spec("array", self.spec.dtype, self.spec.dims))

    def arrow_type(self) -> pa.DataType:
        return pa.large_list(self._items.arrow_type())

    def column(self, stored: Sequence[bytes]) -> pa.Array:
        offsets = offsets_of(stored) // self.spec.nbytes
        items = self._items.column_over(b"".join(stored), int(offsets[-1]))
        return pa.LargeListArray.from_arrays(pa.array(offsets), items)

    def locate(self, column: pa.Array) -> list[int]:
        items = whole(column.values)
        return [*self._items.locate(items), len(items), buffer_address(column.buffers()[1])]

    def read(self, starts: Ints, places: Ints, rows: Ints, owner: object) -> Refs:
        return Refs(spans(starts, places, rows, self.spec.nbytes, self.spec.pad_to or ANY_LENGTH), owner)

    def refs_of_stored(self, stored: Sequence[bytes]) -> Refs:
        return ragged_refs(stored, self.spec.nbytes)

    def refs_of_values(self, values: Sequence[np.ndarray]) -> Refs:
        return Refs(np.array([(address_of(array), len(array)) for array in values], RAGGED_REF), values)

    def copied(self, refs: Refs) -> Refs:
        """The refs of a copy of the values, which may be changed in place."""
        table = refs.table.copy()
        table["address"], buffer = copy_of(table["address"].copy(), table["count"] * self.spec.nbytes)
        return Refs(table, buffer)

    def narrowed(self, refs: Refs, starts: Ints, counts: Ints) -> Refs:
        """The refs of `counts[i]` items of each value, from item `starts[i]` on. No value is touched."""
        table = refs.table.copy()
        table["address"] += starts * self.spec.nbytes
        table["count"] = counts
        return Refs(table, refs.owner)

    def converted(self, refs: Refs, convert: Callable[[torch.Tensor], torch.Tensor]) -> Refs:
        """The refs of new values. `convert` is given the items of all rows in one tensor, and may change the dtype."""
        table, joined = self.copied(refs)
        assert isinstance(joined, np.ndarray)
        items = convert(to_torch(joined.view(carrier(self.spec.dtype)).reshape(-1, *self.spec.dims), self.spec.dtype))
        array, firsts = to_numpy(items.contiguous()), np.cumsum(table["count"]) - table["count"]
        table["address"] = address_of(array) + firsts * (math.prod(self.spec.dims) * array.itemsize)
        return Refs(table, array)

    def value(self, refs: Refs, at: int = 0) -> torch.Tensor:
        address, count = refs.table[at].item()
        return tensor_from(address, (count, *self.spec.dims), self.spec.dtype)

    def selected(self, refs: Refs, keeps: Iterable[np.ndarray]) -> Refs:
        item_bytes = self.spec.nbytes
        rows = (bytes_at(address, count * item_bytes).reshape(-1, item_bytes) for address, count in refs.table.tolist())
        return self.refs_of_stored([items[keep].tobytes() for items, keep in zip(rows, keeps, strict=True)])

    @property
    def is_measured(self) -> bool:
        return bool(self.spec.pad_to)

    def weight(self, table: Records) -> int:
        return int(sum(table["count"].tolist())) * self.spec.nbytes

    def part(self, table: Records) -> np.ndarray:
        out = self._empty(len(table), int(table["count"].max()))
        _pad(table, self.spec.nbytes, self._blank.view(np.uint8), out.reshape(-1).view(np.uint8))
        return out

    def part_weight(self, table: Records, part: np.ndarray) -> int:
        return part.nbytes

    def joined(self, parts: Sequence[np.ndarray]) -> torch.Tensor:
        if len(parts) == 1:
            return to_torch(parts[0], self.spec.dtype)
        batch = self._empty(sum(map(len, parts)), max((part.shape[1] for part in parts), default=0))
        start = 0
        for part in parts:
            rows = batch[start : start + len(part)]
            rows[:, : part.shape[1]], rows[:, part.shape[1] :] = part, self._blank
            start += len(part)
        return to_torch(batch, self.spec.dtype)

    @functools.cached_property
    def _blank(self) -> np.ndarray:
        """One number of padding."""
        return to_numpy(torch.tensor([self.spec.pad_value], dtype=self.spec.dtype, device="cpu"))

    def _empty(self, rows: int, longest: int) -> np.ndarray:
        return np.empty((rows, self.spec.pad_to or longest, *self.spec.dims), self._blank.dtype)


@kernel
def _pad(refs: Records, item_bytes: int, blank: Bytes, out: Bytes) -> None:
    stride = len(out) // len(refs)
    for i in range(len(refs)):
        row, used = out[i * stride : (i + 1) * stride], refs[i]["count"] * item_bytes
        copy_bytes(row, array_at(refs[i]["address"], used, np.uint8))
        rest, filled = row[used:], len(blank)
        copy_bytes(rest, blank)
        while filled < len(rest):
            copy_bytes(rest[filled:], rest[:filled])
            filled *= 2
