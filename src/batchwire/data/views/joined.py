"""Joins several sources into one. A view of several sources is a `View` of their join."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from batchwire.data.class_names import names_in, shared_names
from batchwire.data.source import ReadAhead, Source, with_sizes
from batchwire.errors import SchemaError
from batchwire.fields.meaning import with_common_meanings
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints, Records
from batchwire.native.refs import Refs, Typed
from batchwire.schema import Key, Spec, key_name, key_names


class JoinedSource(Source):
    """The rows of each source in turn, with the keys in the first one's order. Errors call the sources by `titles`.

    Class names that contradict each other are an error if `strict`. Otherwise they are one of the `doubts`.
    """

    def __init__(self, sources: Sequence[Source], titles: Sequence[str], strict: bool = True) -> None:
        self._sources = sources
        self._starts = np.cumsum([0, *map(len, sources)])
        # An empty source may not know its keys, so it is left out of every comparison.
        filled = [(title, source) for title, source in zip(titles, sources, strict=True) if len(source)]
        self._first = next((index for index, source in enumerate(sources) if len(source)), 0)
        for title, source in filled:
            _check_alike(source.specs, title, sources[self._first].specs, titles[self._first])
        merged = _merged([source.specs for _, source in filled] or [sources[0].specs])
        self.specs = with_common_meanings(merged, {f"in {title}": source.specs for title, source in filled})
        named = {title: names_in(source) for title, source in filled}
        (self.classes, self.label_names), self.doubts = shared_names(named, strict)
        self.skipped = [message for source in sources for message in source.skipped]
        self.runs_python = any(source.runs_python for source in sources)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _locate(self, row: int) -> tuple[int, int]:
        index = min(int(self._starts.searchsorted(row, "right")), len(self._sources)) - 1
        return index, row - int(self._starts[index])

    def _by_source(self, rows: Ints) -> Iterator[tuple[Source, Ints, Ints]]:
        """Each source that has some of these rows, with their places among them and their numbers in it."""
        owners = self._starts.searchsorted(rows, "right") - 1
        for index in np.flatnonzero(np.bincount(owners)).tolist() or [self._first]:
            places = np.flatnonzero(owners == index)
            yield self._sources[index], places, rows[places] - self._starts[index]

    def lengths(self, rows: Ints, keys: Sequence[Key]) -> dict[Key, Ints] | None:
        lengths = {key: np.empty(len(rows), np.int64) for key in keys}
        for source, places, source_rows in self._by_source(rows):
            found = source.lengths(source_rows, keys)
            if found is None:
                return None
            for key in keys:
                lengths[key][places] = found[key]
        return lengths

    def reads_into(self, keys: Iterable[Key]) -> bool:
        wanted = list(keys)
        return len(self) > 0 and all(source.reads_into(wanted) for source in self._sources if len(source))

    def read_into(self, rows: Ints, targets: Mapping[Key, Records]) -> None:
        for source, places, source_rows in self._by_source(rows):
            source.read_into(source_rows, {key: every[places] for key, every in targets.items()})

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        wanted, tables, kept = list(keys), dict[Key, np.ndarray](), []
        for source, places, source_rows in self._by_source(rows):
            for key, refs in source.read(source_rows, wanted).items():
                if key not in tables:
                    tables[key] = np.empty((len(rows), *refs.table.shape[1:]), refs.table.dtype)
                tables[key][places] = refs.table
                kept.append(refs.owner)
        return {key: Refs(tables[key], kept) for key in wanted}

    def sample(self, row: int) -> dict[Key, object]:
        index, inner = self._locate(row)
        sample = self._sources[index].sample(inner)
        return {key: _with_meaning(sample[key], spec.meaning) for key, spec in self.specs.items()}

    def plain_specs(self) -> dict[Key, Spec]:
        schemas = [source.plain_specs() for source in self._sources if len(source)]
        outlines = [{key: layout_of(spec).outline for key, spec in specs.items()} for specs in schemas]
        return _merged(schemas) if schemas and outlines.count(outlines[0]) == len(outlines) else self.specs

    def identity(self) -> bytes:
        return hashlib.sha256(" ".join(source.fingerprint() for source in self._sources).encode()).digest()

    def name(self, row: int) -> str:
        index, inner = self._locate(row)
        return f"sample {row}, which in dataset {index} is {self._sources[index].name(inner)}"

    def known_faults(self) -> Ints:
        return np.concatenate([source.known_faults() + self._starts[i] for i, source in enumerate(self._sources)])

    def measured_specs(self) -> dict[Key, Spec]:
        measured = _merged([source.measured_specs() for source in self._sources if len(source)] or [self.specs])
        return with_sizes(self.specs, measured)

    def stored_bytes(self) -> int | None:
        sizes = [source.stored_bytes() for source in self._sources]
        return None if None in sizes else sum(filter(None, sizes))

    @property
    def read_ahead(self) -> ReadAhead:
        return _JoinedReadAhead(self._sources, self._starts)

    @contextlib.contextmanager
    def looping(self, scattered: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for source in self._sources:
                stack.enter_context(source.looping(scattered))
            yield


class _JoinedReadAhead(ReadAhead):
    def __init__(self, sources: Sequence[Source], starts: Ints) -> None:
        self._sources, self._starts = sources, starts

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        for source, inner_spans in self._split(spans):
            source.read_ahead.will_read(inner_spans, keys)

    def done_with(self, spans: Ints, keys: Iterable[Key]) -> None:
        for source, inner_spans in self._split(spans):
            source.read_ahead.done_with(inner_spans, keys)

    def parts(self) -> Ints | None:
        """If any source is fetched in parts, each of the others counts as one part."""
        by_source = [source.read_ahead.parts() for source in self._sources]
        if all(parts is None for parts in by_source):
            return None
        every = np.concatenate(
            [
                np.array([[len(source), source.stored_bytes() or len(source)]]) if parts is None else parts
                for source, parts in zip(self._sources, by_source, strict=True)
            ]
        )
        return np.asarray(every[every[:, 0] > 0], np.int64)

    def window_bytes(self) -> int:
        in_parts = [source.read_ahead for source in self._sources if source.read_ahead.parts() is not None]
        return min((read_ahead.window_bytes() for read_ahead in in_parts), default=super().window_bytes())

    def _split(self, spans: Ints) -> Iterator[tuple[Source, Ints]]:
        for source, start in zip(self._sources, self._starts, strict=False):
            clipped = np.clip(spans - start, 0, len(source))
            inside = clipped[:, 0] < clipped[:, 1]
            if inside.any():
                yield source, clipped[inside]


def _with_meaning(value: object, meaning: str | None) -> object:
    """Gives a value the join's meaning. The writer goes by the first sample, whose source may not know it."""
    if isinstance(value, Typed) and value.spec.meaning != meaning:
        return Typed(replace(value.spec, meaning=meaning), value.value)
    return value


