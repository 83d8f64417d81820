"""Stages that pick a clip from a video."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from batchwire.stages.base import Keys, Stage


class FrameChoice(Stage, ABC):
    """The family of stages that turn each `Video` key into a clip, by choosing the numbers of its frames."""

    count: int
    """The frames in a clip."""
    pads: ClassVar[bool] = False
    """Whether numbers may lie past a video's end. Its last frame stands in for those, and a key marks them."""

    @abstractmethod
    def numbers(self, lengths: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """The frames to take, `[n, count]`, from each video's number of frames and one uniform draw for it."""


class RandomClip(FrameChoice):
    """Picks a clip from a random place in a video, as a uint8 `[T, 3, H, W]` that image stages then take.

    A video that is too short gives its frames from the first on, and then its last again. `k + "_is_pad"` is True for
    those repeats of key `k`. A sample's videos share the draw, so those of one length stay in step.

    Args:
        num_frames: The frames in a clip.
        stride: The distance between them, in frames of the video.
        keys: The videos to apply to. By default, all.

    >>> RandomClip(16, stride=4)
    RandomClip(num_frames=16, stride=4)
    """

    random = True
    pads = True

    def __init__(self, num_frames: int, stride: int = 1, *, keys: Keys = None) -> None:
        self.count = self._check.integer("num_frames", num_frames, least=1)
        self._stride = self._check.integer("stride", stride, least=1)
        super().__init__(keys, num_frames=num_frames, stride=stride)

    def numbers(self, lengths: np.ndarray, draws: np.ndarray) -> np.ndarray:
        steps = self._stride * np.arange(self.count)
        firsts = (draws * np.maximum(lengths - steps[-1], 1)).astype(np.int64)
        return np.asarray(firsts[:, None] + steps)


class UniformTemporalSubsample(FrameChoice):
    """Picks evenly spaced frames from a video's first to its last, as a uint8 `[T, 3, H, W]` that image stages take.

    As in torchvision, places are rounded down, so a video with fewer frames repeats some.

    Args:
        num_samples: The frames in a clip.
        keys: The videos to apply to. By default, all.

    >>> UniformTemporalSubsample(8)
    UniformTemporalSubsample(num_samples=8)
    """

    def __init__(self, num_samples: int, *, keys: Keys = None) -> None:
        self.count = self._check.integer("num_samples", num_samples, least=1)
        super().__init__(keys, num_samples=num_samples)

    def numbers(self, lengths: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return np.outer(lengths - 1, np.arange(self.count)) // max(self.count - 1, 1)
