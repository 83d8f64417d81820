"""What one process has of a replay buffer: its options, its ring, and the lock on that ring."""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from batchwire.buffers import sampling
from batchwire.buffers.arena import Arena
from batchwire.buffers.columns import END, Columns, Tensors
from batchwire.buffers.compact import pooled_keys
from batchwire.buffers.device_ring import AnyRing, DeviceRing, tensors_of
from batchwire.buffers.draws import Request
from batchwire.buffers.hindsight import Hindsight, check_goals
from batchwire.buffers.priorities import Prioritized, first_priorities
from batchwire.buffers.rate_limit import RateLimit
from batchwire.buffers.ring import Ring
from batchwire.buffers.settings import Settings
from batchwire.buffers.sharing import SharedState
from batchwire.buffers.steps import many_steps
from batchwire.buffers.tensors import as_mask, on_host
from batchwire.errors import PlanError, warn_user
from batchwire.native.jit import Ints
from batchwire.rng import rng_key_of


class Holder:
    """The inside of a `ReplayBuffer`. `ring` is `None` until the first step, and is read or changed under `lock`."""

    def __init__(
        self,
        settings: Settings,
        folder: Path | None,
        limit: RateLimit | None,
        hindsight: Hindsight | None,
        storage_device: torch.device | None,
        shared: bool,
    ) -> None:
        self.settings, self.folder, self.limit = settings, folder, limit
        self.hindsight, self.storage_device = hindsight, storage_device
        self._is_plain = settings.n_step == 1 and hindsight is None
        self.connect(SharedState.create(folder) if shared else None)

    def connect(self, shared: SharedState | None) -> None:
        """Sets all that belongs to this process. The ring of a shared buffer is found when the lock is taken."""
        self.shared, self.forked = shared, False
        # A signal handler may save while its thread holds the lock.
        self.lock: AbstractContextManager[Any] = shared or threading.RLock()
        self._start(None, self.settings.seed)
        if shared:
            shared.tell(self._start)
        _holders.add(self)

    def __getstate__(self) -> dict[str, Any]:
        """Only the holder of a shared buffer is pickled, on its way to another process."""
        return {**vars(self), "ring": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.connect(self.shared)

    def _start(self, ring: AnyRing | None, seed: int) -> None:
        self.ring, self.has_min_size = ring, False
        self.settings.seed, self.rng_key = seed, rng_key_of(seed, 0, "replay")

    def replace_ring(self, make: Callable[[Arena], Ring | None], seed: int) -> None:
        """Takes the ring that `make` builds in a new arena. If that raises, the old ring stays."""
        with self.lock:
            if self.shared:
                self.shared.replace(make, seed)
            else:
                ring = make(Arena(self.folder))
                self._start(DeviceRing.of(ring, self.storage_device) if ring and self.storage_device else ring, seed)

    def current_ring(self) -> AnyRing | None:
        """The ring, for a caller that may not have the lock."""
        if not self.shared:  # No lock, so that `len` does not wait for a save.
            return self.ring
        with self.lock:
            return self.ring

    def _known_ring(self) -> AnyRing | None:
        """The ring, for its schema alone. It waits for the lock only if another process has replaced the ring."""
        return self.current_ring() if self.shared and self.shared.was_replaced else self.ring

    def filled_ring(self) -> AnyRing:
        """The ring, if it holds `min_size` transitions."""
        if not self.ring or not (self.has_min_size or self.stored() >= self.settings.min_size):
            raise PlanError(
                f"the buffer holds {self.stored()} transitions, and sampling needs {self.settings.min_size} "
                "(min_size). Add more first"
            )
        self.has_min_size = True
        return self.ring

    def stored(self) -> int:
        """The number of transitions in store."""
        if self.storage_device:  # Its count may have to be fetched, which must not happen in the middle of an add.
            with self.lock:
                return int(self.ring.stored.sum()) if self.ring else 0
        ring = self.current_ring()
        return int(ring.stored.sum()) if ring else 0

    def prioritized(self) -> Prioritized:
        if self.settings.priority is None:
            raise PlanError("this buffer draws uniformly. Make it with priority=Prioritized()")
        return self.settings.priority

    def note_fork(self) -> None:
        """Runs in a forked child, where no thread is left to release the lock if one held it."""
        if self.shared:
            self.shared.note_fork()
        else:
            self.lock, self.forked = threading.RLock(), True

    def before_changing(self, adds: bool = False) -> None:
        """Warns a forked child once that it changes only its copy, or raises if it would change its parent's files.

        A call that `adds` steps then waits for its turn under `samples_per_insert`.
        """
        if self.forked:
            fix = "Make the buffer with shared=True, or use copy.deepcopy(buffer) here, which is this process's own"
            if self.folder is not None and self.ring:  # An empty buffer has no files yet.
                raise PlanError(
                    f"a forked process cannot change a buffer with path=, whose files are its parent's. {fix}"
                )
            warn_user(f"This process was forked, so it changes a copy of the buffer that no other process sees. {fix}.")
            self.forked = False
        if adds and self.limit:
            self.limit.before_adding(self.current_ring)

    def require_unchanged(self) -> None:
        """Raises if another process has changed the ring's memory in a way that this one cannot follow."""
        if self.ring:
            self.ring.require_unchanged()

    def store_steps(
        self, steps: Any, mask: Any, envs: Ints | None = None, errors: Any = None, cut_first: bool = False
    ) -> None:
        """Appends a run of steps for each of `envs`, in any form that `extend` takes."""
        ring = self._known_ring()
        steps, mask = many_steps(steps, mask, self.settings.num_envs, ring.columns if ring else None, envs)
        cuts = steps.get(END, None)
        if cuts is not None:
            steps = steps.exclude(END)
        self.store(steps, tuple(steps.batch_size), mask, cuts, envs, errors, cut_first)

    def store(
        self,
        steps: Any,
        batch: tuple[int, ...],
        mask: Any,
        cuts: Any = None,
        envs: Ints | None = None,
        errors: Any = None,
        cut_first: bool = False,
    ) -> None:
        """Checks and converts steps of batch size `batch`, and appends them. The first ones make the ring."""
        settings = self.settings
        placed = torch.Tensor.detach if self.storage_device else on_host
        real, last = (None if flag is None else placed(as_mask(flag, batch)) for flag in (mask, cuts))
        priorities = None if errors is None else first_priorities(errors, batch, real, self.prioritized())
        ring = self._known_ring()
        columns = ring.columns if ring else Columns.of(steps, batch, settings.reserved)
        leaves = {key: placed(leaf) for key, leaf in columns.conform(steps, batch).items()}
        count = torch.Size(batch).numel() // (settings.num_envs if envs is None else len(envs))
        with self.lock:  # Only from here on, so that others need not wait for the checks.
            if self.ring is not ring:  # Another thread or process came between, perhaps with another schema.
                return self.store(steps, batch, mask, cuts, envs, errors, cut_first)
            if ring is None:
                self._make_ring(columns)
            assert self.ring
            if cut_first:
                self.ring.cut()
            if count:
                self.ring.store(leaves, count, real, last, priorities, envs)
        return None

    def _make_ring(self, columns: Columns) -> None:
        self.check(columns)
        settings = self.settings
        shape, prioritised = (columns, settings.num_envs, settings.length), bool(settings.priority)
        if self.storage_device:
            self._start(DeviceRing(*shape, prioritised, self.storage_device), settings.seed)
        else:
            pooled = pooled_keys(columns, settings.frame_stack) if settings.compact else {}
            self.replace_ring(lambda arena: Ring(*shape, pooled, prioritised, arena), settings.seed)

    def check(self, columns: Columns) -> None:
        """Raises if steps with these columns cannot serve the buffer's options."""
        self.settings.check(columns)
        if self.hindsight:
            check_goals(self.hindsight, columns)

    def draw(self, ring: AnyRing, request: Request, sequences: sampling.Sequences | None) -> Tensors:
        """Returns the leaves of a sample, and changes nothing. The caller has the lock."""
        if self._is_plain and sequences is None and type(ring) is Ring:
            leaves = sampling.plain_sample(ring, *request)
        else:
            options = (sequences, self.settings.n_step, self.settings.gamma, self.hindsight)
            leaves = sampling.any_sample(tensors_of(ring), request, *options)
        if self.forked:
            ring.require_unchanged()
        return leaves


def _after_fork() -> None:
    for holder in _holders:
        holder.note_fork()


_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
