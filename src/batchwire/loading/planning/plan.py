"""A plan: how a loader makes a batch, worked out before the loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import torch

from batchwire.batch import CPU
from batchwire.data.source import Source
from batchwire.dtypes import DTypeLike, as_dtype, dtype_name
from batchwire.errors import PlanError
from batchwire.fields.table import field_of, layout_of
from batchwire.loading.planning import families  # noqa: F401 (they register themselves with the planner)
from batchwire.loading.planning.key_plan import KeyPlan
from batchwire.loading.planning.picture_plan import padding_of
from batchwire.loading.planning.planner import Planner
from batchwire.loading.planning.scope import Scope, about, expand, leaders_first, plan_key
from batchwire.loading.steps.base import Cast, Step
from batchwire.loading.steps.batch import BatchStep, LateConversion, LateFloats
from batchwire.loading.steps.pictures import TO_ONE_SIZE
from batchwire.loading.steps.sequences import CheckBudget
from batchwire.loading.steps.values import INDEX, Copy, Count, Measure, Read
from batchwire.schema import Key, KeyLike, Schema, Spec, as_key, clash, key_name, length_key
from batchwire.stages.base import Stage
from batchwire.stages.conversion import Convert
from batchwire.stages.sequences import length_multiples

DTypes: TypeAlias = DTypeLike | Mapping[KeyLike, DTypeLike] | None


@dataclass(frozen=True)
class Request:
    """The loader's arguments that shape a batch."""

    stages: Sequence[Stage]
    keys: list[Key] | None
    return_index: bool
    memory_format: torch.memory_format
    device: torch.device = CPU
    floating_dtype: DTypeLike | None = None
    dtype_by_key: Mapping[KeyLike, DTypeLike] = field(default_factory=dict)
    max_tokens: int | None = None

    def placed(self, device: torch.device, dtype: DTypes) -> "Request":
        """This request for another device or dtype. A dtype for all floating leaves keeps those given by key."""
        if isinstance(dtype, Mapping):
            return replace(self, device=device, dtype_by_key={**self.dtype_by_key, **dtype})
        return replace(self, device=device, floating_dtype=self.floating_dtype if dtype is None else dtype)


class TorchCast(NamedTuple):
    """A conversion that torch does on the whole batch, in the caller's thread."""

    key: Key
    cast: Cast
    result: Spec
    title: str


@dataclass(frozen=True)
class Plan:
    """How a loader makes a batch."""

    schema: Schema
    """What each key of a batch holds, per sample, unless a `PerBatch` changes that."""
    steps: list[Step]
    staged: dict[Key, Spec]
    """What the steps leave in host memory."""
    before_transfer: list[TorchCast]
    after_transfer: list[TorchCast]
    batch_steps: list[BatchStep]
    device: torch.device
    channels_last: bool
    sources: dict[Key, Spec]
    """What is read from the source."""


def make_plan(source: Source, request: Request) -> Plan:
    """Raises a `PlanError` if the source cannot give the batches that are asked for."""
    if request.memory_format not in (torch.contiguous_format, torch.channels_last):
        raise PlanError(
            f"memory_format must be torch.contiguous_format or torch.channels_last, not {request.memory_format!r}"
        )
    channels_last = request.memory_format == torch.channels_last
    chosen = list(source.specs) if request.keys is None else expand(request.keys, source.specs, "keys=")
    if request.return_index and clash(INDEX, chosen):
        raise PlanError(
            'return_index=True adds "index", which the data has already. Give that key another name with '
            "dataset.rename, or list the other keys in keys="
        )
    read = Read(source, {key: source.specs[key] for key in chosen}, request.return_index)
    planner, scope = _plan_keys(read, read.specs, request.stages, trusts_sizes=False)
    plans = scope.plans
    unpadded = {key: plan.spec for key, plan in plans.items() if not padding_of(plan)}
    varying = [key for key, spec in unpadded.items() if layout_of(spec).has_size and spec.varies]
    if varying:
        # A measured size may come from a few samples only, so it is used just where the batch's shape checks it.
        measured = source.measured_specs()
        _, expected = _plan_keys(read, {key: measured[key] for key in chosen}, request.stages, trusts_sizes=True)
        for key in varying:
            plans[key].spec = _batchable(expected.plans[key])
    lengths = _length_plans(plans)
    plans |= lengths
    if request.return_index and INDEX in plans:
        plans[INDEX] = plans.pop(INDEX)  # It comes last.
    _apply_dtypes(request, scope, planner)

    steps, staged = planner.steps, {}
    before: list[TorchCast] = []
    after: list[TorchCast] = []
    for plan in [*leaders_first(plan for key, plan in plans.items() if key not in lengths), *lengths.values()]:
        last_steps, staged[plan.key], casts = plan.finish(on_cpu=request.device.type == "cpu", planar=not channels_last)
        steps += last_steps
        early = _count_before_transfer(casts, staged[plan.key])
        for number, cast in enumerate(casts):
            result, title = replace(plan.spec, dtype=cast.affine.dtype), f"{key_name(plan.key)}: {cast.name}"
            (before if number < early else after).append(TorchCast(plan.key, cast, result, title))
    steps = _without_copies(read, steps)
    specs = {key: plan.spec for key, plan in plans.items()}
    if request.max_tokens is not None:
        planner.batch_steps.insert(0, CheckBudget(request.max_tokens, length_multiples(specs, request.stages)))
    for amend in planner.amendments:
        specs = amend(specs)
    schema = Schema(specs)
    staged = {key: staged[key] for key in plans}
    return Plan(schema, steps, staged, before, after, planner.batch_steps, request.device, channels_last, read.specs)


