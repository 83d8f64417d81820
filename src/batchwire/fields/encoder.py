"""Holds the values of each key to one spec, and turns them into Arrow columns or refs."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from batchwire.errors import FormatError, SchemaError
from batchwire.fields import detections
from batchwire.fields.base import Field
from batchwire.fields.image import Image
from batchwire.fields.meaning import COORDINATES, PER_OBJECT, common_meaning, family_of, meaning_of
from batchwire.fields.padded import PaddedField
from batchwire.fields.table import inferred_field
from batchwire.native.refs import Refs, Typed
from batchwire.pixels.moves import Move
from batchwire.schema import (
    Key,
    KeyLike,
    Spec,
    as_key,
    check_length_keys,
    key_name,
    key_names,
    nested_in_value,
    shared_depth,
)

MOST_SAMPLES_AHEAD = 100
"""How many later samples `settled_encoder` may look at."""


def declared(fields: Mapping[KeyLike, Field] | None) -> dict[Key, Field]:
    """Checks a `fields=` argument, and makes its keys tuples."""
    checked = {as_key(key): field for key, field in (fields or {}).items()}
    for key, field in checked.items():
        if not isinstance(field, Field):
            raise TypeError(f"fields[{key_name(key)}] must be such as fields.Array() or fields.Image(), not {field!r}")
    return checked


def whole_keys(fields: Mapping[Key, Field]) -> set[Key]:
    """The keys under which a dict is one value, not more keys."""
    return {key for key, field in fields.items() if field.takes_dicts}


class Encoder:
    """Encodes one key's values with a field. The first value that the field takes settles the spec."""

    def __init__(self, field: Field, meaning: str | None = None) -> None:
        self.field, self.meaning = field, meaning if field.takes_meaning else None
        self.coordinates: Sequence[Key] = ()
        """The sample's keys that count in pixels and cannot follow their image, such as rotated boxes."""
        self._spec: Spec | None = None

    @property
    def spec(self) -> Spec:
        assert self._spec is not None
        return self._spec

    def capture(self, value: object) -> Any:
        """Checks and copies a value, which its maker may then reuse."""
        captured, spec = self.field.capture(value, self._spec)
        if self._spec is None:
            self._spec = replace(spec, meaning=self.meaning)
        return captured

    def encode(self, captured: Sequence[Any], verify: bool) -> Sequence[Any]:
        """Turns captured values into stored ones, in any thread. `verify` checks even what is stored as it came."""
        return self.field.encode(captured, self.spec, verify, self.coordinates)


