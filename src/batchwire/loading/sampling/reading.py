"""One pass of one reader over a stream, from a bookmark on and through the shuffle buffer."""

import copy
import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from batchwire.data.samples import is_hugging_face
from batchwire.data.sources.sample_reader import SampleReader
from batchwire.errors import BatchwireError, MismatchError, sample_name, stage_failure
from batchwire.loading.sampling.stream import Stream
from batchwire.processes import enter_sample
from batchwire.rng import generator, rng_key_of
from batchwire.schema import Key

_Item = TypeVar("_Item")
_END = object()


class Bookmark(NamedTuple):
    """How far one reader has come. A resume loads `saved` into the stream, and skips from there."""

    taken: int = 0
    """The samples that have left the shuffle buffer."""
    saved_at: int = 0
    """The samples that the stream had yielded when its own `state_dict` gave `saved`. None of them is in the buffer."""
    saved: Any = None


class Drawn(NamedTuple):
    """A sample, with its reader's bookmark once it is taken."""

    bookmark: Bookmark
    reader: int
    row: int
    values: dict[Key, Any]


def has_state(data: Any) -> bool:
    """Whether a stream can save its place. Hugging Face's leave out what their own shuffle buffer holds."""
    if is_hugging_face(data, "IterableDataset"):
        return hasattr(data, "_ex_iterable") and not _has_buffer(data)
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def _has_buffer(part: Any) -> bool:
    inner = [*getattr(part, "ex_iterables", ()), getattr(part, "ex_iterable", getattr(part, "_ex_iterable", None))]
    return "BufferShuffled" in type(part).__name__ or any(_has_buffer(one) for one in inner if one is not None)


def read_failure(cause: Exception, row: int) -> BatchwireError:
    return stage_failure(cause, sample_name(row), "read the stream", row)


@dataclass(frozen=True)
class Reading:
    """The pass of reader `number`, out of `readers` on its rank. Its row `n` is the stream's `n * readers + number`."""

    stream: Stream
    checks: SampleReader
    keys: Sequence[Key]
    seed: int
    epoch: int
    rank: int
    number: int
    readers: int
    batch_size: int
    start: Bookmark

    def row(self, count: int) -> int:
        return count * self.readers + self.number

    def _rng_key(self, purpose: str) -> int:
        return rng_key_of(self.seed, self.epoch, f"{purpose} {self.rank}/{self.number}")

    def samples(self) -> Generator[Drawn, None, None]:
        held = max(self.stream.shuffle_buffer // self.readers, 1)
        first = self.start.taken // held * held
        saves: deque[tuple[int, Any]] = deque()
        numbered = self._captured(first, held if held > 1 else self.batch_size, saves)
        if held > 1:
            numbered = _shuffled(numbered, held, self._rng_key("shuffle buffer"), first // held)
        taken, saved = first, self.start[1:]
        for taken, (count, values) in enumerate(numbered, first + 1):
            if saves and saves[0][0] <= taken:
                saved = saves.popleft()
            if taken > self.start.taken:
                yield Drawn(Bookmark(taken, *saved), self.number, self.row(count), values)
        if taken < self.start.taken:
            raise self._shortened()

    def _captured(self, first: int, save_every: int, saves: deque[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Yields the stream's samples from number `first` on, with their numbers, and adds its states to `saves`."""
        data, count, rng_key = self.stream.data, self.start.saved_at, self._rng_key("stream")
        try:
            is_saved = has_state(data)
            enter_sample(self._rng_key("start of the stream"), 0)
            if hasattr(data, "set_epoch"):
                data.set_epoch(self.epoch)
            if count and is_saved:
                data.load_state_dict(copy.deepcopy(self.start.saved))
            count *= is_saved
            samples = self.stream.open()
            while True:
                enter_sample(rng_key, count)
                sample = next(samples, _END)
                if sample is _END:
                    break
                if count >= first:
                    values = self.checks.capture(sample, self.keys)
                    if is_saved and (count + 1) % save_every == 0:
                        saves.append((count + 1, copy.deepcopy(data.state_dict())))
                    yield count, values
                count += 1
        except Exception as cause:
            raise read_failure(cause, self.row(count)) from cause
        if count < first:
            raise self._shortened()

    def _shortened(self) -> MismatchError:
        return MismatchError(
            f"the stream ends before the {self.start.taken} samples that the state has had of it. "
            "Give the loader the stream as it was, or start a new epoch with set_epoch instead"
        )


def _shuffled(items: Iterator[_Item], size: int, rng_key: int, first_round: int) -> Iterator[_Item]:
    """Gives each `size` items in a random order, while the next take their places.

    So no item stays for longer than a round, and a resume can fill the buffer again from the start of one.
    """
    held = list(itertools.islice(items, size))
    for number in itertools.count(first_round):
        if not held:
            return
        leaving, held = [held[at] for at in generator(rng_key, number).permutation(len(held))], []
        while leaving:
            yield leaving.pop()
            held += itertools.islice(items, 1)
