"""The `Boxes` field, for rectangles that move with their image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from batchwire.dtypes import DTypeLike, carrier
from batchwire.errors import SchemaError
from batchwire.fields.layouts.ragged import RaggedLayout
from batchwire.fields.meaning import CORNER_BOXES, torchvision_type
from batchwire.fields.padded import FollowingField
from batchwire.native.refs import Refs
from batchwire.pixels import boxes
from batchwire.pixels.moves import Move
from batchwire.schema import Spec


@dataclass(frozen=True, init=False)
class Boxes(FollowingField):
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
    holds_coordinates = True
    dtypes = (torch.float32, torch.float64)
    implied_meaning = CORNER_BOXES

    def __init__(self, dtype: DTypeLike | None = None, *, length: int | None = None, pad_value: float = 0) -> None:
        super().__init__(dtype, length, pad_value)

    @classmethod
    def of_spec(cls, spec: Spec) -> Self:
        return cls(spec.dtype, length=spec.pad_to, pad_value=spec.pad_value)

    @classmethod
    def inferred(cls, value: Any) -> Self | None:
        return cls() if torchvision_type(value) == "BoundingBoxes" else None

    @classmethod
    def can_store(cls, dtype: torch.dtype, item_shape: tuple[Any, ...]) -> bool:
        return item_shape == (4,) and dtype in cls.dtypes and super().can_store(dtype, item_shape)

    @classmethod
    def spec_of_array(cls, array: np.ndarray, dtype: torch.dtype) -> Spec | None:
        return Spec(cls.kind, dtype, (None, 4)) if _are_boxes(array) else None

    @classmethod
    def follow(cls, refs: Refs, spec: Spec, moves: Sequence[Move]) -> Refs:
        moved, like = RaggedLayout(spec).copied(refs), np.empty(0, carrier(spec.dtype))
        for move in moves:
            if move.programs is None:
                boxes.follow_viewports(moved.table, like, move.viewports)
            else:
                boxes.follow_warps(moved.table, like, move.programs, move.sizes)
        return moved

    def capture(self, value: object, spec: Spec | None) -> tuple[bytes, Spec]:
        form = getattr(getattr(value, "format", None), "name", "XYXY")  # torchvision's BoundingBoxes have one.
        if form != "XYXY":
            raise SchemaError(f"the boxes are {form}. Convert them to XYXY, with convert_bounding_box_format")
        array, dtype = self._coordinates(value, spec)
        if not _are_boxes(array):
            raise SchemaError(f"boxes are real numbers of shape [n, 4], not {list(array.shape)}")
        _check_corners(array.reshape(-1, 4))
        self._check_length(len(array))
        return self._exact(array, dtype).tobytes(), spec or self._spec(dtype, (4,))


def _are_boxes(array: np.ndarray) -> bool:
    """Whether the shape is that of boxes, or of an empty list."""
    return array.shape[1:] == (4,) or array.shape == (0,)


def _check_corners(given: np.ndarray) -> None:
    ordered = np.isfinite(given).all(axis=1) & (given[:, :2] <= given[:, 2:]).all(axis=1)
    if not ordered.all():
        at = int(ordered.argmin())
        raise SchemaError(
            f"box {at} is {given[at].tolist()}, but a box is finite x1, y1, x2, y2 with x1 <= x2 and y1 <= y2. "
            "Convert x, y, width, height first"
        )
