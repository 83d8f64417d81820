"""Stages for `Loader(stages=[...])`.

Names, arguments and results follow torchvision's v2 transforms where it has the stage. A stage applies to
every image key, and one that moves pixels to its masks, boxes and keypoints too. `keys=` narrows that, or names a plain
uint8 `[H, W]` or `[H, W, C]` array, which is an image from then on, or an array of frames, which is a clip.
Decoding and the move to the device are not stages: the loader places them.
"""

from batchwire.stages.affine import RandomAffine, RandomRotation
from batchwire.stages.clips import RandomClip, UniformTemporalSubsample
from batchwire.stages.colour import ColorJitter, GaussianBlur, Grayscale, RandomGrayscale, RandomSolarize
from batchwire.stages.combinators import RandomApply, RandomChoice, Views
from batchwire.stages.conversion import Convert, Normalize
from batchwire.stages.crops import CenterCrop, Letterbox, RandomResizedCrop, Resize, ScaleJitter
from batchwire.stages.erasing import Cutout, RandomErasing
from batchwire.stages.flips import RandomHorizontalFlip, RandomTranslate, RandomVerticalFlip
from batchwire.stages.mixing import CutMix, MixUp
from batchwire.stages.padding import Pad, PadToLargest, RandomCrop
from batchwire.stages.policies import RandAugment, TrivialAugmentWide
from batchwire.stages.sanitizing import SanitizeBoundingBoxes
from batchwire.stages.segments import CenterSegment, RandomSegment
from batchwire.stages.sequences import PadSequences
from batchwire.stages.user import PerBatch, PerSample
from batchwire.stages.user_kernel import Kernel

__all__ = [
    "CenterCrop",
    "CenterSegment",
    "ColorJitter",
    "Convert",
    "CutMix",
    "Cutout",
    "GaussianBlur",
    "Grayscale",
    "Kernel",
    "Letterbox",
    "MixUp",
    "Normalize",
    "Pad",
    "PadSequences",
    "PadToLargest",
    "PerBatch",
    "PerSample",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomClip",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSegment",
    "RandomSolarize",
    "RandomTranslate",
    "RandomVerticalFlip",
    "Resize",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "TrivialAugmentWide",
    "UniformTemporalSubsample",
    "Views",
]
