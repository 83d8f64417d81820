"""Folders whose files are listed in a table, as in Hugging Face's `imagefolder`, `audiofolder` and `videofolder`."""

import os
from pathlib import Path

from batchwire.codecs import audio_files, video
from batchwire.data.sources.files import map_file, naming_file
from batchwire.data.sources.folder_hints import METADATA
from batchwire.data.sources.options import Options
from batchwire.data.sources.tables import TABLE_DAMAGE, HeldTable, read_file
from batchwire.fields.audio import Audio
from batchwire.fields.base import Field
from batchwire.fields.image import Image
from batchwire.fields.video import Video
from batchwire.schema import Key

_FILE = "file_name"


def listed_files(folder: Path, options: Options) -> HeldTable | None:
    """The rows of the folder's metadata, if it has any.

    `file_name` becomes "image", "audio" or "video", as its first file is named, and `x_file_name` becomes "x".
    A table without labels is passed over where there are several subfolders, since those may be the classes.
    """
    path = next((folder / name for name in METADATA if (folder / name).is_file()), None)
    if path is None or _FILE.encode() not in path.read_bytes():
        return None
    with naming_file(path, *TABLE_DAMAGE):
        table, doubts = read_file(path, map_file(path), options._replace(keys=None))
        columns = [name for name in table.column_names if name == _FILE or name.endswith(f"_{_FILE}")]
        if not columns or ("label" not in table.column_names and _count_subfolders(folder) > 1):
            return None
        names, fields = {}, dict[Key, Field]()
        for column in columns:
            name, field = _kind_of(str(table[column][0]) if len(table) else "")
            if ("image",) in options.fields:  # Any files may be declared under that key, such as for their bytes.
                name = "image"
            names[column] = column.removesuffix(_FILE).removesuffix("_") or name
            if options.keys is None or (names[column],) in options.keys:
                fields[names[column],] = field
        source = HeldTable(table.rename_columns(names), options._replace(fields={**fields, **options.fields}), folder)
    source.doubts += [doubt for doubt in doubts if doubt.key is None or doubt.key in source.specs]
    return source


def _kind_of(file: str) -> tuple[str, Field]:
    """The usual key and the field for a file of this name."""
    if file.lower().endswith(audio_files.SUFFIXES):
        return "audio", Audio()
    return ("video", Video()) if file.lower().endswith(video.SUFFIXES) else ("image", Image())


def _count_subfolders(folder: Path) -> int:
    with os.scandir(folder) as entries:
        return sum(entry.is_dir() and not entry.name.startswith(".") for entry in entries)
