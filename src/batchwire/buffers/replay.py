"""`batchwire.ReplayBuffer`, which checks arguments and holds the lock. Its data is in a `Ring`."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection

from batchwire.arguments import integer
from batchwire.buffers import archive, offline, sampling, state
from batchwire.buffers.arena import Arena
from batchwire.buffers.columns import END, INDEX, Columns, one_step
from batchwire.buffers.compact import pooled_keys
from batchwire.buffers.priorities import Prioritized, first_priorities
from batchwire.buffers.processes import SentByValue
from batchwire.buffers.rate_limit import RateLimit
from batchwire.buffers.ring import DRAWS, Ring
from batchwire.buffers.settings import Settings
from batchwire.buffers.sharing import SharedState
from batchwire.buffers.tensors import as_mask, on_host
from batchwire.errors import BatchwireError, FormatError, PlanError, SchemaError
from batchwire.native.jit import Bytes, Ints
from batchwire.rng import rng_key_of

Device = torch.device | str | int | None
Folder = str | os.PathLike[str]


class ReplayBuffer(SentByValue):
    """Keeps the newest transitions of each environment, and samples them. All the options combine.

    Steps have TorchRL's keys, and any others. The first one fixes the keys, shapes and dtypes. Bad input raises and
    changes nothing. Any thread may call any method. Another process gets a copy, unless the buffer is `shared`.

    Args:
        capacity: Transitions over all environments, rounded down to a multiple of `num_envs`.
        num_envs: The environments that a step covers.
        n_step: Above 1, each `"reward"` under `"next"` is the discounted sum of up to so many steps, the other `"next"`
            keys are the last step's, and `"steps_to_next_obs"` counts the steps.
        gamma: The discount of that sum.
        priority: A `Prioritized` draws by priority, and adds `"priority_weight"`. `None` draws uniformly.
        device: Where samples are moved to. `None` is the CPU, where the transitions always stay.
        seed: Of the buffer's own generator.
        compact: Keeps an observation once where it is also the last step's next observation.
        frame_stack: The frames along the first dimension of an observation, oldest first. Each is kept once.
        path: A folder on whose disk the transitions are kept, memory-mapped. It is scratch space: see `save`.
        min_size: `sample` raises until so many transitions are stored.
        shared: Every process that is forked, or given the buffer by `multiprocessing`, uses this very buffer.
        samples_per_insert: Makes `sample`, `add` and `extend` wait for each other, so that each transition past the
            first `min_size` is sampled about so many times.
        timeout: The seconds after which such a wait raises a `TimeoutError`.

    >>> replay = ReplayBuffer(1000, num_envs=2)
    >>> replay.add(TensorDict({"observation": torch.rand(2, 4), "next": {"reward": torch.ones(2, 1)}}, [2]))
    >>> len(replay), replay.sample(32)["observation"].shape
    (2, torch.Size([32, 4]))
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        priority: Prioritized | None = None,
        device: Device = None,
        seed: int = 0,
        compact: bool = False,
        frame_stack: int | None = None,
        path: Folder | None = None,
        *,
        min_size: int = 1,
        shared: bool = False,
        samples_per_insert: float | None = None,
        timeout: float = 60.0,
    ) -> None:
        self._settings = Settings(capacity, num_envs, n_step, gamma, priority, seed, compact, frame_stack, min_size)
        self._device = None if device is None else torch.device(device)
        self._folder = None if path is None else Path(path).absolute()
        self._limit = None if samples_per_insert is None else RateLimit(samples_per_insert, timeout, min_size)
        self._connect(SharedState.create(self._folder) if shared else None)

    def _connect(self, shared: SharedState | None) -> None:
        """Sets all that belongs to this process. The ring of a shared buffer is found when the lock is taken."""
        self._shared, self._forked = shared, False
        # A signal handler may save while its thread holds the lock.
        self._lock: AbstractContextManager[Any] = shared or threading.RLock()
        self._start(None, self._settings.seed)
        if shared:
            shared.tell(self._start)
        _buffers[id(self)] = self

    def _start(self, ring: Ring | None, seed: int) -> None:
        self._ring, self._episodes, self._has_min_size = ring, sampling.EpisodeSearch(), False
        self._settings.seed, self._rng_key = seed, rng_key_of(seed, 0, "replay")

    def _replace_ring(self, make: Callable[[Arena], Ring | None], seed: int) -> None:
        """Takes the ring that `make` builds in a new arena. If that raises, the old ring stays."""
        with self._lock:
            if self._shared:
                self._shared.replace(make, seed)
            else:
                self._start(make(Arena(self._folder)), seed)

    def _current_ring(self) -> Ring | None:
        if not self._shared:  # No lock, so that `len` does not wait for a save.
            return self._ring
        with self._lock:
            return self._ring

    def _note_fork(self) -> None:
        """Runs in a forked child, where no thread is left to release the lock if one held it."""
        if self._shared:
            self._shared.note_fork()
        else:
            self._lock, self._forked = threading.RLock(), True

    def _warn_or_refuse_in_fork(self) -> None:
        """Warns a forked child once that it changes only its copy, or raises if it would change its parent's files."""
        fix = "Make the buffer with shared=True, or use copy.deepcopy(buffer) here, which is this process's own"
        if self._folder is not None and self._ring:  # An empty buffer has no files yet.
            raise PlanError(f"a forked process cannot change a buffer with path=, whose files are its parent's. {fix}")
        warnings.warn(
            f"This process was forked, so it changes a copy of the buffer that no other process sees. {fix}.",
            stacklevel=3,
        )
        self._forked = False

    def _require_unchanged(self) -> None:
        if self._ring:
            self._ring.require_unchanged()

    @property
    def capacity(self) -> int:
        return self._settings.capacity

    @property
    def num_envs(self) -> int:
        return self._settings.num_envs

    @property
    def priority(self) -> Prioritized | None:
        """The `Prioritized` that was given, if any. Anneal it with `replay.priority.beta = value`."""
        return self._settings.priority

    @property
    def nbytes(self) -> int:
        """The bytes that are allocated, in memory and under `path`. The first step allocates for the whole capacity."""
        ring = self._current_ring()
        return ring.nbytes if ring else 0

    def __len__(self) -> int:
        ring = self._current_ring()
        return int(ring.stored.sum()) if ring else 0

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self)} of {self.capacity} transitions, num_envs={self.num_envs})"

    def add(self, step: Any, mask: Any = None) -> None:
        """Copies in one step of batch size `[num_envs]`, from any device. A dict of arrays will do.

        `mask` is bool `[num_envs]`, and False for the environments that took no real step.
        """
        if self._forked:
            self._warn_or_refuse_in_fork()
        if self._limit:
            self._limit.before_adding(self._current_ring)
        with self._lock:
            ring, batch = self._ring, (self._settings.num_envs,)
            addresses = ring.finder.addresses(step) if ring else None
            if ring and addresses and step.batch_size == batch:
                real = None if mask is None else on_host(as_mask(mask, batch))
                ring.append(addresses, 1, 0 if real is None else real.data_ptr())
            else:
                self._store(one_step(step, *batch), batch, mask)

    def extend(self, steps: Any, mask: Any = None, *, envs: Any = None, priority: Any = None) -> None:
        """Adds a run of steps for each environment, or all rows of an opened dataset.

        Args:
            steps: Of batch size `[len(envs), T]`, or `[T]` for one environment.
            mask: Bool in that shape, and False for what is no real step.
            envs: The numbers of the environments that took these steps. By default, all of them.
            priority: The steps' TD errors, in that shape. By default, they get the highest priority so far.
        """
        if self._forked:
            self._warn_or_refuse_in_fork()
        chosen = None if envs is None else self._settings.environments(envs)
        if self._limit:
            self._limit.before_adding(self._current_ring)
        if not offline.is_dataset(steps):
            self._store_steps(steps, mask, chosen, priority)
            return
        if mask is not None or envs is not None or priority is not None:
            raise PlanError("mask=, envs= and priority= are for a TensorDict. Every row of a dataset is added")
        with self._lock:
            started = False
            try:
                for piece, real in offline.pieces(steps, self.num_envs):
                    self._store_steps(piece, real, cut_first=not started)
                    started = True
            finally:
                if started and self._ring:
                    self._ring.cut()

    def _store_steps(
        self, steps: Any, mask: Any, envs: Ints | None = None, errors: Any = None, cut_first: bool = False
    ) -> None:
        if not is_tensor_collection(steps):
            raise SchemaError(f"extend takes a TensorDict or an opened dataset, not {type(steps).__name__}")
        batch, count = tuple(steps.batch_size), self.num_envs if envs is None else len(envs)
        if batch[:-1] != (count,) and not (len(batch) == 1 and count == 1):
            raise SchemaError(f"extend takes the batch size [{count}, T], with time last, not {list(batch)}")
        if "time" in steps.names[:-1]:
            raise SchemaError('extend takes time last, but the first dimension is named "time". Transpose the steps')
        cuts = steps.get(END, None)
        if cuts is not None:
            steps = steps.exclude(END)
        self._store(steps, batch, mask, cuts, envs, errors, cut_first)

    def _store(
        self,
        steps: Any,
        batch: tuple[int, ...],
        mask: Any,
        cuts: Any = None,
        envs: Ints | None = None,
        errors: Any = None,
        cut_first: bool = False,
    ) -> None:
        """Checks and converts steps of any form, and appends them. The first ones make the ring."""
        settings = self._settings
        flags = [None if flag is None else on_host(as_mask(flag, batch)) for flag in (mask, cuts)]
        priorities = None if errors is None else first_priorities(errors, batch, flags[0], self._prioritized())
        ring = self._current_ring()
        columns = ring.columns if ring else Columns.of(steps, batch, settings.reserved)
        leaves = [on_host(leaf) for leaf in columns.conform(steps, batch).values()]
        count = torch.Size(batch).numel() // (settings.num_envs if envs is None else len(envs))
        real, last = (0 if flag is None else flag.data_ptr() for flag in flags)
        given = 0 if priorities is None else priorities.ctypes.data
        with self._lock:  # Only from here on, so that others need not wait for the checks.
            if self._ring is not ring:  # Another thread or process came between, perhaps with another schema.
                return self._store(steps, batch, mask, cuts, envs, errors, cut_first)
            if ring is None:
                settings.check(columns)
                pooled = pooled_keys(columns, settings.frame_stack) if settings.compact else {}
                shape = (settings.num_envs, settings.length, pooled, bool(settings.priority))
                self._replace_ring(lambda arena: Ring(columns, *shape, arena), settings.seed)
            assert self._ring
            if cut_first:
                self._ring.cut()
            if count:
                self._ring.append([leaf.data_ptr() for leaf in leaves], count, real, last, given, envs)
        return None

    def cut(self, mask: Any = None) -> None:
        """Says that the next step will not go on from the last, as after a reset in mid-episode. No key changes.

        `mask` is bool `[num_envs]`, and picks the environments. By default it is all of them.
        """
        if self._forked:
            self._warn_or_refuse_in_fork()
        chosen = True if mask is None else on_host(as_mask(mask, (self.num_envs,))).numpy()
        with self._lock:
            if self._ring:
                self._ring.cut(chosen)

    def sample(self, batch_size: int, length: int | None = None) -> TensorDict:
        """Draws `[batch_size]` transitions with replacement, with their `"index"`. The batch is the caller's to keep.

        With `length`, each is the start of a sequence, which gives `[batch_size, length]`. Past the end of its
        trajectory or the newest step a sequence is zeros, and `("collector", "mask")` is False. The step before that
        padding is done, and truncated unless its episode ended.
        """
        size, settings = integer("batch_size", batch_size, 1), self._settings
        batch = (size,) if length is None else (size, integer("length", length, 1))
        starts, weights = np.empty(size, np.int64), None
        if self._limit:
            self._limit.before_sampling(self._current_ring)
        with self._lock:
            ring = self._ring if self._has_min_size and self._ring else self._filled_ring()
            if length is not None:
                ring.columns.require_episodes("sequences")
                longest = self._episodes.longest(ring, batch[-1])
                if longest < length:
                    raise PlanError(f"length is {length}, but no episode has more than {longest} steps in the buffer")
            if ring.tree and settings.priority:
                weights = ring.tree.draw(starts, self._rng_key, ring.tally[DRAWS], settings.priority.beta)
            else:
                sampling.draw_uniform(ring, starts, self._rng_key, ring.tally[DRAWS])
            leaves = sampling.read_sample(ring, starts, weights, batch, settings.n_step, settings.gamma)
            if self._forked:
                ring.require_unchanged()
            ring.tally[DRAWS] += 1
            if self._limit:
                self._limit.count(ring, leaves[INDEX].numel())
        result = ring.columns.build(leaves, batch)
        return result if self._device is None else result.to(self._device)

    def _filled_ring(self) -> Ring:
        if not self._ring or len(self) < self._settings.min_size:
            raise PlanError(
                f"the buffer holds {len(self)} transitions, and sampling needs {self._settings.min_size} (min_size). "
                "Add more first"
            )
        self._has_min_size = True
        return self._ring

    def update_priority(self, index: Any, td_error: Any) -> None:
        """Sets the priorities of a sample to `abs(td_error) + eps`, passing over padding and overwritten transitions.

        `td_error` has the shape of `index`, or one more dimension of size 1. Both may be on any device.
        """
        priority = self._prioritized()
        if self._forked:
            self._warn_or_refuse_in_fork()
        with self._lock:
            if not self._ring or not self._ring.tree:
                raise PlanError("the buffer is empty, so it has no priorities")
            self._ring.tree.update(index, td_error, priority, self._ring.counts, self._ring.length)

    def _prioritized(self) -> Prioritized:
        priority = self._settings.priority
        if priority is None:
            raise PlanError("this buffer draws uniformly. Make it with priority=Prioritized()")
        return priority

    def transitions(self) -> offline.Transitions:
        """The stored one-step transitions as a map-style dataset, for `batchwire.write`. Nothing is copied yet.

        Each environment's come in turn, oldest first. `"trajectory_end"` is True where the next row does not follow.
        """
        with self._lock:
            if not self._ring or not len(self):
                raise PlanError("the buffer is empty, so it has no transitions")
            return offline.Transitions(self._ring, lambda: self._lock)

    def save(self, path: Folder) -> None:
        """Writes one file, whole or not at all, and replaces nothing but a save. In a folder, it is `replay.zip`."""
        with self._lock:
            archive.write(archive.locate(path), *self._describe(), check=self._require_unchanged)

    @classmethod
    def load(
        cls,
        path: Folder,
        *,
        device: Device = None,
        storage: Folder | Literal["auto"] | None = "auto",
        shared: bool | None = None,
    ) -> Self:
        """A buffer that goes on exactly as the saved one would.

        Args:
            path: What `save` was given.
            device: As for the constructor.
            storage: The constructor's `path`. `"auto"` is the save's folder if the saved buffer had one, else memory.
            shared: As for the constructor. By default it is as the saved buffer's.
        """
        file = archive.locate(path)
        with archive.reading(file) as reader:
            state.check_version(reader.header)
            if storage == "auto":
                storage = file.parent if reader.header["mapped"] else None
            buffer = cls.__new__(cls)
            options = _options_of(reader.header)
            if shared is not None:
                options["shared"] = shared
            ReplayBuffer.__init__(buffer, **options, path=storage)
            buffer._restore(reader.header, reader)
        buffer._device = None if device is None else torch.device(device)
        return buffer

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole buffer as plain values and tensors, for `fabric.save` or `torch.save`."""
        with self._lock:
            header, sections = self._describe()
            copies = {name: torch.from_numpy(np.concatenate(arrays)) for name, arrays in sections.items()}
            self._require_unchanged()
            return {**header, "sections": copies}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the contents, priorities, beta and generator of a buffer that had the same options."""
        if self._forked:
            self._warn_or_refuse_in_fork()
        try:
            state.check_version(state_dict)
            self._settings.require_like(Settings.from_json(state_dict["settings"]))
            self._restore(state_dict, state.TensorSections(state_dict["sections"]))
        except BatchwireError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise FormatError(f"the state of the replay buffer is damaged: {error!r}") from error

    def _describe(self) -> tuple[dict[str, Any], dict[str, list[Bytes]]]:
        """Returns the header and the sections of a save. The sections are views of the ring."""
        ring, sections = state.describe(self._ring) if self._ring else (None, {})
        header = {"format": state.FORMAT, "version": state.VERSION, "settings": self._settings.to_json()}
        if self._shared:
            header["shared"] = True
        if self._limit:
            header["rate_limit"] = self._limit.to_json(self._ring)
        draws = self._ring.tally[DRAWS] if self._ring else 0
        return {**header, "mapped": self._folder is not None, "draws": draws, "ring": ring}, sections

    def _restore(self, header: Mapping[str, Any], sections: state.Sections) -> None:
        settings, saved = self._settings, Settings.from_json(header["settings"])
        draws = integer("draws", header["draws"], 0)

        def make(arena: Arena) -> Ring | None:
            if header["ring"] is None:
                return None
            shape = (settings.num_envs, settings.length, bool(settings.priority))
            ring = state.restore(header["ring"], sections, *shape, arena)
            settings.check(ring.columns)
            ring.tally[DRAWS] = draws
            if self._limit:
                self._limit.restore(ring, header.get("rate_limit"))
            return ring

        self._replace_ring(make, saved.seed)
        if settings.priority and saved.priority:
            settings.priority.beta = saved.priority.beta

    def __getstate__(self) -> tuple[dict[str, Any], Device, Path | None]:
        return self.state_dict(), self._device, self._folder

    def __setstate__(self, pickled: tuple[dict[str, Any], Device, Path | None]) -> None:
        saved, device, folder = pickled
        ReplayBuffer.__init__(self, **_options_of(saved), device=device, path=folder)
        self.load_state_dict(saved)

    def _reduce_for_process(self) -> Any:
        if not self._shared:
            return super()._reduce_for_process()
        return _joined, (type(self), {name: value for name, value in vars(self).items() if name != "_ring"})


def _options_of(header: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that a saved buffer was made with, but for its device and path."""
    limit = header["rate_limit"]["options"] if "rate_limit" in header else {}
    return {**vars(Settings.from_json(header["settings"])), "shared": header.get("shared", False), **limit}


def _joined(cls: type[ReplayBuffer], attributes: dict[str, Any]) -> ReplayBuffer:
    """Returns this process's face of a shared buffer that another one sent."""
    buffer = cls.__new__(cls)
    vars(buffer).update(attributes)
    buffer._connect(buffer._shared)
    return buffer


def _after_fork() -> None:
    for buffer in _buffers.values():
        buffer._note_fork()


_buffers: weakref.WeakValueDictionary[int, ReplayBuffer] = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
