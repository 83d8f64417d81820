"""Which row comes at each position of an epoch.

A shuffle is a function of the epoch and the position. It takes no memory and no time to set up, however many
rows there are, and any rank can start anywhere in it. Saved loader state relies on it staying as it is.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from batchwire.data.dataset import as_rows
from batchwire.data.source import Source
from batchwire.errors import PlanError
from batchwire.loading.sampling.readahead import Parts, Window
from batchwire.loading.sampling.sharding import Schedule
from batchwire.native.jit import Ints, brief_kernel
from batchwire.rng import permuted, rng_key_of, uniform

OrderFunction: TypeAlias = Callable[[int, np.random.Generator], Any]
Rows: TypeAlias = Callable[[Ints], Ints]
"""One epoch's order: maps positions to rows."""


class Order:
    follows_splits = False
    """Whether the row at a position depends on how the epoch is split between ranks."""
    splits: Sequence[Schedule] = ()
    """The splits that the epoch has had, for the next `of`. The last is the one in force."""

    def __init__(
        self, rows: int, shuffle: bool, seed: int, indices: Any, weights: Any, function: OrderFunction | None
    ) -> None:
        if shuffle not in (True, False, None):
            raise PlanError(f'shuffle must be True, False or "quasi", not {shuffle!r}')
        self.seed, self._shuffle, self._rows, self._function = seed, bool(shuffle), rows, function
        self._indices = None if indices is None else checked_rows("indices", indices, rows)
        if function is not None:
            if not callable(function) or shuffle or indices is not None or weights is not None:
                raise PlanError("order must be a function order(epoch, rng), without shuffle, indices or weights")
            self._indices = self._call(function, 0)  # Epoch 0 fixes the length, and identifies the function.
        self._length = rows if self._indices is None else len(self._indices)
        self._cumulative = None if weights is None else _cumulative(weights, self._length)

    def __len__(self) -> int:
        return self._length

    def of(self, epoch: int) -> Rows:
        """A user's function is called here, in the caller's thread. The result serves any thread."""
        table = self._indices
        if self._function is not None:
            table = self._call(self._function, epoch)
            if len(table) != self._length:
                raise PlanError(
                    f"order gave {len(table)} rows for epoch {epoch}, but {self._length} for epoch 0. Keep it constant"
                )
        stream = rng_key_of(self.seed, epoch, "order")

        def rows(positions: Ints) -> Ints:
            if self._cumulative is not None:
                positions = _weighted(stream, positions, self._cumulative)
            elif self._shuffle:
                positions = permuted(stream, positions, self._length)
            return positions if table is None else table[positions]

        return rows

    def windows(self, source: Source, epoch: int, start: int, window_bytes: int) -> Iterable[Window] | None:
        """What to read ahead from position `start` on, or None if the rows are scattered."""
        if self._shuffle or self._cumulative is not None or self._function is not None:
            return None
        if self._indices is not None and (self._indices[1:] < self._indices[:-1]).any():
            return None
        parts = Parts.of(source, self._indices, window_bytes)
        return () if parts is None else parts.in_order(start)  # The system reads ahead in a file by itself.

    def _call(self, function: OrderFunction, epoch: int) -> Ints:
        rng = np.random.default_rng(rng_key_of(self.seed, epoch, "order"))
        return checked_rows(f"order, for epoch {epoch}", function(epoch, rng), self._rows)

    def fingerprint(self) -> str:
        """Tells this order from others, the seed aside."""
        if self._function is not None:
            return f"function {_digest(self._indices)}"
        kind = "shuffled" if self._shuffle else "sequential"
        if self._cumulative is not None:
            kind = f"weights {_digest(self._cumulative)}"
        return kind if self._indices is None else f"{kind}, indices {_digest(self._indices)}"


def _digest(table: Any) -> str:
    return hashlib.sha256(table.data).hexdigest()[:16]


def checked_rows(name: str, given: Any, rows: int) -> Ints:
    try:
        checked = as_rows(given, rows)
    except (TypeError, IndexError, ValueError) as error:
        raise PlanError(f"{name}: {error}") from None
    if checked.ndim != 1:
        raise PlanError(f"{name}: a list of rows is needed, not {given!r}")
    return checked


def _cumulative(weights: Any, length: int) -> np.ndarray:
    if isinstance(weights, torch.Tensor):
        weights = weights.detach().cpu().double().numpy()
    values = np.asarray(weights, np.float64)
    if values.shape != (length,):
        raise PlanError(f"weights has shape {list(values.shape)}, but needs one value for each of {length} rows")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise PlanError(f"weights[{bad[0]}] is {values[bad[0]]}. Weights must be finite and not negative")
    if not values.any():
        raise PlanError("weights are all 0, so no row can be drawn")
    totals = np.cumsum(values / values.max())
    return totals / totals[-1]  # type: ignore[no-any-return]


@brief_kernel
def _weighted(stream: int, positions: Ints, cumulative: np.ndarray) -> Ints:
    chosen = np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        draw, begin, end = uniform(stream, positions[i], 0), 0, len(cumulative) - 1
        while begin < end:
            middle = (begin + end) // 2
            if cumulative[middle] > draw:
                end = middle
            else:
                begin = middle + 1
        chosen[i] = begin
    return chosen
