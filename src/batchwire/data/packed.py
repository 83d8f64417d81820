"""The source for a dataset that `batchwire.write` made: memory-mapped Arrow files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire.data import layout
from batchwire.data.cells import IMAGE_CELL, Cells, text_cells
from batchwire.data.manifest import Manifest, Part
from batchwire.data.source import Source
from batchwire.errors import FormatError
from batchwire.jit import Ints, Records, brief_kernel, routine
from batchwire.memory import array_at, bytes_at
from batchwire.schema import Key, quote

_MAX_PIXELS = 2**31


class PackedSource(Source):
    """Maps every part at once, so that it keeps its rows when the dataset is overwritten."""

    def __init__(self, folder: Path, fingerprint: str | None = None) -> None:
        self._folder = folder.absolute()
        manifest = Manifest.read(folder)
        self.specs, self.classes, self._parts = manifest.specs, manifest.classes, manifest.parts
        schema = layout.arrow_schema(self.specs)
        self._blocks: list[pa.RecordBatch] = []
        places: dict[Key, list[list[int]]] = {key: [] for key in self.specs}
        for part in self._parts:
            try:
                for block in _map(folder / part.file, part, schema):
                    self._blocks.append(block)
                    for key, spec in self.specs.items():
                        places[key].append(layout.locate(layout.column_of(block, key), spec))
            except (OSError, pa.ArrowException, FormatError) as error:
                raise FormatError(f"{quote(folder / part.file)} is missing or damaged: {error}") from error
        self._starts = np.cumsum([0, *map(len, self._blocks)], dtype=np.int64)
        self._places = {key: np.array(table, np.int64, ndmin=2) for key, table in places.items()}
        if fingerprint is not None and fingerprint != self.fingerprint():
            raise FormatError(f"{quote(folder)} was overwritten after it was opened. Open it again")

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedSource, (self._folder, self.fingerprint())

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Cells]:
        return {key: self._cells(rows, key) for key in keys}

    def _cells(self, rows: Ints, key: Key) -> Cells:
        spec, places = self.specs[key], self._places[key]
        if spec.kind == "array":
            return Cells(_array_cells(self._starts, places, rows, spec.nbytes), self._blocks)
        if spec.kind == "image":
            return Cells(_image_cells(self._starts, places, rows), self._blocks)
        try:
            return text_cells(
                str(bytes_at(*span).data, "utf-8") for span in _spans(self._starts, places, rows).tolist()
            )
        except UnicodeDecodeError as error:
            raise FormatError(f"the stored text is damaged: {error}") from None

    def identity(self) -> bytes:
        return " ".join(str(part.sha256) for part in self._parts).encode()

    def name(self, row: int) -> str:
        index = np.searchsorted(np.cumsum([part.rows for part in self._parts]), row, side="right")
        return f"sample {row} (in {quote(self._folder / self._parts[index].file)})"


def _map(path: Path, part: Part, schema: pa.Schema) -> list[pa.RecordBatch]:
    with pa.memory_map(str(path)) as file:  # The mapping outlives the descriptor.
        if file.size() != part.bytes:
            raise FormatError(f"it has {file.size()} bytes, not {part.bytes!r}")
        reader = pa.ipc.open_file(file.read_buffer())
    if not reader.schema.equals(schema):
        raise FormatError("its columns are not those in the manifest")
    blocks = [reader.get_batch(i) for i in range(reader.num_record_batches)]
    for block in blocks:
        block.validate()  # Each buffer is long enough. Offsets are checked as they are read.
    if sum(map(len, blocks)) != part.rows:
        raise FormatError(f"it has {sum(map(len, blocks))} rows, not {part.rows!r}")
    return blocks


@routine
def _block_of(starts: Ints, row: int) -> int:
    block, count = 0, len(starts) - 1
    while count > 1:  # Free of branches on `row`, which a shuffle makes unpredictable.
        half = count // 2
        block += half * int(starts[block + half] <= row)
        count -= half
    return block


@brief_kernel
def _array_cells(starts: Ints, places: Ints, rows: Ints, nbytes: int) -> Ints:
    addresses = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        block = _block_of(starts, rows[i])
        addresses[i] = places[block, 0] + (rows[i] - starts[block]) * nbytes
    return addresses


@routine
def _span(place: Ints, count: int, at: int) -> tuple[int, int]:
    """The address and length of a value that varies in length."""
    offsets = array_at(place[2], count + 1, np.int64)
    if not 0 <= offsets[at] <= offsets[at + 1] <= place[1]:
        raise FormatError("the stored value is damaged: it lies outside its part")
    return place[0] + offsets[at], offsets[at + 1] - offsets[at]


@brief_kernel
def _spans(starts: Ints, places: Ints, rows: Ints) -> Ints:
    spans = np.empty((len(rows), 2), np.int64)
    for i in range(len(rows)):
        block = _block_of(starts, rows[i])
        spans[i, 0], spans[i, 1] = _span(places[block], starts[block + 1] - starts[block], rows[i] - starts[block])
    return spans


@brief_kernel
def _image_cells(starts: Ints, places: Ints, rows: Ints) -> Records:
    cells = np.empty(len(rows), IMAGE_CELL)
    for i in range(len(rows)):
        block = _block_of(starts, rows[i])
        cell, at, count = cells[i], rows[i] - starts[block], starts[block + 1] - starts[block]
        cell["address"], cell["length"] = _span(places[block], count, at)
        cell["height"] = array_at(places[block, 3], count, np.int32)[at]
        cell["width"] = array_at(places[block, 4], count, np.int32)[at]
        cell["encoding"] = array_at(places[block, 5], count, np.uint8)[at]
        cell["orientation"] = array_at(places[block, 6], count, np.uint8)[at]
        if min(cell["height"], cell["width"]) < 1 or cell["height"] * cell["width"] > _MAX_PIXELS:
            raise FormatError("the stored image is damaged: its size is impossible")
    return cells
