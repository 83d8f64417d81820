"""A key's spec as an entry of the manifest, and back."""

import math
from dataclasses import replace
from typing import Any

from batchwire.dtypes import as_dtype, dtype_name
from batchwire.errors import FormatError
from batchwire.fields.array import MAX_ELEMENTS
from batchwire.fields.image import IMAGE_DTYPES
from batchwire.fields.mask import is_label_dtype
from batchwire.fields.ragged import BOX_DTYPES, Ragged
from batchwire.fields.text import OBJECTS
from batchwire.native.refs import MAX_CHANNELS, MAX_PIXELS
from batchwire.schema import MAX_DEPTH, Key, Spec


def field_entry(key: Key, spec: Spec) -> dict[str, Any]:
    entry: dict[str, Any] = {"key": key, "kind": spec.kind}
    if not spec.is_object:
        entry |= {"dtype": dtype_name(spec.dtype), "shape": spec.shape}
    if spec.is_padded:  # JSON has no number for NaN or infinity.
        value = spec.pad_value if math.isfinite(spec.pad_value) else str(spec.pad_value)
        entry |= {"length": spec.pad_to, "pad_value": value}
    if spec.meaning is not None:
        entry["meaning"] = spec.meaning
    return entry if spec.extent is None else {**entry, "extent": spec.extent}


def field_spec(entry: dict[str, Any]) -> Spec:
    kind = entry["kind"]
    spec = _READERS[kind](entry) if kind in _READERS else OBJECTS.get(kind)
    meaning = entry.get("meaning")
    meaning_fits = meaning is None or (type(meaning) is str and kind in ("array", "ragged"))
    if spec is None or not meaning_fits or len(entry["key"]) > MAX_DEPTH:
        raise FormatError(f"the field {repr(entry)[:200]} is not one that this release reads")
    return replace(spec, meaning=meaning)


def _are_sides(sides: tuple[Any, ...], least: int, most_elements: int) -> bool:
    return all(type(side) is int and side >= least for side in sides) and math.prod(sides) <= most_elements


def _array(entry: dict[str, Any]) -> Spec | None:
    shape = tuple(entry["shape"])
    return Spec("array", as_dtype(entry["dtype"]), shape) if _are_sides(shape, 0, MAX_ELEMENTS) else None


def _padded(entry: dict[str, Any]) -> Spec | None:
    dtype, shape, value = as_dtype(entry["dtype"]), tuple(entry["shape"]), entry["pad_value"]
    if shape[:1] != (None,) or not _are_sides(shape[1:], 1, MAX_ELEMENTS):
        return None
    if entry["kind"] == "boxes" and (shape != (None, 4) or dtype not in BOX_DTYPES):
        return None
    checked = Ragged(dtype, length=entry["length"], pad_value=float(value) if isinstance(value, str) else value)
    return Spec(entry["kind"], dtype, shape, pad_to=checked.length, pad_value=checked.pad_value)


def _picture(entry: dict[str, Any]) -> Spec | None:
    dtype, shape = as_dtype(entry["dtype"]), tuple(entry["shape"])
    if entry["kind"] == "image":
        known = dtype in IMAGE_DTYPES and len(shape) == 3 and _are_sides(shape[:1], 1, MAX_CHANNELS)
    else:
        known = is_label_dtype(dtype) and len(shape) == 2
    sizes = [(height, width) for height, width in entry.get("extent", [shape[-2:]])]
    if not (known and sizes and all(_are_sides(size, 1, MAX_PIXELS) for size in sizes)):
        return None
    return Spec(entry["kind"], dtype, shape).sized(None).covering(sizes)


_READERS = {"array": _array, "ragged": _padded, "boxes": _padded, "image": _picture, "mask": _picture}
