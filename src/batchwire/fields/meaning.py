"""What a key's numbers stand for, where their dtype and shape do not tell: the `meaning` of a spec.

A table gives a time's type and unit, such as `timestamp[ms]`, or `integer` for a column that is no time. torchvision's
types give `keypoints`, `video`, `image`, `mask`, or boxes with their format, such as `boxes[XYWH]`. `None` says
nothing, as for a plain tensor, and so fits any meaning.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeGuard

import torch

from batchwire.errors import SchemaError
from batchwire.schema import Key, Spec, key_name, quote

TORCHVISION_TYPES = {
    "image": "Image",
    "video": "Video",
    "mask": "Mask",
    "keypoints": "KeyPoints",
    "boxes": "BoundingBoxes",
}
"""The families of meanings that lie on an image's pixels, and the name of each in `torchvision.tv_tensors`."""
COORDINATES = ("keypoints", "boxes")
"""The families that count in pixels."""
CORNER_BOXES = "boxes[XYXY]"
"""What a key of the kind "boxes" holds, unless its meaning says otherwise."""
PER_OBJECT = "per object"
"""The meaning of a key that was found to have an item for each object beside it."""
FRAMES = "frames"
"""The meaning of a replay buffer's uint8 arrays. Those that are shaped like pictures are that, with channels first."""

_FAMILIES = {name: family for family, name in TORCHVISION_TYPES.items()}


def family_of(meaning: str | None) -> str:
    """A meaning without the part in brackets."""
    return (meaning or "").partition("[")[0]


def lies_on_pixels(spec: Spec) -> bool:
    """Whether a key should move with its image, although its kind does not say so."""
    return family_of(spec.meaning) in TORCHVISION_TYPES


def torchvision_type(value: object) -> str | None:
    """The name of a type of torchvision's, such as "Mask" for a `tv_tensors.Mask`. torchvision is not imported."""
    return type(value).__name__ if type(value).__module__.startswith("torchvision.tv_tensors") else None


def is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Whether this is a tensor whose type does not say what it is."""
    return isinstance(value, torch.Tensor) and torchvision_type(value) is None


def meaning_of(value: Any) -> str | None:
    """The meaning of one of torchvision's tensors, or of a list that starts with one. torchvision is not imported."""
    if isinstance(value, list | tuple) and value:
        value = value[0]
    if not isinstance(value, torch.Tensor):
        return None
    for base in type(value).__mro__:
        if base.__name__ in _FAMILIES and base.__module__.startswith("torchvision.tv_tensors"):
            family = _FAMILIES[base.__name__]
            return f"boxes[{value.format.name}]" if family == "boxes" else family  # type: ignore[attr-defined]
    return None


def common_meaning(key: Key, meanings: Mapping[str, str | None]) -> str | None:
    """The one meaning that a key has in several places, such as "on rank 1". Two that differ are an error."""
    known = [(place, meaning) for place, meaning in meanings.items() if meaning is not None]
    for there, other in known[1:]:
        here, one = known[0]
        if other != one:
            raise SchemaError(
                f"{key_name(key)} is {quote(one)} {here} but {quote(other)} {there}, so the same number would mean "
                "two things. Convert one to the other first; for a column, pyarrow's cast does that"
            )
    return known[0][1] if known else None


def with_common_meanings(specs: Mapping[Key, Spec], schemas: Mapping[str, Mapping[Key, Spec]]) -> dict[Key, Spec]:
    """Gives `specs` the meanings that `schemas` agree on. Each of those is under its place, and has the same keys."""
    return {
        key: replace(spec, meaning=common_meaning(key, {place: one[key].meaning for place, one in schemas.items()}))
        for key, spec in specs.items()
    }