class SampleEncoder:
    """Encodes flat samples. The first fixes the keys, their order, and the fields that were not declared."""

    def __init__(self, first: Mapping[Key, object], fields: Mapping[Key, Field]) -> None:
        unknown = [key for key in fields if key not in first]
        if unknown:
            raise SchemaError(
                f"fields= names {key_names(unknown)}, but the samples' keys are {key_names(first)}. "
                "Tuples get their keys from names="
            )
        nested = nested_in_value(first)
        if nested is not None:
            raise SchemaError(f"{key_name(nested[0])} holds a value, so it cannot also hold {key_name(nested[1])}")
        self.encoders = {
            key: Encoder(fields.get(key) or inferred_field(value), _meaning(value)) for key, value in first.items()
        }
        self._fields = {key: encoder.field for key, encoder in self.encoders.items()}
        self._images = {key: field for key, field in self._fields.items() if isinstance(field, Image)}
        self._leaders = {
            key: self._nearest_image(key) for key, field in self._fields.items() if field.follows_image and self._images
        }
        self._coordinates = [
            key
            for key, encoder in self.encoders.items()
            if encoder.field.holds_coordinates or family_of(encoder.meaning) in COORDINATES
        ]
        for encoder in self.encoders.values():
            encoder.coordinates = [key for key in self._coordinates if key not in self._leaders]
        check_length_keys(first, [key for key, field in self._fields.items() if isinstance(field, PaddedField)])

    @property
    def specs(self) -> dict[Key, Spec]:
        """The spec of each key, once a sample has been captured."""
        return {key: encoder.spec for key, encoder in self.encoders.items()}

    def capture(self, sample: Mapping[Key, object], keys: Iterable[Key] | None = None) -> dict[Key, Any]:
        """Checks and copies a sample's values. Call it before the next sample is made."""
        if sample.keys() != self.encoders.keys():
            sample = detections.completed(sample, self._fields)
        if sample.keys() != self.encoders.keys():
            missing = [key for key in self.encoders if key not in sample]
            extra = [key for key in sample if key not in self.encoders]
            found = f"lacks {key_names(missing)}" if missing else f"has the new key {key_names(extra)}"
            raise SchemaError(f"it {found}. Every sample needs the keys of the first")
        values = {key: self._captured(key, sample[key]) for key in (self.encoders if keys is None else keys)}
        for key in self._coordinates:
            if key in values and self._images and hasattr(sample[key], "canvas_size"):
                self._check_canvas(key, sample[key], values)
        for key, image in self._leaders.items():
            has_no_size = isinstance(sample[key], list) and not sample[key]  # Masks then take that of their image.
            if key in values and (self._images[image].max_side or has_no_size):
                picture = values[image] if image in values else self._captured(image, sample[image])
                values[key] = self._fitted(key, values[key], image, picture, has_no_size)
        return values

    def _captured(self, key: Key, value: object) -> Any:
        encoder = self.encoders[key]
        try:  # `_about` would slow every value down.
            captured = encoder.capture(value.value if isinstance(value, Typed) else value)
        except (ValueError, TypeError, OSError) as error:
            raise SchemaError(str(error)).at(key=key) from error
        if encoder.meaning:
            common_meaning(key, {"in the first sample": encoder.meaning, "in this one": _meaning(value)})
        return captured

    def _fitted(self, key: Key, captured: Any, image: Key, picture: Any, always: bool) -> Any:
        """A captured value that follows an image, at the size at which that image is stored."""
        with _about(image):
            given, stored = self._images[image].sizes(picture)
        if given == stored and not always:
            return captured
        with _about(key):
            return self._fields[key].followed(captured, self.encoders[key].spec, Move.resizing(given, stored))

    def _nearest_image(self, key: Key) -> Key:
        return max(self._images, key=lambda image: shared_depth(image, key))

    def _check_canvas(self, key: Key, coordinates: Any, values: Mapping[Key, Any]) -> None:
        image = self._nearest_image(key)
        if image in values:
            self._images[image].check_canvas(image, values[image], key, tuple(coordinates.canvas_size))

    def expected_bytes(self, values: Mapping[Key, Any]) -> int:
        """The bytes that a captured sample will take once it is encoded."""
        total = 0
        for key, value in values.items():
            encoder = self.encoders[key]
            total += len(value) if isinstance(value, bytes) else encoder.field.expected_bytes(value, encoder.spec)
        return total

    def columns(self, samples: Sequence[Mapping[Key, Any]]) -> dict[Key, pa.Array]:
        """Encodes captured samples for a packed dataset. Any thread may do this."""
        columns = {}
        for key, encoder in self.encoders.items():
            with _about(key):
                stored = encoder.encode([values[key] for values in samples], verify=True)
            columns[key] = encoder.field.layout(encoder.spec).column(stored)
        return columns

    def refs(self, key: Key, captured: Sequence[Any]) -> Refs:
        """Encodes one key's captured values, to be read at once."""
        encoder = self.encoders[key]
        try:
            stored = encoder.encode(captured, verify=False)
        except SchemaError as error:
            raise SchemaError(str(error)).at(key=key) from error
        return encoder.field.layout(encoder.spec).refs_of_stored(stored)


def settled_encoder(
    first: Mapping[Key, object], later: Iterable[Mapping[Key, object]], fields: Mapping[Key, Field]
) -> SampleEncoder:
    """An encoder whose specs are settled, and which has taken the first sample.

    `later` samples are read only as far as is needed to learn which keys have an item for each object.
    """
    encoder = _encoder_of_objects(first, later, fields) if detections.needs_later_samples(first, fields) else None
    encoder = encoder or SampleEncoder(first, fields)
    encoder.capture(first)
    return encoder


def _encoder_of_objects(
    first: Mapping[Key, object], later: Iterable[Mapping[Key, object]], fields: Mapping[Key, Field]
) -> SampleEncoder | None:
    """Looks for two samples with different numbers of objects, and settles an encoder on one that has some."""
    for sample in itertools.islice(later, MOST_SAMPLES_AHEAD):
        other, model = (sample, first) if detections.has_objects(first, fields) else (first, sample)
        found = detections.per_object_fields(model, other, fields)
        if found is not None:
            with contextlib.suppress(SchemaError, FormatError):  # A faulty sample is refused in its turn.
                encoder = SampleEncoder(model, {**found, **fields})
                for ragged in (encoder.encoders[key] for key, field in found.items() if field.takes_meaning):
                    ragged.meaning = ragged.meaning or PER_OBJECT
                encoder.capture(model)
                return encoder
    return None


@contextlib.contextmanager
def _about(key: Key) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SchemaError(str(error)).at(key=key) from error


def _meaning(value: object) -> str | None:
    return value.spec.meaning if isinstance(value, Typed) else meaning_of(value)
