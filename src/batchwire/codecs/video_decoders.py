"""Decodes frames by their number, on a few decoders that each thread keeps."""

import threading
from typing import Any, BinaryIO

import numpy as np

from batchwire.codecs.video_index import Index, configure, pyav
from batchwire.errors import FormatError

DECODERS_A_THREAD = 6
"""Enough that each camera of a robot keeps its place, while its frames are read in order."""


class _Run:
    """What a decoder has been fed and has given since it started at a key frame."""

    def __init__(self, next_packet: int, first_number: int) -> None:
        self.next_packet, self._first_number = next_packet, first_number
        self.asked = first_number
        self.frames: dict[int, Any] = {}
        """The frame that was asked for last, and the later ones that have come out."""
        self._latest_fed = self._latest_out = -1
        self._draws_on: dict[int, int] = {}
        """For each of those frames that has been fed, the latest frame that it may be predicted from."""

    def ask(self, number: int) -> None:
        self.asked = number
        self.frames = {at: frame for at, frame in self.frames.items() if at >= number}
        self._draws_on = {at: latest for at, latest in self._draws_on.items() if at >= number}

    def note_fed(self, number: int) -> None:
        self._latest_fed = self._draws_on[number] = max(self._latest_fed, number)

    def take(self, number: int, frame: Any) -> None:
        if number < self._first_number:  # It needs frames from before the start, or is never shown.
            return
        if self._latest_out >= 0 and number != self._latest_out + 1:
            raise _damage(self._latest_out + 1)
        if frame.is_corrupt:
            raise _damage(number)
        self._latest_out = number
        if number >= self.asked:
            self.frames[number] = frame

    @property
    def is_settled(self) -> bool:
        """Whether the frame that is asked for is known to be whole. A B-frame comes out before one that it needs."""
        return self._latest_out >= self._draws_on.get(self.asked, self.asked)


def _damage(number: int) -> FormatError:
    return FormatError(f"it is damaged: frame {number} cannot be decoded")


class _Decoder:
    """Is fed packets straight from a file, and goes on from where it is if that saves work."""

    def __init__(self, index: Index) -> None:
        av = pyav()
        self.index, self._packet = index, av.Packet
        self._context = av.CodecContext.create(index.codec, "r")
        for name, value in index.settings.items():
            if value is not None:
                setattr(self._context, name, value)
        configure(self._context)
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._run: _Run | None = None

    def can_decode(self, index: Index) -> bool:
        return (index.codec, index.settings) == (self.index.codec, self.index.settings)

    def pixels(self, index: Index, file: BinaryIO, number: int) -> np.ndarray:
        run, start = self._run, int(index.first_numbers.searchsorted(number, "right")) - 1
        if run is None or index is not self.index or number < run.asked or run.next_packet <= index.starts[start]:
            run = self._restart(index, start)
        frame = self._frame(run, file, number)
        if frame is None and start:  # With intra refresh, a "key frame" gives whole pictures only some frames later.
            frame = self._frame(self._restart(index, max(start - 2, 0)), file, number)
        if frame is None:
            raise _damage(number)
        return index.turn(self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray())

    def _restart(self, index: Index, start: int) -> _Run:
        if self._run is not None:
            self._context.flush_buffers()
            self._context.reorder_depth = index.settings["reorder_depth"]
        self.index, self._run = index, _Run(int(index.starts[start]), int(index.first_numbers[start]))
        return self._run

    def _frame(self, run: _Run, file: BinaryIO, number: int) -> Any:
        """The frame, or None if the decoder passes over it."""
        run.ask(number)
        packets = self.index.packets
        while not run.is_settled and run.next_packet <= len(packets):
            packet = None  # That ends the stream.
            if run.next_packet < len(packets):
                offset, size, fed = packets[run.next_packet].item()
                packet = self._read(file, offset, size, fed)
                run.note_fed(fed)
            run.next_packet += 1
            for frame in self._context.decode(packet):
                run.take(frame.pts - 1, frame)
        return run.frames.get(number)

    def _read(self, file: Any, offset: int, size: int, number: int) -> Any:
        packet = self._packet(size)  # This has the padding that decoders read into, which bytes of ours would lack.
        file.seek(offset)
        if file.readinto(packet) != size:
            raise FormatError("it is truncated: a frame lacks some of its bytes")
        packet.pts = number + 1  # A frame comes out with its packet's time.
        return packet


class _Kept(threading.local):
    def __init__(self) -> None:
        self.decoders: list[_Decoder] = []
        """From the one that was used longest ago."""


_kept = _Kept()


def frame_pixels(index: Index, file: BinaryIO, number: int) -> np.ndarray:
    """A frame as upright RGB, `[H, W, 3]`, which need not be contiguous. PyAV's errors are left to the caller."""
    decoders = _kept.decoders
    decoder = next((decoder for decoder in decoders if decoder.index is index), None)
    if decoder is not None:
        decoders.remove(decoder)
    elif len(decoders) == DECODERS_A_THREAD:
        decoder = decoders.pop(0)
    if decoder is None or not decoder.can_decode(index):
        decoder = _Decoder(index)
    pixels = decoder.pixels(index, file, number)
    decoders.append(decoder)  # One that has failed is not kept.
    return pixels
