"""The sampler for `max_tokens=`. Its order is one of groups of rows, and each step gives a group to each rank.

So its state counts groups, which mean the same at any world size. A sample's position, on which its random draws
depend, is that of its group times the most rows that a group has, plus its own number in the group.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from batchwire.data import scans
from batchwire.data.source import Source
from batchwire.data.views.interleaving import Interleaving
from batchwire.data.views.mixture import Mixture, mixture_in
from batchwire.data.views.view import Selection
from batchwire.errors import PlanError
from batchwire.loading.sampling.cursor import Place
from batchwire.loading.sampling.grouping import Groups, runs_in
from batchwire.loading.sampling.indexed import IndexedSampler
from batchwire.loading.sampling.mixed import Draws, MixedOrder, seed_of
from batchwire.loading.sampling.order import Order, PlainOrder, ShuffledOrder
from batchwire.loading.sampling.protocol import Work, WorkItem
from batchwire.loading.sampling.readahead import Announcer
from batchwire.loading.sampling.sharding import Schedule, Sharding
from batchwire.loading.sampling.tail import last_steps, share_of
from batchwire.native.jit import Ints
from batchwire.rng import rng_key_of
from batchwire.schema import Key, quote

_STEPS_AT_ONCE = 256
_BORROWING_STEPS = 64  # How far back the end of an epoch looks for rows to spare.

_Drawing: TypeAlias = Callable[[Ints], Draws]


class Budget(NamedTuple):
    """What a batch may hold."""

    max_tokens: int
    most_rows: int | None
    multiples: Mapping[Key, int]
    """The keys whose stored lengths count, and what each one's padded length is rounded up to."""
    least_width: int
    """What any row counts as, at least."""

    def groups(self, source: Source, keys: Iterable[Key], by_length: bool, title: str = "") -> Groups:
        """Reads the length of every row. `keys` are what this source calls the keys, and `title` begins an error."""
        widths = np.full(len(source), self.least_width, np.int64)
        for key, (name, multiple) in zip(keys, self.multiples.items(), strict=True):
            lengths = scans.lengths(source, key)
            padded = np.maximum(lengths, source.specs[key].pad_to or 0)
            padded += -padded % multiple
            over = np.flatnonzero(padded > self.max_tokens)
            for row in over[:1].tolist():
                padding = f", or {padded[row]} with padding" if padded[row] > lengths[row] else ""
                raise PlanError(
                    f"has {lengths[row]} items{padding}, which is over max_tokens={self.max_tokens}. Raise that to "
                    f"{padded.max()}, or leave out the {len(over)} row(s) that are too long, with dataset.select"
                ).at(title + source.name(row), sample=row, key=name)
            np.maximum(widths, padded, out=widths)
        return Groups(widths, self.max_tokens, self.most_rows or self.max_tokens, by_length)


