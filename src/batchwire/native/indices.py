"""Searches in, and runs of, row numbers."""

import numpy as np

from batchwire.native.jit import Ints, brief_kernel, routine


@routine
def stretch_of(starts: Ints, place: int) -> int:
    """The last of the ascending `starts` that is at most `place`. It has no branch for a shuffle to upset."""
    at, count = 0, len(starts)
    while count > 1:
        half = count // 2
        at += half * int(starts[at + half] <= place)
        count -= half
    return at


@brief_kernel
def progressions(firsts: Ints, counts: Ints, step: int) -> Ints:
    """For each `i` in turn, `counts[i]` numbers that start at `firsts[i]` and are `step` apart."""
    total = 0
    for i in range(len(counts)):
        total += counts[i]
    out, at = np.empty(total, np.int64), 0
    for i in range(len(firsts)):
        for k in range(counts[i]):
            out[at + k] = firsts[i] + k * step
        at += counts[i]
    return out
