"""The ways in which tensors travel between ranks, a module for each."""

from collections.abc import Callable, Sequence
from typing import Protocol

from batchwire.collectives.delivery import inline, native, point_to_point
from batchwire.collectives.handshake import Handshake, Rounds
from batchwire.collectives.routes import Move
from batchwire.collectives.shapes import Index


class Delivery(Protocol):
    """The functions of such a module.

    Each takes this rank's tensors from `handshake.call`, and ends with the list of its result's tensors, which have
    memory of their own or of the call's `out`. A rank that receives nothing ignores that list.
    """

    def move(self, handshake: Handshake, plan: Move) -> Rounds:
        """Puts each sender's tensors, or its pieces of them, in their slots on each receiver."""

    def reduce_whole(self, handshake: Handshake, target: int | None) -> Rounds:
        """Combines the ranks' tensors for `target`, or for every rank if that is `None`."""

    def reduce_pieces(self, handshake: Handshake, cuts: Callable[[int], Sequence[Index]], even: bool) -> Rounds:
        """Combines the ranks' tensors, and gives each rank the piece of each leaf that `cuts(rank)[leaf]` selects.

        `even` says that the pieces of each leaf are of one shape, and fill it in rank order.
        """


def delivery_for(handshake: Handshake) -> Delivery:
    """Chooses the way, alike on every rank."""
    if handshake.inline:
        return inline
    return point_to_point if handshake.channel.direct else native
