"""Finds and checks what `gae` and `vtrace` read, and brings it all to one shape."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection

from batchwire.arguments import integer
from batchwire.buffers.columns import DONE, END, IS_INIT, MASK, REWARD, STEPS, TERMINATED, TRAJECTORY_ID, TRUNCATED
from batchwire.buffers.tensors import as_tensor
from batchwire.buffers.trajectories import before_starts, next_real
from batchwire.dtypes import dtype_name
from batchwire.errors import PlanError, SchemaError
from batchwire.schema import Key, KeyLike, as_key, key_name, key_names

_VALUE, _NEXT_VALUE = ("state_value",), ("next", "state_value")


def inputs_of(caller: str, td: Any, last_value: Any, time_dim: int | None, group: KeyLike | None) -> list["Inputs"]:
    """Returns the inputs of each group that gets results. The environment itself is the group `()`."""
    if not is_tensor_collection(td) or not td.batch_dims:
        raise SchemaError(f"{caller} takes a TensorDict whose last batch dimension is time, such as [num_envs, steps]")
    names = td.names
    time = integer("time_dim", time_dim) if time_dim is not None else names.index("time") if "time" in names else -1
    if not -len(names) <= time < len(names):
        raise PlanError(f"time_dim is {time}, but the batch size is {list(td.batch_size)}")
    leaves = {key if isinstance(key, tuple) else (key,): leaf for key, leaf in td.items(True, True)}
    if STEPS in leaves and (leaves[STEPS] > 1).any():
        raise SchemaError(f"{caller} takes one-step rewards, but {key_name(STEPS)} is above 1. Sample with n_step=1")
    groups = [() if group is None else as_key(group)]
    if group is None and _VALUE not in leaves:
        groups = [key[:-1] for key in leaves if key[-1:] == _VALUE and key[0] != "next"] or groups
    if len(groups) > 1 and last_value is not None:
        raise PlanError(f"last_value is for one group, but {key_names(groups)} have values. Name one with group=")
    return [Inputs(caller, td, leaves, time % len(names), each, last_value) for each in groups]


class Inputs:
    """One group's leaves, on the device of its values.

    Each has three dimensions: all those before time together, time, and all those after it. `stops` marks the steps
    that no trace passes, and `real` those that are not masked out.
    """

    def __init__(
        self, caller: str, td: TensorDictBase, leaves: dict[Key, Any], time: int, group: Key, last_value: Any
    ) -> None:
        self._caller, self._td, self._leaves, self._time, self._group = caller, td, leaves, time, group
        value = self._leaf(self._in_group(_VALUE))
        self._sides, self._device = tuple(value.shape), value.device
        self._shape = math.prod(value.shape[:time]), value.shape[time], math.prod(value.shape[time + 1 :])
        self._dtype = torch.float64 if value.dtype == torch.float64 else torch.float32
        self.value, self.reward = self.numbers(_VALUE), self.numbers(REWARD)
        self.real = self._flags(MASK) if MASK in leaves else torch.ones_like(self.value, dtype=torch.bool)
        done_alone = self._found(TERMINATED) not in leaves and self._found(TRUNCATED) not in leaves
        self.terminated = self._flags(self._found(DONE if done_alone and last_value is not None else TERMINATED))
        self.stops = self._stops()
        if last_value is None:
            self.next_value = self._as_numbers(self._in_group(_NEXT_VALUE))
        else:
            self.next_value = self._next_values(as_tensor("last_value", last_value))

    def numbers(self, key: Key) -> torch.Tensor:
        """Returns the group's leaf of this name, or else the environment's."""
        return self._as_numbers(self._found(key))

    def of_next_step(self, values: torch.Tensor, otherwise: torch.Tensor) -> torch.Tensor:
        """Gives each step the value of the next real step, or its own in `otherwise` if there is none."""
        if MASK not in self._leaves:
            return torch.cat([values, otherwise[:, -1:]], 1)[:, 1:]
        following, count = next_real(self.real), values.shape[1]
        return torch.where(following < count, values.gather(1, following.clamp(max=count - 1)), otherwise)

    def set_results(self, advantage: torch.Tensor, target: torch.Tensor) -> None:
        self._td.set((*self._group, "advantage"), advantage.reshape(self._sides))
        self._td.set((*self._group, "value_target"), target.reshape(self._sides))

    def _in_group(self, key: Key) -> Key:
        return ("next", *self._group, *key[1:]) if key[0] == "next" else (*self._group, *key)

    def _found(self, key: Key) -> Key:
        return key if key in self._leaves and self._in_group(key) not in self._leaves else self._in_group(key)

    def _leaf(self, key: Key) -> torch.Tensor:
        leaf = self._leaves.get(key)
        if not isinstance(leaf, torch.Tensor):
            fix = ", or last_value=" if key == self._in_group(_NEXT_VALUE) else ""
            raise SchemaError(f"{self._caller} needs a tensor in {key_name(key)}{fix}")
        return leaf

    def _as_numbers(self, key: Key) -> torch.Tensor:
        leaf = self._like_value(key, self._leaf(key))
        return leaf if leaf.dtype is self._dtype and not leaf.requires_grad else leaf.detach().to(self._dtype)

    def _flags(self, key: Key) -> torch.Tensor:
        leaf = self._leaf(key)
        if leaf.is_floating_point() or leaf.is_complex():
            raise SchemaError(f"{key_name(key)} must be bool or an integer, not {dtype_name(leaf.dtype)}")
        return self._like_value(key, leaf if leaf.dtype is torch.bool else leaf != 0)

    def _stops(self) -> torch.Tensor:
        ends = [end for key in (DONE, TRUNCATED) for end in {key, self._in_group(key)} if end in self._leaves]
        others = [key for key in ((END, TERMINATED) if self._group else (END,)) if key in self._leaves]
        stops = self.terminated
        for key in (ends or [self._in_group(DONE)]) + others:
            stops = stops | self._flags(key)
        if IS_INIT in self._leaves or TRAJECTORY_ID in self._leaves:
            real = self.real.reshape(*self._td.batch_size, math.prod(self._sides[self._td.batch_dims :])).any(-1)
            stops = stops | self._like_value(IS_INIT, before_starts(self._td, real, self._time))
        return stops

    def _next_values(self, last_value: torch.Tensor) -> torch.Tensor:
        """Returns each step's next value. After a truncation that is not the next step's, which is of a new episode."""
        sides = self._sides[: self._time] + self._sides[self._time + 1 :]
        if tuple(last_value.shape) not in _alike(sides):
            raise SchemaError(
                f"last_value has shape {list(last_value.shape)}, but one step's values have {list(sides)}"
            )
        last = last_value.detach().to(self._device, self._dtype).reshape(self._shape[0], 1, self._shape[2])
        next_value = self.of_next_step(self.value, last)
        truncated, key = self.stops & ~self.terminated & self.real, self._in_group(_NEXT_VALUE)
        if key in self._leaves:
            return torch.where(truncated, self._as_numbers(key), next_value)
        if truncated.any():
            raise SchemaError(
                f"an episode was truncated, and last_value does not give the value of its final observation. Set "
                f"{key_name(key)}, which is read only at such steps. If that observation is lost, the step's own "
                '"state_value" is the usual guess'
            )
        return next_value

    def _like_value(self, key: Key, leaf: torch.Tensor) -> torch.Tensor:
        if leaf.shape != self._sides and leaf.shape not in _alike(self._sides):
            batch = self._td.batch_size
            if leaf.numel() != batch.numel():
                raise SchemaError(
                    f'{key_name(key)} has shape {list(leaf.shape)}, but "state_value" has {list(self._sides)}. '
                    "Give it that shape, or one value a step"
                )
            leaf = leaf.reshape(*batch, *(1,) * (len(self._sides) - len(batch))).expand(self._sides)
        if leaf.shape != self._shape:
            leaf = leaf.reshape(self._shape)
        return leaf if leaf.device == self._device else leaf.to(self._device)


def _alike(sides: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Lists the shapes that differ from this one at most by a last dimension of 1."""
    return [sides, (*sides, 1), *([sides[:-1]] if sides[-1:] == (1,) else [])]
