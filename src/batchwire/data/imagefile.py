"""Image files and PIL images, one at a time. Only JPEGs stay encoded."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import simplejpeg
from PIL.ExifTags import Base as Tag

from batchwire.data.cells import JPEG, RAW, UPRIGHT, StoredImage
from batchwire.errors import FormatError
from batchwire.jit import Bytes
from batchwire.schema import Size

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
"""Pillow's mode for each number of channels."""

# Not all that Pillow knows: for some formats it would run another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF")
_PNG_DEPTH_AT = 24


@contextlib.contextmanager
def _opened(file: Path | io.BytesIO) -> Iterator[PIL.Image.Image]:
    try:
        with PIL.Image.open(file, formats=_FORMATS) as image:
            yield image
    except PIL.UnidentifiedImageError:
        raise FormatError(f"not a readable image ({', '.join(_FORMATS)})") from None
    except (OSError, SyntaxError, EOFError, ValueError, PIL.Image.DecompressionBombError) as error:
        raise FormatError(f"not a readable image: {error}") from error


def _upright(image: PIL.Image.Image) -> tuple[Size, int]:
    orientation = image.getexif().get(Tag.Orientation, UPRIGHT)
    if orientation not in range(2, 9) or image.format == "TIFF":  # Pillow turns a TIFF itself.
        orientation = UPRIGHT
    width, height = image.size
    return ((width, height) if orientation >= 5 else (height, width)), int(orientation)


def upright_size(path: Path) -> Size:
    with _opened(path) as image:
        return _upright(image)[0]


def declared_size(data: bytes) -> tuple[int, int]:
    with _opened(io.BytesIO(data)) as image:
        return image.size


def channels_of(image: PIL.Image.Image) -> int:
    """The channels that hold this image's look."""
    if image.mode.startswith(("I", "F")):
        raise FormatError(f"mode {image.mode} has more than 8 bits a channel; store it as an Array")
    colours = 1 if image.mode in ("1", "L", "LA", "La") else 3
    return colours + (image.mode in ("LA", "La", "PA", "RGBA", "RGBa") or _has_clear_palette(image))


def _has_clear_palette(image: PIL.Image.Image) -> bool:
    return image.mode == "P" and image.has_transparency_data


def to_pixels(image: PIL.Image.Image, channels: int) -> Bytes:
    """A copy, as `[H, W, channels]`."""
    for mode in (MODES[channels_of(image)], MODES[channels]):
        image = image if image.mode == mode else image.convert(mode)
    return np.asarray(image).reshape(image.height, image.width, channels)


def to_pil(pixels: Bytes) -> PIL.Image.Image:
    return PIL.Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _is_deep(image: Any, data: bytes) -> bool:
    """Pillow opens deep colour files as 8-bit RGB, and says nothing."""
    if image.format == "PNG":
        return data[_PNG_DEPTH_AT] > 8
    if image.format == "TIFF":
        return bool(np.max(image.tag_v2.get(Tag.BitsPerSample, 1)) > 8)
    if image.format == "PPM":  # The decoder's last argument is the file's largest value, unless that is 255.
        largest = image.tile[0][3][-1]
        return isinstance(largest, int) and largest > 255
    return False


def read_file(data: bytes, channels: int) -> StoredImage:
    """A JPEG as its bytes, with only its header checked; any other file as its pixels."""
    with _opened(io.BytesIO(data)) as image:
        if image.format in ("JPEG", "MPO"):
            size, orientation = _upright(image)
            return StoredImage(np.frombuffer(data, np.uint8), *size, channels, JPEG, orientation)
        if _is_deep(image, data):
            raise FormatError("it has more than 8 bits a channel; store it as an Array")
        if getattr(image, "is_animated", False):
            raise FormatError("it has several frames or pages; open it with Pillow and give the one that you want")
        return StoredImage.of_pixels(to_pixels(PIL.ImageOps.exif_transpose(image), channels))


def decode_jpeg(image: StoredImage) -> StoredImage:
    """The whole of an untiled JPEG, upright, with the pixels that Pillow gives."""
    pixels = None
    if image.channels == 3 and image.orientation == UPRIGHT:
        # simplejpeg is quicker, but refuses flaws that Pillow reads past, such as stray header bytes.
        with contextlib.suppress(ValueError):
            *size, colorspace, _ = simplejpeg.decode_jpeg_header(image.data)
            if size == [image.height, image.width] and colorspace in ("YCbCr", "Gray", "RGB"):
                pixels = simplejpeg.decode_jpeg(image.data)
    if pixels is None:
        with _opened(io.BytesIO(image.data.data)) as opened:
            pixels = to_pixels(PIL.ImageOps.exif_transpose(opened), image.channels)
    if pixels.shape[:2] != (image.height, image.width):
        raise FormatError("the stored JPEG is damaged: its size is not the recorded one")
    return image._replace(data=pixels.reshape(-1), encoding=RAW, orientation=UPRIGHT)
