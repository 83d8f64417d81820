"""Plans the stages that run the user's own functions."""

import numpy as np

from batchwire.errors import stage_failure
from batchwire.fields.image import Image
from batchwire.fields.meaning import lies_on_pixels
from batchwire.fields.table import field_of, layout_of
from batchwire.loading.planning.key_plan import KeyPlan
from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope, about, plan_key
from batchwire.loading.steps.base import Chunk, Placed, run_steps
from batchwire.loading.steps.batch import RunPerBatch
from batchwire.loading.steps.exchange import Argument
from batchwire.loading.steps.user import Call, RunKernel, RunPerSample
from batchwire.schema import Key, Spec, clash, key_name
from batchwire.stages.user import PerBatch, PerSample
from batchwire.stages.user_kernel import Kernel


@add_to_plan.register
def _add_kernel(stage: Kernel, placed: Placed[Kernel], scope: Scope, planner: Planner) -> None:
    for key in scope.targets(placed, as_images=False):
        plan = scope.plans[key]
        with about(placed.label, plan.key):
            plan.make_writable()
            plan.steps.append(RunKernel(plan.key, placed, stage.output(plan.spec)))


@add_to_plan.register
def _add_per_batch(stage: PerBatch, placed: Placed[PerBatch], scope: Scope, planner: Planner) -> None:
    if stage.keys is not None:
        scope.batch_targets(placed, as_images=False)  # This refuses keys that are unknown.
    planner.batch_steps.append(RunPerBatch(placed))
    scope.knows_keys = False


@add_to_plan.register
def _add_per_sample(stage: PerSample, placed: Placed[PerSample], scope: Scope, planner: Planner) -> None:
    """The function may return any keys, so each that it is given starts a new plan after it."""
    given = scope.named_keys(placed)
    before = {key: scope.plans[key].spec for key in given}
    if not all(_is_in_refs(scope.plans[key]) for key in given):
        planner.steps += scope.settle(placed)
    canvases = {key: scope.canvas(key) if scope.canvas(key) in given else None for key in given}
    arguments = [Argument(key, scope.plans[key].unconverted, scope.plans[key].casts, canvases[key]) for key in given]
    call = Call(placed, scope.prefix, arguments)
    specs = _try_on_first_sample(call, before, planner)
    if not planner.trusts_sizes:
        specs = {key: spec.sized(None) if layout_of(spec).has_size else spec for key, spec in specs.items()}
    planner.steps.append(RunPerSample(call, specs))
    scope.added |= {scope.prefix + key for key in specs if key not in before}
    plans = {key: plan for key, plan in scope.plans.items() if key in specs or key not in given}
    for key, spec in specs.items():
        other = clash(key, (other for other in scope.plans if other not in given))
        if other is not None:
            raise placed.refusal(f"is returned, but the function is not given {key_name(other)}. Add it to keys=", key)
        plans[key] = plan_key(scope.prefix + key, spec, decoded=key not in stage.fields)
        plans[key].last_stage = placed.label
    scope.plans = plans
    _check_nothing_shrinks_alone(placed, scope)


def _is_in_refs(plan: KeyPlan) -> bool:
    """Whether a key's values are ready in a chunk's refs, so that the steps of other keys can wait and still fuse."""
    return type(plan) is KeyPlan and not plan.steps


def _check_nothing_shrinks_alone(placed: Placed[PerSample], scope: Scope) -> None:
    """A write shrinks an image's objects with it, but a declared result is encoded by itself."""
    for key, spec in scope.specs.items():
        image = scope.leader(key, scope.plans) if field_of(spec).follows_image or lies_on_pixels(spec) else None
        field = placed.stage.fields.get(image or ())
        if image and isinstance(field, Image) and field.max_side:
            raise placed.refusal(
                f"would stay as it is while max_side shrinks {key_name(image)}. Leave max_side out, and add the stage "
                f"Resize(None, max_size={field.max_side})",
                key,
            )


def _try_on_first_sample(call: Call, before: dict[Key, Spec], planner: Planner) -> dict[Key, Spec]:
    source = planner.source
    if not len(source):
        raise call.placed.refusal("there is no sample to try it on, so its keys are unknown")
    chunk = Chunk(0, 0, np.zeros(1, np.int64), np.zeros(1, np.int64), {})
    failure = run_steps((("", step) for step in planner.steps), chunk, source)
    if failure:
        raise failure
    try:
        return call.result_specs(chunk.refs, before)
    except Exception as cause:
        raise stage_failure(cause, source.name(0), call.placed.label, sample=0) from cause
