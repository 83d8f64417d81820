"""The values that a user's Python function takes and returns, and the specs that they must fit."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import PIL.Image
import torch

from batchwire.dtypes import as_dtype, carrier, fits_storage, has_data, to_numpy
from batchwire.errors import SchemaError
from batchwire.fields.array import Array
from batchwire.fields.base import Field
from batchwire.fields.image import Image
from batchwire.fields.mask import Mask
from batchwire.fields.meaning import COORDINATES, TORCHVISION_TYPES, common_meaning, family_of, meaning_of
from batchwire.fields.padded import PaddedField
from batchwire.fields.table import FIELDS, field_of, layout_of
from batchwire.loading.steps.base import Cast, misfit
from batchwire.native.refs import Refs
from batchwire.schema import Key, Kind, Spec, key_name
from batchwire.stages.images import is_clip, is_image

_NO_CANVAS = "the function was given no image to take its canvas from. Set its canvas_size to (height, width) first"


class Argument:
    """One key of the sample that a function is given.

    Args:
        stored: What its refs hold. A picture's pixels are raw.
        casts: The conversions that it has yet to go through.
        canvas: The image or clip that it lies in.
    """

    def __init__(self, key: Key, stored: Spec, casts: Sequence[Cast], canvas: Key | None) -> None:
        self.key, self.canvas, self._casts = key, canvas, casts
        self._field, self._layout = field_of(stored), layout_of(stored)
        self._obstacle = self._field.torchvision_obstacle(stored)
        is_video = is_clip(stored) and is_image(stored)
        self._meaning = "video" if is_video else stored.meaning or self._field.implied_meaning or ""

    def value(self, refs: Refs, at: int) -> Any:
        """A copy of one row's value, as a tensor or a Python value."""
        value = self._layout.decoded(refs, at)
        for cast in self._casts:
            value = cast.affine(value)
        return value

    def for_numpy(self, value: Any) -> Any:
        if self._field is Image:
            value = value.movedim(-3, -1).contiguous()
        return value.numpy() if self._layout.is_tensor else value

    def for_torchvision(self, value: Any, canvas: Any) -> Any:
        """Gives the value one of torchvision's types, since its transforms move nothing else."""
        types, family = sys.modules.get("torchvision.tv_tensors"), family_of(self._meaning)
        if types is None or family not in TORCHVISION_TYPES:
            return value
        # Its constructors would add a dimension to a lone point or box.
        typed = value.as_subclass(getattr(types, TORCHVISION_TYPES[family]))
        if family in COORDINATES:
            obstacle = self._obstacle or (_NO_CANVAS if canvas is None else None)
            typed.canvas_size = _RefusingCanvas(self.key, obstacle) if obstacle else canvas.shape[-2:]
        if family == "boxes":
            typed.format = types.BoundingBoxFormat[self._meaning.removeprefix("boxes[")[:-1]]
            typed.clamping_mode = "soft"
        return typed


class _RefusingCanvas:
    """The `canvas_size` of coordinates that must not move. Only a transform that moves them reads it."""

    def __init__(self, key: Key, obstacle: str) -> None:
        self._key, self._obstacle = key, obstacle

    def __getitem__(self, index: object) -> NoReturn:
        raise misfit(self._key, f"cannot move, since {self._obstacle}")


class Result:
    """One key of the sample that a function returns. With `interleaved`, an image is an `[H, W, C]` NumPy array."""

    def __init__(self, key: Key, spec: Spec, interleaved: bool) -> None:
        self._key, self._spec, self._interleaved = key, spec, interleaved
        self.field, self.layout = field_of(spec), layout_of(spec)
        self._shape = spec.sized(None).shape if self.layout.has_size else spec.shape

    def checked(self, value: object) -> Any:
        """A copy of the value for the layout's `refs_of_values`, if it fits the spec that sample 0 gave."""
        key, spec, field, layout = self._key, self._spec, self.field, self.layout
        if field.python_type:
            if not isinstance(value, field.python_type):
                raise misfit(key, f"is {type(value).__name__}, but was {spec} for sample 0")
            return value
        array, found = _as_array(key, value, field, self._interleaved, spec)
        if layout.has_lengths and not len(array):
            return array
        if not layout.has_size:
            first = spec.meaning or field.implied_meaning
            common_meaning(key, {"for sample 0": first, "for this one": meaning_of(value)})
        shape = array.shape if layout.has_lengths else found.shape
        fits = len(shape) == len(self._shape) and all(
            wanted in (side, None) for side, wanted in zip(shape, self._shape, strict=True)
        )
        if found.dtype != spec.dtype or not fits:
            may_vary = layout.is_fixed and found.dtype == spec.dtype
            fix = (
                f"If its length varies, give fields={{{key_name(key)}: fields.Ragged()}}"
                if may_vary
                else "Keep it the same"
            )
            raise misfit(key, f"is {replace(found, shape=shape)}, but was {spec} for sample 0. {fix}")
        return array

    def refs(self, checked: Sequence[Any]) -> Refs:
        return self.layout.refs_of_values(checked)


