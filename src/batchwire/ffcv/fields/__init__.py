"""FFCV's fields, for `DatasetWriter`."""

from batchwire.ffcv.fields.base import Field
from batchwire.ffcv.fields.basics import FloatField, IntField
from batchwire.ffcv.fields.bytes import BytesField
from batchwire.ffcv.fields.json import JSONField
from batchwire.ffcv.fields.ndarray import NDArrayField, TorchTensorField
from batchwire.ffcv.fields.rgb_image import RGBImageField

__all__ = [
    "BytesField",
    "Field",
    "FloatField",
    "IntField",
    "JSONField",
    "NDArrayField",
    "RGBImageField",
    "TorchTensorField",
]
