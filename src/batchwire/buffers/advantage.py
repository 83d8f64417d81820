"""`batchwire.gae`: generalised advantage estimation."""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase, is_tensor_collection

from batchwire.buffers.arguments import number, on_host
from batchwire.buffers.columns import DONE, MASK, REWARD, TERMINATED, TRUNCATED
from batchwire.dtypes import dtype_name
from batchwire.errors import SchemaError
from batchwire.jit import kernel
from batchwire.schema import Key, key_name

_VALUE, _NEXT_VALUE = ("state_value",), ("next", "state_value")

_Steps = TypeVar("_Steps", bound=TensorDictBase)
_Flags = NDArray[np.bool_]


def gae(td: _Steps, gamma: float = 0.99, lmbda: float = 0.95) -> _Steps:
    """Sets `"advantage"` and `"value_target"` in `td`, in the shape of `"state_value"`, and returns `td`.

    A step is bootstrapped from `("next", "state_value")` unless it terminated, so a truncated episode gets the value of
    its true final observation. The trace stops at every episode's end. Steps where `("collector", "mask")` is False are
    passed over, and get zeros. The results are float32, or float64 if the values are, and carry no gradient.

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
    reader = _Reader(td)
    values = [reader.numbers(key) for key in (_VALUE, _NEXT_VALUE, REWARD)]
    terminated = reader.flags(TERMINATED)
    ends = [reader.flags(key) for key in (DONE, TRUNCATED) if td.get(key, None) is not None] or [reader.flags(DONE)]
    real = reader.flags(MASK) if td.get(MASK, None) is not None else torch.ones_like(terminated)
    inputs = [*values, terminated, ends[0], ends[-1], real]
    if reader.value.is_cpu:
        arrays = [on_host(tensor).numpy() for tensor in inputs]
        out = np.empty_like(arrays[0]), np.empty_like(arrays[0])
        _scan(gamma, gamma * lmbda, *out, *arrays)
        results = tuple(map(torch.from_numpy, out))
    else:
        results = _scan_in_torch(gamma, gamma * lmbda, *inputs)
    for name, result in zip(("advantage", "value_target"), results, strict=True):
        td.set(name, result.view(reader.value.shape))
    return td


class _Reader:
    """Gives leaves as `[dimensions before time, time, all that follow]`, on the device of the values."""

    def __init__(self, td: TensorDictBase) -> None:
        self._td = td
        self.value = self._leaf(_VALUE)
        self._dtype = torch.float64 if self.value.dtype == torch.float64 else torch.float32
        names, shape = td.names, self.value.shape
        time = names.index("time") if "time" in names else td.batch_dims - 1
        self._shape = math.prod(shape[:time]), shape[time], math.prod(shape[time + 1 :])

    def _leaf(self, key: Key) -> torch.Tensor:
        leaf = self._td.get(key, None)
        if not isinstance(leaf, torch.Tensor):
            raise SchemaError(f"gae needs a tensor in {key_name(key)}")
        return leaf

    def numbers(self, key: Key) -> torch.Tensor:
        return self._shaped(key, self._leaf(key).detach().to(self.value.device, self._dtype))

    def flags(self, key: Key) -> torch.Tensor:
        leaf = self._leaf(key)
        if leaf.dtype != torch.bool:
            raise SchemaError(f"{key_name(key)} must be bool, not {dtype_name(leaf.dtype)}")
        return self._shaped(key, leaf.to(self.value.device))

    def _shaped(self, key: Key, leaf: torch.Tensor) -> torch.Tensor:
        batch, shape = self._td.batch_size, self.value.shape
        if leaf.shape not in (shape, shape[:-1] if shape[-1] == 1 else shape):
            if leaf.numel() != batch.numel():
                raise SchemaError(
                    f'{key_name(key)} has shape {list(leaf.shape)}, but "state_value" has {list(shape)}. '
                    "Give it that shape, or one value a step"
                )
            leaf = leaf.reshape(*batch, *(1,) * (len(shape) - len(batch))).expand(shape)
        return leaf.reshape(self._shape)


@kernel
def _scan(
    gamma: float,
    decay: float,
    advantage: NDArray[Any],
    target: NDArray[Any],
    value: NDArray[Any],
    next_value: NDArray[Any],
    reward: NDArray[Any],
    terminated: _Flags,
    done: _Flags,
    truncated: _Flags,
    real: _Flags,
) -> None:
    envs, steps, width = value.shape
    for env in range(envs):
        for column in range(width):
            running = 0.0  # float64: long episodes drift in float32
            for back in range(steps):
                at = (np.uint64(env), np.uint64(steps - 1 - back), np.uint64(column))
                if not real[at]:
                    advantage[at] = target[at] = 0.0
                    continue
                delta = np.float64(reward[at]) - value[at] + (0.0 if terminated[at] else gamma * next_value[at])
                running = delta if terminated[at] | done[at] | truncated[at] else delta + decay * running
                advantage[at], target[at] = running, running + value[at]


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
