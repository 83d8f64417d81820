"""The source for any map-style dataset, unpacked."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from batchwire.data.costs import guessed_row_bytes
from batchwire.data.origins import sources_in
from batchwire.data.source import Source, sampled_specs, spread_rows
from batchwire.data.sources.first_read import FirstRead
from batchwire.data.sources.plain_samples import PlainSamples
from batchwire.data.sources.sample_reader import SampleReader, on_cpu
from batchwire.dtypes import to_numpy
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.array import Array
from batchwire.fields.base import Field
from batchwire.fields.encoder import MOST_SAMPLES_AHEAD, SampleEncoder
from batchwire.fields.ragged import Ragged
from batchwire.fields.table import field_of, inferred_field, layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, array_refs
from batchwire.schema import Key, Spec

_ROWS_TO_SAMPLE, _ROWS_TO_SHOW_VARIETY = 32, 8


class IndexedSource(Source):
    """A map-style dataset. Sample 0 fixes the schema, and every other sample is held to it."""

    runs_python = True

    def __init__(
        self, dataset: Any, names: Sequence[Key] | None, fields: Mapping[Key, Field], thread_safe: bool
    ) -> None:
        self.dataset, self._length, self._thread_safe = dataset, len(dataset), thread_safe
        self._locks: dict[int, threading.Lock] = {}  # By process: a fork can copy a lock while it is held.
        if not self._length:
            raise SchemaError("the dataset is empty, so it has no schema")
        self._first_read, self._takes_lists = FirstRead(dataset), _has_getitems(dataset)
        with on_cpu(), self._first_read.noting():
            first = dataset[0]
            rows = spread_rows(self._length, MOST_SAMPLES_AHEAD)[1:].tolist()
            later = (functools.partial(dataset.__getitem__, row) for row in rows)
            self._reader = reader = SampleReader(first, dataset, names, fields, later)
            self.specs = self._plain_specs = reader.specs
            inferred = [field_of(spec) for key, spec in self.specs.items() if key not in {*fields, *reader.kept}]
            keeps_fields = any(not layout_of(spec).is_fixed for spec in reader.kept.values())
            if Ragged in inferred:  # torchvision's COCO has its keys in the order of a set, which differs by process.
                self._plain_specs = dict(sorted(self.specs.items()))
            elif keeps_fields or any(field.was_array for field in inferred):
                self._plain_specs = inferred_specs(
                    lambda row: reader.flat(dataset[row]), self, fields, may_be_random=True
                )
        (self.classes, self.label_names), self.doubts = reader.class_names, reader.doubts
        self._short_cut = PlainSamples(first, self.specs) if PlainSamples.suits(first, self.specs) else None
        inner = next(sources_in(dataset), None) if is_tensor_collection(first) else None
        if inner is not None:
            self._plain_specs = with_plain_keys(self._plain_specs, inner)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_locks": {}}

    def __len__(self) -> int:
        return self._length

    def read(self, rows: Ints, keys: Iterable[Key], prepare: Callable[[int], None] | None = None) -> dict[Key, Refs]:
        """A worker process gives `prepare`, which is called with a row's place in `rows` before that row is made."""
        wanted = list(keys)
        samples = map(self.dataset.__getitem__, rows.tolist()) if prepare is None else self._made(rows, prepare)
        with self._turn(), on_cpu():
            if self._short_cut is None:
                captured = [self._reader.capture(next(samples), wanted) for _ in range(len(rows))]
            else:
                columns = self._short_cut.columns(len(rows))
                for at in range(len(rows)):
                    sample = next(samples)
                    if not self._short_cut.copy(sample, columns, at):
                        for key, data in self._reader.capture(sample, wanted).items():
                            columns[key][at : at + 1].reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8)
                return {key: array_refs(columns[key]) for key in wanted}
        return self._reader.refs(captured, wanted)

    def _made(self, rows: Ints, prepare: Callable[[int], None]) -> Iterator[object]:
        if self._takes_lists:
            prepare(0)
            samples = self.dataset.__getitems__(rows.tolist())
            self._takes_lists = isinstance(samples, list) and len(samples) == len(rows)  # Some collate their samples.
            if self._takes_lists:
                yield from samples
                return
        for at, row in enumerate(rows.tolist()):
            prepare(at)
            yield self.dataset[row]

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """A dataset that was written for worker processes may share a file position or a buffer between calls."""
        return contextlib.nullcontext() if self._thread_safe else self._locks.setdefault(os.getpid(), threading.Lock())

    @contextlib.contextmanager
    def as_given(self) -> Iterator[None]:
        """Lasts while worker processes start, which get the dataset as it was before we read from it."""
        with self._turn(), self._first_read.undone():
            yield

    def identity(self) -> bytes:
        return identity_of(self.dataset)

    def plain_specs(self) -> dict[Key, Spec]:
        return self._plain_specs

    def stored_bytes(self) -> int | None:
        return plain_bytes(self)

    def measured_specs(self) -> dict[Key, Spec]:
        with self._first_read.noting():
            return sampled_specs(self, _ROWS_TO_SAMPLE)


