"""Keys that have no place in a batch until it is whole: ragged ones, boxes, and Python values."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from batchwire.data import costs
from batchwire.dtypes import to_numpy, to_torch
from batchwire.native.jit import Bytes, Records, kernel
from batchwire.native.memory import array_at, copy_bytes
from batchwire.schema import Spec


class Objects:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def weight(self, table: np.ndarray, part: Any) -> int:
        """The bytes of a part, which was made from this table."""
        return costs.weight(table, self._spec)

    def part(self, table: np.ndarray) -> Any:
        """The values of some rows. A worker makes this while their refs are still valid."""
        return table.tolist()

    def joined(self, parts: Sequence[Any]) -> Any:
        return list(itertools.chain.from_iterable(parts))


class Padded(Objects):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._blank = to_numpy(torch.tensor([spec.pad_value], dtype=spec.dtype, device="cpu"))

    def weight(self, table: Records, part: np.ndarray) -> int:
        return part.nbytes

    def part(self, table: Records) -> np.ndarray:
        out = self._room(len(table), int(table["count"].max()))
        _pad(table, self._spec.nbytes, self._blank.view(np.uint8), out.reshape(-1).view(np.uint8))
        return out

    def joined(self, parts: Sequence[np.ndarray]) -> torch.Tensor:
        if len(parts) == 1:
            return to_torch(parts[0], self._spec.dtype)
        whole, at = self._room(sum(map(len, parts)), max((part.shape[1] for part in parts), default=0)), 0
        for part in parts:
            rows = whole[at : (at := at + len(part))]
            rows[:, : part.shape[1]], rows[:, part.shape[1] :] = part, self._blank
        return to_torch(whole, self._spec.dtype)

    def _room(self, rows: int, longest: int) -> np.ndarray:
        return np.empty((rows, self._spec.pad_to or longest, *self._spec.dims), self._blank.dtype)


@kernel
def _pad(refs: Records, item_bytes: int, blank: Bytes, out: Bytes) -> None:
    stride = len(out) // len(refs)
    for i in range(len(refs)):
        row, used = out[i * stride : (i + 1) * stride], refs[i]["count"] * item_bytes
        copy_bytes(row, array_at(refs[i]["address"], used, np.uint8))
        rest, filled = row[used:], len(blank)
        copy_bytes(rest, blank)
        while filled < len(rest):
            copy_bytes(rest[filled:], rest[:filled])
            filled *= 2
