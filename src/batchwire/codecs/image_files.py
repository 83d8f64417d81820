"""Image files and PIL images, one at a time. Only JPEGs stay encoded."""

import contextlib
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import PIL.Image
import PIL.ImageFile
import simplejpeg
import torch
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from batchwire.codecs import integrity
from batchwire.codecs.jpeg_header import untagged_size
from batchwire.errors import DamagedImageError, FormatError
from batchwire.native.jit import Bytes
from batchwire.native.refs import RAW, UNCHECKED_JPEG, UPRIGHT, StoredImage, check_pixels
from batchwire.schema import Size

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
"""Pillow's mode for each number of channels."""

JPEG_MAGIC = b"\xff\xd8\xff"

# Not `PIL.Image.open`: for some formats it would run another program, and its limit on pixels is global state.
_READERS: dict[tuple[bytes, ...], type[ImageFile]] = {
    (JPEG_MAGIC,): JpegImageFile,
    (b"\x89PNG",): PngImageFile,
    (b"RIFF",): WebPImageFile,
    (b"BM",): BmpImageFile,
    (b"GIF8",): GifImageFile,
    tuple(b"P%d" % kind for kind in range(1, 7)): PpmImageFile,
    (b"II", b"MM"): TiffImageFile,
}
# These are left to `PIL.Image.open`, since they need a build of Pillow or a plugin that has them, or are rare.
_RARE_FORMATS = ("AVIF", "HEIF", "JXL", "JPEG2000", "ICO", "PSD", "QOI", "DDS")
_UNREADABLE = (OSError, SyntaxError, EOFError, ValueError, RuntimeError, struct.error, PIL.Image.DecompressionBombError)
_WRONG_SIZE = "the stored JPEG is damaged: its size is not the recorded one"
_INVERSE = {6: 8, 8: 6}  # Each other orientation undoes itself.
_FLIPS_ROWS, _FLIPS_COLUMNS = (3, 4, 7, 8), (2, 3, 6, 7)

Rectangle: TypeAlias = tuple[int, int, int, int]
"""The top, the left, the height and the width."""


class Header(NamedTuple):
    """What a file says of itself."""

    channels: int
    dtype: torch.dtype


def reader_of(start: bytes) -> type[ImageFile] | None:
    return next((reader for magic, reader in _READERS.items() if start.startswith(magic)), None)


@contextlib.contextmanager
def _opened(file: Path | bytes | memoryview) -> Iterator[ImageFile]:
    try:
        source: IO[bytes]
        with file.open("rb") if isinstance(file, Path) else io.BytesIO(file) as source:
            reader = reader_of(source.read(4))
            source.seek(0)
            image = reader(source) if reader else _rare_image(source)
            check_pixels(image.height, image.width)
            yield image
    except FormatError:
        raise
    except _UNREADABLE as error:
        raise DamagedImageError(f"not a readable image: {error}") from error


def _rare_image(source: IO[bytes]) -> ImageFile:
    registered = PIL.Image.registered_extensions().values()
    rare = [name for name in _RARE_FORMATS if name in registered]
    try:
        return PIL.Image.open(source, formats=rare)
    except PIL.UnidentifiedImageError:
        known = [*(str(reader.format) for reader in _READERS.values()), *rare]
        raise FormatError(f"not a readable image ({', '.join(known)})") from None


def _load(image: PIL.Image.Image) -> None:
    """Decodes an image whose pixels are still in its file, unless some of them are lost.

    `LOAD_TRUNCATED_IMAGES` makes Pillow overlook that. It is the whole program's, so it is neither obeyed nor changed.
    """
    if not isinstance(image, ImageFile) or not image.tile or image.fp is None or getattr(image.fp, "closed", False):
        return
    try:
        loss = _loss(image, image.fp)
        if loss is None:
            with _reading_to_the_end(image):
                image.load()
    except _UNREADABLE as error:
        raise DamagedImageError(f"not a readable image: {error}") from error
    if loss is not None:
        raise DamagedImageError(f"part of the picture is lost, as {loss}")


def _loss(image: ImageFile, file: IO[bytes]) -> str | None:
    if not isinstance(image, JpegImageFile | PngImageFile):
        return None
    file.seek(0)
    data = memoryview(file.read())
    if isinstance(image, JpegImageFile):
        return integrity.jpeg_loss(data)
    return integrity.png_loss(data, thorough=PIL.ImageFile.LOAD_TRUNCATED_IMAGES)


@contextlib.contextmanager
def _reading_to_the_end(image: Any) -> Iterator[None]:
    """Decides what the decoder gets if it asks for more than the file has: a checked JPEG's end marker, or an error."""
    ending = [integrity.END_OF_JPEG] if isinstance(image, JpegImageFile) else []
    plugin_read = getattr(image, "load_read", None)

    def read(count: int) -> bytes:
        data: bytes = (plugin_read or image.fp.read)(count)
        if not data and not ending:
            raise OSError("the file is truncated")
        return data or ending.pop()

    image.load_read = read  # Pillow's hook for plugins.
    try:
        yield
    finally:
        del image.load_read


