"""From flat samples to Arrow rows, with errors that name the sample and the key."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from batchwire.data import layout
from batchwire.data.array_field import Array, ArrayEncoder
from batchwire.data.image_field import Image, ImageEncoder, is_image
from batchwire.errors import SchemaError
from batchwire.schema import Key, Size, Spec, key_name, key_names

Field: TypeAlias = Array | Image


class Captured(NamedTuple):
    """A sample that has been checked and copied, but not yet encoded."""

    row: int
    values: list[Any]

    @property
    def nbytes(self) -> int:
        return sum(len(value if isinstance(value, bytes) else value.data) for value in self.values)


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
        self._encoders: dict[Key, ArrayEncoder | ImageEncoder] = {}
        for key, value in first.items():
            field = fields.get(key) or (Image() if is_image(value) else Array())
            self._encoders[key] = ImageEncoder(field) if isinstance(field, Image) else ArrayEncoder(field)
        self._extents: dict[Key, Sequence[Size]] = {}
        self._lock = threading.Lock()

    def capture(self, row: int, sample: Mapping[Key, object]) -> Captured:
        """Called for each sample in order, before the next one is made."""
        if sample.keys() != self._encoders.keys():
            missing = [key for key in self._encoders if key not in sample]
            extra = [key for key in sample if key not in self._encoders]
            found = f"lacks {key_names(missing)}" if missing else f"has the new key {key_names(extra)}"
            raise SchemaError(f"sample {row} {found}. Every sample needs the keys of the first")
        values = []
        for key, encoder in self._encoders.items():
            try:
                values.append(encoder.capture(sample[key]))
            except (ValueError, TypeError, OSError) as error:
                raise _refusal(row, key, error) from error
        return Captured(row, values)

    def encode(self, samples: Sequence[Captured]) -> pa.RecordBatch:
        """Called from any thread."""
        columns = {}
        for index, (key, encoder) in enumerate(self._encoders.items()):
            if isinstance(encoder, ArrayEncoder):
                columns[key] = layout.array_column(encoder.spec, [sample.values[index] for sample in samples])
                continue
            images = []
            for sample in samples:
                try:
                    images.append(encoder.encode(sample.values[index]))
                except ValueError as error:
                    raise _refusal(sample.row, key, error) from error
            columns[key] = layout.image_column(images)
            with self._lock:
                sizes = [*self._extents.get(key, ()), *((image.height, image.width) for image in images)]
                self._extents[key] = Spec.of_images(encoder.channels, sizes).extent or sizes[:1]
        return layout.record_batch(columns)

    def specs(self) -> dict[Key, Spec]:
        """The specs that cover all that was encoded."""
        return {
            key: encoder.spec
            if isinstance(encoder, ArrayEncoder)
            else Spec.of_images(encoder.channels, self._extents[key])
            for key, encoder in self._encoders.items()
        }


def _refusal(row: int, key: Key, error: Exception) -> SchemaError:
    return SchemaError(f"sample {row}, {key_name(key)}: {error}")
