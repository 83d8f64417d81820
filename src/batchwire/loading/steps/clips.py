"""Steps that turn a video into the refs of a clip's frames. A render step then decodes those."""

from dataclasses import dataclass

import numpy as np

from batchwire.codecs.video import frame_refs
from batchwire.loading.steps.base import Chunk, Placed
from batchwire.native.refs import array_refs
from batchwire.rng import uniforms
from batchwire.schema import Key, Spec, key_name
from batchwire.stages.clips import FrameChoice


def _chosen(placed: Placed[FrameChoice], chunk: Chunk, video: Key) -> tuple[np.ndarray, np.ndarray]:
    """The numbers that the stage chooses, `[n, T]`, and that of each video's last frame, `[n, 1]`."""
    lengths = np.array([len(video) for video in chunk.refs[video].table], np.int64)
    draws = uniforms(placed.rng_key(chunk.seed, chunk.epoch), chunk.positions, 1)[:, 0]
    return placed.stage.numbers(lengths, draws), lengths[:, None] - 1


@dataclass(frozen=True)
class PickFrames:
    """Replaces each video by a clip."""

    key: Key
    placed: Placed[FrameChoice]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        numbers, last = _chosen(self.placed, chunk, self.key)
        chunk.refs[self.key] = frame_refs(chunk.refs[self.key].table.tolist(), np.minimum(numbers, last))

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {self.placed.stage.name}"


@dataclass(frozen=True)
class MarkPads:
    """Says which of a clip's frames will lie past the end of its video."""

    key: Key
    video: Key
    placed: Placed[FrameChoice]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        numbers, last = _chosen(self.placed, chunk, self.video)
        chunk.refs[self.key] = array_refs(numbers > last)

    def __str__(self) -> str:
        return f"{key_name(self.video)}: count frames"
