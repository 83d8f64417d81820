"""Shares rows out among ranks by their cost, and among micro-batches by their length. Nothing here communicates."""

import bisect
import heapq

import numpy as np


def among_ranks(costs: np.ndarray, size: int, equal_counts: bool) -> np.ndarray:
    """Returns a rank for each item, such that no two ranks' loads differ by more than the largest cost.

    Items go from the heaviest down to the rank with the least load. With `equal_counts`, they go in rounds in which
    each rank gets one.
    """
    order, ranks = np.argsort(-costs, kind="stable"), np.empty(len(costs), np.int64)
    loads = [(0.0, 0, rank) for rank in range(size)]  # The count breaks ties, which spreads items that cost nothing.
    served: list[tuple[float, int, int]] = []
    for item, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        if not loads:
            loads, served = served, []
        load, count, rank = heapq.heappop(loads)
        ranks[item] = rank
        heapq.heappush(served if equal_counts else loads, (load + cost, count + 1, rank))
    return ranks


def padded_parts(lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Returns the fewest lists of rows in each of which rows times the longest length is within the budget."""
    order, parts = np.argsort(-lengths, kind="stable"), []
    while len(order):
        count = budget // max(int(lengths[order[0]]), 1)
        parts.append(order[:count])
        order = order[count:]
    return parts


def packed_parts(lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Returns lists of rows in each of which the sum of lengths is within the budget, by best fit from the longest."""
    order = np.argsort(-lengths, kind="stable")
    parts: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # Each part's free tokens and its number, in ascending order.
    for row, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        best = bisect.bisect_left(rooms, (length, 0))
        if best == len(rooms):
            rooms.append((budget, len(parts)))
            parts.append([])
        room, part = rooms.pop(best)
        parts[part].append(row)
        bisect.insort(rooms, (room - length, part))
    return [np.array(part) for part in parts]


def divided(parts: list[np.ndarray], lengths: np.ndarray, count: int) -> list[np.ndarray]:
    """Halves the heaviest parts until there are `count`, and returns them from the heaviest down.

    A part is empty only if there are fewer rows than that.
    """

    def entry(part: np.ndarray) -> tuple[bool, int, list[int]]:
        return len(part) < 2, -int(lengths[part].sum()), part.tolist()

    heap = sorted(map(entry, parts))
    while heap and len(heap) < count and not heap[0][0]:
        rows = np.array(heapq.heappop(heap)[2])
        heapq.heappush(heap, entry(rows[::2]))
        heapq.heappush(heap, entry(rows[1::2]))
    filled = [np.sort(rows) for _, _, rows in sorted(heap, key=lambda each: each[1])]
    return filled + [np.empty(0, np.int64) for _ in range(count - len(filled))]