def indexed_sources_in(source: object) -> Iterator[IndexedSource]:
    """Yields the map-style datasets under any views and joins."""
    if isinstance(source, IndexedSource):
        yield source
    elif isinstance(source, Source) and source.runs_python:
        for held in vars(source).values():
            for inner in held if isinstance(held, list) else [held]:
                yield from indexed_sources_in(inner)


def _has_getitems(dataset: Any) -> bool:
    """Whether it has a `__getitems__` that does more than call `__getitem__`, and that no subclass has left behind."""
    for cls in type(dataset).__mro__:
        if "__getitems__" in vars(cls):
            return _has_getitems(dataset.dataset) if cls is Subset else callable(dataset.__getitems__)
        if "__getitem__" in vars(cls):
            break
    return False


def inferred_specs(
    sample: Callable[[int], Mapping[Key, object]], source: Source, fields: Mapping[Key, Field], may_be_random: bool
) -> dict[Key, Spec]:
    """The specs that samples get from their values and `fields` alone; or the source's, if they get no one set.

    The shape of an array that is cut at random must not reach a fingerprint, which ranks compare.
    """
    found = []
    for row in range(min(len(source), _ROWS_TO_SHOW_VARIETY if may_be_random else 1)):
        try:
            values = sample(row)
            arrays = {key: Array() for key, value in values.items() if inferred_field(value).was_array}
            encoder = SampleEncoder(values, {**arrays, **fields})
            encoder.capture(values)
        except Exception as error:
            if not (may_be_random or isinstance(error, FormatError | SchemaError)):
                raise  # Such as a network that is down, which must not change the fingerprint.
            continue  # The sample fails when it is loaded, or is skipped.
        found.append({key: inferred.spec for key, inferred in encoder.encoders.items()})
    return found[0] if found and found.count(found[0]) == len(found) else source.specs


def with_plain_keys(specs: dict[Key, Spec], source: Source) -> dict[Key, Spec]:
    """The specs of samples that hold whole rows of `source`, with its plain keys in the place of those it shows."""
    plain = source.plain_specs()
    if plain.keys() == source.specs.keys() or not source.specs.keys() <= specs.keys():
        return specs
    added = {key: spec for key, spec in specs.items() if key not in source.specs}
    return {key: specs.get(key, spec) for key, spec in plain.items()} | added


def plain_bytes(source: Source) -> int | None:
    """The size of a map-style dataset's samples, where its `specs` would suggest another.

    `shuffle="quasi"` cuts its windows by this, so it is part of what saved loader state means.
    """
    specs = source.plain_specs()
    if specs == source.specs:
        return None
    return len(source) * guessed_row_bytes(specs)


def identity_of(dataset: Any) -> bytes:
    """Identifies a dataset by its class, and by what torch's wrappers hold. Samples may be random, so none is read."""
    name: bytes = type(dataset).__qualname__.encode()
    if isinstance(dataset, Subset):
        rows = dataset.indices.cpu() if isinstance(dataset.indices, torch.Tensor) else dataset.indices
        return name + np.asarray(rows, np.int64).tobytes() + identity_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return name + str(dataset.cumulative_sizes).encode() + b"".join(map(identity_of, dataset.datasets))
    if isinstance(dataset, TensorDataset):
        return name + b"".join(
            to_numpy(tensor[:: len(tensor) // _ROWS_TO_SAMPLE + 1]).tobytes() for tensor in dataset.tensors
        )
    return name
