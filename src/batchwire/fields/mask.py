"""The `Mask` field: a label for each pixel."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import torch

from batchwire.codecs import image_files
from batchwire.dtypes import DTypeLike, as_dtype, carrier, dtype_name
from batchwire.errors import SchemaError
from batchwire.fields.array import with_dtype
from batchwire.fields.image import File
from batchwire.native.refs import RAW, StoredImage, check_pixels
from batchwire.schema import Spec


@dataclass(frozen=True, init=False)
class Mask:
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

    def __init__(self, dtype: DTypeLike | None = None, *, exif: bool = True) -> None:
        object.__setattr__(self, "dtype", None if dtype is None else as_dtype(dtype))
        object.__setattr__(self, "exif", exif)
        if self.dtype is not None and not is_label_dtype(self.dtype):
            raise SchemaError(f"Mask: dtype must be an integer dtype or bool, not {dtype_name(self.dtype)}")


def is_label_dtype(dtype: torch.dtype) -> bool:
    return carrier(dtype).name == dtype_name(dtype) and carrier(dtype).kind in "biu"


class MaskEncoder:
    """Turns one key's masks into raw pixels of one dtype."""

    def __init__(self, field: Mask) -> None:
        self._dtype, self._exif = field.dtype, field.exif

    def capture(self, value: object) -> File | StoredImage:
        captured: File | StoredImage
        if isinstance(value, bytes | bytearray | Path):
            captured = File.of(value)
            if self._dtype is not None:
                return captured
        else:
            captured = self._stored(image_files.labels_of(value) if isinstance(value, PIL.Image.Image) else value)
        mask = self.encode(captured, verify=True)
        self._dtype = mask.dtype
        return mask

    @property
    def spec(self) -> Spec:
        assert self._dtype is not None
        return Spec("mask", self._dtype, (None, None))

    def encode(self, captured: File | StoredImage, verify: bool) -> StoredImage:
        """The slow half, for any thread."""
        if isinstance(captured, StoredImage):
            return captured
        with captured.naming():
            return self._stored(image_files.read_labels(captured.data, self._exif))

    def _stored(self, value: object) -> StoredImage:
        if isinstance(value, StoredImage):
            if value.channels != 1 or value.encoding != RAW:
                raise SchemaError("it was read as a picture, which loses its labels. Give the mask's own files")
            value = value.raw_pixels()[:, :, 0]
        if isinstance(value, str):
            raise SchemaError("found a string where the field is a mask. Give a file as a pathlib.Path")
        given, dtype = with_dtype(value, None)
        if not is_label_dtype(dtype):
            raise SchemaError(f"a mask holds integers or bools, not {dtype_name(dtype)}. Cast it, or use an Array")
        if given.ndim == 3 and len(given) == 1:  # as torchvision reads one
            given = given[0]
        if given.ndim != 2:
            raise SchemaError(
                f"a mask is [H, W], not {list(given.shape)}. Number the instances in one mask, or give each a key"
            )
        check_pixels(*given.shape)
        labels = given.astype(carrier(self._dtype or dtype), order="C")
        if labels.dtype != given.dtype:
            low, high = int(given.min()), int(given.max())
            if np.array([low, high], given.dtype).astype(labels.dtype).tolist() != [low, high]:
                raise SchemaError(
                    f"{labels.dtype} cannot hold its values, from {low} to {high}. Pass fields.Mask(dtype=) a wider one"
                )
        return StoredImage.of_pixels(labels[:, :, None])
