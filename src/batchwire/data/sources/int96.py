"""Parquet's INT96 timestamps, which Spark and Hive write.

pyarrow reads them as nanoseconds, and silently wraps those before 1677 or after 2262, such as the usual 9999-12-31.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire.data.sources.arrow_types import is_list, plain
from batchwire.data.sources.options import Options
from batchwire.errors import SchemaError
from batchwire.native.jit import Ints
from batchwire.schema import Key, is_under, key_name

_NANOSECONDS_IN_MILLISECOND = 10**6


def check_int96(path: Path, file: Any, names: list[str], options: Options) -> None:
    """Compares the times in these columns of `file`, the opened `path`, with the same read as milliseconds."""
    import pyarrow.parquet

    if all(column.physical_type != "INT96" for column in file.schema):
        return
    with pyarrow.parquet.ParquetFile(pa.OSFile(bytes(path)), coerce_int96_timestamp_unit="ms") as coarse:
        fine_schema, coarse_schema = file.schema_arrow, coarse.schema_arrow
        for name in (name for name in names if fine_schema.field(name).type != coarse_schema.field(name).type):
            readings = (_times(one, name) for one in (file, coarse))
            for (key, unit, counts), (_, coarse_unit, milliseconds) in zip(*readings, strict=True):
                wanted = unit != coarse_unit and any(is_under(key, outer) for outer in options.keys or [()])
                wrapped = milliseconds[counts // _NANOSECONDS_IN_MILLISECOND != milliseconds]
                if wanted and len(wrapped):
                    raise SchemaError(
                        f"{key_name(key)} has the time {np.datetime64(int(wrapped[0]), 'ms')}, but INT96 is read as "
                        "nanoseconds, which hold only the years 1677 to 2262. Leave it out with keys=, or open "
                        'pyarrow.parquet.read_table(path, coerce_int96_timestamp_unit="us")'
                    )


def _times(file: Any, name: str) -> Iterator[tuple[Key, str, Ints]]:
    """For each batch of a column and each key of timestamps in it, their unit and their counts."""
    for batch in file.iter_batches(columns=[name], use_threads=False):
        yield from _timestamps((name,), batch.column(name))


def _timestamps(key: Key, array: pa.Array) -> Iterator[tuple[Key, str, Ints]]:
    array = plain(array)
    if is_list(array.type):
        yield from _timestamps(key, array.flatten())
    elif pa.types.is_struct(array.type):
        for name, member in zip(array.type.names, array.flatten(), strict=True):
            yield from _timestamps((*key, name), member)
    elif pa.types.is_timestamp(array.type):
        yield key, array.type.unit, array.drop_null().cast(pa.int64()).to_numpy()
