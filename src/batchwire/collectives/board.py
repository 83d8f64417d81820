"""Notes that ranks leave for each other in their process group's store.

Unlike a collective, nothing here waits for another rank or times out, so a rank may be late by any amount, or never
come. The loader and the writer both use it to find ranks that disagree.
"""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from batchwire.errors import inert

_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.25


class Board:
    """JSON values and counters under one prefix. Each method raises a `RuntimeError` once the store has gone."""

    def __init__(self, store: Any, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def under(self, name: str) -> "Board":
        return Board(self._store, self._key(name))

    def read(self, name: str) -> Any:
        """The value, or `None` if there is none."""
        # The store's `get` would wait for a missing key, and another rank may remove the key after a `check`.
        return self._swap(name, "null", "null")

    def post(self, name: str, value: Any) -> Any:
        """Sets the value unless there is one already, and returns the one that stands."""
        return self._swap(name, "", json.dumps(value))

    def replace(self, name: str, old: Any, new: Any) -> Any:
        """Sets the value to `new` if it still is `old`, and returns the one that stands. A removed value stays so."""
        standing = self._swap(name, json.dumps(old), json.dumps(new))
        return self.read(name) if standing == old else standing  # For a missing key, the store echoes `old`.

    def count(self, name: str, amount: int = 1) -> int:
        """Adds to a counter that starts at 0, and returns its total."""
        return int(self._store.add(self._key(name), amount))

    def remove(self, name: str) -> None:
        self._store.delete_key(self._key(name))

    def _swap(self, name: str, expected: str, desired: str) -> Any:
        return json.loads(self._store.compare_set(self._key(name), expected, desired))

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"


class Tally(NamedTuple):
    """A roll call that some rank has not answered yet, or has answered differently."""

    rank: int
    """The first rank that answered."""
    facts: dict[str, Any]
    """What that rank said, which the others must say too."""
    note: Any = None
    """What that rank added for the others to read."""
    difference: str | None = None
    """The first fact on which another rank differed, as a sentence."""
    lead: int = 0
    """The furthest step that a rank has taken without waiting for the others."""


class RollCall:
    """Every rank states some facts, at a time of its own, and they are compared with those of the first.

    It takes two keys and a few requests from each rank. The last rank that agrees removes the keys.
    """

    def __init__(self, board: Board, size: int) -> None:
        self._board, self._size = board, size

    def answer(self, rank: int, facts: Mapping[str, Any], note: Any = None) -> None:
        """Call it once on each rank. A fact that is `None` on either rank is not compared."""
        facts = json.loads(json.dumps(facts))
        first = Tally(*self._board.post("tally", Tally(rank, dict(facts), note)))
        for name, ours in facts.items():
            theirs = first.facts.get(name)
            if None not in (theirs, ours) and theirs != ours:
                self.dispute(inert(f"the {name} is {theirs!r} on rank {first.rank} but {ours!r} on rank {rank}"))
                return
        if self._board.count("answers") == self._size:
            self._board.remove("answers")
            self._board.remove("tally")

    def tally(self) -> Tally | None:
        """`None` before the first answer, and again once all ranks have answered alike."""
        found = self._board.read("tally")
        return None if found is None else Tally(*found)

    def dispute(self, difference: str) -> None:
        """Records a difference, unless one is known already. The lead cannot grow after that."""
        tally = self.tally()
        while tally is not None and tally.difference is None:
            tally = self._change(tally, difference=difference)

    def go_ahead(self, step: int) -> Tally | None:
        """Raises the lead to `step` unless a difference is known, and returns the tally as it then stands."""
        tally = self.tally()
        while tally is not None and tally.difference is None and tally.lead < step:
            tally = self._change(tally, lead=step)
        return tally

    def _change(self, tally: Tally, **changes: Any) -> Tally | None:
        standing = self._board.replace("tally", list(tally), tally._replace(**changes))
        return None if standing is None else Tally(*standing)


def polls(seconds: float) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses until the time is up."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        yield
