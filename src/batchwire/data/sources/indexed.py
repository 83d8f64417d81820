"""The source for any map-style dataset, unpacked."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from batchwire.data.costs import guessed_row_bytes
from batchwire.data.first_sample import examined
from batchwire.data.origins import sources_in, with_specs
from batchwire.data.samples import flatten, tuple_names
from batchwire.data.source import Source, sampled_specs
from batchwire.dtypes import to_numpy
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.base import Field
from batchwire.fields.encoder import SampleEncoder, whole_keys
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec

_ROWS_TO_SAMPLE, _ROWS_TO_SHOW_VARIETY = 32, 8


class IndexedSource(Source):
    """A map-style dataset. Sample 0 fixes the schema, and every other sample is held to it."""

    runs_python = True

    def __init__(
        self, dataset: Any, names: Sequence[Key] | None, fields: Mapping[Key, Field], thread_safe: bool
    ) -> None:
        self._dataset, self._length, self._thread_safe = dataset, len(dataset), thread_safe
        self._locks: dict[int, threading.Lock] = {}  # By process: a fork can copy a lock while it is held.
        if not self._length:
            raise SchemaError("the dataset is empty, so it has no schema")
        with _on_cpu():
            first = dataset[0]
        self._names, self._whole = tuple_names(first, names, list(fields)), whole_keys(fields)
        try:
            flat = self._flat(first)
            self._kept, (self.classes, self.label_names), self.doubts = examined(flat, dataset, fields)
            flat = with_specs(flat, self._kept)
            self._encoder = SampleEncoder(flat, fields)
            self._encoder.capture(flat)
        except SchemaError as error:
            raise error.at(sample=0) from None
        self.specs = {key: encoder.spec for key, encoder in self._encoder.encoders.items()}
        self._plain_specs = self.specs
        if any(not layout_of(spec).is_fixed for spec in self._kept.values()):
            with _on_cpu():
                self._plain_specs = inferred_specs(
                    lambda row: self._flat(dataset[row]), self, fields, may_be_random=True
                )
        inner = next(sources_in(dataset), None) if is_tensor_collection(first) else None
        if inner is not None:
            self._plain_specs = with_plain_keys(self._plain_specs, inner)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_locks": {}}

    def __len__(self) -> int:
        return self._length

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        wanted = list(keys)
        # A dataset that was written for worker processes may share a file position or a buffer between calls.
        turn = contextlib.nullcontext() if self._thread_safe else self._locks.setdefault(os.getpid(), threading.Lock())
        with turn, _on_cpu():
            samples = [self._encoder.capture(self._sample(row), wanted) for row in rows.tolist()]
        return {key: self._encoder.refs(key, [sample[key] for sample in samples]) for key in wanted}

    def _sample(self, row: int) -> dict[Key, object]:
        flat = self._flat(self._dataset[row])
        return with_specs(flat, self._kept) if self._kept else flat

    def _flat(self, sample: object) -> dict[Key, object]:
        return flatten(sample, self._names, self._whole)

    def identity(self) -> bytes:
        return identity_of(self._dataset)

    def plain_specs(self) -> dict[Key, Spec]:
        return self._plain_specs

    def stored_bytes(self) -> int | None:
        return plain_bytes(self)

    def measured_specs(self) -> dict[Key, Spec]:
        return sampled_specs(self, _ROWS_TO_SAMPLE)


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
            encoder = SampleEncoder(values, fields)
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


def _on_cpu() -> contextlib.AbstractContextManager[Any]:
    """Threads do not inherit a default device, so the calling thread must not use its own either."""
    return contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
