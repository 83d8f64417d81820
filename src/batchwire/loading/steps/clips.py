"""Steps that turn a video into the refs of a clip's frames. A render step then decodes those."""

from dataclasses import dataclass

import numpy as np

from batchwire.codecs.video import frame_refs
from batchwire.loading.steps.base import Chunk, Placed
from batchwire.native.refs import array_refs
from batchwire.rng import uniforms
from batchwire.schema import Key, Spec, key_name
from batchwire.stages.clips import FrameChoice


@dataclass(frozen=True)
class PickFrames:
    """Replaces each video by a clip, and notes how many of the clip's frames lie inside the video."""

    key: Key
    placed: Placed[FrameChoice]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        stage, videos = self.placed.stage, chunk.refs[self.key].table.tolist()
        lengths = np.array([len(video) for video in videos], np.int64)
        draws = uniforms(self.placed.rng_key(chunk.seed, chunk.epoch), chunk.positions, 1)[:, 0]
        numbers, last = stage.numbers(lengths, draws), lengths[:, None] - 1
        chunk.refs[self.key] = frame_refs(videos, np.minimum(numbers, last))
        chunk.sizes[self.placed.label, self.key] = (numbers <= last).sum(1)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {self.placed.stage.name}"


@dataclass(frozen=True)
class MarkPads:
    """Says which of a clip's frames only repeat the last, from what the stage with this label noted."""

    key: Key
    clip: Key
    label: str
    result: Spec

    def run(self, chunk: Chunk) -> None:
        chunk.refs[self.key] = array_refs(np.arange(self.result.dims[0]) >= chunk.sizes[self.label, self.clip][:, None])

    def __str__(self) -> str:
        return f"{key_name(self.clip)}: mark pads"
