"""Finds, once for each video, where its packets lie and which frame each one gives.

A frame's *number* is its place in a plain decode from the start. With the index, a decoder needs no demuxer and no
seek by time.
"""

import io
import math
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from batchwire import extras
from batchwire.codecs.containers import open_container
from batchwire.errors import FormatError
from batchwire.native.refs import MAX_PIXELS, check_pixels

PACKET = np.dtype([("offset", np.int64), ("size", np.int32), ("number", np.int32)])
"""`number` is that of the packet's frame. It is negative if the frame is never shown."""

# A playlist is a "video" to FFmpeg too, and makes it open other files and URLs.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,flv,ivf", "max_pixels": str(MAX_PIXELS)}
_REMUX = "Copy it into an MP4 file: ffmpeg -i FILE -c copy NEW.mp4"
_SETTINGS = ("extradata", "width", "height", "pix_fmt", "codec_tag", "bits_per_coded_sample", "reorder_depth")
_COLOUR_SETTINGS = ("color_range", "colorspace")  # Some files have these in the container only.
_ONE_FRAME_A_PACKET = ("av1", "h264", "hevc", "mjpeg", "vp9")
# These mark a frame whose damage they have painted over. Made strict, they would refuse to start in an open GOP.
_MARKS_DAMAGE = ("h264", "mpeg2video", "mpeg4")
_MOST_HEADER_BYTES = 64  # Matroska and others give the place of a packet's header, not of its data.
_MATROSKA, _AVI = b"\x1a\x45\xdf\xa3", b"RIFF"
_FOUND = np.dtype([("offset", np.int64), ("size", np.int64), ("time", float), ("is_key", bool), ("is_shown", bool)])


class Turn(NamedTuple):
    """How decoded pixels are made upright: the steps in the order in which they are taken."""

    swaps_sides: bool = False
    flips_rows: bool = False
    flips_columns: bool = False

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        turned = pixels.swapaxes(0, 1) if self.swaps_sides else pixels
        return turned[:: -1 if self.flips_rows else 1, :: -1 if self.flips_columns else 1]


class Index(NamedTuple):
    """All that is needed to decode any frame of one video."""

    codec: str
    settings: Mapping[str, Any]
    """The attributes to give a decoder."""
    size: tuple[int, int]
    """The height and width, upright."""
    turn: Turn
    packets: np.ndarray
    """A `PACKET` for each, in the order of decoding."""
    times: np.ndarray
    """The second at which each frame is shown, from the first frame on."""
    starts: np.ndarray
    """The packets at which decoding can start. The first is 0."""
    first_numbers: np.ndarray
    """For each start, the first frame that comes out right."""


def pyav() -> Any:
    return extras.imported("av", "media", "video")


def configure(decoder: Any) -> None:
    """Makes a decoder run on the calling thread, give each frame as soon as it can, and tell of damage."""
    strictness = {} if decoder.name in _MARKS_DAMAGE else {"err_detect": "explode"}
    haste = {"max_frame_delay": "1"} if decoder.name == "libdav1d" else {}  # PyAV warns of an option that is not used.
    decoder.thread_count, decoder.options = 1, {"max_pixels": str(MAX_PIXELS), **haste, **strictness}


def read_index(file: BinaryIO) -> Index:
    """Indexes the first video stream of a file. PyAV's errors are left to the caller."""
    length = file.seek(0, io.SEEK_END)
    if not length:
        raise FormatError("it is empty")
    if _declared_length(file) > length:
        raise FormatError("it is truncated: it is shorter than its header says")
    with _opened(file) as container:
        stream = _video_stream(container)
        context = stream.codec_context
        codec, settings = context.name, {name: getattr(context, name) for name in (*_SETTINGS, *_COLOUR_SETTINGS)}
        if any(entry.pos + entry.size > length for entry in stream.index_entries[-1:]):
            raise FormatError("it is truncated: its last frames are missing")
        is_mp4 = "mp4" in container.format.name
        is_listed = is_mp4 and not context.codec.reorder and len(stream.index_entries) == stream.frames
        found = np.fromiter(_listed(stream) if is_listed else _demuxed(container, stream, file), _FOUND)
        is_timed = context.codec.canonical_name in _ONE_FRAME_A_PACKET and container.format.name != "avi"
        tick, period = float(stream.time_base), 1 / float(stream.average_rate or 25)
    with _opened(file) as container:
        frames = _decoded(container)
        first = next(frames, None)
        if first is None:
            raise FormatError("it has no frame that can be decoded")
        order = np.argsort(found["time"], kind="stable")
        shown = order[found["is_shown"][order]]
        times = (found["time"][shown] - found["time"][shown[:1]]) * tick
        # Unless the packets' times tell the frames and their order, only a decode of the whole file does.
        starts_right = shown[:1].tolist() == [first.pts]
        if not (is_timed and starts_right and (np.diff(times) > 0).all()) or first.interlaced_frame:
            order = shown = np.array([first.pts, *(frame.pts for frame in frames)])
            times = np.arange(len(shown)) * period
    turn, size = _turn(first), (first.height, first.width)
    packets = np.empty(len(found), PACKET)
    packets["offset"], packets["size"], packets["number"] = found["offset"], found["size"], -1
    packets["number"][shown] = np.arange(len(shown))
    if (packets["number"][shown] != np.arange(len(shown))).any():
        raise FormatError("some of its packets hold several frames. Encode it again: ffmpeg -i FILE NEW.mp4")
    return Index(
        codec, settings, size[::-1] if turn.swaps_sides else size, turn, packets, times, *_starts(found, order)
    )


