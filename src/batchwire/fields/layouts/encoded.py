"""The encoded layout: a value is pixels of any height and width, raw or compressed. A ref is an `IMAGE_REF`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchwire.codecs.decode import decode_image
from batchwire.codecs.video import videos_to_send
from batchwire.dtypes import to_torch
from batchwire.errors import FormatError
from batchwire.fields.layouts.base import Layout, buffer_address, whole
from batchwire.fields.layouts.spans import bytes_column, locate_bytes, offsets_of, span
from batchwire.native.indices import stretch_of
from batchwire.native.jit import Ints, Records, brief_kernel, routine
from batchwire.native.memory import array_at
from batchwire.native.refs import IMAGE_REF, MAX_PIXELS, RAW, Refs, StoredImage, image_refs
from batchwire.pixels.frames import frames_of
from batchwire.schema import Size, Spec

_NUMBERS = {"height": pa.int32(), "width": pa.int32(), "encoding": pa.uint8(), "orientation": pa.uint8()}
_ANY_SIZE = (0, 0)
_NO_INDEX = np.empty(0, np.int64)

PLAIN_TYPE = pa.struct({"bytes": pa.large_binary(), **_NUMBERS})
INDEXED_TYPE = pa.struct([*PLAIN_TYPE, pa.field("seek_index", pa.large_binary())])
"""A column has this type instead if some of its JPEGs have a seek index, which takes version 2 of the format."""


class EncodedLayout(Layout):
    """A column is a struct of the bytes, the size, the encoding and the orientation.

    With `is_plane`, a value is `[H, W]` and always raw, as a mask is. Otherwise it is `[C, H, W]`. A clip of either has
    one more side T in front, and no column. `pixels/frames.py` describes the refs of clips.
    """

    ref_dtype = IMAGE_REF
    has_size = True

    def __init__(self, spec: Spec, is_plane: bool) -> None:
        self.spec, self._is_plane = spec, is_plane
        self.is_clip = len(spec.shape) == (3 if is_plane else 4)

    @property
    def outline(self) -> str:
        return str(self.spec.sized(None))

    def arrow_type(self) -> pa.DataType:
        return PLAIN_TYPE

    def column(self, stored: Sequence[StoredImage]) -> pa.Array:
        data = _binary([image.data for image in stored])
        numbers = (pa.array([getattr(image, name) for image in stored], _NUMBERS[name]) for name in _NUMBERS)
        if all(image.seek_index is None for image in stored):
            return pa.StructArray.from_arrays([data, *numbers], fields=list(PLAIN_TYPE))
        indexes = [(_NO_INDEX if image.seek_index is None else image.seek_index).view(np.uint8) for image in stored]
        return pa.StructArray.from_arrays([data, *numbers, _binary(indexes)], fields=list(INDEXED_TYPE))

    def locate(self, column: pa.Array) -> list[int]:
        """The place of the bytes, the addresses of the four columns of numbers, and the place of any seek indexes."""
        place = locate_bytes(whole(column.field("bytes")))
        place += [buffer_address(whole(column.field(name)).buffers()[1]) for name in _NUMBERS]
        return place + (locate_bytes(whole(column.field("seek_index"))) if column.type == INDEXED_TYPE else [0, 0, 0])

    def read(self, starts: Ints, places: Ints, rows: Ints, owner: object) -> Refs:
        spec = self.spec
        only_raw = self._is_plane or spec.dtype != torch.uint8 or spec.channels > 4
        pixel_bytes, size = spec.channels * spec.dtype.itemsize, _ANY_SIZE if spec.varies else spec.size
        return Refs(_image_refs(starts, places, rows, pixel_bytes, only_raw, size), owner)

    def refs_of_stored(self, stored: Sequence[StoredImage]) -> Refs:
        return image_refs(stored)

    def refs_of_values(self, values: Sequence[np.ndarray]) -> Refs:
        return image_refs([_raw(pixels) for pixels in values])

    def owner_to_send(self, table: np.ndarray) -> object:
        return videos_to_send(table)

    def value(self, refs: Refs, at: int = 0) -> Any:
        shared = StoredImage.of_ref(refs.table[at], self.spec.channels, self.spec.dtype)
        image = shared._replace(data=shared.data.copy())
        return to_torch(image.raw_pixels()[:, :, 0], self.spec.dtype) if self._is_plane else image

    def decoded(self, refs: Refs, at: int = 0) -> Any:
        if self.is_clip:
            frames = Refs(frames_of(refs.table[at : at + 1], self.spec.dims[0]).refs, refs.owner)
            return EncodedLayout(replace(self.spec, shape=self.spec.shape[1:]), self._is_plane).gather(frames)
        image = self.value(refs, at)
        if self._is_plane:
            return image
        pixels = image.raw_pixels() if image.encoding == RAW else decode_image(image)
        return to_torch(np.ascontiguousarray(pixels.transpose(2, 0, 1)), self.spec.dtype)

    def gather(self, refs: Refs) -> torch.Tensor | list[torch.Tensor]:
        values = [self.decoded(refs, at) for at in range(len(refs.table))]
        if not values:
            return torch.empty((0, *(side or 0 for side in self.spec.shape)), dtype=self.spec.dtype, device="cpu")
        return torch.stack(values) if len({value.shape for value in values}) == 1 else values

    @property
    def is_measured(self) -> bool:
        return not self.spec.varies or self.spec.extent is not None

    def weight(self, table: Records) -> int:
        return sum(table["length"].ravel().tolist())


def _binary(pieces: Sequence[np.ndarray]) -> pa.Array:
    return bytes_column(pa.large_binary(), offsets_of(pieces), np.concatenate(pieces))


def _raw(pixels: np.ndarray) -> StoredImage:
    """Wraps `[H, W]` or `[H, W, C]` pixels, or the frames of a clip one after another."""
    if pixels.ndim == 4:
        return _raw(pixels.reshape(-1, *pixels.shape[2:]))._replace(height=pixels.shape[1])
    return StoredImage.of_pixels(pixels.reshape(*pixels.shape[:2], -1))


def sizes_in(column: pa.Array) -> set[Size]:
    """The heights and widths in a column of this layout."""
    return set(zip(*(column.field(side).to_numpy().tolist() for side in ("height", "width")), strict=True))


@routine
def _seek_index(place: Ints, count: int, at: int) -> int:
    """The address of a row's index, if it has one that is as long as it says. A damaged one is built again."""
    if not place[8]:
        return 0
    offsets = array_at(place[9], count + 1, np.int64)
    address, length = place[7] + offsets[at], offsets[at + 1] - offsets[at]
    is_inside = 0 <= offsets[at] <= offsets[at + 1] <= place[8] and length > 16 and length % 8 == 0
    return int(address) if is_inside and array_at(address, 1, np.int64)[0] == length else 0


