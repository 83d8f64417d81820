"""The view for `batchwire.mix`: the rows of several sources, by turns."""

import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from batchwire.data.source import Source
from batchwire.data.views.combined import Combined
from batchwire.data.views.interleaving import Interleaving
from batchwire.data.views.joined import JoinedSource
from batchwire.data.views.relabelled import Relabelled
from batchwire.data.views.renamed import Renamed
from batchwire.data.views.view import View
from batchwire.errors import sample_name
from batchwire.fields.text import TEXT
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, Typed, object_refs
from batchwire.schema import Key, Spec, quote


class Mixture(View):
    """Each source gives its rows in order, and then begins again. A loader may read rows past the mixture's length.

    Without a `length`, the mixture ends as soon as every source that has a share has given all its rows.
    """

    keeps_order = False
    inner: JoinedSource

    def __init__(
        self, sources: Mapping[str, Source], shares: Sequence[float], length: int | None, source_key: Key | None
    ) -> None:
        self.names, self.sources, self.shares = list(sources), list(sources.values()), list(shares)
        super().__init__(JoinedSource(self.sources, [f"source {quote(name)}" for name in sources]))
        self.interleaving = Interleaving(shares)
        self._sizes = np.array(list(map(len, self.sources)), np.int64)
        self.starts: Ints = np.cumsum(self._sizes) - self._sizes
        """The row of the join at which each source begins."""
        drawn = np.flatnonzero(shares)
        self._length = length or int(self.interleaving.places_of(drawn, self._sizes[drawn] - 1).max()) + 1
        self._added = {} if source_key is None else {source_key: TEXT}
        self.specs |= self._added

    def __len__(self) -> int:
        return self._length

    def _located(self, rows: Ints) -> tuple[Ints, Ints]:
        """The source of each row, and its row there."""
        sources, turns = self.interleaving.turns_at(rows)
        return sources, turns % self._sizes[sources]

    def inner_rows(self, rows: Ints) -> Ints:
        sources, source_rows = self._located(rows)
        return self.starts[sources] + source_rows

    def inner_keys(self, keys: Iterable[Key]) -> Iterable[Key]:
        return [key for key in keys if key not in self._added]

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        wanted = list(keys)
        found = self.inner.read(self.inner_rows(rows), self.inner_keys(wanted))
        for key in self._added.keys() & wanted:
            found[key] = object_refs(self.names[source] for source in self._located(rows)[0].tolist())
        return found

    def reads_into(self, keys: Iterable[Key]) -> bool:
        wanted = list(keys)
        return self._added.keys().isdisjoint(wanted) and self.inner.reads_into(wanted)

    def _origin(self, row: int) -> tuple[int, int]:
        sources, source_rows = self._located(np.array([row], np.int64))
        return int(sources[0]), int(source_rows[0])

    def sample(self, row: int) -> dict[Key, object]:
        name = self.names[self._origin(row)[0]]
        return self.inner.sample(self._inner_row(row)) | dict.fromkeys(self._added, Typed(TEXT, name))

    def name(self, row: int) -> str:
        source, source_row = self._origin(row)
        place = f"source {quote(self.names[source])}"
        return f"{sample_name(row)}, which in {place} is {self.sources[source].name(source_row)}"

    def identity(self) -> bytes:
        return self.inner.identity() + json.dumps([self.names, self.shares, list(self._added)]).encode()

    def measured_specs(self) -> dict[Key, Spec]:
        return self.inner.measured_specs() | self._added


def mixture_in(source: Source, keys: Iterable[Key] = ()) -> tuple[Mixture | None, list[Key]]:
    """Looks through views that change only keys. Returns the mixture, and the keys of its sources that `keys` need."""
    while isinstance(source, View) and type(source) in (View, Renamed, Combined, Relabelled):
        keys, source = source.inner_keys(keys), source.inner
    return (source, list(source.inner_keys(keys))) if isinstance(source, Mixture) else (None, list(keys))
