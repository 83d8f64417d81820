"""The ranks of one write.

They talk through the group's board and not through collectives, which would time out while a slow rank still packs, and
would tell nobody that a rank has failed until all have finished.
"""

import contextlib
import datetime
import itertools
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from tensordict import TensorDict

from batchwire.collectives import td_all_gather
from batchwire.collectives.board import Board, RollCall, polls
from batchwire.collectives.channel import Channel
from batchwire.collectives.groups import GroupLike
from batchwire.errors import BatchwireError, DamagedImageError, FormatError, MismatchError, SchemaError

SILENCE_SECONDS = 60.0
"""A rank whose pulse stops for this long is taken for dead. A thread keeps the pulse, however slow the rank's work."""
_PULSE_SECONDS = 0.5
_LINGER_SECONDS = 2.0
_NO_TIMEOUT = datetime.timedelta(days=365)
_RELAYED = {
    kind.__name__: kind for kind in (SchemaError, FormatError, DamagedImageError, MismatchError, FileExistsError)
}


class Team:
    """The processes of a write. This base class is a team of one, which has nobody to wait for."""

    rank, size = 0, 1
    stopped = False
    """Whether the error that is being raised is news of another rank."""

    def name(self, rank: int) -> str:
        return f"rank {rank}"

    def require_same(self, facts: Mapping[str, Any], fix: str) -> None:
        """Waits for every rank to state its facts, and raises a `MismatchError` that ends in `fix` if they differ."""

    def decide(self, value: Any, choose: Callable[[list[Any]], Any]) -> Any:
        """Waits for every rank's value, and returns what `choose` makes of them on rank 0. All travel as JSON."""
        return choose([value])

    def watch(self) -> None:
        """Raises if another rank has failed. It is cheap enough to call often."""


@contextlib.contextmanager
def team_of(group: GroupLike) -> Iterator[Team]:
    """The team of a group, for the length of the block. An exception that leaves it on one rank stops the others."""
    channel = None if group is None else Channel.of(group)
    if channel is None or channel.size == 1:
        yield Team()
        return
    ranks = _Ranks(channel)
    done = threading.Event()
    pulse = threading.Thread(target=ranks.beat, args=(done,), name="batchwire-pulse", daemon=True)
    pulse.start()
    try:
        yield ranks
    except BaseException as error:
        ranks.announce(error)
        raise
    finally:
        done.set()
        pulse.join()
        ranks.leave()


class _Ranks(Team):
    def __init__(self, channel: Channel) -> None:
        assert channel.group is not None
        self.rank, self.size, self._global = channel.rank, channel.size, channel.ranks
        # gloo can wait for a late rank without limit, since it notices one that has died.
        if "cpu:gloo" in dist.get_backend_config(channel.group):
            channel.group.monitored_barrier(_NO_TIMEOUT)  # type: ignore[attr-defined]
        # A store can outlive a restart, so the keys of each write get a name that was never used.
        tokens = TensorDict({"token": torch.tensor(secrets.randbits(63), device="cpu")}, [])
        token = int(td_all_gather(tokens, group=channel.group)["token"][0])
        self._board = Board(channel.group.get_group_store(), f"batchwire/write/{token:x}")
        self._rounds, self._watched = itertools.count(), time.monotonic()

    def name(self, rank: int) -> str:
        return f"rank {self._global[rank]}"

    def require_same(self, facts: Mapping[str, Any], fix: str) -> None:
        call = RollCall(self._board.under(str(next(self._rounds))), self.size)
        with self._talking():
            call.answer(self._global[self.rank], facts)
        for _ in self._waiting():
            with self._talking():
                tally = call.tally()
            if tally is None:
                return
            if tally.difference is not None:
                raise MismatchError(f"write: {tally.difference}. {fix}")

    def decide(self, value: Any, choose: Callable[[list[Any]], Any]) -> Any:
        board = self._board.under(str(next(self._rounds)))
        if self.rank == 0:
            value = choose([value, *(self._await(board, str(rank)) for rank in range(1, self.size))])
        with self._talking():
            board.post(str(self.rank), [value])  # In a list, since the value may be None.
        if self.rank == 0:
            return value
        answer = self._await(board, "0")
        with contextlib.suppress(RuntimeError):
            board.remove(str(self.rank))
        return answer

    def watch(self) -> None:
        if time.monotonic() - self._watched < _PULSE_SECONDS:
            return
        self._watched = time.monotonic()
        with self._talking():
            news = self._board.read("failure")
        if news is not None:
            self._stop(*news)

    def beat(self, done: threading.Event) -> None:
        """Keeps this rank's pulse and listens to the next rank's.

        Silence is counted in this rank's own beats, so a pause of the whole job or of the store does not count.
        """
        neighbour = (self.rank + 1) % self.size
        heard = silent_beats = 0
        with contextlib.suppress(RuntimeError):  # The store is gone, as the calling thread will find.
            while not done.wait(_PULSE_SECONDS):
                self._board.count(f"pulse{self.rank}")
                pulse = self._board.count(f"pulse{neighbour}", 0)
                heard, silent_beats = pulse, silent_beats + 1 if pulse == heard else 0
                if silent_beats * _PULSE_SECONDS > SILENCE_SECONDS:
                    found = f"{self.name(neighbour)} gave no sign of life for {SILENCE_SECONDS:g} s"
                    self._tell("BatchwireError", f"{found}, so the write was given up")

    def announce(self, error: BaseException) -> None:
        if not self.stopped:
            kind = type(error).__name__
            self._tell(kind, f"{self.name(self.rank)} failed, so the write was given up. {kind}: {error}")

    def leave(self) -> None:
        """The store may live in rank 0's process, which should not end before the others have heard the outcome."""
        with contextlib.suppress(RuntimeError):
            if self._board.count("left") == self.size:
                for name in ("left", "failure", *(f"pulse{rank}" for rank in range(self.size))):
                    self._board.remove(name)
            elif self.rank == 0:
                for _ in polls(_LINGER_SECONDS):
                    if self._board.read("left") is None:
                        break

    def _tell(self, kind: str, message: str) -> None:
        with contextlib.suppress(RuntimeError):  # The first failure is the one that is told.
            self._board.post("failure", [kind, message[:10_000]])

    def _stop(self, kind: str, message: str) -> NoReturn:
        self.stopped = True
        raise _RELAYED.get(kind, BatchwireError)(message)

    def _await(self, board: Board, name: str) -> Any:
        for _ in self._waiting():
            with self._talking():
                posted = board.read(name)
            if posted is not None:
                break
        return posted[0]

    def _waiting(self) -> Iterator[None]:
        """Yields for as long as no rank has failed."""
        for _ in polls(math.inf):
            yield
            self.watch()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._stop("BatchwireError", f"contact with the other ranks was lost, so the write was given up: {error}")
