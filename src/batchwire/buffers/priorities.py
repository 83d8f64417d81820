"""Proportional prioritised replay, on a float64 sum tree.

A node has eight children, which fill one cache line. Node `p` has those from `8 * (p - 6)`, and the root is node 7. A
sum is always recomputed from the children, so it is a function of the leaves and cannot drift.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from batchwire.arguments import number
from batchwire.buffers.arena import Arena
from batchwire.buffers.tensors import as_index, as_tensor, on_host
from batchwire.dtypes import has_data
from batchwire.errors import PlanError, SchemaError
from batchwire.native.jit import Floats, Ints, hot_brief_kernel, routine
from batchwire.native.memory import address_of, array_at, prefetch
from batchwire.rng import uniform

Doubles: TypeAlias = NDArray[np.float64]

_ROOT = 7
_CROWN = 8 + 8 + 64 + 512  # A batch touches most nodes before this one, so they are simply all recomputed.
_CEILING = 0  # This spare node holds the highest leaf there has been, which new transitions get.
_ERRORS: dict[torch.dtype, NDArray[Any]] = {torch.float32: np.empty(0, np.float32), torch.float64: np.empty(0)}
LIMIT = 1e280
"""No sum of leaves below this overflows."""


class Prioritized:
    """Makes a `ReplayBuffer` draw each transition in proportion to `(abs(td_error) + eps) ** alpha`.

    Args:
        alpha: 0 draws uniformly, and 1 in proportion to the error.
        beta: The exponent of `"priority_weight"`; 1 undoes the bias in full. Assign to it to anneal it.
        eps: Keeps a transition whose error is zero in the draw.

    >>> priority = Prioritized(alpha=0.6, beta=0.4)
    >>> priority.beta = 1
    >>> priority
    Prioritized(alpha=0.6, beta=1.0, eps=1e-06)
    """

    __slots__ = ("_alpha", "_beta", "_eps")

    def __init__(self, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-6) -> None:
        self._alpha, self._eps = number("alpha", alpha, math.inf), number("eps", eps, math.inf)
        self.beta = beta

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def eps(self) -> float:
        return self._eps

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = number("beta", value, math.inf)

    def __repr__(self) -> str:
        return f"Prioritized(alpha={self.alpha}, beta={self.beta}, eps={self.eps})"


class SumTree:
    """`sums` holds every node, and `lows` the lowest positive leaf under each inner node."""

    def __init__(self, slots: int, arena: Arena) -> None:
        first, width = 8, 8
        while width < slots:
            first, width = first + width, 8 * width
        self.sums: Doubles = arena.array((first + slots + -slots % 8,), np.float64)
        self.lows: Doubles = arena.array((first,), np.float64)
        self.leaves, self.ceiling = self.sums[first : first + slots], self.sums[_CEILING : _CEILING + 1]
        if arena.is_new:
            self.ceiling[0] = 1.0

    def draw(self, slots: Ints, rng_key: int, call: int, beta: float) -> Floats:
        """Fills `slots`, and returns their importance weights."""
        if not self.sums[_ROOT]:
            raise PlanError("every priority is 0, so nothing can be drawn. Give Prioritized an eps above 0")
        weights = np.empty(len(slots), np.float32)
        _draw(self.sums, self.lows, rng_key, call, beta, slots, weights)
        return weights

    def update(self, index: Any, td_error: Any, priority: Prioritized, counts: Ints, length: int) -> None:
        """Sets the priorities of these indices. If any index or error is bad, it raises and changes none."""
        indices, errors = as_update(index, td_error)
        # The kernel takes them by address, which is quicker than making arrays.
        indices, errors = on_host(indices), on_host(errors)
        if errors.dtype not in _ERRORS:
            errors = errors.double()
        at = _update(
            self.sums, self.lows, indices.data_ptr(), errors.data_ptr(), _ERRORS[errors.dtype], indices.numel(),
            priority.alpha, priority.eps, counts, length,
        )  # fmt: skip
        if at >= 0:
            bad_index = int(indices.reshape(-1)[at])
            if bad_index < 0 or bad_index // len(counts) >= counts[bad_index % len(counts)]:
                raise SchemaError(f"index {bad_index}, at position {at}, is not from a sample of this buffer")
            bad = errors.reshape(-1)[at].item()
            raise SchemaError(f"td_error is {bad} at position {at}, which gives no finite priority. None was changed")

    def rebuild(self) -> None:
        """Recomputes the inner nodes, after `leaves` was written to."""
        self.ceiling[0] = max(self.ceiling[0], self.leaves.max())
        _rebuild(self.sums, self.lows, np.arange(len(self.lows), len(self.sums), 8))


def as_update(index: Any, td_error: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the arguments of `update_priority` as tensors, whose values are not checked yet."""
    indices, errors = as_index(index), td_error if type(td_error) is torch.Tensor else as_tensor("td_error", td_error)
    if not has_data(errors):
        raise SchemaError("td_error must be a dense tensor with data")
    if errors.shape not in (indices.shape, (*indices.shape, 1)) or errors.is_complex():
        raise SchemaError(
            f"td_error must have one real number for each index, as {list(indices.shape)}, "
            f"not {errors.dtype} {list(errors.shape)}"
        )
    return indices, errors