def _check_alike(specs: Mapping[Key, Spec], title: str, first: Mapping[Key, Spec], first_title: str) -> None:
    if specs.keys() != first.keys():
        raise SchemaError(
            f"{title} has the keys {key_names(specs)}, but {first_title} has {key_names(first)}. "
            "Choose those that they share with keys="
        )
    for key in specs:
        outline, first_outline = layout_of(specs[key]).outline, layout_of(first[key]).outline
        if outline != first_outline:
            fix = "Give them the same fields= or lengths"
            if specs[key].kind == first[key].kind and specs[key].dtype != first[key].dtype:
                fix = "Nothing is cast, so cast the samples of one and write those with batchwire.write"
            raise SchemaError(
                f"{key_name(key)} is {outline} in {title}, but {first_outline} in {first_title}. "
                f"{fix}, or leave it out with keys="
            )


def _merged(schemas: Sequence[Mapping[Key, Spec]]) -> dict[Key, Spec]:
    """The first schema, with picture sizes that cover those of all."""
    merged = dict(schemas[0])
    for key in (key for key, spec in merged.items() if layout_of(spec).has_size):
        sizes = [spec.extent or (() if spec.varies else (spec.size,)) for spec in (specs[key] for specs in schemas)]
        unknown = merged[key].sized(None)
        merged[key] = unknown.covering(itertools.chain(*sizes)) if all(sizes) else unknown
    return merged
