"""The `Image` field, which is lossless unless it is asked to re-encode."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import PIL.Image
import torch

from batchwire.data import imagefile, tiles
from batchwire.data.cells import JPEG, TILED, StoredImage
from batchwire.data.decode import decode_image
from batchwire.errors import FormatError, SchemaError
from batchwire.jit import Bytes
from batchwire.schema import Spec, quote

_CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
_DEFAULT_QUALITY = 90


@dataclass(frozen=True, kw_only=True)
class Image:
    """An 8-bit image of any size: a PIL image, a `pathlib.Path`, encoded bytes or a uint8 array.

    By default nothing is lost: JPEG files keep their bytes and everything else its pixels. Either of
    `max_side` and `quality` asks for re-encoding, as a JPEG of which the loader decodes only the part
    under a crop. That is the fastest form for photos.

    Args:
        max_side: Shrinks each image whose longer side exceeds this.
        quality: The JPEG quality, from 1 to 100. It is 90 if only `max_side` is given.
        mode: Converts every image to `"RGB"`, `"L"` (grey) or `"RGBA"`. By default files and bytes become
            RGB, while arrays and PIL images keep their channels.
        exif: Whether to turn files upright, as their EXIF orientation says.

    >>> Image(max_side=500, quality=90).quality
    90
    """

    max_side: int | None = None
    quality: int | None = None
    mode: Literal["RGB", "L", "RGBA"] | None = None
    exif: bool = True

    def __post_init__(self) -> None:
        for name, value, most in (
            ("max_side", self.max_side, tiles.MAX_SIDE),
            ("quality", self.quality, 100),
        ):
            if value is not None and not (isinstance(value, int | np.integer) and 1 <= value <= most):
                raise SchemaError(f"Image: {name} must be an integer from 1 to {most}, not {value!r}")
        if self.mode is not None and self.mode not in _CHANNELS:
            raise SchemaError(f'Image: mode must be "RGB", "L", "RGBA" or None, not {self.mode!r}')


class _File(NamedTuple):
    data: bytes
    path: Path | None


def is_image(value: object) -> bool:
    """Whether a field is inferred to be an image. A uint8 array is not: it may be anything."""
    return isinstance(value, PIL.Image.Image | Path | bytes | bytearray | StoredImage)


def expected_bytes(captured: _File | StoredImage) -> int:
    """A file other than a JPEG is stored as pixels, which can be a thousand times its size."""
    if isinstance(captured, StoredImage) or captured.data.startswith(b"\xff\xd8"):
        return len(captured.data)
    with contextlib.suppress(FormatError):  # `encode` reports that.
        return 3 * math.prod(imagefile.read_header(captured.data)[:2])
    return len(captured.data)


class ImageEncoder:
    """Turns one key's values into stored images, and holds them all to one number of channels."""

    def __init__(self, field: Image) -> None:
        self._field = field
        self._lossy = field.max_side is not None or field.quality is not None
        self.channels = _CHANNELS[field.mode] if field.mode else 0

    def capture(self, value: object) -> _File | StoredImage:
        """Checks and copies the value, which its maker may then reuse, close or delete."""
        captured = _snapshot(value)
        channels = captured.channels if isinstance(captured, StoredImage) else 3
        self.channels = self.channels or channels
        if channels != self.channels and self._field.mode is None:
            raise SchemaError(
                f"found {channels} channel(s) after images with {self.channels}. "
                'Pass fields.Image(mode="RGB") to convert them all'
            )
        if self._lossy and self.channels not in (1, 3):
            raise SchemaError('JPEG has no alpha channel. Pass mode="RGB", or leave out max_side and quality')
        return captured

    @property
    def spec(self) -> Spec:
        return Spec.of_images(self.channels)

    def encode(self, captured: _File | StoredImage, verify: bool) -> StoredImage:
        """The slow half, for any thread. `verify` decodes even a JPEG that is kept as it is."""
        if isinstance(captured, StoredImage):
            return self._encode(captured, verify)
        try:
            jpeg = captured.data.startswith(imagefile.JPEG_MAGIC)
            if not jpeg and imagefile.read_header(captured.data).dtype != torch.uint8:
                raise FormatError("it has more than 8 bits a channel; store it as an Array")
            return self._encode(imagefile.read_file(captured.data, self.channels, self._field.exif), verify)
        except FormatError as error:
            raise SchemaError(f"{quote(captured.path) if captured.path else 'the bytes'}: {error}") from error

    def _encode(self, image: StoredImage, verify: bool) -> StoredImage:
        if not self._lossy and image.channels == self.channels:
            if verify and image.encoding == JPEG:
                imagefile.decode_jpeg(image)
            return image
        pixels = imagefile.to_pil(decode_image(image))
        if image.channels != self.channels:
            pixels = pixels.convert(imagefile.MODES[self.channels])
        if not self._lossy:
            return StoredImage.of_pixels(imagefile.to_pixels(pixels, self.channels))
        max_side = self._field.max_side
        if max_side is not None and max(pixels.size) > max_side:
            width, height = (max(1, round(side * max_side / max(pixels.size))) for side in pixels.size)
            pixels = pixels.resize((width, height), PIL.Image.Resampling.BICUBIC)
        if max(pixels.size) > tiles.MAX_SIDE:
            raise SchemaError(f"a JPEG's sides end at {tiles.MAX_SIDE} pixels. Pass max_side")
        data = tiles.encode_tiled(pixels, int(self._field.quality or _DEFAULT_QUALITY))
        return StoredImage(data, pixels.height, pixels.width, self.channels, TILED)


def _snapshot(value: object) -> _File | StoredImage:
    if isinstance(value, StoredImage):
        return value
    if isinstance(value, bytes | bytearray):
        return _File(bytes(value), None)
    if isinstance(value, Path):
        return _File(value.read_bytes(), value)
    if isinstance(value, PIL.Image.Image):
        pixels = imagefile.to_pixels(value, imagefile.channels_of(value))
    elif isinstance(value, np.ndarray | torch.Tensor):
        pixels = _interleaved(value).copy()
    else:
        raise SchemaError(
            f"an image is a PIL image, a pathlib.Path, encoded bytes or a uint8 array, not {type(value).__name__}"
        )
    if not pixels.size:
        raise SchemaError("the image has no pixels")
    return StoredImage.of_pixels(pixels)


def _interleaved(value: np.ndarray | torch.Tensor) -> Bytes:
    if value.dtype not in (np.uint8, torch.uint8):
        raise SchemaError(f"an image array must be uint8, not {value.dtype}. Convert it, or store it as an Array")
    pixels: Bytes = value.cpu().numpy() if isinstance(value, torch.Tensor) else value
    if pixels.ndim == 2:
        return pixels[:, :, None]
    # Tensors come both ways: [C, H, W] from torchvision and from datasets, [H, W, C] from NumPy.
    if isinstance(value, torch.Tensor) and pixels.ndim == 3 and pixels.shape[0] in imagefile.MODES:
        if pixels.shape[2] in imagefile.MODES:
            raise SchemaError(f"a {list(pixels.shape)} tensor may be [C, H, W] or [H, W, C]. Give a NumPy array")
        return pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in imagefile.MODES:
        raise SchemaError(f"an image array is [H, W] or [H, W, C] with 1 to 4 channels, not {list(pixels.shape)}")
    return pixels
