"""The order of a mixture. Its sources take turns, and each goes through its own rows in *passes* that outlast epochs.

Each pass is an epoch of an ordinary order of that source, so it is shuffled, or read in runs, as that order has it.
"""

import copy
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from batchwire.data.source import Source
from batchwire.data.views.interleaving import Interleaving
from batchwire.data.views.mixture import Mixture, mixture_in
from batchwire.errors import MismatchError, PlanError
from batchwire.loading.sampling.cursor import Place
from batchwire.loading.sampling.order import Order, PlainOrder, ShuffledOrder
from batchwire.loading.sampling.progress import Progress, Turns
from batchwire.loading.sampling.protocol import Rows
from batchwire.loading.sampling.quasi import QuasiOrder, earlier_samples, row_bytes
from batchwire.loading.sampling.readahead import Announcement, Announcer
from batchwire.loading.sampling.sharding import Schedule, Shard
from batchwire.native.jit import Ints
from batchwire.rng import rng_key_of
from batchwire.schema import Key, quote


class Draws(NamedTuple):
    """What is drawn at some positions: from which source, in which of its passes, and which of its items."""

    sources: Ints
    passes: Ints
    items: Ints


class MixedOrder(Order):
    """`orders` has the order of each source's items, which are its rows unless a token budget groups those."""

    def __init__(
        self, mixture: Mixture, seed: int, orders: Sequence[Order], interleaving: Interleaving, length: int
    ) -> None:
        super().__init__(length, seed, None)
        self.mixture, self.orders, self.interleaving = mixture, orders, interleaving
        self.numbers = {name: number for number, name in enumerate(mixture.names)}
        """The sources that the fingerprints cover, each with its number."""
        self._resumed = self._no_progress = Progress.none(len(orders))

    @classmethod
    def of_rows(cls, mixture: Mixture, shuffle: Any, seed: int, window_bytes: int) -> "MixedOrder":
        orders: list[Order] = []
        for name, source in zip(mixture.names, mixture.sources, strict=True):
            source_seed, window = seed_of(name, seed), _window_of_each(mixture, window_bytes)
            if shuffle == "quasi" and not _fits(source, window):
                try:
                    orders.append(QuasiOrder(source, source_seed, None, window))
                except PlanError:  # Its message would quote this source's part as the user's argument.
                    raise PlanError(
                        f"window_bytes={window_bytes} leaves each of {len(mixture.sources)} sources {window} bytes, "
                        f"too few to mix rows of about {row_bytes(source)} bytes in source {quote(name)}. Give each "
                        "source hundreds of times that"
                    ) from None
            else:
                orders.append((ShuffledOrder if shuffle else PlainOrder)(len(source), source_seed, None))
        return cls(mixture, seed, orders, mixture.interleaving, len(mixture))

    def data_fingerprint(self, source: Source) -> str:
        """It leaves the weights out, so that a run can go on under others."""
        fingerprints = sorted((name, self.mixture.sources[at].fingerprint()) for name, at in self.numbers.items())
        return f"a mixture of {len(fingerprints)} sources, {_digest(fingerprints)}"

    def fingerprint(self) -> str:
        fingerprints = sorted((name, self.orders[at].fingerprint()) for name, at in self.numbers.items())
        kinds = sorted({fingerprint.split()[0] for _, fingerprint in fingerprints})
        return f"mixed, {' and '.join(kinds)}, {_digest(fingerprints)}"

    def epoch_fingerprint(self, rows: Rows) -> str:
        weights = dict(zip(self.mixture.names, self.mixture.shares, strict=True))
        return f"{len(self)} positions, weights and progress {_digest([weights, self._resumed])}"

    def rows(self, epoch: int, splits: Sequence[Schedule]) -> Rows:
        draws = self.draws(epoch, splits[-1])

        def rows(positions: Ints) -> Ints:
            sources, _, items = draws(positions)
            return self.mixture.interleaving.places_of(sources, items)

        return rows

    def draws(self, epoch: int, schedule: Schedule) -> Callable[[Ints], Draws]:
        """Returns a function of positions, for a loop that begins where the schedule does."""
        return self._course(Place(epoch, schedule.start), schedule).draws

    def _course(self, start: Place, schedule: Schedule) -> "_Course":
        progress = self._resumed if start >= self._resumed.place else self._no_progress
        return _Course(self.orders, self.interleaving, progress, start, schedule)

    def announcers(
        self, source: Source, keys: Iterable[Key], window_bytes: int, start: Place, splits: Sequence[Schedule]
    ) -> list[Announcer]:
        course, keys = self._course(start, splits[-1]), mixture_in(source, keys)[1]
        window, announcers = _window_of_each(self.mixture, window_bytes), []
        for number in np.flatnonzero(self.mixture.shares).tolist():
            one = self.mixture.sources[number]
            is_scattered = isinstance(self.orders[number], ShuffledOrder) or _fits(one, window)
            announcements = None if is_scattered else course.announcements(number, one, window)
            announcers.append(Announcer(one, keys, announcements, window))
        return announcers

    def progress(self, place: Place, schedule: Schedule) -> dict[str, Any]:
        course, entries = self._course(place, schedule), {}
        for number, (name, given) in enumerate(zip(self.mixture.names, course.given, strict=True)):
            current, item = divmod(given, len(self.orders[number]))
            entries[name] = {
                "given": given,
                "splits": [split for split in course.splits(number, current) if split[0] < item],
            }
        return {"sources": entries}

    def known_to(self, state: Mapping[str, Any]) -> Self:
        saved = state.get("sources") if isinstance(state, Mapping) else None
        if not isinstance(saved, Mapping):
            return self
        for name in (name for name in saved if name not in self.numbers):
            raise MismatchError(
                f"the state is from a mixture with the source {quote(name)}, which this one lacks. Keep it under "
                "that name, with a weight of 0 to rest it"
            )
        known = copy.copy(self)
        known.numbers = {name: self.numbers[name] for name in saved}
        has_grown = len(saved) < len(self.numbers) and state.get("dataset") == known.data_fingerprint(self.mixture)
        if has_grown and any(one.follows_splits for one in self.orders) and state.get("order") != known.fingerprint():
            raise MismatchError(
                f'the state is from another order. With shuffle="quasi" the sources divide window_bytes equally, so it '
                f"must be {len(self.numbers)}/{len(saved)} of what it was, and shuffle= must stay the same"
            )
        return known

    def resume(self, state: Mapping[str, Any], place: Place) -> Place:
        place = Place(place.epoch, min(place.position, len(self)))  # Other weights can make an epoch shorter.
        sizes = dict(zip(self.mixture.names, map(len, self.orders), strict=True))
        self._resumed = Progress.of_state(state.get("sources"), place, sizes)
        return place


