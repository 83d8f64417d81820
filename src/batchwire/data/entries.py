"""A key's spec as an entry of the manifest, and back."""

from typing import Any

import torch

from batchwire.data.text_field import TEXT
from batchwire.dtypes import as_dtype, dtype_name
from batchwire.errors import FormatError
from batchwire.schema import Key, Spec


def field_entry(key: Key, spec: Spec) -> dict[str, Any]:
    if spec.kind == "text":
        return {"key": key, "kind": spec.kind}
    entry = {"key": key, "kind": spec.kind, "dtype": dtype_name(spec.dtype), "shape": spec.shape}
    return entry if spec.extent is None else {**entry, "extent": spec.extent}


def field_spec(entry: dict[str, Any]) -> Spec:
    if entry["kind"] == "text":
        return TEXT
    kind, dtype, shape = entry["kind"], as_dtype(entry["dtype"]), tuple(entry["shape"])
    if kind == "array" and all(type(side) is int and side >= 0 for side in shape):
        return Spec(kind, dtype, shape)
    if kind == "image" and dtype == torch.uint8 and len(shape) == 3 and shape[0] in range(1, 5):
        sizes = [(height, width) for height, width in entry.get("extent", [shape[1:]])]
        if sizes and all(type(side) is int and side > 0 for size in sizes for side in size):
            return Spec.of_images(int(shape[0])).covering(sizes)
    raise FormatError(f"the field {entry!r} is not one that this release reads")
