"""The source for a folder of sound files, with a subfolder for each class or with none."""

from collections.abc import Mapping
from pathlib import Path

from batchwire.codecs.audio_files import SUFFIXES, probe
from batchwire.data.sources.class_folders import ClassFolders, FileKind
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.audio import Audio
from batchwire.fields.base import Field
from batchwire.fields.table import layout_of
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec

AUDIO_KEY = ("audio",)

_AUDIO_FILES = FileKind(
    "sound files",
    SUFFIXES,
    (".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".au", ".wma", ".sph"),
    "left out {count} sound files whose format is not read, such as {example}. Convert them to WAV, FLAC or MP3.",
)
_FILES_TO_TRY = 100


class AudioFolderSource(ClassFolders):
    """A row has `"audio"` and, if there are subfolders, a `"label"`. The first file fixes what is not declared."""

    def __init__(self, root: Path, fields: Mapping[Key, Field], classes: list[str] | None) -> None:
        super().__init__(root, {}, _AUDIO_FILES, classes)
        field = fields.get(AUDIO_KEY, Audio())
        if fields.keys() - {AUDIO_KEY} or not isinstance(field, Audio):
            raise TypeError('of a folder of sound files, only the key "audio" can be declared, as a fields.Audio()')
        self._field = field
        if len(self):
            self.specs = {AUDIO_KEY: self._first_spec(), **self.specs}

    def _first_spec(self) -> Spec:
        refusals = []
        for row in range(min(len(self), _FILES_TO_TRY)):
            try:
                with self.naming(row):
                    return self._field.capture(probe(self._readable_path(row)), None)[1]
            except (FormatError, SchemaError) as error:
                refusals.append(error)
        raise refusals[0]

    def _file_refs(self, paths: list[Path]) -> Refs:
        spec = self.specs[AUDIO_KEY]
        return layout_of(spec).refs_of_stored([self._field.capture(probe(path), spec)[0] for path in paths])
