"""The `Ragged` and `Boxes` fields, whose first side varies from sample to sample."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from batchwire.data.kinds.array import MAX_ELEMENTS, as_shape, with_dtype
from batchwire.dtypes import DTypeLike, as_dtype, carrier, dtype_name, holds, to_torch
from batchwire.errors import SchemaError
from batchwire.schema import Spec

BOX_DTYPES = (torch.float32, torch.float64)
_MAX_LENGTH = 2**26
"""A manifest can ask for any padding, and every batch would then have to fill it."""


@dataclass(frozen=True, init=False)
class Ragged:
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
        _set_padding(self, dtype, length, pad_value)


@dataclass(frozen=True, init=False)
class Boxes:
    """Any number of boxes, `[n, 4]`, each `x1, y1, x2, y2` in pixels. Geometric stages move them with the image.

    A batch holds key `k` padded, as `[B, length, 4]`, and the counts as `k + "_length"`. Numbers of any dtype
    are taken if the field's dtype holds them exactly.

    Args:
        dtype: float32 or float64. By default float64 if the first sample has that or Python numbers, else float32.
        length: The number of boxes in every batch. More in a sample is an error. By default, the batch's most.
        pad_value: What to pad with.

    >>> Boxes("float32", length=100)
    Boxes(dtype=torch.float32, length=100, pad_value=0)
    """

    dtype: torch.dtype | None
    length: int | None
    pad_value: float

    def __init__(self, dtype: DTypeLike | None = None, *, length: int | None = None, pad_value: float = 0) -> None:
        if dtype is not None and as_dtype(dtype) not in BOX_DTYPES:
            raise SchemaError(f"Boxes: dtype must be float32 or float64, not {dtype_name(as_dtype(dtype))}")
        _set_padding(self, dtype, length, pad_value)


def _set_padding(field: Ragged | Boxes, dtype: DTypeLike | None, length: int | None, pad_value: object) -> None:
    name = type(field).__name__
    if length is not None and not (isinstance(length, int | np.integer) and 0 < length <= _MAX_LENGTH):
        raise SchemaError(f"{name}: length must be an integer from 1 to {_MAX_LENGTH}, or None, not {length!r}")
    number = pad_value.item() if isinstance(pad_value, np.generic) else pad_value
    if not isinstance(number, int | float):
        raise SchemaError(f"{name}: pad_value must be a number, not {pad_value!r}")
    object.__setattr__(field, "dtype", None if dtype is None else as_dtype(dtype))
    object.__setattr__(field, "length", None if length is None else operator.index(length))
    object.__setattr__(field, "pad_value", number)
    if field.dtype is not None:
        check_pad_value(number, field.dtype)


def check_pad_value(value: float, dtype: torch.dtype) -> None:
    if not holds(dtype, value):
        raise SchemaError(f"{dtype_name(dtype)} cannot hold pad_value={value!r}. Choose another, or a wider dtype")


class RaggedEncoder:
    """Turns one key's sequences into bytes, and holds their items to one dtype and shape."""

    def __init__(self, field: Ragged, meaning: str | None) -> None:
        self._field, self._meaning = field, meaning
        self._spec: Spec | None = None

    def capture(self, value: object) -> bytes:
        field = self._field
        array, dtype = with_dtype(value, self._spec.dtype if self._spec else field.dtype)
        if not array.ndim:
            raise SchemaError("found one number where the field is a sequence. Wrap it in a list")
        spec = self._spec or self._first_spec(value, array, dtype)
        fits = (dtype == spec.dtype or not len(array)) and array.shape[1:] == spec.dims
        if not fits and array.shape != (0,):
            fix = "Cast it first" if array.shape[1:] == spec.dims else "Only the first side may vary"
            raise SchemaError(f"found {Spec('array', dtype, array.shape)} where the field is {spec}. {fix}")
        _check_length(len(array), spec)
        self._spec = spec
        return array.tobytes()

    def _first_spec(self, value: object, array: np.ndarray, dtype: torch.dtype) -> Spec:
        field = self._field
        if field.dtype is None and isinstance(value, list | tuple) and not array.size:
            raise SchemaError("the first sample's list is empty, so it tells no dtype. Pass fields.Ragged(dtype=...)")
        dtype, shape = field.dtype or dtype, array.shape[1:] if field.shape is None else field.shape
        if not 0 < math.prod(shape) <= MAX_ELEMENTS:
            raise SchemaError(f"an item must have from 1 to {MAX_ELEMENTS} elements, not the shape {list(shape)}")
        check_pad_value(field.pad_value, dtype)
        return Spec(
            "ragged", dtype, (None, *shape), pad_to=field.length, pad_value=field.pad_value, meaning=self._meaning
        )

    @property
    def spec(self) -> Spec:
        assert self._spec is not None
        return self._spec


class BoxesEncoder:
    """Turns one key's boxes into bytes of one dtype."""

    def __init__(self, field: Boxes) -> None:
        self._field, self._dtype = field, field.dtype

    def capture(self, value: object) -> bytes:
        form = getattr(getattr(value, "format", None), "name", "XYXY")  # of torchvision's BoundingBoxes
        if form != "XYXY":
            raise SchemaError(f"the boxes are {form}. Convert them to XYXY, with convert_bounding_box_format")
        array, given = with_dtype(value, torch.float64)
        if (array.shape[1:] != (4,) and array.shape != (0,)) or given.is_complex or given == torch.bool:
            raise SchemaError(f"boxes are real numbers of shape [n, 4], not {Spec('array', given, array.shape)}")
        if carrier(given).kind == "u" and given.is_floating_point:
            array = to_torch(array, given).float().numpy()
        dtype = self._dtype or (torch.float64 if given == torch.float64 else torch.float32)
        boxes = _checked_boxes(array.reshape(-1, 4), dtype)
        _check_length(len(boxes), self._spec_of(dtype))
        if self._dtype is None:
            check_pad_value(self._field.pad_value, dtype)
        self._dtype = dtype
        return boxes.tobytes()

    def _spec_of(self, dtype: torch.dtype) -> Spec:
        return Spec("boxes", dtype, (None, 4), pad_to=self._field.length, pad_value=self._field.pad_value)

    @property
    def spec(self) -> Spec:
        assert self._dtype is not None
        return self._spec_of(self._dtype)


def _checked_boxes(given: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    ordered = np.isfinite(given).all(axis=1) & (given[:, :2] <= given[:, 2:]).all(axis=1)
    if not ordered.all():
        at = int(ordered.argmin())
        raise SchemaError(
            f"box {at} is {given[at].tolist()}, but a box is finite x1, y1, x2, y2 with x1 <= x2 and y1 <= y2. "
            "Convert x, y, width, height first"
        )
    with np.errstate(over="ignore"):
        boxes = given.astype(carrier(dtype))
    if boxes.dtype != given.dtype and boxes.tolist() != given.tolist():
        raise SchemaError(f'{dtype_name(dtype)} cannot hold the boxes exactly. Cast them, or pass dtype="float64"')
    return boxes


def _check_length(count: int, spec: Spec) -> None:
    if spec.pad_to is not None and count > spec.pad_to:
        raise SchemaError(f"it has {count} items, but the field's length is {spec.pad_to}. Cut it, or raise length=")
