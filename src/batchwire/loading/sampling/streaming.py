"""The sampler for a stream, whose samples have no numbers until they come, and whose end shows only when it is met."""

import contextlib
import copy
import itertools
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch

from batchwire.collectives import td_all_reduce
from batchwire.data.sources.stream import StreamSource
from batchwire.errors import BatchwireError, FormatError, PlanError, warn_user
from batchwire.loading.sampling.base import ShardedSampler
from batchwire.loading.sampling.cursor import Place
from batchwire.loading.sampling.protocol import Loop, Work, WorkItem
from batchwire.loading.sampling.readers import Readers
from batchwire.loading.sampling.reading import Bookmark, Drawn, Reading
from batchwire.loading.sampling.saved import STREAM_VERSION, saved_place
from batchwire.loading.sampling.sharding import Schedule, Shard, Sharding
from batchwire.loading.sampling.stream import Stream
from batchwire.processes import Processes
from batchwire.schema import Key


class _Step(NamedTuple):
    item: WorkItem
    samples: list[Drawn]
    bookmarks: list[Bookmark]
    """Where each reader is after it."""
    is_last: bool


class _Progress(NamedTuple):
    """What the state holds. No bookmarks means that a resume must skip from the stream's start."""

    place: Place
    bookmarks: list[Bookmark]
    is_over: bool = False


