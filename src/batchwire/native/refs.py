"""The form in which every source hands rows to kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from batchwire.dtypes import as_dtype, carrier
from batchwire.errors import FormatError
from batchwire.native.jit import Bytes, Ints, Records, brief_kernel
from batchwire.native.memory import address_of, bytes_at
from batchwire.schema import Spec

# How an image's bytes are to be read. These numbers are part of the storage format.
RAW, JPEG, TILED = 0, 1, 2
UNCHECKED_JPEG = 256
"""A JPEG from outside, which is refused if it has lost part of its picture. It is never stored: a packed one passed."""
PLANAR = 257
"""Raw uint8 pixels as `[C, H, W]`. Only an array that is taken for a clip has them, and they are never stored."""
VIDEO = 258
"""A frame of a video. Its bytes say which, as `codecs/video.py` has it, and are never stored."""
UPRIGHT = 1
"""The EXIF orientation that needs no turning."""

MAX_PIXELS = 2**28
"""The most pixels in an image or a mask. A file of a few bytes can declare any size."""
MAX_CHANNELS = 4096

IMAGE_REF = np.dtype(
    [(name, np.int64) for name in ("address", "length", "height", "width", "encoding", "orientation", "seek_index")]
)
"""`seek_index` counts only for a `JPEG`. If it is not 0, it is the address of the index that is stored with the file,
whose first int64 has been checked to be its length."""
RAGGED_REF = np.dtype([("address", np.int64), ("count", np.int64)])
"""`count` items of `Spec.nbytes` each, one after another."""


class Refs(NamedTuple):
    """Where one key's value lies, for each of some rows."""

    table: np.ndarray
    """A ref for each row, as the key's layout has it: an address, a `RAGGED_REF`, an `IMAGE_REF` or a Python value.
    Only uint8 images are ever other than `RAW`."""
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
    seek_index: Ints | None = None
    """For the writer to store beside a `JPEG`."""

    @classmethod
    def of_pixels(cls, pixels: np.ndarray) -> "StoredImage":
        """Wraps `[H, W, C]` pixels in this machine's byte order, which are copied only if they are not contiguous."""
        height, width, channels = pixels.shape
        data = np.ascontiguousarray(pixels).reshape(-1).view(np.uint8)
        return cls(data, height, width, channels, RAW, UPRIGHT, as_dtype(pixels.dtype))

    @classmethod
    def of_ref(cls, ref: np.void, channels: int, dtype: torch.dtype = torch.uint8) -> "StoredImage":
        """The image that a ref leads to. Its bytes are not copied, so it is valid only while the ref's owner lives."""
        address, length, height, width, encoding, orientation, _ = ref.item()
        return cls(bytes_at(address, length), height, width, channels, encoding, orientation, dtype)

    def raw_pixels(self) -> np.ndarray:
        """The pixels of a `RAW` image as `[H, W, C]`, without a copy."""
        if self.encoding != RAW or len(self.data) != self.height * self.width * self.channels * self.dtype.itemsize:
            raise FormatError("the stored image is damaged: its bytes do not fit its size and encoding")
        return self.data.view(carrier(self.dtype)).reshape(self.height, self.width, self.channels)

    def ref(self) -> tuple[int, ...]:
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


def array_refs(array: np.ndarray) -> Refs:
    """The refs of the rows of a contiguous array."""
    return Refs(address_of(array) + array[:1].nbytes * np.arange(len(array)), array)


def image_refs(images: Sequence[StoredImage]) -> Refs:
    return Refs(np.array([image.ref() for image in images], IMAGE_REF), images)


def ragged_refs(values: Sequence[bytes], item_bytes: int) -> Refs:
    joined, sizes = np.frombuffer(b"".join(values), np.uint8), np.array([len(value) for value in values], np.int64)
    table = np.empty(len(values), RAGGED_REF)
    table["address"], table["count"] = address_of(joined) + np.cumsum(sizes) - sizes, sizes // item_bytes
    return Refs(table, joined)


def object_refs(values: Iterable[object]) -> Refs:
    return Refs(np.fromiter(values, object), None)


@brief_kernel
def raw_refs(addresses: Ints, nbytes: int, height: int, width: int, encoding: int) -> Records:
    """Makes image refs of plain arrays of one shape, which are `RAW` or `PLANAR`."""
    refs = np.empty(len(addresses), IMAGE_REF)
    for i in range(len(addresses)):
        ref = refs[i]
        ref["address"], ref["length"] = addresses[i], nbytes
        ref["height"], ref["width"] = height, width
        ref["encoding"], ref["orientation"] = encoding, UPRIGHT
    return refs
