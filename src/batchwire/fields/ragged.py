"""The `Ragged` field, for sequences whose length varies from sample to sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from batchwire.dtypes import DTypeLike
from batchwire.errors import SchemaError
from batchwire.fields.array import as_shape, cast_advice
from batchwire.fields.layouts.fixed import MAX_ELEMENTS
from batchwire.fields.numbers import with_dtype
from batchwire.fields.padded import PaddedField
from batchwire.schema import Spec


@dataclass(frozen=True, init=False)
class Ragged(PaddedField):
    """A sequence whose length varies: tokens `[n]`, audio `[n, channels]`, points `[n, 3]`.

    It is stored unpadded. A batch holds key `k` padded at the end, as `[B, length, *shape]`, and the true lengths
    as `k + "_length"`, int64 `[B]`. As with `Array`, nothing is cast.

    Args:
        dtype: Any torch dtype, in any spelling. By default, that of the first sample.
        shape: The shape of one item, `()` for a number. By default, that in the first sample.
        length: The length of every batch. A longer sample is an error. By default, that of the batch's longest.
        pad_value: What to pad with.

    >>> Ragged("int32", length=512, pad_value=-100)
    Ragged(dtype=torch.int32, shape=None, length=512, pad_value=-100)
    """

    dtype: torch.dtype | None
    shape: tuple[int, ...] | None
    length: int | None
    pad_value: float

    kind = "ragged"
    holds_labels = takes_meaning = True

    def __init__(
        self,
        dtype: DTypeLike | None = None,
        shape: Sequence[int] | None = None,
        *,
        length: int | None = None,
        pad_value: float = 0,
    ) -> None:
        if shape is not None and None in list[object](shape):
            raise SchemaError("Ragged: shape is that of one item, so leave out the side that varies")
        object.__setattr__(self, "shape", as_shape("Ragged", shape))
        super().__init__(dtype, length, pad_value)

    @classmethod
    def of_spec(cls, spec: Spec) -> Self:
        return cls(spec.dtype, spec.dims, length=spec.pad_to, pad_value=spec.pad_value)

    def capture(self, value: object, spec: Spec | None) -> tuple[bytes, Spec]:
        array, dtype = with_dtype(value, self.dtype if spec is None else spec.dtype)
        if not array.ndim:
            raise SchemaError("found one number where the field is a sequence. Wrap it in a list")
        spec = spec or self._first_spec(value, array, dtype)
        fits = (dtype == spec.dtype or not len(array)) and array.shape[1:] == spec.dims
        if not fits and array.shape != (0,):
            fix = cast_advice(self, value, dtype) if array.shape[1:] == spec.dims else "Only the first side may vary"
            raise SchemaError(f"found {Spec('array', dtype, array.shape)} where the field is {spec}. {fix}")
        self._check_length(len(array))
        return array.tobytes(), spec

    def _first_spec(self, value: object, array: np.ndarray, dtype: torch.dtype) -> Spec:
        if self.dtype is None and isinstance(value, list | tuple) and not array.size:
            raise SchemaError("the first sample's list is empty, so it tells no dtype. Pass fields.Ragged(dtype=...)")
        dtype, shape = self.dtype or dtype, array.shape[1:] if self.shape is None else self.shape
        if not 0 < math.prod(shape) <= MAX_ELEMENTS:
            raise SchemaError(f"an item must have from 1 to {MAX_ELEMENTS} elements, not the shape {list(shape)}")
        return self._spec(dtype, shape)
