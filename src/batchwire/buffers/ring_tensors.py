"""A ring seen through torch, so that each way of sampling is written once for the host and for a device.

The "index" of step number `t` of environment `e` is `t * num_envs + e`, so it outlives its slot.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from batchwire.buffers.columns import Columns, Tensors
from batchwire.buffers.ring import Ring
from batchwire.errors import SchemaError
from batchwire.native.jit import Bytes, Ints, hot_brief_kernel
from batchwire.rng import uniforms
from batchwire.schema import Key


class RingTensors(ABC):
    """The attributes mean what they do in a `Ring`."""

    columns: Columns
    length: int
    counts: Tensor
    ends: Tensor
    dropped_ends: Tensor

    @property
    @abstractmethod
    def priorities(self) -> Tensor | None:
        """Each slot's priority, if the buffer draws by them."""

    @abstractmethod
    def has_run_of(self, steps: int) -> bool:
        """Whether some environment has so many steps in store."""

    @abstractmethod
    def uniforms(self, rng_key: int, call: int, count: int) -> Tensor:
        """Returns the first `count` draws of `rng.uniform` at the position `call`."""

    @abstractmethod
    def read(self, firsts: Tensor, lasts: Tensor) -> Tensors:
        """Returns new tensors, with the keys under "next" from the slots `lasts`, and the others from `firsts`."""

    @abstractmethod
    def read_key(self, key: Key, slots: Tensor) -> Tensor:
        """Returns the values in `slots` of one key under "next"."""

    @abstractmethod
    def write(self, slots: Tensor, leaves: Tensors, foreign: Tensor) -> None:
        """Replaces values, unless any index was `foreign`. It passes over -1, and a slot's last value counts."""

    @abstractmethod
    def steps_to_end(self, slots: Tensor) -> Tensor:
        """Counts the stored steps that follow each of these in its trajectory."""

    @property
    def oldest(self) -> Tensor:
        """The number of each environment's oldest stored step."""
        return (self.counts - self.length).clamp(min=0)

    @property
    def oldest_is_first(self) -> Tensor:
        """Whether each environment's oldest stored step starts a trajectory."""
        return (self.counts <= self.length) | (self.dropped_ends != 0)

    def arange(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, out=self.counts.new_empty(stop - start), device=self.counts.device)

    def slots_at(self, envs: Tensor, steps: Tensor) -> Tensor:
        return envs * self.length + steps % self.length

    def locate(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the environment and the number of the step in each slot."""
        envs = slots // self.length
        newest = self.counts[envs] - 1
        return envs, newest - (newest - slots) % self.length

    def slots_of(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each index's slot, or -1 for padding and overwritten steps; and marks those of no sample."""
        envs, steps = index % len(self.counts), index // len(self.counts)
        foreign = (index < -1) | (steps >= self.counts[envs])
        return torch.where(steps >= self.oldest[envs], self.slots_at(envs, steps), -1), foreign


class HostTensors(RingTensors):
    """Views the memory of a `Ring`, for as long as the buffer's lock is held."""

    def __init__(self, ring: Ring) -> None:
        self.ring, self.columns, self.length = ring, ring.columns, ring.length
        self.counts, self.ends, self.dropped_ends = map(torch.from_numpy, (ring.counts, ring.ends, ring.dropped_ends))

    @property
    def priorities(self) -> Tensor | None:
        return torch.from_numpy(self.ring.tree.leaves) if self.ring.tree else None

    def has_run_of(self, steps: int) -> bool:
        return bool(self.ring.stored.max() >= steps)

    def uniforms(self, rng_key: int, call: int, count: int) -> Tensor:
        return torch.from_numpy(uniforms(rng_key, np.array([call]), count)[0])

    def read(self, firsts: Tensor, lasts: Tensor) -> Tensors:
        return self.ring.read(firsts.numpy().ravel(), lasts.numpy().ravel(), tuple(firsts.shape))

    def read_key(self, key: Key, slots: Tensor) -> Tensor:
        return self.ring.read_key(key, slots.contiguous().numpy())

    def write(self, slots: Tensor, leaves: Tensors, foreign: Tensor) -> None:
        if foreign.any():
            raise SchemaError(f"the index at position {int(foreign.nonzero()[0])} is not from a sample of this buffer")
        self.ring.write(slots.numpy(), leaves)

    def steps_to_end(self, slots: Tensor) -> Tensor:
        return torch.from_numpy(_steps_to_end(slots.numpy(), self.ring.counts, self.ring.ends))


@hot_brief_kernel
def _steps_to_end(slots: Ints, counts: Ints, ends: Bytes) -> Ints:
    length, found = len(ends) // len(counts), np.empty(len(slots), np.int64)
    for i in range(len(slots)):
        env, position = divmod(slots[i], length)
        newer, steps = (counts[env] - 1 - position) % length, 0
        while steps < newer and not ends[env * length + position]:
            position, steps = position + 1 if position + 1 < length else 0, steps + 1
        found[i] = steps
    return found
