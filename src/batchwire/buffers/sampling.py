"""Draws slots of the ring, and reads them as transitions or sequences.

A *stretch* is the up to `n_step` consecutive steps whose rewards one transition sums. Stretches and sequences stop at a
trajectory's end and at the newest step.

The "index" of step number `t` of environment `e` is `t * num_envs + e`, so it outlives its slot.
"""

import numpy as np
import torch

from batchwire.buffers.columns import INDEX, MASK, STEPS, WEIGHT, Tensors
from batchwire.buffers.ring import Ring
from batchwire.buffers.trajectories import before, stopping_flags
from batchwire.native.indices import stretch_of
from batchwire.native.jit import Bytes, Floats, Ints, brief_kernel
from batchwire.rng import below


def draw_uniform(ring: Ring, slots: Ints, rng_key: int, call: int) -> None:
    """Fills `slots` with stored ones, drawn with replacement. `call` counts the buffer's earlier draws."""
    _draw(ring.counts, ring.length, rng_key, call, np.empty(len(ring.counts) + 1, np.int64), slots)


def read_sample(
    ring: Ring, starts: Ints, weights: Floats | None, batch: tuple[int, ...], n_step: int, gamma: float
) -> Tensors:
    """Returns the leaves of a sample whose batch size is `[len(starts)]` or `[len(starts), length]`."""
    index = np.empty(batch, np.int64)
    if n_step == 1 and len(batch) == 1:
        firsts = lasts = starts
        _index(starts, ring.counts, ring.length, index)
    else:
        firsts, lasts = np.empty(index.size, np.int64), np.empty(index.size, np.int64)
        stretches = np.empty((index.size, n_step), np.int64)
        _follow(starts, ring.counts, ring.ends, index.reshape(-1), firsts, lasts, stretches)
        if n_step > 1 and ring.columns.group_flags:
            lasts = _stop_where_an_agent_ends(ring, stretches)
    leaves = ring.read(firsts, lasts, batch)
    if n_step > 1:
        for key in ring.columns.rewards:
            leaves[key] = _discounted(ring.read_key(key, stretches), gamma).view(leaves[key].shape)
        shape = leaves[ring.columns.rewards[0]].shape
        # In the reward's shape, so that `gamma ** steps` cannot broadcast against it by mistake.
        steps = np.count_nonzero(stretches >= 0, axis=1).repeat(shape[len(batch) :].numel())
        leaves[STEPS] = torch.from_numpy(steps.reshape(shape))
    if len(batch) > 1:
        real = index >= 0
        leaves[MASK] = torch.from_numpy(real)
        leaves |= stopping_flags(leaves, ring.columns.flags, leaves[MASK] & before(~leaves[MASK]))
        weights = None if weights is None else weights[:, None] * real
    if weights is not None:
        leaves[WEIGHT] = torch.from_numpy(weights)
    leaves[INDEX] = torch.from_numpy(index)
    return leaves


def _stop_where_an_agent_ends(ring: Ring, stretches: Ints) -> Ints:
    """Shortens the stretches in place, and returns the last slot of each. The other agents' episode goes on."""
    ended = np.zeros(stretches.shape, bool)
    for key in ring.columns.group_flags:
        ended |= ring.read_key(key, stretches).numpy().reshape(*stretches.shape, -1).any(2)
    stretches[:, 1:][np.logical_or.accumulate(ended[:, :-1], axis=1)] = -1
    lasts: Ints = stretches[np.arange(len(stretches)), np.count_nonzero(stretches >= 0, axis=1) - 1]
    return lasts


def _discounted(rewards: torch.Tensor, gamma: float) -> torch.Tensor:
    """Sums rewards of shape `[stretches, n_step, ...]` over the steps. The sum of integer rewards is float32."""
    discounts = gamma ** np.arange(rewards.shape[1])
    total = np.einsum("wn...,n->w...", rewards.double().numpy(), discounts, order="C")
    return torch.from_numpy(total).to(rewards.dtype if rewards.is_floating_point() else torch.float32)


class EpisodeSearch:
    """Tells whether some episode has a number of steps in store. It remembers where, since a search reads them all."""

    def __init__(self) -> None:
        self._found = np.zeros(3, np.int64)

    def longest(self, ring: Ring, enough: int) -> int:
        """Returns the most steps that one episode has in store, or any such number that is `enough`."""
        env, first, steps = self._found
        if steps < enough or first < ring.counts[env] - ring.length:
            _search(ring.counts, ring.ends, enough, self._found)
        return int(self._found[2])


@brief_kernel
def _search(counts: Ints, ends: Bytes, enough: int, found: Ints) -> None:
    """Writes the environment, first step and length of the longest episode to `found`. It stops at `enough`."""
    length = len(ends) // len(counts)
    found[2] = 0
    for env in range(len(counts)):
        steps = 0
        for step in range(counts[env] - 1, max(counts[env] - length, 0) - 1, -1):
            steps = 1 if ends[env * length + step % length] else steps + 1
            if steps > found[2]:
                found[0], found[1], found[2] = env, step, steps
                if steps >= enough:
                    return


@brief_kernel
def _draw(counts: Ints, length: int, rng_key: int, call: int, before: Ints, slots: Ints) -> None:
    total = 0
    for env in range(len(counts)):
        before[env] = total
        total += min(counts[env], length)
    before[len(counts)], share = total, len(counts) / total
    for i in range(len(slots)):
        chosen = below(rng_key, call, i, total)
        env = int((chosen + 0.5) * share)  # Right if the environments are evenly filled, as they soon are.
        if not before[env] <= chosen < before[env + 1]:
            env = stretch_of(before, chosen)
        slots[i] = env * length + chosen - before[env]


@brief_kernel
def _index(slots: Ints, counts: Ints, length: int, index: Ints) -> None:
    for i in range(len(slots)):
        env, position = divmod(slots[i], length)
        index[i] = (position + (counts[env] - 1 - position) // length * length) * len(counts) + env


@brief_kernel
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
