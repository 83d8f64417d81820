"""What the first of a user's samples tells beyond its values' types: fields to keep, class names, and doubts."""

from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
import PIL.Image
import torch

from batchwire.data.class_names import Names, keyed_names
from batchwire.data.mask_hints import mask_doubts
from batchwire.data.origins import Inherited, inherited
from batchwire.data.samples import class_names_of
from batchwire.schema import Key


def examined(sample: Mapping[Key, object], dataset: object, declared: Container[Key]) -> Inherited:
    """`dataset` is whatever gave the sample. The keys that are `declared` need no field, and raise no doubt."""
    kept, (recorded, doubts) = inherited(sample, dataset, declared), class_names_of(dataset)
    if doubts:  # Its parts disagree, so the names that this sample brings hold only for some.
        names = recorded
    elif recorded.by_key:  # A transform may have left some keys out.
        names = keyed_names(recorded.by_key, sample)
    else:
        names = kept.names if recorded.classes is None else Names(recorded.classes)
    files = [key for key, value in sample.items() if isinstance(value, PIL.Image.Image | Path | bytes | bytearray)]
    arrays = [value for value in sample.values() if isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 3]
    images = {key: [sample[key]] for key in files if key not in declared and key not in kept.specs}
    doubts += [*kept.doubts, *mask_doubts(images, len(files) + len(arrays), len(sample))]
    return Inherited(kept.specs, names, doubts)
