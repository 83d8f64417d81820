"""The field and decoders for images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

from batchwire.codecs import jpeg_tiles
from batchwire.errors import SchemaError
from batchwire.ffcv.chain import Chain
from batchwire.ffcv.fields.base import Field
from batchwire.ffcv.pipeline.operation import Decoder
from batchwire.ffcv.square import CentralSquare
from batchwire.fields.image import Image
from batchwire.native.refs import TILED, StoredImage, check_pixels
from batchwire.rng import generator, rng_key_of
from batchwire.schema import Spec
from batchwire.stages import RandomResizedCrop

_MODES = ("raw", "jpg", "smart", "proportion")


@dataclass(eq=False)
class RGBImageField(Field):
    """An RGB image of any size: a PIL image, or a uint8 `[H, W, 3]` array.

    Args:
        write_mode: Which images become JPEGs: none with `"raw"`, all with `"jpg"`, those of more than
            `smart_threshold` bytes with `"smart"`, and a share of `compress_probability` with `"proportion"`.
        max_resolution: Shrinks each image whose longer side exceeds this.
    """

    write_mode: str = "raw"
    max_resolution: int | None = None
    smart_threshold: int | None = None
    jpeg_quality: int = 90
    compress_probability: float = 0.5

    def _native(self) -> Image:
        if self.write_mode not in _MODES:
            raise SchemaError(f"write_mode must be one of {_MODES}, not {self.write_mode!r}")
        if self.write_mode == "proportion" and not 0 <= self.compress_probability <= 1:
            raise SchemaError(f"compress_probability must be from 0 to 1, not {self.compress_probability!r}")
        if not 1 <= self.jpeg_quality <= 100:
            raise SchemaError(f"jpeg_quality must be from 1 to 100, not {self.jpeg_quality!r}")
        if self.max_resolution is not None and self.max_resolution < 1:
            raise SchemaError(f"max_resolution must be 1 or more, or None, not {self.max_resolution!r}")
        return Image(channels=3)  # It keeps each image as `_prepared` has encoded it.

    def _prepared(self, value: Any, row: int) -> object:
        image = _as_rgb(value)
        longer = max(image.size)
        if self.max_resolution is not None and longer > self.max_resolution:
            width, height = (max(1, int(self.max_resolution / longer * side)) for side in image.size)
            image = image.resize((width, height), PIL.Image.Resampling.BILINEAR)
        if not self._compresses(3 * image.height * image.width, row):
            return StoredImage.of_pixels(np.asarray(image))
        if max(image.size) > jpeg_tiles.MAX_SIDE:
            raise SchemaError(f"a JPEG's sides end at {jpeg_tiles.MAX_SIDE} pixels. Pass max_resolution")
        return StoredImage(jpeg_tiles.encode_tiled(image, int(self.jpeg_quality)), image.height, image.width, 3, TILED)

    def _compresses(self, nbytes: int, row: int) -> bool:
        if self.write_mode == "smart":
            return self.smart_threshold is not None and nbytes > self.smart_threshold
        if self.write_mode == "proportion":
            return generator(rng_key_of(0, 0, "proportion"), row).random() < self.compress_probability
        return self.write_mode == "jpg"


def _as_rgb(value: object) -> PIL.Image.Image:
    if isinstance(value, np.ndarray):
        if value.dtype != np.uint8 or value.shape[2:] != (3,):
            raise SchemaError(f"an image array must be uint8 [H, W, 3], not {value.dtype} {list(value.shape)}")
        value = PIL.Image.fromarray(value)
    if not isinstance(value, PIL.Image.Image):
        raise SchemaError(f"an image is a PIL image or a NumPy array, not {type(value).__name__}")
    if value.mode != "RGB":
        raise SchemaError(f'the image has mode {value.mode}. Call .convert("RGB") on it')
    check_pixels(value.height, value.width)
    return value


class SimpleRGBImageDecoder(Decoder):
    """Gives images of one size as uint8 `[B, H, W, 3]`."""

    @staticmethod
    def _reads(stored: Spec) -> bool:
        return stored.kind == "image"


@dataclass(eq=False)
class RandomResizedCropRGBImageDecoder(SimpleRGBImageDecoder):
    """Gives a random part of each image, resized, as uint8 `[B, *output_size, 3]`.

    Args:
        output_size: `(height, width)`. It may be set anew between epochs.
        scale: The least and the most of the image's area to keep.
        ratio: The least and the most width over height of the crop.
    """

    output_size: Sequence[int]
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (0.75, 4 / 3)

    def _extend(self, chain: Chain) -> None:
        chain.add_stage(RandomResizedCrop(self.output_size, self.scale, self.ratio, keys=[chain.key]))


@dataclass(eq=False)
class CenterCropRGBImageDecoder(SimpleRGBImageDecoder):
    """Gives the square in the middle of each image, resized, as uint8 `[B, *output_size, 3]`.

    Args:
        output_size: `(height, width)`.
        ratio: The square's side over the image's shorter side, such as 224 / 256.
    """

    output_size: Sequence[int]
    ratio: float

    def _extend(self, chain: Chain) -> None:
        chain.add_stage(CentralSquare(self.output_size, self.ratio, keys=[chain.key]))
