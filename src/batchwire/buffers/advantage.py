"""`batchwire.gae` and `batchwire.vtrace`: advantages and value targets."""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase

from batchwire.arguments import number
from batchwire.buffers.estimator_inputs import Inputs, inputs_of
from batchwire.buffers.tensors import on_host
from batchwire.native.jit import kernel, routine
from batchwire.schema import KeyLike

_LINES_AT_ONCE = 4  # A line is the values of one environment and agent through time.

_Steps = TypeVar("_Steps", bound=TensorDictBase)
_Numbers = NDArray[Any]
_Flags = NDArray[np.bool_]


def gae(
    td: _Steps,
    gamma: float = 0.99,
    lmbda: float = 0.95,
    *,
    last_value: Any = None,
    time_dim: int | None = None,
    group: KeyLike | None = None,
) -> _Steps:
    """Sets `"advantage"` and `"value_target"` in `td`, in the shape of `"state_value"`, and returns `td`.

    A step is bootstrapped from `("next", "state_value")` unless it terminated, so a truncated episode gets the value of
    its true final observation. The trace stops at every episode's end, and before a step that has `"is_init"` or
    another `("collector", "traj_ids")`. Steps where `("collector", "mask")` is False are passed over, and get zeros.
    The results are float32, or float64 if the values are, and carry no gradient.

    Args:
        td: Steps that have `"state_value"`, and under `"next"` also `"state_value"`, `"reward"`, `"terminated"`, and
            `"done"` or `"truncated"`. Flags are bools or integers.
        gamma: The discount.
        lmbda: From 0, for the one-step error, to 1, for the whole return.
        last_value: The value of the observation after the last step, in the shape of one step's values. Each other
            step is then bootstrapped from the next step's value, and `("next", "state_value")` is needed only where an
            episode was truncated. A `"done"` that is the only flag means terminated.
        time_dim: The batch dimension that is time. By default it is the one named `"time"`, or else the last.
        group: The key of a group of agents, such as `"agents"`, under which the values and the results are. A reward or
            flag that the group lacks is the environment's. Without a `"state_value"` at the root, the default is every
            group that has one.

    >>> from tensordict import TensorDict
    >>> following = {"reward": torch.ones(3), "done": torch.tensor([0, 1, 0])}
    >>> steps = TensorDict({"state_value": torch.zeros(3), "next": following}, [3])
    >>> gae(steps, gamma=0.5, lmbda=1, last_value=4.0)["advantage"]
    tensor([1.5000, 1.0000, 3.0000])
    """
    gamma, lmbda = number("gamma", gamma), number("lmbda", lmbda)
    for steps in inputs_of("gae", td, last_value, time_dim, group):
        if steps.value.is_cpu:
            steps.set_results(*_gae_in_kernel(steps, gamma, gamma * lmbda))
        else:
            sums = _traces(steps, _errors(steps, gamma, steps.next_value), torch.full_like(steps.value, gamma * lmbda))
            steps.set_results(sums, (sums + steps.value).masked_fill(~steps.real, 0))
    return td


def vtrace(
    td: _Steps,
    gamma: float = 0.99,
    *,
    rho_thresh: float = 1.0,
    c_thresh: float = 1.0,
    last_value: Any = None,
    time_dim: int | None = None,
    group: KeyLike | None = None,
) -> _Steps:
    """Sets IMPALA's `"advantage"` and `"value_target"` in `td`, for steps that an older policy took, and returns `td`.

    Args:
        td: Steps as for `gae`, with two log-probabilities of each action: `"action_log_prob"` under the policy that
            took it, and `"target_log_prob"` under the policy that is being trained.
        gamma: The discount.
        rho_thresh: The highest importance weight of a step's own error.
        c_thresh: The highest importance weight by which a trace passes a step.
        last_value: As for `gae`.
        time_dim: As for `gae`.
        group: As for `gae`.

    >>> from tensordict import TensorDict
    >>> zeros, following = torch.zeros(2), {"reward": torch.ones(2), "done": torch.tensor([0, 1])}
    >>> steps = TensorDict({"state_value": zeros, "action_log_prob": zeros, "next": following}, [2])
    >>> steps["target_log_prob"] = torch.tensor([0.5, 1.0]).log()
    >>> vtrace(steps, gamma=1, last_value=0.0)["value_target"]
    tensor([1., 1.])
    """
    gamma = number("gamma", gamma)
    rho_thresh, c_thresh = number("rho_thresh", rho_thresh, math.inf), number("c_thresh", c_thresh, math.inf)
    groups = inputs_of("vtrace", td, last_value, time_dim, group)
    ratios = [(steps.numbers(("target_log_prob",)) - steps.numbers(("action_log_prob",))).exp() for steps in groups]
    for steps, ratio in zip(groups, ratios, strict=True):
        rho = ratio.clamp(max=rho_thresh)
        sums = _traces(steps, rho * _errors(steps, gamma, steps.next_value), gamma * ratio.clamp(max=c_thresh))
        target = (sums + steps.value).masked_fill(~steps.real, 0)
        next_target = torch.where(steps.stops, steps.next_value, steps.of_next_step(target, steps.next_value))
        steps.set_results((rho * _errors(steps, gamma, next_target)).masked_fill(~steps.real, 0), target)
    return td


def _errors(steps: Inputs, gamma: float, next_value: torch.Tensor) -> torch.Tensor:
    return steps.reward - steps.value + gamma * next_value.masked_fill(steps.terminated, 0)


def _traces(steps: Inputs, errors: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
    """Sums the errors backwards in time, in torch.

    Each round doubles the steps that every sum covers, so the launches grow with the logarithm of the length.
    """
    sums = errors.masked_fill(~steps.real, 0)
    carry = decay.masked_fill(steps.stops, 0).masked_fill(~steps.real, 1)
    reach = 1
    while reach < sums.shape[1]:
        near = carry[:, :-reach]
        later = (near * sums[:, reach:]).masked_fill(near == 0, 0)  # A NaN stays in its own episode.
        sums = torch.cat([sums[:, :-reach] + later, sums[:, -reach:]], 1)
        carry = torch.cat([near * carry[:, reach:], carry[:, -reach:]], 1)
        reach *= 2
    return sums.masked_fill(~steps.real, 0)


def _gae_in_kernel(steps: Inputs, gamma: float, decay: float) -> list[torch.Tensor]:
    before, count, after = steps.value.shape
    leaves = steps.value, steps.next_value, steps.reward, steps.terminated, steps.stops, steps.real
    lines = [
        np.ascontiguousarray(on_host(leaf).numpy().swapaxes(1, 2)).reshape(before * after, count) for leaf in leaves
    ]
    out = np.empty_like(lines[0]), np.empty_like(lines[0])
    # Rows a little apart, since a CPU confuses addresses that differ by a multiple of 4 KiB.
    sums, carry = np.zeros((2, _LINES_AT_ONCE, count + 24))
    _scan(gamma, decay, sums, carry, *out, *lines)
    return [torch.from_numpy(np.ascontiguousarray(array.reshape(before, after, count).swapaxes(1, 2))) for array in out]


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
    stops: _Flags,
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
                onward = 0.0 if stops[line, t] else decay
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
