"""Puts rows into *groups*, each of which fits a token budget. Saved loader state relies on them staying as they are."""

import hashlib
import itertools

import numpy as np

from batchwire.native.jit import Ints, brief_kernel
from batchwire.rng import permuted

_BAND_BITS = 6
"""Lengths that share this many leading bits are one *band*. They differ by at most 3%."""


class Groups:
    """The rows lie in *slots*, and a group is a run of those. Their number and sizes are the same in every epoch.

    With `by_length`, the slots go from the band of the longest rows down, and each epoch shuffles the rows of a band
    among its slots. Otherwise the rows lie in the order given.
    """

    def __init__(self, lengths: Ints, max_tokens: int, most_rows: int, by_length: bool) -> None:
        self._rows: Ints | None = None
        if by_length and len(lengths):
            dropped = np.maximum(np.frexp(lengths)[1] - _BAND_BITS, 0)
            bands = -((dropped << _BAND_BITS) + (lengths >> dropped)).astype(np.int16)
            self._rows = np.argsort(bands, kind="stable")
            self._band_bounds = np.concatenate([[0], np.flatnonzero(np.diff(bands[self._rows])) + 1, [len(bands)]])
            longest = np.maximum.reduceat(lengths[self._rows], self._band_bounds[:-1])
            lengths = np.repeat(longest, np.diff(self._band_bounds))
        self.bounds = _cut(lengths, max_tokens, most_rows)
        """The first slot of each group, and then the number of slots."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def rows(self, rng_key: int, slots: Ints) -> Ints:
        """Returns the rows in some ascending slots, in the epoch that has this RNG key."""
        if self._rows is None:
            return slots
        bands, shuffled = self._band_bounds.searchsorted(slots, "right") - 1, np.empty_like(slots)
        for begin, end in runs_in(bands):
            band = int(bands[begin])
            first, last = self._band_bounds[band : band + 2].tolist()
            shuffled[begin:end] = first + permuted(rng_key ^ band, slots[begin:end] - first, last - first)
        return self._rows[shuffled]

    def digest(self) -> str:
        hashed = hashlib.sha256(self.bounds.data)
        hashed.update(b"" if self._rows is None else self._rows.data)
        return hashed.hexdigest()


def runs_in(values: Ints) -> list[tuple[int, int]]:
    """Returns where each run of equal values begins and ends."""
    edges = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return list(itertools.pairwise([0, *edges, len(values)])) if len(values) else []


@brief_kernel
def _cut(lengths: Ints, max_tokens: int, most_rows: int) -> Ints:
    """Each group takes as many of the next rows as fit."""
    bounds, groups, rows, longest = np.empty(len(lengths) + 1, np.int64), 0, most_rows, 0
    for slot in range(len(lengths)):
        rows, longest = rows + 1, max(longest, lengths[slot])
        if rows > most_rows or rows * longest > max_tokens:
            bounds[groups] = slot
            groups, rows, longest = groups + 1, 1, lengths[slot]
    bounds[groups] = len(lengths)
    return bounds[: groups + 1].copy()
