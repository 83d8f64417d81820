"""torch's `TensorDataset`, read in place."""

import contextlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch.utils.data import TensorDataset

from batchwire.data.samples import class_names_of, flatten, parts_of, reads_like
from batchwire.data.sources.indexed import identity_of
from batchwire.data.sources.tensors import TensorSource
from batchwire.data.views.view import View
from batchwire.dtypes import has_data
from batchwire.errors import SchemaError
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, Schema


def holds_only_tensors(data: Any) -> bool:
    """Whether this is a `TensorDataset` of plain tensors in host memory, or is made of torch's wrappers around such."""
    if reads_like(data, TensorDataset):
        return all(type(tensor) is torch.Tensor and tensor.is_cpu and has_data(tensor) for tensor in data.tensors)
    parts = parts_of(data)
    return bool(parts) and all(map(holds_only_tensors, parts))


class TensorDatasetSource(View):
    """Has the rows and the fingerprint that the dataset would have if it were called, and follows its `tensors`."""

    def __init__(self, dataset: TensorDataset, names: Sequence[Key] | None) -> None:
        self._dataset, self._names = dataset, names
        super().__init__(self._opened())
        self.classes = class_names_of(dataset)[0].classes

    def _opened(self) -> TensorSource:
        self._tensors = tuple(self._dataset.tensors)
        leaves: Any = flatten(self._tensors, self._names)
        return TensorSource(TensorDict(leaves, [len(self._dataset)], device="cpu"))

    def _follow(self) -> None:
        source = self._opened()
        if (len(source), source.specs) != (len(self), self.specs):
            self._tensors = ()
            raise SchemaError(
                f"the dataset had {len(self)} rows of {Schema(self.specs)} and now has {len(source)} of "
                f"{Schema(source.specs)}. Open it again"
            )
        self.inner = source

    def looping(self, scattered: bool) -> contextlib.AbstractContextManager[object]:
        self._follow()  # A tensor whose rows are not contiguous is read from a copy, which may be stale.
        return super().looping(scattered)

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        if not self._tensors or not all(map(operator.is_, self._tensors, self._dataset.tensors)):
            self._follow()
        return super().read(rows, keys)

    def identity(self) -> bytes:
        return identity_of(self._dataset)
