"""Shares out the last groups of a budgeted epoch, where their number is no multiple of the number of ranks."""

import heapq
from collections.abc import Sequence


def last_steps(sizes: Sequence[int], ranks: int) -> list[int]:
    """Returns how many groups each of the last steps takes, given the rows of the last groups, from a step's start on.

    A step with fewer groups than ranks cuts them up. If they have too few rows for that, it borrows whole groups from
    the step before, which is then short in its turn. So a step always ends between groups, which is where a resume
    starts. If no step has rows to spare, nothing is borrowed, and some ranks get no rows.
    """
    left_over = len(sizes) % ranks
    steps, end, count = list[int](), len(sizes), left_over
    while 0 < count < ranks:
        owed, rows = count, sum(sizes[end - count : end])
        while rows < ranks and count < end:
            count += 1
            rows += sizes[end - count]
        if rows < ranks:
            return [left_over]
        steps.append(count)
        end, count = end - count, ranks - (count - owed)
    return steps[::-1]


def share_of(sizes: Sequence[int], rank: int, ranks: int) -> tuple[int, int, int]:
    """Cuts a step's groups into a piece for each rank. Returns this rank's group, its first row there, and its rows."""
    pieces = [1] * len(sizes)
    largest = sorted((-float(size), group) for group, size in enumerate(sizes))
    for _ in range(min(ranks, sum(sizes)) - len(sizes)):
        _, group = largest[0]
        pieces[group] += 1
        heapq.heapreplace(largest, (-sizes[group] / pieces[group], group))
    for group, (size, count) in enumerate(zip(sizes, pieces, strict=True)):
        if rank < count:
            first = size * rank // count
            return group, first, size * (rank + 1) // count - first
        rank -= count
    return 0, 0, 0
