"""The step that cuts a segment out of each ragged value."""

from dataclasses import dataclass

import numpy as np

from batchwire.fields.layouts.ragged import RaggedLayout
from batchwire.fields.table import layout_of
from batchwire.loading.steps.base import Chunk, Placed, misfit
from batchwire.schema import Key, Spec, key_name
from batchwire.stages.segments import Segmenting


@dataclass(frozen=True)
class Cut:
    """Narrows each ref to its segment, and touches no value."""

    key: Key
    placed: Placed[Segmenting]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        refs, placed, layout = chunk.refs[self.key], self.placed, layout_of(self.result)
        assert isinstance(layout, RaggedLayout)
        counts = refs.table["count"]
        self._line_up(chunk, counts)
        spare = np.maximum(counts - self.result.pad_to, 0)
        starts = placed.stage.starts(spare, placed.rng_key(chunk.seed, chunk.epoch), chunk.positions)
        chunk.refs[self.key] = layout.narrowed(refs, starts, counts - spare)

    def _line_up(self, chunk: Chunk, counts: np.ndarray) -> None:
        """Notes the lengths of the first key that the stage cuts, or compares a later key's with them."""
        label = self.placed.label
        first = next((key for stage, key in chunk.sizes if stage == label), self.key)
        wanted = chunk.sizes.setdefault((label, first), counts)
        odd = np.flatnonzero(counts != wanted)
        if len(odd):
            raise misfit(
                self.key,
                f"has {counts[odd[0]]} items but {key_name(first)} has {wanted[odd[0]]}, so they cannot be cut at the "
                "same place. Give each a stage of its own, with keys=",
            )

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {self.placed.stage.name}"
