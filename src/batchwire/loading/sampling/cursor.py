"""Where a loader is: its epoch, and how much of that epoch's order all ranks together have delivered."""

import dataclasses
import functools
import operator
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from batchwire.data.source import Source
from batchwire.errors import FormatError, MismatchError, PlanError
from batchwire.loading.sampling.order import Order
from batchwire.loading.sampling.sharding import Schedule, Shard, is_auto, resolve

_VERSION = 1
_MOST_RANKS = 1 << 24


class Place(NamedTuple):
    epoch: int
    position: int


class Cursor:
    replica: Shard | PlanError | None = None
    """What `shard="auto"` stands for under a framework that splits the model, or why that cannot be known."""
    _resumed_global_batch: int | None = None  # That of the state, if the current epoch was resumed midway.

    def __init__(self, source: Source, order: Order, batch_size: int, drop_last: bool, shard: Any) -> None:
        self._source = source
        self.order, self.batch_size, self.drop_last, self.shard = order, batch_size, drop_last, shard
        self.place = Place(0, 0)
        self._splits: list[Schedule] = []  # How the epoch of `place` was split between ranks, on the way there.
        self.chosen = False
        """Whether the user chose the next loop's epoch."""
        self._waiting = True  # Whether the next loop starts at `place`, rather than at the epoch after it.
        self._floor = 0
        self._has_run = self._rewound = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "replica": None}

    @property
    def is_placed(self) -> bool:
        """Whether the next loop's start was set, rather than being the epoch after the last loop's."""
        return self._waiting

    def resolved_shard(self) -> Shard:
        if self.replica is None or not is_auto(self.shard):
            return resolve(self.shard)
        if isinstance(self.replica, PlanError):
            raise self.replica
        return self.replica

    def schedule(self, start: int = 0) -> Schedule:
        return Schedule(len(self.order), start, self.batch_size, self.drop_last, self.resolved_shard())

    def deal(self, start: Place) -> list[Schedule]:
        """Sets the order up for a loop from `start`, and returns the splits that its epoch then has had."""
        splits, now = self._splits_before(start), self.schedule(start.position)
        if splits and _sizes(splits[-1]) == _sizes(now):
            now = dataclasses.replace(now, start=splits.pop().start)
        self.order.splits = splits = [*splits, now]
        return splits

    def _splits_before(self, place: Place) -> list[Schedule]:
        return [split for split in self._splits if split.start < place.position]

    def upcoming(self) -> Place:
        """Where the next loop would start."""
        place = self.place
        if not self._waiting or (place.position and not self.schedule(place.position)):
            place = Place(place.epoch + 1, 0)
        return Place(self._floor, 0) if self._floor > place.epoch and not self.chosen else place

    def begin(self) -> None:
        """Moves to the start of a loop."""
        if not self._waiting:
            resized = self._resumed_global_batch not in (None, self._global_batch())
            if resized and self.place.position < len(self.order):
                warnings.warn(
                    f"Epoch {self.place.epoch} was resumed at another batch size or world size, and left before its "
                    "end. Lightning's Trainer does that unless it has batchwire's ExactResume callback.",
                    stacklevel=3,
                )
            self._resumed_global_batch = None
        self.place, self._waiting, self.chosen, self._floor, self._has_run = self.upcoming(), False, False, 0, True

    def advance(self, place: Place, splits: list[Schedule]) -> None:
        """If several loops are open, the cursor follows the one that delivered last."""
        if not self._waiting:
            self.place, self._splits = place, splits

    def set_epoch(self, epoch: int) -> None:
        if operator.index(epoch) < 0:
            raise ValueError(f"epoch must be 0 or more, not {epoch}")
        if not (self._waiting and epoch == self.place.epoch):
            self.place = Place(int(epoch), 0)
        self._waiting = self.chosen = True
        self._rewound = self._has_run

    def hint_epoch(self, epoch: int) -> None:
        """A framework's epoch is a floor, not an order: Fabric counts from 0 again after a resume.

        Once a loader that has run is given an epoch or state, Fabric's count may be ahead of it, and is ignored.
        """
        self._floor = 0 if self._rewound else operator.index(epoch)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What must be the same for a position to mean the same samples."""
        dataset = f"{len(self._source)} rows, {self._source.fingerprint()}"
        return {"dataset": dataset, "order": self.order.fingerprint(), "seed": self.order.seed}

    def _global_batch(self) -> int:
        return self.batch_size * self.resolved_shard().world_size

    def state_dict(self) -> dict[str, Any]:
        finished = self.place.position == len(self.order) > 0
        place = self.upcoming() if finished or (self._waiting and self._floor) else self.place
        state = {"version": _VERSION, **self.identity, **place._asdict(), "global_batch": self._global_batch()}
        return state | self.history(place)

    def history(self, place: Place) -> dict[str, Any]:
        """What else fixes the samples that are left at `place`."""
        splits = [[split.start, *_sizes(split)] for split in self._splits_before(place)]
        return {"splits": splits} if self.order.follows_splits else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or "version" not in state:
            raise FormatError("this is not a loader's state. Pass what loader.state_dict() returned")
        if state["version"] != _VERSION:
            raise FormatError(
                f"loader state of version {state['version']!r} is not one that this release reads ({_VERSION}). "
                "Upgrade batchwire"
            )
        if missing := [name for name in (*self.identity, *Place._fields, "global_batch") if name not in state]:
            raise FormatError(f"the loader state is damaged: it lacks {missing[0]!r}")
        for name, own in self.identity.items():
            if state[name] != own:
                raise MismatchError(
                    f"the state is from another {name}: {state[name]!r}, where this loader has {own!r}. "
                    "Build the loader as it was, or start a new epoch with set_epoch instead"
                )
        place = Place(state["epoch"], state["position"])
        if not all(type(count) is int and count >= 0 for count in place) or place.position > len(self.order):
            raise FormatError(f"the loader state is damaged: no epoch has {place}")
        self._splits = _loaded_splits(state.get("splits"), len(self.order), place) if self.order.follows_splits else []
        self.chosen = self.chosen and self._waiting and place.epoch == self.place.epoch
        self.place, self._waiting, self._floor, self._rewound = place, True, 0, self._has_run
        self._resumed_global_batch = state["global_batch"] if place.position else None


def _sizes(split: Schedule) -> tuple[int, int, bool]:
    return split.shard.world_size, split.batch_size, split.drop_last


def _loaded_splits(entries: Any, length: int, place: Place) -> list[Schedule]:
    damaged = FormatError(f"the loader state is damaged: the splits {repr(entries)[:80]} do not lead to {place}")
    if not isinstance(entries, list | tuple):
        raise damaged
    splits, position = [], place.position
    for entry in reversed(entries):
        match entry:
            case [int(start), int(world_size), int(batch_size), bool(drop_last)] if (
                start >= 0 and 0 < world_size <= _MOST_RANKS and batch_size > 0
            ):
                splits.append(Schedule(length, start, batch_size, drop_last, Shard(0, world_size)))
            case _:
                raise damaged
        if start >= position or not splits[-1].stops_at(position):
            raise damaged
        position = start
    if position:
        raise damaged
    return splits[::-1]
