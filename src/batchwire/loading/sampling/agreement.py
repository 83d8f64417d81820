"""Finds ranks whose loaders would share out different data, orders or positions.

Each loop answers a roll call on the group's board. Loaders are matched across ranks by the order in which they first
loop, and a loader's loops by their number. The evidence is what ranks do, and in which order, but never how long they
take: a rank that has not answered may only be late.
"""

import contextlib
import hashlib
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch.distributed as dist

from batchwire.collectives.board import Board, RollCall, polls
from batchwire.errors import MismatchError, warn_user
from batchwire.loading.sampling.cursor import Place

PATIENCE = 5.0
"""Seconds that a loop may wait for the other ranks, so that a difference is raised before any batch is delivered."""
_CATCH_UP_STEPS = 32
"""The largest lead at which the ranks ahead may be waiting for this one in a collective."""
_MOST_STEPS_UNCHECKED = 1024
_LAST_STEP = sys.maxsize

_ADVICE = (
    "Give every rank's loader the same data, arguments and state, and loop over it on all of them. To look at a batch "
    "on one rank, use loader.peek(); to load on some ranks only, pass shard=None; to leave loops at different steps, "
    "call loader.set_epoch before each"
)


@dataclass
class _Loop:
    """A loop on this rank, and any that follow it from the very same start, as after a rollback."""

    loader: int
    number: int
    serial: int
    """Orders it among the loops of all loaders."""
    start: Place
    facts: dict[str, Any]
    note: tuple[int, bool] | None
    """The `progress` and `communicated` of the loop before it, unless other ranks may take that one further."""
    calls_at_start: int
    communicated: bool = False
    """Whether this rank made a call on the group between the loop's start and its latest check."""
    progress: int = 0
    """The furthest step so far. Each repeat counts on from `finished_steps`."""
    finished_steps: int = 0
    attempt: int | None = None
    """The attempt in which this rank answered its roll call."""
    call: RollCall | None = None
    """That roll call, until all ranks have agreed."""


class _Ranks:
    """What all loaders know of a process group. It holds no reference to the group, which can then be freed."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        members = dist.get_process_group_ranks(group)
        self.rank, self.size, self.process = dist.get_rank(), len(members), os.getpid()
        # Sibling groups of a mesh can share their keys, and so can a job before and after it changes size.
        name = hashlib.sha256(str(members).encode()).hexdigest()[:12]
        self.board = Board(group.get_group_store(), f"batchwire/{name}")
        self.loaders, self.loops = itertools.count(), itertools.count()
        self.read_alone: dict[int, _Loop] = {}
        """For each thread, the latest loop that it finished before all ranks had begun it."""
        self._joined = self._join()

    def _join(self) -> int:
        """torchrun's store keeps its keys through a restart, so the first rank to notice one begins a new attempt."""
        restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))  # It can differ between nodes.
        standing = self.board.post("attempt", [0, restarts])
        attempt, most_restarts = standing
        if restarts > most_restarts or self.board.count(f"{attempt}/joined/{self.rank}") > 1:
            self.board.replace("attempt", standing, [attempt + 1, max(restarts, most_restarts)])
        return int(attempt)

    def attempt(self) -> int:
        """The number under which the job's keys are kept. A rank that joins later may still raise it."""
        attempt, _ = self.board.read("attempt")
        if attempt != self._joined:
            self.board.count(f"{attempt}/joined/{self.rank}")
            self._joined = attempt
        return self._joined


_RANKS: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Ranks]" = weakref.WeakKeyDictionary()


