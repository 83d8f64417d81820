"""The sampler for data with numbered rows: an order for each epoch, shared out between ranks in steps of one size."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from batchwire.data.source import Source
from batchwire.errors import FormatError, MismatchError, warn_user
from batchwire.loading.sampling.base import ShardedSampler
from batchwire.loading.sampling.cursor import Cursor, Place
from batchwire.loading.sampling.order import Order
from batchwire.loading.sampling.protocol import Loop, Rows, Work, WorkItem
from batchwire.loading.sampling.readahead import Announcer
from batchwire.loading.sampling.saved import ROWS_VERSION, saved_place
from batchwire.loading.sampling.sharding import MOST_RANKS, Schedule, Shard, Sharding
from batchwire.schema import Key


class IndexedSampler(ShardedSampler):
    """Its state is a `Place`, which means the same at any world size and batch size.

    A *split* is the schedule by which an epoch was shared out from some position on. A resume at another size adds one.
    """

    def __init__(
        self, source: Source, order: Order, sharding: Sharding, batch_size: int, drop_last: bool, window_bytes: int
    ) -> None:
        super().__init__(sharding, min(batch_size, len(order)), drop_last)
        self.source, self.order, self.batch_size, self._window_bytes = source, order, batch_size, window_bytes
        self._splits: list[Schedule] = []  # Those of the cursor's epoch.
        self._resumed_global_batch: int | None = None  # That of the state, if the current epoch was resumed midway.
        self._has_warned_of_empty_batches = False

    def schedule(self, position: int = 0) -> Schedule:
        """Returns this rank's steps from a position to the end of an epoch."""
        return Schedule(len(self.order), position, self.batch_size, self.drop_last, self.sharding.shard())

    def next_start(self) -> Place:
        position = self.cursor.place.position
        return self.cursor.upcoming(self.cursor.is_placed and position > 0 and not self.schedule(position))

    def upcoming(self) -> Work:
        start = self.next_start()
        return self._work(start, self._splits_from(start))

    def _work(self, start: Place, splits: list[Schedule]) -> Work:
        return Work(self.order.seed, start.epoch, self.order.rows(start.epoch, splits), self.schedule(start.position))

    def _announcers(self, keys: Iterable[Key], start: Place, splits: list[Schedule]) -> list[Announcer]:
        return self.order.announcers(self.source, keys, self._window_bytes, start, splits)

    def begin(self, keys: Iterable[Key]) -> Loop:
        start = self.next_start()
        schedule, splits = self.schedule(start.position), self._splits_from(start)
        work = self._work(start, splits)
        self._warn_of_empty_batches(start)
        checks = self._agree_with_ranks(start, len(schedule), lambda: self._facts(start, work.rows))
        self._warn_of_a_shortened_epoch()
        self.cursor.begin(start)
        announcers = self._announcers(keys, start, splits)

        def deliver(item: WorkItem) -> None:
            next(checks)
            for announcer in announcers:
                announcer.delivered(item.delivered)
            if not self.cursor.is_placed:  # If several loops are open, the cursor follows the one that delivered last.
                self.cursor.place, self._splits = Place(start.epoch, item.delivered), splits

        return Loop(work._replace(items=_once_announced(work.items, announcers)), _running(announcers), deliver)

    def _splits_before(self, place: Place) -> list[Schedule]:
        return [split for split in self._splits if split.start < place.position]

    def _splits_from(self, start: Place) -> list[Schedule]:
        """Returns the splits that the epoch has had once a loop goes on from `start`."""
        splits, latest = self._splits_before(start), self.schedule(start.position)
        if splits and _sizes(splits[-1]) == _sizes(latest):
            latest = dataclasses.replace(latest, start=splits.pop().start)
        return [*splits, latest]

    def _facts(self, start: Place, rows: Rows) -> dict[str, Any]:
        """Returns what all ranks must have in common for a loop."""
        sizes = {"batch size": self.batch_size, "drop_last": self.drop_last, **self._history(start)}
        return {**self._identity, **sizes, "order of this epoch": self.order.epoch_fingerprint(rows)}

    def _shortage(self, start: Place) -> str | None:
        """Says why a loop from `start` on has batches without rows, if it has."""
        schedule = self.schedule(start.position)
        if not schedule.has_empty_batches:
            return None
        samples, ranks = schedule.length - schedule.start, schedule.shard.world_size
        return f"{samples} samples cannot give each of {ranks} ranks one in each of {len(schedule)} step(s)"

    def _warn_of_empty_batches(self, start: Place) -> None:
        shortage = None if self._has_warned_of_empty_batches else self._shortage(start)
        if shortage:
            self._has_warned_of_empty_batches = True
            warn_user(f"{shortage}, so some batches have size 0. drop_last=True avoids that.")

    def _warn_of_a_shortened_epoch(self) -> None:
        if self.cursor.is_placed:
            return
        was_resized = self._resumed_global_batch not in (None, self.schedule().step_size)
        if was_resized and self.cursor.place.position < len(self.order):
            warn_user(
                f"Epoch {self.cursor.place.epoch} was resumed at another batch size or world size, and left before its "
                "end. Lightning's Trainer does that unless it has batchwire's ExactResume callback."
            )
        self._resumed_global_batch = None

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return self._identity_of(self.order)

    def _identity_of(self, order: Order) -> dict[str, Any]:
        """What must be the same for a position to mean the same samples."""
        dataset = order.data_fingerprint(self.source)
        return {"dataset": dataset, "order": self._order_fingerprint(order), "seed": order.seed}

    def _order_fingerprint(self, order: Order) -> str:
        return order.fingerprint()

    def _history(self, place: Place) -> dict[str, Any]:
        """Returns what else fixes the samples that are left at `place`."""
        splits = [[split.start, *_sizes(split)] for split in self._splits_before(place)]
        return {"splits": splits} if self.order.follows_splits else {}

    def state_dict(self) -> dict[str, Any]:
        place = self.cursor.place
        if place.position == len(self.order) > 0 or (self.cursor.is_placed and self.cursor.hinted_epoch):
            place = self.next_start()
        state = {"version": ROWS_VERSION, **self._identity, **place._asdict()}
        progress = self.order.progress(place, self._splits[-1] if self._splits else self.schedule())
        return state | {"global_batch": self.schedule().step_size} | self._history(place) | progress

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        known = self.order.known_to(state)
        identity = self._identity if known is self.order else self._identity_of(known)
        place = self.order.resume(state, saved_place(state, identity, ["global_batch"]))
        if place.position > len(self.order):
            raise FormatError(f"the loader state is damaged: no epoch has {place}")
        self._splits = _saved_splits(state.get("splits"), len(self.order), place) if self.order.follows_splits else []
        self.cursor.resume(place)
        self._resumed_global_batch = state["global_batch"] if place.position else None

    def has_lost_progress(self, state: Mapping[str, Any]) -> bool:
        """Whether a mixture's sources would stand elsewhere in the next epoch, had this state been loaded."""
        if "sources" not in state or not self.cursor.is_placed:
            return False
        resumed = copy.copy(self)
        resumed.order, resumed.cursor = copy.copy(self.order), Cursor()
        try:
            resumed.load_state_dict(state)
        except MismatchError:  # The run goes on with other data.
            return False
        start, following = self.next_start(), Place(state["epoch"] + bool(state["position"]), 0)
        if start > following:  # Trainer has asked for a new loader since it resumed.
            return False
        return self.order.progress(start, self.schedule()) != resumed.order.progress(following, self.schedule())


def _once_announced(items: Iterable[WorkItem], announcers: list[Announcer]) -> Iterator[WorkItem]:
    for item in items:
        for announcer in announcers:
            announcer.await_rows(item)
        yield item


@contextlib.contextmanager
def _running(announcers: list[Announcer]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for announcer in announcers:
            stack.enter_context(announcer.running())
        yield


def _sizes(split: Schedule) -> tuple[int, int, bool]:
    return split.shard.world_size, split.batch_size, split.drop_last


def _saved_splits(entries: Any, length: int, place: Place) -> list[Schedule]:
    damaged = FormatError(f"the loader state is damaged: the splits {repr(entries)[:80]} do not lead to {place}")
    if not isinstance(entries, list | tuple):
        raise damaged
    splits, position = [], place.position
    for entry in reversed(entries):
        match entry:
            case [int(start), int(world_size), int(batch_size), bool(drop_last)] if (
                start >= 0 and 0 < world_size <= MOST_RANKS and batch_size > 0
            ):
                splits.append(Schedule(length, start, batch_size, drop_last, Shard(0, world_size)))
            case _:
                raise damaged
        if start >= position or not splits[-1].stops_at(position):
            raise damaged
        position = start
    if position:
        raise damaged
    return splits[::-1]
