"""The form in which every source hands rows to kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from batchwire.dtypes import as_dtype, carrier
from batchwire.errors import FormatError
from batchwire.jit import Bytes, Ints, Records, brief_kernel
from batchwire.memory import address_of, bytes_at
from batchwire.schema import Spec

# How an image's bytes are to be read. These numbers are part of the storage format.
RAW, JPEG, TILED = 0, 1, 2
UNCHECKED_JPEG = 256
"""A JPEG from outside, which is refused if it has lost part of its picture. It is never stored: a packed one passed."""
UPRIGHT = 1
"""The EXIF orientation that needs no turning."""

MAX_PIXELS = 2**28
"""Of an image or a mask. A file of a few bytes can declare any size."""
MAX_CHANNELS = 4096

IMAGE_CELL = np.dtype(
    [(name, np.int64) for name in ("address", "length", "height", "width", "encoding", "orientation", "origin")]
)
"""`origin` counts only for an `UNCHECKED_JPEG`. If it is not 0, it is the address of `encoding` in a table that the
source keeps, which becomes `JPEG` once the picture has proved whole."""
RAGGED_CELL = np.dtype([("address", np.int64), ("count", np.int64)])
"""`count` items of `Spec.nbytes` each, one after another."""


class Cells(NamedTuple):
    """Where one key's value lies, for each of some rows."""

    table: np.ndarray
    """For each row: of an array, its address; of an image or a mask, an `IMAGE_CELL`; of a ragged key or boxes, a
    `RAGGED_CELL`; of text, bytes or JSON, the Python value. Only uint8 images are ever other than `RAW`."""
    owner: object
    """Whatever keeps that memory alive."""


class StoredImage(NamedTuple):
    """One image or mask as a dataset holds it. Height and width are those after `orientation` is applied."""

    data: Bytes
    height: int
    width: int
    channels: int
    encoding: int
    orientation: int = UPRIGHT
    dtype: torch.dtype = torch.uint8

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> "StoredImage":
        """Of `[H, W, C]` pixels in this machine's byte order, which are copied only if they are not contiguous."""
        height, width, channels = pixels.shape
        data = np.ascontiguousarray(pixels).reshape(-1).view(np.uint8)
        return cls(data, height, width, channels, RAW, UPRIGHT, as_dtype(pixels.dtype))

    @classmethod
    def of_cell(cls, cell: np.void, channels: int, dtype: torch.dtype = torch.uint8) -> "StoredImage":
        """A view, valid while the cell's owner lives."""
        address, length, height, width, encoding, orientation, _ = cell.item()
        return cls(bytes_at(address, length), height, width, channels, encoding, orientation, dtype)

    def raw_pixels(self) -> np.ndarray:
        """A `[H, W, C]` view of a `RAW` image."""
        if self.encoding != RAW or len(self.data) != self.height * self.width * self.channels * self.dtype.itemsize:
            raise FormatError("the stored image is damaged: its bytes do not fit its size and encoding")
        return self.data.view(carrier(self.dtype)).reshape(self.height, self.width, self.channels)

    def cell(self) -> tuple[int, ...]:
        return address_of(self.data), len(self.data), self.height, self.width, self.encoding, self.orientation, 0


@dataclass(frozen=True)
class Typed:
    """A value on its way to the writer, with the spec that it was read under."""

    spec: Spec
    value: object


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise FormatError(f"it has {height}x{width} pixels, and the limit is {MAX_PIXELS:,}. Cut it into tiles")
    if height < 1 or width < 1:
        raise FormatError("it has no pixels")


def array_cells(array: np.ndarray) -> Cells:
    """The rows of a contiguous array."""
    return Cells(address_of(array) + array[:1].nbytes * np.arange(len(array)), array)


def image_cells(images: Sequence[StoredImage]) -> Cells:
    return Cells(np.array([image.cell() for image in images], IMAGE_CELL), images)


def ragged_cells(values: Sequence[bytes], item_bytes: int) -> Cells:
    joined, sizes = np.frombuffer(b"".join(values), np.uint8), np.array([len(value) for value in values], np.int64)
    table = np.empty(len(values), RAGGED_CELL)
    table["address"], table["count"] = address_of(joined) + np.cumsum(sizes) - sizes, sizes // item_bytes
    return Cells(table, joined)


def object_cells(values: Iterable[object]) -> Cells:
    return Cells(np.fromiter(values, object), None)


@brief_kernel
def raw_cells(addresses: Ints, height: int, width: int, channels: int) -> Records:
    """Plain uint8 arrays of one shape, seen as images."""
    cells = np.empty(len(addresses), IMAGE_CELL)
    for i in range(len(addresses)):
        cell = cells[i]
        cell["address"], cell["length"] = addresses[i], height * width * channels
        cell["height"], cell["width"] = height, width
        cell["encoding"], cell["orientation"] = RAW, UPRIGHT
    return cells