@brief_kernel
def _image_refs(starts: Ints, places: Ints, rows: Ints, pixel_bytes: int, only_raw: bool, size: Size) -> Records:
    refs = np.empty(len(rows), IMAGE_REF)
    for i in range(len(rows)):
        block = stretch_of(starts, rows[i])
        ref, at, count = refs[i], rows[i] - starts[block], starts[block + 1] - starts[block]
        ref["address"], ref["length"] = span(places[block], count, at, 1)
        ref["height"] = array_at(places[block, 3], count, np.int32)[at]
        ref["width"] = array_at(places[block, 4], count, np.int32)[at]
        ref["encoding"] = array_at(places[block, 5], count, np.uint8)[at]
        ref["orientation"] = array_at(places[block, 6], count, np.uint8)[at]
        ref["seek_index"] = _seek_index(places[block], count, at)
        if min(ref["height"], ref["width"]) < 1 or ref["height"] * ref["width"] > MAX_PIXELS:
            raise FormatError("the stored image is damaged: its size is impossible")
        if size[0] and (ref["height"], ref["width"]) != size:
            raise FormatError("the stored image is larger or smaller than its dataset's schema says")
        raw, raw_bytes = ref["encoding"] == RAW, ref["height"] * ref["width"] * pixel_bytes
        if (raw and ref["length"] != raw_bytes) or (only_raw and not raw):
            raise FormatError("the stored image is damaged: its bytes do not fit its size and encoding")
    return refs
