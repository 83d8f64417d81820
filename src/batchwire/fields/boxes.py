"""The `Boxes` field, for rectangles that move with their image."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from batchwire.dtypes import DTypeLike, as_dtype, carrier, dtype_name, to_torch
from batchwire.errors import SchemaError
from batchwire.fields.meaning import CORNER_BOXES, torchvision_type
from batchwire.fields.numbers import with_dtype
from batchwire.fields.padded import PaddedField, check_pad_value
from batchwire.schema import Spec

_DTYPES = (torch.float32, torch.float64)


@dataclass(frozen=True, init=False)
class Boxes(PaddedField):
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

    kind = "boxes"
    follows_image = holds_coordinates = True
    implied_meaning = CORNER_BOXES

    def __init__(self, dtype: DTypeLike | None = None, *, length: int | None = None, pad_value: float = 0) -> None:
        if dtype is not None and as_dtype(dtype) not in _DTYPES:
            raise SchemaError(f"Boxes: dtype must be float32 or float64, not {dtype_name(as_dtype(dtype))}")
        super().__init__(dtype, length, pad_value)

    @classmethod
    def of_spec(cls, spec: Spec) -> Self:
        return cls(spec.dtype, length=spec.pad_to, pad_value=spec.pad_value)

    @classmethod
    def inferred(cls, value: Any) -> Self | None:
        return cls() if torchvision_type(value) == "BoundingBoxes" else None

    @classmethod
    def can_store(cls, dtype: torch.dtype, item_shape: tuple[int, ...]) -> bool:
        return item_shape == (4,) and dtype in _DTYPES

    @classmethod
    def spec_of_array(cls, array: np.ndarray, dtype: torch.dtype) -> Spec | None:
        return Spec(cls.kind, dtype, (None, 4)) if _are_boxes(array) else None

    def capture(self, value: object, spec: Spec | None) -> tuple[bytes, Spec]:
        form = getattr(getattr(value, "format", None), "name", "XYXY")  # torchvision's BoundingBoxes have one.
        if form != "XYXY":
            raise SchemaError(f"the boxes are {form}. Convert them to XYXY, with convert_bounding_box_format")
        array, given = with_dtype(value, torch.float64)
        if not _are_boxes(array) or given.is_complex or given == torch.bool:
            raise SchemaError(f"boxes are real numbers of shape [n, 4], not {Spec('array', given, array.shape)}")
        if carrier(given).kind == "u" and given.is_floating_point:
            array = to_torch(array, given).float().numpy()
        settled = spec or self._spec(self.dtype or (torch.float64 if given == torch.float64 else torch.float32), (4,))
        boxes = _checked_boxes(array.reshape(-1, 4), settled.dtype)
        self._check_length(len(boxes))
        if spec is None:
            check_pad_value(self.pad_value, settled.dtype)
        return boxes.tobytes(), settled


def _are_boxes(array: np.ndarray) -> bool:
    """Whether the shape is that of boxes, or of an empty list."""
    return array.shape[1:] == (4,) or array.shape == (0,)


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
