"""A transform that erases part of each image."""

from collections.abc import Sequence
from dataclasses import dataclass

from batchwire import stages
from batchwire.ffcv.chain import Chain
from batchwire.ffcv.pipeline.operation import Operation


@dataclass(eq=False)
class Cutout(Operation):
    """Paints a square of side `crop_size` in the colour `fill`, at a random place wholly inside each image."""

    crop_size: int
    fill: Sequence[int] = (0, 0, 0)

    def _extend(self, chain: Chain) -> None:
        chain.add_stage(stages.Cutout(self.crop_size, self.fill, keys=[chain.key]))
