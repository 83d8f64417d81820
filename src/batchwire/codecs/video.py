"""The codec of a video's frames, and the videos that they are in.

A frame's ref leads to a few bytes: its number, and then its video's `locator`. So a frame of a file is still found
after its ref has been copied, or sent to another process. A video that is only bytes must be sent along.
"""

import contextlib
import functools
import io
import os
import uuid
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import pyarrow as pa
import torch

from batchwire.codecs.video_decoders import frame_pixels
from batchwire.codecs.video_index import Index, pyav, read_index
from batchwire.errors import DamagedImageError, FormatError, quote
from batchwire.native.memory import address_of, bytes_at
from batchwire.native.refs import IMAGE_REF, UPRIGHT, VIDEO, Refs

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv")

BYTES_AT_ONCE = 1 << 20  # Each frame then reuses the memory of the last. A decoder keeps its place between calls.

_INDEXES_KEPT = 1 << 15
_NUMBER_BYTES = 8


class VideoFile:
    """The value of a `Video` key: a video whose frames are decoded when they are asked for.

    `len(video)` counts the frames, `video[3]` is one as a uint8 `[3, H, W]` tensor, and `video[[3, 5]]` or
    `video[::2]` are several, `[T, 3, H, W]`. So is `video[video.times < 2]`.
    """

    def __init__(self, content: Path | bytes | memoryview, owner: object = None) -> None:
        """`content` is an absolute path or a file's bytes, which `owner` keeps alive or is the path of."""
        self.content, self._owner = content, owner

    @property
    def times(self) -> torch.Tensor:
        """The second at which each frame is shown, from the first frame on."""
        return torch.from_numpy(self.index.times.copy())

    @functools.cached_property
    def index(self) -> Index:
        with self._naming():
            if isinstance(self.content, Path):
                status = self.content.stat()
                return _index_of_file(self.content, status.st_size, status.st_mtime_ns)
            return read_index(io.BytesIO(self.content))

    @functools.cached_property
    def locator(self) -> bytes:
        """A name by which this process finds the video for as long as it lives. For a file, that is its path."""
        locator = os.fsencode(self.content) if isinstance(self.content, Path) else uuid.uuid4().hex.encode()
        _held[locator] = self
        return locator

    @property
    def nbytes(self) -> int:
        with self._naming():
            return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content)

    def in_memory(self) -> "VideoFile":
        """This video, in a form that outlasts its file."""
        with self._naming():
            return VideoFile(self.content.read_bytes(), self.content) if isinstance(self.content, Path) else self

    def checked(self) -> "VideoFile":
        """This video, once it has been indexed."""
        len(self)
        return self

    def pixels(self, number: int) -> np.ndarray:
        """A frame as `[H, W, 3]`, which need not be contiguous."""
        index = self.index
        with self._naming(), self._opened() as file:
            if number >= len(index.times):
                raise FormatError(f"it has no frame {number}, so it has changed since it was opened")
            pixels = frame_pixels(index, file, number)
            if pixels.shape[:2] != index.size:
                raise FormatError(f"its size changes by frame {number}. Encode it again at one size")
        return pixels

    def __len__(self) -> int:
        return len(self.index.times)

    def __getitem__(self, frames: Any) -> torch.Tensor:
        index = frames.numpy(force=True) if isinstance(frames, torch.Tensor) else frames
        try:
            numbers = np.arange(len(self))[index]
        except IndexError as error:
            raise IndexError(f"the video has {len(self)} frames, and only they can be indexed: {error}") from None
        clip = np.empty((*numbers.shape, 3, *self.index.size), np.uint8)
        for number, place in sorted((int(number), place) for place, number in np.ndenumerate(numbers)):
            clip[place] = self.pixels(number).transpose(2, 0, 1)
        return torch.from_numpy(clip)

    def __bool__(self) -> bool:
        return True  # Without this, a test of truth would index the file.

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.content, Path):
            return VideoFile, (self.content,)
        return _received, (bytes(self.content), self.locator)

    def __repr__(self) -> str:
        content = self.content
        return f"VideoFile({quote(content) if isinstance(content, Path) else f'{len(content):,} bytes'})"

    def _opened(self) -> BinaryIO:
        """No file stays open, so any number of videos can be read."""
        if isinstance(self.content, Path):
            return self.content.open("rb", buffering=0)
        return cast(BinaryIO, pa.BufferReader(self.content))  # `io.BytesIO` would copy it.

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        """Makes errors name the file. Their class stays a `FormatError` on its way through the writer."""
        try:
            yield
        except FormatError as error:
            raise DamagedImageError(f"{self.name}: {error}") from error
        except pyav().FFmpegError as error:
            raise DamagedImageError(f"{self.name} is damaged, truncated or no video: {error.strerror}") from error
        except OSError as error:
            raise DamagedImageError(f"{self.name} cannot be read: {error.strerror}") from error

    @property
    def name(self) -> str:
        """What messages call it."""
        return next((quote(path) for path in (self.content, self._owner) if isinstance(path, Path)), "the video")


