"""From flat samples to checked values, and from those to Arrow rows."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import torch

from batchwire.data.cells import Cells, Typed, array_cells, image_cells, ragged_cells
from batchwire.data.images import imagefile
from batchwire.data.kinds.array import Array, ArrayEncoder
from batchwire.data.kinds.image import IMAGE_DTYPES, File, Image, ImageEncoder, is_image, torchvision_type
from batchwire.data.kinds.mask import Mask, MaskEncoder
from batchwire.data.kinds.meaning import COORDINATES, common_meaning, family_of, meaning_of
from batchwire.data.kinds.ragged import Boxes, BoxesEncoder, Ragged, RaggedEncoder
from batchwire.data.kinds.text import BYTES, JSON, TEXT, Bytes, Json, ObjectEncoder, Text, parsed_cells
from batchwire.data.store import layout
from batchwire.errors import FormatError, SchemaError
from batchwire.schema import Key, KeyLike, Size, Spec, as_key, check_length_keys, key_name, key_names, shared_depth

Field: TypeAlias = Array | Boxes | Bytes | Image | Json | Mask | Ragged | Text
Encoder: TypeAlias = ArrayEncoder | BoxesEncoder | ImageEncoder | MaskEncoder | ObjectEncoder | RaggedEncoder


def declared(fields: Mapping[KeyLike, Field] | None) -> dict[Key, Field]:
    """A `fields=` argument, checked."""
    checked = {as_key(key): field for key, field in (fields or {}).items()}
    for key, field in checked.items():
        if not isinstance(field, Field):
            raise TypeError(f"fields[{key_name(key)}] must be such as fields.Array() or fields.Image(), not {field!r}")
    return checked


def whole_keys(fields: Mapping[Key, Field]) -> set[Key]:
    """The keys under which a dict is one value, not more keys."""
    return {key for key, field in fields.items() if isinstance(field, Json)}


def field_of(spec: Spec) -> Field:
    """The field that takes the values of a spec as they are, and gives that spec again."""
    match spec.kind:
        case "array":
            return Array(spec.dtype, spec.dims)
        case "ragged":
            return Ragged(spec.dtype, spec.dims, length=spec.pad_to, pad_value=spec.pad_value)
        case "boxes":
            return Boxes(spec.dtype, length=spec.pad_to, pad_value=spec.pad_value)
        case "image":  # To name uint8 would be to ask for 16-bit images to be reduced.
            return Image(channels=spec.channels, dtype=None if spec.dtype == torch.uint8 else spec.dtype)
        case "mask":
            return Mask(spec.dtype)
    return Text() if spec.kind == "text" else Bytes() if spec.kind == "bytes" else Json()


class Block(NamedTuple):
    rows: pa.RecordBatch
    sizes: dict[Key, set[Size]]
    """The sizes of each key of images or masks."""


class SampleEncoder:
    """The first sample fixes the keys, their order, and the fields that were not declared."""

    def __init__(self, first: Mapping[Key, object], fields: Mapping[Key, Field]) -> None:
        if unknown := [key for key in fields if key not in first]:
            raise SchemaError(
                f"fields= names {key_names(unknown)}, but the samples' keys are {key_names(first)}. "
                "Tuples get their keys from names="
            )
        for key in first:
            if outer := next((key[:n] for n in range(1, len(key)) if key[:n] in first), None):
                raise SchemaError(f"{key_name(outer)} holds a value, so it cannot also hold {key_name(key)}")
        chosen = {key: fields.get(key) or _inferred(value) for key, value in first.items()}
        self._meanings = {key: _meaning(first[key]) for key in first if isinstance(chosen[key], Array | Ragged)}
        self.encoders = {key: _encoder(field, self._meanings.get(key)) for key, field in chosen.items()}
        self._images = {key: field for key, field in chosen.items() if isinstance(field, Image)}
        self._coordinates = [
            key
            for key, field in chosen.items()
            if isinstance(field, Boxes) or family_of(self._meanings.get(key)) in COORDINATES
        ]
        for encoder in self.encoders.values():
            if isinstance(encoder, ImageEncoder):
                encoder.coordinates = self._coordinates
        check_length_keys(
            first, [key for key, own in self.encoders.items() if isinstance(own, RaggedEncoder | BoxesEncoder)]
        )

    def capture(self, sample: Mapping[Key, object], keys: Iterable[Key] | None = None) -> dict[Key, Any]:
        """Checks and copies a sample's values. Call it before the next sample is made."""
        if sample.keys() != self.encoders.keys():
            missing = [key for key in self.encoders if key not in sample]
            extra = [key for key in sample if key not in self.encoders]
            found = f"lacks {key_names(missing)}" if missing else f"has the new key {key_names(extra)}"
            raise SchemaError(f"it {found}. Every sample needs the keys of the first")
        values = {}
        for key in self.encoders if keys is None else keys:
            value = sample[key]
            try:
                values[key] = self.encoders[key].capture(value.value if isinstance(value, Typed) else value)
            except (ValueError, TypeError, OSError) as error:
                raise SchemaError(f"{key_name(key)}: {error}") from error
            if meaning := self._meanings.get(key):
                common_meaning(key, {"in the first sample": meaning, "in this one": _meaning(value)})
        for key in self._coordinates:
            if key in values and self._images and hasattr(sample[key], "canvas_size"):
                self._check_canvas(key, sample[key], values)
        return values

    def _check_canvas(self, key: Key, coordinates: Any, values: Mapping[Key, object]) -> None:
        """Refuses torchvision's boxes or keypoints if their canvas shows that EXIF turns the photo away from them."""
        image = max(self._images, key=lambda other: shared_depth(other, key))
        file, exif, canvas = values.get(image), self._images[image].exif, tuple(coordinates.canvas_size)
        if not (isinstance(file, File) and file.is_jpeg):  # Other files may have to be decoded to find their EXIF.
            return
        with contextlib.suppress(FormatError):  # `encode` reports that.
            height, width = imagefile.upright_size(file.data, exif)
            if canvas != (height, width) and canvas == imagefile.upright_size(file.data, not exif):
                raise SchemaError(
                    f"{key_name(key)} has a canvas of {width}x{height}, but with exif={exif} {key_name(image)} is "
                    f"{height}x{width}, so they do not line up. Declare that as fields.Image(exif={not exif})"
                )

    def encode(self, samples: Sequence[tuple[int, dict[Key, Any]]]) -> Block:
        """The slow half, for any thread. `samples` are numbered, and captured."""
        columns, sizes = {}, {}
        for key, encoder in self.encoders.items():
            if not isinstance(encoder, ImageEncoder | MaskEncoder):
                columns[key] = layout.plain_column(encoder.spec, [values[key] for _, values in samples])
                continue
            images = []
            for row, values in samples:
                try:
                    images.append(encoder.encode(values[key], verify=True))
                except ValueError as error:
                    raise SchemaError(f"sample {row}: {key_name(key)}: {error}") from error
            columns[key], sizes[key] = layout.image_column(images), {(image.height, image.width) for image in images}
        return Block(layout.record_batch(columns), sizes)

    def cells(self, key: Key, captured: Sequence[Any]) -> Cells:
        """One key's captured values, for reading at once."""
        encoder = self.encoders[key]
        if isinstance(encoder, ImageEncoder | MaskEncoder):
            try:
                return image_cells([encoder.encode(value, verify=False) for value in captured])
            except SchemaError as error:
                raise SchemaError(f"{key_name(key)}: {error}") from error
        spec = encoder.spec
        if spec.is_object:
            return parsed_cells(spec, captured)
        if spec.is_padded:
            return ragged_cells(captured, spec.nbytes)
        return array_cells(np.frombuffer(b"".join(captured), np.uint8).reshape(len(captured), spec.nbytes))


def _inferred(value: Any) -> Field:
    if isinstance(value, Typed):
        return field_of(value.spec)
    if isinstance(value, list | tuple) and value and is_image(value[0]):
        return Image()  # It refuses the list, and says what to do.
    match torchvision_type(value):
        case "Mask":
            return Mask()
        case "BoundingBoxes":
            return Boxes()
        case "Image" if value.dtype in IMAGE_DTYPES and value.ndim == 3:
            return Image(channels=len(value))
    return Text() if isinstance(value, str) else Image() if is_image(value) else Array()


def _meaning(value: object) -> str | None:
    return value.spec.meaning if isinstance(value, Typed) else meaning_of(value)


def _encoder(field: Field, meaning: str | None) -> Encoder:
    match field:
        case Array():
            return ArrayEncoder(field, meaning)
        case Ragged():
            return RaggedEncoder(field, meaning)
        case Boxes():
            return BoxesEncoder(field)
        case Image():
            return ImageEncoder(field)
        case Mask():
            return MaskEncoder(field)
    return ObjectEncoder(TEXT if isinstance(field, Text) else BYTES if isinstance(field, Bytes) else JSON)
