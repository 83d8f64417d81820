"""Spots masks that are about to be read as images, which turns their class numbers into colours."""

import io
import re
from collections.abc import Mapping, Sequence

import numpy as np
import PIL.Image

from batchwire.codecs import image_files
from batchwire.data.class_names import Doubt
from batchwire.fields.picture import File
from batchwire.schema import Key, key_name

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MASK_WORD = re.compile(
    r"(.*mask|label|annot(ation)?|trimap|semantic|panoptic|(sem)?seg(m|mentation)?|gt)(map|id)?s?", re.IGNORECASE
)
_MOST_CLASSES = 64
"""In one mask. A photo has more colours or grey levels than this, also after it was given a palette."""
_LEAST_PIXELS_A_CLASS = 4


def mask_doubts(images: Mapping[Key, Sequence[object]], pictures: int, keys: int, folder: str = "") -> list[Doubt]:
    """A warning for each key of `images` whose values all look like masks.

    Args:
        images: Some values of each key that is read as an image without having been declared as one.
        pictures: How many keys of a sample hold pixels.
        keys: How many keys it has in all.
        folder: The name of the folder that the files are in, which then says what they are in place of the key.
    """
    named = {key: any(map(_MASK_WORD.fullmatch, _WORD.findall(folder or key[-1]))) for key in images}
    masks = [
        key
        for key, values in images.items()
        if values and all(_is_mask(value, named[key], pictures > 1, keys == 1) for value in values)
    ]
    if len(masks) == pictures > 1:  # None is beside a picture, as in a pair of digits or of drawings.
        masks = [key for key in masks if named[key]]
    return [Doubt(key, _message(key), is_about_field=True) for key in masks]


def _is_mask(value: object, named: bool, beside_image: bool, alone: bool) -> bool:
    """A palette or grey image with only a label or a caption beside it is an ordinary picture."""
    found = _labels(value) if named or beside_image or alone else None
    if found is None:
        return False
    labels, has_palette = found
    classes = len(np.unique(labels))
    if has_palette:
        return named or classes <= _MOST_CLASSES
    flat = 1 < classes <= labels.size // _LEAST_PIXELS_A_CLASS
    return classes <= _MOST_CLASSES and (named or (beside_image and flat))


def _labels(value: object) -> tuple[np.ndarray, bool] | None:
    """The values of a lossless image with one channel, and whether they are the indices of a palette."""
    try:
        if isinstance(value, PIL.Image.Image):
            return None if value.format == "JPEG" else (image_files.labels_of(value), value.mode == "P")
        file = File.of(value)  # type: ignore[arg-type]
        reader = image_files.reader_of(file.data)
        if file.is_jpeg or reader is None:
            return None
        return image_files.read_labels(file.data, exif=False), reader(io.BytesIO(file.data)).mode == "P"
    except (OSError, ValueError):  # It has several channels, or is damaged, which reading the row reports.
        return None


def _message(key: Key) -> str:
    return (
        f"{key_name(key)} looks like a mask, but is read as an image, so its class numbers become colours that stages "
        f"blend. Declare it: fields={{{key_name(key)}: fields.Mask()}}, or fields.Image() if it is a picture"
    )
