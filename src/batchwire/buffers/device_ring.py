"""A ring in the memory of a device, for `storage_device=`. Adding, drawing and updating never wait for it.

No shape may depend on a value, since the host would have to read it. So what is not to be written goes to a *spare*
slot after the last one. The slot after that, which is also slot -1, stays zeros for padding.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchwire.buffers.arena import Arena
from batchwire.buffers.columns import IS_INIT, TRAJECTORY_ID, Columns, Tensors
from batchwire.buffers.priorities import LIMIT, Prioritized, as_update
from batchwire.buffers.ring import Ring
from batchwire.buffers.ring_tensors import HostTensors, RingTensors
from batchwire.dtypes import as_dtype, dtype_name
from batchwire.errors import PlanError, warn_user
from batchwire.native.jit import Ints
from batchwire.schema import Key

_HOST = "cpu"  # Its storage is a `Ring`, which is quicker there.
_SPLITMIX = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64).view(np.int64).tolist()


def checked_device(device: Any, **others: object) -> torch.device | None:
    """Returns the argument `storage_device`, or `None` for the host. `others` are the options that it excludes."""
    if device is None or torch.device(device).type == _HOST:
        return None
    for name, value in others.items():
        if value:
            raise PlanError(
                f"storage_device= cannot combine with {name}=. Leave out one; device= moves only the samples"
            )
    try:
        return torch.zeros(1, dtype=torch.float64, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise PlanError(f"storage_device must be present and have float64, unlike {device}: {error}") from error


class DeviceRing(RingTensors):
    """Holds a tensor for each key. It is saved by way of a `Ring`."""

    def __init__(self, columns: Columns, num_envs: int, length: int, prioritised: bool, device: torch.device) -> None:
        self.columns, self.length, self.device, self.tally = columns, length, device, [0, 0, 0]
        self._spare = num_envs * length

        def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            with torch.inference_mode(False):  # A tensor made in that mode could not be written to outside it.
                return torch.zeros(shape, dtype=dtype, device=device)

        slots = (self._spare + 2,)
        self._leaves = {key: zeros(slots + spec.dims, _indexable(spec.dtype)) for key, spec in columns.specs.items()}
        self.counts, self.ends = zeros((num_envs,), torch.int64), zeros(slots, torch.bool)
        self.dropped_ends, self._refused = zeros((num_envs,), torch.bool), zeros((), torch.bool)
        self._priorities = zeros(slots, torch.float64) if prioritised else None
        self._ceiling = zeros((), torch.float64).add_(1)
        # What the host knows of `counts`. After a mask that was on the device, they may be higher.
        self._known_counts, self._knows_all = np.zeros(num_envs, np.int64), True

    @classmethod
    def of(cls, ring: Ring, device: torch.device) -> "DeviceRing":
        """Copies a ring that has no pools."""
        copy = cls(ring.columns, len(ring.counts), ring.length, bool(ring.tree), device)
        slots = np.arange(copy._spare)
        for key, leaf in copy._leaves.items():
            leaf[:-2] = ring.read_key(key, slots).view(leaf.dtype).to(device)
        copy.ends[:-2] = torch.from_numpy(ring.ends != 0).to(device)
        copy.counts.copy_(torch.from_numpy(ring.counts))
        copy.dropped_ends.copy_(torch.from_numpy(ring.dropped_ends != 0))
        if ring.tree and copy._priorities is not None:
            copy._priorities[:-2] = torch.from_numpy(ring.tree.leaves).to(device)
            copy._ceiling.copy_(torch.from_numpy(ring.tree.ceiling)[0])
        copy.tally, copy._known_counts = list(ring.tally), ring.counts.copy()
        return copy

    def to_host(self) -> Ring:
        if self._refused:
            warn_user(
                "An update of this buffer changed nothing, since it had a td_error that was not finite, or an index "
                "that was not from a sample. With storage_device=, the update itself cannot raise."
            )
            self._refused.zero_()
        ring = Ring(self.columns, len(self.counts), self.length, {}, self._priorities is not None, Arena())
        ring.counts[:], ring.ends[:] = self.counts.cpu().numpy(), self.ends[:-2].cpu().numpy()
        ring.dropped_ends[:], ring.tally[:] = self.dropped_ends.cpu().numpy(), np.array(self.tally, np.int64).data
        filled = (np.arange(self.length) < ring.counts[:, None]).reshape(-1)
        for key, leaf in self._leaves.items():
            ring.write(np.where(filled, np.arange(self._spare), -1), {key: leaf[:-2]})
        if ring.tree and self._priorities is not None:
            ring.tree.leaves[:], ring.tree.ceiling[0] = self._priorities[:-2].cpu().numpy(), float(self._ceiling)
        return ring

    @property
    def priorities(self) -> Tensor | None:
        return None if self._priorities is None else self._priorities[:-2]

    @property
    def stored(self) -> Ints:
        """How many steps each environment has in store. It waits for the device if the host cannot know."""
        if not self._knows_all and self._known_counts.min() < self.length:
            self._known_counts, self._knows_all = self.counts.cpu().numpy().copy(), True
        return np.minimum(self._known_counts, self.length)

    @property
    def nbytes(self) -> int:
        tensors = [*self._leaves.values(), self.counts, self.ends, self._priorities]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def require_unchanged(self) -> None:
        """No other process can write to this ring."""

    def has_run_of(self, steps: int) -> bool:
        return steps <= self.length and bool(self._known_counts.max() >= steps or self.stored.max() >= steps)

    def store(
        self, leaves: Tensors, steps: int, real: Tensor | None, cuts: Tensor | None, priorities: Any, envs: Ints | None
    ) -> None:
        """Copies in `steps` steps of each of `envs`. The arguments are those of `Ring.store`."""
        shape = (len(self.counts) if envs is None else len(envs), steps)
        given = {
            key: leaf.view(self._leaves[key].dtype).reshape(shape + self.columns.specs[key].dims).to(self.device)
            for key, leaf in leaves.items()
        }
        marks = [None if mark is None else mark.reshape(shape).to(self.device) for mark in (real, cuts)]
        marks.append(None if priorities is None else torch.from_numpy(priorities).reshape(shape).to(self.device))
        chosen = self.arange(0, shape[0]) if envs is None else torch.from_numpy(envs).to(self.device)
        # Within a piece no slot is written twice, and the step before the piece stays in store.
        piece = max(1, self.length - 1)
        for start in range(0, steps, piece):
            part = slice(start, min(start + piece, steps))
            parts = [None if mark is None else mark[:, part] for mark in marks]
            self._append({key: leaf[:, part] for key, leaf in given.items()}, chosen, part.stop - start, *parts)
        if real is None or real.is_cpu:
            added = steps if real is None else real.numpy().reshape(shape).sum(1)
            self._known_counts[slice(None) if envs is None else envs] += added
        else:
            self._knows_all = False

    def _append(
        self, leaves: Tensors, envs: Tensor, count: int, real: Tensor | None, cuts: Tensor | None, given: Tensor | None
    ) -> None:
        if real is None:
            real = self.ends.new_ones((len(envs), count))
        before = self.counts[envs]
        steps = before[:, None] + real.cumsum(1) - 1
        places = self.slots_at(envs[:, None], steps)
        slots = torch.where(real, places, self._spare)
        dropped = torch.where(steps[:, -1] >= before, self.ends[places[:, -1]], self.dropped_ends[envs])
        ended = torch.zeros_like(real) if cuts is None else cuts
        for key, leaf in leaves.items():
            self._leaves[key].index_put_((slots,), leaf)
            if self.columns.is_flag(key):
                ended = ended | leaf.reshape(real.shape)
        self.ends.index_put_((slots,), ended)
        if self.length > 1 and (IS_INIT in leaves or TRAJECTORY_ID in leaves):
            self._cut_before_starts(leaves, self.slots_at(envs[:, None], steps - 1), real & (steps > 0))
        if self._priorities is not None:
            self._priorities.index_put_((slots,), self._ceiling.expand(real.shape) if given is None else given)
            if given is not None:
                self._raise_ceiling(given.masked_fill(~real, 0))
        self.dropped_ends.index_put_((envs,), dropped)
        self.counts.index_put_((envs,), steps[:, -1] + 1)

    def _cut_before_starts(self, leaves: Tensors, previous: Tensor, has_previous: Tensor) -> None:
        starts = torch.zeros_like(has_previous)
        for key in leaves.keys() & {IS_INIT, TRAJECTORY_ID}:
            differs = leaves[key] != (0 if key == IS_INIT else self._leaves[key][previous])
            starts = starts | differs.reshape(*previous.shape, -1).any(-1)
        self.ends.index_fill_(0, torch.where(starts & has_previous, previous, self._spare).reshape(-1), True)

    def _raise_ceiling(self, priorities: Tensor) -> None:
        self._ceiling.copy_(self._ceiling.maximum(priorities.max()))

    def cut(self, mask: Tensor | None = None) -> None:
        """Ends the trajectory at the newest step of each environment in `mask`."""
        chosen = self.counts > 0 if mask is None else (self.counts > 0) & mask.to(self.device)
        newest = self.slots_at(self.arange(0, len(self.counts)), self.counts - 1)
        self.ends.index_fill_(0, torch.where(chosen, newest, self._spare), True)

    def update_priority(self, index: Any, td_error: Any, priority: Prioritized) -> None:
        indices, errors = (tensor.detach().to(self.device).reshape(-1) for tensor in as_update(index, td_error))
        if self._priorities is None or not len(indices):
            return
        values = (errors.double().abs() + priority.eps) ** priority.alpha
        slots, foreign = self.slots_of(indices)
        slots = self._accepted(slots, foreign | ((indices != -1) & ~(errors.isfinite() & (values < LIMIT))))
        self._priorities.index_put_((self._last_of_each(slots),), values)
        self._raise_ceiling(values.masked_fill(slots == self._spare, 0))

    def write(self, slots: Tensor, leaves: Tensors, foreign: Tensor) -> None:
        given = {key: leaf.view(self._leaves[key].dtype).to(self.device) for key, leaf in leaves.items()}
        slots = self._last_of_each(self._accepted(slots, foreign))
        for key, leaf in given.items():
            self._leaves[key].index_put_((slots,), leaf)

    def _accepted(self, slots: Tensor, bad: Tensor) -> Tensor:
        """Puts the spare slot in the place of -1, and of every slot if any item is bad."""
        refused = bad.any()
        self._refused.logical_or_(refused)
        return slots.masked_fill((slots < 0) | refused, self._spare)

    def _last_of_each(self, slots: Tensor) -> Tensor:
        """Puts the spare slot in the place of each slot that comes again. A GPU would write them in any order."""
        ordered, order = slots.sort(stable=True)
        again = torch.cat([ordered[1:] == ordered[:-1], torch.zeros_like(ordered[:1], dtype=torch.bool)])
        return slots.scatter(0, order, ordered.masked_fill(again, self._spare))

    def uniforms(self, rng_key: int, call: int, count: int) -> Tensor:
        seed = int(_bits(rng_key, np.array([call], np.int64))[0])
        draws: Tensor = _shifted(_bits(seed, self.arange(0, count)), 11).double() * 2.0**-53
        return draws

    def read(self, firsts: Tensor, lasts: Tensor) -> Tensors:
        return {key: self.read_key(key, lasts if key[0] == "next" else firsts) for key in self._leaves}

    def read_key(self, key: Key, slots: Tensor) -> Tensor:
        values, dtype = self._leaves[key][slots], self.columns.specs[key].dtype
        return values if values.dtype == dtype else values.view(dtype)

    def steps_to_end(self, slots: Tensor) -> Tensor:
        envs, steps = self.locate(slots)
        base, passed = envs * self.length, self.ends.cumsum(0)

        def next_end(start: Tensor) -> Tensor:
            return torch.searchsorted(passed, passed[start] - self.ends[start].long(), right=True)

        ahead = next_end(slots)
        ahead = torch.where(ahead < base + self.length, ahead, next_end(base) + self.length)
        return (ahead - slots).minimum(self.counts[envs] - 1 - steps)


AnyRing = Ring | DeviceRing


def tensors_of(ring: AnyRing) -> RingTensors:
    return HostTensors(ring) if isinstance(ring, Ring) else ring


def host_ring(ring: AnyRing) -> Ring:
    """Returns the ring, or a copy of it if it is on a device."""
    return ring if isinstance(ring, Ring) else ring.to_host()


def _indexable(dtype: torch.dtype) -> torch.dtype:
    """torch cannot index the wide unsigned integers and the 8-bit floats everywhere, so they are held as integers."""
    is_rare = dtype_name(dtype).startswith(("uint16", "uint32", "uint64", "float8"))
    return as_dtype(f"int{8 * dtype.itemsize}") if is_rare else dtype


def _bits(rng_key: int, counters: Any) -> Any:
    """This is `rng.bits` for an array or a tensor of int64, since torch has no arithmetic on uint64."""
    value = (counters + 1) * _SPLITMIX[0] + rng_key
    value = (value ^ _shifted(value, 30)) * _SPLITMIX[1]
    value = (value ^ _shifted(value, 27)) * _SPLITMIX[2]
    return value ^ _shifted(value, 31)


def _shifted(value: Any, places: int) -> Any:
    """Shifts to the right as if the values had no sign."""
    return (value >> places) & (2 ** (64 - places) - 1)
