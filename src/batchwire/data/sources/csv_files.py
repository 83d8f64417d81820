"""CSV and TSV text as an Arrow table.

The standard library splits the cells. pyarrow's reader is quicker, but lets a stray quote swallow the rows after it.
"""

import csv
import itertools
import json
import statistics
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchwire.data.class_names import Doubt
from batchwire.data.sources.options import Options
from batchwire.errors import FormatError
from batchwire.fields.array import Array
from batchwire.schema import quote

_OTHER_WAY = "read it with pandas.read_csv, and open the DataFrame"
_LINES_TO_SAMPLE, _ROWS_AT_ONCE = 20, 4096
_NULLS = [*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>"]
_INDEX = "__index_level_0__"
_INTEGER = r"^[-+]?[0-9]+$"
_FLOAT = r"(?i)^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)$"
_WITH_COMMAS = r"^[-+]?[0-9][0-9.\pZ]*,[0-9,.]+$"


def read_csv(file: IO[str], separators: str, options: Options) -> tuple[pa.Table, list[Doubt]]:
    """The table, and what may be amiss in it. `separators` are those that it may have, the likeliest first."""
    rows = _rows(file, separators)
    names = [name.strip() for name in next(rows, [])]
    chunks: list[list[pa.Array]] = [[] for _ in names]
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        for column, cells in zip(chunks, zip(*batch, strict=True), strict=True):
            column.append(pa.array(cells, pa.large_string()))
    columns, doubts = [], list[Doubt]()
    for place, (name, column) in enumerate(zip(names, chunks, strict=True)):
        values = _typed(name or _INDEX, pa.chunked_array(column, pa.large_string()), options, doubts)
        has_values = values.null_count < len(values)
        if has_values and not name and (place or not all(names[1:-1])):
            raise FormatError(
                f"column {place + 1} has no name in the first line, which is taken for the header. Name it, or remove "
                f"the lines above the header; or {_OTHER_WAY}"
            )
        if name or has_values:
            columns.append((name or _INDEX, values))
    table = pa.table([values for _, values in columns], [name for name, _ in columns])
    # A first column without a name is the index, as pandas and R write it.
    metadata = {"pandas": json.dumps({"index_columns": [_INDEX]})}
    return table.replace_schema_metadata(metadata), [*doubts, *_frame_doubts(table)]


def _rows(file: IO[str], separators: str) -> Iterator[list[str]]:
    """The header and the rows, all of one width, without those that are blank."""
    start = list(itertools.islice(file, _LINES_TO_SAMPLE))
    sample = [line for line in start if line.strip()] or [""]
    line = 1
    try:
        separator = max(separators, key=lambda candidate: _fit(sample, candidate))
        # Unless the header is spaced too, a space at the start of a cell is part of its text.
        is_spaced = sample[0].count(f"{separator} ") == sample[0].count(separator) > 0
        reader = csv.reader(itertools.chain(start, file), delimiter=separator, skipinitialspace=is_spaced, strict=True)
        header = None
        for row in reader:
            if any(map(str.strip, row)):
                header = header or row
                if len(row) != len(header):
                    raise FormatError(
                        f"line {line} has {len(row)} cells, but the header, which starts with {quote(header[0][:40])}, "
                        f"has {len(header)}. Remove any title or note, and put cells that hold {quote(separator)} in "
                        f"quotes; or {_OTHER_WAY}"
                    )
                yield row
            line = reader.line_num + 1
    except csv.Error as error:
        raise FormatError(
            f"the row that starts in line {line} has a stray quote or a huge cell ({quote(error)}). Put such a cell "
            f"in quotes, and double those inside it; or {_OTHER_WAY}"
        ) from None


def _fit(lines: list[str], separator: str) -> tuple[int, int]:
    """How many lines a separator cuts as it cuts the header, and how wide it makes most, as under a title."""
    widths = [len(row) for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
    return widths.count(widths[0]) if widths[0] > 1 else 0, statistics.median_high(widths)


def _typed(name: str, cells: pa.ChunkedArray, options: Options, doubts: list[Doubt]) -> pa.ChunkedArray:
    """A column as integers, floats or bools if all its cells are such, and otherwise as the text that was written."""
    field, trimmed = options.field((name,)), pc.utf8_trim_whitespace(cells)
    values = pc.if_else(pc.is_in(trimmed, pa.array(_NULLS, cells.type)), None, trimmed)
    count = len(values) - values.null_count
    if field is None or isinstance(field, Array):
        if not count:
            return pa.chunked_array([pa.nulls(len(cells))])
        is_number = pc.match_substring_regex(values, _FLOAT)
        if pc.all(is_number).as_py():
            kind = pa.int64() if pc.all(pc.match_substring_regex(values, _INTEGER)).as_py() else pa.float64()
            try:
                return pc.utf8_ltrim(values, "+").cast(kind)
            except pa.ArrowInvalid:  # Identifiers that are too long for int64 would lose digits as floats.
                return cells
        if pc.all(pc.match_substring_regex(values, "(?i)^(true|false)$")).as_py():
            return values.cast(pa.bool_())
        if 2 * pc.sum(pc.or_(is_number, pc.match_substring_regex(values, _WITH_COMMAS))).as_py() > count:
            row = pc.index(is_number, False).as_py()
            message = (
                f"{quote(name)} is read as text, since {quote(cells[row].as_py()[:40])} in sample {row} is not a plain "
                f"number. Mend such cells, or {_OTHER_WAY}. If it is text, declare it as fields.Text()"
            )
            doubts.append(Doubt((name,), message, is_about_field=True))
    keeps_blanks = (name,) not in options.fill and (field is None or field.python_type is str)
    return cells if keeps_blanks else pc.if_else(pc.equal(trimmed, ""), None, cells)


def _frame_doubts(table: pa.Table) -> Iterator[Doubt]:
    """Spots a first line that is no header, and a last line that is no sample."""
    numeric = [field.name for field in table.schema if field.type in (pa.int64(), pa.float64())]
    is_counted = numeric[:2] == ["0", "1"] and len(numeric) > 2  # pandas names the columns of a bare array so.
    if numeric and not is_counted and pc.all(pc.match_substring_regex(numeric, _FLOAT)).as_py():
        yield Doubt(
            None,
            f"the first line is taken for the header, but has numbers such as {quote(numeric[0])} for names. If it is "
            "a sample, add a header. Otherwise name the columns with keys=",
        )
    first = [str(cell.as_py()).strip(" :").lower() for column in table.columns[:1] for cell in column[-1:]]
    if numeric and first and first[0] in ("total", "totals", "grand total", "sum"):
        yield Doubt(None, f"the last row, {quote(first[0])}, is read as a sample. If it sums up the others, remove it")
