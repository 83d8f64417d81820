"""Plans `SanitizeBoundingBoxes`."""

from dataclasses import replace

from batchwire.errors import PlanError
from batchwire.fields.boxes import Boxes
from batchwire.fields.detections import goes_with_boxes
from batchwire.fields.json import Json
from batchwire.fields.ragged import Ragged
from batchwire.fields.table import field_of, layout_of
from batchwire.loading.planning.key_plan import KeyPlan
from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope, about, expand
from batchwire.loading.steps.base import Placed
from batchwire.loading.steps.sanitizing import Drop
from batchwire.loading.steps.values import Share
from batchwire.schema import Key, Schema, Spec, key_names, shared_depth
from batchwire.stages.sanitizing import SanitizeBoundingBoxes


@add_to_plan.register
def _add_sanitizing(
    stage: SanitizeBoundingBoxes, placed: Placed[SanitizeBoundingBoxes], scope: Scope, planner: Planner
) -> None:
    visible = scope.outer | scope.plans
    with about(placed.label):
        named = expand(stage.keys, scope.plans, "keys=") if stage.keys is not None else list(scope.plans)
        labels = expand(stage.labels, visible, "labels=") if stage.labels else []
    every = [key for key, plan in scope.plans.items() if field_of(plan.spec) is Boxes and key not in labels]
    chosen = [key for key in named if key in every]
    if not chosen:
        raise placed.refusal(f"there are no boxes in {Schema(scope.specs)}. Declare them as fields.Boxes()")
    leaders = {key: scope.leader(key, scope.plans) for key in chosen}
    for image in filter(None, dict.fromkeys(leaders.values())):
        with about(placed.label, scope.prefix + image):
            scope.plans[image].transform(replace(placed, leader=scope.prefix + image))
    owners = {key: key for key in chosen}
    if stage.labels is None:
        _refuse_json_labels(visible, chosen, placed)
        others = {key: plan.spec for key, plan in visible.items() if key not in every and _has_items(plan.spec)}
        labels = [key for key, spec in others.items() if goes_with_boxes(key, spec)]
    for key in labels:
        # A key goes with the nearest boxes. Unless it is named, those may be ones that this stage leaves alone.
        depth = max(shared_depth(key, boxes) for boxes in (chosen if stage.labels else every))
        nearest = [boxes for boxes in chosen if shared_depth(key, boxes) >= depth]
        if len(nearest) > 1:
            raise placed.refusal(
                f"could belong to any of {key_names(nearest)}. Name one in keys=; or, for the boxes of Views, put this "
                "stage in each view",
                key,
            )
        if nearest:
            owners[key] = nearest[0]
    for key, boxes in owners.items():
        if key not in scope.plans:  # Each view drops other items, so it needs a key of its own.
            scope.plans[key] = plan = KeyPlan(scope.prefix + key, visible[key].unconverted)
            plan.spec, plan.casts = visible[key].spec, list(visible[key].casts)
            plan.steps.append(Share(plan.key, visible[key].key, plan.unconverted))
        plan, leader = scope.plans[key], leaders[boxes]
        with about(placed.label, plan.key):
            _drop(plan, scope.prefix + boxes, replace(placed, leader=leader and scope.prefix + leader))


def _refuse_json_labels(plans: dict[Key, KeyPlan], boxes: list[Key], placed: Placed[SanitizeBoundingBoxes]) -> None:
    """A list of class names beside the boxes is JSON. It would stay whole, and no longer line up with them."""
    for key, plan in plans.items():
        is_beside = any(key[:-1] == one[:-1] for one in boxes)
        if is_beside and field_of(plan.spec) is Json and goes_with_boxes(key, plan.spec):
            raise placed.refusal(
                "is JSON, from which no item can be dropped. Give it as numbers; or, to keep it whole, name the other "
                "keys that have an item for each box in labels=",
                key,
            )


def _has_items(spec: Spec) -> bool:
    layout = layout_of(spec)
    return layout.has_lengths or (layout.is_fixed and bool(spec.shape) and 0 not in spec.shape[1:])


def _drop(plan: KeyPlan, boxes: Key, placed: Placed[SanitizeBoundingBoxes]) -> None:
    source = plan.unconverted
    if not _has_items(source):
        raise PlanError(f"is {source}, which has no items to drop. Leave it out of labels=")
    if plan.key == boxes and (source.meaning or source.dtype not in Boxes.dtypes):
        raise PlanError(
            f"is {source.meaning or source}, not XYXY in {Boxes.dtype_names()}. Convert it after this stage"
        )
    if layout_of(source).is_fixed:
        plan.spec = replace(plan.spec, kind=Ragged.kind, shape=(None, *source.shape[1:]))
    plan.steps.append(Drop(plan.key, boxes, placed, source, plan.unconverted))
    plan.runs_last |= plan.key != boxes
