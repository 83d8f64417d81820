"""The `Array` field, which stores a value exactly or refuses it."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from batchwire.dtypes import DTypeLike, as_dtype, carrier, dtype_name, to_numpy
from batchwire.errors import SchemaError
from batchwire.schema import Spec

_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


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
        sides = None if shape is None else tuple(map(operator.index, shape))
        if sides and min(sides) < 0:
            raise SchemaError(f"Array: shape {list(sides)} has a negative side")
        object.__setattr__(self, "dtype", None if dtype is None else as_dtype(dtype))
        object.__setattr__(self, "shape", sides)


class ArrayEncoder:
    """Turns one key's values into bytes, and holds them all to one spec."""

    def __init__(self, field: Array) -> None:
        self._dtype, self._shape = field.dtype, field.shape

    def capture(self, value: object) -> bytes:
        """Checks and copies the value, which its maker may then reuse."""
        array, dtype = _with_dtype(value, self._dtype)
        if self._dtype is None:
            self._dtype = dtype
        if self._shape is None:
            self._shape = array.shape
        if dtype != self._dtype or array.shape != self._shape:
            fix = "Cast it first" if array.shape == self._shape else "Pad it, or use an Image field for pictures"
            raise SchemaError(f"found {Spec('array', dtype, array.shape)} where the field is {self.spec}. {fix}")
        return array.tobytes()

    @property
    def spec(self) -> Spec:
        assert self._dtype is not None
        assert self._shape is not None
        return Spec("array", self._dtype, self._shape)


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def _with_dtype(value: object, wanted: torch.dtype | None) -> tuple[np.ndarray, torch.dtype]:
    """The value as an array of a carrier dtype, and the torch dtype that this stands for."""
    if isinstance(value, torch.Tensor):
        if not is_dense(value):
            raise SchemaError("only dense tensors with data can be stored")
        return to_numpy(value), value.dtype
    if isinstance(value, np.ma.MaskedArray):
        raise SchemaError("a masked array would lose its mask. Store data and mask under two keys")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        dtype = as_dtype(value.dtype.newbyteorder("="))
        return np.asarray(value, carrier(dtype)), dtype
    if isinstance(value, list | tuple) and value and all(hasattr(item, "dtype") for item in value):
        items = [_with_dtype(item, wanted) for item in value]
        if len({(array.shape, dtype) for array, dtype in items}) > 1:
            raise SchemaError("the items of the list differ in shape or dtype")
        return np.stack([array for array, _ in items]), items[0][1]
    if isinstance(value, list | tuple | int | float | complex):
        return _python_numbers(value, wanted)
    raise SchemaError(
        f"cannot store a value of type {type(value).__name__}. Give a number, an array, a tensor, a string, or an "
        "image as a PIL image, a pathlib.Path or encoded bytes"
    )


def _python_numbers(value: object, wanted: torch.dtype | None) -> tuple[np.ndarray, torch.dtype]:
    if type(value) is int and wanted == torch.int64 and -(2**63) <= value < 2**63:  # most labels
        return np.array(value, np.int64), wanted
    grid = np.array(value, dtype=object)
    numbers = [item.item() if isinstance(item, np.generic) else item for item in grid.flat]
    kinds = {next((kind for kind in _PYTHON_DTYPES if isinstance(item, kind)), None) for item in numbers}
    if None in kinds:
        raise SchemaError("a list must hold numbers only, in rows of equal length")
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


def _may_hold(field: torch.dtype, number: torch.dtype) -> bool:
    """An int may go in a float field, but not a float in an int field, nor a bool in either."""
    return torch.can_cast(number, field) and (number == torch.bool) == (field == torch.bool)
