"""The `Mask` field: a label for each pixel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL.Image
import torch

from batchwire.codecs import image_files
from batchwire.dtypes import DTypeLike, as_dtype, carrier, dtype_name
from batchwire.errors import SchemaError
from batchwire.fields.base import Field
from batchwire.fields.layouts.encoded import EncodedLayout
from batchwire.fields.meaning import is_plain_tensor, torchvision_type
from batchwire.fields.numbers import with_dtype
from batchwire.fields.picture import Captured, File, picture_bytes, with_sizes
from batchwire.native.refs import RAW, StoredImage, check_pixels
from batchwire.pixels.moves import Move
from batchwire.schema import Key, Spec


@dataclass(frozen=True, init=False)
class Mask(Field):
    """An integer or a bool for each pixel, `[H, W]`, of any size. Geometric stages move it with the image.

    It may be given as an array, a tensor, or a PIL image, `pathlib.Path` or encoded bytes with one channel. A palette
    image gives its indices. Values of any integer dtype are taken if the field's dtype holds them exactly.

    Args:
        dtype: An integer dtype or bool. By default, that of the first sample.
        exif: Whether to turn files upright, as their EXIF orientation says.

    >>> Mask("uint8")
    Mask(dtype=torch.uint8, exif=True)
    """

    dtype: torch.dtype | None
    exif: bool

    kind = "mask"
    follows_image = holds_labels = True
    implied_meaning = "mask"

    def __init__(self, dtype: DTypeLike | None = None, *, exif: bool = True) -> None:
        object.__setattr__(self, "dtype", None if dtype is None else as_dtype(dtype))
        object.__setattr__(self, "exif", exif)
        if self.dtype is not None and not is_label_dtype(self.dtype):
            raise SchemaError(f"Mask: dtype must be an integer dtype or bool, not {dtype_name(self.dtype)}")

    @classmethod
    def layout(cls, spec: Spec) -> EncodedLayout:
        return EncodedLayout(spec, is_plane=True)

    @classmethod
    def of_spec(cls, spec: Spec) -> Self:
        return cls(spec.dtype)

    @classmethod
    def inferred(cls, value: Any) -> Self | None:
        return cls() if torchvision_type(value) == "Mask" else None

    @classmethod
    def spec_of_entry(cls, entry: Mapping[str, Any]) -> Spec | None:
        dtype, shape = as_dtype(entry["dtype"]), tuple(entry["shape"])
        return with_sizes(Spec(cls.kind, dtype, shape), entry, is_label_dtype(dtype) and len(shape) == 2)

    @classmethod
    def spec_of_array(cls, array: np.ndarray, dtype: torch.dtype) -> Spec | None:
        return Spec(cls.kind, dtype, array.shape) if array.ndim == 2 and array.size else None

    @classmethod
    def kept_spec(cls, former: Spec, value: object, is_untouched: bool) -> Spec | None:
        if is_plain_tensor(value) and value.ndim == 2 and is_label_dtype(value.dtype):
            return replace(former.sized(None), dtype=value.dtype)
        return None

    def without_exif(self) -> Self:
        return replace(self, exif=False)

    def capture(self, value: object, spec: Spec | None) -> tuple[Captured, Spec]:
        dtype = self.dtype if spec is None else spec.dtype
        mask: Captured
        if isinstance(value, bytes | bytearray | Path):
            mask = File.of(value)
        else:
            mask = _raw_labels(image_files.labels_of(value) if isinstance(value, PIL.Image.Image) else value, dtype)
        if dtype is None:  # Only its pixels tell the dtype of a file.
            mask = self._stored(mask, None)
            dtype = mask.dtype
        return mask, spec or Spec(self.kind, dtype, (None, None))

    def followed(self, captured: Captured, spec: Spec, move: Move) -> StoredImage:
        """A mask of another size than its image stays as it is."""
        mask = self._stored(captured, spec.dtype)
        labels = mask.raw_pixels()[:, :, 0]
        if labels.shape != tuple(move.sizes[0]):
            return mask
        return StoredImage.of_pixels(move.labels(labels.view(f"u{labels.itemsize}"), 0).view(labels.dtype)[:, :, None])

    def expected_bytes(self, captured: Captured, spec: Spec) -> int:
        return picture_bytes(captured, spec, keeps_jpegs=False)

    def encode(
        self, captured: Sequence[Captured], spec: Spec, verify: bool, coordinates: Sequence[Key]
    ) -> list[StoredImage]:
        return [self._stored(mask, spec.dtype) for mask in captured]

    def _stored(self, mask: Captured, dtype: torch.dtype | None) -> StoredImage:
        if isinstance(mask, StoredImage):
            return mask
        with mask.naming():
            return _raw_labels(image_files.read_labels(mask.data, self.exif), dtype)


def is_label_dtype(dtype: torch.dtype) -> bool:
    return carrier(dtype).name == dtype_name(dtype) and carrier(dtype).kind in "biu"


def _raw_labels(value: object, wanted: torch.dtype | None) -> StoredImage:
    """The mask as raw pixels of the wanted dtype, or else of its own."""
    if isinstance(value, StoredImage):
        if value.channels != 1 or value.encoding != RAW:
            raise SchemaError("it was read as a picture, which loses its labels. Give the mask's own files")
        value = value.raw_pixels()[:, :, 0]
    if isinstance(value, str):
        raise SchemaError("found a string where the field is a mask. Give a file as a pathlib.Path")
    given, dtype = with_dtype(value, None)
    if not is_label_dtype(dtype):
        raise SchemaError(f"a mask holds integers or bools, not {dtype_name(dtype)}. Cast it, or use an Array")
    if given.ndim == 3 and len(given) == 1:  # torchvision reads a mask so.
        given = given[0]
    if given.ndim != 2:
        raise SchemaError(
            f"a mask is [H, W], not {list(given.shape)}. For a mask of each instance, declare fields.Masks()"
        )
    check_pixels(*given.shape)
    labels = given.astype(carrier(wanted or dtype), order="C")
    if labels.dtype != given.dtype:
        low, high = int(given.min()), int(given.max())
        if np.array([low, high], given.dtype).astype(labels.dtype).tolist() != [low, high]:
            raise SchemaError(
                f"{labels.dtype} cannot hold its values, from {low} to {high}. Pass fields.Mask(dtype=) a wider one"
            )
    return StoredImage.of_pixels(labels[:, :, None])
