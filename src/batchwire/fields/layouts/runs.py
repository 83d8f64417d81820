"""The runs layout: a value is any number of binary masks of one size. A ref holds their count and their `Runs`."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchwire.errors import FormatError, SchemaError
from batchwire.fields.layouts.base import PaddedLayout
from batchwire.fields.layouts.objects import ObjectLayout, Stored
from batchwire.native.jit import Ints
from batchwire.native.refs import MAX_PIXELS, Refs
from batchwire.pixels.runs import Runs
from batchwire.schema import Spec

_REF = np.dtype([("count", np.int64), ("runs", object)])
_HEADER = struct.Struct("<3I")
_MOST_BYTES = 2**34
"""The most pixels in all the masks of a sample. A few stored bytes can declare any number."""


class RunsLayout(PaddedLayout):
    """A column has bytes for each row: the count, the height and the width, the runs' lengths, and their members.

    A batch is `[B, length, H, W]`, with zeros after a sample's masks, and below and to the right of smaller ones.
    """

    ref_dtype = _REF

    @property
    def _bytes(self) -> ObjectLayout:
        return ObjectLayout(self.spec, pa.large_binary(), self._parsed)

    def arrow_type(self) -> pa.DataType:
        return self._bytes.arrow_type()

    def column(self, stored: Sequence[bytes]) -> pa.Array:
        return self._bytes.column(stored)

    def locate(self, column: pa.Array) -> list[int]:
        return self._bytes.locate(column)

    def read(self, starts: Ints, places: Ints, rows: Ints, owner: object) -> Refs:
        return runs_refs(self._bytes.read(starts, places, rows, owner).table)

    def refs_of_stored(self, stored: Sequence[bytes]) -> Refs:
        return runs_refs(self._bytes.refs_of_stored(stored).table)

    def _parsed(self, data: Stored) -> Runs:
        if len(data) < _HEADER.size:
            raise FormatError("it has no header")
        count, height, width = _HEADER.unpack_from(data)
        if not _fits(count, height, width) or count > (self.spec.pad_to or count):
            raise FormatError("its count or its size is impossible")
        member_bytes = (count + 7) // 8
        runs = (len(data) - _HEADER.size) // (4 + member_bytes)
        lengths = np.frombuffer(data, np.uint32, runs, _HEADER.size).copy()
        members = np.frombuffer(data, np.uint8, offset=_HEADER.size + 4 * runs).reshape(runs, member_bytes).copy()
        if lengths.sum() != height * width:
            raise FormatError("its runs do not cover its size")
        return Runs(count, (height, width), lengths, members)

    def refs_of_values(self, values: Sequence[np.ndarray]) -> Refs:
        return runs_refs(map(checked_runs, values))

    def value(self, refs: Refs, at: int = 0) -> torch.Tensor:
        runs = refs.table["runs"][at]
        return self._painted([runs], runs.count)[0]

    def selected(self, refs: Refs, keeps: Iterable[np.ndarray]) -> Refs:
        return runs_refs(map(Runs.selected, refs.table["runs"], keeps))

    @property
    def is_measured(self) -> bool:
        return False

    def weight(self, table: np.ndarray) -> int:
        return sum(runs.lengths.nbytes + runs.members.nbytes for runs in table["runs"])

    def part(self, table: np.ndarray) -> list[Runs]:
        return list(table["runs"])

    def part_weight(self, table: np.ndarray, part: Any) -> int:
        return self.weight(table)

    def joined(self, parts: Sequence[list[Runs]]) -> torch.Tensor:
        rows = [runs for part in parts for runs in part]
        return self._painted(rows, self.spec.pad_to or max((runs.count for runs in rows), default=0))

    def with_sides_rounded(self, multiple: int) -> Spec:
        return replace(self.spec, arguments=(("multiple", multiple),))

    def _painted(self, rows: Sequence[Runs], length: int) -> torch.Tensor:
        largest = (max((runs.size[side] for runs in rows), default=0) for side in range(2))
        size = (side + -side % dict(self.spec.arguments).get("multiple", 1) for side in largest)
        batch = np.zeros((len(rows), length, *size), np.uint8)  # Pages of zeros cost nothing until they are touched.
        for runs, out in zip(rows, batch, strict=True):
            runs.paint(out)
        return torch.from_numpy(batch).view(self.spec.dtype)


def runs_refs(values: Iterable[Runs]) -> Refs:
    return Refs(np.array([(runs.count, runs) for runs in values], _REF), None)


def stored_runs(runs: Runs) -> bytes:
    return _HEADER.pack(runs.count, *runs.size) + runs.lengths.tobytes() + runs.members.tobytes()


def checked_runs(masks: np.ndarray) -> Runs:
    """The runs of a user's masks. An empty list is no masks, of no size."""
    masks = np.zeros((0, 0, 0), bool) if masks.shape == (0,) else masks
    if masks.ndim != 3 or masks.dtype.kind not in "biu":
        raise SchemaError(f"masks are integers or bools of shape [n, H, W], not {masks.dtype} {list(masks.shape)}")
    if not _fits(*masks.shape):
        raise SchemaError(
            f"masks of shape {list(masks.shape)} have no pixels, or over {MAX_PIXELS:,} each or {_MOST_BYTES:,} in all"
        )
    if masks.size and not 0 <= masks.min() <= masks.max() <= 1:
        raise SchemaError(f"masks hold 0 and 1, but these go from {masks.min()} to {masks.max()}. Give masks != 0")
    return Runs.of_masks(masks.astype(bool, copy=False))


def _fits(count: int, height: int, width: int) -> bool:
    return min(count, 1) <= height * width <= MAX_PIXELS and count * height * width <= _MOST_BYTES