class Agreement:
    """One rank's side, for one loader."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self._latest: _Loop | None = None
        self._reachable = True
        with self._while_reachable():
            if group not in _RANKS:
                _RANKS[group] = _Ranks(group)
            self._ranks = _RANKS[group]

    def begin(self, start: Place, steps: int, identity: dict[str, Any], chosen: bool) -> Iterator[None]:
        """Begins a loop of `steps` batches, and returns an iterator to advance before each is delivered.

        `chosen` says that the user set the start, so that it does not matter where each rank left the loop before.
        """
        if not self._reachable or self._ranks.process != os.getpid():  # A forked child has its parent's connection.
            return itertools.repeat(None)
        before = self._latest
        if before is not None and before.start == start:
            loop, is_routine = before, True
        else:
            loop = self._latest = self._loop_after(before, start, identity, chosen)
            is_routine = before is not None and before.finished_steps > 0 and start == (before.start.epoch + 1, 0)
        with self._while_reachable():
            for _ in polls(0 if is_routine else PATIENCE):
                if self._check(loop, step=0):
                    break
        return self._stepping(loop, steps)

    def _loop_after(self, before: _Loop | None, start: Place, identity: dict[str, Any], chosen: bool) -> _Loop:
        facts, serial, calls = {**start._asdict(), **identity}, next(self._ranks.loops), _calls_on(self.group)
        if before is None:
            return _Loop(next(self._ranks.loaders), 0, serial, start, facts, None, calls)
        if not chosen:
            facts["epoch before this one"] = "finished" if before.finished_steps else "left early"
        note = (before.progress, before.communicated) if before.finished_steps or not chosen else None
        return _Loop(before.loader, before.number + 1, serial, start, facts, note, calls)

    def _stepping(self, loop: _Loop, steps: int) -> Iterator[None]:
        """All ranks check at the same few steps, so that they raise together and seldom ask the store."""
        earlier_steps = loop.finished_steps
        for step in range(1, steps + 1):
            loop.progress = max(loop.progress, earlier_steps + step)
            if self._reachable and (step == steps or step.bit_count() == 1 or step % _MOST_STEPS_UNCHECKED == 0):
                with self._while_reachable():
                    self._check(loop, _LAST_STEP if step == steps else step)
            if step == steps:
                loop.finished_steps += steps
                if loop.call is not None:
                    self._ranks.read_alone[threading.get_ident()] = loop
            yield

    def _check(self, loop: _Loop, step: int) -> bool:
        """Raises a difference that is known. Returns whether the roll call is over, so that waiting is no use."""
        attempt = self._ranks.attempt()
        board = self._ranks.board.under(f"{attempt}/loader{loop.loader}")
        loop.communicated = _calls_on(self.group) > loop.calls_at_start
        if loop.attempt != attempt:
            loop.attempt, loop.call = attempt, RollCall(board.under(str(loop.number)), self._ranks.size)
            loop.call.answer(self._ranks.rank, loop.facts, loop.note)
        error = board.read("error")
        if error is not None:
            self._fail(error)
        call = (step and self._overtaken(loop, board)) or loop.call
        if call is None:
            return True
        tally = call.go_ahead(step)
        if tally is None:
            loop.call = None
            self._warn_of_a_skipped_loop(loop)
            return True
        if tally.difference is None:
            return False
        error = f"Loader: {tally.difference}. {_ADVICE}."
        if not max(step, 1) <= tally.lead <= _CATCH_UP_STEPS:
            self._fail(board.post("error", error))
        # To raise now would leave the ranks ahead in their collective, where they could never hear why.
        warn_user(f"{error} Other ranks have gone ahead, so all will raise within a few steps.")
        return True

    def _fail(self, error: str) -> NoReturn:
        """A program may mend the difference and loop again, so from here on the loader counts as a new one."""
        self._latest = None
        raise MismatchError(error)

    def _overtaken(self, loop: _Loop, board: Board) -> RollCall | None:
        """The next loop's roll call, if a rank began that loop without doing what this rank has done in this one.

        That is to take a step, or to join a collective: the other rank must then have joined it from the next loop.
        """
        if loop is not self._latest:
            return None
        call = RollCall(board.under(str(loop.number + 1)), self._ranks.size)
        tally = call.tally()
        if tally is None or tally.note is None:
            return None
        progress, communicated = tally.note
        if loop.progress <= progress and (communicated or not loop.communicated):
            return None
        call.dispute(
            f"rank {tally.rank} has moved on to epoch {tally.facts['epoch']}, but rank {self._ranks.rank} goes on with "
            f"epoch {loop.start.epoch}"
        )
        return call

    def _warn_of_a_skipped_loop(self, agreed: _Loop) -> None:
        """All ranks have begun `agreed`, so one that has not begun an earlier loop is not late: it left that out."""
        alone = self._ranks.read_alone.get(threading.get_ident())
        if alone is None or alone.serial > agreed.serial:
            return
        del self._ranks.read_alone[threading.get_ident()]
        tally = None if alone.call is None else alone.call.tally()
        if tally is not None:
            found = f"rank {self._ranks.rank} has read only its share of an epoch that other ranks have left out"
            warn_user(f"Loader: {tally.difference or found}. {_ADVICE}.")

    @contextlib.contextmanager
    def _while_reachable(self) -> Iterator[None]:
        """The store may live in the process of a rank that has finished. The checks then end."""
        try:
            yield
        except dist.DistError:
            self._reachable = False


def _calls_on(group: dist.ProcessGroup) -> int:
    """How many calls this rank has made on the group. gloo counts sends too, so ranks need not have the same count."""
    with contextlib.suppress(AttributeError, RuntimeError):  # It is private, and not every backend keeps it.
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return 0
