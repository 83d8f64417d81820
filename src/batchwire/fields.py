"""The kinds of field that `batchwire.write` stores."""

from batchwire.data.kinds.array import Array
from batchwire.data.kinds.image import Image
from batchwire.data.kinds.mask import Mask
from batchwire.data.kinds.ragged import Boxes, Ragged
from batchwire.data.kinds.text import Bytes, Json, Text

__all__ = ["Array", "Boxes", "Bytes", "Image", "Json", "Mask", "Ragged", "Text"]
