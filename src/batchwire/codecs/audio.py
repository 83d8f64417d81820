"""Sound at the rate and with the channels that a key declares."""

import math
from collections.abc import Callable

import numpy as np

from batchwire.codecs.audio_files import AudioFile, pieces, pyav, samples_of
from batchwire.errors import FormatError, SchemaError

MOST_NUMBERS = 2**28
"""The most samples times channels that are decoded at once. A small file can hold days of silence."""

_FILTER_REACH = 24
"""FFmpeg's resampler reads fewer samples than this to either side, counted at the lower of the two rates."""


def resampled_length(length: int, rate: int, wanted_rate: int) -> int:
    return -(-length * wanted_rate // rate)


def check_channels(found: int, wanted: int) -> None:
    if found != wanted and 1 not in (found, wanted):
        raise SchemaError(
            f"it has {found} channels, and there is no one way to make {wanted} of them. Declare channels=1 or {found}"
        )


def decode(file: AudioFile, rate: int, channels: int, start: int, count: int) -> np.ndarray:
    """`count` samples of a file from number `start` on, both counted at `rate`. Little else of it is decoded."""

    def read(first: int, stop: int) -> np.ndarray:
        parts = [_mixed_down(piece, channels) for piece in pieces(file, first, stop)]
        return np.concatenate(parts)

    if max(count, resampled_length(count, rate, file.rate)) * channels > MOST_NUMBERS:
        raise FormatError(
            f"its {count / rate:,.0f} s are over the {MOST_NUMBERS:,} numbers that are decoded at once. Take a part "
            "of it with RandomSegment or CenterSegment, or cut the file"
        )
    return _converted(read, file.length, file.rate, rate, channels, start, count)


def convert(samples: np.ndarray, found_rate: int, rate: int, channels: int) -> np.ndarray:
    """Samples at another rate and with other channels, as a file of them would be decoded."""
    mixed, count = _mixed_down(samples, channels), resampled_length(len(samples), found_rate, rate)
    return _converted(lambda first, stop: mixed[first:stop], len(samples), found_rate, rate, channels, 0, count)


def _mixed_down(samples: np.ndarray, channels: int) -> np.ndarray:
    if samples.shape[1] <= channels:
        return samples
    return np.asarray(sum(samples.T[1:], samples.T[0]) / np.float32(samples.shape[1]))[:, None]


def _converted(
    read: Callable[[int, int], np.ndarray],
    length: int,
    found_rate: int,
    rate: int,
    channels: int,
    start: int,
    count: int,
) -> np.ndarray:
    """`read` gives any span of `length` samples at `found_rate`, in one channel or in all. The result is new."""
    out = np.empty((count, channels), np.float32)
    if count and found_rate == rate:
        out[:] = read(start, start + count)
    elif count:
        # From an instant that both rates have a sample at, the resampler gives what it would give from the start.
        common, reach = math.gcd(found_rate, rate), _FILTER_REACH * math.ceil(found_rate / rate)
        periods = max(start * found_rate // rate - reach, 0) // (found_rate // common)
        first, skipped = periods * (found_rate // common), start - periods * (rate // common)
        stop = resampled_length(start + count, rate, found_rate) + 2 * reach
        samples = np.pad(read(first, min(stop, length)), [(0, max(stop - length, 0)), (0, 0)], "symmetric")
        out[:] = _resampled(samples, found_rate, rate)[skipped : skipped + count]
    return out


def _resampled(samples: np.ndarray, found_rate: int, rate: int) -> np.ndarray:
    """It lacks the last few samples, which depend on what would follow."""
    av, interleaved = pyav(), np.ascontiguousarray(samples).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=f"{samples.shape[1]} channels")
    frame.sample_rate = found_rate
    return np.concatenate(list(map(samples_of, av.AudioResampler("flt", frame.layout, rate).resample(frame))))
