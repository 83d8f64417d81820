"""Folds a list of stages over the keys' tracks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from batchwire.data.kinds.meaning import COORDINATES, family_of
from batchwire.data.samples import flatten
from batchwire.errors import PlanError, SchemaError
from batchwire.loading.picture_track import PictureTrack, as_image, track_of
from batchwire.loading.scope import FOLLOWERS, Scope, about
from batchwire.loading.steps import exchange
from batchwire.loading.steps.base import Chunk, Condition, Placed, Step, located, run_steps
from batchwire.loading.steps.batch import BatchStep, LateConversion, Mix, RunPerBatch
from batchwire.loading.steps.user import Call, Given, RunPerSample
from batchwire.loading.steps.values import OneHot, Read, Share
from batchwire.loading.track import Track
from batchwire.schema import Key, Kind, Schema, Spec, clash, key_name, key_names, quote
from batchwire.stages.base import Geometry, Retouching, Stage
from batchwire.stages.combinators import Branching, RandomApply, Views
from batchwire.stages.conversion import Conversion
from batchwire.stages.mixing import Mixing
from batchwire.stages.user import PerBatch, PerSample
from batchwire.stages.user_kernel import Kernel

_Conditions = tuple[Condition, ...]


class Planner:
    """With `trusting`, an image that a `PerSample` returns is taken to be of one size: that of sample 0."""

    def __init__(self, read: Read, trusting: bool) -> None:
        self.steps: list[Step] = [read]
        """Those that precede what the tracks still hold."""
        self.batch_steps: list[BatchStep] = []
        self._source, self._trusting, self._streams = read.source, trusting, 0

    @property
    def is_blind(self) -> bool:
        """Whether a `PerBatch` has come, so that the tracks need not say what the batch holds."""
        return any(isinstance(step, RunPerBatch) for step in self.batch_steps)

    def fold(self, stages: Iterable[Any], scope: Scope, path: str = "stage ", conditions: _Conditions = ()) -> None:
        for number, stage in enumerate(stages):
            place = f"{path}{number}"
            label = f"{place}, {stage.name if isinstance(stage, Stage) else type(stage).__name__}"
            self._check_place(stage, label, scope, conditions)
            placed = Placed(stage, label, f"stage {self._streams}", conditions)
            self._streams += stage.random
            if isinstance(stage, Geometry | Retouching):
                self._move_or_retouch(placed, scope)
            elif isinstance(stage, Conversion):
                self._convert(placed, scope)
            elif isinstance(stage, Branching):
                self._branch(placed, scope, place)
            elif isinstance(stage, Views):
                self._views(placed, scope, place)
            elif isinstance(stage, Kernel):
                for key in scope.targets(stage, label):
                    with about(label, scope.prefix + key):
                        scope.tracks[key].run_kernel(placed)
            elif isinstance(stage, PerSample):
                self._per_sample(placed, scope)
            elif isinstance(stage, Mixing):
                self._mix(placed, scope)
            else:
                if stage.keys is not None:
                    self._late_keys(stage, label, scope)  # Checks them.
                self.batch_steps.append(RunPerBatch(placed))

    def _check_place(self, stage: Any, label: str, scope: Scope, conditions: _Conditions) -> None:
        if not isinstance(stage, Stage):
            hint = f"Call it: {stage.__name__}(...)" if isinstance(stage, type) else "Give it to PerSample or PerBatch"
            raise PlanError(f"{label}: {stage!r} is not a stage. {hint}")
        levels = set(_on_batches(stage))
        if conditions and isinstance(stage, Conversion | Views):
            raise PlanError(f"{label}: it must apply to every sample. Move it out of RandomApply or RandomChoice")
        if len(levels) > 1:
            raise PlanError(f"{label}: it holds stages for samples and for batches. Give each sort its own")
        if True in levels and scope.prefix:
            raise PlanError(f"{label}: it works on the whole batch. Move it after Views")
        if False in levels and self.batch_steps and not isinstance(stage, Conversion):
            raise PlanError(f"{label}: it works on samples, so move it before MixUp, CutMix and PerBatch")

    def _move_or_retouch(self, placed: Placed[Any], scope: Scope) -> None:
        stage, keys = placed.stage, scope.targets(placed.stage, placed.label)
        if stage.moves:
            scope.check_nothing_stays(stage, placed.label, keys)
        any_size = isinstance(stage, Geometry) and stage.fits_any_size
        kinds = ("boxes",) if any_size else FOLLOWERS
        leaders = {key: scope.leader(key, keys) for key in keys if scope.tracks[key].spec.kind in kinds}
        for key in keys:
            track, leader = scope.tracks[key], key if key in leaders.values() else leaders.get(key)
            own = replace(placed, leader=leader and scope.prefix + leader)
            with about(placed.label, track.key):
                if isinstance(track, PictureTrack):
                    (track.edit if isinstance(stage, Geometry) else track.retouch)(own)
                elif leader is None:
                    raise PlanError("has no image to follow. Name that in keys= too")
                else:
                    track.follow(own)

    def _convert(self, placed: Placed[Conversion], scope: Scope) -> None:
        stage = placed.stage
        if self.is_blind:
            self.batch_steps.append(LateConversion(stage, self._late_keys(stage, placed.label, scope)))
            return
        for key in scope.targets(stage, placed.label):
            with about(placed.label, scope.prefix + key):
                scope.tracks[key].convert(stage, stage.name)

    def _late_keys(self, stage: Stage, label: str, scope: Scope) -> Sequence[Key]:
        if not (self.is_blind and stage.keys):
            return scope.targets(stage, label)
        for key in stage.keys:
            if stage.images_only and key in scope.tracks and scope.tracks[key].spec.kind != "image":
                raise PlanError(f"{label}: {key_name(key)} was no image before PerBatch. Move this stage before that")
        return stage.keys

    def _branch(self, placed: Placed[Branching], scope: Scope, place: str) -> None:
        """Each branch's stages join the tracks, with the condition that picks their samples."""
        on_batches, branches = any(_on_batches(placed.stage)), placed.stage.branches
        before, results = scope.schema.specs, []
        for number, (low, high, stages) in enumerate(branches):
            for key, track in () if on_batches else scope.tracks.items():
                track.spec = _seen_as(before[key], track.spec)
            conditions = (*placed.conditions, Condition(placed.purpose, low, high))
            self.fold(
                stages,
                scope,
                f"{place}." if isinstance(placed.stage, RandomApply) else f"{place}.{number}.",
                conditions,
            )
            if not on_batches:
                _check_same_kinds(placed.label, before, scope.schema.specs)
                results += [scope.schema.specs] * (high > low)
        for key, track in () if on_batches else scope.tracks.items():
            specs = [_seen_as(result[key], track.spec) for result in results]
            merged = specs[0] if len(set(specs)) == 1 else track.spec.sized(None)
            track.spec = replace(merged, meaning=next((spec.meaning for spec in specs if spec.meaning), None))

    def _views(self, placed: Placed[Views], scope: Scope, place: str) -> None:
        keys = scope.targets(placed.stage, placed.label)
        self.steps += scope.settle(placed.label)
        kept = {key: track for key, track in scope.tracks.items() if key not in keys}
        made: dict[Key, Track] = {}
        for name, stages in placed.stage.views.items():
            if other := clash((name,), scope.tracks):
                raise PlanError(
                    f"{placed.label}: the view {key_name((name,))} clashes with {key_name(other)}. Rename it"
                )
            view = Scope({}, (*scope.prefix, name), scope.left_behind(placed.stage, keys))
            view.made |= scope.made
            for key in keys:
                origin = scope.tracks[key]
                view.tracks[key] = track = track_of(view.prefix + key, origin.unconverted, raw=True)
                track.spec, track.casts, track.was_array = origin.spec, list(origin.casts), origin.was_array
                self.steps.append(Share(track.key, origin.key, origin.unconverted))
            self.fold(stages, view, f"{place}.{key_name((name,))}.")
            made |= {(name, *key): track for key, track in view.tracks.items()}
        first = min(map(list(scope.tracks).index, keys))
        scope.tracks = dict([*list(kept.items())[:first], *made.items(), *list(kept.items())[first:]])

    def _per_sample(self, placed: Placed[PerSample], scope: Scope) -> None:
        stage, label, before = placed.stage, placed.label, scope.schema.specs
        self.steps += scope.settle(label)
        tracks = scope.tracks
        given = {key: Given(track.unconverted, track.casts, scope.canvas(key)) for key, track in tracks.items()}
        call = Call(placed, scope.prefix, given)
        if not len(self._source):
            raise PlanError(f"{label}: there is no sample to try it on, so its keys are unknown")
        chunk = Chunk(0, 0, np.zeros(1, np.int64), np.zeros(1, np.int64), {})
        if error := run_steps((("", step) for step in self.steps), chunk, self._source):
            raise error
        kinds = {key: spec.kind for key, spec in before.items()} | stage.kinds
        whole = {key for key in kinds if kinds[key] == "json"}
        try:
            result = flatten(call(call.sample(chunk.cells, 0), 0, 0), whole=whole)
            if unknown := [key for key in stage.kinds if key not in result]:
                raise SchemaError(f"kinds= names {key_names(unknown)}, which it did not return")
            # A copy is made to have the value as it is at this point, so later stages may leave it behind.
            # A key that is renamed is no copy.
            sample = flatten(call.sample(chunk.cells, 0), whole=before)
            originals = [values[key] for key in before if key in result for values in (sample, result)]
            copies = [key for key in result if key not in before and exchange.is_copy(result[key], originals)]
            declared: dict[Key, Kind] = {**dict.fromkeys(copies, "array"), **stage.kinds}
            specs = {
                key: exchange.spec_of(key, value, declared.get(key), before.get(key), stage.numpy)
                for key, value in result.items()
            }
        except Exception as cause:
            raise located(cause, f"{self._source.name(0)}, {label}") from cause
        specs = {
            key: spec.sized(None) if spec.is_picture and not self._trusting else spec for key, spec in specs.items()
        }
        self.steps.append(RunPerSample(call, specs))
        scope.made |= {scope.prefix + key for key in specs if key not in before}
        order = [*(key for key in before if key in specs), *(key for key in specs if key not in before)]
        scope.tracks = {key: track_of(scope.prefix + key, specs[key], raw=True) for key in order}
        for track in scope.tracks.values():
            track.last_stage = label

    def _mix(self, placed: Placed[Mixing], scope: Scope) -> None:
        stage, label = placed.stage, placed.label
        keys = self._late_keys(stage, label, scope)
        for key, track in scope.tracks.items():
            unmixable = track.spec.kind not in ("image", "array") if key in keys else track.spec.kind in FOLLOWERS
            if unmixable and (key in keys or stage.keys is None):
                raise PlanError(
                    f"{label}: {key_name(key)} is {track.spec}, which cannot be mixed. Leave it out with keys="
                )
            if key in keys and family_of(track.spec.meaning) in COORDINATES:
                raise PlanError(
                    f"{label}: {key_name(key)} is {quote(track.spec.meaning)}, which cannot be mixed. "
                    "Leave it out with keys="
                )
        scope.check_nothing_stays(stage, label, keys)
        if not self.is_blind:
            if stage.labels not in scope.tracks or stage.labels in keys:
                raise PlanError(f"{label}: labels= must name one of the other keys: {key_names(scope.tracks)}")
            with about(label, stage.labels):
                scope.tracks[stage.labels] = _as_probabilities(scope.tracks[stage.labels], stage.num_classes)
        self.batch_steps.append(Mix(placed, keys))


