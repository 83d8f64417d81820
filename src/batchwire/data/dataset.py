"""What `batchwire.open` returns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack

from batchwire.batch import Leaves, to_tensordict
from batchwire.data.origins import remember
from batchwire.data.source import Source
from batchwire.errors import FormatError, SchemaError, faults_in
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints
from batchwire.schema import Schema, check_length_keys, length_key


class Dataset(torch.utils.data.Dataset[TensorDictBase]):
    """Rows that can be read in any order.

    `ds[3]` is a TensorDict of batch size `[]`, and `ds[[5, 1]]` or `ds[:2]` one of batch size `[2]`. Images
    are `[C, H, W]`, and rows whose images differ in size come as a lazy stack. One row's ragged keys and boxes have
    no padding. Those of several rows are padded as in a batch, and `k + "_length"` has the lengths of key `k`.
    """

    def __init__(self, source: Source) -> None:
        self._source = source

    @property
    def schema(self) -> Schema:
        """Maps each key to its `kind`, `dtype` and `shape`."""
        return Schema(self._source.specs)

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, if the data records them or `open` was given `classes=`."""
        return self._source.classes

    @property
    def skipped(self) -> list[str]:
        """A message for each row that `open(on_error="skip")` left out, naming its file and the reason."""
        return list(self._source.skipped)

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
        if rows.ndim == 0:
            sample = self._sample(int(rows))
            remember(sample, self._source)
            return to_tensordict(sample, ())
        layouts = {key: layout_of(spec) for key, spec in self._source.specs.items()}
        check_length_keys(layouts, [key for key, layout in layouts.items() if layout.has_lengths])
        try:
            columns = self._columns(rows)
        except (SchemaError, FormatError) as failure:
            for at, error in faults_in(slice(0, len(rows)), failure, lambda part: self._failure_of(rows[part])):
                raise error.at(self._source.name(int(rows[at])), sample=int(rows[at])) from error
            raise
        if any(layout.has_size and isinstance(columns[key], list) for key, layout in layouts.items()):
            samples = ({key: column[at] for key, column in columns.items()} for at in range(len(rows)))
            return lazy_stack([to_tensordict(sample, ()) for sample in samples])
        return to_tensordict(columns, rows.shape)

    def _sample(self, row: int) -> Leaves:
        specs, refs = self._source.specs, self._source.read_one(row, self._source.specs)
        with self._source.naming(row):
            return {key: layout_of(spec).decoded(refs[key]) for key, spec in specs.items()}

    def _columns(self, rows: Ints) -> Leaves:
        """Each key's values, and then the lengths of the padded keys. Pictures of several sizes are a list."""
        layouts = {key: layout_of(spec) for key, spec in self._source.specs.items()}
        refs = self._source.read(rows, layouts) if len(rows) else {key: layouts[key].no_refs() for key in layouts}
        columns = {key: layout.gather(refs[key]) for key, layout in layouts.items()}
        padded = (key for key, layout in layouts.items() if layout.has_lengths)
        return columns | {length_key(key): torch.from_numpy(refs[key].table["count"].copy()) for key in padded}

    def _failure_of(self, rows: Ints) -> SchemaError | FormatError | None:
        try:
            self._columns(rows)
        except (SchemaError, FormatError) as error:
            return error
        return None


def source_of(dataset: Dataset) -> Source:
    return dataset._source


def as_rows(index: Any, length: int) -> Ints:
    """Turns an integer or a list of them into row numbers in range. Negative ones count from the end."""
    rows = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
    if rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(f"rows are chosen by an integer or a list of integers, not {repr(index)[:60]}")
    outside = rows[(rows < -length) | (rows >= length)]
    if outside.size:
        raise IndexError(f"row {outside[0]} is outside the dataset's {length} rows")
    rows = rows.astype(np.int64)
    return np.where(rows < 0, rows + length, rows)
