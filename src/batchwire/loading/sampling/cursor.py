"""Where a loader is, and where its next loop starts."""

import enum
import operator
from typing import NamedTuple


class Place(NamedTuple):
    epoch: int
    position: int
    """How much of the epoch all ranks together have delivered."""


class _Start(enum.Enum):
    """Where the next loop starts."""

    NEXT_EPOCH = enum.auto()
    """A loop has begun, so the next one takes the following epoch, however far this one gets."""
    PLACE = enum.auto()
    """The loader is new or has loaded a state. It goes on from there, unless a framework hints at a later epoch."""
    CHOSEN_PLACE = enum.auto()
    """The user has called `set_epoch`, which no hint overrides."""


class Cursor:
    """Follows the loops over a loader, and the calls that move it between them."""

    def __init__(self) -> None:
        self.place = Place(0, 0)
        self._start = _Start.PLACE
        self.hinted_epoch = 0
        """The epoch that a framework expects of the next loop."""
        self._takes_hints = True

    @property
    def is_placed(self) -> bool:
        """Whether the next loop's start was set, rather than being the epoch after the last loop's."""
        return self._start is not _Start.NEXT_EPOCH

    def upcoming(self, epoch_is_over: bool) -> Place:
        """Returns where the next loop would start. `epoch_is_over` says that no step is left after `place`.

        A chosen epoch stays even then. The user will choose the following one next, and would get that twice.
        """
        if self._start is _Start.CHOSEN_PLACE:
            return self.place
        place = self.place if self.is_placed and not epoch_is_over else Place(self.place.epoch + 1, 0)
        return Place(self.hinted_epoch, 0) if self.hinted_epoch > place.epoch else place

    def begin(self, start: Place) -> None:
        """Moves to the start of a loop."""
        self.place, self._start, self.hinted_epoch = start, _Start.NEXT_EPOCH, 0

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop this epoch. A state that was just loaded keeps its position in its own epoch."""
        if operator.index(epoch) < 0:
            raise ValueError(f"epoch must be 0 or more, not {epoch}")
        stays = self.is_placed and epoch == self.place.epoch
        self._move(self.place if stays else Place(int(epoch), 0), _Start.CHOSEN_PLACE)

    def resume(self, place: Place) -> None:
        """Makes the next loop start at a saved place."""
        stays_chosen = self._start is _Start.CHOSEN_PLACE and place.epoch == self.place.epoch
        self._move(place, _Start.CHOSEN_PLACE if stays_chosen else _Start.PLACE)
        self.hinted_epoch = 0

    def _move(self, place: Place, start: _Start) -> None:
        if not self.is_placed:  # A loader that has run may be going back, which a framework's count does not follow.
            self._takes_hints = False
        self.place, self._start = place, start

    def hint_epoch(self, epoch: int) -> None:
        """Takes a framework's epoch, which counts only if it is ahead: Fabric counts from 0 again after a resume."""
        self.hinted_epoch = operator.index(epoch) if self._takes_hints else 0
