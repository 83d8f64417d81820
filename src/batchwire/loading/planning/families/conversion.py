"""Plans `Normalize` and `Convert`."""

from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope, about
from batchwire.loading.steps.base import Placed
from batchwire.loading.steps.batch import LateConversion
from batchwire.stages.conversion import Conversion


@add_to_plan.register
def _add_conversion(stage: Conversion, placed: Placed[Conversion], scope: Scope, planner: Planner) -> None:
    placed.check_unconditional()
    if not scope.knows_keys:
        planner.batch_steps.append(LateConversion(stage, scope.batch_targets(placed, stage.images_only)))
        return
    for key in scope.targets(placed, stage.images_only):
        with about(placed.label, scope.prefix + key):
            scope.plans[key].convert(stage, stage.name)
