"""Columns whose rows become Python values, one at a time."""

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
        value = _in_place(value, VideoFile)
    elif isinstance(field, Audio):
        value = _in_place(value, _sound_file)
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


def _in_place(value: Callable[[int], object], of_path: Callable[[Path], object]) -> Callable[[int], object]:
    """Leaves videos and sound in their files, of which a sample needs little. A field would read each whole."""

    def file(row: int) -> object:
        found = value(row)
        return of_path(found.absolute()) if isinstance(found, Path) else found

    return file


def _sound_file(path: Path) -> object:
    try:
        return probe(path)
    except FormatError as error:
        raise error.at(quote(path)) from error


def parse_text(data: bytes) -> str:
    return str(layout_of(TEXT).refs_of_stored([data]).table[0])


def parse_json(data: bytes | str) -> object:
    return layout_of(JSON).refs_of_stored([data.encode() if isinstance(data, str) else data]).table[0]
