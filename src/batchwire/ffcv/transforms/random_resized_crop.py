"""Cropping after a decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

from batchwire import stages
from batchwire.ffcv.chain import Chain
from batchwire.ffcv.pipeline.operation import Operation


@dataclass(eq=False)
class RandomResizedCrop(Operation):
    """Crops a random part of each image and resizes it to `[size, size]`.

    Args:
        scale: The least and the most of the image's area to keep.
        ratio: The least and the most width over height of the crop.
    """

    scale: Sequence[float]
    ratio: Sequence[float]
    size: int

    def _extend(self, chain: Chain) -> None:
        chain.add_stage(stages.RandomResizedCrop(self.size, self.scale, self.ratio, keys=[chain.key]))
