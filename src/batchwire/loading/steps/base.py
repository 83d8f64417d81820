"""A chunk of samples, what a step is, and a stage in its place in a pipeline."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from batchwire.data.source import Source
from batchwire.errors import BatchwireError, PlanError, SchemaError, stage_failure
from batchwire.native.jit import Ints, Records
from batchwire.native.refs import Refs
from batchwire.rng import rng_key_of, uniforms
from batchwire.schema import Key, key_name
from batchwire.stages.base import Stage
from batchwire.stages.conversion import Affine

_Stage = TypeVar("_Stage", bound=Stage, covariant=True)

DECODING = "decode images"


@dataclass
class Chunk:
    """Samples that go through the steps together. They may be part of a batch, or span several."""

    seed: int
    epoch: int
    positions: Ints
    rows: Ints
    targets: dict[Key, Records]
    """For each key of a fixed size, each sample's place in its batch."""
    refs: dict[Key, Refs] = field(default_factory=dict)
    """Where each key's value is so far. Ragged keys and Python values are taken from here at the end."""
    sizes: dict[tuple[str, Key], Ints] = field(default_factory=dict)
    """By a stage's label and a key, the sizes or lengths that the stage found there, for the steps of other keys."""
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The time that each step has taken, and under `DECODING` that of decoding. A chunk's parts share it."""
    touched: list[int] = field(default_factory=list)
    """The bytes that steps have read or written of values whose size no spec tells. A chunk's parts share it."""

    def part(self, part: slice) -> "Chunk":
        """Some of the samples, as far as they have come. What steps do to the part's refs is not seen here."""
        return Chunk(
            self.seed,
            self.epoch,
            self.positions[part],
            self.rows[part],
            {key: targets[part] for key, targets in self.targets.items()},
            {key: Refs(refs.table[part], refs.owner) for key, refs in self.refs.items()},
            {met: sizes[part] for met, sizes in self.sizes.items()},
            self.seconds,
            self.touched,
        )


class Step(Protocol):
    """One piece of the work on a chunk. Its `str` names it in the plan and in errors.

    A step that leaves refs for later steps has the `key` of those, and their spec as its `result`. A worker process
    goes by that to send them on. Only `Read` and `RunPerSample` leave several keys.
    """

    @property
    def result(self) -> object:
        """What it yields, for the plan."""

    def run(self, chunk: Chunk) -> None: ...


def run_steps(steps: Iterable[tuple[str, Step]], chunk: Chunk, source: Source) -> BatchwireError | None:
    """Runs steps, each with the name that its time is counted under. Returns the error that stopped them, if any."""
    for title, step in steps:
        began, decoded = time.perf_counter(), chunk.seconds[DECODING]
        try:
            step.run(chunk)
        except Exception as cause:
            return failure_in(step, cause, chunk, source)
        chunk.seconds[title] += time.perf_counter() - began - (chunk.seconds[DECODING] - decoded)
    return None


def failure_in(step: Step, cause: Exception, chunk: Chunk, source: Source) -> BatchwireError:
    """The error for an exception in a step, with the sample if the chunk has only one."""
    row, others = int(chunk.rows[0]), len(chunk.rows) - 1
    place = f"{source.name(row)} or one of the {others} after it" if others else source.name(row)
    error = stage_failure(cause, place, str(step), None if others else row)
    error.key = error.key or getattr(step, "key", None)  # The step's name says it in the message already.
    return error


def misfit(key: Key, reason: str) -> SchemaError:
    """The error for a value that does not suit a step. The reason follows the key's name."""
    error = SchemaError(f"{key_name(key)} {reason}")
    error.key = key
    return error


class Condition(NamedTuple):
    """Holds for the samples whose first draw for `purpose` is at least `low` and under `high`."""

    purpose: str
    low: float
    high: float


@dataclass(frozen=True)
class Placed(Generic[_Stage]):
    """A stage in its place in a pipeline."""

    stage: _Stage
    place: str
    """Where it stands in the list of stages, such as "stage 2.0"."""
    purpose: str
    """The name that its `rng_key` is made from."""
    conditions: tuple[Condition, ...] = ()
    """One for each `RandomApply` or `RandomChoice` that it is in."""
    leader: Key | None = None
    """The image that this mask or boxes key follows. An image that is followed is its own leader."""

    @functools.cached_property
    def label(self) -> str:
        """What messages call it."""
        return f"{self.place}, {self.stage.name}"

    def refusal(self, reason: str, key: Key | None = None) -> PlanError:
        """The error for a stage that cannot stand here. With `key`, the reason follows that key's name."""
        return PlanError(reason).at(stage=self.label, key=key)

    def check_unconditional(self) -> None:
        if self.conditions:
            raise self.refusal("it must apply to every sample. Move it out of RandomApply or RandomChoice")

    def rng_key(self, seed: int, epoch: int) -> int:
        return rng_key_of(seed, epoch, self.purpose)

    def active(self, seed: int, epoch: int, positions: Ints) -> np.ndarray:
        """For each position, whether the stage applies to the sample there."""
        active = np.ones(len(positions), bool)
        for purpose, low, high in self.conditions:
            draws = uniforms(rng_key_of(seed, epoch, purpose), positions, 1)[:, 0]
            active &= (low <= draws) & (draws < high)
        return active

    def line_up(self, chunk: Chunk, key: Key, sizes: Ints) -> None:
        """Notes the sizes of a leading image, or compares a mask's with them."""
        assert self.leader is not None
        if key == self.leader:
            chunk.sizes[self.label, key] = sizes.copy()
            return
        wanted = chunk.sizes[self.label, self.leader]
        odd = np.flatnonzero((sizes != wanted).any(1))
        if len(odd):
            raise SchemaError(
                "it is {}x{} but {} is {}x{}, so they cannot move together. Put Resize((height, width)) first".format(
                    *sizes[odd[0]], key_name(self.leader), *wanted[odd[0]]
                )
            )


class Cast(NamedTuple):
    """A conversion in its place in a pipeline."""

    name: str
    affine: Affine
    on_host: bool


class Fill(NamedTuple):
    """A colour to pad or erase with. Only the conversions after the first `casts_before` apply to it."""

    colour: tuple[float, ...] = (0,)
    casts_before: int = 0
    label: str = ""


def names_of(stages: Sequence[Placed[Stage]]) -> list[str]:
    """The names that the plan shows. A "?" marks a stage that applies to only some samples."""
    return [placed.stage.name + "?" * bool(placed.conditions) for placed in stages]
