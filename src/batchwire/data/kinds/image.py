"""The `Image` field, which is lossless unless it is asked to re-encode."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import PIL.Image
import torch

from batchwire.data.cells import JPEG, MAX_CHANNELS, RAW, TILED, UNCHECKED_JPEG, StoredImage, check_pixels
from batchwire.data.damage import DamagedImageError
from batchwire.data.images import imagefile, tiles
from batchwire.data.images.decode import decode_image
from batchwire.data.kinds.array import with_dtype
from batchwire.dtypes import DTypeLike, as_dtype, dtype_name
from batchwire.errors import FormatError, SchemaError
from batchwire.schema import Key, Spec, key_names, quote

IMAGE_DTYPES = (torch.uint8, torch.uint16)

_SEVERAL_IMAGES = 'Give each image a key of its own, such as {"cameras": {"left": left, "right": right}}'
_CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
_DEFAULT_QUALITY = 90


@dataclass(frozen=True, kw_only=True)
class Image:
    """An image of any size: a PIL image, a `pathlib.Path`, encoded bytes, or a uint8 or uint16 array.

    By default nothing is lost: JPEG files keep their bytes and everything else its pixels. Either of
    `max_side` and `quality` asks for re-encoding, as a JPEG of which the loader decodes only the part
    under a crop. That is the fastest form for photos. An image comes back as `[C, H, W]`.

    Args:
        max_side: Shrinks each image whose longer side exceeds this.
        quality: The JPEG quality, from 1 to 100. It is 90 if only `max_side` is given.
        mode: Converts every 8-bit image to `"RGB"`, `"L"` (grey) or `"RGBA"`. By default 8-bit files and bytes
            become RGB, while all else keeps its channels.
        channels: The number that every image must have. Arrays of more than 4 need it, which tells their layout.
        dtype: uint8 keeps the high bytes of 16-bit images, and uint16 refuses 8-bit ones. By default every image
            must have the depth of the first.
        exif: Whether to turn files upright, as their EXIF orientation says.

    >>> Image(max_side=500, quality=90)
    Image(max_side=500, quality=90, mode=None, channels=None, dtype=None, exif=True)
    """

    max_side: int | None = None
    quality: int | None = None
    mode: Literal["RGB", "L", "RGBA"] | None = None
    channels: int | None = None
    dtype: DTypeLike | None = None
    exif: bool = True

    def __post_init__(self) -> None:
        for name, value, most in (
            ("max_side", self.max_side, tiles.MAX_SIDE),
            ("quality", self.quality, 100),
            ("channels", self.channels, MAX_CHANNELS),
        ):
            if value is not None and not (isinstance(value, int | np.integer) and 1 <= value <= most):
                raise SchemaError(f"Image: {name} must be an integer from 1 to {most}, not {value!r}")
        if self.mode is not None and self.mode not in _CHANNELS:
            raise SchemaError(f'Image: mode must be "RGB", "L", "RGBA" or None, not {self.mode!r}')
        if self.mode is not None and self.channels not in (None, _CHANNELS[self.mode]):
            raise SchemaError(f'Image: mode="{self.mode}" does not have channels={self.channels}. Leave one out')
        if self.dtype is not None:
            object.__setattr__(self, "dtype", as_dtype(self.dtype))
            if self.dtype not in IMAGE_DTYPES:
                raise SchemaError(f"Image: dtype must be uint8, uint16 or None, not {self.dtype}")


class File(NamedTuple):
    """An image file that is yet to be decoded."""

    data: bytes
    path: Path | None

    @classmethod
    def of(cls, value: bytes | bytearray | Path) -> "File":
        return cls(value.read_bytes(), value) if isinstance(value, Path) else cls(bytes(value), None)

    @property
    def is_jpeg(self) -> bool:
        return self.data.startswith(imagefile.JPEG_MAGIC)

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        try:
            yield
        except (FormatError, SchemaError) as error:
            fix = "" if imagefile.reader_of(self.data) else ". If it is no picture, pass fields.Bytes()"
            kind = DamagedImageError if isinstance(error, DamagedImageError) else SchemaError
            raise kind(f"{quote(self.path) if self.path else 'the bytes'}: {error}{fix}") from error


def is_image(value: object) -> bool:
    """Whether a field is inferred to be an image. A uint8 array is not: it may be anything."""
    return isinstance(value, PIL.Image.Image | Path | bytes | bytearray | StoredImage)


def expected_bytes(captured: File | StoredImage, spec: Spec) -> int:
    """What a value will take once it is encoded. What is stored as pixels can be a thousand times its file's size."""
    pixel_bytes = spec.channels * spec.dtype.itemsize
    if isinstance(captured, StoredImage):
        is_kept = captured.encoding == RAW or captured.channels == spec.channels
        return len(captured.data) if is_kept else captured.height * captured.width * pixel_bytes
    if not captured.is_jpeg or spec.kind == "mask":
        with contextlib.suppress(FormatError):  # `encode` reports that.
            height, width = imagefile.declared_size(captured.data)
            return max(height * width * pixel_bytes, len(captured.data))
    return len(captured.data)


