"""What a loader needs of a replay buffer: samples that are drawn ahead of their use, by the loader's own generator."""

from collections.abc import Callable

import torch

from batchwire.buffers import sampling
from batchwire.buffers.columns import Tensors
from batchwire.buffers.device_ring import tensors_of
from batchwire.buffers.draws import Request
from batchwire.buffers.replay import ReplayBuffer
from batchwire.buffers.ring import Ring
from batchwire.errors import PlanError
from batchwire.rng import rng_key_of


class SamplesAhead:
    """`ReplayBuffer.sample` in two halves. `draw` changes nothing, and `count` is for a sample that is really used."""

    def __init__(self, replay: ReplayBuffer) -> None:
        if replay._storage_device:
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
        replay = self._replay
        if replay._limit:
            replay._limit.before_sampling(replay._current_ring, None)
        if not replay._has_min_size:
            with replay._lock:
                replay._filled_ring()

    def count(self, size: int) -> None:
        """Waits for the turn of a sample that is about to be used, and counts it against `samples_per_insert`."""
        replay = self._replay
        if replay._limit:
            self.wait_for_turn()
            with replay._lock:
                replay._limit.count(replay._filled_ring(), size)

    def draw(
        self, size: int, seed: int, epoch: int, position: int, settled: Callable[[], None] | None = None
    ) -> Tensors:
        """Returns the leaves of a sample. It calls `settled` once no later call on the buffer can change them."""
        replay = self._replay
        with replay._lock:
            ring, settings = replay._ring, replay._settings
            if not isinstance(ring, Ring) or not ring.stored.any():
                raise PlanError("the buffer is empty, so its keys are not known. Add a step before making the loader")
            rng_key = rng_key_of(seed, epoch, f"replay {settings.seed}")
            request = Request(size, rng_key, position, settings.priority.beta if settings.priority else 0.0)
            if settled:
                settled()
            if replay._is_plain:
                leaves = sampling.plain_sample(ring, *request)
            else:
                options = (None, settings.n_step, settings.gamma, replay._hindsight)
                leaves = sampling.any_sample(tensors_of(ring), request, *options)
            if replay._forked:
                ring.require_unchanged()
        return leaves
