"""Plans `Normalize` and `Convert`."""

from batchwire.fields.table import layout_of
from batchwire.loading.planning.key_plan import KeyPlan
from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope, about
from batchwire.loading.steps.base import Placed
from batchwire.loading.steps.batch import LateConversion
from batchwire.loading.steps.values import ConvertItems
from batchwire.schema import Key, is_under, key_name
from batchwire.stages.conversion import Conversion, Normalize


@add_to_plan.register
def _add_conversion(stage: Conversion, placed: Placed[Conversion], scope: Scope, planner: Planner) -> None:
    placed.check_unconditional()
    vectors = _vectors(stage, placed, scope) if isinstance(stage, Normalize) else []
    as_images = stage.images_only and not vectors
    ragged = [key for key in vectors if layout_of(scope.plans[key].spec).has_lengths]
    if not scope.knows_keys:
        if ragged:
            raise placed.refusal("is padded by now, and its padding would change. Move this before PerBatch", ragged[0])
        planner.batch_steps.append(LateConversion(stage, scope.batch_targets(placed, as_images), bool(vectors)))
        return
    for key in scope.targets(placed, as_images):
        with about(placed.label, scope.prefix + key):
            scope.plans[key].convert(stage, stage.name)
    scope.plans |= {key: _converted_unpadded(scope.plans[key]) for key in ragged}


def _vectors(stage: Normalize, placed: Placed[Conversion], scope: Scope) -> list[Key]:
    """The keys that the stage names, if they are numbers and no images."""
    named = [key for key in scope.plans if any(is_under(key, outer) for outer in stage.keys or ())]
    vectors = [key for key in named if stage.sees_vector(scope.plans[key].unconverted)]
    others = [key for key in named if key not in vectors]
    if vectors and others:
        raise placed.refusal(
            f"is {scope.plans[others[0]].spec}, but {key_name(vectors[0])} is a vector. Name only one of them in keys=",
            others[0],
        )
    return vectors


def _converted_unpadded(ragged: KeyPlan) -> KeyPlan:
    """A plan that runs a ragged key's conversions now, as a step, where they would else run on the padded batch."""
    result = KeyPlan(ragged.key, ragged.spec)
    result.steps = [*ragged.settle(), ConvertItems(ragged.key, ragged.unconverted, ragged.casts, ragged.spec)]
    result.last_stage, result.runs_last = ragged.last_stage, ragged.runs_last
    return result
