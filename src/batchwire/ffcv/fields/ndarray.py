"""Arrays and tensors of one shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchwire.dtypes import DTypeLike, as_dtype, to_torch
from batchwire.ffcv.fields.base import Field
from batchwire.ffcv.pipeline.operation import Decoder
from batchwire.fields.array import Array
from batchwire.fields.numbers import with_dtype
from batchwire.schema import Spec


@dataclass(eq=False)
class NDArrayField(Field):
    """An array of this dtype and shape. A value of another shape is reshaped if it has as many elements."""

    dtype: DTypeLike
    shape: Sequence[int]

    def _native(self) -> Array:
        return Array(self.dtype, self.shape)

    def _prepared(self, value: Any, row: int) -> object:
        array, dtype = with_dtype(value, as_dtype(self.dtype))
        array = array.reshape(tuple(self.shape) if array.size == math.prod(self.shape) else array.shape).copy()
        # An array leaves a worker more cheaply than a tensor, but NumPy lacks some dtypes.
        return array if as_dtype(array.dtype) == dtype else to_torch(array, dtype)


class TorchTensorField(NDArrayField):
    """A tensor of this dtype and shape."""


class NDArrayDecoder(Decoder):
    """Gives an `NDArrayField` or a `TorchTensorField` as `[B, *shape]`."""

    @staticmethod
    def _reads(stored: Spec) -> bool:
        return stored.kind == "array"
