"""The samples of a replay buffer that are on their way into batches."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from batchwire.data.source import Source
from batchwire.errors import SchemaError
from batchwire.fields.meaning import FRAMES
from batchwire.native.in_place import Strided
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, Schema, Spec


class DrawnSource(Source):
    """Has only the samples that it was given. A plan is made with one that holds a sample from row 0 on."""

    def __init__(self, specs: dict[Key, Spec]) -> None:
        self.specs = specs
        self._samples: dict[int, dict[Key, torch.Tensor]] = {}

    def add(self, first: int, leaves: Mapping[Key, torch.Tensor]) -> None:
        """Takes a sample's leaves as the rows from `first` on."""
        if specs_of(leaves) != self.specs:
            raise SchemaError(
                f"the buffer now gives {Schema(specs_of(leaves))}, but the loader was made for {Schema(self.specs)}. "
                "Make a new loader"
            )
        self._samples = self._samples | {first: {key: leaf.contiguous() for key, leaf in leaves.items()}}

    def remove(self, first: int) -> None:
        self._samples = {other: leaves for other, leaves in self._samples.items() if other != first}

    def __len__(self) -> int:
        return sum(len(next(iter(leaves.values()))) for leaves in self._samples.values())

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        """The rows are all of one sample."""
        samples = self._samples  # That dict is replaced and never changed, so any thread may read it.
        row = int(rows[0])
        first = max(first for first in samples if first <= row)
        leaves, places = samples[first], rows - first
        return {key: Strided.of_tensor(leaves[key]).refs(places, leaves[key]) for key in keys}

    def identity(self) -> bytes:
        return b"replay"

    def name(self, row: int) -> str:
        return f"the transition at position {row}"


def specs_of(leaves: Mapping[Key, torch.Tensor]) -> dict[Key, Spec]:
    """The specs of a sample's transitions. A buffer has no fields, so any uint8 array may be frames."""
    specs = {key: Spec("array", leaf.dtype, tuple(leaf.shape[1:])) for key, leaf in leaves.items()}
    return {key: replace(spec, meaning=FRAMES) if spec.dtype == torch.uint8 else spec for key, spec in specs.items()}