_held = weakref.WeakValueDictionary[bytes, VideoFile]()


def _received(content: bytes, locator: bytes) -> VideoFile:
    """An unpickled video, which the refs of its frames still lead to."""
    video = VideoFile(content)
    video.locator = locator
    return _held.setdefault(locator, video)


@functools.lru_cache(_INDEXES_KEPT)
def _index_of_file(path: Path, size: int, modified: int) -> Index:
    """The size and the time are in the cache's key, so a file that has changed is indexed again."""
    with path.open("rb", buffering=0) as file:
        return read_index(file)


def frame_refs(videos: Sequence[VideoFile], numbers: np.ndarray) -> Refs:
    """The refs of frames, in a table of the shape of `numbers`. That has a number or a row of them for each video."""
    table, count = np.empty(numbers.shape, IMAGE_REF), int(np.prod(numbers.shape[1:]))
    frames = list(zip((video for video in videos for _ in range(count)), numbers.ravel().tolist(), strict=True))
    names = [number.to_bytes(_NUMBER_BYTES) + video.locator for video, number in frames]
    joined, refs = np.frombuffer(b"".join(names), np.uint8), table.reshape(-1)
    address = address_of(joined)
    for at, ((video, _), name) in enumerate(zip(frames, names, strict=True)):
        refs[at] = address, len(name), *video.index.size, VIDEO, UPRIGHT, 0
        address += len(name)
    return Refs(table, (joined, videos))


def _frame_of(ref: np.void) -> tuple[bytes, int]:
    """The locator of a frame's video, and the frame's number."""
    name = bytes_at(*ref.item()[:2]).tobytes()
    return name[_NUMBER_BYTES:], int.from_bytes(name[:_NUMBER_BYTES])


def videos_to_send(table: np.ndarray) -> list[VideoFile]:
    """The videos that another process needs for a table of image refs: those of its frames that are in no file."""
    frames = table[table["encoding"] == VIDEO]
    videos = map(_held.get, {_frame_of(frame)[0] for frame in frames})
    return [video for video in videos if video and not isinstance(video.content, Path)]


def weigh(refs: np.ndarray, regions: np.ndarray, pixel_bytes: int, chosen: np.ndarray, costs: np.ndarray) -> None:
    """Any region takes the whole frame."""
    costs[chosen] = refs["height"][chosen] * refs["width"][chosen] * pixel_bytes


def decode(
    refs: np.ndarray, regions: np.ndarray, pixel_bytes: int, chosen: np.ndarray, lines: np.ndarray
) -> list[np.ndarray]:
    """Goes through each video's frames in order, so that its decoder never turns back."""
    wanted: dict[bytes, list[tuple[int, int]]] = {}
    for i in chosen.tolist():
        locator, number = _frame_of(refs[i])
        wanted.setdefault(locator, []).append((number, i))
    buffers = []
    for locator, frames in wanted.items():
        video = _held.get(locator) or VideoFile(Path(os.fsdecode(locator)))
        for number, i in sorted(frames):
            top, left, height, width, line = regions[i].item()
            pixels = video.pixels(number)
            if pixels.shape != (refs[i]["height"], refs[i]["width"], pixel_bytes):
                raise FormatError(f"{video.name} has changed since it was opened. Open it again")
            region = pixels[top : top + height, left : left + width]
            if region.strides[1:] != (pixel_bytes, 1):
                region = region.copy()
            lines[line : line + height] = address_of(region) + region.strides[0] * np.arange(height)
            buffers.append(region)
    return buffers
