"""Plans the stages that hold other stages. They are taken apart, so that what is inside them still fuses."""

from dataclasses import replace

from batchwire.fields.table import layout_of
from batchwire.loading.planning.key_plan import KeyPlan
from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope, plan_key
from batchwire.loading.steps.base import Condition, Placed
from batchwire.loading.steps.values import Share
from batchwire.schema import Key, Schema, Spec, clash, key_name
from batchwire.stages.combinators import Branching, RandomApply, Views
from batchwire.stages.images import as_image, is_image


@add_to_plan.register
def _add_branches(stage: Branching, placed: Placed[Branching], scope: Scope, planner: Planner) -> None:
    """Adds the stages of every branch, each with the condition that picks its samples."""

    def add_branch(number: int) -> None:
        low, high, stages = stage.branches[number]
        path = f"{placed.place}." if isinstance(stage, RandomApply) else f"{placed.place}.{number}."
        planner.add(stages, scope, path, (*placed.conditions, Condition(placed.purpose, low, high)))

    if "batches" in stage.works_on:
        for number in range(len(stage.branches)):
            add_branch(number)
        return
    before, outcomes = scope.specs, []
    for number, branch in enumerate(stage.branches):
        for key, plan in scope.plans.items():
            plan.spec = _seen_as(before[key], plan.spec)
        add_branch(number)
        _check_only_sizes_change(placed, before, scope.specs)
        if branch.high > branch.low:
            outcomes.append(scope.specs)
    for key, plan in scope.plans.items():
        specs = [_seen_as(outcome[key], plan.spec) for outcome in outcomes]
        merged = specs[0] if len(set(specs)) == 1 else plan.spec.sized(None)
        plan.spec = replace(merged, meaning=next((spec.meaning for spec in specs if spec.meaning), None))


def _seen_as(earlier: Spec, current: Spec) -> Spec:
    """An earlier spec of a key, as an image if the key was a plain array then and has been taken for an image since."""
    return (
        as_image(earlier)
        if layout_of(earlier).is_fixed and len(earlier.shape) in (2, 3, 4) and is_image(current)
        else earlier
    )


def _check_only_sizes_change(placed: Placed[Branching], before: dict[Key, Spec], after: dict[Key, Spec]) -> None:
    def outline(specs: dict[Key, Spec]) -> dict[Key, Spec]:
        seen = {key: _seen_as(spec, after.get(key, spec)) for key, spec in specs.items()}
        return {key: spec.sized(None) if layout_of(spec).has_size else spec for key, spec in seen.items()}

    if outline(before) != outline(after):
        raise placed.refusal(
            f"only the sizes of images may change for some samples, but {Schema(before)} becomes {Schema(after)}"
        )


@add_to_plan.register
def _add_views(stage: Views, placed: Placed[Views], scope: Scope, planner: Planner) -> None:
    """Gives each view a scope of its own, whose keys start from the decoded values of the keys that it replaces."""
    placed.check_unconditional()
    keys = scope.targets(placed, as_images=True, with_followers=True)
    planner.steps += scope.settle(placed)
    made: dict[Key, KeyPlan] = {}
    for name, stages in stage.views.items():
        other = clash((name,), scope.plans)
        if other:
            raise placed.refusal(f"the view {key_name((name,))} clashes with {key_name(other)}. Rename it")
        view = Scope({}, (*scope.prefix, name), scope.left_behind(stage, keys))
        view.added |= scope.added
        view.outer = scope.outer | {key: plan for key, plan in scope.plans.items() if key not in keys}
        for key in keys:
            origin = scope.plans[key]
            view.plans[key] = plan = plan_key(view.prefix + key, origin.unconverted, decoded=True)
            plan.spec, plan.casts, plan.was_array = origin.spec, list(origin.casts), origin.was_array
            planner.steps.append(Share(plan.key, origin.key, origin.unconverted))
        planner.add(stages, view, f"{placed.place}.{key_name((name,))}.")
        made |= {(name, *key): plan for key, plan in view.plans.items()}
    kept = [(key, plan) for key, plan in scope.plans.items() if key not in keys]
    first = min(map(list(scope.plans).index, keys))
    scope.plans = dict([*kept[:first], *made.items(), *kept[first:]])
