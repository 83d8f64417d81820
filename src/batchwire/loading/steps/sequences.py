"""Steps on the ragged keys of a finished batch, which come padded at their ends and with their lengths."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase

from batchwire.errors import SchemaError
from batchwire.loading.steps.batch import BatchSeed
from batchwire.schema import Key, key_name, key_names, length_key
from batchwire.stages.sequences import PadSequences

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""Items move as these, by their size, since torch cannot gather every dtype."""


@dataclass(frozen=True)
class Repad:
    """Runs `PadSequences`. It goes by shapes and never reads a length, so it does not wait for a device."""

    stage: PadSequences
    values: Mapping[Key, float]
    """What each key is padded with."""
    masks: Mapping[Key, Key]
    """The key that each new mask is of."""

    def run(self, batch: TensorDictBase, seed: BatchSeed) -> TensorDictBase:
        for key, value in self.values.items():
            leaf, lengths = batch.get(key), batch.get(length_key(key))[:, None]
            width = leaf.shape[1] + -leaf.shape[1] % self.stage.multiple
            places = torch.arange(width, device=leaf.device).expand(len(leaf), width)
            items = places - (width - lengths) if self.stage.side == "left" else places
            is_item = (items >= 0) & (items < lengths)
            batch.set(key, _placed(leaf, items * is_item, is_item, value))
            for mask in (mask for mask, masked in self.masks.items() if masked == key):
                batch.set(mask, is_item.long())
            if not self.stage.keeps_lengths:
                batch.del_(length_key(key))
        return batch

    def __str__(self) -> str:
        return f"{key_names(self.values)}: {self.stage.name}"


def _placed(leaf: torch.Tensor, items: torch.Tensor, is_item: torch.Tensor, value: float) -> torch.Tensor:
    """Returns each row's `items` where `is_item`, and `value` elsewhere."""
    signed, spread = _SIGNED[leaf.itemsize], (*items.shape, *[1] * (leaf.ndim - 2))
    blank = torch.tensor([value], dtype=leaf.dtype, device="cpu").view(signed).item()
    taken = leaf.view(signed).gather(1, items.view(spread).expand(*items.shape, *leaf.shape[2:]))
    return taken.masked_fill_(~is_item.view(spread), blank).view(leaf.dtype)


@dataclass(frozen=True)
class CheckBudget:
    """Holds `max_tokens` where rows turn out longer than they were when their batches were formed."""

    max_tokens: int
    multiples: Mapping[Key, int]
    """What each key's length is going to be rounded up to."""

    def run(self, batch: TensorDictBase, seed: BatchSeed) -> TensorDictBase:
        for key, multiple in self.multiples.items():
            rows, longest = batch.get(key).shape[:2]
            width = longest + -longest % multiple
            if rows * width > self.max_tokens:
                raise SchemaError(
                    f"{key_name(key)} has {rows} rows of {width}, which is over the budget. Batches were formed from "
                    "the lengths in the data when the loader was built, so change those before that, and not in a stage"
                )
        return batch

    def __str__(self) -> str:
        return f"max_tokens={self.max_tokens}"
