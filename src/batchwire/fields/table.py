"""The table of fields, and the ways from a kind, a value or a manifest's entry to its field."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchwire.errors import FormatError, SchemaError
from batchwire.fields.array import Array
from batchwire.fields.audio import Audio
from batchwire.fields.base import Field
from batchwire.fields.boxes import Boxes
from batchwire.fields.bytes import Bytes
from batchwire.fields.image import Image
from batchwire.fields.json import Json
from batchwire.fields.keypoints import Keypoints
from batchwire.fields.layouts.base import Layout
from batchwire.fields.mask import Mask
from batchwire.fields.masks import Masks
from batchwire.fields.ragged import Ragged
from batchwire.fields.text import Text
from batchwire.fields.video import Video
from batchwire.native.refs import Typed
from batchwire.schema import MAX_DEPTH, Key, Kind, Spec, quote

FIELDS: dict[Kind, type[Field]] = {
    field.kind: field
    for field in (Array, Ragged, Boxes, Keypoints, Video, Image, Masks, Mask, Audio, Text, Bytes, Json)
}
"""The class of each kind. Messages list the kinds in this order, and the first class to infer a value gets it."""


def field_of(spec: Spec) -> type[Field]:
    """The class of field that a spec's kind names."""
    try:
        return FIELDS[spec.kind]
    except KeyError:
        raise SchemaError(f"no field has the kind {quote(spec.kind)}. The kinds are {', '.join(FIELDS)}") from None


def layout_of(spec: Spec) -> Layout:
    return field_of(spec).layout(spec)


def inferred_field(value: object) -> Field:
    """The field of an undeclared key. A value that no other field claims is left to `Array`, to store or to refuse."""
    if isinstance(value, Typed):
        return field_of(value.spec).of_spec(value.spec)
    return next(filter(None, (field.inferred(value) for field in FIELDS.values())), Array())


def entry_of(key: Key, spec: Spec) -> dict[str, Any]:
    """A key's spec as an entry of the manifest."""
    optional = {
        name: value for name, value in (("meaning", spec.meaning), ("extent", spec.extent)) if value is not None
    }
    return {"key": key, "kind": spec.kind, **layout_of(spec).entry(), **dict(spec.arguments), **optional}


def spec_of_entry(entry: Mapping[str, Any]) -> Spec:
    """The inverse of `entry_of`, for an entry that may be damaged or from a later release."""
    field, meaning = FIELDS.get(entry["kind"]), entry.get("meaning")
    if field is not None:
        spec = field.spec_of_entry(entry)
        meaning_fits = meaning is None or (type(meaning) is str and field.takes_meaning)
        if spec is not None and meaning_fits and len(entry["key"]) <= MAX_DEPTH:
            return replace(spec, meaning=meaning)
    raise FormatError(f"the field {repr(entry)[:200]} is not one that this release reads")
