"""Plans `MixUp` and `CutMix`."""

import torch

from batchwire.errors import PlanError
from batchwire.fields.meaning import COORDINATES, family_of
from batchwire.fields.table import field_of, layout_of
from batchwire.loading.planning.key_plan import KeyPlan
from batchwire.loading.planning.picture_plan import padding_of
from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope, about
from batchwire.loading.steps.base import Placed
from batchwire.loading.steps.batch import Mix
from batchwire.loading.steps.values import OneHot
from batchwire.schema import Spec, key_names, quote
from batchwire.stages.mixing import Mixing


@add_to_plan.register
def _add_mixing(stage: Mixing, placed: Placed[Mixing], scope: Scope, planner: Planner) -> None:
    keys = scope.batch_targets(placed, stage.images_only)
    for key, spec in scope.specs.items():
        is_mixed = key in keys
        stays_behind = not is_mixed and stage.keys is None and field_of(spec).follows_image
        if stays_behind or (is_mixed and not field_of(spec).can_be_mixed):
            raise placed.refusal(f"is {spec}, which cannot be mixed. Leave it out with keys=", key)
        if is_mixed and family_of(spec.meaning) in COORDINATES:
            raise placed.refusal(f"is {quote(spec.meaning)}, which cannot be mixed. Leave it out with keys=", key)
        if is_mixed and padding_of(scope.plans[key]):
            raise placed.refusal("is padded, and a mixture has no one true size. Use Letterbox, not PadToLargest", key)
    scope.check_nothing_stays(placed, keys, moves=False)
    if scope.knows_keys:
        if stage.labels not in scope.plans or stage.labels in keys:
            raise placed.refusal(f"labels= must name one of the other keys: {key_names(scope.plans)}")
        with about(placed.label, stage.labels):
            scope.plans[stage.labels] = _as_probabilities(scope.plans[stage.labels], stage.num_classes)
    planner.batch_steps.append(Mix(placed, keys))


def _as_probabilities(labels: KeyPlan, classes: int | None) -> KeyPlan:
    spec, is_array = labels.spec, layout_of(labels.spec).is_fixed
    if is_array and spec.dtype.is_floating_point and classes in (None, *spec.shape[-1:]):
        return labels
    if not is_array or spec.shape or spec.dtype.is_floating_point or spec.dtype.is_complex or classes is None:
        raise PlanError(f"is {spec}. Give num_classes for integer scalars, and none for floating labels")
    result = KeyPlan(labels.key, Spec("array", torch.float32, (classes,)))
    result.steps = [*labels.settle(), OneHot(labels.key, labels.unconverted, labels.casts, result.spec)]
    return result
