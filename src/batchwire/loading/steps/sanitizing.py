"""The step of `SanitizeBoundingBoxes`. Each key has one, and that of the boxes decides which items stay."""

import math
from dataclasses import dataclass

import numpy as np

from batchwire.errors import SchemaError
from batchwire.fields.layouts.base import PaddedLayout
from batchwire.fields.table import layout_of
from batchwire.loading.steps.base import Chunk, Placed, names_of
from batchwire.native.refs import RAGGED_REF, Refs, object_refs
from batchwire.schema import Key, Spec, key_name
from batchwire.stages.sanitizing import SanitizeBoundingBoxes


@dataclass(frozen=True)
class Drop:
    """Drops the items of a key whose box is dropped. The step of the key `boxes` itself must run first."""

    key: Key
    boxes: Key
    placed: Placed[SanitizeBoundingBoxes]
    source: Spec
    """What it reads: a padded key, or an array whose first side is to vary from here on."""
    result: Spec
    if_it_fits: bool
    """Whether a value with another number of items than there are boxes stays whole. If not, it is an error."""

    def run(self, chunk: Chunk) -> None:
        layout, refs = layout_of(self.result), chunk.refs[self.key]
        assert isinstance(layout, PaddedLayout)
        if layout_of(self.source).is_fixed:
            table = np.empty(len(refs.table), RAGGED_REF)
            table["address"], table["count"] = refs.table, self.source.dims[0]
            refs = Refs(table, refs.owner)
        verdicts = (*self.boxes, self.placed.label)  # No key can lie under one that holds a value.
        if self.key == self.boxes:
            chunk.refs[verdicts] = object_refs(self._judge(chunk))
        keeps = chunk.refs[verdicts].table.tolist()
        for at, count in enumerate(refs.table["count"].tolist()):
            if count == len(keeps[at]):
                continue
            if not self.if_it_fits:
                raise SchemaError(
                    f"it has {count} items, but {key_name(self.boxes)} has {len(keeps[at])} boxes. "
                    "Name just the keys that have an item for each box in labels="
                )
            keeps[at] = np.ones(count, bool)
        chunk.refs[self.key] = layout.selected(refs, keeps)

    def _judge(self, chunk: Chunk) -> list[np.ndarray]:
        placed, layout, refs = self.placed, layout_of(self.source), chunk.refs[self.key]
        active = placed.active(chunk.seed, chunk.epoch, chunk.positions)
        sizes = chunk.sizes[placed.label, placed.leader] if placed.leader else np.full((len(active), 2), math.inf)
        boxes = (layout.value(refs, at).numpy() for at in range(len(active)))
        return [
            placed.stage.keeps(one, *size) | ~applies for one, size, applies in zip(boxes, sizes, active, strict=True)
        ]

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {names_of([self.placed])[0]}"
