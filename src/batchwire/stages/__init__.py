"""Stages for `Loader(stages=[...])`.

Names, arguments and results follow torchvision's v2 transforms where it has the stage. A stage applies to
every image key. `keys=` narrows that, or names a plain uint8 `[H, W]` or `[H, W, C]` array, which is an
image from then on. Decoding and the move to the device are not stages: the loader places them.
"""

from batchwire.stages.conversion import Convert, Normalize
from batchwire.stages.crops import CenterCrop, RandomResizedCrop, Resize
from batchwire.stages.jitter import Cutout, RandomHorizontalFlip, RandomTranslate

__all__ = [
    "CenterCrop",
    "Convert",
    "Cutout",
    "Normalize",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomTranslate",
    "Resize",
]
