"""Goes through a list of stages, and lets each add itself to the plans of the keys."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from batchwire.errors import PlanError
from batchwire.loading.planning.scope import Scope
from batchwire.loading.steps.base import Condition, Placed, Step
from batchwire.loading.steps.batch import BatchStep
from batchwire.loading.steps.values import Read
from batchwire.schema import Key, Spec
from batchwire.stages.base import Stage


class Planner:
    """Holds the parts of a plan that belong to no single key. It knows no family of stages.

    With `trusts_sizes`, an image that a user's function returns is taken to have one size: that of sample 0.
    """

    def __init__(self, read: Read, trusts_sizes: bool) -> None:
        self.source, self.trusts_sizes = read.source, trusts_sizes
        self.steps: list[Step] = [read]
        """The steps that run before those which the key plans still hold."""
        self.batch_steps: list[BatchStep] = []
        self.amendments: list[Callable[[dict[Key, Spec]], dict[Key, Spec]]] = []
        """For each batch step that adds, drops or reshapes keys, a function from a batch's specs to those after it."""
        self._random_stages = 0

    def add(
        self, stages: Iterable[Any], scope: Scope, path: str = "stage ", conditions: tuple[Condition, ...] = ()
    ) -> None:
        """Adds stages in order. Messages call each by `path` and its number, and it applies under `conditions`."""
        for number, stage in enumerate(stages):
            place = f"{path}{number}"
            if not isinstance(stage, Stage):
                raise _not_a_stage(stage).at(stage=f"{place}, {type(stage).__name__}")
            # Saved loader states rely on this name, and on a stage being numbered before those inside it.
            placed = Placed(stage, place, f"stage {self._random_stages}", conditions)
            self._random_stages += stage.random
            self._check_order(placed, scope)
            add_to_plan(stage, placed, scope, self)

    def _check_order(self, placed: Placed[Stage], scope: Scope) -> None:
        levels = placed.stage.works_on
        if len(levels) > 1:
            raise placed.refusal("it holds stages for samples and for batches. Give each sort its own")
        if "batches" in levels and scope.prefix:
            raise placed.refusal("it works on the whole batch. Move it after Views")
        if "samples" in levels and self.batch_steps:
            raise placed.refusal("it works on samples, so move it before MixUp, CutMix, PadSequences and PerBatch")


@functools.singledispatch
def add_to_plan(stage: Stage, placed: Placed[Any], scope: Scope, planner: Planner) -> None:
    """Adds one stage to a plan. Each family registers its own way of doing that, in `families/`."""
    raise placed.refusal(
        "it belongs to no family of stages that a loader can run. Write it as a function, and give that to Kernel, "
        "PerSample or PerBatch"
    )


def _not_a_stage(value: object) -> PlanError:
    fix = f"Call it: {value.__name__}(...)" if isinstance(value, type) else "Give it to PerSample or PerBatch"
    return PlanError(f"{value!r} is not a stage. {fix}")
