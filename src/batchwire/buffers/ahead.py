"""What a loader needs of a replay buffer: samples that are drawn ahead of their use, by the loader's own generator."""

from collections.abc import Callable

import torch

from batchwire.buffers.columns import Tensors
from batchwire.buffers.draws import Request
from batchwire.buffers.replay import ReplayBuffer
from batchwire.errors import PlanError
from batchwire.rng import rng_key_of


class SamplesAhead:
    """`ReplayBuffer.sample` in two halves. `draw` changes nothing, and `count` is for a sample that is really used."""

    def __init__(self, replay: ReplayBuffer) -> None:
        if replay._holder.storage_device:
            raise PlanError(
                "a loader works on the host, but this buffer has a storage_device. Call replay.sample, which does not "
                "wait for the device, and augment in torch"
            )
        self._replay = replay

    @property
    def device(self) -> torch.device | None:
        """Where the buffer would move its samples."""
        return self._replay._device

    def wait_for_turn(self) -> None:
        """Waits or raises where `sample` would, for `samples_per_insert` and `min_size`."""
        holder = self._replay._holder
        if holder.limit:
            holder.limit.before_sampling(holder.current_ring, None)
        if not holder.has_min_size:
            with holder.lock:
                holder.filled_ring()

    def count(self, size: int) -> None:
        """Waits for the turn of a sample that is about to be used, and counts it against `samples_per_insert`."""
        holder = self._replay._holder
        if holder.limit:
            self.wait_for_turn()
            with holder.lock:
                holder.limit.count(holder.filled_ring(), size)

    def draw(
        self, size: int, seed: int, epoch: int, position: int, settled: Callable[[], None] | None = None
    ) -> Tensors:
        """Returns the leaves of a sample. It calls `settled` once no later call on the buffer can change them."""
        holder = self._replay._holder
        with holder.lock:
            if not holder.ring or not holder.ring.stored.any():
                raise PlanError("the buffer is empty, so its keys are not known. Add a step before making the loader")
            rng_key = rng_key_of(seed, epoch, f"replay {holder.settings.seed}")
            request = Request(size, rng_key, position, holder.settings.beta)
            if settled:
                settled()
            return holder.draw(holder.ring, request, None)
