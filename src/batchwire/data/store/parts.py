"""Cuts rows into record batches, and those into parts."""

import bisect
import contextlib
import hashlib
import io
from typing import Any, BinaryIO

import pyarrow as pa

from batchwire.data.store.base import Destination
from batchwire.data.store.blocks import widened
from batchwire.data.store.manifest import Part

BLOCK_BYTES = 16 << 20
"""Rows are held in memory until they make a record batch of this size."""
PART_BYTES = 256 << 20


class PartWriter:
    """Writes rows to a destination. A part ends with the row that brings its values to `part_size` bytes."""

    def __init__(self, destination: Destination, token: str, part_size: int) -> None:
        self._destination, self._token, self._part_size = destination, token, part_size
        self.files: list[str] = []
        """The file of every part that was begun."""
        self._parts: list[Part] = []
        self._schema: pa.Schema | None = None
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = self._part_bytes = self._part_rows = 0
        self._open = contextlib.ExitStack()
        self._writer: pa.RecordBatchFileWriter | None = None

    def add(self, rows: pa.RecordBatch) -> None:
        self._schema = self._schema or rows.schema
        if not rows.schema.equals(self._schema):
            self._widen(pa.unify_schemas([self._schema, rows.schema], promote_options="permissive"))
            rows = widened(rows, self._schema)
        while len(rows):
            room = min(BLOCK_BYTES, self._part_size - self._part_bytes) - self._held_bytes
            count = _rows_to_fill(rows, room)
            self._held.append(rows.slice(0, count))
            size, rows = self._held[-1].nbytes, rows.slice(count)
            self._held_bytes += size
            if size >= room:
                self._write_block()

    def finish(self) -> list[Part]:
        self._write_block()
        self._finish_part()
        self._destination.flush()
        return self._parts

    def abandon(self, error: BaseException) -> None:
        self._writer = None
        self._open.__exit__(type(error), error, error.__traceback__)

    def _widen(self, schema: pa.Schema) -> None:
        """A key's first seek index adds a member to its column for good. A file has one schema, so the part ends."""
        if not schema.equals(self._schema):
            self._finish_part()
            self._schema, self._held = schema, [widened(rows, schema) for rows in self._held]

    def _write_block(self) -> None:
        if not self._held:
            return
        block = pa.concat_batches(self._held)
        if self._writer is None:
            self.files.append(f"part-{len(self._parts):05}-{self._token}.arrow")
            self._sink = _Sink(self._open.enter_context(self._destination.create(self.files[-1])))
            self._writer = pa.ipc.new_file(self._sink, block.schema)
        self._writer.write_batch(block)
        self._part_bytes, self._part_rows = self._part_bytes + self._held_bytes, self._part_rows + len(block)
        self._held, self._held_bytes = [], 0
        if self._part_bytes >= self._part_size:
            self._finish_part()

    def _finish_part(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._open.close()
            self._parts.append(Part(self.files[-1], self._part_rows, self._sink.size, self._sink.digest.hexdigest()))
            self._writer, self._part_bytes, self._part_rows = None, 0, 0


def _rows_to_fill(rows: pa.RecordBatch, room: int) -> int:
    """The fewest first rows that take `room` bytes, or all the rows if they take less."""
    if rows.nbytes < room:
        return len(rows)
    return bisect.bisect_left(range(len(rows)), room, lo=1, key=lambda count: rows.slice(0, count).nbytes)


class _Sink(io.RawIOBase):
    """Hashes what passes through it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size, self.digest = file, 0, hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data)
        self.digest.update(data)
        self.size += len(data)
        return len(data)