def _orientation(image: PIL.Image.Image, exif: bool) -> int:
    """The EXIF orientation by which to turn what Pillow loads. A TIFF must not have been loaded yet."""
    tagged = UPRIGHT
    if exif and image.format == "PNG":
        _load(image)  # Its EXIF may follow its pixels, and damage to those must not be overlooked below.
    if exif != (image.format == "TIFF"):  # Pillow turns a TIFF itself.
        with contextlib.suppress(TypeError, *_UNREADABLE):  # Viewers show a photo whose EXIF is garbled.
            tagged = image.getexif().get(Tag.Orientation, UPRIGHT)
    orientation = int(tagged) if tagged in range(2, 9) else UPRIGHT
    return orientation if exif else _INVERSE.get(orientation, orientation)


def _turned_size(image: PIL.Image.Image, orientation: int) -> Size:
    return (image.width, image.height) if orientation >= 5 else (image.height, image.width)


def turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """An upright view of the pixels of a file that has this EXIF orientation."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in _FLIPS_ROWS else 1, :: -1 if orientation in _FLIPS_COLUMNS else 1]


def as_stored(size: Size, region: Rectangle, orientation: int) -> tuple[Size, Rectangle]:
    """The size of an upright image and a region of it, as they are before it is `turned`."""
    top, left, height, width = region
    top = size[0] - top - height if orientation in _FLIPS_ROWS else top
    left = size[1] - left - width if orientation in _FLIPS_COLUMNS else left
    return (size[::-1], (left, top, width, height)) if orientation >= 5 else (size, (top, left, height, width))


def upright_size(file: Path | bytes, exif: bool = True) -> Size:
    """The size that `read_file` gives."""
    with _opened(file) as image:
        return _turned_size(image, _orientation(image, exif))


def declared_size(data: bytes) -> Size:
    with _opened(data) as image:
        return image.height, image.width


def read_header(data: bytes) -> Header:
    with _opened(data) as image:
        channels = 2 if _raw_mode(image) == "LA;16B" else channels_of(image)
        return Header(channels, torch.uint16 if _is_deep(image) else torch.uint8)


def channels_of(image: PIL.Image.Image) -> int:
    """How many channels it takes to hold this image's colours and transparency."""
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        raise FormatError(f"mode {image.mode} has more than 16 bits a channel; store it as an Array, or as a Mask")
    colours = 1 if image.mode in ("1", "L", "LA", "La") or image.mode.startswith("I") else 3
    return colours + (image.mode in ("LA", "La", "PA", "RGBA", "RGBa") or _has_clear_palette(image))


def _has_clear_palette(image: PIL.Image.Image) -> bool:
    return image.mode == "P" and image.has_transparency_data


def to_pixels(image: PIL.Image.Image, channels: int) -> Bytes:
    """An 8-bit copy, as `[H, W, channels]`."""
    given_channels = channels_of(image)
    _load(image)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255.
        image = PIL.Image.fromarray(high_bytes(np.asarray(image)))
    for mode in (MODES[given_channels], MODES[channels]):
        image = image if image.mode == mode else image.convert(mode)
    return np.asarray(image).reshape(image.height, image.width, channels)


def own_pixels(image: PIL.Image.Image) -> np.ndarray:
    """A copy, as `[H, W, C]`, with the channels and the depth that the image has."""
    channels = channels_of(image)
    _load(image)
    return np.asarray(image, np.uint16)[:, :, None] if image.mode.startswith("I") else to_pixels(image, channels)


def high_bytes(pixels: np.ndarray) -> Bytes:
    return np.asarray(pixels >> 8, np.uint8)


def to_pil(pixels: Bytes) -> PIL.Image.Image:
    return PIL.Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _raw_mode(image: ImageFile) -> object:
    """How a PNG or a PPM that is yet to be loaded lays out its pixels."""
    return image.tile[0][3] if image.tile else None


def _is_deep(image: Any) -> bool:
    """Whether the file has over 8 bits a channel. Its mode does not tell: Pillow opens deep colour as 8-bit RGB."""
    raw = _raw_mode(image)
    if image.format == "TIFF":
        return bool(np.max(image.tag_v2.get(Tag.BitsPerSample, 1)) > 8)
    if image.format == "PPM" and isinstance(raw, tuple):  # It ends with the file's largest value.
        return isinstance(raw[-1], int) and raw[-1] > 255
    return isinstance(raw, str) and raw.endswith(";16B")


