"""CSV and TSV text as an Arrow table.

The standard library splits the cells. pyarrow's reader is quicker, but lets a stray quote swallow the rows after it.
"""

import csv
import itertools
import json
import statistics
from collections.abc import Iterable, Iterator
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
_MOST_SAMPLED = 4096  # Characters of a line. All the sampled lines together stay within csv's limit on a cell.
_NULLS = [*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>"]
_INDEX = "__index_level_0__"
_INTEGER = r"^[-+]?[0-9]+$"
_FLOAT = r"(?i)^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)$"
_DECIMAL_COMMA = r"(?i)^[-+]?[0-9]+(,[0-9]+)?(e[-+]?[0-9]+)?$"
_GROUPED = r"^[-+]?([0-9]+|[1-9][0-9]{0,2}@[0-9]{3})$"  # With a mark for the "@", it may be a number of thousands.
_WITH_COMMAS = r"^[-+]?[0-9][0-9.\pZ]*,[0-9,.]+$"
_WITH_SPACES = r"^[-+]?[0-9]{1,3}([\pZ'][0-9]{3})+(\.[0-9]+)?$"
_WITH_UNIT = r"^-?(\p{Sc}\pZ?-?[0-9][0-9.,\pZ]*|[0-9][0-9.,\pZ]*[\p{Sc}%])$"  # Money and percentages.
_LIKE_A_NUMBER = "|".join((_FLOAT, _WITH_COMMAS, _WITH_SPACES, _WITH_UNIT))


def read_csv(file: IO[str], separators: str, options: Options) -> tuple[pa.Table, list[Doubt]]:
    """The table, and what may be amiss in it. `separators` are those that it may have, the likeliest first."""
    start = list(itertools.islice(file, _LINES_TO_SAMPLE))
    sample = [line[:_MOST_SAMPLED] for line in start if line.strip()] or [""]
    separator = max(separators, key=lambda candidate: _fit(sample, candidate))
    # Unless the header is spaced too, a space at the start of a cell is part of its text.
    is_spaced = sample[0].count(f"{separator} ") == sample[0].count(separator) > 0
    rows = _rows(itertools.chain(start, file), separator, is_spaced)
    names = [name.strip() for name in next(rows, [])]
    chunks: list[list[pa.Array]] = [[] for _ in names]
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        for column, cells in zip(chunks, zip(*batch, strict=True), strict=True):
            column.append(pa.array(cells, pa.large_string()))
    columns, doubts = [], list[Doubt]()
    for place, (name, column) in enumerate(zip(names, chunks, strict=True)):
        values = _typed(name or _INDEX, pa.chunked_array(column, pa.large_string()), separator, options, doubts)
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


def _rows(lines: Iterable[str], separator: str, is_spaced: bool) -> Iterator[list[str]]:
    """The header and the rows, all of one width, without those that are blank."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line, header = 1, None
    try:
        for row in reader:
            is_null = row == [""] and header is not None and len(header) == 1  # pandas saves it as two quotes.
            if is_null or any(map(str.strip, row)):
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
            f"in quotes, and double those inside it; or {_OTHER_WAY}. If its quotes are plain text, as in many TSV "
            "files, give pandas quoting=csv.QUOTE_NONE"
        ) from None


def _fit(lines: list[str], separator: str) -> tuple[int, int]:
    """How many lines a separator cuts as it cuts the header, and how wide it makes most, as under a title."""
    widths = [len(row) for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
    return widths.count(widths[0]) if widths[0] > 1 else 0, statistics.median_high(widths)


def _typed(name: str, cells: pa.ChunkedArray, separator: str, options: Options, doubts: list[Doubt]) -> pa.ChunkedArray:
    """A column as integers, floats or bools if all its cells are such, and otherwise as the text that was written."""
    field, trimmed = options.field((name,)), pc.utf8_trim_whitespace(cells)
    text = cells
    if (name,) in options.fill or (field is not None and field.python_type is not str):
        text = pc.if_else(pc.equal(trimmed, ""), None, cells)
    if field is not None and not isinstance(field, Array):
        return text
    values = pc.if_else(pc.is_in(trimmed, pa.array(_NULLS, cells.type)), None, trimmed)
    if values.null_count == len(values):
        return pa.chunked_array([pa.nulls(len(cells))])
    if separator == ";":  # Spreadsheets save so where the decimal mark is a comma.
        if _all_match(values, _DECIMAL_COMMA) and not _all_match(values, _GROUPED.replace("@", ",")):
            values = pc.replace_substring(values, ",", ".")
        elif field is None and _all_match(values, _GROUPED.replace("@", r"\.")) and not _all_match(values, _INTEGER):
            example = values[pc.index(pc.match_substring(values, "."), True).as_py()]
            raise FormatError(
                f"{quote(name)} has {quote(example)}, whose point may mark decimals or thousands. For decimals, "
                f"declare it as fields.Array(); or {_OTHER_WAY}"
            )
    if _all_match(values, _FLOAT):
        try:
            return pc.utf8_ltrim(values, "+").cast(pa.int64() if _all_match(values, _INTEGER) else pa.float64())
        except pa.ArrowInvalid:  # Identifiers that are too long for int64 would lose digits as floats.
            return text
    if _all_match(values, "(?i)^(true|false)$"):
        return values.cast(pa.bool_())
    if pc.mean(pc.match_substring_regex(values, _LIKE_A_NUMBER)).as_py() > 0.5:
        has_odd_cell = separator == ";" and not _all_match(values, f"{_FLOAT}|{_DECIMAL_COMMA}")
        plain = f"{_FLOAT}|{_DECIMAL_COMMA}" if has_odd_cell else _FLOAT
        row = pc.index(pc.match_substring_regex(values, plain), False).as_py()
        message = (
            f"{quote(name)} is read as text, since {quote(cells[row].as_py()[:40])} in sample {row} is not a plain "
            f"number. Mend such cells, or {_OTHER_WAY}. If it is text, declare it as fields.Text()"
        )
        doubts.append(Doubt((name,), message, is_about_field=True))
    return text


def _all_match(values: pa.ChunkedArray, pattern: str) -> bool:
    """The first few values settle most columns."""
    return all(pc.all(pc.match_substring_regex(some, pattern), min_count=0).as_py() for some in (values[:16], values))


def _frame_doubts(table: pa.Table) -> Iterator[Doubt]:
    """Spots a first line that is no header, and a last line that is no sample."""
    numeric = [field.name for field in table.schema if field.type in (pa.int64(), pa.float64())]
    is_counted = len(numeric) > 2 and numeric == list(map(str, range(len(numeric))))  # As pandas names an array's.
    if numeric and not is_counted and _all_match(pa.array(numeric), _FLOAT):
        yield Doubt(
            None,
            f"the first line is taken for the header, but has numbers such as {quote(numeric[0])} for names. If it is "
            "a sample, add a header. Otherwise name the columns with keys=",
        )
    first = [str(cell.as_py()).strip(" :").lower() for column in table.columns[:1] for cell in column[-1:]]
    if numeric and first and first[0] in ("total", "totals", "grand total", "sum"):
        yield Doubt(None, f"the last row, {quote(first[0])}, is read as a sample. If it sums up the others, remove it")
