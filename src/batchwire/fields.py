"""The kinds of field that `batchwire.write` stores."""

from batchwire.data.array_field import Array
from batchwire.data.image_field import Image
from batchwire.data.text_field import Text

__all__ = ["Array", "Image", "Text"]
