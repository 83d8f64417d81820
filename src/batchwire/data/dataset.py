"""What `batchwire.open` returns."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack

from batchwire.batch import Leaves, to_tensordict
from batchwire.data.cells import StoredImage
from batchwire.data.decode import decode_image
from batchwire.data.source import Source, first_value, gather
from batchwire.errors import SchemaError
from batchwire.jit import Ints
from batchwire.schema import Schema, Spec


class Dataset(torch.utils.data.Dataset[TensorDictBase]):
    """Rows that can be read in any order.

    `ds[3]` is a TensorDict of batch size `[]`, and `ds[[5, 1]]` or `ds[:2]` one of batch size `[2]`. Images
    are uint8 `[C, H, W]`. Rows whose images differ in size come as a lazy stack.
    """

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def schema(self) -> Schema:
        """Maps each key to its `kind`, `dtype` and `shape`."""
        return Schema(self._source.specs)

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, if the data came from an image folder or a dataset that has `classes`."""
        return self._source.classes

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[TensorDictBase]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Dataset({len(self)} rows, {self.schema})"

    def __getitem__(self, index: Any) -> TensorDictBase:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        rows = as_rows(index, len(self))
        specs = self._source.specs
        if rows.ndim == 0:
            return to_tensordict(self._sample(int(rows)), ())
        if not len(rows):
            return to_tensordict({key: _no_rows(spec) for key, spec in specs.items()}, (0,))
        if all(spec.kind == "array" for spec in specs.values()):
            with contextlib.suppress(SchemaError):  # Then row by row, which names the one at fault.
                columns = self._source.read(rows, specs)
                return to_tensordict({key: gather(columns[key], specs[key]) for key in specs}, rows.shape)
        samples = [self._sample(row) for row in rows.tolist()]
        if any(len({sample[key].shape for sample in samples}) > 1 for key, spec in specs.items() if spec.varies):
            return lazy_stack([to_tensordict(sample, ()) for sample in samples])
        values = {key: [sample[key] for sample in samples] for key in specs}
        return to_tensordict(
            {key: own if specs[key].kind == "text" else torch.stack(own) for key, own in values.items()}, rows.shape
        )

    def _sample(self, row: int) -> Leaves:
        specs, cells = self._source.specs, self._source.read_one(row, self._source.specs)
        with self._source.naming(row):
            return {key: _decoded(first_value(cells[key], spec)) for key, spec in specs.items()}


def _decoded(value: object) -> object:
    if not isinstance(value, StoredImage):
        return value
    return torch.from_numpy(np.ascontiguousarray(decode_image(value).transpose(2, 0, 1)))


def _no_rows(spec: Spec) -> object:
    shape = (0, *(side or 0 for side in spec.shape))
    return [] if spec.kind == "text" else torch.empty(shape, dtype=spec.dtype, device="cpu")


def source_of(dataset: Dataset) -> Source:
    return dataset._source


def as_rows(index: Any, length: int) -> Ints:
    """An integer or a list of them as row numbers in range. Negative ones count from the end."""
    rows = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
    if rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(f"rows are chosen by an integer or a list of integers, not {repr(index)[:60]}")
    outside = rows[(rows < -length) | (rows >= length)]
    if outside.size:
        raise IndexError(f"row {outside[0]} is outside the dataset's {length} rows")
    rows = rows.astype(np.int64)
    return np.where(rows < 0, rows + length, rows)
