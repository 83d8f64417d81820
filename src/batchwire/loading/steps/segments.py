"""Steps that cut ragged values, and decode what is left of sound."""

from dataclasses import dataclass

import numpy as np

from batchwire.fields.layouts.sound import SoundLayout
from batchwire.loading.steps.base import Chunk, Placed, misfit
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec, key_name
from batchwire.stages.segments import Segmenting


@dataclass(frozen=True)
class Cut:
    """Narrows each ref to its segment, and touches no value."""

    key: Key
    placed: Placed[Segmenting]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        refs, placed = chunk.refs[self.key], self.placed
        table = refs.table.copy()
        self._line_up(chunk, refs.table["count"])
        spare = np.maximum(table["count"] - self.result.pad_to, 0)
        starts = placed.stage.starts(spare, placed.rng_key(chunk.seed, chunk.epoch), chunk.positions)
        table["count"] -= spare
        if table.dtype == SoundLayout.ref_dtype:
            table["start"] += starts
        else:
            table["address"] += starts * self.result.nbytes
        chunk.refs[self.key] = Refs(table, refs.owner)

    def _line_up(self, chunk: Chunk, counts: np.ndarray) -> None:
        """Refuses lengths that differ from those at which the stage met an earlier key."""
        label = self.placed.label
        other, wanted = next(
            ((key, met) for (stage, key), met in chunk.sizes.items() if stage == label), (self.key, counts)
        )
        chunk.sizes[label, other] = wanted
        for at in np.flatnonzero(counts != wanted)[:1]:
            raise misfit(
                self.key,
                f"has {counts[at]} items but {key_name(other)} has {wanted[at]}, so they cannot be cut at the same "
                "place. Give each a stage of its own, with keys=",
            )

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {self.placed.stage.name}"


@dataclass(frozen=True)
class DecodeSound:
    """Decodes the samples that are left. As a step of its own, it is timed, and its errors name their sample."""

    key: Key
    result: Spec

    def run(self, chunk: Chunk) -> None:
        chunk.refs[self.key] = SoundLayout(self.result).copied(chunk.refs[self.key])

    def __str__(self) -> str:
        return f"{key_name(self.key)}: decode"
