"""A replay buffer with the calls that TorchRL's collectors and trainers make. It imports nothing of TorchRL."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection
from tensordict.utils import NestedKey

from batchwire.arguments import integer
from batchwire.batch import CPU
from batchwire.buffers import replay
from batchwire.buffers.columns import END, INDEX, MASK, WEIGHT
from batchwire.buffers.ring import DRAWS
from batchwire.buffers.sharing import SharedState
from batchwire.buffers.tensors import as_mask, as_tensor, on_host
from batchwire.errors import PlanError, SchemaError
from batchwire.rng import rng_key_of

__all__ = ["ReplayBuffer"]


class ReplayBuffer(replay.ReplayBuffer):
    """A `batchwire.ReplayBuffer` that stands in for TorchRL's `TensorDictReplayBuffer`.

    It takes a collector's batches in any shape, with time last, and its samples are `[batch_size]` transitions.
    A multi-process collector makes it shared.

    Args:
        capacity: The most transitions that it holds.
        batch_size: The size of a sample, where `sample` is given none, and in iteration.
        priority_key: The key of the TD errors, which TorchRL's losses write into a sample.
        **options: Those of `batchwire.ReplayBuffer`, such as `priority`, `n_step` and `device`.

    >>> buffer = ReplayBuffer(1000, batch_size=32)
    >>> index = buffer.extend(TensorDict({"observation": torch.rand(4, 10, 3)}, [4, 10]))
    >>> buffer.write_count, buffer.sample()["observation"].shape
    (40, torch.Size([32, 3]))
    """

    # `load` makes a buffer without this class's constructor.
    batch_size: int | None = None
    priority_key: NestedKey = "td_error"

    def __init__(
        self, capacity: int, batch_size: int | None = None, *, priority_key: NestedKey = "td_error", **options: Any
    ) -> None:
        self.batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)
        self.priority_key = priority_key
        super().__init__(capacity, **options)

    @property
    def write_count(self) -> int:
        """The transitions that all processes have added, with those that were overwritten since."""
        return int(self._counts().sum())

    @property
    def storage(self) -> SimpleNamespace:
        """For TorchRL alone. Its trainers move each sample to the storage's `device`, so that is the samples' one."""
        return SimpleNamespace(device=self._device or CPU, max_size=self.capacity, ndim=1)

    _storage = storage  # Without it, a multi-process collector would add made-up steps to fix the schema.

    @property
    def shared(self) -> bool:
        """For TorchRL's multi-process collectors, which call `share` if this is false."""
        return self._holder.shared is not None

    def share(self) -> Self:
        """Makes the buffer shared, with all that it holds. Call it while no other thread uses the buffer."""
        holder = self._holder
        if holder.storage_device:
            raise PlanError("a buffer with storage_device= cannot be shared. Keep it on the host, and give device=")
        if not holder.shared:
            private, saved = dict(vars(holder)), self.state_dict()
            try:
                holder.connect(SharedState.create(holder.folder))
                self.load_state_dict(saved)
            except BaseException:
                vars(holder).update(private)
                raise
        return self

    def add(self, step: Any, mask: Any = None) -> torch.Tensor:  # type: ignore[override]
        """Adds one step of each environment in `step`, and returns their `"index"`."""
        real = None if mask is None else as_mask(mask, tuple(_require_tensordict(step).batch_size))[..., None]
        return self.extend(_require_tensordict(step).unsqueeze(-1), real)

    def extend(  # type: ignore[override]
        self, steps: Any, mask: Any = None, *, envs: Any = None, priority: Any = None
    ) -> torch.Tensor:
        """Adds steps of batch size `[..., T]`, and returns the `"index"` of each unmasked one, in one dimension.

        The rows are dealt out in order among the buffer's environments, which are one by default. Steps that have
        `priority_key` get their priorities from it.
        """
        batch = tuple(_require_tensordict(steps).batch_size)
        chosen = np.arange(self.num_envs) if envs is None else self._holder.settings.environments(envs)
        if not batch or steps.numel() % len(chosen):
            raise SchemaError(
                f"extend takes steps that {len(chosen)} environments (num_envs) can share equally, with time last, "
                f"not the batch size {list(batch)}"
            )
        if "time" in steps.names[:-1]:
            raise SchemaError('extend takes time last, but an earlier dimension is named "time". Transpose the steps')
        if priority is None and self.priority and steps.get(self.priority_key, None) is not None:
            priority = self._errors_in(steps)
        real = torch.ones(batch, dtype=torch.bool, device=CPU)
        for flags in (mask, steps.get(MASK, None)):
            real = real if flags is None else real & on_host(as_mask(flags, batch))
        steps, shape = steps.exclude(INDEX, WEIGHT, MASK), (len(chosen), steps.numel() // len(chosen))
        # A row's trajectory goes on in the next batch only if the row has an environment to itself. In a shared buffer
        # it ends even then, since TorchRL's workers may drop a batch.
        if batch[-1] != shape[1] or (self.shared and batch[-1] > 1):
            last = _last_real(real) | _last_real(real.reshape(shape)).reshape(batch)
            steps[END] = last if END not in steps.keys(True) else last | on_host(as_mask(steps[END], batch))
        errors = None if priority is None else as_tensor("priority", priority)
        if errors is not None and errors.shape in (batch, (*batch, 1)):
            errors = errors.reshape(shape)
        self._holder.before_changing(adds=True)
        with self._holder.lock:
            before = self._counts()[chosen]
            self._holder.store_steps(steps.reshape(shape), real.reshape(shape), chosen, errors)
        kept = real.reshape(shape).numpy()
        return torch.from_numpy(((before[:, None] + kept.cumsum(1) - 1) * self.num_envs + chosen[:, None])[kept])

    def sample(self, batch_size: int | None = None, *arguments: Any, return_info: bool = False, **options: Any) -> Any:
        """Draws as `batchwire.ReplayBuffer` does. `return_info` adds a dict with the index and any weights."""
        if batch_size is None and self.batch_size is None:
            raise PlanError("the size of a sample is not known. Give batch_size= to sample() or to the buffer")
        batch = super().sample(self.batch_size if batch_size is None else batch_size, *arguments, **options)  # type: ignore[arg-type]
        return (batch, dict(batch.select(INDEX, WEIGHT, strict=False).items())) if return_info else batch

    def __iter__(self) -> Iterator[TensorDict]:
        """Yields samples without end."""
        while True:
            yield self.sample()

    def __getitem__(self, index: Any) -> Any:
        """Returns stored one-step transitions by an index, a slice or a mask, or one key of them all, as in TorchRL.

        The `"index"` of a sample serves as an index too.
        """
        if isinstance(index, str) or (isinstance(index, tuple) and all(isinstance(name, str) for name in index)):
            return self[:][index]
        with self._holder.lock:
            rows, counts, length = self.transitions(), self._counts(), self.capacity // self.num_envs
            stored = np.minimum(counts, length)
            places = index.cpu().numpy() if isinstance(index, torch.Tensor) else index
            if isinstance(places, slice) or np.asarray(places).dtype == bool or np.any(np.less(places, 0)):
                places = np.flatnonzero(np.arange(length)[:, None] < stored)[places]
            steps, envs = np.divmod(places, self.num_envs)
            if np.any(steps >= counts[envs]):
                raise IndexError(f"only {counts.sum()} transitions were added")
            ages = (counts[envs] - 1 - steps) % length
            return rows[stored.cumsum()[envs] - 1 - ages].exclude(END)

    def update_tensordict_priority(self, data: TensorDict) -> None:
        """Sets the priorities of a sample from its `priority_key`. A buffer that draws uniformly does nothing."""
        if self.priority:
            errors = self._errors_in(data)
            self.update_priority(data[INDEX], errors)

    def empty(self) -> None:
        """Drops all transitions, for every process. The draws that follow do not repeat the earlier ones."""
        holder = self._holder
        with holder.lock:
            draws = holder.ring.tally[DRAWS] if holder.ring else 0
            holder.replace_ring(lambda _: None, rng_key_of(holder.settings.seed, draws, "emptied"))

    def _errors_in(self, data: TensorDict) -> torch.Tensor:
        """Returns one TD error for each step. Of several, such as one for each agent, the largest counts."""
        errors = data.get(self.priority_key, None)
        if not isinstance(errors, torch.Tensor):
            raise SchemaError(f"the sample has no TD errors in {self.priority_key!r}. Give their key as priority_key=")
        return errors.detach().abs().unsqueeze(-1).flatten(data.batch_dims).amax(-1)

    def _counts(self) -> np.ndarray:
        """Returns the number of steps that each environment has ever added."""
        ring = self._holder.current_ring()
        return np.array(ring.counts.tolist() if ring else [0] * self.num_envs)

    def __getstate__(self) -> Any:
        return super().__getstate__(), self.batch_size, self.priority_key

    def __setstate__(self, pickled: Any) -> None:
        inherited, self.batch_size, self.priority_key = pickled
        super().__setstate__(inherited)


def _last_real(real: torch.Tensor) -> torch.Tensor:
    """Marks the last real step of each row."""
    return real & (real.cumsum(-1) == real.sum(-1, keepdim=True))


def _require_tensordict(steps: Any) -> Any:
    if not is_tensor_collection(steps):
        raise SchemaError(f"this buffer takes TensorDicts, not {type(steps).__name__}")
    return steps
