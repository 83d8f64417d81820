"""Some of the rows or keys of another source."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from batchwire.data.cells import RAW, Cells, StoredImage
from batchwire.data.class_names import keyed_names, label_key, names_in
from batchwire.data.costs import read_through
from batchwire.data.images.decode import decode_image
from batchwire.data.readers.fingerprints import Interpreted, plain_specs
from batchwire.data.source import Source, spread_rows
from batchwire.errors import FormatError, SchemaError
from batchwire.jit import Ints, brief_kernel
from batchwire.schema import Key, Spec
from batchwire.threads import ordered_map, thread_count

_ROWS_TO_MEASURE = 256
_ROWS_TO_CHECK, _PICTURES_TO_CHECK = 4096, 8
_SKIPS_TO_SHOW = 20


class Selection(Interpreted):
    """`rows` may repeat and be in any order. `None` is all of them, and likewise for `keys`."""

    def __init__(self, source: Source, rows: Ints | None = None, keys: Sequence[Key] | None = None) -> None:
        if rows is not None and len(rows) and not 0 <= rows.min() <= rows.max() < len(source):
            raise FormatError(f"it selects rows outside the {len(source)} that there are")
        self._source, self._rows, self._keys = source, rows, keys
        self._ascending = rows is not None and bool((np.diff(rows) > 0).all())
        self.specs = {key: source.specs[key] for key in keys or source.specs}
        self.skipped, self.runs_python, self.window_bytes = source.skipped, source.runs_python, source.window_bytes
        names = names_in(source)
        self.classes, self.label_names = keyed_names(names.by_key, self.specs)
        if names.classes is not None and label_key(source.specs, names) in (None, *self.specs):
            self.classes = names.classes

    def __len__(self) -> int:
        return len(self._source if self._rows is None else self._rows)

    def _inner(self, row: int) -> int:
        return row if self._rows is None else int(self._rows[row])

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Cells]:
        return self._source.read(rows if self._rows is None else picked(self._rows, rows), keys)

    def sample(self, row: int) -> dict[Key, object]:
        if self.specs.keys() != self._source.specs.keys():
            return super().sample(row)
        sample = self._source.sample(self._inner(row))
        return {key: sample[key] for key in self.specs}

    def plain_specs(self) -> dict[Key, Spec]:
        plain = plain_specs(self._source)
        return {key: plain.get(key, self.specs[key]) for key in self._keys} if self._keys else plain

    def identity(self) -> bytes:
        return self._source.identity() + (b"" if self._rows is None else hashlib.sha256(self._rows.data).digest())

    def name(self, row: int) -> str:
        inner = self._source.name(self._inner(row))
        return inner if self._inner(row) == row else f"sample {row}, which was {inner}"

    def known_faults(self) -> Ints:
        faults = self._source.known_faults()
        return faults if self._rows is None else np.flatnonzero(np.isin(self._rows, faults))

    def measured_specs(self) -> dict[Key, Spec]:
        return sampled_specs(self)

    def stored_bytes(self) -> int | None:
        whole = self._source.stored_bytes()
        return None if whole is None else whole * len(self) // max(1, len(self._source))

    def fetched_parts(self) -> Ints | None:
        parts = self._source.fetched_parts() if self._keeps_spans() else None
        if parts is None or self._rows is None:
            return parts
        return np.column_stack([np.diff(self._rows.searchsorted(np.cumsum([0, *parts[:, 0]]))), parts[:, 1]])

    def looping(self, scattered: bool) -> contextlib.AbstractContextManager[object]:
        return self._source.looping(scattered or not self._keeps_spans())

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        if self._keeps_spans():
            self._source.will_read(self._inner_spans(spans), keys)

    def done_with(self, spans: Ints, keys: Iterable[Key]) -> None:
        if self._keeps_spans():
            self._source.done_with(self._inner_spans(spans), keys)

    def _keeps_spans(self) -> bool:
        return self._rows is None or self._ascending

    def _inner_spans(self, spans: Ints) -> Ints:
        if self._rows is None:
            return spans
        return np.column_stack([self._rows[spans[:, 0]], self._rows[spans[:, 1] - 1] + 1])


def sampled_specs(source: Source, rows: int = _ROWS_TO_MEASURE) -> dict[Key, Spec]:
    """With the unknown image sizes taken from some rows. The loader refuses another row that turns out to differ."""
    keys = [key for key, spec in source.specs.items() if spec.is_picture and spec.varies and spec.extent is None]
    specs = dict(source.specs)
    for row in spread_rows(len(source), rows if keys else 0):
        for key, cells in source.read_one(int(row), keys).items():
            specs[key] = specs[key].covering(cells.table[["height", "width"]].tolist())
    return specs


def without_unreadable(source: Source) -> Source:
    """Reads and decodes every row, since only that finds a truncated JPEG, and reports those that fail."""
    step = _PICTURES_TO_CHECK if any(spec.is_picture for spec in source.specs.values()) else _ROWS_TO_CHECK
    chunks = (np.arange(start, min(start + step, len(source))) for start in range(0, len(source), step))
    workers = thread_count(None)
    with ordered_map(lambda rows: _faults(source, rows), chunks, workers, ahead=2 * workers) as results:
        faults = {row: message for found in results for row, message in found.items()}
    if not faults:
        return source
    messages = list(faults.values())
    if len(faults) == len(source):
        raise FormatError(f"none of the {len(source)} samples can be read. The first is {messages[0]}")
    more = [f"and {len(faults) - _SKIPS_TO_SHOW} more"] if len(faults) > _SKIPS_TO_SHOW else []
    head = f"left out {len(faults)} of {len(source)} samples, which dataset.skipped lists:"
    warnings.warn("\n  ".join([head, *messages[:_SKIPS_TO_SHOW], *more]), stacklevel=3)
    selection = Selection(source, np.delete(np.arange(len(source)), list(faults)))
    selection.skipped = [*source.skipped, *messages]
    return selection


def _faults(source: Source, rows: Ints) -> dict[int, str]:
    try:
        for portion in read_through(source, rows, list(source.specs)):
            for key, cells in portion.items():
                spec = source.specs[key]
                for cell in cells.table[cells.table["encoding"] != RAW] if spec.kind == "image" else ():
                    decode_image(StoredImage.of_cell(cell, spec.channels))
    except (FormatError, SchemaError, OSError) as error:
        if isinstance(error, OSError) and not _is_one_rows(error, source):
            raise
        if len(rows) == 1:
            return {int(rows[0]): f"{source.name(int(rows[0]))}: {error}"}
        return {row: message for half in np.array_split(rows, 2) for row, message in _faults(source, half).items()}
    return {}


def _is_one_rows(error: OSError, source: Source) -> bool:
    """A user's dataset may fail to open one file. A store that is down, or that refuses us, is no fault of a row."""
    return (
        source.runs_python and source.fetched_parts() is None and not isinstance(error, ConnectionError | TimeoutError)
    )


@brief_kernel
def picked(table: np.ndarray, rows: Ints) -> np.ndarray:
    """`table[rows]`, without letting go of the GIL."""
    out = np.empty(len(rows), table.dtype)
    for i in range(len(rows)):
        out[i] = table[rows[i]]
    return out
