"""The samples of a sheet, as NumPy arrays on the host, and what each of their keys is."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor, is_tensor_collection

from batchwire.codecs.video import VideoFile
from batchwire.errors import SchemaError
from batchwire.fields.padded import FollowingField, PaddedField
from batchwire.fields.table import FIELDS
from batchwire.previews.waves import MOST_CHANNELS
from batchwire.schema import Key, Kind, Spec, key_name, key_names, length_key
from batchwire.stages.images import is_video

_SHAPES: dict[Kind, str] = {
    "image": "[C, H, W], [H, W, C], [H, W] or a clip of those",
    "mask": "[H, W] or [T, H, W]",
    "boxes": "[n, 4]",
    "ragged": "[n, ...]",
    "audio": f"[n] or [n, channels], with at most {MOST_CHANNELS} channels,",
}
_CHANNELS = (1, 3, 4)
_SMALLEST_GUESS = 8
_FRAMES_OF_A_VIDEO = 4


class Sample(NamedTuple):
    row: int
    values: dict[Key, Any]

    @classmethod
    def of(cls, row: int, sample: TensorDictBase) -> "Sample":
        return cls(row, dict(_leaves(sample, ())))


def _leaves(sample: Any, prefix: Key) -> Iterator[tuple[Key, Any]]:
    for name, value in sample.items():
        key = (*prefix, name)
        if isinstance(value, torch.Tensor):
            host = value.detach().cpu()
            yield key, (host.float() if host.is_floating_point() and host.itemsize < 4 else host).numpy()
        elif is_non_tensor(value):
            yield key, _drawable(value.tolist())
        elif is_tensor_collection(value):
            yield from _leaves(value, key)
        else:
            yield key, _drawable(value)


def _drawable(value: Any) -> Any:
    """A whole video becomes a clip of a few evenly spaced frames."""
    if not isinstance(value, VideoFile):
        return value
    return value[np.linspace(0, len(value) - 1, _FRAMES_OF_A_VIDEO, dtype=int)].numpy()


def samples_of(batch: TensorDictBase, rows: Sequence[int]) -> list[Sample]:
    return [Sample.of(row, batch[row]) for row in rows]


def settled_kinds(samples: list[Sample], specs: Mapping[Key, Spec], given: Mapping[Key, Kind]) -> dict[Key, Kind]:
    """Decides the kind of each key, and tidies the samples to suit.

    Padded values are cut to their lengths, images become `[C, H, W]`, clips `[T, C, H, W]`, and masks `[H, W]`
    or `[T, H, W]`.
    A `PerBatch` may have added keys or changed their shapes, so a spec holds only where the value fits it.
    """
    first, known = samples[0].values, {key: spec.kind for key, spec in specs.items() if spec.kind != "video"}
    for key, kind in given.items():
        if key not in first:
            raise SchemaError(f"kinds= names {key_name(key)}, but the keys are {key_names(first)}")
        if not _fits(first[key], kind):
            shape = _SHAPES.get(kind, f"shaped like {kind}")
            raise SchemaError(f"{key_name(key)} is not {shape} in each sample, so its kind cannot be {kind}")
    kinds: dict[Key, Kind] = {key: known[key] for key in first if key in known and _fits(first[key], known[key])}
    kinds |= given
    guessing = "image" not in kinds.values()
    channels = {key: specs[key].channels for key, kind in kinds.items() if kind == known.get(key) == "image"}
    for key in first:
        is_open = guessing or (key in specs and is_video(specs[key]))
        if key not in kinds or (is_open and key not in given and kinds[key] == "array"):
            kinds[key] = _guess(key, first)
    if not {"image", "mask", "audio"} & set(kinds.values()):
        raise SchemaError(f"there is nothing to draw: none of {key_names(first)} is an image or a mask, or audio")
    for sample in samples:
        _tidy(sample.values, kinds, channels)
    return {key: kinds[key] for key in first}


def _fits(value: Any, kind: Kind) -> bool:
    field = FIELDS[kind]
    if kind not in _SHAPES and not issubclass(field, FollowingField):
        return True
    if not isinstance(value, np.ndarray) or value.dtype.kind == "c":
        return False
    if kind == "image":
        return value.ndim in (2, 3, 4) and value.size > 0
    if kind == "audio":
        return value.ndim == 1 or (value.ndim == 2 and 0 < value.shape[1] <= MOST_CHANNELS)
    if kind == "mask":
        return value.ndim in (2, 3) and value.size > 0
    if issubclass(field, FollowingField):  # Its dtype may have been converted.
        return value.ndim > 1 and field.spec_of_array(value, field.dtypes[0]) is not None
    return value.ndim > 0


def _guess(key: Key, values: Mapping[Key, Any]) -> Kind:
    value, name = values[key], key[-1].lower()
    if "mask" in name and _fits(value, "mask") and value.shape[:-2] in ((), (1,)) and value.dtype.kind in "biu":
        return "mask"
    if "box" in name and _fits(value, "boxes"):
        return "boxes"
    if _looks_like_image(value):
        return "image"
    return "ragged" if _fits(value, "ragged") and _is_length(values.get(length_key(key))) else "array"


def _is_length(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "iu"


def _looks_like_image(value: Any) -> bool:
    """Whether this is a plane of uint8, or an array with a usual number of channels at either end."""
    if not _fits(value, "image") or not (value.dtype == np.uint8 or value.dtype.kind == "f"):
        return False
    if value.ndim == 2:
        return bool(value.dtype == np.uint8 and min(value.shape) >= _SMALLEST_GUESS)
    channels, *sides = _planes(value).shape[-3:]
    return channels in _CHANNELS and min(sides) >= _SMALLEST_GUESS


def _planes(image: np.ndarray, channels: int | None = None) -> np.ndarray:
    """The image, or each frame, as `[C, H, W]`. The plan has `channels`, but FFCV or a `PerBatch` may put them last."""
    if image.ndim == 2:
        return image[None]
    if image.ndim == 4:
        return np.stack([_planes(frame, channels) for frame in image])
    outer, _, inner = image.shape
    if channels is None and image.dtype == np.uint8 and max(_CHANNELS) < outer < min(image.shape[1:]):
        return image[:, None]  # Grey frames.
    interleaved = inner < outer if channels is None else inner == channels != outer
    return image.transpose(2, 0, 1) if interleaved else image


def _tidy(values: dict[Key, Any], kinds: Mapping[Key, Kind], channels: Mapping[Key, int]) -> None:
    for key, kind in kinds.items():
        if kind == "image":
            values[key] = _planes(values[key], channels.get(key))
        elif kind == "mask" and values[key].shape[:-2] == (1,):
            values[key] = values[key][0]
        elif issubclass(FIELDS[kind], PaddedField) and _is_length(values.get(length_key(key))):
            values[key] = values[key][: int(values.pop(length_key(key)))]
