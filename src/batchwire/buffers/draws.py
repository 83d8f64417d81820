"""Draws the slots at which transitions and sequences start."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchwire.buffers.ring import Ring
from batchwire.buffers.ring_tensors import HostTensors, RingTensors
from batchwire.errors import PlanError
from batchwire.native.indices import stretch_of
from batchwire.native.jit import Ints, hot_brief_kernel, routine
from batchwire.rng import below


class Request(NamedTuple):
    """`call` counts the buffer's earlier draws, and `beta` is the exponent of the importance weights."""

    size: int
    rng_key: int
    call: int
    beta: float


Drawn = tuple[Tensor, Tensor | None]
"""Slots, drawn with replacement, and their importance weights if the buffer has priorities."""


def draw_uniform(ring: Ring, slots: Ints, rng_key: int, call: int) -> None:
    """Fills `slots` with stored ones."""
    _draw(ring.counts, ring.length, rng_key, call, slots)


def draw_steps(ring: RingTensors, request: Request) -> Drawn:
    """Draws among all stored steps. A device gets the same ones as the host, but for the rounding of priorities."""
    if isinstance(ring, HostTensors):
        slots, tree = np.empty(request.size, np.int64), ring.ring.tree
        if tree:
            weights = tree.draw(slots, request.rng_key, request.call, request.beta)
            return torch.from_numpy(slots), torch.from_numpy(weights)
        draw_uniform(ring.ring, slots, request.rng_key, request.call)
        return torch.from_numpy(slots), None
    if ring.priorities is not None:
        return _by_priority(ring, ring.priorities, request)
    return ring.slots_at(*_evenly(ring, ring.counts - ring.oldest, request)), None


def draw_runs(ring: RingTensors, request: Request, burn_in: int, width: int) -> Drawn:
    """Draws the starts of `width` stored steps of one environment, whatever trajectories they are of.

    A step that is drawn by priority comes after the burn-in, unless its run has to be moved to fit in the store.
    """
    if not ring.has_run_of(width):
        fix = "Add more first" if width <= ring.length else f"Each holds {ring.length}, so raise the capacity"
        raise PlanError(f"cross_episodes=True does not pad, and no environment has {width} steps in the buffer. {fix}")
    oldest, latest = ring.oldest, ring.counts - width
    if ring.priorities is None:
        envs, offsets = _evenly(ring, (latest - oldest + 1).clamp(min=0), request)
        return ring.slots_at(envs, oldest[envs] + offsets), None
    if isinstance(ring, HostTensors) and not ((latest < 0) & (ring.counts > 0)).any():
        slots, weights = draw_steps(ring, request)
    else:
        fitting = ring.priorities.reshape(-1, ring.length) * (latest >= 0)[:, None]
        slots, weights = _by_priority(ring, fitting.reshape(-1), request)
    envs, steps = ring.locate(slots)
    return ring.slots_at(envs, (steps - burn_in).minimum(latest[envs]).maximum(oldest[envs])), weights


def draw_episodes(ring: RingTensors, request: Request) -> tuple[Drawn, int]:
    """Draws the starts of trajectories that have ended and are wholly in store. Also returns the longest length."""
    envs, lasts = ring.locate(ring.ends[: len(ring.counts) * ring.length].nonzero()[:, 0])
    order = (envs * ring.length + lasts - ring.oldest[envs]).argsort()
    envs, lasts = envs[order], lasts[order]
    follows = (envs == envs.roll(1)) & (ring.arange(0, len(envs)) > 0)
    firsts = torch.where(follows, lasts.roll(1) + 1, ring.oldest[envs])
    whole = (follows | ring.oldest_is_first[envs]).nonzero()[:, 0]
    if not len(whole):
        raise PlanError(
            f"the buffer holds no whole episode. Add steps until one ends; it may have up to {ring.length} steps"
        )
    starts, lengths, weights = ring.slots_at(envs, firsts)[whole], (lasts - firsts + 1)[whole], None
    if ring.priorities is None:
        chosen = (ring.uniforms(request.rng_key, request.call, request.size) * len(starts)).long()
    else:
        chosen, weights = _by_priority(ring, ring.priorities[starts], request)
    return (starts[chosen], weights), int(lengths[chosen].max())


def _evenly(ring: RingTensors, sizes: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    """Draws among `sizes[env]` items of each environment, and returns the environments and the items' numbers there."""
    stops = sizes.cumsum(0)
    chosen = (ring.uniforms(request.rng_key, request.call, request.size) * stops[-1]).long()
    envs = torch.searchsorted(stops, chosen, right=True)
    return envs, chosen - (stops - sizes)[envs]


def _by_priority(ring: RingTensors, priorities: Tensor, request: Request) -> Drawn:
    """Returns places in `priorities`. It sums them all, which on a device is quicker than keeping a tree."""
    if isinstance(ring, HostTensors) and not priorities.any():
        raise PlanError("every priority is 0, so nothing can be drawn. Give Prioritized an eps above 0")
    sums = priorities.cumsum(0)
    masses = ring.uniforms(request.rng_key, request.call, request.size) * sums[-1]
    chosen = torch.searchsorted(sums, masses, right=True).clamp(max=len(sums) - 1)
    chosen = torch.where(priorities[chosen] > 0, chosen, priorities.argmax())  # Rounding may hit an empty slot.
    lowest = priorities.masked_fill(priorities == 0, math.inf).min()
    return chosen, ((lowest / priorities[chosen]) ** request.beta).float()


@hot_brief_kernel
def _draw(counts: Ints, length: int, rng_key: int, call: int, slots: Ints) -> None:
    draw_stored(counts, length, rng_key, call, slots)


@routine
def draw_stored(counts: Ints, length: int, rng_key: int, call: int, slots: Ints) -> None:
    total, before = 0, np.empty(len(counts) + 1, np.int64)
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
