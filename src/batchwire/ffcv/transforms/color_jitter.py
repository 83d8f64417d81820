"""Random changes of colour."""

from dataclasses import dataclass
from typing import ClassVar

from batchwire import stages
from batchwire.ffcv.chain import Chain
from batchwire.ffcv.pipeline.operation import Operation


@dataclass(eq=False)
class _Jitter(Operation):
    magnitude: float
    p: float = 0.5
    _property: ClassVar[str]

    def _extend(self, chain: Chain) -> None:
        jitter = stages.ColorJitter(**{self._property: self.magnitude}, keys=[chain.key])
        chain.add_stage(stages.RandomApply(jitter, self.p))


class RandomBrightness(_Jitter):
    """With probability `p`, scales the brightness by a factor within `magnitude` of 1."""

    _property = "brightness"


class RandomContrast(_Jitter):
    """With probability `p`, scales the contrast by a factor within `magnitude` of 1."""

    _property = "contrast"


class RandomSaturation(_Jitter):
    """With probability `p`, scales the saturation by a factor within `magnitude` of 1."""

    _property = "saturation"
