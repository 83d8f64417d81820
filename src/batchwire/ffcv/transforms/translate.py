"""A transform that shifts images."""

from collections.abc import Sequence
from dataclasses import dataclass

from batchwire import stages
from batchwire.ffcv.chain import Chain
from batchwire.ffcv.pipeline.operation import Operation


@dataclass(eq=False)
class RandomTranslate(Operation):
    """Shifts each image by up to `padding` pixels on either axis, and paints the uncovered edge with `fill`."""

    padding: int
    fill: Sequence[int] = (0, 0, 0)

    def _extend(self, chain: Chain) -> None:
        chain.add_stage(stages.RandomTranslate(self.padding, self.fill, keys=[chain.key]))
