"""The seek index of a JPEG: points from which its coded data can be read. `docs/format.md` describes its bytes.

An index is tied to its file's content. A stored one ends with a hash of the file and of itself, and one that is built
while reading is kept under the file's hash. So no index is used after its file has changed, or once it is damaged.
"""

import itertools
import threading
from collections import OrderedDict

import numpy as np

from batchwire.codecs.jpeg_header import Scan, read_scan
from batchwire.codecs.jpeg_huffman import BROKEN, MARKS, PREDICTOR, Coded, read_coded, walk
from batchwire.native.jit import Bytes, Ints, Records, kernel, routine
from batchwire.native.memory import address_of, array_at, bytes_at
from batchwire.native.refs import JPEG, StoredImage
from batchwire.native.words import xxh64

LEAST_SAVED_PIXELS = 64 * 64
"""To leave out fewer pixels than this saves less time than it takes."""

_FILE_BYTES_PER_WORD = 200  # An index adds 4% to its file.
_OTHER_WORDS = 3  # Its length, its hash, and its offset in Arrow's column.
_DC_BITS, _LOWEST_DC, _PLACE_BITS = 11, -1024, 31


def index_to_store(image: StoredImage) -> Ints | None:
    """The index to store beside a JPEG, or None if it is odd or the loader would never use one."""
    if image.channels != 3 or image.height * image.width <= LEAST_SAVED_PIXELS:
        return None
    file = bytes_at(address_of(image.data), len(image.data))  # A read-only array would compile each kernel once more.
    points = build(file, _most_points(file))
    if not len(points):
        return None
    index = np.concatenate([[8 * (len(points) + 2)], points, [0]])
    index[-1] = xxh64(index[:-1].view(np.uint8), xxh64(file, 0))
    return index


def points_of(refs: Records, chosen: Ints) -> list[Ints]:
    """The points of each chosen JPEG: those stored with it, or kept from before, or built now. An odd JPEG has none."""
    found = []
    for i, (digest, stored_bytes) in zip(chosen.tolist(), _identify(refs, chosen).tolist(), strict=True):
        address, length, *_, stored_at = refs[i].item()
        points = bytes_at(stored_at + 8, stored_bytes).view(np.int64) if stored_bytes else kept.get((digest, length))
        if points is None:
            file = bytes_at(address, length)
            points = build(file, _most_points(file)).copy()  # It is a slice of more.
            kept.offer((digest, length), points)
        found.append(points)
    return found


def _most_points(data: Bytes) -> int:
    return len(data) // _FILE_BYTES_PER_WORD - _OTHER_WORDS


class Kept:
    """The points of JPEGs that have no stored index, within a limit on memory.

    An epoch reads each file once, so to evict the least recently used would evict all before their next turn. Once it
    is full, it lets in only one newcomer in `_TURNOVER`, for the oldest, so that it still follows a change of dataset.
    """

    _TURNOVER = 16
    _ENTRY_BYTES = 400  # What Python spends on a key and an array.

    def __init__(self, limit: int) -> None:
        self.limit, self.nbytes = limit, 0
        self._points = OrderedDict[tuple[int, int], Ints]()
        self._lock, self._turned_up = threading.Lock(), itertools.count(1)

    def get(self, key: tuple[int, int]) -> Ints | None:
        return self._points.get(key)

    def offer(self, key: tuple[int, int], points: Ints) -> None:
        nbytes = points.nbytes + self._ENTRY_BYTES
        if self.nbytes + nbytes > self.limit and (nbytes > self.limit or next(self._turned_up) % self._TURNOVER):
            return
        if not self._lock.acquire(blocking=False):  # In a forked child, nobody may be left to release it.
            return
        try:
            if key not in self._points:
                while self._points and self.nbytes + nbytes > self.limit:
                    self.nbytes -= self._points.popitem(last=False)[1].nbytes + self._ENTRY_BYTES
                self._points[key], self.nbytes = points, self.nbytes + nbytes
        finally:
            self._lock.release()


kept = Kept(256 << 20)
"""All the loaders of a process share this."""


@kernel
def _identify(refs: Records, chosen: Ints) -> Ints:
    """For each JPEG, its hash, and the bytes of the points in its stored index. Those are 0 unless it is sound."""
    found = np.empty((len(chosen), 2), np.int64)
    for n in range(len(chosen)):
        ref = refs[chosen[n]]
        seed = int(np.int64(0))  # A literal would compile the hash once more.
        found[n, 0], found[n, 1] = xxh64(array_at(ref["address"], ref["length"], np.uint8), seed), 0
        if ref["encoding"] == JPEG and ref["seek_index"]:
            length = array_at(ref["seek_index"], 1, np.int64)[0]
            seal = array_at(ref["seek_index"] + length - 8, 1, np.int64)[0]
            if xxh64(array_at(ref["seek_index"], length - 8, np.uint8), found[n, 0]) == seal:
                found[n, 1] = length - 16
    return found


@routine
def rounded_up(count: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return (count + divisor - 1) // divisor


@routine
def mcu_count(scan: Scan) -> int:
    return rounded_up(scan.height, scan.mcu_height) * rounded_up(scan.width, scan.mcu_width)


@routine
def start_from(point: int, marks: Ints) -> int:
    """Sets the predictors to those at a point, and returns its bit."""
    for number in range(len(marks)):
        marks[number, PREDICTOR] = (point >> _PLACE_BITS + _DC_BITS * number & (1 << _DC_BITS) - 1) + _LOWEST_DC
    return point & (1 << _PLACE_BITS) - 1


@kernel
def build(data: Bytes, most_points: int) -> Ints:
    """Points at even steps through the MCUs. There are none unless the JPEG is a `Scan`, and its coded data flawless.

    So a JPEG that has points has lost no part of its picture.
    """
    scan = read_scan(data)
    is_possible = len(scan.components) > 0 and most_points > 0 and 8 * len(data) >> _PLACE_BITS == 0
    points = np.empty(most_points if is_possible else 0, np.int64)
    return points[: _note_points(data, scan, read_coded(data, scan), points) if is_possible else 0]


@routine
def _note_points(data: Bytes, scan: Scan, coded: Coded, points: Ints) -> int:
    """Walks the whole scan. Returns how many of the points it has filled in, or 0 at any flaw."""
    mcus, marks = mcu_count(scan), np.empty(MARKS, np.int64)
    for number in range(len(marks)):
        marks[number, PREDICTOR] = 0
    step, at, count = rounded_up(mcus, len(points)), 0, 0
    while count * step < mcus:
        points[count] = at
        for number in range(len(marks)):
            dc = marks[number, PREDICTOR] - _LOWEST_DC
            if dc >> _DC_BITS:
                return 0
            points[count] |= dc << _PLACE_BITS + _DC_BITS * number
        at, count = walk(data, scan, coded, at, count * step, min((count + 1) * step, mcus), marks), count + 1
        if at == BROKEN:
            return 0
    restarts = (mcus - 1) // scan.restart_interval if scan.restart_interval else 0
    return count if coded.end - at < 8 and coded.restarts == restarts else 0
