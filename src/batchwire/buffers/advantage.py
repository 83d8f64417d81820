"""`batchwire.gae`: generalised advantage estimation."""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase, is_tensor_collection

from batchwire.arguments import number
from batchwire.buffers.columns import DONE, END, IS_INIT, MASK, REWARD, STEPS, TERMINATED, TRAJECTORY_ID, TRUNCATED
from batchwire.buffers.tensors import on_host
from batchwire.buffers.trajectories import before_starts
from batchwire.dtypes import dtype_name
from batchwire.errors import SchemaError
from batchwire.native.jit import kernel, routine
from batchwire.schema import Key, KeyLike, key_name

_VALUE, _NEXT_VALUE = ("state_value",), ("next", "state_value")
_LINES_AT_ONCE = 4  # A line is the values of one environment and agent through time.

_Steps = TypeVar("_Steps", bound=TensorDictBase)
_Numbers = NDArray[Any]
_Flags = NDArray[np.bool_]


def gae(td: _Steps, gamma: float = 0.99, lmbda: float = 0.95) -> _Steps:
    """Sets `"advantage"` and `"value_target"` in `td`, in the shape of `"state_value"`, and returns `td`.

    A step is bootstrapped from `("next", "state_value")` unless it terminated, so a truncated episode gets the value of
    its true final observation. The trace stops at every episode's end, and before a step that has `"is_init"` or
    another `("collector", "traj_ids")`. Steps where `("collector", "mask")` is False are passed over, and get zeros.
    The results are float32, or float64 if the values are, and carry no gradient.

    Args:
        td: Steps whose last batch dimension is time, unless another is named `"time"`. They have `"state_value"`, and
            under `"next"` also `"state_value"`, `"reward"`, `"terminated"`, and `"done"` or `"truncated"`.
        gamma: The discount.
        lmbda: From 0, for the one-step error, to 1, for the whole return.

    >>> from tensordict import TensorDict
    >>> ones, last = torch.ones(3), torch.tensor([False, False, True])
    >>> following = {"state_value": 0 * ones, "reward": ones, "terminated": last, "done": last}
    >>> gae(TensorDict({"state_value": 0 * ones, "next": following}, [3]), gamma=0.5, lmbda=1)["advantage"]
    tensor([1.7500, 1.5000, 1.0000])
    """
    gamma, lmbda = number("gamma", gamma), number("lmbda", lmbda)
    if not is_tensor_collection(td) or not td.batch_dims:
        raise SchemaError("gae takes a TensorDict whose last batch dimension is time, such as [num_envs, steps]")
    steps = _Inputs(td)
    if steps.has(STEPS) and (td.get(STEPS) > 1).any():
        raise SchemaError(f"gae takes one-step rewards, but {key_name(STEPS)} is above 1. Sample with n_step=1")
    values = [steps.numbers(key) for key in (_VALUE, _NEXT_VALUE, REWARD)]
    ends = [steps.flags(key) for key in (DONE, TRUNCATED) if steps.has(key)] or [steps.flags(DONE)]
    cuts = ends[-1] | steps.flags(END).reshape(ends[-1].shape) if steps.has(END) else ends[-1]
    if steps.has(IS_INIT) or steps.has(TRAJECTORY_ID):
        cuts = cuts | steps.before_starts().reshape(cuts.shape)
    leaves = [*values, steps.flags(TERMINATED), ends[0], cuts]
    leaves.append(steps.flags(MASK) if steps.has(MASK) else torch.ones_like(ends[0]))
    if steps.value.is_cpu:
        arrays = [steps.as_lines(on_host(tensor).numpy()) for tensor in leaves]
        out = np.empty_like(arrays[0]), np.empty_like(arrays[0])
        # Rows a little apart, since a CPU confuses addresses that differ by a multiple of 4 KiB.
        sums, carry = np.zeros((2, _LINES_AT_ONCE, steps.shape[1] + 24))
        _scan(gamma, gamma * lmbda, sums, carry, *out, *arrays)
        results = [torch.from_numpy(steps.from_lines(array)) for array in out]
    else:
        scanned = _scan_in_torch(gamma, gamma * lmbda, *(tensor.reshape(steps.shape) for tensor in leaves))
        results = [tensor.view(steps.value.shape) for tensor in scanned]
    td.set("advantage", results[0]).set("value_target", results[1])
    return td


