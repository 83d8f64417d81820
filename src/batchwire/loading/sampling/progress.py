"""How far each source of a mixture has got, at any place in any epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from batchwire.data.views.interleaving import MOST_PLACES, Interleaving
from batchwire.errors import FormatError
from batchwire.loading.sampling.cursor import Place
from batchwire.loading.sampling.sharding import MOST_RANKS, Schedule
from batchwire.native.jit import Ints
from batchwire.schema import quote


class Progress(NamedTuple):
    """What the sources had given at one place: the start of the run, or that of a saved state."""

    place: Place
    given: list[int]
    """How much each source had given, over all its passes."""
    splits: list[list[list[int]]]
    """For a source that ranks read apart, each item of its pass from which on another number of them has shared it."""

    @classmethod
    def none(cls, sources: int) -> Self:
        return cls(Place(0, 0), [0] * sources, [[] for _ in range(sources)])

    @classmethod
    def of_state(cls, entries: Any, place: Place, sizes: Mapping[str, int]) -> Self:
        """Reads the `"sources"` of a saved state. One that it does not list is new, and has given nothing."""
        given, splits = [], []
        for name, size in sizes.items():
            match entries.get(name, {"given": 0, "splits": []}) if isinstance(entries, Mapping) else None:
                case {"given": int(count), "splits": [*pairs]} if 0 <= count < MOST_PLACES and _lead_to(
                    pairs, count % size
                ):
                    given.append(count)
                    splits.append(list(map(list, pairs)))
                case _:
                    raise FormatError(f"the loader state is damaged: it does not say where source {quote(name)} was")
        return cls(place, given, splits)

    def total_at(self, place: Place, schedule: Schedule) -> int:
        """Returns how much all sources have given by a later place. What `drop_last` drops begins the next epoch."""
        rest = _end(replace(schedule, start=self.place.position))
        if place.epoch == self.place.epoch:
            return sum(self.given) + min(place.position, rest) - self.place.position
        whole = _end(replace(schedule, start=0))
        between = (place.epoch - self.place.epoch - 1) * whole
        return sum(self.given) + rest - self.place.position + between + min(place.position, whole)


def _end(schedule: Schedule) -> int:
    return min(schedule.start + len(schedule) * schedule.step_size, schedule.length)


def _lead_to(splits: Sequence[Any], item: int) -> bool:
    for split in reversed(splits):
        match split:
            case [int(start), int(ranks)] if 0 <= start < item and 0 < ranks <= MOST_RANKS:
                item = start
            case _:
                return False
    return not (splits and item)


class Turns:
    """The draws of a mixture from some progress on. They are numbered over all sources, and within each.

    Each turn of the interleaving is `width` draws from one source: one for each rank, where ranks read apart.
    """

    def __init__(self, interleaving: Interleaving, progress: Progress, width: int) -> None:
        self._interleaving, self._width = interleaving, width
        self._lead = np.array(progress.given, np.int64) - self._counts(sum(progress.given))
        """How far each source is ahead of where these weights would have brought it."""

    def _counts(self, total: int) -> Ints:
        turns, over = divmod(total, self._width)
        return (self._width - over) * self._interleaving.counts(turns) + over * self._interleaving.counts(turns + 1)

    def given(self, total: int) -> Ints:
        """Returns how many of the first draws each source has given."""
        return self._lead + self._counts(total)

    def draws(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Returns the source of each of these draws, and its number within that source."""
        places, within = np.divmod(numbers, self._width)
        sources, turns = self._interleaving.turns_at(places)
        return sources, self._lead[sources] + turns * self._width + within

    def number_of(self, source: int, draw: int) -> int:
        """The inverse of `draws`."""
        turn, within = divmod(draw - int(self._lead[source]), self._width)
        return int(self._interleaving.places_of(np.array([source]), np.array([turn]))[0]) * self._width + within
