"""What the loader and the writer need from any kind of data."""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import final

import numpy as np

from batchwire.errors import FormatError, PlanError, SchemaError, sample_name
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints, Records, brief_kernel
from batchwire.native.refs import Refs, Typed
from batchwire.schema import Key, Schema, Spec


class ReadAhead:
    """The part of a source that gets rows ready before they are read. This base class does nothing.

    A span is a run of rows: `spans[i, 0]` is the first, and `spans[i, 1]` is the one after the last.
    """

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        """Starts to fetch rows that are needed soon, and does not wait for them."""

    def done_with(self, spans: Ints, keys: Iterable[Key]) -> None:
        """Takes back one `will_read` of the same spans. The rows stay readable, and their refs valid."""

    def parts(self) -> Ints | None:
        """For data that is fetched a whole part at a time, the rows and the bytes of each part in turn: `[n, 2]`."""
        return None

    def window_bytes(self) -> int:
        """The default for a loader's argument of that name. It must be the same on every rank and after a restart."""
        return 1 << 30


class Source(ABC):
    """Rows that any number of threads may read at once. A source pickles without data that is on disk.

    A subclass sets `specs` and writes the three abstract methods. All the rest has a default.
    """

    specs: dict[Key, Spec]
    classes: list[str] | None = None
    label_names: Mapping[Key, list[str]] = {}
    """The class names of each key, for data that records them by key."""
    skipped: Sequence[str] = ()
    """A message for each row that `open(on_error="skip")` left out, naming its file and the reason."""
    runs_python = False
    """Whether each row costs Python code of unknown length, which calls for short chunks."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        """The refs of these rows, which the caller has checked to be in range."""

    @abstractmethod
    def identity(self) -> bytes:
        """Bytes that tell this data from other data with the same schema, wherever it is kept."""

    def lengths(self, rows: Ints, keys: Sequence[Key]) -> dict[Key, Ints] | None:
        """The lengths of ragged keys in any number of rows, or `None` if only making the values would tell them."""
        return None

    def reads_into(self, keys: Iterable[Key]) -> bool:
        """Whether it puts these arrays together as it reads them, and so can write them straight into a batch."""
        return False

    def read_into(self, rows: Ints, targets: Mapping[Key, Records]) -> None:
        """Writes each row's value of each key to its target. Only a source that `reads_into` them has this."""
        raise NotImplementedError

    @property
    def read_ahead(self) -> ReadAhead:
        return ReadAhead()

    def looping(self, scattered: bool) -> contextlib.AbstractContextManager[object]:
        """A context around one loop over the rows, which is left before the loop's workers are waited for.

        A `scattered` loop reads at random, and so tells `read_ahead` of no rows.
        """
        return contextlib.nullcontext()

    def name(self, row: int) -> str:
        """What an error message calls the row."""
        return sample_name(row)

    def known_faults(self) -> Ints:
        """The rows, in order, that are known to be unreadable without reading them."""
        return np.empty(0, np.int64)

    def stored_bytes(self) -> int | None:
        """The size of all rows as they are stored, if that is known. The quasi order depends on it."""
        return None

    def measured_specs(self) -> dict[Key, Spec]:
        """The specs with image sizes filled in, for sources that must read files to learn them."""
        return self.specs

    def plain_specs(self) -> dict[Key, Spec]:
        """The specs that the fingerprint covers, which are those of the data as it is given.

        They are a table's stored columns, or the arrays that a map-style dataset returns. Keys and fields that a source
        adds or leaves out are no part of them, so that saved loader state outlasts a change in how data is understood.
        """
        return self.specs

    def recorded_statistics(self, key: Key) -> Mapping[str, np.ndarray] | None:
        """The mean, std, min and max of a key that come with the data, if they hold for just these rows."""
        return None

    def sample(self, row: int) -> dict[Key, object]:
        """A row in a form that the writer stores without loss, and under the same specs."""
        clips = [key for key, spec in self.specs.items() if layout_of(spec).is_clip]
        if clips:
            raise PlanError(
                "is a window of pictures, which would store each frame many times. Write the dataset without its "
                "windows, and call windows on the result"
            ).at(key=clips[0])
        refs = self.read_one(row, self.specs)
        return {key: Typed(spec, layout_of(spec).value(refs[key])) for key, spec in self.specs.items()}

    def fingerprint(self) -> str:
        """The hash by which saved loader state recognises this data."""
        outline = f"{len(self)} {Schema(self.plain_specs())}".encode()
        return hashlib.sha256(outline + self.identity()).hexdigest()[:32]

    @final
    def read_one(self, row: int, keys: Iterable[Key]) -> dict[Key, Refs]:
        """The refs of one row. An error names the sample."""
        with self.naming(row):
            return self.read(np.array([row]), keys)

    @final
    @contextlib.contextmanager
    def naming(self, row: int) -> Iterator[None]:
        """Makes errors about the data name the sample."""
        try:
            yield
        except (FormatError, SchemaError) as error:
            raise error.at(self.name(row), sample=row) from error


def counts_in(refs: Mapping[Key, Refs]) -> dict[Key, Ints]:
    """The lengths that the refs of padded keys have."""
    return {key: found.table["count"].copy() for key, found in refs.items()}


def sampled_specs(source: Source, rows: int = 256) -> dict[Key, Spec]:
    """The specs with unknown image sizes taken from some rows. The loader refuses another row that differs."""
    layouts = {key: layout_of(spec) for key, spec in source.specs.items()}
    keys = [key for key, layout in layouts.items() if layout.has_size and not layout.is_measured]
    specs = dict(source.specs)
    for row in spread_rows(len(source), rows if keys else 0):
        for key, refs in source.read_one(int(row), keys).items():
            heights, widths = (refs.table[side].ravel().tolist() for side in ("height", "width"))
            specs[key] = specs[key].covering(zip(heights, widths, strict=True))
    return specs


def with_sizes(specs: Mapping[Key, Spec], measured: Mapping[Key, Spec]) -> dict[Key, Spec]:
    """The specs, with those of pictures replaced by their `measured` ones."""
    return {key: measured[key] if layout_of(spec).has_size else spec for key, spec in specs.items()}


def spread_rows(length: int, count: int) -> Ints:
    """Up to `count` rows, evenly from the first to the last."""
    return np.linspace(0, length - 1, min(length, count), dtype=np.int64)


@brief_kernel
def picked(table: np.ndarray, rows: Ints) -> np.ndarray:
    """This is `table[rows]`, but it keeps the GIL, which a worker would have to wait to get back."""
    out = np.empty(len(rows), table.dtype)
    for i in range(len(rows)):
        out[i] = table[rows[i]]
    return out
