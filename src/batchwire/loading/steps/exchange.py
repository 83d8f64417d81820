"""Between cells and the values that a user's Python function takes and returns."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import PIL.Image
import torch

from batchwire.data.cells import RAGGED_CELL, Cells, StoredImage, image_cells, object_cells
from batchwire.data.kinds.meaning import (
    COORDINATES,
    CORNER_BOXES,
    TORCHVISION_TYPES,
    common_meaning,
    family_of,
    meaning_of,
)
from batchwire.data.source import value_at
from batchwire.dtypes import as_dtype, carrier, fits_storage, has_data, to_numpy, to_torch
from batchwire.errors import SchemaError
from batchwire.memory import address_of
from batchwire.schema import Key, Kind, Spec, key_name

_OBJECTS: dict[Kind, type] = {"text": str, "bytes": bytes, "json": object}


def value_of(cells: Cells, i: int, spec: Spec) -> Any:
    """A copy of one row's value. The pixels of an image or a mask are raw."""
    value = value_at(cells, spec, i)
    if spec.kind != "image":
        return value
    return to_torch(np.ascontiguousarray(value.raw_pixels().transpose(2, 0, 1)), spec.dtype)


class _UnknownCanvas:
    """The `canvas_size` of coordinates in a sample that has no image. Only a transform that moves them reads it."""

    def __init__(self, key: Key) -> None:
        self._key = key

    def __getitem__(self, index: object) -> NoReturn:
        raise SchemaError(
            f"{key_name(self._key)} cannot move, since the function was given no image to take its canvas from. "
            "Set its canvas_size to (height, width) first"
        )


def for_torchvision(key: Key, value: Any, spec: Spec, canvas: Any) -> Any:
    """Its transforms move only what has its own types. `canvas` is the image or clip that coordinates lie in."""
    types = sys.modules.get("torchvision.tv_tensors")
    meaning = spec.meaning or (CORNER_BOXES if spec.kind == "boxes" else spec.kind)
    family = family_of(meaning)
    if types is None or family not in TORCHVISION_TYPES:
        return value
    # Not its constructors, which add a dimension to a lone point or box.
    typed = value.as_subclass(getattr(types, TORCHVISION_TYPES[family]))
    if family in COORDINATES:
        typed.canvas_size = _UnknownCanvas(key) if canvas is None else canvas.shape[-2:]
    if family == "boxes":
        typed.format, typed.clamping_mode = types.BoundingBoxFormat[meaning.removeprefix("boxes[")[:-1]], "soft"
    return typed


def is_copy(value: object, originals: Iterable[object]) -> bool:
    """Whether a tensor has the type, the dtype and the values of one of `originals`."""
    return isinstance(value, torch.Tensor) and any(
        type(original) is type(value) and original.dtype == value.dtype and torch.equal(original, value)
        for original in originals
        if isinstance(original, torch.Tensor)
    )


def spec_of(key: Key, value: object, kind: Kind | None, before: Spec | None, interleaved: bool) -> Spec:
    """What a key holds, going by one value. The size of an image or a mask is that value's.

    Arithmetic makes torchvision's tensors plain. So a key keeps its meaning, unless it has a new shape or a `kind`.
    The kind "array" is the user's word that it has none.
    """
    spec = _bare_spec(key, value, kind, before, interleaved)
    meaning = None if kind == "array" else meaning_of(value)
    if meaning is None and kind is None and before and (before.kind, before.shape) == (spec.kind, spec.shape):
        meaning = before.meaning
    kind_tells = spec.is_picture or spec.is_object or (spec.kind, meaning) == ("boxes", CORNER_BOXES)
    return replace(spec, meaning=None if kind_tells else meaning)


