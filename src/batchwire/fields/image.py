"""The `Image` field, which is lossless unless it is asked to re-encode."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import PIL.Image
import torch

from batchwire.codecs import image_files, jpeg_index, jpeg_tiles
from batchwire.codecs.decode import decode_image
from batchwire.dtypes import DTypeLike, as_dtype, dtype_name
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.base import Field, are_sides
from batchwire.fields.layouts.encoded import EncodedLayout
from batchwire.fields.meaning import is_plain_tensor, torchvision_type
from batchwire.fields.numbers import with_dtype
from batchwire.fields.picture import Captured, File, picture_bytes, with_sizes
from batchwire.native.refs import JPEG, MAX_CHANNELS, TILED, UNCHECKED_JPEG, VIDEO, StoredImage, check_pixels
from batchwire.schema import Key, Size, Spec, key_name, key_names

IMAGE_DTYPES = (torch.uint8, torch.uint16)

_SEVERAL_IMAGES = 'Give each image a key of its own, such as {"cameras": {"left": left, "right": right}}'
_CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
_DEFAULT_QUALITY = 90


@dataclass(frozen=True, kw_only=True)
class Image(Field):
    """An image of any size: a PIL image, a `pathlib.Path`, encoded bytes, or a uint8 or uint16 array.

    By default nothing is lost: JPEG files keep their bytes and everything else its pixels. The loader decodes only
    the part of a JPEG that is under a crop. Either of `max_side` and `quality` asks for re-encoding, as a JPEG that
    is still quicker to crop. An image comes back as `[C, H, W]`.

    Args:
        max_side: Shrinks each image whose longer side exceeds this, with its boxes, keypoints and masks.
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

    kind = "image"
    can_be_mixed = True
    implied_meaning = "image"

    def __post_init__(self) -> None:
        for name, value, most in (
            ("max_side", self.max_side, jpeg_tiles.MAX_SIDE),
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

    @classmethod
    def layout(cls, spec: Spec) -> EncodedLayout:
        return EncodedLayout(spec, is_plane=False)

    @classmethod
    def of_spec(cls, spec: Spec) -> Self:
        # To name uint8 would be to ask for 16-bit images to be reduced.
        return cls(channels=spec.channels, dtype=None if spec.dtype == torch.uint8 else spec.dtype)

    @classmethod
    def inferred(cls, value: Any) -> Self | None:
        """A plain uint8 array is not taken for an image: it may be anything."""
        if torchvision_type(value) == "Image" and value.dtype in IMAGE_DTYPES and value.ndim == 3:
            return cls(channels=len(value))
        if isinstance(value, list | tuple) and value:  # `capture` refuses a list of images, and says what to do.
            value = value[0]
        return cls() if isinstance(value, PIL.Image.Image | Path | bytes | bytearray | StoredImage) else None

    @classmethod
    def spec_of_entry(cls, entry: Mapping[str, Any]) -> Spec | None:
        dtype, shape = as_dtype(entry["dtype"]), tuple(entry["shape"])
        is_valid = dtype in IMAGE_DTYPES and len(shape) == 3 and are_sides(shape[:1], 1, MAX_CHANNELS)
        return with_sizes(Spec(cls.kind, dtype, shape), entry, is_valid)

    @classmethod
    def spec_of_array(cls, array: np.ndarray, dtype: torch.dtype) -> Spec | None:
        """One with four sides is a clip."""
        return Spec(cls.kind, dtype, np.moveaxis(array, -1, -3).shape) if array.ndim in (3, 4) and array.size else None

    @classmethod
    def kept_spec(cls, former: Spec, value: object, is_untouched: bool) -> Spec | None:
        if not (is_plain_tensor(value) and value.ndim == 3 and value.dtype == former.dtype):
            return None
        # An image that is as wide as it has channels could be taken for [H, W, C].
        return former.sized(None) if value.shape[0] == former.channels != value.shape[2] else None

    def without_exif(self) -> Self:
        return replace(self, exif=False)

    @property
    def _lossy(self) -> bool:
        return self.max_side is not None or self.quality is not None

    def capture(self, value: object, spec: Spec | None) -> tuple[Captured, Spec]:
        captured = _snapshot(value, self.channels)
        channels, dtype = self._found(captured)
        if self.dtype == torch.uint8:
            dtype = torch.uint8
        wanted_dtype = self.dtype if spec is None else spec.dtype
        if wanted_dtype is not None and wanted_dtype != dtype:
            raise SchemaError(
                f"found {dtype_name(dtype)} pixels where the field is {dtype_name(as_dtype(wanted_dtype))}. "
                'Pass fields.Image(dtype="uint8") to keep 8 bits of them all'
            )
        asked = _CHANNELS[self.mode] if self.mode else self.channels
        wanted = int(asked or channels) if spec is None else spec.channels
        convertible = dtype == torch.uint8 and channels in image_files.MODES
        if channels != wanted and not (convertible and self.mode):
            mode = next((mode for mode, count in _CHANNELS.items() if count == self.channels), "RGB")
            fix = f'Pass fields.Image(mode="{mode}") to convert them all' if convertible else "Convert it first"
            raise SchemaError(f"found {channels} channel(s) where the field has {wanted}. {fix}")
        if self._lossy and dtype != torch.uint8:
            raise SchemaError('JPEG has 8 bits a channel. Pass dtype="uint8", or leave out max_side and quality')
        if self._lossy and wanted not in (1, 3):
            raise SchemaError(
                'JPEG has no alpha channel, nor other extra ones. Pass mode="RGB", or leave out max_side and quality'
            )
        return captured, spec or Spec.of_images(wanted, dtype)

    def _found(self, captured: Captured) -> tuple[int, torch.dtype]:
        """The channels and dtype that the value stands for."""
        if isinstance(captured, StoredImage):
            return captured.channels, captured.dtype
        if not captured.is_jpeg and self.dtype != torch.uint8:
            with captured.naming():
                header = image_files.read_header(captured.data)
            if header.dtype != torch.uint8:
                return header.channels, header.dtype
        return 3, torch.uint8

    def check_canvas(self, key: Key, captured: Captured, coordinates: Key, canvas: tuple[int, ...]) -> None:
        """Refuses torchvision's boxes or keypoints if their canvas shows that EXIF turns the photo away from them."""
        if not (isinstance(captured, File) and captured.is_jpeg):  # Other files may need decoding to find their EXIF.
            return
        with contextlib.suppress(FormatError):  # `encode` reports that.
            height, width = image_files.upright_size(captured.data, self.exif)
            if canvas != (height, width) and canvas == image_files.upright_size(captured.data, not self.exif):
                raise SchemaError(
                    f"{key_name(coordinates)} has a canvas of {width}x{height}, but with exif={self.exif} "
                    f"{key_name(key)} is {height}x{width}, so they do not line up. "
                    f"Declare that as fields.Image(exif={not self.exif})"
                )

    def sizes(self, captured: Captured) -> tuple[Size, Size]:
        """The height and the width of an image as it is given, and as it is stored."""
        if isinstance(captured, StoredImage):
            size = captured.height, captured.width
        else:
            with captured.naming():
                size = image_files.upright_size(captured.data, self.exif)
        return size, self._shrunk(size)

    def _shrunk(self, size: Size) -> Size:
        longer = min(self.max_side or max(size), max(size))
        height, width = (max(1, round(side * longer / max(size))) for side in size)
        return height, width

    def expected_bytes(self, captured: Captured, spec: Spec) -> int:
        return picture_bytes(captured, spec, keeps_jpegs=True)

    def encode(
        self, captured: Sequence[Captured], spec: Spec, verify: bool, coordinates: Sequence[Key]
    ) -> list[StoredImage]:
        return [self._stored(image, spec, verify, coordinates) for image in captured]

    def _stored(self, image: Captured, spec: Spec, verify: bool, coordinates: Sequence[Key]) -> StoredImage:
        if isinstance(image, StoredImage):
            return self._converted(image, spec, verify, coordinates)
        with image.naming():
            if spec.dtype == torch.uint16:
                return image_files.read_deep_file(image.data, self.exif)
            read = image_files.read_file(image.data, spec.channels, self.exif)
            return self._converted(read, spec, verify, coordinates)

    def _converted(self, image: StoredImage, spec: Spec, verify: bool, coordinates: Sequence[Key]) -> StoredImage:
        if image.encoding == VIDEO:
            image = StoredImage.of_pixels(decode_image(image))
        if image.dtype != spec.dtype:
            image = StoredImage.of_pixels(image_files.high_bytes(image.raw_pixels()))
        if verify and image.encoding == JPEG:  # Damage that is packed already is not passed on either.
            image = image._replace(encoding=UNCHECKED_JPEG)
        if not self._lossy and image.channels == spec.channels:
            if verify and image.encoding == UNCHECKED_JPEG:
                image_files.decode_jpeg(image)
                return image._replace(encoding=JPEG, seek_index=jpeg_index.index_to_store(image))
            return image
        pixels = image_files.to_pil(decode_image(image))
        if image.channels != spec.channels:
            pixels = pixels.convert(image_files.MODES[spec.channels])
        if not self._lossy:
            return StoredImage.of_pixels(image_files.to_pixels(pixels, spec.channels))
        height, width = self._shrunk((pixels.height, pixels.width))
        if (width, height) != pixels.size:
            if coordinates:
                raise SchemaError(
                    "max_side would shrink it, and leave its boxes where they were, or its keypoints: "
                    f"{key_names(coordinates)}. Give quality= alone, or give max_side to batchwire.write with those "
                    "declared as fields.Boxes() or fields.Keypoints()"
                )
            pixels = pixels.resize((width, height), PIL.Image.Resampling.BICUBIC)
        if max(pixels.size) > jpeg_tiles.MAX_SIDE:
            raise SchemaError(f"a JPEG's sides end at {jpeg_tiles.MAX_SIDE} pixels. Pass max_side")
        data = jpeg_tiles.encode_tiled(pixels, int(self.quality or _DEFAULT_QUALITY))
        return StoredImage(data, pixels.height, pixels.width, spec.channels, TILED)


def _snapshot(value: object, channels: int | None) -> Captured:
    if isinstance(value, StoredImage):
        return value
    if isinstance(value, bytes | bytearray | Path):
        return File.of(value)
    if isinstance(value, PIL.Image.Image):
        check_pixels(value.height, value.width)
        return StoredImage.of_pixels(image_files.own_pixels(value))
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
        raise SchemaError(
            f"an image array is [H, W] or [H, W, C], not {list(pixels.shape)}. {_SEVERAL_IMAGES}. "
            "A clip needs no field: name it in a stage's keys="
        )
    counts = [channels] if channels else image_files.MODES
    # Tensors come both ways: [C, H, W] from torchvision and from datasets, [H, W, C] from NumPy.
    if isinstance(value, torch.Tensor) and pixels.shape[0] in counts:
        if pixels.shape[2] in counts and torchvision_type(value) != "Image":
            raise SchemaError(f"a {list(pixels.shape)} tensor may be [C, H, W] or [H, W, C]. Give a NumPy array")
        return pixels.transpose(1, 2, 0)
    if pixels.shape[2] not in (*counts, *image_files.MODES):
        raise SchemaError(
            f"an image array is [H, W] or [H, W, C] with {channels or '1 to 4'} channels, not {list(pixels.shape)}"
            + ("" if channels else ". For more channels, pass fields.Image(channels=)")
        )
    return pixels
