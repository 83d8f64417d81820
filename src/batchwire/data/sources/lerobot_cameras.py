"""A LeRobot camera as an image key, whose refs name frames of its videos."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from batchwire.codecs.video import VideoFile, frame_refs
from batchwire.data.source import spread_rows
from batchwire.data.sources.lerobot_metadata import Episode
from batchwire.errors import DamagedImageError, FormatError
from batchwire.native.refs import Refs
from batchwire.schema import Spec, quote

_FILES_TO_TRY = 16


class Camera:
    """Finds a row's frame by whole numbers. LeRobot's own float32 times are too coarse in long files."""

    def __init__(self, root: Path, name: str, episodes: Sequence[Episode], fps: float) -> None:
        self._root, self._name, self._episodes, self._fps = root, name, episodes, fps
        paths = [episode.footage[name].path for episode in episodes]
        present = {path for path in set(paths) if os.path.isfile(root / path)}  # noqa: PTH113  Also for a long name.
        self.is_missing = np.array([path not in present for path in paths])
        """For each episode, whether its file is not there."""
        self.spec = Spec.of_images(3).sized(self._first_size())

    def _first_size(self) -> tuple[int, int]:
        """The size of the first video that can be read. The shape in `info.json` is not always right."""
        present, errors = np.flatnonzero(~self.is_missing), []
        for place in present[spread_rows(len(present), _FILES_TO_TRY)].tolist() or [0]:
            try:
                return self._video(place).index.size
            except FormatError as error:
                errors.append(error.at(f"episode {self._episodes[place].number}", key=(self._name,)))
        raise errors[0]

    def _video(self, place: int) -> VideoFile:
        path = self._root / self._episodes[place].footage[self._name].path
        if self.is_missing[place]:
            raise DamagedImageError(
                f"{quote(path)} is missing. Fetch it, or leave out the camera with keys=, or its episodes with "
                'on_error="skip"'
            )
        return VideoFile(path)

    def refs(self, places: np.ndarray, frames: np.ndarray) -> Refs:
        """`places` are those of the rows' episodes in the list, and `frames` count from each episode's start."""
        found = {place: self._footage(place) for place in dict.fromkeys(places.tolist())}
        videos, numbers = [], []
        for place, frame in zip(places.tolist(), frames.tolist(), strict=True):
            video, span = found[place]
            needed = max(self._episodes[place].length, frame + 1)
            if len(span) < needed:
                raise FormatError(f"{video.name} has {len(span)} frames of this episode, which needs {needed}")
            videos.append(video)
            numbers.append(span[frame])
        return frame_refs(videos, np.array(numbers, np.int64))

    def _footage(self, place: int) -> tuple[VideoFile, range]:
        """An episode's video, and the numbers of its frames in that."""
        video, seconds = self._video(place), self._episodes[place].footage[self._name].seconds
        if video.index.size != self.spec.size:
            sizes = "{}x{} pixels, but the camera's first video has {}x{}".format(*video.index.size, *self.spec.size)
            raise FormatError(f"{video.name} has {sizes}")
        if seconds is None:
            return video, range(len(video))
        early = 0.5 / self._fps  # The times in the metadata are sums of floats.
        return video, range(*video.index.times.searchsorted([second - early for second in seconds]).tolist())
