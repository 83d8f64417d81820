"""Plans geometry and retouching, for images and for the keys that follow them."""

from dataclasses import replace

from batchwire.fields.table import field_of, layout_of
from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope, about
from batchwire.loading.steps.base import Placed
from batchwire.stages.images import Geometry, Retouching
from batchwire.stages.padding import PadToLargest


@add_to_plan.register
def _add_image_stage(
    stage: Geometry | Retouching, placed: Placed[Geometry | Retouching], scope: Scope, planner: Planner
) -> None:
    keys = scope.targets(placed, as_images=True, with_followers=stage.moves)
    if stage.moves:
        scope.check_nothing_stays(placed, keys, moves=True)
    followers = [key for key in keys if field_of(scope.plans[key].spec).follows_image]
    if isinstance(stage, Geometry) and stage.fits_any_size:  # A mask then need not be of its image's size.
        followers = [key for key in followers if not layout_of(scope.plans[key].spec).has_size]
    leaders = {key: scope.leader(key, keys) for key in followers}
    for key in keys:
        leader = key if key in leaders.values() else leaders.get(key)
        with about(placed.label, scope.prefix + key):
            scope.plans[key].transform(replace(placed, leader=leader and scope.prefix + leader))


@add_to_plan.register
def _add_padding(stage: PadToLargest, placed: Placed[PadToLargest], scope: Scope, planner: Planner) -> None:
    """No pixel moves, so coordinates stay as they are. A picture that follows no other leads itself."""
    placed.check_unconditional()
    keys = scope.targets(placed, as_images=True, with_followers=True)
    for key in keys:
        plan = scope.plans[key]
        if layout_of(plan.spec).has_size:
            leader = scope.leader(key, keys) if field_of(plan.spec).follows_image else None
            with about(placed.label, plan.key):
                plan.transform(replace(placed, leader=scope.prefix + (leader or key)))
        else:
            plan.spec = layout_of(plan.spec).with_sides_rounded(stage.multiple)
