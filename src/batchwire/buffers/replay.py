"""`batchwire.ReplayBuffer`, which checks its arguments. A `Holder` has its ring and the lock."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from tensordict import TensorDict

from batchwire.arguments import integer
from batchwire.batch import CPU
from batchwire.buffers import archive, offline, saving, updates
from batchwire.buffers.columns import INDEX, one_step
from batchwire.buffers.device_ring import DeviceRing, checked_device, host_ring, tensors_of
from batchwire.buffers.draws import Request
from batchwire.buffers.hindsight import Hindsight
from batchwire.buffers.holder import Holder
from batchwire.buffers.priorities import Prioritized
from batchwire.buffers.processes import SentByValue
from batchwire.buffers.rate_limit import RateLimit
from batchwire.buffers.ring import DRAWS, Ring
from batchwire.buffers.sampling import Sequences
from batchwire.buffers.settings import Settings
from batchwire.buffers.tensors import as_mask, on_host
from batchwire.errors import PlanError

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
        settings = Settings(capacity, num_envs, n_step, gamma, priority, seed, compact, frame_stack, min_size)
        folder = None if path is None else Path(path).absolute()
        limit = None if samples_per_insert is None else RateLimit(samples_per_insert, timeout, min_size)
        if not isinstance(hindsight, Hindsight | None):
            raise PlanError(f"hindsight must be None or a Hindsight(reward), not {hindsight!r}")
        excluded = {"frame_stack": frame_stack, "compact": compact, "path": folder, "shared": shared}
        storage = checked_device(storage_device, **excluded, samples_per_insert=limit)
        self._device = None if device is None else torch.device(device)
        self._holder = Holder(settings, folder, limit, hindsight, storage, shared)

    @property
    def capacity(self) -> int:
        return self._holder.settings.capacity

    @property
    def num_envs(self) -> int:
        return self._holder.settings.num_envs

    @property
    def priority(self) -> Prioritized | None:
        """The `Prioritized` that was given, if any. Anneal it with `replay.priority.beta = value`."""
        return self._holder.settings.priority

    @property
    def nbytes(self) -> int:
        """The bytes that are allocated, in memory and under `path`. The first step allocates for the whole capacity."""
        ring = self._holder.current_ring()
        return ring.nbytes if ring else 0

    def __len__(self) -> int:
        return self._holder.stored()

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self)} of {self.capacity} transitions, num_envs={self.num_envs})"

    def add(self, step: Any, mask: Any = None) -> None:
        """Copies in one step of batch size `[num_envs]`, from any device. A dict of arrays will do.

        `mask` is bool `[num_envs]`, and False for the environments that took no real step.
        """
        holder = self._holder
        holder.before_changing(adds=True)
        with holder.lock:
            ring, batch = holder.ring, (holder.settings.num_envs,)
            addresses = ring.finder.addresses(step) if type(ring) is Ring else None
            if addresses and type(ring) is Ring and step.batch_size == batch:
                real = None if mask is None else on_host(as_mask(mask, batch))
                ring.add(addresses, 0 if real is None else real.data_ptr())
            else:
                holder.store(one_step(step, *batch), batch, mask)

    def extend(self, steps: Any, mask: Any = None, *, envs: Any = None, priority: Any = None) -> None:
        """Adds a run of steps for each environment, or all steps of an opened dataset or a Minari dataset.

        Args:
            steps: Of batch size `[len(envs), T]`, or `[T]` for one environment. A dict of arrays will do.
            mask: Bool in that shape, and False for what is no real step. `("collector", "mask")` serves as one.
            envs: The numbers of the environments that took these steps. By default, all of them.
            priority: The steps' TD errors, in that shape. By default, they get the highest priority so far.
        """
        holder = self._holder
        chosen = None if envs is None else holder.settings.environments(envs)
        holder.before_changing(adds=True)
        if not offline.is_dataset(steps):
            holder.store_steps(steps, mask, chosen, priority)
            return
        if mask is not None or envs is not None or priority is not None:
            raise PlanError("mask=, envs= and priority= are for a TensorDict. Every row of a dataset is added")
        with holder.lock:
            started = False
            try:
                for piece in offline.pieces(steps, self.num_envs):
                    holder.store_steps(*piece, cut_first=not started)
                    started = True
            finally:
                if started and holder.ring:
                    holder.ring.cut()

    def cut(self, mask: Any = None) -> None:
        """Says that the next step will not go on from the last, as after a reset in mid-episode. No key changes.

        `mask` is bool `[num_envs]`, and picks the environments. By default it is all of them.
        """
        holder = self._holder
        holder.before_changing()
        chosen = None if mask is None else as_mask(mask, (self.num_envs,))
        with holder.lock:
            if holder.ring:
                holder.ring.cut(chosen)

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
        size, holder, sequences = integer("batch_size", batch_size, 1), self._holder, None
        if length is not None or burn_in or cross_episodes:
            sequences = Sequences.checked(length, burn_in, cross_episodes)
        if holder.limit:
            holder.limit.before_sampling(holder.current_ring, sequences)
        with holder.lock:
            ring = holder.filled_ring()
            request = Request(size, holder.rng_key, ring.tally[DRAWS], holder.settings.beta)
            leaves = holder.draw(ring, request, sequences)
            ring.tally[DRAWS] += 1
            if holder.limit:
                holder.limit.count(ring, leaves[INDEX].numel())
        result = ring.columns.build(leaves, leaves[INDEX].shape, holder.storage_device or CPU)
        return result if self._device is None else result.to(self._device)

    def update_priority(self, index: Any, td_error: Any) -> None:
        """Sets the priorities of a sample to `abs(td_error) + eps`, passing over padding and overwritten transitions.

        `td_error` has the shape of `index`, or one more dimension of size 1. Both may be on any device.
        """
        holder = self._holder
        priority = holder.prioritized()
        holder.before_changing()
        with holder.lock:
            ring = holder.ring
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
        holder = self._holder
        holder.before_changing()
        with holder.lock:
            if not holder.ring:
                raise PlanError("the buffer is empty, so it has nothing to update")
            pooled = holder.ring.pooled if isinstance(holder.ring, Ring) else {}
            updates.update(tensors_of(holder.ring), index, values, pooled, holder.settings.n_step)

    def transitions(self) -> "Transitions":
        """The stored one-step transitions as a dataset, for `batchwire.write`. Only a device's are copied at once.

        Each environment's come in turn, oldest first. `"trajectory_end"` is True where the next row does not follow.
        """
        from batchwire.buffers.export import Transitions  # Datasets import pyarrow, which actors can do without.

        holder = self._holder
        with holder.lock:
            if not holder.ring or not len(self):
                raise PlanError("the buffer is empty, so it has no transitions")
            return Transitions(host_ring(holder.ring), lambda: holder.lock)

    def save(self, path: Folder) -> None:
        """Writes one file, whole or not at all, and replaces nothing but a save. In a folder, it is `replay.zip`."""
        holder = self._holder
        with holder.lock:
            archive.write(archive.locate(path), *saving.describe(holder), check=holder.require_unchanged)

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
            options = saving.options_of(reader.header)
            if shared is not None:
                options["shared"] = shared
            if storage == "auto":
                storage = file.parent if reader.header["mapped"] and storage_device is None else None
            buffer = cls.__new__(cls)
            ReplayBuffer.__init__(buffer, **options, path=storage, hindsight=hindsight, storage_device=storage_device)
            saving.restore(buffer._holder, reader.header, reader)
        saving.require_hindsight(buffer._holder, reader.header)
        buffer._device = None if device is None else torch.device(device)
        return buffer

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole buffer as plain values and tensors, for `fabric.save` or `torch.save`."""
        return saving.state_dict(self._holder)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the contents, priorities, beta and generator of a buffer that had the same options."""
        self._holder.before_changing()
        saving.load_state_dict(self._holder, state_dict)

    def __getstate__(self) -> tuple[Any, ...]:
        holder = self._holder
        return self.state_dict(), self._device, holder.folder, holder.hindsight, holder.storage_device

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        saved, *values = pickled  # Older pickles have fewer.
        unsaved = dict(zip(("device", "path", "hindsight", "storage_device"), values, strict=False))
        ReplayBuffer.__init__(self, **saving.options_of(saved), **unsaved)
        self.load_state_dict(saved)

    def _reduce_for_process(self) -> Any:
        return (_joined, (type(self), vars(self))) if self._holder.shared else super()._reduce_for_process()


def _joined(cls: type[ReplayBuffer], attributes: dict[str, Any]) -> ReplayBuffer:
    """Returns this process's face of a shared buffer that another one sent."""
    buffer = cls.__new__(cls)
    vars(buffer).update(attributes)
    return buffer
