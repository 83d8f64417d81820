"""Masks of instances as runs: stretches of pixels, row after row, that lie in the same instances.

All the masks of an image move at the cost of one. Each pixel is labelled with its run, and the labels are moved.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from batchwire.native.jit import Bytes, kernel
from batchwire.schema import Size

Numbers = NDArray[np.uint32]


@dataclass(frozen=True)
class Runs:
    """`count` masks of one size. It never changes, so any number of keys may share it."""

    count: int
    size: Size
    lengths: Numbers
    """The pixels in each run."""
    members: Bytes
    """For each run, a bit for each instance, lowest bit first: `[runs, ceil(count / 8)]`."""

    @classmethod
    def of_masks(cls, masks: NDArray[np.bool_]) -> "Runs":
        """The runs of `[n, H, W]` masks."""
        count, height, width = masks.shape
        flat, is_start = masks.reshape(count, height * width), np.zeros(height * width, bool)
        is_start[:1] = True
        for mask in flat:
            is_start[1:] |= mask[1:] != mask[:-1]
        starts = np.flatnonzero(is_start)
        return cls(count, (height, width), _lengths(starts, len(is_start)), _packed(flat[:, starts].T))

    def labels(self) -> Numbers:
        """The number of each pixel's run, from 1: `[H, W]`."""
        return _numbered(self.lengths, self.size[0] * self.size[1]).reshape(self.size)

    def at_labels(self, labels: Numbers) -> "Runs":
        """The masks that `labels` show once they have been moved. The label 0 is in no instance."""
        flat = labels.reshape(-1)
        starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
        members = np.pad(self.members, ((1, 0), (0, 0)))[flat[starts]]
        return Runs(self.count, labels.shape, _lengths(starts, len(flat)), members)

    def selected(self, keep: NDArray[np.bool_]) -> "Runs":
        """The masks for which `keep` is true."""
        bits = np.unpackbits(self.members, axis=1, count=self.count, bitorder="little")
        return replace(self, count=int(keep.sum()), members=_packed(bits[:, keep]))

    def paint(self, out: Bytes) -> None:
        """Sets the masks' pixels to 1, in the top left corner of zeroed `[n, H, W]` bytes that have room for them."""
        if self.count:
            _paint(self.lengths, self.members, self.count, self.size[1], out)


def _lengths(starts: np.ndarray, pixels: int) -> Numbers:
    return np.diff(starts, append=pixels).astype(np.uint32)


def _packed(bits: np.ndarray) -> Bytes:
    return np.ascontiguousarray(np.packbits(bits, axis=1, bitorder="little"))


@kernel
def _numbered(lengths: Numbers, pixels: int) -> Numbers:
    labels, at = np.empty(pixels, np.uint32), 0
    for run in range(len(lengths)):
        for _ in range(lengths[run]):
            labels[np.uint64(at)] = run + 1
            at += 1
    return labels


@kernel
def _paint(lengths: Numbers, members: Bytes, count: int, width: int, out: Bytes) -> None:
    end = 0
    for run in range(len(lengths)):
        begin, end = end, end + lengths[run]
        for instance in range(count):
            if members[run, instance >> 3] >> (instance & 7) & 1:
                for y in range(begin // width, (end - 1) // width + 1):
                    line = out[instance, y]
                    for x in range(max(begin - y * width, 0), min(end - y * width, width)):
                        line[np.uint64(x)] = 1