class BudgetedSampler(IndexedSampler):
    """A mixture's sources each have groups of their own, so that they still give all their rows before they repeat."""

    def __init__(
        self,
        source: Source,
        budget: Budget,
        shuffle: bool,
        seed: int,
        indices: Ints | None,
        sharding: Sharding,
        drop_last: bool,
        window_bytes: int,
    ) -> None:
        kind = ShuffledOrder if shuffle else PlainOrder
        self.budget, self._indices, self._is_shuffled = budget, indices, shuffle
        mixture, keys = mixture_in(source, budget.multiples)
        order: Order
        if mixture is None or indices is not None:
            chosen = source if indices is None else Selection(source, indices)
            self._groups, self._seeds = [budget.groups(chosen, budget.multiples, shuffle)], [seed]
            order = kind(len(self._groups[0]), seed, None)
        else:
            named = zip(mixture.names, mixture.sources, strict=True)
            self._groups = [budget.groups(one, keys, shuffle, f"source {quote(name)}, ") for name, one in named]
            self._seeds = [seed_of(name, seed) for name in mixture.names]
            orders = [kind(len(groups), one, None) for groups, one in zip(self._groups, self._seeds, strict=True)]
            order = _mixed_order(mixture, seed, orders)
        super().__init__(source, order, sharding, 1, drop_last, window_bytes)
        self._sizes = np.concatenate([np.diff(groups.bounds) for groups in self._groups])
        self._first_groups = np.cumsum([0, *map(len, self._groups)])
        self.largest_batch = int(self._sizes.max(initial=1))

    def _order_fingerprint(self, order: Order) -> str:
        sources = order.numbers.values() if isinstance(order, MixedOrder) else [0]
        digests = sorted(self._groups[source].digest() for source in sources)
        hashed = hashlib.sha256(" ".join(digests).encode())
        hashed.update(b"" if self._indices is None else self._indices.data)
        cap = f" and {self.budget.most_rows} rows" if self.budget.most_rows else ""
        groups = f"in groups of up to {self.budget.max_tokens} tokens{cap}, {hashed.hexdigest()[:16]}"
        return f"{order.fingerprint()}, {groups}"

    def _drawing(self, start: Place) -> _Drawing:
        schedule = self.schedule(start.position)
        if isinstance(self.order, MixedOrder):
            return self.order.draws(start.epoch, schedule)
        groups = self.order.rows(start.epoch, [schedule])
        return lambda places: Draws(np.zeros_like(places), np.full_like(places, start.epoch), groups(places))

    def _work(self, start: Place, splits: list[Schedule]) -> Work:
        drawing = self._drawing(start)
        items = self._items(drawing, self.schedule(start.position))
        return Work(self.order.seed, start.epoch, functools.partial(self._rows, drawing), items)

    def _rows(self, drawing: _Drawing, positions: Ints) -> Ints:
        places, within = np.divmod(positions, self.largest_batch)
        runs, rows = runs_in(places), np.empty_like(positions)
        draws = drawing(places[[begin for begin, _ in runs]])
        for (begin, end), source, number, group in zip(runs, *(values.tolist() for values in draws), strict=True):
            groups, rng_key = self._groups[source], rng_key_of(self._seeds[source], number, "bands")
            some = groups.rows(rng_key, groups.bounds[group] + within[begin:end])
            if isinstance(self.order, MixedOrder):
                some = self.order.mixture.interleaving.places_of(np.full_like(some, source), some)
            rows[begin:end] = some
        return rows if self._indices is None else self._indices[rows]

    def _sizes_at(self, drawing: _Drawing, places: Ints) -> list[int]:
        sources, _, groups = drawing(places)
        return list(self._sizes[self._first_groups[sources] + groups].tolist())

    def _tail(self, drawing: _Drawing, schedule: Schedule) -> list[list[int]]:
        """Returns the sizes of the groups in each of the last steps, which have to be cut up."""
        ranks = schedule.shard.world_size
        if schedule.drop_last or not (schedule.length - schedule.start) % ranks:
            return []
        first = schedule.start + max(len(schedule) - _BORROWING_STEPS, 0) * ranks
        sizes = self._sizes_at(drawing, np.arange(first, schedule.length))
        counts = last_steps(sizes, ranks)
        ends = len(sizes) - sum(counts) + np.cumsum(counts)
        return [sizes[end - count : end] for count, end in zip(counts, ends.tolist(), strict=True)]

    def _items(self, drawing: _Drawing, schedule: Schedule) -> Iterator[WorkItem]:
        (rank, ranks), tail = schedule.shard, self._tail(drawing, schedule)
        place = schedule.start + (len(schedule) - len(tail)) * ranks
        last = schedule.start + len(schedule) * ranks
        for first in range(schedule.start, place, _STEPS_AT_ONCE * ranks):
            begins = np.arange(first, min(first + _STEPS_AT_ONCE * ranks, place), ranks)
            for begin, size in zip(begins.tolist(), self._sizes_at(drawing, begins + rank), strict=True):
                delivered = schedule.length if begin + ranks == last else begin + ranks
                yield WorkItem((begin + rank) * self.largest_batch, size, delivered)
        for sizes in tail:
            group, first, size = share_of(sizes, rank, ranks)
            yield WorkItem((place + group) * self.largest_batch + first, size, place + len(sizes))
            place += len(sizes)

    def _shortage(self, start: Place) -> str | None:
        schedule = self.schedule(start.position)
        tail, ranks = self._tail(self._drawing(start), schedule), schedule.shard.world_size
        if not tail or sum(tail[-1]) >= ranks:
            return None
        return f"The {sum(tail[-1])} sample(s) of the last step cannot give each of {ranks} ranks one"

    def _announcers(self, keys: Iterable[Key], start: Place, splits: list[Schedule]) -> list[Announcer]:
        """Groups are no spans of rows. The system reads ahead by itself in a local file that is read in order."""
        is_in_order = not self._is_shuffled and self._indices is None and self.source.read_ahead.parts() is None
        is_scattered = not is_in_order or isinstance(self.order, MixedOrder)
        return [Announcer(self.source, keys, None if is_scattered else (), self._window_bytes)]

    def samples(self) -> int:
        return sum(item.size for item in self._work(Place(self.next_start().epoch, 0), []).items)


def _mixed_order(mixture: Mixture, seed: int, orders: Sequence[Order]) -> MixedOrder:
    """The sources take turns by groups, so often that each has its share of the rows."""
    groups, rows = np.array(list(map(len, orders))), np.array(list(map(len, mixture.sources)))
    shares = (np.array(mixture.shares) * groups / rows).tolist()
    interleaving = Interleaving(shares)
    whole = np.flatnonzero(mixture.interleaving.counts(len(mixture)) >= rows)  # These give all their rows in an epoch.
    covering = int(interleaving.places_of(whole, groups[whole] - 1).max(initial=0)) + 1
    return MixedOrder(mixture, seed, orders, interleaving, max(round(len(mixture) * math.fsum(shares)), covering))
