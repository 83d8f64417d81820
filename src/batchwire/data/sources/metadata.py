"""Image folders whose rows are listed in a table, as Hugging Face's `imagefolder` has them."""

import os
from pathlib import Path

from batchwire.codecs.audio_files import SUFFIXES
from batchwire.data.sources.files import map_file, naming_file
from batchwire.data.sources.folder_hints import METADATA
from batchwire.data.sources.options import Options
from batchwire.data.sources.tables import TABLE_DAMAGE, HeldTable, read_file
from batchwire.fields.audio import Audio
from batchwire.fields.base import Field
from batchwire.fields.image import Image
from batchwire.schema import Key, is_under

_FILE = "file_name"


def listed_images(folder: Path, options: Options) -> HeldTable | None:
    """The rows of the folder's metadata, if it has any. `file_name` becomes "image", and `x_file_name` becomes "x".

    A column whose first file is named like sound is audio, and `file_name` then becomes "audio".

    A table without labels is passed over where there are several subfolders, since those may be the classes.
    """
    path = next((folder / name for name in METADATA if (folder / name).is_file()), None)
    if path is None or _FILE.encode() not in path.read_bytes():
        return None
    with naming_file(path, *TABLE_DAMAGE):
        table, doubts = read_file(path, map_file(path), options._replace(keys=None))
        listing = [name for name in table.column_names if name == _FILE or name.endswith(f"_{_FILE}")]
        sounds = [name for name in listing if len(table) and str(table[name][0]).lower().endswith(SUFFIXES)]
        is_audio = _FILE in sounds and ("image",) not in options.fields  # That may be declared as `Bytes()`.
        images = {
            name: name.removesuffix(_FILE).removesuffix("_") or ("audio" if is_audio else "image") for name in listing
        }
        if not images or ("label" not in table.column_names and _count_subfolders(folder) > 1):
            return None
        fields: dict[Key, Field] = {
            (name,): Audio() if column in sounds else Image()
            for column, name in images.items()
            if any(is_under((name,), key) for key in options.keys or [()])
        }
        fields |= options.fields
        source = HeldTable(table.rename_columns(images), options._replace(fields=fields), folder)
    source.doubts += [doubt for doubt in doubts if doubt.key is None or doubt.key in source.specs]
    return source


def _count_subfolders(folder: Path) -> int:
    with os.scandir(folder) as entries:
        return sum(entry.is_dir() and not entry.name.startswith(".") for entry in entries)