def _on_batches(stage: Any) -> Iterator[bool]:
    """For the stage, or each one inside it, whether it works on batches rather than samples."""
    if isinstance(stage, Branching):
        for branch in stage.branches:
            for inner in branch.stages:
                yield from _on_batches(inner)
    elif isinstance(stage, Stage):
        yield isinstance(stage, Mixing | PerBatch)


def _seen_as(spec: Spec, now: Spec) -> Spec:
    """An earlier spec of a key, which may have been a plain array then."""
    return as_image(spec) if spec.kind == "array" and len(spec.shape) in (2, 3) and now.kind == "image" else spec


def _check_same_kinds(label: str, before: dict[Key, Spec], after: dict[Key, Spec]) -> None:
    def outline(specs: dict[Key, Spec]) -> dict[Key, Spec]:
        seen = {key: _seen_as(spec, after.get(key, spec)) for key, spec in specs.items()}
        return {key: spec.sized(None) if spec.is_picture else spec for key, spec in seen.items()}

    if outline(before) != outline(after):
        raise PlanError(
            f"{label}: only the sizes of images may change for some samples, "
            f"but {Schema(before)} becomes {Schema(after)}"
        )


def _as_probabilities(track: Track, classes: int | None) -> Track:
    spec = track.spec
    if spec.kind == "array" and spec.dtype.is_floating_point and classes in (None, *spec.shape[-1:]):
        return track
    if spec.kind != "array" or spec.shape or spec.dtype.is_floating_point or spec.dtype.is_complex or classes is None:
        raise PlanError(f"is {spec}. Give num_classes for integer scalars, and none for floating labels")
    result = Track(track.key, Spec("array", torch.float32, (classes,)))
    result.steps = [*track.settle(), OneHot(track.key, track.unconverted, track.casts, result.spec)]
    return result
