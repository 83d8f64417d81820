"""The `Audio` field, for sound in WAV, FLAC and MP3 files or in arrays."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from batchwire.codecs import audio, audio_files
from batchwire.codecs.audio_files import CHANNELS, RATES, AudioFile
from batchwire.dtypes import dtype_name, to_torch
from batchwire.errors import FormatError, SchemaError, quote
from batchwire.fields.layouts.sound import Sound, SoundLayout, check_files
from batchwire.fields.numbers import with_dtype
from batchwire.fields.padded import PaddedField
from batchwire.schema import Key, Spec


@dataclass(frozen=True, init=False)
class Audio(PaddedField):
    """Sound, as float32 `[n, channels]` from -1 to 1. It needs the `media` extra.

    A value is a WAV, FLAC or MP3 file, as bytes or a `pathlib.Path`; floats `[n]` or `[n, channels]` at `sample_rate`;
    or Hugging Face's `{"array": ..., "sampling_rate": ...}`. Files are stored as they are, and decoded when read.
    A batch holds key `k` padded at the end, as `[B, length, channels]`, and the true lengths as `k + "_length"`.

    Args:
        sample_rate: The samples in a second. Sound at another rate is resampled. By default, that of the first value,
            and another is an error.
        channels: With 1, a value's channels are averaged. With more, a single channel is repeated. By default, those of
            the first value, and another number is an error.
        length: The samples in each row of every batch. Longer sound is an error. By default, the batch's most.
        pad_value: What to pad with.

    >>> Audio(16_000, channels=1)
    Audio(sample_rate=16000, channels=1, length=None, pad_value=0)
    """

    sample_rate: int | None
    channels: int | None
    length: int | None
    pad_value: float

    kind = "audio"
    takes_dicts = True

    def __init__(
        self,
        sample_rate: int | None = None,
        channels: int | None = None,
        *,
        length: int | None = None,
        pad_value: float = 0,
    ) -> None:
        for name, value, allowed in ("sample_rate", sample_rate, RATES), ("channels", channels, CHANNELS):
            object.__setattr__(self, name, None if value is None else _within(f"Audio: {name}", value, allowed))
        super().__init__(torch.float32, length, pad_value)

    @classmethod
    def layout(cls, spec: Spec) -> SoundLayout:
        return SoundLayout(spec)

    @classmethod
    def of_spec(cls, spec: Spec) -> Self:
        return cls(SoundLayout(spec).rate, spec.dims[0], length=spec.pad_to, pad_value=spec.pad_value)

    @classmethod
    def can_store(cls, dtype: torch.dtype, item_shape: tuple[Any, ...]) -> bool:
        is_one_side = len(item_shape) == 1 and type(item_shape[0]) is int
        return dtype == torch.float32 and is_one_side and item_shape[0] in CHANNELS

    @classmethod
    def spec_of_entry(cls, entry: Mapping[str, Any]) -> Spec | None:
        spec, rate = super().spec_of_entry(entry), entry.get("sample_rate")
        return _at_rate(spec, rate) if spec and type(rate) is int and rate in RATES else None

    @classmethod
    def changed_spec(cls, before: Spec, found: Spec) -> Spec:
        """Items of more numbers than it had channels, as in a spectrogram, lose the sound's rate and length."""
        if math.prod(found.dims) > math.prod(before.dims):
            return replace(found, kind="ragged", pad_value=before.pad_value)
        return super().changed_spec(before, found)

    def capture(self, value: object, spec: Spec | None) -> tuple[Sound, Spec]:
        if isinstance(value, Mapping) and "array" not in value and ("bytes" in value or "path" in value):
            value = value.get("bytes") or Path(value.get("path") or "")
        if isinstance(value, Path):
            try:
                return self._take_file(audio_files.probe(value.read_bytes()), spec)
            except (FormatError, SchemaError) as error:
                raise error.at(quote(value)) from error
        if isinstance(value, bytes | bytearray | memoryview):
            value = audio_files.probe(bytes(value))
        if isinstance(value, AudioFile):  # A source gives this for a file that can stay where it is.
            return self._take_file(value, spec)
        if isinstance(value, Mapping) and "array" in value and "sampling_rate" in value:
            return self._take_array(value["array"], _within("sampling_rate", value["sampling_rate"], RATES), spec)
        if isinstance(value, str | Mapping) or value is None:
            raise SchemaError(
                f"found {type(value).__name__} where the field is audio. Give a pathlib.Path, a file's bytes, an array "
                'of floats, or {"array": ..., "sampling_rate": ...}'
            )
        if self.sample_rate is None:
            raise SchemaError("an array does not tell its rate. Declare it, as in fields.Audio(16_000)")
        return self._take_array(value, self.sample_rate, spec)

    def _take_file(self, file: AudioFile, spec: Spec | None) -> tuple[AudioFile, Spec]:
        spec = self._fitting_spec(file.rate, file.channels, spec)
        self._check_length(SoundLayout(spec).count_of(file))
        return file, spec

    def _take_array(self, value: object, rate: int, spec: Spec | None) -> tuple[np.ndarray, Spec]:
        array, dtype = with_dtype(value, None)
        if spec is not None and array.shape == (0,):
            return np.empty((0, *spec.dims), np.float32), spec
        if not dtype.is_floating_point:
            raise SchemaError(f"sound is floats from -1 to 1, not {dtype_name(dtype)}. Divide 16-bit samples by 32768")
        samples = to_torch(array.copy(), dtype).float().numpy()
        samples = samples[:, None] if samples.ndim == 1 else samples
        if samples.ndim != 2 or samples.shape[1] not in CHANNELS:
            raise SchemaError(
                f"sound is [n] or [n, channels], with at most {CHANNELS[-1]} channels, not {list(array.shape)}. "
                "Transpose [channels, n]"
            )
        spec = self._fitting_spec(rate, samples.shape[1], spec)
        samples = audio.convert(samples, rate, SoundLayout(spec).rate, spec.dims[0])
        self._check_length(len(samples))
        return samples, spec

    def _fitting_spec(self, rate: int, channels: int, spec: Spec | None) -> Spec:
        """The key's spec, if sound of this rate and these channels may be converted to it."""
        spec = spec or _at_rate(self._spec(torch.float32, (self.channels or channels,)), self.sample_rate or rate)
        wanted_rate, wanted_channels = SoundLayout(spec).rate, spec.dims[0]
        if (self.sample_rate or rate, self.channels or channels) != (wanted_rate, wanted_channels):
            raise SchemaError(
                f"it is {_described(rate, channels)}, but the first is {_described(wanted_rate, wanted_channels)}. To "
                f"convert them all, declare the key as fields.Audio({wanted_rate}, channels={wanted_channels})"
            )
        audio.check_channels(channels, wanted_channels)
        return spec

    def encode(self, captured: Sequence[Any], spec: Spec, verify: bool, coordinates: Sequence[Key]) -> Sequence[Any]:
        if verify:
            check_files(captured)
        return captured

    def expected_bytes(self, captured: Any, spec: Spec) -> int:
        data = captured.data if isinstance(captured, AudioFile) else captured
        if isinstance(data, Path):
            return data.stat().st_size
        return len(data) if isinstance(data, bytes) else int(data.nbytes)


def _at_rate(spec: Spec, rate: int) -> Spec:
    return replace(spec, arguments=(("sample_rate", rate),))


def _described(rate: int, channels: int) -> str:
    return f"{channels} channel{'s' * (channels > 1)} at {rate:,} Hz"


def _within(name: str, value: object, allowed: range) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) not in allowed:
        raise SchemaError(f"{name} must be an integer from {allowed[0]:,} to {allowed[-1]:,}, not {value!r}")
    return int(value)
