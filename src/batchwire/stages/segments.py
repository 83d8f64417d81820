"""The stages that keep a segment of a sound, or of any other ragged value."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from batchwire.arguments import Checks
from batchwire.errors import PlanError
from batchwire.fields.audio import Audio
from batchwire.fields.ragged import Ragged
from batchwire.rng import uniforms
from batchwire.schema import Spec
from batchwire.stages.base import Keys, Stage

_LENGTH_BITS = 26


class Segmenting(Stage, ABC):
    """The family of stages that keep a fixed number of consecutive items. A subclass says where those start."""

    kinds = (Audio.kind, Ragged.kind)
    """The kinds that it can cut. Without `keys=`, it cuts the keys of the first of these that a sample has."""

    def __init__(self, length: int | None = None, *, seconds: float | None = None, keys: Keys = None) -> None:
        super().__init__(keys, length=length, seconds=seconds)
        if (length is None) == (seconds is None):
            raise PlanError(f"{self.name}: give either length or seconds")
        check = Checks(self.name, _LENGTH_BITS)
        self._length = None if length is None else check.integer("length", length, 1)
        self._seconds = 0 if seconds is None else check.number("seconds", seconds, math.inf)

    def output(self, spec: Spec) -> Spec:
        if spec.kind not in self.kinds:
            raise PlanError(f"is {spec}, but only audio and ragged keys have segments. Declare it as fields.Ragged()")
        if self._length is not None:
            return replace(spec, pad_to=self._length)
        rate = dict(spec.arguments).get("sample_rate")
        if rate is None:
            raise PlanError(f"is {spec}, which has no sample rate. Give the segment's length in place of seconds=")
        length = round(self._seconds * rate)
        if not 0 < length < 2**_LENGTH_BITS:
            raise PlanError(f"would have {length:,} samples. Give seconds= for at least 1, and under 2**{_LENGTH_BITS}")
        return replace(spec, pad_to=length)

    @abstractmethod
    def starts(self, spare: np.ndarray, rng_key: int, positions: np.ndarray) -> np.ndarray:
        """For each sample, the first item to keep: from 0 up to and including its number of `spare` items."""


class RandomSegment(Segmenting):
    """Keeps a run of items at a random place. Of a sound file, little more than that is decoded.

    Every batch is `[B, length, ...]`. A shorter value is kept whole and padded, and `k + "_length"` has its length.
    The keys of one stage are cut at the same place, so they must be equally long in each sample.

    Args:
        length: The items to keep, which for audio are samples at the key's rate.
        seconds: For audio, the time to keep instead.
        keys: The keys to cut. By default every audio key, or if there is none, every `Ragged` key.

    >>> RandomSegment(512, keys=["input_ids", "labels"])
    RandomSegment(length=512)
    """

    random = True

    def starts(self, spare: np.ndarray, rng_key: int, positions: np.ndarray) -> np.ndarray:
        return np.asarray(uniforms(rng_key, positions, 1)[:, 0] * (spare + 1), np.int64)


class CenterSegment(Segmenting):
    """Keeps the run of items in the middle. If an odd number is left out, the end loses one more than the start.

    The arguments and the batch are those of `RandomSegment`.

    >>> CenterSegment(seconds=2.5)
    CenterSegment(seconds=2.5)
    """

    def starts(self, spare: np.ndarray, rng_key: int, positions: np.ndarray) -> np.ndarray:
        return np.asarray(spare // 2)
