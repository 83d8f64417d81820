"""WAV, FLAC and MP3 files through PyAV: their exact length, and the samples in any span of them.

A *sample* here is one instant of sound, with a number for each channel. Samples are float32 `[n, channels]`.
"""

import contextlib
import io
import itertools
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from batchwire import extras
from batchwire.codecs.containers import open_container
from batchwire.errors import FormatError, quote

SUFFIXES = (".wav", ".flac", ".mp3")
RATES, CHANNELS = range(1000, 768_001), range(1, 65)

Data: TypeAlias = bytes | np.ndarray | Path
"""A file's bytes, or its path."""

_OPTIONS = {
    "format_whitelist": "wav,flac,mp3",  # Other formats, such as playlists, can name further files and URLs.
    # The header tells all. FFmpeg would otherwise spend 30 ms on each WAV, in search of another format inside it.
    "probesize": "32",
    "max_probe_packets": "1",
}
_TAIL_SAMPLES, _TAIL_PACKETS = 8192, 8
# An MP3 frame overlaps the two before it, and its bits may start up to 511 bytes back, not counting frames' headers.
_MP3_OVERLAP, _MP3_RESERVOIR, _MP3_HEADER, _MP3_MOST_FRAMES_BACK, _MP3_FRAME = 2, 511, 38, 100, 1152
_CHUNK = struct.Struct("<4sI")
_UNKNOWN_SIZE = 0x7FFF0000
"""A program that writes a WAV to a pipe cannot know its size, and declares one of at least this."""


@dataclass(frozen=True, eq=False)
class AudioFile:
    """A file, and the rate, the channels and the number of samples that it decodes to."""

    data: Data
    rate: int
    channels: int
    length: int


def pyav() -> Any:
    return extras.imported("av", "media", "audio")


def probe(data: Data) -> AudioFile:
    """Reads a file's header, and decodes its end, since no header can be trusted to tell the length."""
    with _opened(data) as reader:
        declared = reader.samples_in(reader.stream.duration or 0)
        is_exact = reader.format == "flac" or (reader.format == "mp3" and not _is_guessed(reader))
        length = _end_of(reader, declared - _TAIL_SAMPLES) or _end_of(reader, 0)
        slack = _MP3_FRAME if reader.format == "mp3" else 0  # Encoders differ on whether the header's frame counts.
        if is_exact and length + slack < declared:
            raise FormatError(f"it is truncated: it declares {declared:,} samples, but has {length:,}")
        return AudioFile(data, reader.rate, reader.channels, length)


def _is_guessed(reader: "_Reader") -> bool:
    """Whether an MP3's duration is just its size over its bit rate, as it is where no header tells it."""
    stream, first = reader.stream, next(reader.packets_from(0), None)
    if first is None:
        return False
    implied_bytes = (stream.duration or 0) * stream.time_base * (stream.bit_rate or 0) / 8
    return bool(abs(first.pos + implied_bytes - reader.container.size) < 2)


def _end_of(reader: "_Reader", start: int) -> int:
    """The number of the sample after the last, or 0 if there is none from about `start` on."""
    packets, end = deque(reader.packets_from(start), _TAIL_PACKETS), 0
    while packets:
        try:
            for frame in packets.popleft().decode():
                end = reader.place(frame) + frame.samples
        except pyav().InvalidDataError:
            if packets:  # The last may be a tag, or other bytes after the sound.
                raise
    return max(end, 0)


def pieces(file: AudioFile, start: int, stop: int) -> Iterator[np.ndarray]:
    """Yields the samples from `start` up to `stop`, in pieces. They equal those of a decode of the whole file."""
    if start >= stop:
        return
    with _opened(file.data) as reader:
        is_mp3 = reader.format == "mp3"
        packets = reader.packets_from(start - is_mp3 * _MP3_MOST_FRAMES_BACK * _MP3_FRAME)
        early = []
        for packet in packets:
            early.append(packet)
            if reader.place(packet) > start:
                break
        # The last of these may lie after `start`, and the one before it then holds that.
        needed = max(len(early) - 2, 0)
        for packet in itertools.chain(early[_mp3_warm_up(early, needed) if is_mp3 else needed :], packets):
            for frame in packet.decode():
                skipped = start - reader.place(frame)
                if (frame.sample_rate, frame.layout.nb_channels) != (file.rate, file.channels):
                    raise FormatError("its rate or its channels change on the way. Convert it")
                if skipped < 0:
                    raise FormatError(f"it is damaged: the sound after {start / file.rate:.2f} s is missing")
                if skipped < frame.samples:
                    piece = samples_of(frame)[skipped : skipped + stop - start]
                    yield piece
                    start += len(piece)
                    if start == stop:
                        return
    raise FormatError(f"it is truncated or damaged: it ends after {start:,} of its {file.length:,} samples")


def _mp3_warm_up(packets: list[Any], needed: int) -> int:
    """The first packet to decode, so that number `needed` comes out as it would in a decode from the start."""
    first, held = max(needed - _MP3_OVERLAP, 0), 0
    while first and held < _MP3_RESERVOIR:
        first -= 1
        held += max(packets[first].size - _MP3_HEADER, 0)
    return first