def _count_before_transfer(casts: Sequence[Cast], staged: Spec) -> int:
    """How many of a key's conversions, from the first, torch runs on the host.

    One to a narrower dtype does even unasked: fewer bytes cross the bus, and not every device has float64.
    """
    narrows = bool(casts) and casts[0].affine.dtype.itemsize < staged.dtype.itemsize
    return max((count for count, cast in enumerate(casts, 1) if cast.on_host), default=int(narrows))


def _without_copies(read: Read, steps: list[Step]) -> list[Step]:
    """Has a source that makes its values write them into the batch, if no step does anything else with them."""
    copies = [step for step in steps if isinstance(step, Copy)]
    if steps != [read, *copies] or not read.source.reads_into(read.specs):
        return steps
    return [replace(read, into_batch=True), *(copy for copy in copies if copy.key not in read.specs)]


def _plan_keys(
    read: Read, specs: Mapping[Key, Spec], stages: Sequence[Stage], trusts_sizes: bool, takes_videos: bool = False
) -> tuple[Planner, Scope]:
    """Adds the stages to new key plans.

    A `tv_tensors.Video` beside an image stayed a plain array in the first release, and programs rely on that. So the
    stages are first tried with it as an array. Only if they are refused does it become a clip, for all of them.
    """
    scope = Scope({key: plan_key(key, spec) for key, spec in specs.items()})
    scope.takes_videos = takes_videos
    if read.with_index:
        scope.plans[INDEX] = KeyPlan(INDEX, Spec("array", torch.int64, ()))
    planner = Planner(read, trusts_sizes)
    try:
        planner.add(stages, scope)
    except PlanError:
        if takes_videos or not scope.videos:
            raise
    else:
        return planner, scope
    return _plan_keys(read, specs, stages, trusts_sizes, takes_videos=True)


def _batchable(plan: KeyPlan) -> Spec:
    """The spec of a picture after the stages, if it has one size."""
    if not plan.spec.varies:
        return plan.spec
    extent = plan.spec.extent
    sizes = " (from {}x{} to {}x{})".format(*extent[0], *extent[1]) if extent else ""
    error = PlanError(f"varies in size{sizes}, so it cannot form a batch. {TO_ONE_SIZE}")
    raise error.at(stage=plan.last_stage, key=plan.key)


def _length_plans(plans: Mapping[Key, KeyPlan]) -> dict[Key, KeyPlan]:
    """The plans of the keys that hold the true lengths or sizes of padded keys."""
    lengths = {}

    def add(new_key: Key, step: Count | Measure, content: str) -> None:
        other = clash(new_key, plans)
        if other:
            reason = f"is needed for the {content} of {key_name(step.key)}. Leave it out with keys="
            raise PlanError(reason).at(key=other)
        lengths[new_key] = KeyPlan(new_key, step.result)
        lengths[new_key].steps.append(step)

    for key, plan in plans.items():
        padding = padding_of(plan)
        if padding and padding.leader == key:
            measure = Measure(key, padding.label)
            add(measure.size_key, measure, "sizes")
        if layout_of(plan.spec).has_lengths:
            add(length_key(key), Count(key, plan.spec.pad_to), "lengths")
    return lengths


def _apply_dtypes(request: Request, scope: Scope, planner: Planner) -> None:
    """Adds the conversions that the loader's `dtype=` asks for."""
    try:
        named = {as_key(key): as_dtype(dtype) for key, dtype in request.dtype_by_key.items()}
        floating = None if request.floating_dtype is None else as_dtype(request.floating_dtype)
    except TypeError as error:
        raise PlanError(str(error)).at(stage="dtype=") from None
    if floating is not None and not floating.is_floating_point:
        raise PlanError(
            f"dtype={floating} is for floating leaves, so it must be floating. For others, pass {{key: dtype}}"
        )
    plans = scope.plans
    # Half precision would move coordinates, so only a dtype that names them applies to them.
    coordinates = [key for key, plan in plans.items() if field_of(plan.spec).holds_coordinates]
    if not scope.knows_keys:
        planner.batch_steps += [] if floating is None else [LateFloats(floating, [*coordinates, *named])]
        planner.batch_steps += [LateConversion(Convert(dtype), [key]) for key, dtype in named.items()]
        return
    floats = [key for key, plan in plans.items() if plan.spec.dtype.is_floating_point and key not in coordinates]
    wanted = {} if floating is None else dict.fromkeys(floats, floating)
    wanted |= {leaf: dtype for key, dtype in named.items() for leaf in expand([key], plans, "dtype=")}
    for key, dtype in wanted.items():
        if plans[key].spec.dtype != dtype or not layout_of(plans[key].spec).is_tensor:
            with about("dtype=", key):
                plans[key].convert(Convert(dtype), f"dtype={dtype_name(dtype)}")
