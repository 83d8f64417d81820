"""Lays all the items of a quasi-random epoch end to end, in runs that are cheap to read.

An item is a row, or an entry of the sorted `indices`. A *place* counts items along the runs. Saved loader state relies
on the runs staying as they are.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from batchwire.native.indices import stretch_of
from batchwire.native.jit import Ints, Records, brief_kernel
from batchwire.rng import bits, permuted

RUN = np.dtype([(name, np.int64) for name in ("start", "count", "first", "size", "offset", "stride")])
"""A run is `count` places from `start` on. Number `k` of them holds item `first + (offset + k * stride) % size`."""

# More runs to a window mix better, and longer ones read faster.
_FEWEST_RUNS, _MOST_RUNS, _RUN_BYTES = 512, 1024, 256 << 10


class Runs(ABC):
    """The runs of one epoch, numbered in the order in which they lie."""

    per_window: int
    """The most runs that a window holds."""

    @abstractmethod
    def run_at(self, place: int) -> int:
        """Returns the number of the run that holds a place."""

    @abstractmethod
    def starts(self, runs: Ints) -> Ints:
        """Returns the first place of each of these runs."""

    @abstractmethod
    def _describe(self, runs: Ints, table: Records) -> None:
        """Fills in which items these runs hold."""

    def windows(self, begin: int, end: int) -> Ints:
        """Cuts the places from `begin` to `end` evenly, between runs, and returns where each window starts."""
        first = self.run_at(begin)
        runs = self.run_at(end - 1) + 1 - first
        count = -(-runs // self.per_window)
        return np.maximum(self.starts(first + np.arange(count) * runs // count), begin)

    def table(self, begin: int, end: int) -> Records:
        """Returns the runs of a window, cut to fit it."""
        runs = np.arange(self.run_at(begin), self.run_at(end - 1) + 1)
        table, starts = np.empty(len(runs), RUN), self.starts(runs)
        self._describe(runs, table)
        table["start"] = np.maximum(starts, begin)
        table["count"] = np.diff(table["start"], append=end)
        table["offset"] = (table["offset"] + (table["start"] - starts) * table["stride"]) % table["size"]
        return table


class EvenRuns(Runs):
    """Runs of one length. Each window takes one from every stretch of the data, so it mirrors sorted data."""

    def __init__(self, rng_key: int, items: int, share: int, window: int, item_bytes: int) -> None:
        """A rank reads about `share` items in an epoch, and mixes up to `window` of them."""
        mixed = min(share, window)
        self._length = max(1, mixed // _MOST_RUNS, min(_RUN_BYTES // item_bytes, mixed // _FEWEST_RUNS))
        self._items, self._whole, self.per_window = items, items // self._length, window // self._length
        strata = mixed // self._length
        bounds, turns = np.arange(strata + 1) * self._whole // strata, permuted(rng_key, np.arange(strata), strata)
        self._firsts, self._sizes = bounds[turns], np.diff(bounds)[turns]
        self._rounds = self._whole // strata
        self._longer = np.flatnonzero(self._sizes > self._rounds)
        self._stride = _spreading_stride(self._rounds * (self._rounds + 1), self._rounds)
        draws = _draws(rng_key ^ 1, strata + 1)
        self._shifts, self._rotation = draws[1:] % self._sizes, draws[0] % items  # So each epoch has other runs.

    def run_at(self, place: int) -> int:
        return place // self._length

    def starts(self, runs: Ints) -> Ints:
        return runs * self._length

    def _describe(self, runs: Ints, table: Records) -> None:
        whole = runs < self._whole  # A shorter run, of the items left over, comes last.
        rounds, strata = np.divmod(runs[whole], len(self._sizes))
        last = rounds == self._rounds
        strata[last] = self._longer[strata[last]]
        chosen = runs.copy()
        chosen[whole] = self._firsts[strata] + (self._shifts[strata] + rounds * self._stride) % self._sizes[strata]
        table["first"], table["size"], table["stride"] = 0, self._items, 1
        table["offset"] = self._rotation + chosen * self._length


class PartRuns(Runs):
    """Each run is a part that is fetched whole. Ranks that share one each get rows from all over it."""

    def __init__(self, rng_key: int, bounds: Ints, per_window: int) -> None:
        self.per_window, count = per_window, len(bounds) - 1
        parts = permuted(rng_key, np.arange(count), count)
        self._firsts, self._sizes = bounds[parts], np.diff(bounds)[parts]
        self._starts: Ints = np.cumsum(self._sizes) - self._sizes
        self._offsets = _draws(rng_key ^ 1, count) % self._sizes

    def run_at(self, place: int) -> int:
        return int(np.searchsorted(self._starts, place, "right")) - 1

    def starts(self, runs: Ints) -> Ints:
        return self._starts.take(runs)

    def _describe(self, runs: Ints, table: Records) -> None:
        table["first"], table["size"], table["offset"] = self._firsts[runs], self._sizes[runs], self._offsets[runs]
        table["stride"] = [_spreading_stride(size, size) for size in self._sizes[runs].tolist()]


def _spreading_stride(coprime_to: int, size: int) -> int:
    """Steps of about 0.618 of a circle leave no large gap, however few are taken."""
    stride = max(size * 618_034 // 1_000_000, 1)
    while math.gcd(stride, coprime_to) > 1:
        stride += 1
    return stride


@brief_kernel
def _draws(rng_key: int, count: int) -> Ints:
    draws = np.empty(count, np.int64)
    for i in range(count):
        draws[i] = bits(rng_key, i) >> np.uint64(1)
    return draws


@brief_kernel
def items_at(table: Records, places: Ints) -> Ints:
    """Returns the items at places that count from the start of a window."""
    items, starts = np.empty(len(places), np.int64), table["start"]
    for i in range(len(places)):
        place = starts[0] + places[i]
        run = table[stretch_of(starts, place)]
        items[i] = run["first"] + (run["offset"] + (place - run["start"]) * run["stride"]) % run["size"]
    return items
