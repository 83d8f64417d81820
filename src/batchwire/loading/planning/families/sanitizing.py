"""Plans `SanitizeBoundingBoxes`."""

from dataclasses import replace

from batchwire.errors import PlanError
from batchwire.fields.boxes import Boxes
from batchwire.fields.detections import goes_with_boxes
from batchwire.fields.json import Json
from batchwire.fields.padded import FollowingField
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
    visible, named = scope.outer | scope.plans, scope.named_keys(placed)
    with about(placed.label):
        labels = expand(stage.labels, visible, "labels=") if stage.labels else []
    all_boxes = [key for key, plan in scope.plans.items() if field_of(plan.spec) is Boxes and key not in labels]
    chosen = [key for key in named if key in all_boxes]
    if not chosen:
        raise placed.refusal(f"there are no boxes in {Schema(scope.specs)}. Declare them as fields.Boxes()")
    leaders = {key: scope.leader(key, scope.plans) for key in chosen}
    for image in filter(None, dict.fromkeys(leaders.values())):
        with about(placed.label, scope.prefix + image):
            scope.plans[image].transform(replace(placed, leader=scope.prefix + image))
    others = {key: plan.spec for key, plan in visible.items() if key not in (*all_boxes, *labels)}
    if stage.labels is None:
        _refuse_json_labels(visible, chosen, placed)
        unnamed = [key for key, spec in others.items() if _has_items(spec) and goes_with_boxes(key, spec)]
    else:
        unnamed = [key for key, spec in others.items() if _is_by_object(spec)]
    for key in [*chosen, *labels, *unnamed]:
        # A key that is not named may be nearest to boxes that this stage leaves alone.
        boxes = key if key in chosen else _nearest(key, all_boxes if key in unnamed else chosen, chosen, placed)
        if boxes is None:
            continue
        if key not in scope.plans:  # Each view drops other items, so it needs a key of its own.
            scope.plans[key] = plan = KeyPlan(scope.prefix + key, visible[key].unconverted)
            plan.spec, plan.casts = visible[key].spec, list(visible[key].casts)
            planner.steps.append(Share(plan.key, visible[key].key, plan.unconverted))
        plan, leader = scope.plans[key], leaders[boxes]
        if_it_fits = stage.labels is not None and key in unnamed
        with about(placed.label, plan.key):
            _drop(plan, scope.prefix + boxes, replace(placed, leader=leader and scope.prefix + leader), if_it_fits)


def _nearest(key: Key, candidates: list[Key], chosen: list[Key], placed: Placed[SanitizeBoundingBoxes]) -> Key | None:
    """The boxes among `candidates` that are nearest to a key in the tree, if they are among the `chosen` ones."""
    depth = max(shared_depth(key, boxes) for boxes in candidates)
    nearest = [boxes for boxes in chosen if shared_depth(key, boxes) == depth]
    if len(nearest) > 1:
        raise placed.refusal(
            f"could belong to any of {key_names(nearest)}. Name one in keys=; or, for the boxes of Views, put this "
            "stage in each view",
            key,
        )
    return nearest[0] if nearest else None


def _is_by_object(spec: Spec) -> bool:
    """Whether a key is `Masks`, or `Keypoints` of several objects. Points `[K, 2]` are those of one."""
    return issubclass(field_of(spec), FollowingField) and len(spec.shape) == 3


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


def _drop(plan: KeyPlan, boxes: Key, placed: Placed[SanitizeBoundingBoxes], if_it_fits: bool) -> None:
    source = plan.unconverted
    if not _has_items(source):
        raise PlanError(f"is {source}, which has no items to drop. Leave it out of labels=")
    if plan.key == boxes and (source.meaning or source.dtype not in Boxes.dtypes):
        raise PlanError(
            f"is {source.meaning or source}, not XYXY in {Boxes.dtype_names()}. Convert it after this stage"
        )
    if layout_of(source).is_fixed:
        plan.spec = replace(plan.spec, kind=Ragged.kind, shape=(None, *source.shape[1:]))
    plan.steps.append(Drop(plan.key, boxes, placed, source, plan.unconverted, if_it_fits))
    plan.runs_last |= plan.key != boxes
