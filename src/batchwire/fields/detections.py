"""The objects in a sample: its boxes, keypoints and masks, and the keys beside them that have an item for each.

One sample cannot tell which keys those are. It may have no objects, and labels `[3]` look like any other array.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from batchwire.fields.array import Array
from batchwire.fields.base import Field
from batchwire.fields.mask import Mask
from batchwire.fields.masks import Masks
from batchwire.fields.meaning import PER_OBJECT, torchvision_type
from batchwire.fields.padded import FollowingField, PaddedField
from batchwire.fields.ragged import Ragged
from batchwire.fields.table import field_of, inferred_field
from batchwire.native.refs import Typed
from batchwire.schema import Key, Spec, is_under

Sample: TypeAlias = Mapping[Key, Any]
Fields: TypeAlias = Mapping[Key, Field]

_IMAGE_ID = "image_id"
"""torchvision's wrapped `CocoDetection` gives an image without objects this key alone, whichever keys are asked for."""

_USUAL_NAMES = {"area", "bbox", "categories", "category", "category_id", "classes", "cls", "id", "iscrowd"}


def goes_with_boxes(key: Key, spec: Spec) -> bool:
    """Whether a key's field, meaning or name says that it has an item for each box."""
    lies_on_objects = issubclass(field_of(spec), FollowingField) or spec.meaning in ("keypoints", "mask")
    return lies_on_objects or spec.meaning == PER_OBJECT or _has_usual_name(key)


def completed(sample: Sample, fields: Fields) -> Sample:
    """Gives a sample without objects the padded keys that it leaves out, as empty lists. `fields` has every key."""
    for group in {key[:-1] for key, field in fields.items() if isinstance(field, FollowingField)}:
        padded = [key for key, field in fields.items() if key[:-1] == group and isinstance(field, PaddedField)]
        objects = [key for key in padded if isinstance(fields[key], FollowingField) or _has_usual_name(key)]
        if not any(_length(sample, key) for key in objects) and any(key not in sample for key in objects):
            kept = {key: value for key, value in sample.items() if key in fields or key != (*group, _IMAGE_ID)}
            sample = {key: [] for key in padded} | kept
    return sample


def needs_later_samples(first: Sample, fields: Fields) -> bool:
    """Whether later samples may tell more of the objects' keys than the first does."""
    for group in (key[:-1] for key in first if len(key) > 1 and key[-1] == _IMAGE_ID):
        if sum(is_under(key, group) for key in first) == 1:  # It is CocoDetection's target for no objects.
            return True
    if any(isinstance(field, FollowingField) and key not in first for key, field in fields.items()):
        return True
    has_no_dtype = any(field == Ragged() and not _length(first, key) for key, field in fields.items())
    return any(has_no_dtype or _matching([first], key, fields) for key in _anchors(first, fields))


def per_object_fields(model: Sample, other: Sample, fields: Fields) -> dict[Key, Field] | None:
    """Fields for the undeclared keys whose length changes with the number of objects from one sample to another.

    It is `None` if `model` has no objects, or as many as `other`.
    """
    varying = [key for key in _anchors(model, fields) if _length(model, key) not in (0, _length(other, key))]
    if not varying:
        return None
    keys = [key for anchor in varying for key in _matching([other, model], anchor, fields)]
    return {key: Masks() if torchvision_type(model[key]) == "Mask" else Ragged() for key in keys}


def has_objects(sample: Sample, fields: Fields) -> bool:
    return any(_length(sample, key) for key in _anchors(sample, fields))


def _has_usual_name(key: Key) -> bool:
    """Whether a key has one of the names under which torchvision, COCO and Hugging Face give an item for each box."""
    return "label" in key[-1].lower() or key[-1] in _USUAL_NAMES


def _anchors(sample: Sample, fields: Fields) -> list[Key]:
    """The keys whose length is the number of objects. A mask `[1, H, W]` counts if "masks" is its key."""
    found = {key: fields.get(key) or inferred_field(value) for key, value in sample.items()}
    return [
        key
        for key, field in found.items()
        if isinstance(field, FollowingField) or (key[-1] == "masks" and key not in fields and isinstance(field, Mask))
    ]


def _matching(samples: Sequence[Sample], anchor: Key, fields: Fields) -> list[Key]:
    """The undeclared arrays and masks beside `anchor` that are as long as it is in every sample."""
    return [
        key
        for key, value in samples[-1].items()
        if key[:-1] == anchor[:-1] and key not in fields and not isinstance(value, Typed)
        if isinstance(inferred_field(value), Array) or (torchvision_type(value) == "Mask" and value.ndim == 3)
        if all(_length(sample, key) == _length(sample, anchor) for sample in samples)
    ]


def _length(sample: Sample, key: Key) -> int:
    """The number of items under a key: 0 if it is missing, and -1 if the value has no length."""
    given = sample.get(key, ())
    value: Any = given.value if isinstance(given, Typed) else given
    try:
        return len(value)
    except TypeError:
        return -1
