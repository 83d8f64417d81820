"""The source for any map-style dataset, unpacked."""

import contextlib
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from batchwire.data.cells import Cells
from batchwire.data.kinds.encoder import Field, SampleEncoder, whole_keys
from batchwire.data.readers.selection import sampled_specs
from batchwire.data.samples import classes_of, flatten, tuple_names
from batchwire.data.source import Source
from batchwire.dtypes import to_numpy
from batchwire.errors import SchemaError
from batchwire.jit import Ints
from batchwire.schema import Key, Spec

_ROWS_TO_SAMPLE = 32


class IndexedSource(Source):
    """Sample 0 fixes the schema, and every other sample is held to it."""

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
            self._encoder = SampleEncoder(flat, fields)
            self._encoder.capture(flat)
        except SchemaError as error:
            raise SchemaError(f"sample 0: {error}") from None
        self.specs = {key: encoder.spec for key, encoder in self._encoder.encoders.items()}
        self.classes = classes_of(dataset)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_locks": {}}

    def __len__(self) -> int:
        return self._length

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Cells]:
        wanted = list(keys)
        # A dataset that was written for worker processes may share a file position or a buffer between calls.
        turn = contextlib.nullcontext() if self._thread_safe else self._locks.setdefault(os.getpid(), threading.Lock())
        with turn, _on_cpu():
            samples = [self._encoder.capture(self._flat(self._dataset[row]), wanted) for row in rows.tolist()]
        return {key: self._encoder.cells(key, [sample[key] for sample in samples]) for key in wanted}

    def _flat(self, sample: object) -> dict[Key, object]:
        return flatten(sample, self._names, self._whole)

    def identity(self) -> bytes:
        return _identity(self._dataset)

    def measured_specs(self) -> dict[Key, Spec]:
        return sampled_specs(self, _ROWS_TO_SAMPLE)


def _identity(dataset: Any) -> bytes:
    """Samples may be random, so they tell nothing. What torch's own wrappers hold does, such as a `random_split`."""
    own: bytes = type(dataset).__qualname__.encode()
    if isinstance(dataset, Subset):
        rows = dataset.indices.cpu() if isinstance(dataset.indices, torch.Tensor) else dataset.indices
        return own + np.asarray(rows, np.int64).tobytes() + _identity(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return own + str(dataset.cumulative_sizes).encode() + b"".join(map(_identity, dataset.datasets))
    if isinstance(dataset, TensorDataset):
        return own + b"".join(
            to_numpy(tensor[:: len(tensor) // _ROWS_TO_SAMPLE + 1]).tobytes() for tensor in dataset.tensors
        )
    return own


def _on_cpu() -> contextlib.AbstractContextManager[Any]:
    """Threads do not inherit a default device, so the calling thread must not use its own either."""
    return contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
