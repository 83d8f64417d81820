"""Steps that read, copy and check values of any kind."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from batchwire.data.cells import Cells, array_cells
from batchwire.data.source import Source, gather
from batchwire.errors import SchemaError
from batchwire.loading.fusion import Cast
from batchwire.loading.steps.base import Chunk
from batchwire.memory import copy_of, copy_rows
from batchwire.schema import Key, Spec, key_name, key_names, length_key
from batchwire.stages.mixing import one_hot

INDEX = ("index",)


def own_copy(cells: Cells, spec: Spec) -> Cells:
    """Of an array, a ragged key or boxes, to be changed in place."""
    if not spec.is_padded:
        return Cells(*copy_of(cells.table, np.full(len(cells.table), spec.nbytes)))
    table = cells.table.copy()
    table["address"], buffer = copy_of(table["address"].copy(), table["count"] * spec.nbytes)
    return Cells(table, buffer)


@dataclass(frozen=True)
class Read:
    source: Source
    specs: dict[Key, Spec]
    with_index: bool

    @property
    def result(self) -> str:
        return ", ".join(map(str, self.specs.values()))

    def run(self, chunk: Chunk) -> None:
        chunk.cells = self.source.read(chunk.rows, self.specs)
        if self.with_index:
            chunk.cells[INDEX] = array_cells(chunk.rows)

    def __str__(self) -> str:
        return f"read {key_names(self.specs)}"


@dataclass(frozen=True)
class Copy:
    """Puts an array into its batch."""

    key: Key
    result: Spec

    def run(self, chunk: Chunk) -> None:
        copy_rows(chunk.targets[self.key], chunk.cells[self.key].table, self.result.nbytes)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: copy"


@dataclass(frozen=True)
class Share:
    """Gives a view's key the value of another. Whatever changes a value copies it first."""

    key: Key
    origin: Key
    result: Spec

    def run(self, chunk: Chunk) -> None:
        chunk.cells[self.key] = chunk.cells[self.origin]

    def __str__(self) -> str:
        return f"{key_name(self.key)}: from {key_name(self.origin)}"


@dataclass(frozen=True)
class Count:
    """Makes the lengths of a padded key."""

    key: Key
    most: int | None
    result = Spec("array", torch.int64, ())

    def run(self, chunk: Chunk) -> None:
        counts = chunk.cells[self.key].table["count"].copy()
        if self.most is not None and counts.max() > self.most:
            raise SchemaError(f"it has {counts.max()} items, but is padded to a length of {self.most}")
        chunk.cells[length_key(self.key)] = array_cells(counts)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: count"


@dataclass(frozen=True)
class OneHot:
    """On the host, where a label out of range can be named without waiting for a device."""

    key: Key
    stored: Spec
    casts: Sequence[Cast]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        labels = gather(chunk.cells[self.key], self.stored)
        for cast in self.casts:
            labels = cast.affine(labels)
        chunk.cells[self.key] = array_cells(one_hot(labels, self.result.dims[0]).numpy())

    def __str__(self) -> str:
        return f"{key_name(self.key)}: one-hot"
