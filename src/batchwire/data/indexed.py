"""The source for any map-style dataset, unpacked."""

import contextlib
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from batchwire.data.cells import Cells, image_cells, text_cells
from batchwire.data.encoder import Field, SampleEncoder
from batchwire.data.image_field import ImageEncoder
from batchwire.data.samples import classes_of, flatten, tuple_names
from batchwire.data.source import Source
from batchwire.dtypes import to_numpy
from batchwire.errors import SchemaError
from batchwire.jit import Ints
from batchwire.memory import address_of
from batchwire.schema import Key, Spec, key_name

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
        self._names = tuple_names(first, names, list(fields))
        try:
            flat = flatten(first, self._names)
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
            samples = [self._encoder.capture(flatten(self._dataset[row], self._names), wanted) for row in rows.tolist()]
        return {key: self._cells(key, [sample[key] for sample in samples]) for key in wanted}

    def _cells(self, key: Key, values: list[Any]) -> Cells:
        encoder = self._encoder.encoders[key]
        if isinstance(encoder, ImageEncoder):
            try:
                return image_cells([encoder.encode(value, verify=False) for value in values])
            except SchemaError as error:
                raise SchemaError(f"{key_name(key)}: {error}") from error
        if encoder.spec.kind == "text":
            return text_cells(value.decode() for value in values)
        joined = np.frombuffer(b"".join(values), np.uint8)
        return Cells(address_of(joined) + encoder.spec.nbytes * np.arange(len(values)), joined)

    def identity(self) -> bytes:
        return _identity(self._dataset)

    def measured_specs(self) -> dict[Key, Spec]:
        """From a few samples. The loader refuses any other image that turns out to have another size."""
        images = [key for key, spec in self.specs.items() if spec.kind == "image"]
        sizes: dict[Key, list[tuple[int, int]]] = {key: [] for key in images}
        for row in np.linspace(0, len(self) - 1, min(len(self), _ROWS_TO_SAMPLE), dtype=np.int64):
            for key, cells in self.read_one(int(row), images).items():
                sizes[key] += cells.table[["height", "width"]].tolist()
        return {**self.specs, **{key: self.specs[key].covering(sizes[key]) for key in images}}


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
