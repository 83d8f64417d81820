"""The source for a dataset that `batchwire.write` made: memory-mapped Arrow files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire.data import layout
from batchwire.data.blocks import Blocks, Located, locate
from batchwire.data.cells import Cells
from batchwire.data.manifest import Manifest, Part
from batchwire.data.source import Source
from batchwire.errors import FormatError
from batchwire.jit import Ints
from batchwire.schema import Key, Spec, quote


class PackedSource(Source):
    """Maps every part at once, so that it keeps its rows when the dataset is overwritten."""

    def __init__(self, folder: Path, fingerprint: str | None = None) -> None:
        self._folder = folder.absolute()
        manifest = Manifest.read(folder)
        self.specs, self.classes, self._parts = manifest.specs, manifest.classes, manifest.parts
        located = [block for part in self._parts for block in open_part(folder / part.file, part, self.specs)]
        self._blocks = Blocks(self.specs, located)
        if fingerprint is not None and fingerprint != self.fingerprint():
            raise FormatError(f"{quote(folder)} was overwritten after it was opened. Open it again")

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedSource, (self._folder, self.fingerprint())

    def __len__(self) -> int:
        return len(self._blocks)

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Cells]:
        return self._blocks.read(rows, keys)

    def stored_bytes(self) -> int:
        return sum(part.bytes for part in self._parts)

    def identity(self) -> bytes:
        return " ".join(str(part.sha256) for part in self._parts).encode()

    def name(self, row: int) -> str:
        index = np.searchsorted(np.cumsum([part.rows for part in self._parts]), row, side="right")
        return f"sample {row} (in {quote(self._folder / self._parts[index].file)})"


def open_part(path: Path, part: Part, specs: Mapping[Key, Spec]) -> list[Located]:
    """Maps a part's file, which then needs neither a descriptor nor its name."""
    try:
        return [locate(block, specs) for block in _map(path, part, layout.arrow_schema(specs))]
    except (OSError, pa.ArrowException, FormatError) as error:
        raise FormatError(f"{quote(path)} is missing or damaged: {error}") from error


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
