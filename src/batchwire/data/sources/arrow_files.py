"""Parquet and Arrow files as mapped Arrow tables."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from batchwire.data.sources.files import unpacked
from batchwire.data.sources.int96 import check_int96
from batchwire.data.sources.options import Options
from batchwire.data.sources.table_extras import range_names
from batchwire.errors import FormatError, SchemaError
from batchwire.native.jit import Bytes
from batchwire.schema import as_key

_PARQUET_MAGIC, _IPC_FILE_MAGIC, _FEATHER_1_MAGIC = b"PAR1", b"ARROW1", b"FEA1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# Checking UTF-8 would read all the text. That is left to the rows that are read.
_UNCHECKED_TEXT = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}
_BATCH_BYTES, _BATCH_ROWS, _READ_BYTES = 8 << 20, 1 << 16, 1 << 20


def read_table(path: Path, data: Bytes, options: Options, others: Collection[str]) -> pa.Table:
    """The columns that `options` needs, validated. `data` is the mapped file, which is unpacked if it is compressed.

    `others` are the keys that the file's rows have beside its columns.
    """
    start = data[:8].tobytes()
    if start.startswith(_PARQUET_MAGIC):
        return _parquet(path, options, others)
    buffer, is_file = pa.py_buffer(data), start.startswith(_IPC_FILE_MAGIC)
    if start.startswith(_FEATHER_1_MAGIC):
        raise FormatError("it is in the old format Feather V1. Open the table that pyarrow.feather.read_table gives")
    if not is_file and data[-8:].tobytes() != _END_OF_STREAM:  # pyarrow takes a cut between batches for the end.
        if start[:4] != _END_OF_STREAM[:4] and _has_schema(buffer):
            raise FormatError(
                "it is in Arrow's old format, from before 0.15, whose end cannot be told from a cut. Open the table "
                "that pyarrow.ipc.open_stream(path).read_all() gives"
            )
        raise FormatError("it is truncated or unfinished, or is neither Parquet nor Arrow")
    schema = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(buffer).schema
    names = column_names(schema, options, others)
    schema, kept = _narrowed(schema, names), []
    for batch in _batches(buffer, is_file, names):
        if not _lies_in(batch, buffer):
            return unpacked_table(schema, _batches(buffer, is_file, names))
        kept.append(batch)
    return pa.Table.from_batches(kept, schema)


def _has_schema(stream: pa.Buffer) -> bool:
    try:
        return pa.ipc.open_stream(stream).schema is not None
    except (pa.ArrowException, OSError):
        return False


def column_names(schema: pa.Schema, options: Options, others: Collection[str] = ()) -> list[str]:
    """The stored columns that `keys=` needs. It may also name `others`, and an index that pandas does not store."""
    counts = Counter(schema.names)
    keys = [as_key(name) for name in (*counts, *range_names(schema), *others)]
    names = [key[0] for key in options.touched(keys) if key[0] in counts]
    if any(counts[name] > 1 for name in names):
        raise SchemaError("two of its columns have one name")
    return names


def _narrowed(schema: pa.Schema, names: list[str]) -> pa.Schema:
    return pa.schema([schema.field(name) for name in names], schema.metadata)


def _batches(buffer: pa.Buffer, is_file: bool, names: list[str]) -> Iterator[pa.RecordBatch]:
    reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(buffer)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch = batch.select(names)
        batch.validate()
        for column in batch.columns:
            unchecked = next((bare for text, bare in _UNCHECKED_TEXT.items() if column.type == text), None)
            (column if unchecked is None else column.view(unchecked)).validate(full=True)
        yield batch


def _lies_in(batch: pa.RecordBatch, whole: pa.Buffer) -> bool:
    buffers = [buffer for column in batch.columns for buffer in column.buffers() if buffer]
    return all(0 <= buffer.address - whole.address < whole.size for buffer in buffers)


def _parquet(path: Path, options: Options, others: Collection[str]) -> pa.Table:
    import pyarrow.parquet  # It loads every file system that pyarrow has.

    with pyarrow.parquet.ParquetFile(
        pa.OSFile(bytes(path)), buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
    ) as file:
        schema = _narrowed(file.schema_arrow, column_names(file.schema_arrow, options, others))
        check_int96(path, file, schema.names, options)
        return unpacked_table(schema, row_groups(file, schema.names))


def row_groups(file: Any, names: list[str]) -> Iterator[pa.RecordBatch]:
    for index in range(file.num_row_groups):
        group, found = file.metadata.row_group(index), 0
        rows = min(_BATCH_ROWS, max(1, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
        for batch in file.iter_batches(rows, [index], names, use_threads=False):
            batch.validate(full=True)
            found += len(batch)
            yield batch.select(names)
        if found != group.num_rows:
            raise FormatError(f"it is damaged: row group {index} has {found} rows, not {group.num_rows}")


def unpacked_table(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> pa.Table:
    def write(file: IO[bytes]) -> None:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)

    return pa.ipc.open_stream(pa.py_buffer(unpacked(write))).read_all()
