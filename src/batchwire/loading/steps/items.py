"""The step that converts the items of a ragged key."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwire.dtypes import carrier, to_numpy, to_torch
from batchwire.fields.layouts.ragged import RaggedLayout
from batchwire.fields.layouts.sound import SoundLayout
from batchwire.fields.table import layout_of
from batchwire.loading.steps.base import Cast, Chunk
from batchwire.native.in_place import Strided
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec, key_name


@dataclass(frozen=True)
class ConvertItems:
    """Runs conversions before the batch is padded, so that the padding keeps its value."""

    key: Key
    stored: Spec
    casts: Sequence[Cast]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        refs, layout = chunk.refs[self.key], layout_of(self.stored)
        if isinstance(layout, SoundLayout):
            refs = layout.copied(refs)  # Sound has no address until it is decoded.
        table, joined = RaggedLayout(self.stored).copied(refs)
        assert isinstance(joined, np.ndarray)
        items = to_torch(joined.view(carrier(self.stored.dtype)).reshape(-1, *self.stored.dims), self.stored.dtype)
        for cast in self.casts:
            items = cast.affine(items)
        converted, firsts = to_numpy(items), np.cumsum(table["count"]) - table["count"]
        if isinstance(layout, SoundLayout):
            chunk.refs[self.key] = layout.refs_of_values(np.split(converted, firsts[1:]))
        else:
            table["address"] = Strided.of_array(converted, self.result.nbytes).refs(firsts, converted).table
            chunk.refs[self.key] = Refs(table, converted)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {' + '.join(cast.name for cast in self.casts)}"