class ImageEncoder:
    """Turns one key's values into stored images, and holds them all to one depth and number of channels."""

    def __init__(self, field: Image) -> None:
        self._field = field
        self._lossy = field.max_side is not None or field.quality is not None
        self.channels = _CHANNELS[field.mode] if field.mode else int(field.channels or 0)
        self._dtype = None if field.dtype is None else as_dtype(field.dtype)
        self.coordinates: Sequence[Key] = ()
        """The sample's keys that count in pixels, such as boxes."""

    def capture(self, value: object) -> File | StoredImage:
        """Checks and copies the value, which its maker may then reuse, close or delete."""
        captured = _snapshot(value, self._field.channels)
        channels, dtype = self._found(captured)
        if self._field.dtype == torch.uint8:
            dtype = torch.uint8
        if self._dtype not in (None, dtype):
            raise SchemaError(
                f"found {dtype_name(dtype)} pixels where the field is {dtype_name(self._dtype)}. "
                'Pass fields.Image(dtype="uint8") to keep 8 bits of them all'
            )
        wanted = self.channels or channels
        convertible = dtype == torch.uint8 and channels in imagefile.MODES
        if channels != wanted and not (convertible and self._field.mode):
            mode = next((mode for mode, count in _CHANNELS.items() if count == self._field.channels), "RGB")
            fix = f'Pass fields.Image(mode="{mode}") to convert them all' if convertible else "Convert it first"
            raise SchemaError(f"found {channels} channel(s) where the field has {wanted}. {fix}")
        if self._lossy and dtype != torch.uint8:
            raise SchemaError('JPEG has 8 bits a channel. Pass dtype="uint8", or leave out max_side and quality')
        if self._lossy and wanted not in (1, 3):
            raise SchemaError(
                'JPEG has no alpha channel, nor other extra ones. Pass mode="RGB", or leave out max_side and quality'
            )
        self.channels, self._dtype = wanted, dtype
        return captured

    def _found(self, captured: File | StoredImage) -> tuple[int, torch.dtype]:
        """The channels and dtype that the value stands for."""
        if isinstance(captured, StoredImage):
            return captured.channels, captured.dtype
        if not captured.is_jpeg and self._field.dtype != torch.uint8:
            with captured.naming():
                header = imagefile.read_header(captured.data)
            if header.dtype != torch.uint8:
                return header.channels, header.dtype
        return 3, torch.uint8

    @property
    def spec(self) -> Spec:
        assert self._dtype is not None
        return Spec.of_images(self.channels, self._dtype)

    def encode(self, captured: File | StoredImage, verify: bool) -> StoredImage:
        """The slow half, for any thread. `verify` decodes even a JPEG that is kept as it is."""
        if isinstance(captured, StoredImage):
            return self._encode(captured, verify)
        with captured.naming():
            if self._dtype == torch.uint16:
                return imagefile.read_deep_file(captured.data, self._field.exif)
            return self._encode(imagefile.read_file(captured.data, self.channels, self._field.exif), verify)

    def _encode(self, image: StoredImage, verify: bool) -> StoredImage:
        if image.dtype != self._dtype:
            image = StoredImage.of_pixels(imagefile.high_bytes(image.raw_pixels()))
        if verify and image.encoding == JPEG:  # Damage that is packed already is not passed on either.
            image = image._replace(encoding=UNCHECKED_JPEG)
        if not self._lossy and image.channels == self.channels:
            if verify and image.encoding == UNCHECKED_JPEG:
                imagefile.decode_jpeg(image)
                return image._replace(encoding=JPEG)
            return image
        pixels = imagefile.to_pil(decode_image(image))
        if image.channels != self.channels:
            pixels = pixels.convert(imagefile.MODES[self.channels])
        if not self._lossy:
            return StoredImage.of_pixels(imagefile.to_pixels(pixels, self.channels))
        max_side = self._field.max_side
        if max_side is not None and max(pixels.size) > max_side:
            if self.coordinates:
                raise SchemaError(
                    "max_side would shrink it, and leave its boxes where they were, or its keypoints: "
                    f"{key_names(self.coordinates)}. Give quality= alone, or resize them with the image first"
                )
            width, height = (max(1, round(side * max_side / max(pixels.size))) for side in pixels.size)
            pixels = pixels.resize((width, height), PIL.Image.Resampling.BICUBIC)
        if max(pixels.size) > tiles.MAX_SIDE:
            raise SchemaError(f"a JPEG's sides end at {tiles.MAX_SIDE} pixels. Pass max_side")
        data = tiles.encode_tiled(pixels, int(self._field.quality or _DEFAULT_QUALITY))
        return StoredImage(data, pixels.height, pixels.width, self.channels, TILED)


