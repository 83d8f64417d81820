"""The object layout for videos, whose bytes are read where they lie."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from batchwire.codecs.video import VideoFile
from batchwire.fields.layouts.objects import ObjectLayout
from batchwire.fields.layouts.spans import ANY_LENGTH, spans
from batchwire.native.memory import bytes_at
from batchwire.native.refs import Refs, object_refs
from batchwire.schema import Spec


class VideoLayout(ObjectLayout):
    """A column has each file's bytes. A ref and a stored value are both a `VideoFile`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, pa.large_binary(), VideoFile, lambda videos: sum(video.nbytes for video in videos))

    def column(self, stored: Sequence[Any]) -> pa.Array:
        return super().column([video.in_memory().content for video in stored])

    def read(self, starts: Any, places: Any, rows: Any, owner: object) -> Refs:
        found = spans(starts, places, rows, 1, ANY_LENGTH).tolist()
        return object_refs(VideoFile(bytes_at(address, length).data, owner) for address, length in found)

    def refs_of_stored(self, stored: Iterable[Any]) -> Refs:
        return object_refs(stored)