def read_file(data: bytes, channels: int, exif: bool = True) -> StoredImage:
    """An 8-bit image: a JPEG as its bytes, with only its header checked; any other file as its pixels.

    A 16-bit file gives its high bytes, and an animation its first frame. `exif` is whether to turn the image upright.
    """
    size = untagged_size(data) if data.startswith(JPEG_MAGIC) else None
    if size and all(size):  # Pillow's parser of headers takes a tenth as long as to decode a crop, and holds the GIL.
        check_pixels(*size)
        return StoredImage(np.frombuffer(data, np.uint8), *size, channels, UNCHECKED_JPEG)
    with _opened(data) as image:
        orientation = _orientation(image, exif)
        if image.format == "JPEG":
            size = _turned_size(image, orientation)
            return StoredImage(np.frombuffer(data, np.uint8), *size, channels, UNCHECKED_JPEG, orientation)
        return StoredImage.of_pixels(turned(to_pixels(image, channels), orientation))


def read_deep_file(data: bytes, exif: bool) -> StoredImage:
    """A 16-bit file with all its bits, in its own channels."""
    with _opened(data) as image:
        raw = _raw_mode(image)
        orientation = _orientation(image, exif)
        if image.format == "PNG" and image.mode in ("RGB", "RGBA"):
            pixels = _deep_colour(data, str(raw))
        elif image.mode.startswith("I") and not (image.format == "PPM" and isinstance(raw, tuple)):
            pixels = own_pixels(image)
        else:
            raise FormatError(
                f"Pillow cannot read this {image.format} file's values exactly. Give it as a PNG or a uint16 array, "
                'or pass fields.Image(dtype="uint8")'
            )
        return StoredImage.of_pixels(turned(pixels, orientation))


def _deep_colour(data: bytes, raw: str) -> np.ndarray:
    """Pillow keeps one byte of each value. Told that the file has the other byte order, it keeps the other."""

    def read(raw_mode: str) -> np.ndarray:
        with _opened(data) as image:
            image.tile = [image.tile[0]._replace(args=raw_mode)]
            _load(image)
            return np.asarray(image)

    if raw == "LA;16B":
        return read("RGBA").view(">u2").astype(np.uint16)
    return np.stack([read(raw), read(raw.replace("16B", "16L"))], -1).view(">u2")[..., 0].astype(np.uint16)


def labels_of(image: PIL.Image.Image) -> np.ndarray:
    """A copy of a mask's values, as `[H, W]`. Those of a palette image are its indices."""
    if len(image.getbands()) != 1:
        raise FormatError(f"a mask has one channel, but this image is {image.mode}. Map its colours to classes first")
    check_pixels(image.height, image.width)
    _load(image)
    return np.asarray(image)


def read_labels(data: bytes, exif: bool) -> np.ndarray:
    with _opened(data) as image:
        if getattr(image, "is_animated", False):  # The pages of a mask may be instances or slices.
            raise FormatError("it has several frames or pages; open it with Pillow and give the one that you want")
        orientation = _orientation(image, exif)
        return turned(labels_of(image), orientation)


def decode_jpeg(image: StoredImage) -> StoredImage:
    """The whole of an untiled JPEG, turned as its `orientation` says, with the pixels that Pillow gives.

    An unchecked one is refused if part of its picture is lost. A packed one gives whatever Pillow makes of it.
    """
    check_pixels(image.height, image.width)
    if image.channels not in MODES or image.orientation not in range(1, 9):
        raise FormatError(_WRONG_SIZE)
    pixels = _flawless_pixels(image) if image.channels == 3 else None
    if pixels is None:
        with _opened(image.data.data) as opened:
            if _turned_size(opened, image.orientation) != (image.height, image.width):
                raise FormatError(_WRONG_SIZE)
            if image.encoding != UNCHECKED_JPEG:
                _load_packed(opened, image.data.data)
            pixels = to_pixels(opened, image.channels)
    pixels = np.ascontiguousarray(turned(pixels, image.orientation))
    return image._replace(data=pixels.reshape(-1), encoding=RAW, orientation=UPRIGHT)


def _flawless_pixels(image: StoredImage) -> Bytes | None:
    """simplejpeg is quicker than Pillow, but refuses any flaw, even one as harmless as stray header bytes."""
    wanted = [image.width, image.height] if image.orientation >= 5 else [image.height, image.width]
    with contextlib.suppress(ValueError, KeyError):  # It has no name for 4:4:1 sampling.
        *size, colorspace, _ = simplejpeg.decode_jpeg_header(image.data)
        usual = size == wanted and colorspace in ("YCbCr", "Gray", "RGB")
        if usual and (image.encoding != UNCHECKED_JPEG or integrity.last_scan(image.data.data) is not None):
            return np.asarray(simplejpeg.decode_jpeg(image.data))
    return None


def _load_packed(image: ImageFile, data: memoryview) -> None:
    """Leaves a packed JPEG to Pillow, unless it is whole but for its end marker, which Pillow would not forgive."""
    if data[-2:] == integrity.END_OF_JPEG or integrity.jpeg_loss(data) is not None:
        image.load()
