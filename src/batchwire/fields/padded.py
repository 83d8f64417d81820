"""What the fields of the padded layouts share: a dtype, and the arguments that say how a batch is padded."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from batchwire.dtypes import DTypeLike, as_dtype, carrier, dtype_name, holds, to_torch
from batchwire.errors import SchemaError
from batchwire.fields.array import Array
from batchwire.fields.base import Field, are_sides
from batchwire.fields.layouts.base import PaddedLayout
from batchwire.fields.layouts.fixed import MAX_ELEMENTS
from batchwire.fields.layouts.ragged import RaggedLayout
from batchwire.fields.meaning import is_plain_tensor
from batchwire.fields.numbers import with_dtype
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
    def layout(cls, spec: Spec) -> PaddedLayout:
        return RaggedLayout(spec)

    @classmethod
    def can_store(cls, dtype: torch.dtype, item_shape: tuple[Any, ...]) -> bool:
        """Whether a write can give items of this dtype and shape."""
        return are_sides(item_shape, 1, MAX_ELEMENTS)

    @classmethod
    def spec_of_entry(cls, entry: Mapping[str, Any]) -> Spec | None:
        dtype, shape, value = as_dtype(entry["dtype"]), tuple(entry["shape"]), entry["pad_value"]
        if shape[:1] != (None,) or not cls.can_store(dtype, shape[1:]):
            return None
        length, value = _checked_padding("Ragged", entry["length"], float(value) if isinstance(value, str) else value)
        check_pad_value(value, dtype)
        return Spec(cls.kind, dtype, shape, pad_to=length, pad_value=value)

    @classmethod
    def kept_spec(cls, former: Spec, value: object, is_untouched: bool) -> Spec | None:
        """A value that was changed may have been padded or cut, so it keeps only what an array would."""
        return former if is_untouched and is_plain_tensor(value) else Array.kept_spec(former, value, False)

    @classmethod
    def spec_of_array(cls, array: np.ndarray, dtype: torch.dtype) -> Spec | None:
        return Spec(cls.kind, dtype, (None, *array.shape[1:])) if array.ndim else None

    @classmethod
    def changed_spec(cls, before: Spec, found: Spec) -> Spec:
        """The spec of a key for which a `PerSample` function returns values like `found`. It keeps its padding."""
        return replace(before, dtype=found.dtype, shape=found.shape)

    def _spec(self, dtype: torch.dtype, item_shape: tuple[Any, ...]) -> Spec:
        """The spec that a key's first value settles."""
        check_pad_value(self.pad_value, dtype)
        return Spec(self.kind, dtype, (None, *item_shape), pad_to=self.length, pad_value=self.pad_value)

    def _check_length(self, count: int) -> None:
        if self.length is not None and count > self.length:
            raise SchemaError(
                f"it has {count} items, but the field's length is {self.length}. Cut it, or raise length="
            )


class FollowingField(PaddedField):
    """A field with an item for each object in an image, which moves with that image."""

    follows_image = True
    dtypes: ClassVar[tuple[torch.dtype, ...]]
    """The dtypes that it can store and move."""

    def __init__(self, dtype: DTypeLike | None, length: int | None, pad_value: float) -> None:
        if dtype is not None and as_dtype(dtype) not in self.dtypes:
            name = type(self).__name__
            raise SchemaError(f"{name}: dtype must be {self.dtype_names()}, not {dtype_name(as_dtype(dtype))}")
        super().__init__(dtype, length, pad_value)

    @classmethod
    def dtype_names(cls) -> str:
        return " or ".join(map(dtype_name, cls.dtypes))

    def _coordinates(self, value: object, spec: Spec | None) -> tuple[np.ndarray, torch.dtype]:
        """Real numbers of any dtype as an array, and the dtype to store them in."""
        array, given = with_dtype(value, torch.float64)
        if given.is_complex or given == torch.bool:
            raise SchemaError(f"{self.kind} are real numbers, not {Spec('array', given, array.shape)}")
        if carrier(given).kind == "u" and given.is_floating_point:
            array = to_torch(array, given).float().numpy()
        return array, spec.dtype if spec else self.dtype or (given if given == torch.float64 else torch.float32)

    def _exact(self, given: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            cast = given.astype(carrier(dtype))
        if cast.dtype != given.dtype and cast[~np.isnan(cast)].tolist() != given[~np.isnan(given)].tolist():
            raise SchemaError(
                f'{dtype_name(dtype)} cannot hold the {self.kind} exactly. Cast them, or pass dtype="float64"'
            )
        return cast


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
