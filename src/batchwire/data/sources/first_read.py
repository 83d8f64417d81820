"""Undoes, for worker processes, what reading a sample has done to a user's dataset.

A dataset that was written for `DataLoader` opens its files and connections at the first `__getitem__`, so that each
worker has its own. We read sample 0 before there are workers, which must neither share nor pickle what that opened.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset

from batchwire.data.samples import parts_of

_MOST_WRAPPERS = 8


class FirstRead:
    """The attributes that our own reads have set, on a dataset and on those inside it."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self._changes: list[tuple[Any, dict[str, Any], dict[str, Any]]] = []  # With the values before and after.

    def __reduce__(self) -> tuple[Any, ...]:
        return FirstRead, (self._dataset,)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        copies = [(holder, dict(vars(holder))) for holder in _holders(self._dataset, _MOST_WRAPPERS)]
        yield
        for holder, before in copies:
            after = {name: value for name, value in vars(holder).items() if before.get(name, self) is not value}
            if after:
                self._changes.append((holder, before, after))

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Puts the earlier values back for a while. An attribute that the user has set since then stays."""
        with contextlib.ExitStack() as restore:
            for holder, before, after in reversed(self._changes):
                attributes = vars(holder)
                ours = {name: value for name, value in after.items() if attributes.get(name, self) is value}
                restore.callback(attributes.update, ours)
                for name in ours:
                    del attributes[name]
                attributes.update({name: before[name] for name in ours if name in before})
            yield


def _holders(dataset: object, depth: int) -> Iterator[Any]:
    if depth and hasattr(dataset, "__dict__"):
        yield dataset
        for inner in parts_of(dataset) or [held for held in vars(dataset).values() if isinstance(held, Dataset)]:
            yield from _holders(inner, depth - 1)
