"""The ways in which tensors travel between ranks, a module for each. `handle` chooses one after the handshake."""

from collections.abc import Sequence
from typing import Protocol

from batchwire.collectives.handshake import Handshake, Rounds
from batchwire.collectives.routes import Move
from batchwire.collectives.shapes import Index


class Delivery(Protocol):
    """The functions of such a module.

    Each takes this rank's tensors from `handshake.call`, and ends with the list of its result's tensors, which have
    memory of their own. A rank that receives nothing gets an empty list. Each yields once, as `Rounds` says.
    """

    def move(self, handshake: Handshake, plan: Move) -> Rounds:
        """Puts each sender's tensors, or its pieces of them, in their slots on each receiver."""

    def reduce_whole(self, handshake: Handshake, target: int | None) -> Rounds:
        """Combines the ranks' tensors for `target`, or for every rank if that is `None`."""

    def reduce_pieces(self, handshake: Handshake, cuts: Sequence[Sequence[Index]]) -> Rounds:
        """Combines the ranks' tensors, and gives each rank the piece of each leaf that `cuts[rank][leaf]` selects."""
