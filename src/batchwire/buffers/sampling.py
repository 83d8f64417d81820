"""Makes the leaves of a sample: it draws slots, follows them, and reads transitions or sequences."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchwire.arguments import Checks, integer
from batchwire.buffers.columns import INDEX, IS_INIT, MASK, REWARD, STEPS, WEIGHT, Tensors
from batchwire.buffers.draws import Request, draw_episodes, draw_runs, draw_steps, draw_stored, draw_uniform
from batchwire.buffers.hindsight import Hindsight, relabel
from batchwire.buffers.ring import Ring
from batchwire.buffers.ring_tensors import RingTensors
from batchwire.buffers.rows import RING, copy_out, remainder
from batchwire.buffers.stretches import Stretches, follow
from batchwire.buffers.tensors import spread
from batchwire.buffers.trajectories import before, stopping_flags
from batchwire.errors import PlanError
from batchwire.native.jit import Ints, hot_brief_kernel, kernel, routine
from batchwire.native.memory import array_at


class Sequences(NamedTuple):
    """The options of `sample` for sequences. A `length` of `None` stands for whole episodes."""

    length: int | None
    burn_in: int
    cross_episodes: bool

    @classmethod
    def checked(cls, length: Any, burn_in: Any, cross_episodes: Any) -> "Sequences":
        burn_in = integer("burn_in", burn_in, 0)
        if length is not None and not isinstance(length, str):
            return cls(integer("length", length, 1), burn_in, bool(cross_episodes))
        if burn_in or cross_episodes:
            raise PlanError(f"{'burn_in' if burn_in else 'cross_episodes'}= needs a number in length=, not {length!r}")
        if length != "episode":
            raise Checks().refusal("length", 'an integer or "episode"', length)
        return cls(None, 0, False)


def plain_sample(ring: Ring, size: int, rng_key: int, call: int, beta: float) -> Tensors:
    """Returns one-step transitions from the host, in as few calls as can be."""
    if not (ring.tree or ring.pools):
        leaves, targets = ring.room_for((size,))
        leaves[INDEX] = numbers = ring.allocate((size,), (1,), torch.int64)
        _sample_evenly(ring.address, targets, numbers.data_ptr(), size, rng_key, call)
        return leaves
    slots, index, weights = np.empty(size, np.int64), np.empty(size, np.int64), None
    if ring.tree:
        weights = ring.tree.draw(slots, rng_key, call, beta)
    else:
        draw_uniform(ring, slots, rng_key, call)
    _index(slots, ring.counts, ring.length, index)
    leaves = ring.read(slots, slots, (size,))
    if weights is not None:
        leaves[WEIGHT] = torch.from_numpy(weights)
    leaves[INDEX] = torch.from_numpy(index)
    return leaves


def any_sample(
    ring: RingTensors,
    request: Request,
    sequences: Sequences | None,
    n_step: int,
    gamma: float,
    hindsight: Hindsight | None,
) -> Tensors:
    """Returns the leaves of a sample with any options. Its "index" has the batch size."""
    if sequences is None:
        starts, weights = draw_steps(ring, request)
        found = follow(ring, starts, (request.size,), n_step)
    else:
        if hindsight and sequences.cross_episodes:
            raise PlanError("cross_episodes=True cannot combine with hindsight=, which gives a sequence one goal")
        starts, weights, found = _draw_sequences(ring, request, sequences, n_step)
    leaves, dims = ring.read(found.firsts, found.lasts), found.indices.ndim
    rewards = {key: ring.read_key(key, found.slots) for key in (ring.columns.rewards if n_step > 1 else [])}
    if hindsight:
        goals, rewards[REWARD] = relabel(hindsight, ring, request, starts, found, leaves)
        leaves |= goals
    for key, reward in rewards.items():
        leaves[key] = _discounted(reward, dims, gamma) if n_step > 1 else reward.squeeze(dims)
    if n_step > 1:
        # In the reward's shape, so that `gamma ** steps` cannot broadcast against it by mistake.
        reward = leaves[ring.columns.rewards[0]]
        leaves[STEPS] = spread((found.slots >= 0).sum(-1), reward).expand_as(reward).contiguous()
    if sequences is not None:
        _mark_sequences(leaves, ring, found)
        weights = None if weights is None else weights[:, None] * leaves[MASK]
    if weights is not None:
        leaves[WEIGHT] = weights
    leaves[INDEX] = found.indices
    return leaves


def _draw_sequences(
    ring: RingTensors, request: Request, sequences: Sequences, n_step: int
) -> tuple[Tensor, Tensor | None, Stretches]:
    ring.columns.require_episodes("sequences")
    length, burn_in, cross = sequences
    if length is None:
        (starts, weights), width = draw_episodes(ring, request)
    else:
        width = burn_in + length
        starts, weights = draw_runs(ring, request, burn_in, width) if cross else draw_steps(ring, request)
    return starts, weights, follow(ring, starts, (request.size, width), n_step, 0 if cross else burn_in, cross)


def _mark_sequences(leaves: Tensors, ring: RingTensors, found: Stretches) -> None:
    """Adds the mask and any "is_init", and stops traces before padding and before a new trajectory."""
    real = leaves[MASK] = found.indices >= 0
    breaks = ~real
    if found.is_init is not None:
        breaks |= found.is_init
        flag = next(leaves[key] for key in ring.columns.flags if ring.columns.is_flag(key))
        stored = leaves[IS_INIT] if IS_INIT in leaves else torch.zeros_like(flag)
        leaves[IS_INIT] = stored.masked_fill(spread(found.is_init, stored), 1)
    leaves |= stopping_flags(leaves, ring.columns.flags, real & before(breaks))


def _discounted(rewards: Tensor, dim: int, gamma: float) -> Tensor:
    """Sums rewards over the steps of each stretch, which are dimension `dim`. The sum of integer rewards is float32."""
    outer, steps, inner = rewards.shape[:dim], rewards.shape[dim], rewards.shape[dim + 1 :]
    flat = rewards.double().reshape(math.prod(outer), steps, *inner)
    if flat.is_cpu:
        total = torch.from_numpy(np.einsum("wn...,n->w...", flat.numpy(), gamma ** np.arange(steps), order="C"))
    else:
        discounts = gamma ** torch.arange(steps, dtype=torch.float64, device=flat.device)
        total = (flat.movedim(1, -1) * discounts).sum(-1)
    return total.reshape(outer + inner).to(rewards.dtype if rewards.is_floating_point() else torch.float32)


@kernel
def _sample_evenly(address: int, packed: bytes, index: int, size: int, rng_key: int, call: int) -> None:
    """`draw_uniform`, `_index` and `read_rows` in one call."""
    ring, slots = array_at(address, 1, RING)[0], np.empty(size, np.int64)
    counts = array_at(ring.counts, ring.num_envs, np.int64)
    draw_stored(counts, ring.length, rng_key, call, slots)
    _write_index(slots, counts, ring.length, array_at(index, size, np.int64))
    copy_out(ring, np.frombuffer(packed, np.int64), slots, slots)


@hot_brief_kernel
def _index(slots: Ints, counts: Ints, length: int, index: Ints) -> None:
    _write_index(slots, counts, length, index)


@routine
def _write_index(slots: Ints, counts: Ints, length: int, index: Ints) -> None:
    for i in range(len(slots)):
        env = np.uint64(slots[i]) // np.uint64(length)  # Without signs, a division is one instruction.
        newest = counts[env] - 1
        step = newest - remainder(newest - slots[i] + np.int64(env) * length, length)
        index[i] = step * len(counts) + np.int64(env)
