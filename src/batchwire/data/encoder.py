"""From flat samples to checked values, and from those to Arrow rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from batchwire.data import layout
from batchwire.data.array_field import Array, ArrayEncoder
from batchwire.data.image_field import Image, ImageEncoder, is_image
from batchwire.data.text_field import Text, TextEncoder
from batchwire.errors import SchemaError
from batchwire.schema import Key, KeyLike, Size, as_key, key_name, key_names

Field: TypeAlias = Array | Image | Text


def declared(fields: Mapping[KeyLike, Field] | None) -> dict[Key, Field]:
    """A `fields=` argument, checked."""
    checked = {as_key(key): field for key, field in (fields or {}).items()}
    for key, field in checked.items():
        if not isinstance(field, Field):
            raise TypeError(f"fields[{key_name(key)}] must be such as fields.Array() or fields.Image(), not {field!r}")
    return checked


class Block(NamedTuple):
    rows: pa.RecordBatch
    sizes: dict[Key, set[Size]]
    """The sizes of each image key."""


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
        self.encoders = {key: _encoder(fields.get(key) or _inferred(value)) for key, value in first.items()}

    def capture(self, sample: Mapping[Key, object], keys: Iterable[Key] | None = None) -> dict[Key, Any]:
        """Checks and copies a sample's values. Call it before the next sample is made."""
        if sample.keys() != self.encoders.keys():
            missing = [key for key in self.encoders if key not in sample]
            extra = [key for key in sample if key not in self.encoders]
            found = f"lacks {key_names(missing)}" if missing else f"has the new key {key_names(extra)}"
            raise SchemaError(f"it {found}. Every sample needs the keys of the first")
        values = {}
        for key in self.encoders if keys is None else keys:
            try:
                values[key] = self.encoders[key].capture(sample[key])
            except (ValueError, TypeError, OSError) as error:
                raise SchemaError(f"{key_name(key)}: {error}") from error
        return values

    def encode(self, samples: Sequence[tuple[int, dict[Key, Any]]]) -> Block:
        """The slow half, for any thread. `samples` are numbered, and captured."""
        columns, sizes = {}, {}
        for key, encoder in self.encoders.items():
            if not isinstance(encoder, ImageEncoder):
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


def _inferred(value: object) -> Field:
    return Text() if isinstance(value, str) else Image() if is_image(value) else Array()


def _encoder(field: Field) -> ArrayEncoder | ImageEncoder | TextEncoder:
    if isinstance(field, Text):
        return TextEncoder()
    return ImageEncoder(field) if isinstance(field, Image) else ArrayEncoder(field)
