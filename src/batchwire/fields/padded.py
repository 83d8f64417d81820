"""What the fields of the ragged layout share: a dtype, and the arguments that say how a batch is padded."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from batchwire.dtypes import DTypeLike, as_dtype, dtype_name, holds
from batchwire.errors import SchemaError
from batchwire.fields.array import Array
from batchwire.fields.base import Field, are_sides
from batchwire.fields.layouts.fixed import MAX_ELEMENTS
from batchwire.fields.layouts.ragged import RaggedLayout
from batchwire.fields.meaning import is_plain_tensor
from batchwire.schema import Spec

_MAX_LENGTH = 2**26
"""A manifest can ask for any padding, and every batch would then have to fill it."""


class PaddedField(Field):
    """A field whose first side varies from sample to sample."""

    dtype: torch.dtype | None
    length: int | None
    pad_value: float

    def __init__(self, dtype: DTypeLike | None, length: int | None, pad_value: float) -> None:
        length, pad_value = _checked_padding(type(self).__name__, length, pad_value)
        object.__setattr__(self, "dtype", None if dtype is None else as_dtype(dtype))
        object.__setattr__(self, "length", length)
        object.__setattr__(self, "pad_value", pad_value)
        if self.dtype is not None:
            check_pad_value(pad_value, self.dtype)

    @classmethod
    def layout(cls, spec: Spec) -> RaggedLayout:
        return RaggedLayout(spec)

    @classmethod
    def can_store(cls, dtype: torch.dtype, item_shape: tuple[int, ...]) -> bool:
        """Whether a write can give items of this dtype and shape."""
        return True

    @classmethod
    def spec_of_entry(cls, entry: Mapping[str, Any]) -> Spec | None:
        dtype, shape, value = as_dtype(entry["dtype"]), tuple(entry["shape"]), entry["pad_value"]
        if shape[:1] != (None,) or not are_sides(shape[1:], 1, MAX_ELEMENTS) or not cls.can_store(dtype, shape[1:]):
            return None
        length, value = _checked_padding("Ragged", entry["length"], float(value) if isinstance(value, str) else value)
        check_pad_value(value, dtype)
        return Spec(cls.kind, dtype, shape, pad_to=length, pad_value=value)

    @classmethod
    def kept_spec(cls, former: Spec, value: object, is_untouched: bool) -> Spec | None:
        """A value that was changed may have been padded or cut, so it keeps only what an array would."""
        return former if is_untouched and is_plain_tensor(value) else Array.kept_spec(former, value, False)

    def _spec(self, dtype: torch.dtype, item_shape: tuple[int, ...]) -> Spec:
        return Spec(self.kind, dtype, (None, *item_shape), pad_to=self.length, pad_value=self.pad_value)

    def _check_length(self, count: int) -> None:
        if self.length is not None and count > self.length:
            raise SchemaError(
                f"it has {count} items, but the field's length is {self.length}. Cut it, or raise length="
            )


def _checked_padding(field: str, length: int | None, pad_value: object) -> tuple[int | None, float]:
    if length is not None and not (isinstance(length, int | np.integer) and 0 < length <= _MAX_LENGTH):
        raise SchemaError(f"{field}: length must be an integer from 1 to {_MAX_LENGTH}, or None, not {length!r}")
    number = pad_value.item() if isinstance(pad_value, np.generic) else pad_value
    if not isinstance(number, int | float):
        raise SchemaError(f"{field}: pad_value must be a number, not {pad_value!r}")
    return None if length is None else operator.index(length), number


def check_pad_value(value: float, dtype: torch.dtype) -> None:
    if not holds(dtype, value):
        raise SchemaError(f"{dtype_name(dtype)} cannot hold pad_value={value!r}. Choose another, or a wider dtype")
