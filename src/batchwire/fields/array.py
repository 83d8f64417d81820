"""The `Array` field, which stores a value exactly or refuses it."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from batchwire.dtypes import DTypeLike, as_dtype
from batchwire.errors import SchemaError
from batchwire.fields.base import Field, are_sides
from batchwire.fields.layouts.fixed import MAX_ELEMENTS, FixedLayout
from batchwire.fields.meaning import is_plain_tensor, lies_on_pixels
from batchwire.fields.numbers import with_dtype
from batchwire.schema import Spec


@dataclass(frozen=True, init=False)
class Array(Field):
    """A value with the same dtype and shape in every sample: a tensor, an array, a number or a list.

    Nothing is cast. Arrays and tensors must have the field's dtype. Python numbers, which have none of
    their own, must come back equal.

    Args:
        dtype: Any torch dtype, in any spelling. By default, that of the first sample.
        shape: The shape of one sample's value, `()` for a scalar. By default, that of the first sample.

    >>> Array("float32", (2, 3))
    Array(dtype=torch.float32, shape=(2, 3))
    """

    dtype: torch.dtype | None
    shape: tuple[int, ...] | None

    kind = "array"
    holds_labels = can_be_mixed = takes_meaning = is_plain = True

    def __init__(self, dtype: DTypeLike | None = None, shape: Sequence[int] | None = None) -> None:
        object.__setattr__(self, "dtype", None if dtype is None else as_dtype(dtype))
        object.__setattr__(self, "shape", as_shape("Array", shape))

    @classmethod
    def layout(cls, spec: Spec) -> FixedLayout:
        return FixedLayout(spec)

    @classmethod
    def of_spec(cls, spec: Spec) -> Self:
        return cls(spec.dtype, spec.dims)

    @classmethod
    def spec_of_entry(cls, entry: Mapping[str, Any]) -> Spec | None:
        shape = tuple(entry["shape"])
        return Spec(cls.kind, as_dtype(entry["dtype"]), shape) if are_sides(shape, 0, MAX_ELEMENTS) else None

    @classmethod
    def spec_of_array(cls, array: np.ndarray, dtype: torch.dtype) -> Spec:
        return Spec(cls.kind, dtype, array.shape)

    @classmethod
    def kept_spec(cls, former: Spec, value: object, is_untouched: bool) -> Spec | None:
        """Only a meaning is worth keeping. One that lies on pixels outlasts a change of the value."""
        if not (former.meaning and is_plain_tensor(value)):
            return None
        if is_untouched:
            return former
        return (
            Spec(cls.kind, value.dtype, tuple(value.shape), meaning=former.meaning) if lies_on_pixels(former) else None
        )

    def capture(self, value: object, spec: Spec | None) -> tuple[bytes, Spec]:
        array, dtype = with_dtype(value, self.dtype if spec is None else spec.dtype)
        if spec is None:
            spec = Spec(self.kind, self.dtype or dtype, array.shape if self.shape is None else self.shape)
        if dtype != spec.dtype or array.shape != spec.shape:
            fix = "For sizes that vary, declare the key in fields= as bw.fields.Ragged(), Image() or Mask()"
            fix = cast_advice(self, value, dtype) if array.shape == spec.shape else fix
            raise SchemaError(f"found {self.spec_of_array(array, dtype)} where the field is {spec}. {fix}")
        if array.size * (1 + dtype.is_complex) > MAX_ELEMENTS:
            raise SchemaError(f"an Array holds at most {MAX_ELEMENTS} numbers. Store it as Ragged, which has no limit")
        return array.tobytes(), spec


def cast_advice(field: Field, value: object, dtype: torch.dtype) -> str:
    """What to do about a value whose dtype is not that of its field."""
    if isinstance(value, float | list | tuple) and dtype == torch.float64:
        wider = f'fields.{type(field).__name__}("float64")'
        return f"Cast it first, or declare the key as {wider}, which takes Python's ints too, but not NumPy's"
    return "Cast it first"


def as_shape(field: str, shape: Sequence[int] | None) -> tuple[int, ...] | None:
    """The `shape` argument of the field of this name, checked."""
    sides = None if shape is None else tuple(map(operator.index, shape))
    if sides and min(sides) < 0:
        raise SchemaError(f"{field}: shape {list(sides)} has a negative side")
    return sides
