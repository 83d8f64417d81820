"""Plans `RandomSegment` and `CenterSegment`."""

from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope, about
from batchwire.loading.steps.base import Placed
from batchwire.loading.steps.segments import Cut
from batchwire.schema import Key, Schema
from batchwire.stages.segments import Segmenting


@add_to_plan.register
def _add_segment(stage: Segmenting, placed: Placed[Segmenting], scope: Scope, planner: Planner) -> None:
    placed.check_unconditional()
    for key in _usual_keys(placed, scope) if stage.keys is None else scope.targets(placed, as_images=False):
        plan = scope.plans[key]
        with about(placed.label, plan.key):
            plan.spec, plan.last_stage = stage.output(plan.spec), placed.label
        plan.steps.append(Cut(plan.key, placed, plan.unconverted))


def _usual_keys(placed: Placed[Segmenting], scope: Scope) -> list[Key]:
    for kind in placed.stage.kinds:
        keys = [key for key, spec in scope.specs.items() if spec.kind == kind]
        if keys:
            return keys
    raise placed.refusal(
        f"there is no audio or ragged key in {Schema(scope.specs)}. Declare one with batchwire.open(..., fields=), as "
        "fields.Audio() or fields.Ragged()"
    )
