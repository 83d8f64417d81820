"""Steps that run the user's code on each sample."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchwire.batch import nest
from batchwire.data.samples import flatten
from batchwire.errors import SchemaError
from batchwire.loading.steps import exchange
from batchwire.loading.steps.base import Cast, Chunk, Placed
from batchwire.loading.steps.values import private_copy
from batchwire.native.refs import Refs
from batchwire.rng import generator
from batchwire.schema import Key, Schema, Spec, key_name, key_names
from batchwire.stages.user import PerSample
from batchwire.stages.user_kernel import Kernel


@dataclass(frozen=True)
class RunKernel:
    """The pixels of an image or a mask are raw, and this key's own, already."""

    key: Key
    placed: Placed[Kernel]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        spec = self.result
        if not spec.is_picture:
            chunk.refs[self.key] = private_copy(chunk.refs[self.key], spec)
        table = chunk.refs[self.key].table
        sides = np.empty((len(table), 2), np.int64)
        if spec.is_picture:
            sides[:, 0], sides[:, 1] = table["height"], table["width"]
        else:
            first, second, *_ = *(side or 0 for side in spec.shape), 1, 1
            sides[:, 0], sides[:, 1] = table["count"] if spec.is_padded else first, second
        addresses = table if spec.kind == "array" else table["address"]
        active = self.placed.active(chunk.seed, chunk.epoch, chunk.positions)
        stream = self.placed.rng_key(chunk.seed, chunk.epoch)
        self.placed.stage.run(
            spec, addresses[active], sides[active], stream, chunk.positions[active], chunk.rows[active]
        )

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {self.placed.stage.name}"


class Argument(NamedTuple):
    """One value of a sample: how it is stored, and the conversions that it has yet to go through."""

    stored: Spec
    casts: Sequence[Cast]
    canvas: Key | None
    """The image or clip that it lies in."""


@dataclass(frozen=True)
class Call:
    """Calls a `PerSample` function. Inside `Views`, it sees the keys under `prefix` without that."""

    placed: Placed[PerSample]
    prefix: Key
    given: Mapping[Key, Argument]

    def sample(self, refs: Mapping[Key, Refs], i: int) -> dict[str, Any]:
        values = {}
        for key, (stored, casts, _) in self.given.items():
            value = exchange.value_of(refs[self.prefix + key], i, stored)
            for cast in casts:
                value = cast.affine(value)
            values[key] = value
        for key, (stored, _, canvas) in self.given.items():
            if not self.placed.stage.numpy:
                values[key] = exchange.for_torchvision(key, values[key], stored, canvas and values[canvas])
            elif stored.kind == "image":
                values[key] = values[key].movedim(0, -1).contiguous().numpy()
            elif not stored.is_object:
                values[key] = values[key].numpy()
        return nest(values)

    def __call__(self, sample: dict[str, Any], stream: int, position: int) -> object:
        result = self.placed.stage.function(sample, generator(stream, position))
        if not isinstance(result, Mapping):
            raise SchemaError(f"the function must return the sample, a dict, but returned {type(result).__name__}")
        return result


@dataclass(frozen=True)
class RunPerSample:
    call: Call
    specs: Mapping[Key, Spec]

    @property
    def result(self) -> Schema:
        return Schema(self.specs)

    def run(self, chunk: Chunk) -> None:
        placed, whole = self.call.placed, {key for key, spec in self.specs.items() if spec.kind == "json"}
        stream, active = (
            placed.rng_key(chunk.seed, chunk.epoch),
            placed.active(chunk.seed, chunk.epoch, chunk.positions),
        )
        columns: dict[Key, list[Any]] = {key: [] for key in self.specs}
        for i, position, applies in zip(itertools.count(), chunk.positions.tolist(), active.tolist(), strict=False):
            sample = self.call.sample(chunk.refs, i)
            result = flatten(self.call(sample, stream, position) if applies else sample, whole=whole)
            if result.keys() != self.specs.keys():
                raise SchemaError(f"it returned the keys {key_names(result)}, but for sample 0 {key_names(self.specs)}")
            for key, spec in self.specs.items():
                columns[key].append(exchange.checked(key, result[key], spec, placed.stage.numpy))
        chunk.refs |= {self.call.prefix + key: exchange.as_refs(columns[key], spec) for key, spec in self.specs.items()}

    def __str__(self) -> str:
        return self.call.placed.stage.name
