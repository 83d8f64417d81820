"""Plans `PadSequences`."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from batchwire.data.views.token_keys import LABELS, POSITIONS, TOKENS
from batchwire.dtypes import dtype_name, holds
from batchwire.loading.planning.planner import Planner, add_to_plan
from batchwire.loading.planning.scope import Scope
from batchwire.loading.steps.base import Placed
from batchwire.loading.steps.sequences import Repad
from batchwire.native.segments import NO_LOSS
from batchwire.schema import Key, Schema, Spec, clash, key_name, key_names, length_key
from batchwire.stages.sequences import PadSequences, is_sequence


@add_to_plan.register
def _add_padding(stage: PadSequences, placed: Placed[PadSequences], scope: Scope, planner: Planner) -> None:
    placed.check_unconditional()
    if not scope.knows_keys:
        raise placed.refusal("it needs the lengths that the loader gives. Move it before PerBatch")
    specs = _sequences(placed, scope)
    padded_before = {key for step in planner.batch_steps if isinstance(step, Repad) for key in step.values}
    for key in specs:
        if key in padded_before:
            raise placed.refusal("is padded by an earlier stage. Give each its own keys=", key)
    masks = _masks(placed, specs, scope.plans)
    step = Repad(stage, _values(placed, specs, masks), {name: key for name, key in masks.items() if name not in specs})
    planner.batch_steps.append(step)
    planner.amendments.append(functools.partial(_amended, placed, step))


def _sequences(placed: Placed[PadSequences], scope: Scope) -> dict[Key, Spec]:
    specs, keys = scope.specs, scope.named_keys(placed)
    for key in placed.stage.keys or ():
        if key in specs and not is_sequence(specs[key]):
            raise placed.refusal(f"is {specs[key]}, not a ragged sequence. Leave it out of keys=", key)
    sequences = {key: specs[key] for key in keys if is_sequence(specs[key])}
    if not sequences:
        raise placed.refusal(f"there is no ragged key in {Schema(specs)}. Leave it out, or declare fields.Ragged()")
    return sequences


def _masks(placed: Placed[PadSequences], specs: Mapping[Key, Spec], loaded: Collection[Key]) -> dict[Key, Key]:
    masks = placed.stage.mask
    if not isinstance(masks, dict):
        masked = TOKENS if TOKENS in specs else next(iter(specs))
        if POSITIONS in loaded and masks not in loaded:
            raise placed.refusal(
                'with a mask, documents that "position_ids" keep apart would attend to each other. Pass mask=None, or '
                f"if each row is one document, mask={{{key_name(masks)}: {key_name(masked)}}}"
            )
        masks = {masks: masked}
    _check_known(placed, "mask", masks.values(), specs)
    return masks


def _values(placed: Placed[PadSequences], specs: Mapping[Key, Spec], masks: Collection[Key]) -> dict[Key, float]:
    given = placed.stage.value
    if not isinstance(given, dict):
        given = dict.fromkeys([TOKENS] if TOKENS in specs else specs.keys() - masks, given)
    _check_known(placed, "value", given, specs)
    usual = dict.fromkeys(masks, 0) | ({LABELS: NO_LOSS} if TOKENS in specs else {})
    return {key: given.get(key, usual.get(key, spec.pad_value)) for key, spec in specs.items()}


def _check_known(placed: Placed[PadSequences], argument: str, keys: Collection[Key], padded: Collection[Key]) -> None:
    unknown = [key for key in keys if key not in padded]
    if unknown:
        raise placed.refusal(
            f"{argument}= names {key_names(unknown)}, but the keys that it pads are {key_names(padded)}"
        )


def _amended(placed: Placed[PadSequences], step: Repad, specs: dict[Key, Spec]) -> dict[Key, Spec]:
    """What a batch holds after the step. Only now are the dtypes known, since the loader's `dtype=` comes first."""
    specs = dict(specs)
    for key, value in step.values.items():
        spec = specs[key]
        if not holds(spec.dtype, value):
            problem = f"is {dtype_name(spec.dtype)}, which cannot hold the padding {value!r}"
            raise placed.refusal(f"{problem}. Give the loader dtype={{{key_name(key)}: torch.int64}}", key)
        pad_to = spec.pad_to and spec.pad_to + -spec.pad_to % step.stage.multiple
        specs[key] = replace(spec, pad_to=pad_to, pad_value=value)
        if not step.stage.keeps_lengths:
            del specs[length_key(key)]
    for name, key in step.masks.items():
        if clash(name, specs):
            raise placed.refusal("is in the batch already. Pass mask=None, or another name", name)
        specs[name] = Spec(specs[key].kind, torch.int64, (None,), pad_to=specs[key].pad_to)
    return specs
