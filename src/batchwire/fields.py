"""The kinds of field that `batchwire.write` stores."""

from batchwire.data.array_field import Array
from batchwire.data.image_field import Image
from batchwire.data.mask_field import Mask
from batchwire.data.ragged_field import Boxes, Ragged
from batchwire.data.text_field import Bytes, Json, Text

__all__ = ["Array", "Boxes", "Bytes", "Image", "Json", "Mask", "Ragged", "Text"]
