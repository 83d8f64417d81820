"""`batchwire.ReplayBuffer`, which checks arguments and holds the lock. Its data is in a `Ring`."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from tensordict import TensorDict

from batchwire.arguments import integer
from batchwire.batch import CPU
from batchwire.buffers import archive, offline, sampling, state, updates
from batchwire.buffers.arena import Arena
from batchwire.buffers.columns import END, INDEX, Columns, one_step
from batchwire.buffers.compact import pooled_keys
from batchwire.buffers.device_ring import AnyRing, DeviceRing, checked_device, host_ring, tensors_of
from batchwire.buffers.draws import Request
from batchwire.buffers.hindsight import Hindsight, check_goals
from batchwire.buffers.priorities import Prioritized, first_priorities
from batchwire.buffers.processes import SentByValue
from batchwire.buffers.rate_limit import RateLimit
from batchwire.buffers.ring import DRAWS, Ring
from batchwire.buffers.settings import Settings
from batchwire.buffers.sharing import SharedState
from batchwire.buffers.steps import many_steps
from batchwire.buffers.tensors import as_mask, on_host
from batchwire.errors import BatchwireError, FormatError, PlanError
from batchwire.native.jit import Bytes, Ints
from batchwire.rng import rng_key_of

if TYPE_CHECKING:
    from batchwire.buffers.export import Transitions

Device = torch.device | str | int | None
Folder = str | os.PathLike[str]


class ReplayBuffer(SentByValue):
    """Keeps the newest transitions of each environment, and samples them. Options combine, or are refused by name.

    Steps have TorchRL's keys, and any others. The first one fixes the keys, shapes and dtypes. Bad input raises and
    changes nothing. Any thread may call any method. Another process gets a copy, unless the buffer is `shared`.

    Args:
        capacity: Transitions over all environments, rounded down to a multiple of `num_envs`.
        num_envs: The environments that a step covers.
        n_step: Above 1, each `"reward"` under `"next"` is the discounted sum of up to so many steps, the other `"next"`
            keys are the last step's, and `"steps_to_next_obs"` counts the steps.
        gamma: The discount of that sum.
        priority: A `Prioritized` draws by priority, and adds `"priority_weight"`. `None` draws uniformly.
        device: Where samples are moved to. `None` leaves them where the transitions are.
        seed: Of the buffer's own generator.
        compact: Keeps an observation once where it is also the last step's next observation.
        frame_stack: The frames along the first dimension of an observation, oldest first. Each is kept once.
        path: A folder on whose disk the transitions are kept, memory-mapped. It is scratch space: see `save`.
        min_size: `sample` raises until so many transitions are stored.
        shared: Every process that is forked, or given the buffer by `multiprocessing`, uses this very buffer.
        samples_per_insert: Makes `sample`, `add` and `extend` wait for each other, so that each transition past the
            first `min_size` is sampled about so many times.
        timeout: The seconds after which such a wait raises a `TimeoutError`.
        hindsight: A `Hindsight` relabels the goals and rewards of samples.
        storage_device: A device, such as `"cuda"`, that keeps the transitions, and adds and samples without a wait.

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
        hindsight: Hindsight | None = None,
        storage_device: Device = None,
    ) -> None:
        self._settings = Settings(capacity, num_envs, n_step, gamma, priority, seed, compact, frame_stack, min_size)
        self._device = None if device is None else torch.device(device)
        self._folder = None if path is None else Path(path).absolute()
        self._limit = None if samples_per_insert is None else RateLimit(samples_per_insert, timeout, min_size)
        if not isinstance(hindsight, Hindsight | None):
            raise PlanError(f"hindsight must be None or a Hindsight(reward), not {hindsight!r}")
        excluded = {"frame_stack": frame_stack, "compact": compact, "path": self._folder, "shared": shared}
        self._storage_device = checked_device(storage_device, **excluded, samples_per_insert=self._limit)
        self._hindsight, self._is_plain = hindsight, self._settings.n_step == 1 and hindsight is None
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

    def _start(self, ring: AnyRing | None, seed: int) -> None:
        self._ring, self._has_min_size = ring, False
        self._settings.seed, self._rng_key = seed, rng_key_of(seed, 0, "replay")

    def _replace_ring(self, make: Callable[[Arena], Ring | None], seed: int) -> None:
        """Takes the ring that `make` builds in a new arena. If that raises, the old ring stays."""
        with self._lock:
            if self._shared:
                self._shared.replace(make, seed)
            else:
                ring = make(Arena(self._folder))
                self._start(DeviceRing.of(ring, self._storage_device) if ring and self._storage_device else ring, seed)

    def _current_ring(self) -> AnyRing | None:
        if not self._shared:  # No lock, so that `len` does not wait for a save.
            return self._ring
        with self._lock:
            return self._ring

    def _known_ring(self) -> AnyRing | None:
        """The ring, for its schema alone. It waits for the lock only if another process has replaced the ring."""
        return self._current_ring() if self._shared and self._shared.was_replaced else self._ring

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
        if self._storage_device:  # Its count may have to be fetched, which must not happen in the middle of an add.
            with self._lock:
                return int(self._ring.stored.sum()) if self._ring else 0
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
            addresses = ring.finder.addresses(step) if type(ring) is Ring else None
            if addresses and type(ring) is Ring and step.batch_size == batch:
                real = None if mask is None else on_host(as_mask(mask, batch))
                ring.add(addresses, 0 if real is None else real.data_ptr())
            else:
                self._store(one_step(step, *batch), batch, mask)

    def extend(self, steps: Any, mask: Any = None, *, envs: Any = None, priority: Any = None) -> None:
        """Adds a run of steps for each environment, or all steps of an opened dataset or a Minari dataset.

        Args:
            steps: Of batch size `[len(envs), T]`, or `[T]` for one environment. A dict of arrays will do.
            mask: Bool in that shape, and False for what is no real step. `("collector", "mask")` serves as one.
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
                for piece in offline.pieces(steps, self.num_envs):
                    self._store_steps(*piece, cut_first=not started)
                    started = True
            finally:
                if started and self._ring:
                    self._ring.cut()

    def _store_steps(
        self, steps: Any, mask: Any, envs: Ints | None = None, errors: Any = None, cut_first: bool = False
    ) -> None:
        ring = self._known_ring()
        steps, mask = many_steps(steps, mask, self.num_envs, ring.columns if ring else None, envs)
        cuts = steps.get(END, None)
        if cuts is not None:
            steps = steps.exclude(END)
        self._store(steps, tuple(steps.batch_size), mask, cuts, envs, errors, cut_first)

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
        placed = torch.Tensor.detach if self._storage_device else on_host
        real, last = (None if flag is None else placed(as_mask(flag, batch)) for flag in (mask, cuts))
        priorities = None if errors is None else first_priorities(errors, batch, real, self._prioritized())
        ring = self._known_ring()
        columns = ring.columns if ring else Columns.of(steps, batch, settings.reserved)
        leaves = {key: placed(leaf) for key, leaf in columns.conform(steps, batch).items()}
        count = torch.Size(batch).numel() // (settings.num_envs if envs is None else len(envs))
        with self._lock:  # Only from here on, so that others need not wait for the checks.
            if self._ring is not ring:  # Another thread or process came between, perhaps with another schema.
                return self._store(steps, batch, mask, cuts, envs, errors, cut_first)
            if ring is None:
                self._make_ring(columns)
            assert self._ring
            if cut_first:
                self._ring.cut()
            if count:
                self._ring.store(leaves, count, real, last, priorities, envs)
        return None

    def _make_ring(self, columns: Columns) -> None:
        self._check(columns)
        settings = self._settings
        shape, prioritised = (columns, settings.num_envs, settings.length), bool(settings.priority)
        if self._storage_device:
            self._start(DeviceRing(*shape, prioritised, self._storage_device), settings.seed)
        else:
            pooled = pooled_keys(columns, settings.frame_stack) if settings.compact else {}
            self._replace_ring(lambda arena: Ring(*shape, pooled, prioritised, arena), settings.seed)

    def _check(self, columns: Columns) -> None:
        self._settings.check(columns)
        if self._hindsight:
            check_goals(self._hindsight, columns)

    def cut(self, mask: Any = None) -> None:
        """Says that the next step will not go on from the last, as after a reset in mid-episode. No key changes.

        `mask` is bool `[num_envs]`, and picks the environments. By default it is all of them.
        """
        if self._forked:
            self._warn_or_refuse_in_fork()
        chosen = None if mask is None else as_mask(mask, (self.num_envs,))
        with self._lock:
            if self._ring:
                self._ring.cut(chosen)

    def sample(
        self,
        batch_size: int,
        length: int | Literal["episode"] | None = None,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
    ) -> TensorDict:
        """Draws `[batch_size]` transitions with replacement, with their `"index"`. The batch is the caller's to keep.

        Args:
            batch_size: The transitions or sequences to draw.
            length: Gives sequences, `[batch_size, burn_in + length]`. Past the end of its trajectory or the newest step
                a sequence is zeros, and `("collector", "mask")` is False. The step before that padding is done, and
                truncated unless its episode ended. `"episode"` draws whole episodes, padded to the longest of them.
            burn_in: Puts so many earlier steps before each sequence, with padding where its trajectory has none.
                `"is_init"` marks the first steps of trajectories.
            cross_episodes: Sequences go on into the next episode, and have no padding. `"is_init"` marks where.
        """
        size, settings, sequences = integer("batch_size", batch_size, 1), self._settings, None
        if length is not None or burn_in or cross_episodes:
            sequences = sampling.Sequences.checked(length, burn_in, cross_episodes)
        if self._limit:
            self._limit.before_sampling(self._current_ring, sequences)
        with self._lock:
            ring = self._ring if self._has_min_size and self._ring else self._filled_ring()
            call, beta = ring.tally[DRAWS], settings.priority.beta if settings.priority else 0.0
            if self._is_plain and sequences is None and type(ring) is Ring:
                leaves = sampling.plain_sample(ring, size, self._rng_key, call, beta)
            else:
                options = (sequences, settings.n_step, settings.gamma, self._hindsight)
                leaves = sampling.any_sample(tensors_of(ring), Request(size, self._rng_key, call, beta), *options)
            if self._forked:
                ring.require_unchanged()
            ring.tally[DRAWS] += 1
            if self._limit:
                self._limit.count(ring, leaves[INDEX].numel())
        result = ring.columns.build(leaves, leaves[INDEX].shape, self._storage_device or CPU)
        return result if self._device is None else result.to(self._device)

    def _filled_ring(self) -> AnyRing:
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
            ring = self._ring
            if type(ring) is Ring and ring.tree:
                ring.tree.update(index, td_error, priority, ring.counts, ring.length)
            elif isinstance(ring, DeviceRing):
                ring.update_priority(index, td_error, priority)
            else:
                raise PlanError("the buffer is empty, so it has no priorities")

    def update(self, index: Any, values: Any) -> None:
        """Replaces stored values of a sample's steps, passing over padding and overwritten transitions.

        Args:
            index: A sample's `"index"`, or a part of it. Where an index repeats, its last values count.
            values: A dict or TensorDict of some of the steps' keys, whose shapes start with that of `index`.
        """
        if self._forked:
            self._warn_or_refuse_in_fork()
        with self._lock:
            if not self._ring:
                raise PlanError("the buffer is empty, so it has nothing to update")
            pooled = self._ring.pooled if isinstance(self._ring, Ring) else {}
            updates.update(tensors_of(self._ring), index, values, pooled, self._settings.n_step)

    def _prioritized(self) -> Prioritized:
        priority = self._settings.priority
        if priority is None:
            raise PlanError("this buffer draws uniformly. Make it with priority=Prioritized()")
        return priority

    def transitions(self) -> "Transitions":
        """The stored one-step transitions as a dataset, for `batchwire.write`. Only a device's are copied at once.

        Each environment's come in turn, oldest first. `"trajectory_end"` is True where the next row does not follow.
        """
        from batchwire.buffers.export import Transitions  # Datasets import pyarrow, which actors can do without.

        with self._lock:
            if not self._ring or not len(self):
                raise PlanError("the buffer is empty, so it has no transitions")
            return Transitions(host_ring(self._ring), lambda: self._lock)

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
        hindsight: Hindsight | None = None,
        storage_device: Device = None,
    ) -> Self:
        """A buffer that goes on exactly as the saved one would.

        Args:
            path: What `save` was given.
            device: As for the constructor.
            storage: The constructor's `path`. `"auto"` is the save's folder if the saved buffer had one, else memory.
            shared: As for the constructor. By default it is as the saved buffer's.
            hindsight: As for the constructor. A save holds no function, so a buffer that had one needs it again.
            storage_device: As for the constructor. By default it is the host, wherever the saved buffer was.
        """
        file = archive.locate(path)
        with archive.reading(file) as reader:
            state.check_version(reader.header)
            if storage == "auto":
                storage = file.parent if reader.header["mapped"] and storage_device is None else None
            buffer = cls.__new__(cls)
            options = _options_of(reader.header)
            if shared is not None:
                options["shared"] = shared
            ReplayBuffer.__init__(buffer, **options, path=storage, hindsight=hindsight, storage_device=storage_device)
            buffer._restore(reader.header, reader)
        buffer._require_hindsight(reader.header)
        buffer._device = None if device is None else torch.device(device)
        return buffer

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole buffer as plain values and tensors, for `fabric.save` or `torch.save`."""
        with self._lock:
            header, sections = self._describe()
            copies = {name: torch.from_numpy(np.concatenate(arrays, axis=None)) for name, arrays in sections.items()}
            self._require_unchanged()
            return {**header, "sections": copies}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the contents, priorities, beta and generator of a buffer that had the same options."""
        if self._forked:
            self._warn_or_refuse_in_fork()
        try:
            state.check_version(state_dict)
            self._settings.require_like(Settings.from_json(state_dict["settings"]))
            self._require_hindsight(state_dict)
            self._restore(state_dict, state.TensorSections(state_dict["sections"]))
        except BatchwireError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise FormatError(f"the state of the replay buffer is damaged: {error!r}") from error

    def _require_hindsight(self, header: Mapping[str, Any]) -> None:
        if header.get("hindsight") and not self._hindsight:
            raise PlanError(
                "the saved buffer relabelled its goals. Pass hindsight= again, with fraction=0 if it is not to"
            )

    def _describe(self) -> tuple[dict[str, Any], dict[str, list[Bytes]]]:
        """Returns the header and the sections of a save. The sections are views of the ring."""
        ring, sections = state.describe(host_ring(self._ring)) if self._ring else (None, {})
        header = {"format": state.FORMAT, "version": state.VERSION, "settings": self._settings.to_json()}
        if self._shared:
            header["shared"] = True
        if self._hindsight:
            header["hindsight"] = True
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
            self._check(ring.columns)
            ring.tally[DRAWS] = draws
            if self._limit:
                self._limit.restore(ring, header.get("rate_limit"))
            return ring

        self._replace_ring(make, saved.seed)
        if settings.priority and saved.priority:
            settings.priority.beta = saved.priority.beta

    def __getstate__(self) -> tuple[Any, ...]:
        return self.state_dict(), self._device, self._folder, self._hindsight, self._storage_device

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        saved, *values = pickled  # Older pickles have fewer.
        unsaved = dict(zip(("device", "path", "hindsight", "storage_device"), values, strict=False))
        ReplayBuffer.__init__(self, **_options_of(saved), **unsaved)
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
