"""The kinds of field that `batchwire.write` stores."""

from batchwire.fields.array import Array
from batchwire.fields.audio import Audio
from batchwire.fields.boxes import Boxes
from batchwire.fields.bytes import Bytes
from batchwire.fields.image import Image
from batchwire.fields.json import Json
from batchwire.fields.keypoints import Keypoints
from batchwire.fields.mask import Mask
from batchwire.fields.masks import Masks
from batchwire.fields.ragged import Ragged
from batchwire.fields.text import Text
from batchwire.fields.video import Video

__all__ = ["Array", "Audio", "Boxes", "Bytes", "Image", "Json", "Keypoints", "Mask", "Masks", "Ragged", "Text", "Video"]