def first_priorities(
    td_error: Any, batch: tuple[int, ...], real: torch.Tensor | None, priority: Prioritized
) -> Doubles:
    """Returns the priorities of new steps of batch size `batch`. Only those of the `real` steps must be finite."""
    errors = as_tensor("priority", td_error)
    if not has_data(errors) or errors.shape not in (batch, (*batch, 1)) or errors.is_complex():
        raise SchemaError(f"priority must be a dense tensor with one real number for each step, as {list(batch)}")
    errors = on_host(errors).double().reshape(batch)
    values = (errors if real is None else errors.masked_fill(~on_host(real), 0)).numpy().flatten()
    at = _to_priorities(values, priority.alpha, priority.eps)
    if at >= 0:
        raise SchemaError(f"priority is {values[at]} at position {at}, which gives no finite priority. None was added")
    return values


@hot_brief_kernel
def _to_priorities(errors: Doubles, alpha: float, eps: float) -> int:
    """Turns errors into priorities in place. Returns -1, or else the position of a bad one."""
    for i in range(len(errors)):
        value = (abs(errors[i]) + eps) ** alpha
        if not (math.isfinite(errors[i]) and value < LIMIT):
            return i
        errors[i] = value
    return -1


@routine
def _refresh_parent(sums: Doubles, lows: Doubles, node: int) -> int:
    """Recomputes the parent of `node` from its eight children, and returns it."""
    base = node & ~7
    total, low, first = 0.0, np.inf, np.uint64(base)
    for child in range(8):
        total += sums[first + np.uint64(child)]
    below = array_at((address_of(sums) if base >= len(lows) else address_of(lows)) + 8 * base, 8, np.float64)
    for child in range(8):
        value = below[child] if below[child] > 0.0 else np.inf
        low = value if value < low else low
    parent = (base >> 3) + 6
    sums[parent], lows[parent] = total, low
    return parent


@routine
def _refresh(sums: Doubles, lows: Doubles, nodes: Ints, count: int) -> None:
    """Recomputes the ancestors of the first `count` of `nodes`, and overwrites `nodes` as it climbs."""
    while count and nodes[0] >= _CROWN:  # A level at a time, so that the CPU overlaps the nodes.
        for i in range(count):
            nodes[i] = _refresh_parent(sums, lows, nodes[i])
    for node in range(min(_CROWN, len(sums)) - 8, _ROOT, -8):
        _refresh_parent(sums, lows, node)


@routine
def admit(sums: Doubles, lows: Doubles, slot: int, priority: float) -> None:
    """Gives a new transition its priority, or the highest so far if that is negative."""
    node = len(lows) + slot
    sums[_CEILING] = max(sums[_CEILING], priority)
    sums[node] = sums[_CEILING] if priority < 0 else priority
    while node != _ROOT:
        node = _refresh_parent(sums, lows, node)


@hot_brief_kernel
def _rebuild(sums: Doubles, lows: Doubles, nodes: Ints) -> None:
    _refresh(sums, lows, nodes, len(nodes))


@hot_brief_kernel
def _update(
    sums: Doubles,
    lows: Doubles,
    index_at: int,
    errors_at: int,
    like: NDArray[Any],
    size: int,
    alpha: float,
    eps: float,
    counts: Ints,
    length: int,
) -> int:
    """Returns -1, or else the position of a bad index or value, having changed no priority."""
    index, errors = array_at(index_at, size, np.int64), array_at(errors_at, size, like.dtype)
    nodes, values, count = np.empty(size, np.int64), np.empty(size), 0
    for i in range(len(index)):
        if index[i] == -1:  # Padding.
            continue
        step, env = divmod(index[i], len(counts))
        value = (abs(errors[i]) + eps) ** alpha
        if step < 0 or step >= counts[env] or not (math.isfinite(errors[i]) and value < LIMIT):
            return i
        if step >= counts[env] - length:
            nodes[count], values[count] = len(lows) + env * length + step % length, value
            prefetch(address_of(sums) + 8 * nodes[count])
            count += 1
    for i in range(count):
        sums[nodes[i]] = values[i]
        if values[i] > sums[_CEILING]:
            sums[_CEILING] = values[i]
    _refresh(sums, lows, nodes, count)
    return -1


@hot_brief_kernel
def _draw(sums: Doubles, lows: Doubles, rng_key: int, call: int, beta: float, nodes: Ints, weights: Floats) -> None:
    masses, before = np.empty(len(nodes)), np.empty(8)
    for i in range(len(nodes)):
        nodes[i], masses[i] = _ROOT, uniform(rng_key, call, i) * sums[_ROOT]
    while nodes[0] < len(lows):
        for i in range(len(nodes)):
            base, mass = 8 * (nodes[i] - 6), masses[i]
            passed, running = 0, 0.0
            for child in range(8):  # It counts rather than branches, since no CPU predicts a random draw.
                before[child] = running
                passed += running <= mass
                running += sums[np.uint64(base + child)]
            chosen = base + passed - 1
            while sums[chosen] == 0.0 and chosen > base:  # However the sums round, an empty child is never chosen.
                chosen -= 1
            nodes[i], masses[i] = chosen, mass - before[chosen - base]
            prefetch(address_of(sums) + 64 * (chosen - 6))
    for i in range(len(nodes)):
        weights[i] = (lows[_ROOT] / sums[nodes[i]]) ** beta
        nodes[i] -= len(lows)
