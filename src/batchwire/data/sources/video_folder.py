"""The source for a folder of video files, with a subfolder for each class or with none."""

from collections.abc import Mapping
from pathlib import Path

from batchwire.codecs.video import SUFFIXES, VideoFile
from batchwire.data.sources.class_folders import ClassFolders, FileKind
from batchwire.fields.base import Field
from batchwire.fields.video import VIDEO, Video
from batchwire.native.refs import Refs, object_refs
from batchwire.schema import Key

VIDEO_KEY = ("video",)

_VIDEO_FILES = FileKind(
    "videos",
    SUFFIXES,
    (".mpg", ".mpeg", ".mts", ".m2ts", ".ogv", ".wmv"),
    "left out {count} videos whose container is not read, such as {example}. Convert them to MP4.",
)


class VideoFolderSource(ClassFolders):
    """A row has a `"video"` and, if there are subfolders, a `"label"`. A file is not opened until its row is read."""

    def __init__(self, root: Path, fields: Mapping[Key, Field], classes: list[str] | None) -> None:
        super().__init__(root, {VIDEO_KEY: VIDEO}, _VIDEO_FILES, classes)
        if len(self) and fields not in ({}, {VIDEO_KEY: Video()}):
            raise TypeError("a folder of videos has fields of its own, so leave out fields=")

    def _file_refs(self, paths: list[Path]) -> Refs:
        return object_refs(VideoFile(path).checked() for path in paths)
