"""The source for a dataset that `batchwire.write` made: memory-mapped Arrow files."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire.data.class_names import Names
from batchwire.data.source import ReadAhead, Source, counts_in
from batchwire.data.store.blocks import Blocks, Located, arrow_schema, column_of, is_schema_of, locate
from batchwire.data.store.manifest import Manifest, Part
from batchwire.errors import FormatError
from batchwire.native import pages
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec, quote


class PackedSource(Source):
    """Maps every part at once, so that it keeps its rows when the dataset is overwritten."""

    def __init__(self, folder: Path, manifest: Manifest | None = None) -> None:
        self._folder = folder.absolute()
        manifest, files = _open(folder) if manifest is None else (manifest, _open_parts(folder, manifest))
        self.specs, self.classes, self._parts = manifest.specs, manifest.classes, manifest.parts
        self.label_names = manifest.label_names
        self._blocks = Blocks(self.specs, [block for file in files for block in file.blocks])
        self._pages = _Pages(files)

    def __reduce__(self) -> tuple[Any, ...]:
        names = Names(self.classes, self.label_names)
        return _reopen, (self._folder, self.specs, names, len(self._parts), self.fingerprint())

    def __len__(self) -> int:
        return len(self._blocks)

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        return self._blocks.read(rows, keys)

    def lengths(self, rows: Ints, keys: Sequence[Key]) -> dict[Key, Ints]:
        return counts_in(self.read(rows, keys))

    def stored_bytes(self) -> int:
        return sum(part.bytes for part in self._parts)

    @property
    def read_ahead(self) -> ReadAhead:
        return self._pages

    def identity(self) -> bytes:
        return " ".join(str(part.sha256) for part in self._parts).encode()

    def name(self, row: int) -> str:
        index = np.searchsorted(np.cumsum([part.rows for part in self._parts]), row, side="right")
        return f"sample {row} (in {quote(self._folder / self._parts[index].file)})"


class _File(NamedTuple):
    mapping: pa.Buffer
    blocks: list[Located]


class _Pages(ReadAhead):
    """Has the system read rows into its page cache, and takes the files of finished rows out of the process."""

    def __init__(self, files: Sequence[_File]) -> None:
        self._mappings = [file.mapping for file in files]
        self._batches = [block.batch for file in files for block in file.blocks]
        self._starts = np.cumsum([0, *map(len, self._batches)], dtype=np.int64)
        self._file_starts = self._starts[np.cumsum([0, *(len(file.blocks) for file in files)])]
        self._buffers: dict[Key, Ints] = {}

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        pages.fetch_rows(_pieces(self._starts, spans), [self._buffers_of(key) for key in keys])

    def done_with(self, spans: Ints, keys: Iterable[Key]) -> None:
        pages.release([self._mappings[index] for index in np.unique(_pieces(self._file_starts, spans)[:, 0])])

    def _buffers_of(self, key: Key) -> Ints:
        if key not in self._buffers:
            self._buffers[key] = pages.buffer_table([column_of(batch, key) for batch in self._batches])
        return self._buffers[key]


def _pieces(starts: Ints, spans: Ints) -> Ints:
    """Cuts spans where blocks start. A piece is a block, and a first row and an end in it."""
    firsts = np.searchsorted(starts, spans[:, 0], "right") - 1
    counts = np.searchsorted(starts, spans[:, 1]) - firsts
    blocks = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    rows = np.repeat(spans, counts, axis=0).clip(starts[blocks, None], starts[blocks + 1, None]) - starts[blocks, None]
    return np.column_stack([blocks, rows]).compress(rows[:, 0] < rows[:, 1], axis=0)


def _open(folder: Path) -> tuple[Manifest, list[_File]]:
    """An overwrite may delete the parts of a manifest that was just read. Then there is a newer one."""
    manifest = Manifest.read(folder)
    while True:
        try:
            return manifest, _open_parts(folder, manifest)
        except FormatError:
            tried, manifest = manifest, Manifest.read(folder)
            if manifest.parts == tried.parts:
                raise


def _reopen(folder: Path, specs: dict[Key, Spec], names: Names, parts: int, fingerprint: str) -> PackedSource:
    """The same rows in another process, whatever has been appended since."""
    now = Manifest.read(folder)
    if arrow_schema(now.specs) == arrow_schema(specs):
        source = PackedSource(folder, Manifest(specs, now.parts[:parts], names.classes, now.settings, names.by_key))
        if source.fingerprint() == fingerprint:
            return source
    raise FormatError(f"{quote(folder)} was overwritten after it was opened. Open it again")


def _open_parts(folder: Path, manifest: Manifest) -> list[_File]:
    schema = arrow_schema(manifest.specs)
    return [_map(part.path_in(folder), part, manifest.specs, schema) for part in manifest.parts]


def open_part(path: Path, part: Part, specs: Mapping[Key, Spec]) -> list[Located]:
    """Maps a part's file, which then needs neither a descriptor nor its name."""
    return _map(path, part, specs, arrow_schema(specs)).blocks


def _map(path: Path, part: Part, specs: Mapping[Key, Spec], schema: pa.Schema) -> _File:
    try:
        with pa.memory_map(str(path)) as file:  # The mapping outlives the descriptor.
            if file.size() != part.bytes:
                raise FormatError(f"it has {file.size()} bytes, not {part.bytes!r}")
            # Asking for all of it would have the system fetch its first megabytes, on every node.
            mapping = file.read_buffer(1).parent if part.bytes else file.read_buffer()
        with pages.sparingly(mapping):
            return _File(mapping, [locate(block, specs) for block in _record_batches(mapping, part, specs, schema)])
    except (OSError, UnicodeError, pa.ArrowException, FormatError) as error:
        raise FormatError(f"{quote(path)} is missing or damaged: {error}") from error


def _record_batches(
    mapping: pa.Buffer, part: Part, specs: Mapping[Key, Spec], schema: pa.Schema
) -> list[pa.RecordBatch]:
    reader = pa.ipc.open_file(mapping)
    if not (reader.schema.equals(schema) or is_schema_of(specs, reader.schema)):
        raise FormatError("its columns are not those in the manifest")
    blocks = [reader.get_batch(i) for i in range(reader.num_record_batches)]
    for block in blocks:
        block.validate()  # Each buffer is long enough. Offsets are checked as they are read.
    if sum(map(len, blocks)) != part.rows:
        raise FormatError(f"it has {sum(map(len, blocks))} rows, not {part.rows!r}")
    return blocks
