"""FFCV's transforms. The planner places the work, so `ToTensor` and `ToDevice` may stand anywhere in a pipeline."""

from batchwire.ffcv.transforms.color_jitter import RandomBrightness, RandomContrast, RandomSaturation
from batchwire.ffcv.transforms.common import Squeeze
from batchwire.ffcv.transforms.cutout import Cutout
from batchwire.ffcv.transforms.flip import RandomHorizontalFlip
from batchwire.ffcv.transforms.mixup import ImageMixup, LabelMixup, MixupToOneHot
from batchwire.ffcv.transforms.module import ModuleWrapper
from batchwire.ffcv.transforms.normalize import NormalizeImage
from batchwire.ffcv.transforms.ops import Convert, ToDevice, ToTensor, ToTorchImage, View
from batchwire.ffcv.transforms.poisoning import Poison
from batchwire.ffcv.transforms.random_resized_crop import RandomResizedCrop
from batchwire.ffcv.transforms.replace_label import ReplaceLabel
from batchwire.ffcv.transforms.translate import RandomTranslate

__all__ = [
    "Convert",
    "Cutout",
    "ImageMixup",
    "LabelMixup",
    "MixupToOneHot",
    "ModuleWrapper",
    "NormalizeImage",
    "Poison",
    "RandomBrightness",
    "RandomContrast",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomSaturation",
    "RandomTranslate",
    "ReplaceLabel",
    "Squeeze",
    "ToDevice",
    "ToTensor",
    "ToTorchImage",
    "View",
]
