"""Steps that run the user's code on each sample."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwire.batch import nest
from batchwire.data.samples import flatten
from batchwire.data.sources.drawn import DrawnSource
from batchwire.data.sources.stream import StreamSource
from batchwire.errors import SchemaError
from batchwire.fields.array import Array
from batchwire.fields.table import FIELDS, layout_of
from batchwire.loading.steps.base import Chunk, Placed, Step
from batchwire.loading.steps.exchange import Argument, DeclaredResult, Result, is_copy, spec_of
from batchwire.loading.steps.values import Read, private_copy
from batchwire.native.refs import Refs
from batchwire.processes import enter_sample
from batchwire.rng import generator
from batchwire.schema import Key, Schema, Spec, key_name, key_names
from batchwire.stages.user import PerSample
from batchwire.stages.user_kernel import Kernel


@dataclass(frozen=True)
class RunKernel:
    """Runs a `Kernel` on a private copy of each value. For a picture, an earlier step has made that copy."""

    key: Key
    placed: Placed[Kernel]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        spec, layout = self.result, layout_of(self.result)
        if not layout.has_size:
            chunk.refs[self.key] = private_copy(chunk.refs[self.key], spec)
        table = chunk.refs[self.key].table
        sides = np.empty((len(table), 2), np.int64)
        if layout.has_size:
            sides[:, 0], sides[:, 1] = table["height"], table["width"]
        else:
            first, second, *_ = *(side or 0 for side in spec.shape), 1, 1
            sides[:, 0], sides[:, 1] = table["count"] if layout.has_lengths else first, second
        addresses = table if layout.is_fixed else table["address"]
        active = self.placed.active(chunk.seed, chunk.epoch, chunk.positions)
        rng_key = self.placed.rng_key(chunk.seed, chunk.epoch)
        self.placed.stage.run(
            spec, addresses[active], sides[active], rng_key, chunk.positions[active], chunk.rows[active]
        )

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {self.placed.stage.name}"


@dataclass(frozen=True)
class Call:
    """Calls a `PerSample` function. Inside `Views`, it sees the keys under `prefix` without that."""

    placed: Placed[PerSample]
    prefix: Key
    arguments: Sequence[Argument]

    def sample(self, refs: Mapping[Key, Refs], at: int) -> dict[str, Any]:
        """One row, in the form that the function takes."""
        values = {argument.key: argument.value(refs[self.prefix + argument.key], at) for argument in self.arguments}
        for argument in self.arguments:
            key, canvas = argument.key, argument.canvas
            if self.placed.stage.numpy:
                values[key] = argument.for_numpy(values[key])
            else:
                values[key] = argument.for_torchvision(values[key], canvas and values[canvas])
        return nest(values)

    def __call__(self, sample: dict[str, Any], rng_key: int, position: int) -> object:
        enter_sample(rng_key, position)
        result = self.placed.stage.function(sample, generator(rng_key, position))
        if not isinstance(result, Mapping):
            raise SchemaError(f"the function must return the sample, a dict, but returned {type(result).__name__}")
        return result

    def result_specs(self, refs: Mapping[Key, Refs], before: Mapping[Key, Spec]) -> dict[Key, Spec]:
        """Calls the function on the first sample of `refs`, to learn what it makes of keys with these specs."""
        stage = self.placed.stage
        kinds = {key: spec.kind for key, spec in before.items()} | stage.kinds
        kinds |= {key: field.kind for key, field in stage.fields.items()}
        result = flatten(
            self(self.sample(refs, 0), 0, 0), whole={key for key in kinds if FIELDS[kinds[key]].takes_dicts}
        )
        for argument, named in ("kinds", stage.kinds), ("fields", stage.fields):
            unknown = [key for key in named if key not in result]
            if unknown:
                raise SchemaError(f"{argument}= names {key_names(unknown)}, which it did not return")
        # A copy is made to have the value as it is at this point, so later stages may leave it behind.
        # A key that is renamed is no copy.
        sample = flatten(self.sample(refs, 0), whole=before)
        originals = [values[key] for key in before if key in result for values in (sample, result)]
        copies = {key: Array.kind for key in result if key not in before and is_copy(result[key], originals)}
        declared = copies | stage.kinds
        return {
            key: DeclaredResult(key, stage.fields[key], None).first_spec(value)
            if key in stage.fields
            else spec_of(key, value, declared.get(key), before.get(key), stage.numpy)
            for key, value in result.items()
        }


@dataclass(frozen=True)
class RunPerSample:
    """Replaces each sample's values by those that the user's function returns."""

    call: Call
    specs: Mapping[Key, Spec]

    @property
    def result(self) -> Schema:
        return Schema(self.specs)

    @functools.cached_property
    def _results(self) -> dict[Key, Result | DeclaredResult]:
        stage = self.call.placed.stage
        return {
            key: DeclaredResult(key, stage.fields[key], spec) if key in stage.fields else Result(key, spec, stage.numpy)
            for key, spec in self.specs.items()
        }

    def run(self, chunk: Chunk) -> None:
        placed, results = self.call.placed, self._results
        whole = {key for key, result in results.items() if result.field.takes_dicts}
        rng_key = placed.rng_key(chunk.seed, chunk.epoch)
        active = placed.active(chunk.seed, chunk.epoch, chunk.positions)
        columns: dict[Key, list[Any]] = {key: [] for key in results}
        for at, (position, applies) in enumerate(zip(chunk.positions.tolist(), active.tolist(), strict=True)):
            sample = self.call.sample(chunk.refs, at)
            values = flatten(self.call(sample, rng_key, position) if applies else sample, whole=whole)
            if values.keys() != results.keys():
                raise SchemaError(f"it returned the keys {key_names(values)}, but for sample 0 {key_names(results)}")
            for key, result in results.items():
                columns[key].append(result.checked(values[key]))
        for key, result in results.items():
            chunk.refs[self.call.prefix + key] = result.refs(columns[key])

    def __str__(self) -> str:
        return self.call.placed.stage.name


def python_span(steps: Sequence[Step]) -> range:
    """The steps that worker processes would run: all up to the last that calls the user's Python.

    The samples of a stream or a replay buffer are in this process, so their span leaves the first step out.
    """
    read = steps[0]
    assert isinstance(read, Read)
    ends = [number + 1 for number, step in enumerate(steps) if isinstance(step, RunPerSample)]
    return range(isinstance(read.source, StreamSource | DrawnSource), max(ends, default=read.source.runs_python))
