"""Writes packed rows from the documents that they hold. A *segment* is the part of one document that is in one row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire.native.jit import Bytes, Ints, Records, brief_kernel, kernel, routine
from batchwire.native.memory import CACHE_LINE, address_of, array_at, copy, prefetch

SEGMENT = np.dtype([(name, np.int64) for name in ("row", "length", "start", "count")])
"""`count` tokens from `start` on, of a document that has `length`. The token after its last is the separator.

A row's segments follow each other, and every row has at least one.
"""
NO_LOSS = -100


@brief_kernel
def first_misfit(segments: Records, refs: Records) -> int:
    """The first segment whose document has not the length that was planned for, or -1. The writers need -1."""
    for i in range(len(segments)):
        if refs[i]["count"] != segments[i]["length"]:
            return i
    return -1


@kernel
def write_tokens(
    segments: Records,
    token_refs: Records,
    token_like: NDArray[Any],
    label_refs: Records,
    label_like: NDArray[Any],
    separator: int,
    pad_value: int,
    targets: tuple[Records, Records, Records],
) -> None:
    """Writes the int64 tokens, positions and labels of each row. The padding is one more segment, with no loss.

    There is a ref for each segment's document, whose numbers have the dtype of the `like` beside it.
    """
    at = 0
    for i in range(len(segments)):
        row, length = segments[i]["row"], segments[i]["length"]
        start, count = segments[i]["start"], segments[i]["count"]
        is_last = i + 1 == len(segments) or segments[i + 1]["row"] != row
        if i + 1 < len(segments):  # Each document is a cache miss.
            ahead = token_refs[i + 1]["address"] + segments[i + 1]["start"] * token_like.itemsize
            for offset in range(0, 8 * CACHE_LINE, CACHE_LINE):
                prefetch(ahead + offset)
        tokens, positions, labels = _rest(targets[0], row, at), _rest(targets[1], row, at), _rest(targets[2], row, at)
        given_labels = array_at(label_refs[i]["address"], length, label_like.dtype)
        stored = min(count, length - start)
        _widen(tokens, array_at(token_refs[i]["address"], length, token_like.dtype)[start:], stored)
        _widen(labels, given_labels[start:], stored)
        if stored < count:
            tokens[stored] = separator
            labels[stored] = NO_LOSS if np.int64(given_labels[length - 1]) == NO_LOSS else separator
        labels[0] = NO_LOSS
        for k in range(count):
            positions[k] = k
        if is_last:
            tokens, positions, labels = tokens[count:], positions[count:], labels[count:]
            for k in range(len(tokens)):
                tokens[k], positions[k], labels[k] = pad_value, k, NO_LOSS
        at = 0 if is_last else at + count


@routine
def _rest(targets: Records, row: int, at: int) -> Ints:
    return array_at(targets[row]["address"], targets[row]["length"] // 8, np.int64)[at:]  # type: ignore[no-any-return]


@routine
def _widen(target: Ints, source: NDArray[Any], count: int) -> None:
    for k in range(count):
        target[k] = source[k]


@kernel
def write_items(segments: Records, refs: Records, blank: Bytes, targets: Records) -> None:
    """Writes a key that has an item for each token. A separator repeats the last item. `blank` is one of padding."""
    at, item_bytes = 0, len(blank)
    for i in range(len(segments)):
        row, length = segments[i]["row"], segments[i]["length"]
        start, count = segments[i]["start"], segments[i]["count"]
        target = array_at(targets[row]["address"], targets[row]["length"], np.uint8)
        stored = min(count, length - start)
        copy(target, at, refs[i]["address"] + start * item_bytes, stored * item_bytes)
        if stored < count:
            copy(target, at + stored * item_bytes, refs[i]["address"] + (length - 1) * item_bytes, item_bytes)
        at += count * item_bytes
        if i + 1 == len(segments) or segments[i + 1]["row"] != row:
            for offset in range(at, len(target), item_bytes):
                copy(target, offset, address_of(blank), item_bytes)
            at = 0
