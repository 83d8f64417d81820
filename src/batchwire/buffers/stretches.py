"""Follows drawn slots into sequences and stretches.

A *stretch* is the up to `n_step` consecutive steps whose rewards one transition sums. It stops at a trajectory's end
and at the newest step.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchwire.buffers.ring_tensors import HostTensors, RingTensors
from batchwire.native.jit import Bytes, Ints, hot_brief_kernel


class Stretches(NamedTuple):
    """Each tensor starts with the sample's batch size, and has -1 for padding."""

    indices: Tensor
    firsts: Tensor
    lasts: Tensor
    slots: Tensor
    """The `n_step` slots of each stretch."""
    is_init: Tensor | None = None
    """Marks the first steps of trajectories, if a sequence can have one elsewhere than at its start."""


def follow(
    ring: RingTensors, starts: Tensor, batch: tuple[int, ...], n_step: int, burn_in: int = 0, cross: bool = False
) -> Stretches:
    """Lays out sequences that have `burn_in` steps before their start. Unless they `cross`, each has one trajectory."""
    if isinstance(ring, HostTensors) and not burn_in and not cross:
        size = math.prod(batch)
        index, firsts, lasts = (np.empty(size, np.int64) for _ in range(3))
        slots = np.empty((size, n_step), np.int64)
        _follow(starts.numpy(), ring.ring.counts, ring.ring.ends, index, firsts, lasts, slots)
        arrays = index.reshape(batch), firsts.reshape(batch), lasts.reshape(batch), slots.reshape(*batch, n_step)
        found = Stretches(*map(torch.from_numpy, arrays))
    else:
        found = _follow_in_torch(ring, starts, batch, n_step, burn_in, cross)
    return _stopped_where_an_agent_ends(ring, found) if n_step > 1 and ring.columns.group_flags else found


def _follow_in_torch(
    ring: RingTensors, starts: Tensor, batch: tuple[int, ...], n_step: int, burn_in: int, cross: bool
) -> Stretches:
    envs, first = ring.locate(starts[:, None])
    if n_step == 1 and len(batch) == 1:
        return Stretches((first * len(ring.counts) + envs)[:, 0], starts, starts, starts[:, None])
    width, oldest = batch[1] if len(batch) > 1 else 1, ring.oldest[envs]
    steps = first + ring.arange(-burn_in, width - burn_in + n_step - 1)
    stored = (steps >= oldest) & (steps < ring.counts[envs])
    is_init = torch.where(steps == oldest, ring.oldest_is_first[envs], ring.ends[ring.slots_at(envs, steps - 1)] != 0)
    trajectory = is_init.cumsum(1)
    real = (stored if cross else stored & (trajectory == trajectory[:, burn_in, None]))[:, :width]
    ahead = ring.arange(0, width)[:, None] + ring.arange(0, n_step)
    inside = real[..., None] & stored[:, ahead] & (trajectory[:, ahead] == trajectory[:, :width, None])
    slots = torch.where(inside, ring.slots_at(envs, steps)[:, ahead], -1).reshape(*batch, n_step)
    index = torch.where(real, steps[:, :width] * len(ring.counts) + envs, -1).reshape(batch)
    return Stretches(index, slots[..., 0], _last(slots), slots, is_init[:, :width] & real if burn_in or cross else None)


def _stopped_where_an_agent_ends(ring: RingTensors, found: Stretches) -> Stretches:
    """Shortens the stretches. The other agents' episode goes on."""
    flags = [ring.read_key(key, found.slots).reshape(*found.slots.shape, -1) for key in ring.columns.group_flags]
    ended = torch.cat(flags, -1).any(-1).long()
    slots = torch.where(ended.cumsum(-1) > ended, -1, found.slots)
    return found._replace(slots=slots, lasts=_last(slots))


def _last(slots: Tensor) -> Tensor:
    return slots.gather(-1, ((slots >= 0).sum(-1, keepdim=True) - 1).clamp(min=0))[..., 0]


@hot_brief_kernel
def _follow(starts: Ints, counts: Ints, ends: Bytes, index: Ints, firsts: Ints, lasts: Ints, stretches: Ints) -> None:
    """Writes, for each step of each sequence, its index and slot, and the slots of its stretch with their last."""
    length, steps, n_step = len(ends) // len(counts), len(index) // len(starts), stretches.shape[1]
    for i in range(len(starts)):
        env, position = divmod(starts[i], length)
        newer = (counts[env] - 1 - position) % length
        reach = 1
        while (
            reach < steps + n_step - 1 and reach <= newer and not ends[env * length + (position + reach - 1) % length]
        ):
            reach += 1
        for j in range(steps):
            out, last = i * steps + j, -1
            for k in range(n_step):
                stretches[out, k] = -1
                if j + k < reach:
                    last = starts[i] + j + k - (length if position + j + k >= length else 0)
                    stretches[out, k] = last
            firsts[out], lasts[out] = stretches[out, 0], last
            index[out] = (counts[env] - 1 - newer + j) * len(counts) + env if j < reach else -1