class _Course:
    """One rank's way through the sources, from a place to the end of its epoch.

    If any source is read in runs, the ranks read *apart*: each takes every `world_size`th draw. As a turn then has one
    draw for each rank, that is also every `world_size`th item of each source, and a quasi order keeps those together.
    """

    def __init__(
        self, orders: Sequence[Order], interleaving: Interleaving, progress: Progress, start: Place, schedule: Schedule
    ) -> None:
        self._orders, self._progress, self._schedule = orders, progress, schedule
        self._width = schedule.shard.world_size if any(order.follows_splits for order in orders) else 1
        self._turns = Turns(interleaving, progress, self._width)
        self._total = progress.total_at(start, schedule)
        self._sizes = np.array(list(map(len, orders)), np.int64)
        self._outline = schedule.outline()
        self._pass = functools.lru_cache(4 * len(orders))(self._pass_uncached)
        self.given: list[int] = self._turns.given(self._total).tolist()

    def draws(self, positions: Ints) -> Draws:
        sources, numbers = self._turns.draws(self._total + self._draws_before(positions))
        passes, places = np.divmod(numbers, self._sizes[sources])
        ranks, items = places % self._width, np.empty_like(places)
        by_source = np.argsort(sources, kind="stable")
        groups = np.stack([sources, passes, ranks], axis=1)[by_source]
        edges = (np.flatnonzero(np.diff(groups, axis=0).any(axis=1)) + 1).tolist()
        for begin, end in itertools.pairwise([0, *edges, len(items)] if len(items) else []):
            some = by_source[begin:end]
            items[some] = self._pass(*groups[begin].tolist())(places[some])
        return Draws(sources, passes, items)

    def _draws_before(self, positions: Ints) -> Ints:
        """Returns how many draws of this loop, on all ranks, come before that of each position."""
        schedule, before = self._schedule, positions - self._schedule.start
        if self._width == 1:
            return before
        counts = earlier_samples(positions, self._outline, schedule.step_size, schedule.batch_size)
        dealt = counts * self._width + schedule.shard.rank
        # A last step that borrows has one sample for each rank, and may follow a step that was uneven.
        borrows = not schedule.drop_last and 0 < (schedule.length - schedule.start) % schedule.step_size < self._width
        return np.where(positions >= schedule.length - self._width, before, dealt) if borrows else dealt

    def splits(self, source: int, number: int) -> list[list[int]]:
        """Returns the splits of one pass, as a saved state has them."""
        if not self._orders[source].follows_splits:
            return []
        resumed_pass, item = divmod(self._progress.given[source], len(self._orders[source]))
        earlier = self._progress.splits[source] if number == resumed_pass else []
        if not earlier:
            return [[0, self._width]]
        return earlier if earlier[-1][1] == self._width else [*earlier, [item, self._width]]

    def _schedules(self, source: int, number: int, item: int) -> list[Schedule]:
        """Returns the splits of one pass for the source's order, as seen by the rank that gets this item."""
        size = len(self._orders[source])
        splits = self.splits(source, number)
        return [_ByTurns(size, start, 1, False, Shard((item - start) % ranks, ranks)) for start, ranks in splits]

    def _pass_uncached(self, source: int, number: int, item: int) -> Rows:
        return self._orders[source].rows(number, self._schedules(source, number, item))

    def announcements(self, number: int, source: Source, window_bytes: int) -> Iterator[Announcement]:
        """Yields those of one source's passes, with their ends as positions in the epoch."""
        schedule, order, given = self._schedule, self._orders[number], self.given[number]
        last = int(self._turns.given(self._total + schedule.length - schedule.start)[number])
        if last == given:
            return
        ours = given + self._total + schedule.shard.rank - self._turns.number_of(number, given)
        for first in range(given - given % len(order), last, len(order)):
            start = Place(first // len(order), max(given - first, 0))
            splits = self._schedules(number, start.epoch, ours - first)
            for end, spans in order.read_ahead(source, window_bytes, start, splits) or ():
                before = self._turns.number_of(number, min(first + end, last) - 1) - self._total
                yield Announcement(schedule.start + before + 1, spans)
                if first + end >= last:
                    return


class _ByTurns(Schedule):
    """A pass that ranks take an item of in turn. Unlike an epoch, it can stop when only some have had theirs."""

    def taken(self, position: int) -> Ints:
        rounds, over = divmod(position - self.start, self.shard.world_size)
        return rounds + (np.arange(self.shard.world_size) < over).astype(np.int64)


def seed_of(name: str, seed: int) -> int:
    """Returns the seed of one source's order. It goes by the name, so that the sources may be listed in any order."""
    return rng_key_of(seed, 0, f"source {name}")


def _window_of_each(mixture: Mixture, window_bytes: int) -> int:
    """The sources share the window equally, since a source's order must not change with the weights."""
    return max(window_bytes // len(mixture.sources), 1)


def _fits(source: Source, window_bytes: int) -> bool:
    """Whether the source is small enough to be held whole."""
    return len(source) * row_bytes(source) <= window_bytes // 2


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
