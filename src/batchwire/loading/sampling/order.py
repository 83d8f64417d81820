"""Which row comes at each position of an epoch.

A shuffle is a function of the epoch and the position. It takes no memory and no time to set up, however many
rows there are, and any rank can start anywhere in it. Saved loader state relies on it staying as it is.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import torch

from batchwire.data.dataset import as_rows
from batchwire.data.source import Source
from batchwire.errors import PlanError
from batchwire.loading.sampling.cursor import Place
from batchwire.loading.sampling.protocol import Rows
from batchwire.loading.sampling.readahead import Announcement, Announcer, Parts
from batchwire.loading.sampling.sharding import Schedule
from batchwire.native.jit import Ints, brief_kernel
from batchwire.rng import permuted, rng_key_of, uniform
from batchwire.schema import Key

OrderFunction: TypeAlias = Callable[[int, np.random.Generator], Any]


class Order(ABC):
    """An order of the rows in `indices`, or without those of all the rows of a source."""

    follows_splits = False
    """Whether the row at a position depends on how the epoch is split between ranks."""

    def __init__(self, source_rows: int, seed: int, indices: Ints | None) -> None:
        self.seed, self._indices = seed, indices
        self._length = source_rows if indices is None else len(indices)

    def __len__(self) -> int:
        return self._length

    @abstractmethod
    def rows(self, epoch: int, splits: Sequence[Schedule]) -> Rows:
        """Returns one epoch's order. `splits` says how the epoch has been shared out, and the last one is in force."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Returns a text that tells this order from others, the seed aside. Saved state holds it."""

    def data_fingerprint(self, source: Source) -> str:
        """Returns a text that tells the data which this order goes through from other data. Saved state holds it."""
        return f"{len(source)} rows, {source.fingerprint()}"

    def epoch_fingerprint(self, rows: Rows) -> str | None:
        """Returns a text that tells one epoch's rows from others, if they do not follow from `fingerprint`."""
        return None

    def read_ahead(
        self, source: Source, window_bytes: int, start: Place, splits: Sequence[Schedule]
    ) -> Iterable[Announcement] | None:
        """Returns what to announce to the source from `start` on, or None if the rows are scattered."""
        return None

    def announcers(
        self, source: Source, keys: Iterable[Key], window_bytes: int, start: Place, splits: Sequence[Schedule]
    ) -> list[Announcer]:
        """Returns an announcer for each source that a loop from `start` on reads."""
        return [Announcer(source, keys, self.read_ahead(source, window_bytes, start, splits), window_bytes)]

    def progress(self, place: Place, schedule: Schedule) -> dict[str, Any]:
        """Returns the order's own entries in a saved state, if it carries something from one epoch to the next."""
        return {}

    def known_to(self, state: Mapping[str, Any]) -> Self:
        """Returns the part of this order whose fingerprints a saved state must have. The rest has been added since."""
        return self

    def resume(self, state: Mapping[str, Any], place: Place) -> Place:
        """Takes those entries back, and returns the place to go on from."""
        return place

    def _rng_key(self, epoch: int) -> int:
        return rng_key_of(self.seed, epoch, "order")

    def _indexed(self, items: Ints) -> Ints:
        return items if self._indices is None else self._indices[items]

    def _with_indices(self, name: str) -> str:
        return name if self._indices is None else f"{name}, indices {_digest(self._indices)}"


class PlainOrder(Order):
    """Every epoch has the rows as they are listed."""

    def rows(self, epoch: int, splits: Sequence[Schedule]) -> Rows:
        return self._indexed

    def fingerprint(self) -> str:
        return self._with_indices("sequential")

    def read_ahead(
        self, source: Source, window_bytes: int, start: Place, splits: Sequence[Schedule]
    ) -> Iterable[Announcement] | None:
        if self._indices is not None and (self._indices[1:] < self._indices[:-1]).any():
            return None
        parts = Parts.of(source, self._indices, window_bytes)
        return () if parts is None else parts.in_order(start.position)  # The system reads ahead in a file by itself.


class ShuffledOrder(Order):
    """Every epoch is a new permutation."""

    def rows(self, epoch: int, splits: Sequence[Schedule]) -> Rows:
        rng_key = self._rng_key(epoch)
        return lambda positions: self._indexed(permuted(rng_key, positions, self._length))

    def fingerprint(self) -> str:
        return self._with_indices("shuffled")


class WeightedOrder(Order):
    """Every position is an independent draw, with replacement."""

    def __init__(self, source_rows: int, seed: int, indices: Ints | None, weights: Any) -> None:
        super().__init__(source_rows, seed, indices)
        self._cumulative = _cumulative(weights, self._length)

    def rows(self, epoch: int, splits: Sequence[Schedule]) -> Rows:
        rng_key = self._rng_key(epoch)
        return lambda positions: self._indexed(_weighted(rng_key, positions, self._cumulative))

    def fingerprint(self) -> str:
        return self._with_indices(f"weights {_digest(self._cumulative)}")


class FunctionOrder(Order):
    """The user's function lists each epoch's rows. Its epoch 0 fixes the length, and identifies the function."""

    def __init__(self, source_rows: int, seed: int, function: OrderFunction) -> None:
        super().__init__(source_rows, seed, None)
        self._function, self._source_rows = function, source_rows
        first_epoch = self._listed(0)
        self._length, self._digest = len(first_epoch), _digest(first_epoch)

    def rows(self, epoch: int, splits: Sequence[Schedule]) -> Rows:
        listed = self._listed(epoch)
        if len(listed) != self._length:
            raise PlanError(
                f"order gave {len(listed)} rows for epoch {epoch}, but {self._length} for epoch 0. Keep it constant"
            )
        return lambda positions: listed[positions]

    def fingerprint(self) -> str:
        return f"function {self._digest}"

    def epoch_fingerprint(self, rows: Rows) -> str:
        return _digest(rows(np.arange(len(self))))

    def _listed(self, epoch: int) -> Ints:
        given = self._function(epoch, np.random.default_rng(self._rng_key(epoch)))
        return checked_rows(f"order, for epoch {epoch}", given, self._source_rows)


def _digest(table: Any) -> str:
    return hashlib.sha256(table.data).hexdigest()[:16]


def checked_rows(name: str, given: Any, rows: int) -> Ints:
    """Returns the argument `name` as a flat array of row numbers, each of which is under `rows`."""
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
    bad = np.flatnonzero(~np.isfinite(values) | (values < 0))
    if len(bad):
        raise PlanError(f"weights[{bad[0]}] is {values[bad[0]]}. Weights must be finite and not negative")
    if not values.any():
        raise PlanError("weights are all 0, so no row can be drawn")
    totals = np.cumsum(values / values.max())
    return totals / totals[-1]  # type: ignore[no-any-return]


@brief_kernel
def _weighted(rng_key: int, positions: Ints, cumulative: np.ndarray) -> Ints:
    chosen = np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        draw, begin, end = uniform(rng_key, positions[i], 0), 0, len(cumulative) - 1
        while begin < end:
            middle = (begin + end) // 2
            if cumulative[middle] > draw:
                end = middle
            else:
                begin = middle + 1
        chosen[i] = begin
    return chosen