def _bare_spec(key: Key, value: object, kind: Kind | None, before: Spec | None, interleaved: bool) -> Spec:
    held = next((name for name, cls in _OBJECTS.items() if name != "json" and isinstance(value, cls)), None)
    kept = before.kind if before and (before.kind == "json" or not (before.is_object or held)) else None
    if kept in ("image", "mask") and getattr(value, "ndim", None) in (0, 1):  # Such as a flattened image.
        kept = None
    kind = kind or kept or held or ("image" if isinstance(value, PIL.Image.Image) else "array")
    if kind in _OBJECTS:
        return Spec(kind, torch.uint8, ())
    array, dtype = _as_array(key, value, kind, interleaved)
    if kind in ("ragged", "boxes"):
        shape = (None, 4) if kind == "boxes" else (None, *array.shape[1:])
        if before and before.kind == kind:
            return replace(before, dtype=dtype, shape=shape) if len(array) else before
        return Spec(kind, dtype, shape)
    return Spec(kind, dtype, (array.shape[2], *array.shape[:2]) if kind == "image" else array.shape)


def checked(key: Key, value: object, spec: Spec, interleaved: bool) -> Any:
    """A copy of the value for `as_cells`, if it fits the spec."""
    if spec.is_object:
        if not isinstance(value, _OBJECTS[spec.kind]):
            raise SchemaError(f"{key_name(key)} is {type(value).__name__}, but was {spec} for sample 0")
        return value
    array, dtype = _as_array(key, value, spec.kind, interleaved)
    if spec.is_padded and not len(array):
        return array
    if not spec.is_picture:
        first = spec.meaning or (CORNER_BOXES if spec.kind == "boxes" else None)
        common_meaning(key, {"for sample 0": first, "for this one": meaning_of(value)})
    shape = (array.shape[2], *array.shape[:2]) if spec.kind == "image" else array.shape
    loose = spec.sized(None).shape if spec.is_picture else spec.shape
    fits = len(shape) == len(loose) and all(side in (own, None) for own, side in zip(shape, loose, strict=True))
    if dtype != spec.dtype or not fits:
        varying = spec.kind == "array" and dtype == spec.dtype
        fix = f'If its length varies, give kinds={{{key_name(key)}: "ragged"}}' if varying else "Keep it the same"
        raise SchemaError(f"{key_name(key)} is {Spec(spec.kind, dtype, shape)}, but was {spec} for sample 0. {fix}")
    return array


def as_cells(values: Sequence[Any], spec: Spec) -> Cells:
    if spec.is_object:
        return object_cells(values)
    if spec.is_picture:
        return image_cells([StoredImage.of_pixels(pixels.reshape(*pixels.shape[:2], -1)) for pixels in values])
    if spec.is_padded:
        return Cells(np.array([(address_of(array), len(array)) for array in values], RAGGED_CELL), values)
    return Cells(np.array([address_of(array) for array in values], np.int64), values)


def _as_array(key: Key, value: object, kind: Kind, interleaved: bool) -> tuple[np.ndarray, torch.dtype]:
    """A contiguous copy in its carrier dtype, `[H, W, C]` for an image."""
    if isinstance(value, torch.Tensor) and not (has_data(value) and fits_storage(value)):
        raise SchemaError(f"{key_name(key)} is not a dense tensor with data")
    try:
        array = to_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)
        dtype = value.dtype if isinstance(value, torch.Tensor) else as_dtype(array.dtype)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"{key_name(key)} is a {type(value).__name__} that is no array: {error}") from None
    if kind == "image" and array.ndim == 3 and not isinstance(value, PIL.Image.Image):
        if interleaved == isinstance(value, torch.Tensor):
            wanted = "an [H, W, C] NumPy array" if interleaved else "a [C, H, W] tensor"
            raise SchemaError(f"with numpy={interleaved}, return {key_name(key)} as {wanted}, so its layout is known")
        array = array if interleaved else array.transpose(1, 2, 0)
    elif kind == "image":
        array = array[..., None] if array.ndim == 2 else array
    fits = {
        "image": array.ndim == 3 and array.size,
        "mask": array.ndim == 2 and array.size,
        "boxes": array.shape[1:] == (4,) or array.shape == (0,),
        "ragged": array.ndim,
    }
    if not fits.get(kind, True):
        raise SchemaError(f"{key_name(key)} has shape {list(array.shape)}, unlike {kind}. Say what it is in kinds=")
    return np.array(array, carrier(dtype), order="C"), dtype