class StreamSampler(ShardedSampler):
    """Shares out a stream that is the same on all ranks as an order of rows would be, or takes each rank's as it is.

    In the second case, the samples of a step have the positions that they would have if every rank's batch were full.
    """

    source: StreamSource

    def __init__(
        self, stream: Stream, sharding: Sharding, batch_size: int, drop_last: bool, seed: int, processes: Processes
    ) -> None:
        super().__init__(sharding, batch_size, drop_last)
        self._stream, self.seed = stream, seed
        self._check_declared(max(sharding.shard().world_size, processes.number))
        self._readers = Readers(stream, processes)
        self.source = self._readers.source
        for doubt in self.source.reader.doubts:
            if not doubt.is_about_storing:
                warn_user(doubt.message)
        self._progress = self._before_latest = _Progress(self.cursor.place, [])
        self._has_warned = False

    def _check_declared(self, readers: int) -> None:
        if readers > 1 and self._stream.sharded is None:
            raise PlanError(
                "on several ranks or processes, a stream must say whether it splits itself, or samples would be lost "
                "or repeated. Pass batchwire.stream(data, sharded=True) if it gives each rank and each worker samples "
                "of their own, or sharded=False if it gives them all the same"
            )

    def schedule(self) -> Schedule:
        data, shard = self._stream.data, self.sharding.shard()
        if not isinstance(data, Sized) or (self._stream.sharded and shard.world_size > 1):
            raise TypeError("the loader reads a stream whose length is not known")
        return Schedule(len(data), 0, self.largest_batch, self.drop_last, shard)

    def upcoming(self) -> Work:
        return self._work(self.next_start(), self.source.specs, deque())[0]

    def begin(self, keys: Iterable[Key]) -> Loop:
        start, due = self.next_start(), deque[_Step]()
        work, items = self._work(start, keys, due)
        checks, group = self._agree_with_ranks(start, sys.maxsize, self._facts), self.sharding.group()
        self.cursor.begin(start)
        self._progress = self._before_latest = _Progress(start, self._bookmarks_at(start))

        def ends_before(item: WorkItem) -> bool:
            next(checks)
            if self._stream.sharded and group is not None and group.size() > 1:
                has_ended, is_last = self._ask_ranks(group, item.size > 0, not due[0].is_last)
                due[0] = due[0]._replace(is_last=is_last)
                return has_ended
            if not item.size and not self._stream.sharded:
                self._warn("the stream's last samples cannot give each rank one, so some batches have size 0")
            return not item.size and bool(self._stream.sharded)

        def deliver(item: WorkItem) -> None:
            step = due.popleft()
            assert isinstance(work.source, StreamSource)
            for sample in step.samples:
                del work.source.samples[sample.row]
            if not self.cursor.is_placed:
                self.cursor.place, self._before_latest = Place(start.epoch, item.delivered), self._progress
                self._progress = _Progress(self.cursor.place, step.bookmarks, step.is_last)

        return Loop(work, contextlib.closing(items), deliver, ends_before)

    def _ask_ranks(self, group: Any, has_batch: bool, has_next: bool) -> tuple[bool, bool]:
        """Asks the ranks whether the epoch has ended, and whether this step is its last."""
        flags = torch.tensor([has_batch, has_next], dtype=torch.int32, device="cpu")
        with_batch, with_next = td_all_reduce(flags, "sum", group=group).tolist()
        if 0 < with_batch < group.size():
            fate = "the others' remaining samples are left out" if self.drop_last else "those get batches of size 0"
            other = "gives them all" if self.drop_last else "ends the epoch there instead"
            ended = f"the stream has ended on {group.size() - with_batch} of {group.size()} ranks"
            self._warn(f"{ended}, so {fate}. drop_last={not self.drop_last} {other}")
        needed = group.size() if self.drop_last else 1
        return with_batch < needed, with_next < needed

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_user(f"Loader: {message}.")

    def _facts(self) -> dict[str, Any]:
        """Returns what all ranks must have in common for a loop."""
        return {**self._identity(), "batch size": self.largest_batch, "drop_last": self.drop_last}

    def _bookmarks_at(self, place: Place) -> list[Bookmark]:
        return self._progress.bookmarks if place.position and place == self._progress.place else []

    def _work(self, start: Place, keys: Iterable[Key], due: deque[_Step]) -> tuple[Work, Generator[Any, None, None]]:
        """Returns the work from `start` on, and its items. Each step is put in `due` as its item is taken."""
        shard, source, rows = self.sharding.shard(), StreamSource(self.source.reader, {}), dict[int, int]()
        self._check_declared(shard.world_size)
        steps = self._steps(start, list(keys), shard, self._bookmarks_at(start))

        def items() -> Generator[WorkItem, None, None]:
            with contextlib.closing(steps):
                for step in steps:
                    oldest = due[0].item.first if due else step.item.first
                    for position in list(itertools.takewhile(oldest.__gt__, rows)):
                        del rows[position]
                    due.append(step)
                    rows.update(enumerate((sample.row for sample in step.samples), step.item.first))
                    source.samples.update((sample.row, sample.values) for sample in step.samples)
                    yield step.item

        def rows_at(positions: np.ndarray) -> np.ndarray:
            return np.array([rows[position] for position in positions.tolist()], np.int64)

        taken = items()
        return Work(self.seed, start.epoch, rows_at, taken, source), taken

    def _steps(
        self, start: Place, keys: list[Key], shard: Shard, bookmarks: list[Bookmark]
    ) -> Generator[_Step, None, None]:
        size, count, is_sharded = self.largest_batch, self._readers.count, self._stream.sharded
        bookmarks = bookmarks or [Bookmark()] * count
        same = self._stream, self.source.reader, keys, self.seed, start.epoch, shard.rank if is_sharded else 0
        readings = [Reading(*same, number, count, size, bookmark) for number, bookmark in enumerate(bookmarks)]
        position = start.position // shard.world_size if is_sharded else start.position
        with contextlib.closing(self._readers.samples(readings)) as samples:
            bookmarks = list(bookmarks)
            for sample in itertools.islice(samples, position - sum(bookmark.taken for bookmark in bookmarks)):
                bookmarks[sample.reader] = sample.bookmark
            if not is_sharded:
                yield from _cut(samples, position, size, self.drop_last, shard, bookmarks)
                return
            steps = _cut(samples, position, size, self.drop_last, Shard(0, 1), bookmarks)
            for begin in itertools.count(start.position, size * shard.world_size):
                step = next(steps, None) or _Step(WorkItem(0, 0, 0), [], list(bookmarks), True)
                item = WorkItem(begin + size * shard.rank, step.item.size, begin + size * shard.world_size)
                yield step._replace(item=item)

    def _identity(self) -> dict[str, Any]:
        """What must be the same for a position to mean the same samples."""
        order = f"stream with shuffle_buffer={self._stream.shuffle_buffer}"
        return {"dataset": f"stream, {self.source.fingerprint()}", "order": order, "seed": self.seed}

    def _split(self) -> str:
        """Says how the stream splits itself. Within an epoch, that must stay the same too."""
        ranks = self.sharding.shard().world_size if self._stream.sharded else 1
        return f"{ranks} rank(s) of {self._readers.count} reader(s)"

    def state_dict(self, before_latest: bool = False) -> dict[str, Any]:
        """`before_latest` leaves out the latest batch, for a caller that has fetched it but not used it."""
        place, bookmarks, is_over = self._before_latest if before_latest else self._progress
        if self.cursor.is_placed:
            place = self.next_start()
            bookmarks = self._bookmarks_at(place)
        elif is_over:
            place, bookmarks = self.next_start(), []
        rank = self.sharding.shard().rank if self._stream.sharded else 0
        readers = {"split": self._split(), "rank": rank, "bookmarks": copy.deepcopy(list(map(list, bookmarks)))}
        return {"version": STREAM_VERSION, **self._identity(), **place._asdict(), **readers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        is_midway = isinstance(state, Mapping) and state.get("position")
        identity = self._identity() | ({"split": self._split()} if is_midway else {})
        place = saved_place(state, identity, ("rank", "bookmarks"))
        shard = self.sharding.shard() if self._stream.sharded else Shard(0, 1)
        bookmarks = _saved_bookmarks(state["bookmarks"], self._readers.count, place.position // shard.world_size)
        self.cursor.resume(place)
        self._progress = self._before_latest = _Progress(place, bookmarks if state["rank"] == shard.rank else [])


def _cut(
    samples: Iterator[Drawn], position: int, size: int, drop_last: bool, shard: Shard, bookmarks: list[Bookmark]
) -> Iterator[_Step]:
    """Cuts samples into steps as `Schedule` does, and moves the `bookmarks` along. It reads ahead to see the end."""
    step_size, ahead, failure = size * shard.world_size, list[Drawn](), None
    wanted = step_size + (step_size if drop_last else shard.world_size)
    while True:
        try:
            ahead += itertools.islice(samples, wanted - len(ahead))
        except BatchwireError as error:
            failure = error
        if failure and len(ahead) < step_size:  # The steps before the faulty sample are good.
            raise failure
        schedule = Schedule(position + (wanted if failure else len(ahead)), position, size, drop_last, shard)
        item = next(iter(schedule), None)
        if item is None:
            return
        taken, ahead = ahead[: item.delivered - position], ahead[item.delivered - position :]
        for sample in taken:
            bookmarks[sample.reader] = sample.bookmark
        yield _Step(item, taken[item.first - position :][: item.size], list(bookmarks), len(schedule) == 1)
        position = item.delivered


def _saved_bookmarks(entries: Any, readers: int, most_taken: int) -> list[Bookmark]:
    with contextlib.suppress(TypeError):
        bookmarks = [Bookmark(*entry) for entry in copy.deepcopy(entries)]
        are_sound = all(type(taken) is type(at) is int and 0 <= at <= taken for taken, at, _ in bookmarks)
        if are_sound and len(bookmarks) in (0, readers) and sum(taken for taken, *_ in bookmarks) <= most_taken:
            return bookmarks
    raise FormatError(f"the loader state is damaged: its bookmarks are {repr(entries)[:80]}")
