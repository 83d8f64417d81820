"""The planner: folds the stages over the schema, before any data is read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import torch

from batchwire.batch import CPU
from batchwire.data.source import Source
from batchwire.dtypes import DTypeLike, as_dtype, dtype_name
from batchwire.errors import PlanError
from batchwire.loading.steps import INDEX, Edit, Read, Step
from batchwire.loading.track import Cast, Track
from batchwire.schema import Key, KeyLike, Schema, Spec, as_key, key_name, key_names
from batchwire.stages.base import Geometry, Stage
from batchwire.stages.conversion import Conversion, Convert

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


class Tail(NamedTuple):
    """A conversion that torch does on the whole batch, in the caller's thread."""

    key: Key
    cast: Cast
    result: Spec


@dataclass(frozen=True)
class Plan:
    """How a loader makes a batch."""

    schema: Schema
    """What each key of a batch holds, per sample."""
    steps: list[Step]
    staged: dict[Key, Spec]
    """What the steps leave in host memory."""
    before_transfer: list[Tail]
    after_transfer: list[Tail]
    device: torch.device
    channels_last: bool
    sources: dict[Key, Spec]


def make_plan(source: Source, request: Request) -> Plan:
    if request.memory_format not in (torch.contiguous_format, torch.channels_last):
        raise PlanError(
            f"memory_format must be torch.contiguous_format or torch.channels_last, not {request.memory_format!r}"
        )
    channels_last = request.memory_format == torch.channels_last
    tracks = _fold(source.specs, request)
    if varying := [key for key, track in tracks.items() if track.spec.varies]:
        # A measured size may come from a few samples only, so it is used just where the batch's shape checks it.
        measured = source.measured_specs()
        tracks = _fold({**source.specs, **{key: measured[key] for key in varying}}, request)
    for track in tracks.values():
        track.check_batchable()

    sources = {key: track.source for key, track in tracks.items() if key in source.specs}
    if request.return_index:
        sources.pop(INDEX, None)
    steps: list[Step] = [Read(source, sources, request.return_index)]
    staged: dict[Key, Spec] = {}
    before: list[Tail] = []
    after: list[Tail] = []
    for key, track in tracks.items():
        own, staged[key], casts = track.fuse(on_cpu=request.device.type == "cpu", planar=not channels_last)
        steps += own
        # Narrowing comes before the transfer: fewer bytes cross, and not every device has float64.
        early = [n for n, cast in enumerate(casts, 1) if cast.on_host or (n == 1 and _narrows(cast, staged[key]))]
        for n, cast in enumerate(casts, 1):
            tail = Tail(key, cast, replace(track.spec, dtype=cast.affine.dtype))
            (before if n <= max(early, default=0) else after).append(tail)
    schema = Schema({key: track.spec for key, track in tracks.items()})
    return Plan(schema, steps, staged, before, after, request.device, channels_last, sources)


def _narrows(cast: Cast, spec: Spec) -> bool:
    return cast.affine.dtype.itemsize < spec.dtype.itemsize


def _fold(specs: Mapping[Key, Spec], request: Request) -> dict[Key, Track]:
    chosen = list(specs) if request.keys is None else _expand(request.keys, specs, "keys=")
    tracks = {key: Track(key, specs[key]) for key in chosen}
    if request.return_index:
        if any(key[:1] == INDEX for key in tracks):
            raise PlanError('return_index=True adds "index", which the data has already. Leave that out with keys=')
        tracks[INDEX] = Track(INDEX, Spec("array", torch.int64, ()))
    draws = 0
    for number, stage in enumerate(request.stages):
        label = f"stage {number}, {type(stage).__name__}"
        if not isinstance(stage, Geometry | Conversion):
            hint = f"Call it: {stage.__name__}(...)" if isinstance(stage, type) else "Use those in batchwire.stages"
            raise PlanError(f"{label}: {stage!r} is not a stage. {hint}")
        for track in _targets(stage, tracks, label):
            track.last_stage = label
            try:
                if stage.images_only:
                    track.see_as_image()
                if isinstance(stage, Geometry):
                    track.edit(Edit(stage, label, f"stage {draws}"))
                else:
                    track.convert(stage, type(stage).__name__)
            except PlanError as error:
                raise PlanError(f"{label}: {key_name(track.key)} {error}") from None
        draws += stage.random
    for key, dtype in _final_dtypes(request, tracks).items():
        if tracks[key].spec.dtype != dtype:
            try:
                tracks[key].convert(Convert(dtype), f"dtype={dtype_name(dtype)}")
            except PlanError as error:
                raise PlanError(f"dtype=: {key_name(key)} {error}") from None
    return tracks


def _targets(stage: Stage, tracks: Mapping[Key, Track], label: str) -> list[Track]:
    if stage.keys is not None:
        return [tracks[key] for key in _expand(stage.keys, tracks, f"{label}: keys=")]
    images = [track for track in tracks.values() if track.spec.kind == "image"]
    if not images:
        schema = Schema({key: track.spec for key, track in tracks.items()})
        raise PlanError(f"{label}: there is no image key in {schema}. Name the array to apply it to with keys=")
    return images


def _expand(keys: Sequence[Key], known: Iterable[Key], argument: str) -> list[Key]:
    """The leaves at or under the given keys."""
    if not keys:
        raise PlanError(f"{argument} is empty. Name a key, or leave it out")
    leaves: list[Key] = []
    for key in keys:
        under = [leaf for leaf in known if leaf[: len(key)] == key]
        if not under:
            hint = " (A tuple is one nested key; a list is several keys.)" if len(key) > 1 else ""
            raise PlanError(f"{argument} names the unknown key {key_name(key)}. The keys are {key_names(known)}.{hint}")
        leaves += under
    return list(dict.fromkeys(leaves))


def _final_dtypes(request: Request, tracks: Mapping[Key, Track]) -> dict[Key, torch.dtype]:
    try:
        named = {
            leaf: as_dtype(dtype)
            for key, dtype in request.dtype_by_key.items()
            for leaf in _expand([as_key(key)], tracks, "dtype=")
        }
        floating = None if request.floating_dtype is None else as_dtype(request.floating_dtype)
    except TypeError as error:
        raise PlanError(f"dtype=: {error}") from None
    if floating is None:
        return named
    if not floating.is_floating_point:
        raise PlanError(
            f"dtype={floating} is for floating leaves, so it must be floating. For others, pass {{key: dtype}}"
        )
    return {key: floating for key, track in tracks.items() if track.spec.dtype.is_floating_point} | named