class DeclaredResult:
    """One key of the sample that a function returns, which a field of the user's takes as it would in a write."""

    def __init__(self, key: Key, field: Field, spec: Spec | None) -> None:
        self._key, self.field, self._spec = key, field, spec

    def first_spec(self, value: object) -> Spec:
        """What the key holds, going by one value. The size of a picture is that value's."""
        captured, self._spec = self._capture(value)
        if not layout_of(self._spec).has_size:
            return self._spec
        (ref,) = self.refs([captured]).table
        return self._spec.covering([(int(ref["height"]), int(ref["width"]))])

    def checked(self, value: object) -> Any:
        return self._capture(value)[0]

    def _capture(self, value: object) -> tuple[Any, Spec]:
        try:
            return self.field.capture(value, self._spec)
        except (ValueError, TypeError, OSError) as error:
            raise SchemaError(str(error)).at(key=self._key) from error

    def refs(self, checked: Sequence[Any]) -> Refs:
        assert self._spec is not None
        return layout_of(self._spec).refs_of_stored(self.field.encode(checked, self._spec, False, ()))


def is_copy(value: object, originals: Iterable[object]) -> bool:
    """Whether a tensor has the type, the dtype and the values of one of `originals`."""
    return isinstance(value, torch.Tensor) and any(
        type(original) is type(value) and original.dtype == value.dtype and torch.equal(original, value)
        for original in originals
        if isinstance(original, torch.Tensor)
    )


def spec_of(key: Key, value: object, kind: Kind | None, before: Spec | None, interleaved: bool) -> Spec:
    """What a key holds, going by one value. The size of a picture is that value's.

    Arithmetic makes torchvision's tensors plain. So a key keeps its meaning, unless it has a new shape or a `kind`.
    The kind "array" is the user's word that it has none.
    """
    field = FIELDS[kind] if kind else _undeclared_field(value, before)
    if field.python_type:
        return Spec(field.kind, torch.uint8, ())
    array, spec = _as_array(key, value, field, interleaved, before)
    layout, meaning = layout_of(spec), None if kind == Array.kind else meaning_of(value)
    if before and field_of(before) is field and issubclass(field, PaddedField):
        spec = field.changed_spec(before, spec) if len(array) else before
    if meaning is None and kind is None and before and (field_of(before), before.shape) == (field, spec.shape):
        meaning = before.meaning
    return replace(spec, meaning=None if layout.has_size or meaning == field.implied_meaning else meaning)


def _undeclared_field(value: object, before: Spec | None) -> type[Field]:
    """A key keeps its field if that can hold the value. Otherwise the value's type decides."""
    typed = (field for field in FIELDS.values() if field.python_type and field.python_type is not object)
    by_type = next((field for field in typed if isinstance(value, field.python_type or ())), None)
    if before:
        former = field_of(before)
        is_flattened = layout_of(before).has_size and getattr(value, "ndim", None) in (0, 1)
        is_reshaped = former.was_array and not _can_hold(former, value)
        if former.python_type is object or not (former.python_type or by_type or is_flattened or is_reshaped):
            return former
    return by_type or (Image if isinstance(value, PIL.Image.Image) else Array)


def _can_hold(field: type[Field], value: object) -> bool:
    if not isinstance(value, torch.Tensor | np.ndarray):
        return isinstance(value, list)
    return field.spec_of_array(np.broadcast_to(0, value.shape), as_dtype(value.dtype)) is not None


def _as_array(
    key: Key, value: object, field: type[Field], interleaved: bool, before: Spec | None
) -> tuple[np.ndarray, Spec]:
    """A contiguous copy of a value in its carrier dtype, with any channels last, and the spec of that one value.

    Three sides are a clip of masks only if the key was one `before`, since they may as well be a mask of each object.
    """
    if isinstance(value, torch.Tensor) and not (has_data(value) and fits_storage(value)):
        raise misfit(key, "is not a dense tensor with data")
    try:
        array = to_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)
        dtype = value.dtype if isinstance(value, torch.Tensor) else as_dtype(array.dtype)
    except (TypeError, ValueError) as error:
        raise misfit(key, f"is a {type(value).__name__} that is no array: {error}") from None
    if field is Image and array.ndim == 2:
        array = array[..., None]
    elif field is Image and array.ndim in (3, 4) and not isinstance(value, PIL.Image.Image):
        if interleaved == isinstance(value, torch.Tensor):
            frames = "T, " * (array.ndim == 4)
            wanted = f"an [{frames}H, W, C] NumPy array" if interleaved else f"a [{frames}C, H, W] tensor"
            raise SchemaError(f"with numpy={interleaved}, return {key_name(key)} as {wanted}, so its layout is known")
        array = array if interleaved else np.moveaxis(array, -3, -1)
    if field is Mask and before and is_clip(before) and array.ndim == 3 and array.size:
        return np.array(array[..., None], carrier(dtype), order="C"), Spec(Mask.kind, dtype, array.shape)
    spec = field.spec_of_array(array, dtype)
    if spec is None:
        raise misfit(key, f"has shape {list(array.shape)}, unlike {field.kind}. Say what it is in kinds=")
    return np.array(array, carrier(dtype), order="C"), spec
