"""Turns FFCV's pipelines into the arguments of a `batchwire.Loader`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from batchwire.batch import CPU
from batchwire.errors import PlanError
from batchwire.ffcv.chain import BatchCalls, Chain
from batchwire.ffcv.fields import decoders
from batchwire.ffcv.pipeline.operation import INSTEAD, Decoder, Operation, extend
from batchwire.ffcv.transforms import ModuleWrapper
from batchwire.schema import Key, KeyLike, Spec, as_key, key_name, key_names
from batchwire.stages import Kernel, PerBatch
from batchwire.stages.base import Stage
from batchwire.stages.images import Geometry, Retouching

Pipelines: TypeAlias = Mapping[Key, Sequence[Any]]

_DEFAULTS: tuple[type[Decoder], ...] = (
    decoders.SimpleRGBImageDecoder,
    decoders.IntDecoder,
    decoders.FloatDecoder,
    decoders.NDArrayDecoder,
    decoders.BytesDecoder,
)


def loaded(given: Mapping[Any, Any], specs: Mapping[Key, Spec]) -> Pipelines:
    """Returns the pipeline of each field that is to be loaded, in the dataset's order."""
    named = {as_key(name): pipeline for name, pipeline in given.items()}
    for key, pipeline in named.items():
        if key not in specs:
            raise PlanError(f"pipelines names {key_name(key)}, but the fields are {key_names(specs)}")
        if pipeline is not None and (isinstance(pipeline, str) or not isinstance(pipeline, Sequence)):
            raise PlanError(f"pipelines[{key_name(key)}] must be a list of operations or None, not {pipeline!r}")
    chosen = {key: list(named.get(key, ())) for key in specs if named.get(key, ()) is not None}
    if not chosen:
        raise PlanError("every pipeline is None, so there is nothing to load")
    for key in chosen:
        if not any(decoder._reads(specs[key]) for decoder in _DEFAULTS):
            raise PlanError(
                f"{key_name(key)} is {specs[key]}, for which FFCV has no decoder. Give it the pipeline None, or use "
                "batchwire.Loader"
            )
    return chosen


class Translation:
    """A loader's arguments for the operations as they are now. FFCV reads their attributes anew at each epoch."""

    def __init__(self, pipelines: Pipelines, specs: Mapping[Key, Spec], rows: int) -> None:
        self._pipelines, self._attributes = pipelines, _attributes(pipelines)
        chains = [_chain(Chain(key, specs[key], rows), pipeline) for key, pipeline in pipelines.items()]
        mixups = {settings for chain in chains for settings in chain.mixups}
        if len(mixups) > 1:
            raise PlanError(
                f"ImageMixup and LabelMixup have (alpha, same_lambda) of {' and '.join(map(str, sorted(mixups)))}, so "
                "the labels would not match the images. Give them the same"
            )
        self.device, self.batch_calls = _device(chains), BatchCalls(chains)
        self.stages = [stage for chain in chains for stage in chain.stages]
        self.stages += [PerBatch(self.batch_calls)] if self.batch_calls else []
        # FFCV's images are channels-last, before ToTorchImage and by default after it.
        formats = {chain.memory_format for chain in chains if chain.is_image}
        self.memory_format = torch.contiguous_format if formats == {torch.contiguous_format} else torch.channels_last
        self.dtypes: dict[KeyLike, Any] = {c.key: torch.float32 for c in chains if c.changed_by == "LabelMixup"}
        """The keys that hold class numbers in a floating dtype, which `loader.to(model)` must not round."""

    def is_stale(self) -> bool:
        now = _attributes(self._pipelines)
        return len(now) != len(self._attributes) or any(a is not b for a, b in zip(now, self._attributes, strict=True))


def _attributes(pipelines: Pipelines) -> list[object]:
    operations = (entry for pipeline in pipelines.values() for entry in pipeline if isinstance(entry, Operation))
    return [value for operation in operations for value in vars(operation).values()]


def _chain(chain: Chain, pipeline: Sequence[Any]) -> Chain:
    for number, operation in enumerate(pipeline):
        try:
            if isinstance(operation, Decoder):
                _check_decoder(operation, number, chain.stored)
            _add(chain, operation)
        except (ValueError, TypeError) as error:
            where = f"pipelines[{key_name(chain.key)}][{number}], {type(operation).__name__}"
            raise PlanError(f"{where}: {str(error).removeprefix(f'{type(operation).__name__}: ')}") from None
    if chain.stored.extent and not any(isinstance(stage, Geometry) for stage in chain.stages):
        raise PlanError(
            f"the images of {key_name(chain.key)} vary in size, so they cannot form a batch. Start its pipeline with "
            "RandomResizedCropRGBImageDecoder or CenterCropRGBImageDecoder"
        )
    return chain


def _check_decoder(decoder: Decoder, number: int, stored: Spec) -> None:
    if number:
        raise PlanError("a decoder must be the first of its pipeline")
    if not decoder._reads(stored):
        fitting = next(default for default in _DEFAULTS if default._reads(stored))
        raise PlanError(f"the field is {stored}. Use {fitting.__name__}")


def _add(chain: Chain, operation: object) -> None:
    if isinstance(operation, torch.nn.Module):
        operation = ModuleWrapper(operation)
    if isinstance(operation, Operation):
        extend(chain, operation)
    elif isinstance(operation, Kernel | Geometry | Retouching) and operation.keys is None:
        keyed = copy.copy(operation)
        keyed.keys = [chain.key]
        chain.add_stage(keyed)
    elif isinstance(operation, Stage):
        raise PlanError("a pipeline takes only Kernel and the stages that move or recolour pixels, without keys=")
    elif isinstance(operation, type):
        raise PlanError(f"it is a class. Call it: {operation.__name__}(...)")
    elif type(operation).__module__.partition(".")[0] == "ffcv":
        raise PlanError("it is FFCV's own. Import it from batchwire.ffcv")
    else:
        raise PlanError(f"it is no operation of batchwire.ffcv. {INSTEAD}")


def _device(chains: Sequence[Chain]) -> torch.device:
    devices = {chain.device for chain in chains if chain.device is not None}
    if len(devices) > 1:  # "cuda" and "cuda:0" may be one.
        devices = {torch.empty(0, device=device).device for device in devices}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise PlanError(f"the pipelines end on {names}, but a batch has one device. Give each ToDevice the same")
    return devices.pop() if devices else CPU
