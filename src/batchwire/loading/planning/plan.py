"""A plan: how a loader makes a batch, worked out before the loop."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import torch

from batchwire.batch import CPU
from batchwire.data.source import Source
from batchwire.dtypes import DTypeLike, as_dtype, dtype_name
from batchwire.errors import PlanError
from batchwire.loading.planning.picture_track import track_of
from batchwire.loading.planning.planner import Planner
from batchwire.loading.planning.scope import Scope, about, expand, leaders_first
from batchwire.loading.planning.track import Track
from batchwire.loading.steps.base import Cast, Step
from batchwire.loading.steps.batch import BatchStep, LateConversion, LateFloats
from batchwire.loading.steps.values import INDEX, Count, Read
from batchwire.schema import Key, KeyLike, Schema, Spec, as_key, clash, key_name, length_key
from batchwire.stages.base import Stage
from batchwire.stages.conversion import Convert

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

    def placed(self, device: torch.device, dtype: DTypes) -> "Request":
        """A dtype for all floating leaves does not undo those given by key."""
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


def make_plan(source: Source, request: Request) -> Plan:
    if request.memory_format not in (torch.contiguous_format, torch.channels_last):
        raise PlanError(
            f"memory_format must be torch.contiguous_format or torch.channels_last, not {request.memory_format!r}"
        )
    channels_last = request.memory_format == torch.channels_last
    chosen = list(source.specs) if request.keys is None else expand(request.keys, source.specs, "keys=")
    if request.return_index and clash(INDEX, chosen):
        raise PlanError('return_index=True adds "index", which the data has already. Leave that out with keys=')
    read = Read(source, {key: source.specs[key] for key in chosen}, request.return_index)
    planner, tracks = _fold(read, read.specs, request.stages, trusting=False)
    if varying := [key for key, track in tracks.items() if track.spec.is_picture and track.spec.varies]:
        # A measured size may come from a few samples only, so it is used just where the batch's shape checks it.
        measured = source.measured_specs()
        _, expected = _fold(read, {key: measured[key] for key in chosen}, request.stages, trusting=True)
        for key in varying:
            tracks[key].spec = _batchable(expected[key])
    tracks = _with_added_keys(tracks, request.return_index)
    _apply_dtypes(request, tracks, planner)

    steps, staged = planner.steps, {}
    before: list[TorchCast] = []
    after: list[TorchCast] = []
    counts = [track for track in tracks.values() if track.steps and isinstance(track.steps[0], Count)]
    for track in [*leaders_first(track for track in tracks.values() if track not in counts), *counts]:
        own, staged[track.key], casts = track.finish(on_cpu=request.device.type == "cpu", planar=not channels_last)
        steps += own
        # Narrowing comes before the transfer: fewer bytes cross, and not every device has float64.
        narrows = bool(casts) and casts[0].affine.dtype.itemsize < staged[track.key].dtype.itemsize
        early = max((n for n, cast in enumerate(casts, 1) if cast.on_host), default=int(narrows))
        tails = [
            TorchCast(
                track.key, cast, replace(track.spec, dtype=cast.affine.dtype), f"{key_name(track.key)}: {cast.name}"
            )
            for cast in casts
        ]
        before += tails[:early]
        after += tails[early:]
    schema = Schema({key: track.spec for key, track in tracks.items()})
    staged = {key: staged[key] for key in tracks}
    return Plan(schema, steps, staged, before, after, planner.batch_steps, request.device, channels_last, read.specs)


def _fold(
    read: Read, specs: Mapping[Key, Spec], stages: Sequence[Stage], trusting: bool
) -> tuple[Planner, dict[Key, Track]]:
    scope = Scope({key: track_of(key, spec) for key, spec in specs.items()})
    if read.with_index:
        scope.tracks[INDEX] = Track(INDEX, Spec("array", torch.int64, ()))
    planner = Planner(read, trusting)
    planner.fold(stages, scope)
    return planner, scope.tracks


def _batchable(track: Track) -> Spec:
    if not track.spec.varies:
        return track.spec
    stage, extent = track.last_stage and f"{track.last_stage}: ", track.spec.extent
    sizes = " (from {}x{} to {}x{})".format(*extent[0], *extent[1]) if extent else ""
    raise PlanError(
        f"{stage}{key_name(track.key)} varies in size{sizes}, so it cannot form a batch. "
        "Add Resize((height, width)), CenterCrop or RandomResizedCrop"
    )


def _with_added_keys(tracks: dict[Key, Track], return_index: bool) -> dict[Key, Track]:
    """Adds the lengths of padded keys, and puts the index last."""
    for key, spec in [(key, track.spec) for key, track in tracks.items() if track.spec.is_padded]:
        if other := clash(length_key(key), tracks):
            raise PlanError(f"{key_name(other)} is needed for the lengths of {key_name(key)}. Leave it out with keys=")
        tracks[length_key(key)] = lengths = Track(length_key(key), Count.result)
        lengths.steps.append(Count(key, spec.pad_to))
    if return_index and INDEX in tracks:
        tracks[INDEX] = tracks.pop(INDEX)
    return tracks


def _apply_dtypes(request: Request, tracks: Mapping[Key, Track], planner: Planner) -> None:
    try:
        named = {as_key(key): as_dtype(dtype) for key, dtype in request.dtype_by_key.items()}
        floating = None if request.floating_dtype is None else as_dtype(request.floating_dtype)
    except TypeError as error:
        raise PlanError(f"dtype=: {error}") from None
    if floating is not None and not floating.is_floating_point:
        raise PlanError(
            f"dtype={floating} is for floating leaves, so it must be floating. For others, pass {{key: dtype}}"
        )
    boxes = [key for key, track in tracks.items() if track.spec.kind == "boxes"]  # Half precision would move them.
    if planner.after_per_batch:
        planner.batch_steps += [] if floating is None else [LateFloats(floating, [*boxes, *named])]
        planner.batch_steps += [LateConversion(Convert(dtype), [key]) for key, dtype in named.items()]
        return
    wanted = {} if floating is None else dict.fromkeys(_floating(tracks, boxes), floating)
    wanted |= {leaf: dtype for key, dtype in named.items() for leaf in expand([key], tracks, "dtype=")}
    for key, dtype in wanted.items():
        if tracks[key].spec.dtype != dtype or tracks[key].spec.is_object:
            with about("dtype=", key):
                tracks[key].convert(Convert(dtype), f"dtype={dtype_name(dtype)}")


def _floating(tracks: Mapping[Key, Track], spared: Collection[Key]) -> list[Key]:
    return [key for key, track in tracks.items() if track.spec.dtype.is_floating_point and key not in spared]