class _Inputs:
    """Gives the leaves of the steps with the elements and the device of `"state_value"`.

    `shape` has three sizes: of all dimensions before time together, of time, and of all dimensions after it.
    """

    def __init__(self, td: TensorDictBase) -> None:
        self._td = td
        self._leaves: dict[KeyLike, Any] = dict(td.items(True, True))
        self.value = self._leaf(_VALUE)
        self._dtype = torch.float64 if self.value.dtype == torch.float64 else torch.float32
        names, sides = td.names, tuple(self.value.shape)
        self._time = time = names.index("time") if "time" in names else td.batch_dims - 1
        self.shape = math.prod(sides[:time]), sides[time], math.prod(sides[time + 1 :])
        self._device, self._alike = self.value.device, (sides, sides[:-1] if sides[-1] == 1 else sides)

    def has(self, key: Key) -> bool:
        return (key if len(key) > 1 else key[0]) in self._leaves

    def _leaf(self, key: Key) -> torch.Tensor:
        leaf = self._leaves.get(key if len(key) > 1 else key[0])
        if not isinstance(leaf, torch.Tensor):
            raise SchemaError(f"gae needs a tensor in {key_name(key)}")
        return leaf

    def numbers(self, key: Key) -> torch.Tensor:
        leaf = self._like_value(key, self._leaf(key))
        return leaf if leaf.dtype is self._dtype and not leaf.requires_grad else leaf.detach().to(self._dtype)

    def flags(self, key: Key) -> torch.Tensor:
        leaf = self._leaf(key)
        if leaf.dtype is not torch.bool:
            raise SchemaError(f"{key_name(key)} must be bool, not {dtype_name(leaf.dtype)}")
        return self._like_value(key, leaf)

    def before_starts(self) -> torch.Tensor:
        batch = self._td.batch_size
        real = torch.ones(batch, dtype=torch.bool, device=self._device)
        if self.has(MASK):
            real = self.flags(MASK).unsqueeze(-1).flatten(len(batch)).any(-1)
        return self._like_value(IS_INIT, before_starts(self._td, real, self._time))

    def _like_value(self, key: Key, leaf: torch.Tensor) -> torch.Tensor:
        if leaf.shape not in self._alike:
            batch, shape = self._td.batch_size, self.value.shape
            if leaf.numel() != batch.numel():
                raise SchemaError(
                    f'{key_name(key)} has shape {list(leaf.shape)}, but "state_value" has {list(shape)}. '
                    "Give it that shape, or one value a step"
                )
            leaf = leaf.reshape(*batch, *(1,) * (len(shape) - len(batch))).expand(shape)
        return leaf if leaf.device == self._device else leaf.to(self._device)

    def as_lines(self, array: _Numbers) -> _Numbers:
        """Rearranges an array as contiguous `[lines, time]`."""
        before, steps, after = self.shape
        if after != 1:
            array = np.ascontiguousarray(array.reshape(self.shape).swapaxes(1, 2))
        return array.reshape(before * after, steps)

    def from_lines(self, array: _Numbers) -> _Numbers:
        before, steps, after = self.shape
        if after != 1:
            array = np.ascontiguousarray(array.reshape(before, after, steps).swapaxes(1, 2))
        return array.reshape(self._alike[0])


@routine
def _carried(sums: _Numbers, carry: _Numbers, row: int, t: np.uint64, running: float) -> float:
    total: float = sums[row, t] + (carry[row, t] * running if carry[row, t] else 0.0)  # A NaN stays in its episode.
    sums[row, t] = total
    return total


@kernel
def _scan(
    gamma: float,
    decay: float,
    sums: _Numbers,
    carry: _Numbers,
    advantage: _Numbers,
    target: _Numbers,
    value: _Numbers,
    next_value: _Numbers,
    reward: _Numbers,
    terminated: _Flags,
    done: _Flags,
    truncated: _Flags,
    real: _Flags,
) -> None:
    """Sums the errors backwards in time, in float64, since long episodes drift in float32.

    Everything but those sums is in loops that LLVM vectorises.
    """
    lines, steps = value.shape
    for first in range(0, lines, _LINES_AT_ONCE):
        for row in range(min(_LINES_AT_ONCE, lines - first)):
            line = first + row
            for t in range(steps):
                future, over, keep = gamma * next_value[line, t], terminated[line, t], real[line, t]
                delta = np.float64(reward[line, t]) - value[line, t] + (0.0 if over else future)
                sums[row, t] = delta if keep else 0.0
            for t in range(steps):
                onward = 0.0 if terminated[line, t] | done[line, t] | truncated[line, t] else decay
                carry[row, t] = onward if real[line, t] else 1.0
        a = b = c = d = 0.0  # Each step waits for the one after it, so several lines share the wait.
        for back in range(steps):
            at = np.uint64(steps - 1 - back)
            a, b = _carried(sums, carry, 0, at, a), _carried(sums, carry, 1, at, b)
            c, d = _carried(sums, carry, 2, at, c), _carried(sums, carry, 3, at, d)
        for row in range(min(_LINES_AT_ONCE, lines - first)):
            line = first + row
            for t in range(steps):
                total, now, keep = sums[row, t], value[line, t], real[line, t]
                advantage[line, t], target[line, t] = (total if keep else 0.0), (total + now if keep else 0.0)


def _scan_in_torch(
    gamma: float,
    decay: float,
    value: torch.Tensor,
    next_value: torch.Tensor,
    reward: torch.Tensor,
    terminated: torch.Tensor,
    done: torch.Tensor,
    truncated: torch.Tensor,
    real: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """Each round doubles the steps that every sum covers, so the launches grow with the logarithm of the length."""
    sums = (reward - value + gamma * next_value.masked_fill(terminated, 0)).masked_fill(~real, 0)
    carry = torch.full_like(sums, decay).masked_fill(terminated | done | truncated, 0).masked_fill(~real, 1)
    reach = 1
    while reach < sums.shape[1]:
        near = carry[:, :-reach]
        later = (near * sums[:, reach:]).masked_fill(near == 0, 0)  # A NaN stays in its own episode.
        sums = torch.cat([sums[:, :-reach] + later, sums[:, -reach:]], 1)
        carry = torch.cat([near * carry[:, reach:], carry[:, -reach:]], 1)
        reach *= 2
    return sums.masked_fill(~real, 0), (sums + value).masked_fill(~real, 0)