def _starts(found: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The key frames' packets, each with the number of frames that are shown before it.

    `order` has the packets by the time of their frames. In an open GOP, some frames come after a key frame in the file
    but before it in time, and need the key frame before that.
    """
    is_shown, is_start = found["is_shown"][order], found["is_key"][order] & (order > 0)
    shown_before = np.cumsum(is_shown) - is_shown
    return np.append(0, order[is_start]).astype(np.int32), np.append(0, shown_before[is_start]).astype(np.int32)


def _opened(file: BinaryIO) -> Any:
    av = pyav()
    file.seek(0)
    try:
        return open_container(av, file, options=_OPEN_OPTIONS)
    except av.error.ArgumentError:
        raise FormatError(f"it is not in an MP4, MOV, Matroska, WebM, AVI or FLV container. {_REMUX}") from None


def _video_stream(container: Any) -> Any:
    is_cover = pyav().stream.Disposition.attached_pic
    stream = next((stream for stream in container.streams.video if not stream.disposition & is_cover), None)
    if stream is None or stream.codec_context is None:
        raise FormatError("it has no video in a codec that FFmpeg reads")
    if not stream.codec_context.width:  # FFmpeg forgets a size that is past the limit.
        raise FormatError(f"it is damaged, or its frames have too many pixels. The limit is {MAX_PIXELS:,}")
    check_pixels(stream.codec_context.height, stream.codec_context.width)
    return stream


def _listed(stream: Any) -> Iterator[tuple[Any, ...]]:
    """The packets in an MP4's header. It has the times of decoding, which will do if no frames are reordered."""
    for entry in stream.index_entries:
        yield entry.pos, entry.size, entry.timestamp, entry.is_keyframe, not entry.is_discard


def _demuxed(container: Any, stream: Any, file: BinaryIO) -> Iterator[tuple[Any, ...]]:
    """The packets, from a pass over the whole file."""
    for packet in _packets(container, stream):
        if packet.is_corrupt:
            raise FormatError("it is truncated or damaged: a frame lacks some of its bytes")
        resume = file.tell()  # The demuxer reads on from there.
        file.seek(packet.pos or 0)
        header = file.read(packet.size + _MOST_HEADER_BYTES).find(packet)
        file.seek(resume)
        if header < 0 or packet.has_sidedata("new_extradata") or packet.has_sidedata("palette"):
            raise FormatError("its frames cannot be read one by one. Encode it again: ffmpeg -i FILE NEW.mp4")
        time = math.nan if packet.pts is None else packet.pts
        yield (packet.pos or 0) + header, packet.size, time, packet.is_keyframe, not packet.is_discard


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


def _decoded(container: Any) -> Iterator[Any]:
    """The frames of a plain decode. The `pts` of each is the place of its packet in the file."""
    stream = _video_stream(container)
    context = stream.codec_context
    configure(context)
    for place, packet in enumerate(_packets(container, stream)):
        packet.pts, packet.dts = place, None
        yield from context.decode(packet)
    yield from context.decode(None)


def _turn(frame: Any) -> Turn:
    """The turn that is nearest to the frame's display matrix, which maps `x, y` to `ax + cy, bx + dy`."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Turn()
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    return Turn(False, d < 0, a < 0) if abs(a) >= abs(b) else Turn(True, b < 0, c < 0)


def _declared_length(file: BinaryIO) -> int:
    """The bytes that a Matroska or AVI file says it has, or else 0. FFmpeg takes a cut in those for the end."""
    file.seek(0)
    head = file.read(256).ljust(256, b"\0")
    end = 0
    if head.startswith(_AVI):
        size = int.from_bytes(head[4:8], "little")
        end = 0 if size == 0xFFFFFFFF else size
    elif head.startswith(_MATROSKA):
        for _ in ("header", "segment"):  # Each is an ID of four bytes, and a size whose leading zeros tell its width.
            width = 9 - int.from_bytes(head[end + 4 : end + 5]).bit_length()
            unknown = (1 << 7 * width) - 1  # A live stream has that.
            size = int.from_bytes(head[end + 4 : end + 4 + width]) & unknown
            end += 4 + width + (0 if size == unknown else size)
    return end
