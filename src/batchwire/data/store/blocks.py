"""Rows that lie in Arrow record batches of our layout, as refs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from batchwire.data.store import layout
from batchwire.errors import FormatError
from batchwire.fields.text import parsed_refs
from batchwire.native.indices import stretch_of
from batchwire.native.jit import Ints, Records, brief_kernel, routine
from batchwire.native.memory import array_at, bytes_at
from batchwire.native.refs import IMAGE_REF, MAX_PIXELS, RAGGED_REF, RAW, Refs
from batchwire.schema import Key, Size, Spec

_ANY_LENGTH, _ANY_SIZE = 2**63 - 1, (0, 0)


class Located(NamedTuple):
    """A record batch, and where each key's values lie in it."""

    batch: pa.RecordBatch
    places: dict[Key, list[int]]


def locate(batch: pa.RecordBatch, specs: Mapping[Key, Spec]) -> Located:
    """For a batch that has been validated, and has the columns of `layout.arrow_schema(specs)`."""
    return Located(batch, {key: layout.locate(layout.column_of(batch, key), spec) for key, spec in specs.items()})


class Blocks:
    """Rows are numbered from 0, through all the batches."""

    def __init__(self, specs: Mapping[Key, Spec], blocks: Sequence[Located]) -> None:
        self.specs, self._blocks = specs, blocks
        self._starts = np.cumsum([0, *(len(block.batch) for block in blocks)], dtype=np.int64)
        self._places = {key: np.array([block.places[key] for block in blocks], np.int64, ndmin=2) for key in specs}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        refs = {}
        for key in keys:
            try:
                refs[key] = self._refs(rows, key)
            except FormatError as error:
                raise FormatError(str(error)).at(key=key) from None
        return refs

    def _refs(self, rows: Ints, key: Key) -> Refs:
        spec, places = self.specs[key], self._places[key]
        if spec.kind == "array":
            return Refs(_array_refs(self._starts, places, rows, spec.nbytes), self._blocks)
        if spec.is_picture:
            only_raw = spec.kind == "mask" or spec.dtype != torch.uint8 or spec.channels > 4
            pixel_bytes, size = spec.channels * spec.dtype.itemsize, _ANY_SIZE if spec.varies else spec.size
            return Refs(_image_refs(self._starts, places, rows, pixel_bytes, only_raw, size), self._blocks)
        if spec.is_padded:
            spans = _spans(self._starts, places, rows, spec.nbytes, spec.pad_to or _ANY_LENGTH)
            return Refs(spans, self._blocks)
        spans = _spans(self._starts, places, rows, 1, _ANY_LENGTH)
        return parsed_refs(spec, (bytes_at(*span).data for span in spans.tolist()))


@brief_kernel
def _array_refs(starts: Ints, places: Ints, rows: Ints, nbytes: int) -> Ints:
    addresses = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        block = stretch_of(starts, rows[i])
        addresses[i] = places[block, 0] + (rows[i] - starts[block]) * nbytes
    return addresses


@routine
def _span(place: Ints, count: int, at: int, item_bytes: int) -> tuple[int, int]:
    """The address of a value that varies in length, and its number of items."""
    offsets = array_at(place[2], count + 1, np.int64)
    if not 0 <= offsets[at] <= offsets[at + 1] <= place[1]:
        raise FormatError("the stored value is damaged: it lies outside its part")
    return place[0] + offsets[at] * item_bytes, offsets[at + 1] - offsets[at]


@brief_kernel
def _spans(starts: Ints, places: Ints, rows: Ints, item_bytes: int, longest: int) -> Records:
    spans = np.empty(len(rows), RAGGED_REF)
    for i in range(len(rows)):
        block = stretch_of(starts, rows[i])
        span, at, count = spans[i], rows[i] - starts[block], starts[block + 1] - starts[block]
        span["address"], span["count"] = _span(places[block], count, at, item_bytes)
        if span["count"] > longest:
            raise FormatError("the stored value is damaged: it is longer than its field's length")
    return spans


@brief_kernel
def _image_refs(starts: Ints, places: Ints, rows: Ints, pixel_bytes: int, only_raw: bool, size: Size) -> Records:
    refs = np.empty(len(rows), IMAGE_REF)
    for i in range(len(rows)):
        block = stretch_of(starts, rows[i])
        ref, at, count = refs[i], rows[i] - starts[block], starts[block + 1] - starts[block]
        ref["address"], ref["length"] = _span(places[block], count, at, 1)
        ref["height"] = array_at(places[block, 3], count, np.int32)[at]
        ref["width"] = array_at(places[block, 4], count, np.int32)[at]
        ref["encoding"] = array_at(places[block, 5], count, np.uint8)[at]
        ref["orientation"] = array_at(places[block, 6], count, np.uint8)[at]
        if min(ref["height"], ref["width"]) < 1 or ref["height"] * ref["width"] > MAX_PIXELS:
            raise FormatError("the stored image is damaged: its size is impossible")
        if size[0] and (ref["height"], ref["width"]) != size:
            raise FormatError("the stored image is larger or smaller than its dataset's schema says")
        raw, raw_bytes = ref["encoding"] == RAW, ref["height"] * ref["width"] * pixel_bytes
        if (raw and ref["length"] != raw_bytes) or (only_raw and not raw):
            raise FormatError("the stored image is damaged: its bytes do not fit its size and encoding")
    return refs
