"""The ranks of one write.

They talk through the group's store and not through collectives, which would time out while a slow rank still packs, and
would tell nobody that a rank has failed until all have finished. Rank 0 listens to all, and the others to rank 0.
"""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from tensordict import TensorDict

from batchwire.collectives import td_all_gather
from batchwire.collectives.channel import Channel, GroupLike
from batchwire.errors import BatchwireError, FormatError, MismatchError, SchemaError

SILENCE_SECONDS = 60.0
"""A rank that gives no sign of life for this long is taken for dead."""
_PULSE_SECONDS = 0.5
_LINGER_SECONDS = 2.0
_RELAYED = {kind.__name__: kind for kind in (SchemaError, FormatError, MismatchError, FileExistsError)}


class Team:
    """One process, alone."""

    rank, size = 0, 1
    stopped = False
    """Whether the error that is being raised is news of another rank."""

    def name(self, rank: int) -> str:
        return f"rank {rank}"

    def decide(self, value: Any, choose: Callable[[list[Any]], Any]) -> Any:
        """Once every rank has called this, what `choose` makes of their values on rank 0. Both travel as JSON."""
        return choose([value])

    def watch(self) -> None:
        """Raises if another rank has failed. It is cheap enough to call often."""


@contextlib.contextmanager
def team_of(group: GroupLike) -> Iterator[Team]:
    """An exception that leaves the block on one rank stops the others."""
    if group is None or (channel := Channel.of(group)).size == 1:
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
        self._store = channel.group.get_group_store()
        # A store can outlive a restart, so the keys of each write get a name that was never used.
        own = TensorDict({"token": torch.tensor(secrets.randbits(63), device="cpu")}, [])
        self._prefix = f"batchwire/write/{int(td_all_gather(own, group=channel.group)['token'][0]):x}"
        self._step, self._watched = 0, time.monotonic()
        self._heard = dict.fromkeys([0] if self.rank else range(1, self.size), (0, self._watched))

    def name(self, rank: int) -> str:
        return f"rank {self._global[rank]}"

    def decide(self, value: Any, choose: Callable[[list[Any]], Any]) -> Any:
        self._step += 1
        keys = [f"{self._prefix}/{self._step}/{rank}" for rank in range(self.size)]  # Rank 0's is the answer.
        if self.rank:
            self._post(keys[self.rank], value)
            return self._await(keys[:1])[0]
        answer = choose([value, *self._await(keys[1:])])
        self._post(keys[0], answer)
        with contextlib.suppress(RuntimeError):
            for key in keys[1:]:
                self._store.delete_key(key)
        return answer

    def watch(self) -> None:
        if time.monotonic() - self._watched < _PULSE_SECONDS:
            return
        self._watched = time.monotonic()
        with self._talking():
            news = self._store.get(f"{self._prefix}/failed") if self._store.check([f"{self._prefix}/failed"]) else None
            pulses = {rank: self._store.add(f"{self._prefix}/pulse/{rank}", 0) for rank in self._overdue()}
        if news is not None:
            self._stop(*json.loads(news))
        for rank, pulse in pulses.items():
            if pulse != self._heard[rank][0]:
                self._heard[rank] = pulse, time.monotonic()
            elif self._watched - self._heard[rank][1] > SILENCE_SECONDS:
                message = f"{self.name(rank)} gave no sign of life for {SILENCE_SECONDS:g} s, so the write was given up"
                self._tell("BatchwireError", message)
                self._stop("BatchwireError", message)

    def beat(self, done: threading.Event) -> None:
        with contextlib.suppress(RuntimeError):  # The store is gone, as the calling thread will find.
            while not done.wait(_PULSE_SECONDS):
                self._store.add(f"{self._prefix}/pulse/{self.rank}", 1)

    def announce(self, error: BaseException) -> None:
        if not self.stopped:
            kind = type(error).__name__
            self._tell(kind, f"{self.name(self.rank)} failed, so the write was given up. {kind}: {error}")

    def leave(self) -> None:
        """The store may live in rank 0's process, which should not end before the others have heard the outcome."""
        deadline = time.monotonic() + _LINGER_SECONDS
        with contextlib.suppress(RuntimeError):
            left = self._store.add(f"{self._prefix}/left", 1)
            while self.rank == 0 and left < self.size and time.monotonic() < deadline:
                time.sleep(0.01)
                left = self._store.add(f"{self._prefix}/left", 0)

    def _overdue(self) -> list[int]:
        return [rank for rank, (_, when) in self._heard.items() if self._watched - when > SILENCE_SECONDS / 10]

    def _tell(self, kind: str, message: str) -> None:
        with contextlib.suppress(RuntimeError):  # The first failure is the one that is told.
            self._store.compare_set(f"{self._prefix}/failed", "", json.dumps([kind, message[:10_000]]))

    def _stop(self, kind: str, message: str) -> NoReturn:
        self.stopped = True
        raise _RELAYED.get(kind, BatchwireError)(message)

    def _post(self, key: str, value: Any) -> None:
        with self._talking():
            self._store.set(key, json.dumps(value))

    def _await(self, keys: list[str]) -> list[Any]:
        pause = 0.001
        while True:
            with self._talking():  # A blocking `get` would hold up the pulse, which shares the connection.
                if self._store.check(keys):
                    return [json.loads(self._store.get(key)) for key in keys]
            self.watch()
            time.sleep(pause := min(2 * pause, _PULSE_SECONDS / 2))

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._stop("BatchwireError", f"contact with the other ranks was lost, so the write was given up: {error}")
