"""The `Array` field, which stores a value exactly or refuses it."""

import datetime
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from batchwire.data.cells import StoredImage
from batchwire.dtypes import DTypeLike, as_dtype, carrier, dtype_name, fits_storage, has_data, to_numpy
from batchwire.errors import SchemaError
from batchwire.schema import MAX_DEPTH, Spec

MAX_ELEMENTS = 2**31 - 1
"""Of an array, or of one item of a ragged value. Arrow counts them in 32 bits."""

_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_PYTHON_TIMES = (datetime.date, datetime.time, datetime.timedelta)


@dataclass(frozen=True, init=False)
class Array:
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

    def __init__(self, dtype: DTypeLike | None = None, shape: Sequence[int] | None = None) -> None:
        object.__setattr__(self, "dtype", None if dtype is None else as_dtype(dtype))
        object.__setattr__(self, "shape", as_shape("Array", shape))


def as_shape(field: str, shape: Sequence[int] | None) -> tuple[int, ...] | None:
    sides = None if shape is None else tuple(map(operator.index, shape))
    if sides and min(sides) < 0:
        raise SchemaError(f"{field}: shape {list(sides)} has a negative side")
    return sides


class ArrayEncoder:
    """Turns one key's values into bytes, and holds them all to one spec."""

    def __init__(self, field: Array, meaning: str | None) -> None:
        self._dtype, self._shape, self._meaning = field.dtype, field.shape, meaning

    def capture(self, value: object) -> bytes:
        """Checks and copies the value, which its maker may then reuse."""
        array, dtype = with_dtype(value, self._dtype)
        if dtype != self._dtype or array.shape != self._shape:
            found = Spec("array", dtype, array.shape)
            spec = Spec("array", self._dtype or dtype, array.shape if self._shape is None else self._shape)
            if found != spec:
                fix = (
                    "Cast it first" if found.shape == spec.shape else "Sizes may vary in a Ragged, Image or Mask field"
                )
                raise SchemaError(f"found {found} where the field is {spec}. {fix}")
            self._dtype, self._shape = dtype, array.shape
        if array.size * (1 + dtype.is_complex) > MAX_ELEMENTS:
            raise SchemaError(f"an Array holds at most {MAX_ELEMENTS} numbers. Store it as Ragged, which has no limit")
        return array.tobytes()

    @property
    def spec(self) -> Spec:
        assert self._dtype is not None
        assert self._shape is not None
        return Spec("array", self._dtype, self._shape, meaning=self._meaning)


def with_dtype(value: object, wanted: torch.dtype | None) -> tuple[np.ndarray, torch.dtype]:
    """The value as an array of a carrier dtype, and the torch dtype that this stands for."""
    if isinstance(value, torch.Tensor):
        if not has_data(value) or not fits_storage(value):
            raise SchemaError("only dense tensors with data can be stored")
        return to_numpy(value), value.dtype
    if isinstance(value, StoredImage):  # It would pass for a tuple of numbers.
        raise SchemaError("it is an image in the data that it comes from. Keep it in a fields.Image()")
    if isinstance(value, np.ma.MaskedArray):
        raise SchemaError("a masked array would lose its mask. Store data and mask under two keys")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        dtype = as_dtype(value.dtype.newbyteorder("="))
        array = np.asarray(value, carrier(dtype))
        # Pillow's true is the byte 255, which torch does not take for true.
        return np.asarray(array.view(np.uint8) != 0) if dtype == torch.bool else array, dtype
    if isinstance(value, list | tuple) and value and all(hasattr(item, "dtype") for item in value):
        items = [with_dtype(item, wanted) for item in value]
        if len({(array.shape, dtype) for array, dtype in items}) > 1:
            raise SchemaError("the items of the list differ in shape or dtype")
        return np.stack([array for array, _ in items]), items[0][1]
    if isinstance(value, list | tuple | int | float | complex):
        return _python_numbers(value, wanted)
    _check_items(value)
    raise SchemaError(
        f"cannot store a value of type {type(value).__name__}. Give a number, an array, a tensor, a string, or an "
        "image as a PIL image, a pathlib.Path or encoded bytes; or name a field such as fields.Json()"
    )


def _python_numbers(value: object, wanted: torch.dtype | None) -> tuple[np.ndarray, torch.dtype]:
    if type(value) is int and wanted == torch.int64 and -(2**63) <= value < 2**63:  # most labels
        return np.array(value, np.int64), wanted
    if isinstance(value, list | tuple) and (quick := _plain_list(value, wanted)) is not None:
        return quick
    _check_items(value)
    grid = np.array(value, dtype=object)
    numbers = [item.item() if isinstance(item, np.generic) else item for item in grid.flat]
    kinds = {next((kind for kind in _PYTHON_DTYPES if isinstance(item, kind)), None) for item in numbers}
    if None in kinds:
        raise SchemaError("a list must hold numbers only, in rows of equal length. fields.Json() takes any list")
    natural = _PYTHON_DTYPES[next((kind for kind in reversed(_PYTHON_DTYPES) if kind in kinds), float)]
    fits = wanted is not None and (not numbers or _may_hold(wanted, natural))
    dtype = wanted if wanted is not None and fits else natural
    try:
        tensor = torch.tensor(numbers, dtype=dtype, device="cpu")
        exact = all(a == b or (a != a and b != b) for a, b in zip(numbers, tensor.tolist(), strict=True))
    except (OverflowError, RuntimeError, ValueError):
        exact = False
    if not exact:
        raise SchemaError(
            f"{dtype_name(dtype)} cannot hold {repr(value)[:60]} exactly. Cast it first, or choose a wider dtype"
        )
    return to_numpy(tensor).reshape(grid.shape), dtype


def _plain_list(value: Sequence[object], wanted: torch.dtype | None) -> tuple[np.ndarray, torch.dtype] | None:
    """The quick way for tokens and audio. `None` leaves the list to the thorough one."""
    kinds = set(map(type, value))
    if kinds not in ({int}, {float}):
        return None
    natural = _PYTHON_DTYPES[kinds.pop()]
    dtype = wanted or natural
    if carrier(dtype).name != dtype_name(dtype) or carrier(dtype).kind not in (
        "f" if natural.is_floating_point else "iu"
    ):
        return None
    try:
        wide = np.array(value, carrier(natural))
    except OverflowError:
        return None
    with np.errstate(over="ignore"):
        array = wide.astype(carrier(dtype), copy=False)
    return (array, dtype) if (array == wide).all() else None


def _check_items(value: object, depth: int = 0) -> None:
    """Refuses lists that nest too deep, and times at any depth: NumPy would turn some into plain integers."""
    if isinstance(value, list | tuple):
        if depth == MAX_DEPTH:
            raise SchemaError(f"the list is nested more than {MAX_DEPTH} deep, or contains itself")
        for item in value:
            if type(item) not in _PYTHON_DTYPES:
                _check_items(item, depth + 1)
    elif isinstance(value, _PYTHON_TIMES) or getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):
        raise SchemaError(
            "torch has no dtype for a date, a time or a duration. Give it as an integer, in one unit for all samples"
        )


def _may_hold(field: torch.dtype, number: torch.dtype) -> bool:
    """An int may go in a float field, but not a float in an int field, nor a bool in either."""
    return torch.can_cast(number, field) and (number == torch.bool) == (field == torch.bool)
