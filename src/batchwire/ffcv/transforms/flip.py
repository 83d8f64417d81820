"""A transform that mirrors images."""

from dataclasses import dataclass

from batchwire import stages
from batchwire.ffcv.chain import Chain
from batchwire.ffcv.pipeline.operation import Operation


@dataclass(eq=False)
class RandomHorizontalFlip(Operation):
    """Mirrors each image left to right, with probability `flip_prob`."""

    flip_prob: float = 0.5

    def _extend(self, chain: Chain) -> None:
        chain.add_stage(stages.RandomHorizontalFlip(self.flip_prob, keys=[chain.key]))
