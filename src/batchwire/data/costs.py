"""The memory that rows take, for values whose size no schema tells, and reading within a limit on it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from batchwire.data.source import Source
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec

PORTION_BYTES = 24 << 20
"""The most bytes of rows that are made at once, give or take a row. Above 32 MiB, malloc maps fresh pages each time."""

# A call for each row would slow small rows down. If large rows follow those, so many of them are held at once.
_PICTURES_AT_ONCE, _VALUES_AT_ONCE = 8, 32
_SMALL_SHARE = 64  # Rows are made together if that would take at most this fraction of a portion.

_GUESSED_BYTES = 128 << 10


def guessed_row_bytes(specs: Mapping[Key, Spec]) -> int:
    """The size that `shuffle="quasi"` assumes for a row whose source does not know it. Saved state depends on it."""
    return sum(spec.nbytes if layout_of(spec).is_fixed else _GUESSED_BYTES for spec in specs.values())


def unmeasured(specs: Mapping[Key, Spec]) -> dict[Key, Spec]:
    """The keys whose size shows only once they are read. A source that knows its pictures' sizes has them in place."""
    return {key: spec for key, spec in specs.items() if not layout_of(spec).is_measured}


class Meter:
    """Weighs rows as they are made, and says how many to make next: one, unless the latest were small."""

    def __init__(self, specs: Mapping[Key, Spec]) -> None:
        self._layouts = {key: layout_of(spec) for key, spec in specs.items()}
        has_pictures = any(layout.has_size for layout in self._layouts.values())
        self._most_rows = _PICTURES_AT_ONCE if has_pictures else _VALUES_AT_ONCE
        self.held, self.next_rows = 0, 1

    def add(self, refs: Mapping[Key, Refs], rows: int) -> None:
        added = sum(layout.weight(refs[key].table) for key, layout in self._layouts.items())
        self.held += added
        self.next_rows = min(max(PORTION_BYTES // _SMALL_SHARE * rows // max(added, 1), 1), self._most_rows)


def joined(parts: Sequence[Mapping[Key, Refs]]) -> dict[Key, Refs]:
    """The refs of several runs of rows as those of one."""
    return {
        key: Refs(
            np.concatenate([part[key].table for part in parts], dtype=first.table.dtype),
            [part[key].owner for part in parts],
        )
        for key, first in parts[0].items()
    }


def read_through(source: Source, rows: Ints, keys: Sequence[Key]) -> Iterator[dict[Key, Refs]]:
    """The refs of these rows, in order and so few at a time that they take a bounded amount of memory."""
    specs = {key: source.specs[key] for key in keys}
    meter, at = Meter(specs), 0
    fitting = max(PORTION_BYTES // max(sum(spec.nbytes for spec in specs.values()), 1), 1)
    is_known = not unmeasured(specs)
    while at < len(rows):
        some = rows[at : at + (fitting if is_known else meter.next_rows)]
        refs = source.read(some, keys)
        meter.add(refs, len(some))
        at += len(some)
        yield refs
