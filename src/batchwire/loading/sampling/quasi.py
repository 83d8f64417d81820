"""`shuffle="quasi"`: an order that reads long runs, and mixes them within a window.

The first split of an epoch between ranks gives each rank one stretch of the tape, which is cut into windows, and
each window is shuffled. That fixes the epoch's *sequence*. A resume at another size only deals out what is left of
the sequence, again one stretch to a rank. So a list of splits and a position say exactly what has been delivered.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from batchwire.data.source import Source
from batchwire.errors import PlanError
from batchwire.loading.sampling.order import Order, Rows
from batchwire.loading.sampling.readahead import Parts, Window
from batchwire.loading.sampling.runs import EvenRuns, PartRuns, Tape, items_at
from batchwire.loading.sampling.sharding import Schedule
from batchwire.native.jit import Ints, Records, brief_kernel
from batchwire.rng import permuted, rng_key_of

_GUESSED_BYTES = 128 << 10  # For a value that varies in size, in a source that does not know its own.


class QuasiOrder(Order):
    follows_splits = True

    def __init__(self, source: Source, seed: int, indices: Any, window_bytes: int) -> None:
        super().__init__(len(source), True, seed, indices, None, None)
        if self._indices is not None:
            self._indices = np.sort(self._indices)
        self._parts = Parts.of(source, self._indices, window_bytes)
        self._row_bytes = _row_bytes(source)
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
            window = f"{min(self._parts.per_window, len(self._parts.spans))} parts"
        return super().fingerprint().replace("shuffled", f"quasi-random in windows of {window}")

    def of(self, epoch: int) -> Rows:
        """Maps ascending positions of this rank's slices only."""
        return self._route(epoch).rows if len(self) else np.copy

    def windows(self, source: Source, epoch: int, start: int, window_bytes: int) -> Iterable[Window]:
        if not len(self):
            return ()
        route = self._route(epoch)
        return (Window(end, functools.partial(self._spans, runs)) for end, runs in route.windows(start))

    def _route(self, epoch: int) -> "_Route":
        stream = rng_key_of(self.seed, epoch, "runs")
        tape: Tape
        if self._parts is None:
            share = -(-len(self) // self.splits[0].shard.world_size)
            tape = EvenRuns(stream, len(self), share, self._window, self._row_bytes)
        else:
            tape = PartRuns(stream, self._parts.bounds, self._parts.per_window)
        return _Route(tape, self.splits, functools.partial(rng_key_of, self.seed, epoch), self._indices)

    def _spans(self, runs: Callable[[], Records]) -> Ints:
        table = runs()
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
    """One rank's way through an epoch's sequence, since the last split: pieces that each lie in one window."""

    def __init__(
        self, tape: Tape, splits: Sequence[Schedule], stream: Callable[[str], int], indices: Ints | None
    ) -> None:
        self._schedule, self._indices = splits[-1], indices
        self._slices = self._schedule.outline()
        bounds = [*_share_bounds(splits[0])[:-1].tolist(), splits[0].length]  # Dropped rows mix with the last share.
        starts = [tape.windows(begin, end) for begin, end in itertools.pairwise(bounds) if begin < end]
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
            return stream(f"window {number}"), tape.table(int(edges[number]), int(edges[number + 1]))

        self._window = window
        self._numbers: list[int] = (np.searchsorted(edges, self._pieces[:, 0], "right") - 1).tolist()

    def rows(self, positions: Ints) -> Ints:
        counts = _counts(positions, self._slices, self._schedule.step_size, self._schedule.batch_size)
        items, at = np.empty_like(counts), 0
        while at < len(counts):
            piece = bisect.bisect(self._counts, counts[at]) - 1
            until, number = bisect.bisect_left(counts, self._counts[piece + 1], at), self._numbers[piece]
            stream, table = self._window(number)
            begin, end = self._edges[number : number + 2].tolist()
            places = counts[at:until] + (self._pieces[piece, 0] - begin - self._counts[piece])
            items[at:until] = items_at(table, permuted(stream, places, end - begin))
            at = until
        return items if self._indices is None else self._indices[items]

    def windows(self, start: int) -> Iterator[tuple[int, Callable[[], Records]]]:
        """From position `start` on: the step boundary by which each window is used up, and its runs."""
        schedule = self._schedule
        for number, count in zip(self._numbers, self._counts[1:], strict=True):
            end = min(schedule.start + -(-count // schedule.batch_size) * schedule.step_size, schedule.length)
            if end > start:
                yield end, functools.partial(self._runs, number)

    def _runs(self, number: int) -> Records:
        return self._window(number)[1]


def _row_bytes(source: Source) -> int:
    if (stored := source.stored_bytes()) is not None:
        return max(stored // max(len(source), 1), 1)
    return max(sum(spec.nbytes if spec.kind == "array" else _GUESSED_BYTES for spec in source.specs.values()), 1)


def _share_bounds(split: Schedule) -> Ints:
    return np.concatenate([[0], np.cumsum(split.taken(split.length))])


def _select(pieces: Ints, begins: Ints, ends: Ints) -> Ints:
    """With `pieces` laid end to end, what lies from each of `begins` to its end. Pieces are cut, never joined."""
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
def _counts(positions: Ints, slices: Ints, step_size: int, batch_size: int) -> Ints:
    """How many samples this rank takes before each position. `slices` is a `Schedule.outline`."""
    counts = np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        at = len(slices) - 1
        while at > 0 and slices[at, 0] > positions[i]:
            at -= 1
        steps, within = divmod(positions[i] - slices[at, 0], step_size)
        counts[i] = slices[at, 1] + steps * batch_size + within
    return counts
