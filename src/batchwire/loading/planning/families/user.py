"""Plans the stages that run the user's own functions."""

import numpy as np

from batchwire.errors import stage_failure
from batchwire.fields.table import layout_of
from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope, about, plan_key
from batchwire.loading.steps.base import Chunk, Placed, run_steps
from batchwire.loading.steps.batch import RunPerBatch
from batchwire.loading.steps.exchange import Argument
from batchwire.loading.steps.user import Call, RunKernel, RunPerSample
from batchwire.schema import Key, Spec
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
    """The function may return any keys, so every key starts a new plan after it."""
    before = scope.specs
    planner.steps += scope.settle(placed)
    arguments = [Argument(key, plan.unconverted, plan.casts, scope.canvas(key)) for key, plan in scope.plans.items()]
    call = Call(placed, scope.prefix, arguments)
    specs = _try_on_first_sample(call, before, planner)
    if not planner.trusts_sizes:
        specs = {key: spec.sized(None) if layout_of(spec).has_size else spec for key, spec in specs.items()}
    planner.steps.append(RunPerSample(call, specs))
    scope.added |= {scope.prefix + key for key in specs if key not in before}
    order = [*(key for key in before if key in specs), *(key for key in specs if key not in before)]
    scope.plans = {key: plan_key(scope.prefix + key, specs[key], decoded=True) for key in order}
    for plan in scope.plans.values():
        plan.last_stage = placed.label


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
