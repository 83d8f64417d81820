"""What `batchwire.open` returns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack

from batchwire.batch import Leaves, to_tensordict
from batchwire.codecs.decode import decode_image
from batchwire.data.origins import remember
from batchwire.data.source import Source, gather, value_at
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import RAGGED_REF, RAW, Refs, StoredImage
from batchwire.schema import Schema, Spec, check_length_keys, length_key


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
        specs = self._source.specs
        padded = [key for key, spec in specs.items() if spec.is_padded]
        check_length_keys(specs, padded)
        try:
            refs = self._source.read(rows, specs) if len(rows) else {key: _no_refs(specs[key]) for key in specs}
            columns = {key: _column(refs[key], spec) for key, spec in specs.items()}
        except (SchemaError, FormatError):
            for row in rows.tolist():  # One by one, which names the one at fault.
                self._sample(row)
            raise
        for key in padded:
            columns[length_key(key)] = torch.from_numpy(refs[key].table["count"].copy())
        if any(spec.is_picture and isinstance(columns[key], list) for key, spec in specs.items()):
            return lazy_stack(
                [to_tensordict({key: own[i] for key, own in columns.items()}, ()) for i in range(len(rows))]
            )
        return to_tensordict(columns, rows.shape)

    def _sample(self, row: int) -> Leaves:
        specs, refs = self._source.specs, self._source.read_one(row, self._source.specs)
        with self._source.naming(row):
            return {key: _decoded(value_at(refs[key], spec)) for key, spec in specs.items()}


def _no_refs(spec: Spec) -> Refs:
    return Refs(np.empty(0, RAGGED_REF if spec.is_padded else np.int64), None)


def _decoded(value: Any) -> Any:
    if not isinstance(value, StoredImage):
        return value
    pixels = value.raw_pixels() if value.encoding == RAW else decode_image(value)
    return torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1)))


def _column(refs: Refs, spec: Spec) -> Any:
    """One tensor for arrays, ragged keys and boxes, and for pictures of one size. Otherwise a list."""
    if spec.kind == "array":
        return gather(refs, spec)
    if spec.is_padded:
        return layout_of(spec).gather(refs)
    values = [_decoded(value_at(refs, spec, at)) for at in range(len(refs.table))]
    if not spec.is_picture or len({value.shape for value in values}) > 1:
        return values
    if not values:
        return torch.empty((0, *(side or 0 for side in spec.shape)), dtype=spec.dtype, device="cpu")
    return torch.stack(values)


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
