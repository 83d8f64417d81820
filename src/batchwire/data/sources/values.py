"""Columns whose rows become Python values, one at a time."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path

from batchwire.codecs.audio_files import probe
from batchwire.codecs.video import VideoFile
from batchwire.data.sources.columns import NO_ROWS, Column
from batchwire.data.sources.options import Options
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.audio import Audio
from batchwire.fields.base import Field
from batchwire.fields.encoder import SampleEncoder
from batchwire.fields.image import Image
from batchwire.fields.json import JSON
from batchwire.fields.table import layout_of
from batchwire.fields.text import TEXT
from batchwire.fields.video import Video
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, key_name, quote

_ROWS_TO_TRY = 100


def encoded_column(
    key: Key, field: Field, value: Callable[[int], object], length: int, options: Options, missing: Ints = NO_ROWS
) -> Column:
    """A column of values as the writer would store them in this field. The first that it takes fixes the spec."""
    if not options.exif:
        field = field.without_exif()
    if isinstance(field, Video):
        value = _in_place(value)
    elif isinstance(field, Audio):
        value = functools.partial(_sound_file, value)
    absent = set(missing.tolist())
    refusals = []
    for row in itertools.islice((row for row in range(length) if row not in absent), _ROWS_TO_TRY):
        encoder = SampleEncoder({key: None}, {key: field})
        try:
            encoder.encoders[key].capture(value(row))
            break
        except (ValueError, TypeError, OSError) as error:
            refusals.append(SchemaError(str(error)).at(sample=row, key=key))
    else:
        if refusals:
            raise refusals[0]
        raise SchemaError(f"{key_name(key)} has no value in any row. Leave it out with keys=")
    # The encoder sees no other column.
    encoder.encoders[key].coordinates = [name for name, other in options.fields.items() if other.holds_coordinates]

    def refs(rows: Ints) -> Refs:
        return encoder.refs(key, [encoder.capture({key: value(row)})[key] for row in rows.tolist()])

    return Column(encoder.specs[key], refs, missing, value if field == Image() else None)


def _in_place(value: Callable[[int], object]) -> Callable[[int], object]:
    """Leaves videos in their files, of which a sample needs little. The field would read a path's file whole."""

    def video(row: int) -> object:
        found = value(row)
        return VideoFile(found.absolute()) if isinstance(found, Path) else found

    return video


def _sound_file(value: Callable[[int], object], row: int) -> object:
    """Leaves sound in its file too. Damage that is found here, and not by the field, stays a `FormatError`."""
    found = value(row)
    if not isinstance(found, Path):
        return probe(found) if isinstance(found, bytes) else found
    try:
        return probe(found.absolute())
    except FormatError as error:
        raise error.at(quote(found)) from error


def parse_text(data: bytes) -> str:
    return str(layout_of(TEXT).refs_of_stored([data]).table[0])


def parse_json(data: bytes | str) -> object:
    return layout_of(JSON).refs_of_stored([data.encode() if isinstance(data, str) else data]).table[0]
