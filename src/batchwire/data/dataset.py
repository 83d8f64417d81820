"""What `batchwire.open` returns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack

from batchwire.batch import to_tensordict
from batchwire.data.cells import StoredImage
from batchwire.data.decode import decode_image
from batchwire.data.source import Source, gather
from batchwire.errors import FormatError
from batchwire.jit import Ints
from batchwire.schema import Key, Schema, key_name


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
        """The name of each label, if the data came from an image folder."""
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
        if rows.ndim == 0:
            return self._sample(int(rows))
        specs = self._source.specs
        if not len(rows) or all(spec.kind == "array" for spec in specs.values()):
            return to_tensordict({key: self._column(rows, key) for key in specs}, rows.shape)
        samples = [self._sample(row) for row in rows]
        if all(len({sample[key].shape for sample in samples}) == 1 for key in specs):
            return to_tensordict({key: torch.stack([sample[key] for sample in samples]) for key in specs}, rows.shape)
        return lazy_stack(samples)

    def _column(self, rows: Ints, key: Key) -> torch.Tensor:
        spec = self._source.specs[key]
        if not len(rows):
            return torch.empty((0, *(side or 0 for side in spec.shape)), dtype=spec.dtype, device="cpu")
        return gather(self._source.read(rows, [key])[key], spec)

    def _sample(self, row: int) -> TensorDict:
        leaves = {}
        for key, spec in self._source.specs.items():
            try:
                cells = self._source.read(np.array([row]), [key])[key]
                if spec.kind == "array":
                    leaves[key] = gather(cells, spec)[0]
                else:
                    pixels = decode_image(StoredImage.of_cell(cells.table[0], spec.dims[0]))
                    leaves[key] = torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1)))
            except FormatError as error:
                raise FormatError(f"{self._source.name(row)}, {key_name(key)}: {error}") from error
        return to_tensordict(leaves, ())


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