def _snapshot(value: object, channels: int | None) -> File | StoredImage:
    if isinstance(value, StoredImage):
        return value
    if isinstance(value, bytes | bytearray | Path):
        return File.of(value)
    if isinstance(value, PIL.Image.Image):
        check_pixels(value.height, value.width)
        return StoredImage.of_pixels(imagefile.own_pixels(value))
    if isinstance(value, np.ndarray | torch.Tensor):
        pixels = _interleaved(value, channels)
        check_pixels(*pixels.shape[:2])
        return StoredImage.of_pixels(pixels.copy())
    raise SchemaError(
        f"an image is a PIL image, a pathlib.Path, encoded bytes or an array, not {type(value).__name__}"
        + (f". {_SEVERAL_IMAGES}" if isinstance(value, list | tuple) else "")
    )


def _interleaved(value: np.ndarray | torch.Tensor, channels: int | None) -> np.ndarray:
    pixels, dtype = with_dtype(value, None)
    if dtype not in IMAGE_DTYPES:
        raise SchemaError(f"an image array must be uint8 or uint16, not {value.dtype}. Convert it, or use an Array")
    if pixels.ndim == 2:
        return pixels[:, :, None]
    if pixels.ndim != 3:
        raise SchemaError(f"an image array is [H, W] or [H, W, C], not {list(pixels.shape)}. {_SEVERAL_IMAGES}")
    counts = [channels] if channels else imagefile.MODES
    # Tensors come both ways: [C, H, W] from torchvision and from datasets, [H, W, C] from NumPy.
    if isinstance(value, torch.Tensor) and pixels.shape[0] in counts:
        if pixels.shape[2] in counts and torchvision_type(value) != "Image":
            raise SchemaError(f"a {list(pixels.shape)} tensor may be [C, H, W] or [H, W, C]. Give a NumPy array")
        return pixels.transpose(1, 2, 0)
    if pixels.shape[2] not in (*counts, *imagefile.MODES):
        raise SchemaError(
            f"an image array is [H, W] or [H, W, C] with {channels or '1 to 4'} channels, not {list(pixels.shape)}"
            + ("" if channels else ". For more channels, pass fields.Image(channels=)")
        )
    return pixels


def torchvision_type(value: object) -> str | None:
    """Such as "Mask" for a `tv_tensors.Mask`, without importing torchvision."""
    return type(value).__name__ if type(value).__module__.startswith("torchvision.tv_tensors") else None
