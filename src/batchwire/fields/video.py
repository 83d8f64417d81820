"""The `Video` field, for video files that are kept as they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from batchwire.codecs.video import SUFFIXES, VideoFile
from batchwire.errors import SchemaError
from batchwire.fields.layouts.videos import VideoLayout
from batchwire.fields.objects import ObjectField
from batchwire.schema import Key, Spec

VIDEO = Spec("video", torch.uint8, ())


@dataclass(frozen=True)
class Video(ObjectField):
    """A video file of any length, as a `pathlib.Path` or its bytes. It needs the `media` extra.

    The file is stored as it is. In a loader, `RandomClip` or `UniformTemporalSubsample` picks frames and decodes just
    those. Elsewhere a value is an object that decodes on request: `len(video)` counts its frames, `video[3]` and
    `video[::2]` are uint8 tensors `[3, H, W]` and `[T, 3, H, W]`, and `video.times` has each frame's second.

    >>> Video()
    Video()
    """

    kind = "video"
    python_type = VideoFile
    is_plain = True

    @classmethod
    def layout(cls, spec: Spec) -> VideoLayout:
        return VideoLayout(spec)

    @classmethod
    def inferred(cls, value: Any) -> Self | None:
        is_video = isinstance(value, VideoFile) or (isinstance(value, Path) and value.suffix.lower() in SUFFIXES)
        return cls() if is_video else None

    def capture(self, value: object, spec: Spec | None) -> tuple[VideoFile, Spec]:
        if isinstance(value, VideoFile):
            return value, VIDEO
        if isinstance(value, Path):
            return VideoFile(value.absolute()).in_memory(), VIDEO
        if isinstance(value, bytes | bytearray | memoryview):
            return VideoFile(bytes(value)), VIDEO
        raise SchemaError(
            f"a video is a pathlib.Path or a file's bytes, not {type(value).__name__}. "
            "An array of frames needs no field: name it in a stage's keys="
        )

    def encode(
        self, captured: Sequence[VideoFile], spec: Spec, verify: bool, coordinates: Sequence[Key]
    ) -> Sequence[VideoFile]:
        """Indexing refuses what is truncated or is no video."""
        return [video.checked() for video in captured]

    def expected_bytes(self, captured: VideoFile, spec: Spec) -> int:
        return captured.nbytes
