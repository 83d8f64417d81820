"""The sound layout: ragged values that stay in their files until a step needs their samples."""

import struct
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch

from batchwire.codecs import audio
from batchwire.codecs.audio_files import CHANNELS, RATES, AudioFile, pieces
from batchwire.dtypes import to_numpy, to_torch
from batchwire.errors import FormatError
from batchwire.fields.layouts.ragged import RaggedLayout
from batchwire.fields.layouts.spans import ANY_LENGTH, bytes_column, locate_bytes, offsets_of, spans
from batchwire.native.memory import address_of, bytes_at
from batchwire.native.refs import RAGGED_REF, Refs

Sound: TypeAlias = AudioFile | np.ndarray
"""A file, or samples that fit the spec. It is also the layout's stored value."""

_REF = np.dtype([("address", np.int64), ("count", np.int64), ("start", np.int64), ("sound", object)])
"""`count` samples of `sound` from number `start` on, at the spec's rate. Only `copied` fills in the address."""
_HEADER = struct.Struct("<IIQ")
_PLAIN = 0
"""The rate in the header of a value that is no file, but float32 samples at the spec's rate."""


class SoundLayout(RaggedLayout):
    """A column has bytes for each row: the rate, the channels and the length of a file, and then the file.

    So lengths are known, and a segment can be chosen, before anything is decoded.
    """

    ref_dtype = _REF
    decodes_when_copied = True

    @property
    def rate(self) -> int:
        return int(dict(self.spec.arguments)["sample_rate"])

    def arrow_type(self) -> pa.DataType:
        return pa.large_binary()

    def column(self, stored: Sequence[Any]) -> pa.Array:
        values = list(map(_as_bytes, stored))
        return bytes_column(self.arrow_type(), offsets_of(values), b"".join(values))

    def locate(self, column: pa.Array) -> list[int]:
        return locate_bytes(column)

    def read(self, starts: np.ndarray, places: np.ndarray, rows: np.ndarray, owner: object) -> Refs:
        found = spans(starts, places, rows, 1, ANY_LENGTH).tolist()
        table = self.refs_of_stored([self._parsed(bytes_at(address, length)) for address, length in found]).table
        return Refs(table, owner)

    def _parsed(self, data: np.ndarray) -> Sound:
        if len(data) >= _HEADER.size:
            (rate, channels, length), rest = _HEADER.unpack_from(data.data), data[_HEADER.size :]
            if rate == _PLAIN and len(rest) == length * self.spec.nbytes:
                return rest.view(np.float32).reshape(length, *self.spec.dims)
            fits = channels in CHANNELS and (channels == self.spec.dims[0] or 1 in (channels, *self.spec.dims))
            if rate in RATES and fits and length < 2**48:
                return AudioFile(rest, rate, channels, length)
        raise FormatError("the stored audio is damaged: its header is impossible")

    def count_of(self, sound: Sound) -> int:
        """The number of samples that a batch gets of the whole of a sound."""
        if isinstance(sound, AudioFile):
            return audio.resampled_length(sound.length, sound.rate, self.rate)
        return len(sound)

    def refs_of_stored(self, stored: Sequence[Any]) -> Refs:
        table = np.zeros(len(stored), _REF)
        table["count"], table["sound"] = list(map(self.count_of, stored)), np.fromiter(stored, object)
        return Refs(table, None)

    def refs_of_values(self, values: Sequence[np.ndarray]) -> Refs:
        return self.refs_of_stored([value.reshape(len(value), *self.spec.dims) for value in values])

    def _samples(self, ref: np.void) -> np.ndarray:
        """A new array of the samples that a ref stands for."""
        count, start, sound = int(ref["count"]), int(ref["start"]), ref["sound"]
        if isinstance(sound, AudioFile):
            return audio.decode(sound, self.rate, self.spec.dims[0], start, count)
        return np.array(sound[start : start + count], order="C")

    def copied(self, refs: Refs) -> Refs:
        """The refs of decoded copies."""
        arrays = list(map(self._samples, refs.table))
        table = self.refs_of_stored(arrays).table
        table["address"] = list(map(address_of, arrays))
        return Refs(table, None)

    def narrowed(self, refs: Refs, starts: np.ndarray, counts: np.ndarray) -> Refs:
        table = refs.table.copy()
        table["start"] += starts
        table["count"] = counts
        return Refs(table, refs.owner)

    def converted(self, refs: Refs, convert: Callable[[torch.Tensor], torch.Tensor]) -> Refs:
        samples = convert(to_torch(np.concatenate(list(map(self._samples, refs.table))), self.spec.dtype))
        return self.refs_of_values(np.split(to_numpy(samples), np.cumsum(refs.table["count"])[:-1]))

    def value(self, refs: Refs, at: int = 0) -> Any:
        """A whole file's bytes, or else samples beside their rate, so that a write at another rate converts them."""
        _, count, _, sound = refs.table[at].item()
        if isinstance(sound, AudioFile) and count == self.count_of(sound):
            return _file_bytes(sound)
        return {"array": self.decoded(refs, at), "sampling_rate": self.rate}

    def decoded(self, refs: Refs, at: int = 0) -> torch.Tensor:
        return to_torch(self._samples(refs.table[at]), self.spec.dtype)

    def selected(self, refs: Refs, keeps: Iterable[np.ndarray]) -> Refs:
        return self.refs_of_stored([self._samples(ref)[keep] for ref, keep in zip(refs.table, keeps, strict=True)])

    @property
    def is_measured(self) -> bool:
        return False

    def part(self, table: np.ndarray) -> np.ndarray:
        arrays = [
            self._samples(ref) if isinstance(sound, AudioFile) else sound[start : start + count]
            for ref, (_, count, start, sound) in zip(table, table.tolist(), strict=True)
        ]
        return super().part(np.array([(address_of(array), len(array)) for array in arrays], RAGGED_REF))


def check_files(sounds: Iterable[Sound]) -> None:
    """Decodes the whole of each file, which alone finds damage in its middle, and keeps none of it."""
    for file in (sound for sound in sounds if isinstance(sound, AudioFile)):
        for _ in pieces(file, 0, file.length):
            pass


def _file_bytes(file: AudioFile) -> bytes:
    try:
        return file.data.read_bytes() if isinstance(file.data, Path) else bytes(file.data)
    except OSError as error:
        raise FormatError(f"it cannot be read: {error.strerror}") from error


def _as_bytes(sound: Sound) -> bytes:
    if isinstance(sound, AudioFile):
        return _HEADER.pack(sound.rate, sound.channels, sound.length) + _file_bytes(sound)
    return _HEADER.pack(_PLAIN, sound.shape[1], len(sound)) + sound.tobytes()
