"""Several sources, one after another."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from batchwire.data.class_names import names_in, shared_names
from batchwire.data.source import Source
from batchwire.data.sources.fingerprints import Interpreted, plain_specs
from batchwire.errors import SchemaError
from batchwire.fields.meaning import with_common_meanings
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, Typed
from batchwire.schema import Key, Spec, key_name, key_names


class JoinedSource(Interpreted):
    """`titles` say which is which, in an error. Keys are in the order of the first.

    Class names that contradict each other are an error if `strict`. Otherwise they are one of the `doubts`.
    """

    def __init__(self, sources: Sequence[Source], titles: Sequence[str], strict: bool = True) -> None:
        self._sources = sources
        self._starts = np.cumsum([0, *map(len, sources)])
        for source, title in zip(sources, titles, strict=True):
            _check_alike(source.specs, title, sources[0].specs, titles[0])
        merged = _merged([source.specs for source in sources if len(source)] or [sources[0].specs])
        schemas = {f"in {title}": source.specs for source, title in zip(sources, titles, strict=True) if len(source)}
        self.specs = with_common_meanings(merged, schemas)
        named = {title: names_in(source) for source, title in zip(sources, titles, strict=True) if len(source)}
        (self.classes, self.label_names), self.doubts = shared_names(named, strict)
        self.skipped = [message for source in sources for message in source.skipped]
        self.runs_python = any(source.runs_python for source in sources)
        windows = [source.window_bytes for source in sources if source.fetched_parts() is not None]
        self.window_bytes = min(windows, default=self.window_bytes)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _locate(self, row: int) -> tuple[int, int]:
        index = min(int(self._starts.searchsorted(row, "right")), len(self._sources)) - 1
        return index, row - int(self._starts[index])

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        wanted, owners = list(keys), self._starts.searchsorted(rows, "right") - 1
        tables, kept = dict[Key, np.ndarray](), []
        for index in np.unique(owners).tolist() or [0]:
            own = np.flatnonzero(owners == index)
            for key, refs in self._sources[index].read(rows[own] - self._starts[index], wanted).items():
                if key not in tables:
                    tables[key] = np.empty(len(rows), refs.table.dtype)
                tables[key][own] = refs.table
                kept.append(refs.owner)
        return {key: Refs(tables[key], kept) for key in wanted}

    def sample(self, row: int) -> dict[Key, object]:
        index, inner = self._locate(row)
        sample = self._sources[index].sample(inner)
        return {key: _with_meaning(sample[key], spec.meaning) for key, spec in self.specs.items()}

    def plain_specs(self) -> dict[Key, Spec]:
        schemas = [plain_specs(source) for source in self._sources if len(source)]
        outlines = [{key: spec.outline for key, spec in specs.items()} for specs in schemas]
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
        return {key: measured[key] if spec.is_picture else spec for key, spec in self.specs.items()}

    def stored_bytes(self) -> int | None:
        sizes = [source.stored_bytes() for source in self._sources]
        return None if None in sizes else sum(filter(None, sizes))

    def fetched_parts(self) -> Ints | None:
        parts = [source.fetched_parts() for source in self._sources]
        if all(own is None for own in parts):
            return None
        whole = [np.array([[len(source), source.stored_bytes() or len(source)]]) for source in self._sources]
        every = np.concatenate([one if own is None else own for own, one in zip(parts, whole, strict=True)])
        return np.asarray(every[every[:, 0] > 0], np.int64)

    @contextlib.contextmanager
    def looping(self, scattered: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for source in self._sources:
                stack.enter_context(source.looping(scattered))
            yield

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        for source, own in self._split(spans):
            source.will_read(own, keys)

    def done_with(self, spans: Ints, keys: Iterable[Key]) -> None:
        for source, own in self._split(spans):
            source.done_with(own, keys)

    def _split(self, spans: Ints) -> Iterator[tuple[Source, Ints]]:
        for source, start in zip(self._sources, self._starts, strict=False):
            own = np.clip(spans - start, 0, len(source))
            if (inside := own[:, 0] < own[:, 1]).any():
                yield source, own[inside]


def _with_meaning(value: object, meaning: str | None) -> object:
    """The writer goes by the first sample, whose own source may not know the meaning."""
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
        if specs[key].outline != first[key].outline:
            raise SchemaError(
                f"{key_name(key)} is {specs[key].outline} in {title}, but {first[key].outline} in {first_title}. "
                "Open or write them with the same fields=, or leave it out with keys="
            )


def _merged(schemas: Sequence[Mapping[Key, Spec]]) -> dict[Key, Spec]:
    merged = dict(schemas[0])
    for key in (key for key, spec in merged.items() if spec.is_picture):
        sizes = [spec.extent or (() if spec.varies else (spec.size,)) for spec in (own[key] for own in schemas)]
        unknown = merged[key].sized(None)
        merged[key] = unknown.covering(size for own in sizes for size in own) if all(sizes) else unknown
    return merged
