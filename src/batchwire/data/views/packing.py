"""Plans where each document lies in packed rows, from the lengths alone.

The rows are thought of as laid end to end, and a *place* counts tokens along them. A *stint* is a run of one document's
tokens at one place. Documents are reordered only within a *block* of neighbours, so that neighbouring rows read the
same part of the data. Saved loader state relies on every packing staying as it is.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numba import types
from numpy.typing import NDArray

from batchwire.native.indices import stretch_of
from batchwire.native.jit import Ints, Records, brief_kernel, intrinsic, kernel, routine
from batchwire.native.segments import SEGMENT
from batchwire.rng import below, rng_key_of

MOST_DOCUMENTS = 2**31 - 1

_BLOCK_ROWS, _BLOCK_DOCUMENTS = 1024, 1 << 17
_NO_SEED = -1


class Packing(NamedTuple):
    """It takes 20 bytes for each document, and 12 more for one that `"fit"` splits."""

    width: int
    """The tokens in a row."""
    extra: int
    """The tokens that follow each document: 1 if there is a separator, and otherwise 0."""
    lengths: Ints
    documents: NDArray[np.int32]
    """The document of each stint. The tail of a split document is `~document`."""
    places: Ints
    """Where each stint begins, and then the end of the last row. What does not fit before the next is left out."""
    block_documents: Ints
    """The first document of each block, and then the number of documents."""
    block_places: Ints

    @classmethod
    def plan(cls, lengths: Ints, width: int, extra: int, method: str, splits: bool, seed: int | None) -> Self:
        """With `"fit"`, a document that is too long is split if `splits`, and otherwise cut."""
        rng_key = _NO_SEED if seed is None else rng_key_of(seed, 0, "packing")
        blocks, stints = _blocks(lengths, width, extra, splits and method == "fit")
        documents, places = np.empty(stints, np.int32), np.empty(stints + 1, np.int64)
        if method == "fit":
            block_places = _fit(lengths, width, extra, splits, blocks, rng_key, documents, places)
        else:
            block_places = _concat(lengths, extra, blocks, rng_key, documents, places)
        places[-1] = block_places[-1] = -(-block_places[-1] // width) * width
        return cls(width, extra, lengths, documents, places, blocks, block_places)

    @property
    def rows(self) -> int:
        return int(self.places[-1]) // self.width

    def segments(self, rows: Ints) -> tuple[Records, Ints]:
        """The `SEGMENT`s of these rows in turn, and the document of each."""
        return _segments(self.width, self.extra, self.lengths, self.documents, self.places, rows)

    def document_spans(self, spans: Ints) -> Ints:
        """The spans of the documents that some spans of rows hold, in ascending order."""
        firsts = self.places.searchsorted(spans[:, 0] * self.width, "right") - 1
        ends = self.places.searchsorted(spans[:, 1] * self.width)
        stints = np.concatenate([self.documents[first:end] for first, end in zip(firsts, ends, strict=True)])
        held = np.unique(np.maximum(stints, ~stints)).astype(np.int64)
        gaps = np.flatnonzero(np.diff(held) > 1)
        return np.column_stack([held[np.append(0, gaps + 1)], held[np.append(gaps, -1)] + 1])


@routine
def _size(length: int, extra: int) -> int:
    """The tokens that a document takes. An empty one gets no separator."""
    return length + extra if length else 0


@kernel
def _blocks(lengths: Ints, width: int, extra: int, splits: bool) -> tuple[Ints, int]:
    """The bounds of the blocks, and the number of stints."""
    bounds, tokens, stints = [0], 0, 0
    for document in range(len(lengths)):
        size = _size(lengths[document], extra)
        tokens += size
        stints += 2 if splits and size > width and size % width else int(size > 0)
        end = document + 1
        if tokens >= _BLOCK_ROWS * width or end - bounds[-1] == _BLOCK_DOCUMENTS or end == len(lengths):
            bounds.append(end)
            tokens = 0
    return np.array(bounds), stints


@routine
def _order(count: int, rng_key: int, first: int) -> Ints:
    """The numbers up to `count`, which are shuffled if there is a seed. `first` tells one block from another."""
    order = np.empty(count, np.int64)
    for i in range(count):
        other = i if rng_key == _NO_SEED else below(rng_key, first + i, 0, i + 1)
        order[i] = order[other]
        order[other] = i
    return order


@kernel
def _concat(lengths: Ints, extra: int, blocks: Ints, rng_key: int, documents: NDArray[np.int32], places: Ints) -> Ints:
    """Fills in `documents` and `places`, and returns the places at which the blocks begin and end."""
    block_places, stint, place = np.zeros(len(blocks), np.int64), 0, 0
    for block in range(len(blocks) - 1):
        first = blocks[block]
        for i in _order(blocks[block + 1] - first, rng_key, first):
            if lengths[first + i]:
                documents[stint], places[stint] = first + i, place
                stint, place = stint + 1, place + lengths[first + i] + extra
        block_places[block + 1] = place
    return block_places


@kernel
def _fit(
    lengths: Ints,
    width: int,
    extra: int,
    splits: bool,
    blocks: Ints,
    rng_key: int,
    documents: NDArray[np.int32],
    places: Ints,
) -> Ints:
    """Like `_concat`. Rows come in the order of their first documents, and hold theirs in order."""
    block_places, stint, place = np.zeros(len(blocks), np.int64), 0, 0
    for block in range(len(blocks) - 1):
        first, count = blocks[block], blocks[block + 1] - blocks[block]
        shared = np.empty(count, np.int64)  # The tokens of each document that may share a row with others.
        for i in range(count):
            size = _size(lengths[first + i], extra)
            shared[i] = size if size <= width else size % width if splits else 0
        row_of = _best_fit(shared, _longest_first(shared, width, rng_key, first), width)
        leaders, following = np.full(count, -1), np.empty(count, np.int64)  # Each row's documents, as a linked list.
        for i in range(count - 1, -1, -1):
            if shared[i]:
                following[i], leaders[row_of[i]] = leaders[row_of[i]], i
        for i in range(count):
            size = _size(lengths[first + i], extra)
            if size > width:
                documents[stint], places[stint] = first + i, place
                stint, place = stint + 1, place + (size - shared[i] if splits else width)
            if shared[i] and leaders[row_of[i]] == i:
                member, used = i, 0
                while member >= 0:
                    is_tail = lengths[first + member] + extra > width
                    documents[stint], places[stint] = ~(first + member) if is_tail else first + member, place + used
                    stint, used, member = stint + 1, used + shared[member], following[member]
                place += width
        block_places[block + 1] = place
    return block_places


@routine
def _longest_first(sizes: Ints, width: int, rng_key: int, first: int) -> Ints:
    """A counting sort. With a seed each size counts for up to an eighth less, so that other documents meet."""
    ranks, starts = np.empty(len(sizes), np.int64), np.zeros(width + 2, np.int64)
    for i in range(len(sizes)):
        ranks[i] = width - sizes[i] + (0 if rng_key == _NO_SEED else below(rng_key, first + i, 1, sizes[i] // 8 + 1))
        starts[ranks[i] + 1] += 1
    for rank in range(width):
        starts[rank + 1] += starts[rank]
    ordered = np.empty(len(sizes), np.int64)
    for i in _order(len(sizes), rng_key, first):
        ordered[starts[ranks[i]]] = i
        starts[ranks[i]] += 1
    return ordered


@routine
def _best_fit(sizes: Ints, order: Ints, width: int) -> Ints:
    """Puts each size into the row that it leaves the least room in, and returns its row."""
    row_of, rows = np.empty(len(sizes), np.int64), 0
    # The rows with the same room are a stack, and a bit tells whether that has any. A new row can always be had.
    tops, beneath = np.full(width + 1, -1), np.empty(len(sizes), np.int64)
    has_rows = np.zeros(width // 64 + 1, np.int64)
    has_rows[width // 64] = 1 << width % 64
    for i in order:
        if not sizes[i]:
            continue
        word = sizes[i] // 64
        roomy = has_rows[word] & (-1 << sizes[i] % 64)
        while not roomy:
            word += 1
            roomy = has_rows[word]
        room = word * 64 + _lowest_bit(roomy)
        if room == width:
            row, rows = rows, rows + 1
        else:
            row = tops[room]
            tops[room] = beneath[row]
            if tops[room] < 0:
                has_rows[word] ^= 1 << room % 64
        room -= sizes[i]
        row_of[i], beneath[row], tops[room] = row, tops[room], row
        has_rows[room // 64] |= 1 << room % 64
    return row_of


@intrinsic
def _lowest_bit(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], context.get_constant(types.boolean, False))

    return types.int64(types.int64), generate


@brief_kernel
def _segments(
    width: int, extra: int, lengths: Ints, documents: NDArray[np.int32], places: Ints, rows: Ints
) -> tuple[Records, Ints]:
    firsts, total = np.empty(len(rows), np.int64), 0
    for i in range(len(rows)):
        firsts[i] = stint = stretch_of(places, rows[i] * width)
        while places[stint] < (rows[i] + 1) * width:
            stint, total = stint + 1, total + 1
    segments, owners, at = np.empty(total, SEGMENT), np.empty(total, np.int64), 0
    for i in range(len(rows)):
        stint, begin, end = firsts[i], rows[i] * width, (rows[i] + 1) * width
        while places[stint] < end:
            segment, is_tail = segments[at], documents[stint] < 0
            owners[at] = ~documents[stint] if is_tail else documents[stint]
            size, place = lengths[owners[at]] + extra, max(places[stint], begin)
            segment["row"], segment["length"] = i, lengths[owners[at]]
            segment["start"] = (size - size % width if is_tail else 0) + place - places[stint]
            segment["count"] = min(size - segment["start"], min(places[stint + 1], end) - place)
            stint, at = stint + 1, at + 1
    return segments, owners
