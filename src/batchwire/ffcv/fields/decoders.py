"""FFCV's decoders, which start a pipeline."""

from batchwire.ffcv.fields.basics import FloatDecoder, IntDecoder
from batchwire.ffcv.fields.bytes import BytesDecoder
from batchwire.ffcv.fields.ndarray import NDArrayDecoder
from batchwire.ffcv.fields.rgb_image import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)

__all__ = [
    "BytesDecoder",
    "CenterCropRGBImageDecoder",
    "FloatDecoder",
    "IntDecoder",
    "NDArrayDecoder",
    "RandomResizedCropRGBImageDecoder",
    "SimpleRGBImageDecoder",
]
