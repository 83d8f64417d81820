"""Stages that hold other stages. The planner takes them apart, so what is inside still fuses."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from batchwire.stages.base import Keys, Stage


class Branch(NamedTuple):
    """Stages for the samples whose draw is at least `low` and under `high`."""

    low: float
    high: float
    stages: list[Stage]


def _listed(stages: Any) -> list[Stage]:
    return list(stages) if isinstance(stages, Iterable) else [stages]


class Branching(Stage):
    """Sends each sample, or each batch, down one of its branches."""

    random = True

    def _set_branches(self, branches: list[Branch]) -> None:
        self.branches = branches
        inner = (stage for branch in branches for stage in branch.stages if isinstance(stage, Stage))
        self.works_on = frozenset(level for stage in inner for level in stage.works_on)


class RandomApply(Branching):
    """Applies all of a list of stages, with probability `p`.

    The choice is made for each sample; for `MixUp`, `CutMix` and `PerBatch` it is made for each batch.

    >>> from batchwire.stages import GaussianBlur
    >>> RandomApply([GaussianBlur(3, 1.0)], p=0.1)
    RandomApply(transforms=[GaussianBlur(kernel_size=3, sigma=1.0)], p=0.1)
    """

    def __init__(self, transforms: Stage | Iterable[Stage], p: float = 0.5) -> None:
        stages, share = _listed(transforms), self._check.number("p", p)
        super().__init__(None, transforms=stages, p=p)
        self._set_branches([Branch(0, share, stages), Branch(share, 1, [])])


class RandomChoice(Branching):
    """Applies one of a list of stages, chosen as for `RandomApply`.

    Args:
        transforms: The choices. Each is a stage, or a list of them.
        p: Their weights. By default they are equal.

    >>> from batchwire.stages import CutMix, MixUp
    >>> RandomChoice([CutMix(), MixUp()])
    RandomChoice(transforms=[CutMix(alpha=1.0), MixUp(alpha=1.0)])
    """

    def __init__(self, transforms: Iterable[Stage | Iterable[Stage]], p: Sequence[float] | None = None) -> None:
        choices = _listed(transforms)
        super().__init__(None, transforms=choices, p=p)
        if not choices:
            raise self._check.refusal("transforms", "a list of one stage or more", transforms)
        weights = self._check.numbers("p", [1] * len(choices) if p is None else p)
        if len(weights) != len(choices) or min(weights) < 0 or not any(weights):
            raise self._check.refusal("p", f"{len(choices)} weights, none negative and not all 0", p)
        totals = [0, *itertools.accumulate(weights)]
        bounds = itertools.pairwise(total / totals[-1] for total in totals)
        self._set_branches([Branch(*pair, _listed(choice)) for pair, choice in zip(bounds, choices, strict=True)])


class Views(Stage):
    """Makes several versions of each image, with independent draws. It is decoded once.

    Each key `k` of images, masks, boxes or keypoints is replaced by a key `(name, k)` for each view.

    Args:
        views: The stages of each view, by its name.

    >>> from batchwire.stages import CenterCrop
    >>> Views({"large": [CenterCrop(8)], "small": [CenterCrop(4)]})
    Views(views={'large': [CenterCrop(size=8)], 'small': [CenterCrop(size=4)]})
    """

    def __init__(self, views: Mapping[str, Stage | Iterable[Stage]], *, keys: Keys = None) -> None:
        if not isinstance(views, Mapping) or not views or not all(isinstance(name, str) for name in views):
            raise self._check.refusal(
                "views", 'a dict from names to lists of stages, such as {"a": [...], "b": [...]}', views
            )
        self.views = {name: _listed(stages) for name, stages in views.items()}
        super().__init__(keys, views=self.views)
