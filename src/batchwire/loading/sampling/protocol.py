"""All that the engine knows about which samples come next."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from batchwire.data.source import Source
from batchwire.native.jit import Ints
from batchwire.schema import Key

Rows: TypeAlias = Callable[[Ints], Ints]
"""Maps positions in an epoch to rows of the source. Any thread may call it."""


class WorkItem(NamedTuple):
    """One batch of this rank: `size` samples at consecutive positions in the epoch, from `first` on."""

    first: int
    size: int
    delivered: int
    """The position that all ranks together have reached after this step."""


class Work(NamedTuple):
    """The batches to make. A sample's random draws depend only on the seed, the epoch and its position."""

    seed: int
    epoch: int
    rows: Rows
    items: Iterable[WorkItem]
    """They are taken in the caller's thread, ahead of delivery. They may differ in size, and need not end."""
    source: Source | None = None
    """What the rows are read from, if only this loop has them."""
    most_ahead: int | None = None
    """The most batches to make ahead, where waiting makes them stale. A chunk then lies in one batch."""


class Loop(NamedTuple):
    """One loop of the user's over a sampler."""

    work: Work
    running: AbstractContextManager[object]
    """It lasts while batches are made, and ends before the workers are waited for, so that it can wake them."""
    deliver: Callable[[WorkItem], None]
    """It moves the sampler's state past an item, and is called just before the user gets that batch."""
    ends_before: Callable[[WorkItem], bool] | None = None
    """It is asked first, where only a talk with the other ranks shows whether there is another step."""


class Sampler(Protocol):
    """Chooses the samples of each batch, and keeps the state from which a run resumes."""

    largest_batch: int
    """The most samples that a work item can have."""

    def upcoming(self) -> Work:
        """Returns the work of the next loop, without changing the state or asking other ranks."""

    def begin(self, keys: Iterable[Key]) -> Loop:
        """Starts the next loop, which will read these keys of the source."""

    def set_epoch(self, epoch: int) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
