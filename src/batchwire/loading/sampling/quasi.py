"""`shuffle="quasi"`: an order that reads long runs, and mixes them within a window.

The rows are laid end to end in runs. The first split of an epoch between ranks gives each rank one share of those,
which is cut into windows, and each window is shuffled. That fixes the epoch's *sequence*. A resume at another size only
deals out what is left of the sequence, again one share to a rank. So a list of splits and a position say exactly what
has been delivered.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from batchwire.data.costs import guessed_row_bytes
from batchwire.data.source import Source
from batchwire.errors import PlanError
from batchwire.loading.sampling.cursor import Place
from batchwire.loading.sampling.order import Order
from batchwire.loading.sampling.protocol import Rows
from batchwire.loading.sampling.readahead import Announcement, Parts
from batchwire.loading.sampling.runs import EvenRuns, PartRuns, Runs, items_at
from batchwire.loading.sampling.sharding import Schedule
from batchwire.native.jit import Ints, Records, brief_kernel
from batchwire.rng import permuted, rng_key_of


class QuasiOrder(Order):
    """An order for data that is larger than memory."""

    follows_splits = True

    def __init__(self, source: Source, seed: int, indices: Ints | None, window_bytes: int) -> None:
        super().__init__(len(source), seed, None if indices is None else np.sort(indices))
        self._parts = Parts.of(source, self._indices, window_bytes)
        self._row_bytes = row_bytes(source)
        self._window = window_bytes // (2 * self._row_bytes)  # One is delivered while the next is read.
        if self._parts is None and not self._window:
            raise PlanError(
                f"window_bytes={window_bytes} is too small to mix rows of about {self._row_bytes} bytes. "
                "Make it hundreds of times that"
            )

    def fingerprint(self) -> str:
        if self._parts is None:
            window = f"{min(self._window, len(self))} rows of {self._row_bytes} bytes"
        else:
            window = f"{min(self._parts.at_once, len(self._parts.spans))} parts"
        return self._with_indices(f"quasi-random in windows of {window}")

    def rows(self, epoch: int, splits: Sequence[Schedule]) -> Rows:
        """The result maps only ascending positions, and only those of this rank's work items."""
        return self._route(epoch, splits).rows if len(self) else np.copy

    def read_ahead(
        self, source: Source, window_bytes: int, start: Place, splits: Sequence[Schedule]
    ) -> Iterable[Announcement]:
        if not len(self):
            return ()
        windows = self._route(start.epoch, splits).windows(start.position)
        return (Announcement(end, functools.partial(self._spans, table)) for end, table in windows)

    def _route(self, epoch: int, splits: Sequence[Schedule]) -> "_Route":
        rng_key = rng_key_of(self.seed, epoch, "runs")
        runs: Runs
        if self._parts is None:
            share = -(-len(self) // splits[0].shard.world_size)
            runs = EvenRuns(rng_key, len(self), share, self._window, self._row_bytes)
        else:
            runs = PartRuns(rng_key, self._parts.bounds, self._parts.at_once)
        return _Route(runs, splits, functools.partial(rng_key_of, self.seed, epoch), self._indices)

    def _spans(self, make_table: Callable[[], Records]) -> Ints:
        """Returns the spans of rows that the runs of a window cover."""
        table = make_table()
        if self._parts is not None:
            return self._parts.spans[np.searchsorted(self._parts.bounds, table["first"])]
        begins, ends = table["offset"], table["offset"] + table["count"]
        spans = np.stack([begins, np.minimum(ends, len(self))], axis=1)
        if ends.max() > len(self):  # One run goes round the end of the data.
            spans = np.vstack([spans, [0, ends.max() - len(self)]])
        spans = spans[np.argsort(spans[:, 0])]
        if self._indices is None:
            return spans
        return _as_spans(np.concatenate([self._indices[begin:end] for begin, end in spans]))


class _Route:
    """One rank's way through an epoch's sequence since the last split. Each of its pieces lies in one window."""

    def __init__(
        self, runs: Runs, splits: Sequence[Schedule], rng_key_for: Callable[[str], int], indices: Ints | None
    ) -> None:
        self._schedule, self._indices = splits[-1], indices
        self._outline = self._schedule.outline()
        bounds = [*_share_bounds(splits[0])[:-1].tolist(), splits[0].length]  # Dropped rows mix with the last share.
        starts = [runs.windows(begin, end) for begin, end in itertools.pairwise(bounds) if begin < end]
        self._edges = edges = np.concatenate([*starts, [splits[0].length]])

        left = np.stack([edges[:-1], edges[1:]], axis=1)
        for split, following in itertools.pairwise(splits):
            shares = _share_bounds(split)
            ends = np.append(shares[1:-1], split.length - split.start)
            left = _select(left, shares[:-1] + split.taken(following.start), ends)
        shares, rank = _share_bounds(self._schedule), self._schedule.shard.rank
        self._pieces = _select(left, shares[rank : rank + 1], shares[rank + 1 : rank + 2])
        self._counts: list[int] = [0, *np.cumsum(np.diff(self._pieces)).tolist()]

        @functools.lru_cache(4)
        def window(number: int) -> tuple[int, Records]:
            return rng_key_for(f"window {number}"), runs.table(int(edges[number]), int(edges[number + 1]))

        self._window = window
        self._numbers: list[int] = (np.searchsorted(edges, self._pieces[:, 0], "right") - 1).tolist()

    def rows(self, positions: Ints) -> Ints:
        counts = earlier_samples(positions, self._outline, self._schedule.step_size, self._schedule.batch_size)
        items, at = np.empty_like(counts), 0
        while at < len(counts):
            piece = bisect.bisect(self._counts, counts[at]) - 1
            until, number = bisect.bisect_left(counts, self._counts[piece + 1], at), self._numbers[piece]
            rng_key, table = self._window(number)
            begin, end = self._edges[number : number + 2].tolist()
            places = counts[at:until] + (self._pieces[piece, 0] - begin - self._counts[piece])
            items[at:until] = items_at(table, permuted(rng_key, places, end - begin))
            at = until
        return items if self._indices is None else self._indices[items]

    def windows(self, start: int) -> Iterator[tuple[int, Callable[[], Records]]]:
        """Yields, from position `start` on, the position by which each window is used up, and its table of runs."""
        schedule = self._schedule
        for number, count in zip(self._numbers, self._counts[1:], strict=True):
            end = min(schedule.start + -(-count // schedule.batch_size) * schedule.step_size, schedule.length)
            if end > start:
                yield end, functools.partial(self._runs, number)

    def _runs(self, number: int) -> Records:
        return self._window(number)[1]


def row_bytes(source: Source) -> int:
    """Returns the size of a row that windows are reckoned in."""
    stored = source.stored_bytes()
    if stored is not None:
        return max(stored // max(len(source), 1), 1)
    return max(guessed_row_bytes(source.specs), 1)


def _share_bounds(split: Schedule) -> Ints:
    return np.concatenate([[0], np.cumsum(split.taken(split.length))])


def _select(pieces: Ints, begins: Ints, ends: Ints) -> Ints:
    """Lays `pieces` end to end, and returns what lies from each of `begins` to its end. It never joins two pieces."""
    offsets = np.concatenate([[0], np.cumsum(np.diff(pieces))])
    cuts = np.unique(np.concatenate([offsets, begins, ends]))
    lows, lengths = cuts[:-1], np.diff(cuts)
    stretch, piece = np.searchsorted(begins, lows, "right") - 1, np.searchsorted(offsets, lows, "right") - 1
    firsts = pieces[piece, 0] + lows - offsets[piece]
    return np.stack([firsts, firsts + lengths], axis=1)[(stretch >= 0) & (lows < ends[stretch])]


def _as_spans(rows: Ints) -> Ints:
    gaps = np.flatnonzero(np.diff(rows) > 1)
    return np.stack([rows[np.append(0, gaps + 1)], rows[np.append(gaps, -1)] + 1], axis=1)


@brief_kernel
def earlier_samples(positions: Ints, outline: Ints, step_size: int, batch_size: int) -> Ints:
    """Counts the samples that this rank takes before each position. `outline` is a `Schedule.outline`."""
    counts = np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        at = len(outline) - 1
        while at > 0 and outline[at, 0] > positions[i]:
            at -= 1
        steps, within = divmod(positions[i] - outline[at, 0], step_size)
        counts[i] = outline[at, 1] + steps * batch_size + within
    return counts