def samples_of(frame: Any) -> np.ndarray:
    """The samples of one of PyAV's frames. Integers are scaled to run from -1 up to 1."""
    array: np.ndarray = frame.to_ndarray()
    array = array.T if frame.format.is_planar else array.reshape(frame.samples, -1)
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    half = np.float32(2.0 ** (8 * array.itemsize - 1))
    return np.asarray(array.astype(np.float32) / half - np.float32(array.dtype.kind == "u"))


class _Reader:
    """The sound in an open container. Places count in samples, from the first that a plain decode gives."""

    def __init__(self, container: Any) -> None:
        self.container, self.format = container, container.format.name
        self.stream: Any = (container.streams.audio or [None])[0]
        decoder = getattr(self.stream, "codec_context", None)
        if decoder is None or (self.format == "wav" and not decoder.name.startswith("pcm_")):
            raise FormatError("its sound is not PCM, FLAC or MP3. Convert it to one of those")
        self.rate, self.channels = decoder.sample_rate, decoder.layout.nb_channels
        if self.rate not in RATES or self.channels not in CHANNELS:
            raise FormatError(
                f"it declares {self.channels} channels at {self.rate:,} Hz. The limits are 1 to {CHANNELS[-1]} "
                f"channels, at {RATES[0]:,} to {RATES[-1]:,} Hz"
            )
        if self.format == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}
        self._first = self.stream.start_time or 0  # An MP3 starts after its encoder's delay.
        self._tick = (self.stream.time_base * self.rate).as_integer_ratio()
        self._is_unread = True

    def samples_in(self, ticks: int) -> int:
        return int(ticks * self._tick[0] // self._tick[1])

    def place(self, packet_or_frame: Any) -> int:
        if packet_or_frame.pts is None:
            raise FormatError("it is damaged: some of its sound has no place in time")
        return self.samples_in(packet_or_frame.pts - self._first)

    def packets_from(self, start: int) -> Iterator[Any]:
        """The packets from one at or before `start` on."""
        if start > 0:
            # FFmpeg finds no place in some FLAC files of a few frames, and too late a one beside damage.
            with contextlib.suppress(pyav().FFmpegError):
                self._is_unread = False
                packets = self._packets(self._first + start * self._tick[1] // self._tick[0])
                first = next(packets, None)
                if first is not None and self.place(first) <= start:
                    return itertools.chain([first], packets)
        is_unread, self._is_unread = self._is_unread, False
        return self._packets(None if is_unread else 0)

    def _packets(self, ticks: int | None) -> Iterator[Any]:
        if ticks is not None:
            self.container.seek(ticks, stream=self.stream)
        # PyAV ends with an empty packet, for which none of these decoders holds samples back.
        return (packet for packet in self.container.demux(self.stream) if packet.size)


class _Memory(io.RawIOBase):
    """Bytes as a file. Unlike `io.BytesIO`, it does not first copy the whole of a mapped value."""

    def __init__(self, data: bytes | np.ndarray) -> None:
        self._data, self._at = memoryview(data), 0  # type: ignore[arg-type]

    def read(self, size: int = -1) -> bytes:
        piece = bytes(self._data[self._at : None if size < 0 else self._at + size])
        self._at += len(piece)
        return piece

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max((0, self._at, len(self._data))[whence] + offset, 0)
        return self._at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


@contextlib.contextmanager
def _opened(data: Data) -> Iterator[_Reader]:
    av, container = pyav(), None
    try:
        with data.open("rb") if isinstance(data, Path) else _Memory(data) as file:
            _check_size(file)
            file.seek(0)
            with open_container(av, file, container_options=_OPTIONS) as container:
                yield _Reader(container)
    except av.FFmpegError as error:
        if container is None:
            raise FormatError("it is not a readable WAV, FLAC or MP3 file") from error
        raise FormatError(f"it is damaged: {quote(error.strerror)}") from error
    except OSError as error:
        raise FormatError(f"it cannot be read: {error.strerror}") from error


def _check_size(file: Any) -> None:
    """FFmpeg takes a WAV file that was cut off for a shorter one, and seeks before the start of an empty file."""
    start = file.read(12)
    if not start:
        raise FormatError("it is empty, and so not a readable WAV, FLAC or MP3 file")
    if start[:4] not in (b"RIFF", b"RF64") or start[8:] != b"WAVE":
        return
    size, at, long_size = file.seek(0, io.SEEK_END), 12, 0
    while at + _CHUNK.size <= size:
        file.seek(at)
        name, length = _CHUNK.unpack(file.read(_CHUNK.size))
        at += _CHUNK.size
        if name == b"ds64":
            long_size = int.from_bytes(file.read(16)[8:], "little")
        elif name == b"data":
            declared = long_size if length >= _UNKNOWN_SIZE else length
            if at + declared > size:
                raise FormatError(f"it is truncated: it declares {declared:,} bytes of sound, but has {size - at:,}")
            return
        elif not name[:1].isalnum():  # It is no chunk, and FFmpeg will refuse it.
            return
        at += length + length % 2
