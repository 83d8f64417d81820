"""Which rows go into which part of `Dataset.split`. A seed gives the same parts everywhere, and for good."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from batchwire.arguments import Checks
from batchwire.errors import PlanError
from batchwire.native.jit import Ints
from batchwire.rng import permuted, rng_key_of

_check = Checks("split")


def split_rows(length: int, sizes: Sequence[float], seed: int, strata: Ints | None, groups: Ints | None) -> list[Ints]:
    """The rows of each part, in order. `strata` and `groups` have a number for each row, counting from 0."""
    seed = _check.integer("seed", seed)
    count = length if groups is None else int(groups.max(initial=-1)) + 1
    counts = _counts(sizes, count, "rows" if groups is None else "groups")
    order = _shuffled(count, seed, "split")
    if strata is not None:
        strata = strata if groups is None else _strata_of_groups(strata, groups)
        places = _shuffled(int(strata.max(initial=-1)) + 1, seed, "strata")
        order = order[np.argsort(places[strata[order]], kind="stable")]
    # Each part's turns are evenly spaced along the order, so every stratum, which is a run of it, is shared out alike.
    turns = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in counts])
    part_of = np.empty(count, np.int64)
    part_of[order] = np.repeat(np.arange(len(counts)), counts)[np.argsort(turns, kind="stable")]
    part_of = part_of if groups is None else part_of[groups]
    return [np.flatnonzero(part_of == part) for part in range(len(counts))]


def _shuffled(count: int, seed: int, purpose: str) -> Ints:
    return permuted(rng_key_of(seed, 0, purpose), np.arange(count, dtype=np.int64), count)


def _counts(sizes: Sequence[float], total: int, unit: str) -> list[int]:
    shares = _check.numbers("sizes", sizes)
    if min(shares) >= 0 and sum(shares) == total and all(isinstance(size, Integral) for size in np.ravel(sizes)):
        return list(map(int, shares))
    if min(shares) < 0 or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise _check.refusal("sizes", f"fractions that sum to 1, or counts that sum to the {total} {unit}", sizes)
    ends = np.floor(np.cumsum([0, *shares]) / sum(shares) * total + 0.5)
    counts: list[int] = np.diff(ends).astype(np.int64).tolist()
    for share, count in zip(shares, counts, strict=True):
        if share and not count:
            raise PlanError(f"split: {share:g} of {total} {unit} is none. Give a larger fraction, or counts")
    return counts


def _strata_of_groups(strata: Ints, groups: Ints) -> Ints:
    first_rows = np.unique(groups, return_index=True)[1]
    odd = np.flatnonzero(strata != strata[first_rows][groups])
    if len(odd):
        raise PlanError(
            f"split: rows {first_rows[groups[odd[0]]]} and {odd[0]} are one group of by=, but differ in the key of "
            "stratify=. Stratify by a key that is the same throughout a group, or leave it out"
        )
    return strata[first_rows]
