"""Notices ranks that would shard different epochs or different data.

It works through the process group's store. A collective would hang when only some ranks loop, so every wait
here ends by itself. Loaders are matched across ranks by the order in which they first loop, and loops by
their number. A store that has gone, because its rank finished first, ends the checks.
"""

import contextlib
import json
import time
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from batchwire.errors import MismatchError
from batchwire.loading.cursor import Place

PATIENCE = 5.0
"""Seconds that a loop waits at its start for the other ranks, so that all of them see an error."""
STALL = 30.0
"""Seconds that a rank may stand still a whole loop behind, before it is taken to have skipped that loop."""
_EAGER_STEPS, _INTERVAL = 8, 0.5

_ADVICE = (
    "Every rank must build a sharded loader alike, and loop over it. To look at a batch on one rank, use "
    "loader.peek(); to load on some ranks only, or other data on each, pass shard=None; to leave loops at different "
    "steps, call loader.set_epoch before each"
)


class Agreement:
    """One rank's side, for one loader."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self._rank, self._size = group.rank(), group.size()
        self._store: Any = None
        self._loop = self._steps = 0
        self._start: Place | None = None
        self._position = 0
        self._finished = self._together = self._repeated = False
        self._next_check = 0.0
        with self._while_reachable():
            shared = group.get_group_store()
            number = shared.add(f"batchwire/rank{self._rank}", 1)
            self._store = dist.PrefixStore(f"batchwire/{number}", shared)  # type: ignore[attr-defined]

    def begin(self, start: Place, identity: dict[str, Any], chosen: bool) -> None:
        """Before a loop's first batch. `chosen`: the user set its epoch, so earlier loops do not bear on it."""
        with self._while_reachable():
            if self._store is None:
                return
            counted = self._start is not None and not chosen and not self._repeated
            if counted and not self._finished:
                self._store.compare_set(f"{self._loop}/left", "", json.dumps([self._rank, self._position]))
                if self._count(self._loop, "finished"):
                    self._fail(f"rank {self._rank} left epoch {start.epoch - 1} early, but other ranks did not")
            self._repeated = start == self._start  # It keeps its number, so its counts are no evidence.
            if not self._repeated:
                self._loop, self._together = self._loop + 1, False
                self._compare({**identity, **start._asdict()})
                self._store.add(f"{self._loop}/arrived", 1)
                if counted and self._finished:
                    self._await_stragglers(start)
                self._await_arrivals(PATIENCE)
            self._start, self._position, self._finished, self._steps = start, start.position, False, 0

    def step(self, position: int, last: bool) -> None:
        """Before each batch, which brings all ranks together to `position`."""
        self._position, self._steps = position, self._steps + 1
        if self._store is None or not (last or self._steps <= _EAGER_STEPS or time.monotonic() > self._next_check):
            return
        self._next_check = time.monotonic() + _INTERVAL
        with self._while_reachable():
            self._store.add(f"{self._loop}/{'finished' if last else 'pulse'}", 1)
            self._finished = last
            if self._store.check([f"{self._loop}/left"]):
                rank, left_at = json.loads(self._store.get(f"{self._loop}/left"))
                if position > left_at:
                    self._fail(f"rank {rank} has moved on to the next epoch, but rank {self._rank} has not")
            # A rank that went ahead alone gives the others a moment to object, once they have synchronised.
            self._await_arrivals(PATIENCE / 5 if self._steps == 2 else 0)
            if last and not self._together:
                warnings.warn(
                    f"Rank {self._rank} has read its share of an epoch that other ranks have not begun. {_ADVICE}.",
                    stacklevel=3,
                )

    def _compare(self, own: dict[str, Any]) -> None:
        rank, first = json.loads(self._store.compare_set(f"{self._loop}/claim", "", json.dumps([self._rank, own])))
        for name, value in own.items():
            if first.get(name) != value:
                self._fail(f"the {name} is {first.get(name)!r} on rank {rank} but {value!r} on rank {self._rank}")

    def _await_arrivals(self, seconds: float) -> None:
        for _ in self._polls(seconds):
            self._together = self._together or self._count(self._loop, "arrived") >= self._size
            if self._together:
                return

    def _await_stragglers(self, start: Place) -> None:
        """Ranks that are only slow keep a pulse. One that waits for us in a collective does not."""
        before, pulse = self._loop - 1, None
        while pulse != (pulse := self._count(before, "pulse")):
            for _ in self._polls(STALL):
                if max(self._count(before, "finished"), self._count(self._loop, "arrived")) >= self._size:
                    return
        self._fail(f"rank {self._rank} is starting epoch {start.epoch}, but other ranks have not read the one before")

    def _polls(self, seconds: float) -> Iterator[None]:
        """Yields at least once, and raises any error that another rank has posted."""
        deadline, pause = time.monotonic() + seconds, 1e-4
        while True:
            if self._store.check(["error"]):
                raise MismatchError(self._store.get("error").decode())
            yield
            if time.monotonic() >= deadline:
                return
            time.sleep(pause := min(2 * pause, 0.05))

    def _count(self, loop: int, name: str) -> int:
        return int(self._store.add(f"{loop}/{name}", 0))

    def _fail(self, found: str) -> NoReturn:
        raise MismatchError(self._store.compare_set("error", "", f"Loader: {found}. {_ADVICE}.").decode())

    @contextlib.contextmanager
    def _while_reachable(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError:
            self._store = None
