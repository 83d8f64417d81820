"""Gets correct transitions from a Gymnasium vector environment, in any of its autoreset modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from batchwire import extras
from batchwire.batch import CPU, nest
from batchwire.buffers.tensors import parts_of, spread
from batchwire.errors import PlanError, SchemaError
from batchwire.schema import Key, key_name

extras.require("gymnasium", __name__)

from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

__all__ = ["Stepper"]

_OBSERVATION = ("observation",)
_Tensors = dict[Key, torch.Tensor]


class Stepper:
    """Steps a vector environment, and gives each step as a TensorDict that the buffers take.

    `("next", "observation")` is always the one that the action led to, and never that of a reset. Observations of Dict
    and Tuple spaces are nested, a tuple's under "0", "1", ...

    Args:
        envs: A vector environment. One whose observations are tensors is given tensors, and its steps stay on their
            device. Any other is given NumPy arrays, and its steps are on the CPU.
        autoreset_mode: Only for an environment whose metadata does not give it.

    Attributes:
        info: The info of the last `reset` or `step`.

    >>> import gymnasium
    >>> stepper = Stepper(gymnasium.make_vec("CartPole-v1", 2))
    >>> stepper.reset(seed=0).shape
    torch.Size([2, 4])
    >>> step, real = stepper.step(torch.tensor([0, 1]))
    >>> step["next", "reward"].shape, real
    (torch.Size([2, 1]), tensor([True, True]))
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any], autoreset_mode: AutoresetMode | str | None = None) -> None:
        if not isinstance(envs, VectorEnv):
            raise PlanError(f"Stepper takes a vector environment, not {type(envs).__name__}. Use gymnasium.make_vec")
        declared = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        modes = {AutoresetMode(mode) for mode in (declared, autoreset_mode) if mode is not None}
        if not modes:
            raise PlanError('the environment has no metadata["autoreset_mode"]. Pass autoreset_mode=')
        if len(modes) > 1:
            raise PlanError(f"autoreset_mode is {autoreset_mode}, but the environment's own is {declared}")
        self.envs, self._mode = envs, modes.pop()
        self.info: Any = {}
        self._current: _Tensors | None = None
        self._device, self._speaks_torch = CPU, False
        self._resetting = torch.zeros(envs.num_envs, dtype=torch.bool, device=CPU)

    @property
    def observation(self) -> Any:
        """What to choose the next actions from: a new tensor or TensorDict of `[num_envs]`, on the steps' device."""
        tree = nest({key: leaf.clone() for key, leaf in self._started().items()})["observation"]
        return tree if isinstance(tree, torch.Tensor) else TensorDict(tree, [self.envs.num_envs], device=self._device)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Resets the environments and returns `observation`. In mid-episode, also call the buffer's `cut`."""
        chosen = (options or {}).get("reset_mask", True)
        observation, self.info = self.envs.reset(seed=seed, options=options and dict(options))
        devices = [leaf.device for leaf in parts_of(observation, _OBSERVATION).values() if torch.is_tensor(leaf)]
        self._device, self._speaks_torch = (devices[0], True) if devices else (CPU, False)
        self._current = self._copies(observation, _OBSERVATION)
        self._resetting = self._resetting.to(self._device) & ~self._copy(chosen, ("reset_mask",)).bool()
        return self.observation

    def step(self, action: Any, **extras: Any) -> tuple[TensorDict, torch.Tensor]:
        """Returns the step, of batch size `[num_envs]`, and the mask of real transitions: `buffer.add(step, mask)`.

        Args:
            action: A tensor on any device, or an array; for a Dict or Tuple space, a TensorDict, dict or tuple of them.
            extras: More keys for the step, such as `action_log_prob`. They are copied.
        """
        before, count = self._started(), self.envs.num_envs
        actions = self._copies(action, ("action",))
        if not self._speaks_torch:
            actions = {key: leaf.float() if leaf.dtype == torch.bfloat16 else leaf for key, leaf in actions.items()}
        # Built first, so that a key of the wrong shape raises while the environments are where they were.
        step = TensorDict(nest(before | actions), [count], device=self._device)
        if "observation" in extras:
            raise SchemaError('"observation" comes from the environment. Give the extra key another name')
        if extras:  # Copied, since a recurrent state is often reset in place before the step is added.
            step.update(TensorDict(extras, [count], device=self._device).clone())
        sent = self._arranged(self.envs.single_action_space, actions, ("action",))
        observation, reward, terminated, truncated, self.info = self.envs.step(sent)

        outcome = self._copies({"reward": reward, "terminated": terminated, "truncated": truncated}, ())
        outcome = {
            key: leaf.to(torch.float32 if key == ("reward",) else torch.bool).reshape(count, -1)
            for key, leaf in outcome.items()
        }
        outcome["done",] = outcome["terminated",] | outcome["truncated",]
        done, real = outcome["done",].any(1), ~self._resetting
        reached, self._current = self._copies(observation, _OBSERVATION), self._copies(observation, _OBSERVATION)
        if self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = done
        elif self._mode == AutoresetMode.SAME_STEP:
            self._put_final_observations(reached, done)
        elif done.any():
            self._current = self._copies(self.envs.reset(options={"reset_mask": self._sent(done)})[0], _OBSERVATION)
        step.update({"next": nest(reached | outcome)})
        return step, real

    def _started(self) -> _Tensors:
        if self._current is None:
            raise PlanError("the environments have not been reset. Call the Stepper's reset() first")
        return self._current

    def _put_final_observations(self, reached: _Tensors, done: torch.Tensor) -> None:
        """Where an episode has ended, replaces the observation of the reset with the last one of the episode."""
        finals: Any = None if isinstance(self.info, list) else self.info.get("final_obs")
        if isinstance(finals, torch.Tensor | Mapping):  # One batch, which needs no look at `done` from the host.
            for key, leaf in self._like(finals, reached).items():
                reached[key] = torch.where(spread(done, leaf), leaf, reached[key])
            return
        for env in done.nonzero()[:, 0].tolist():
            try:
                final = self.info[env]["final_obs"] if isinstance(self.info, list) else self.info["final_obs"][env]
            except KeyError:
                raise SchemaError(
                    'an episode ended, but there is no info["final_obs"]. Is autoreset same-step?'
                ) from None
            for key, leaf in self._like(final, {key: leaf[env] for key, leaf in reached.items()}).items():
                reached[key][env] = leaf

    def _like(self, final: Any, reached: _Tensors) -> _Tensors:
        """Returns the leaves of a final observation in the dtypes of `reached`, whose shapes they must have."""
        leaves = self._copies(final, _OBSERVATION)
        for key, leaf in reached.items():
            if key not in leaves or leaves[key].shape != leaf.shape:
                raise SchemaError(
                    f'info["final_obs"] does not match {key_name(key)}. A vector wrapper has changed only one of '
                    "them: wrap the single environments instead"
                )
        return {key: leaves[key].to(leaf.dtype) for key, leaf in reached.items()}

    def _copies(self, value: Any, key: Key) -> _Tensors:
        """Returns a copy of each array in `value` by key. An environment may overwrite its arrays."""
        return {at: self._copy(leaf, at) for at, leaf in parts_of(value, key).items()}

    def _copy(self, value: Any, key: Key) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value.detach().to(self._device, copy=True, memory_format=torch.contiguous_format)
        array = np.array(value, order="C")
        if array.dtype.kind not in "biufc":
            raise SchemaError(f"{key_name(key)} is not an array of numbers. Leave it out with a wrapper")
        return torch.from_numpy(array).to(self._device)

    def _sent(self, leaf: torch.Tensor) -> Any:
        """Returns a copy for the environment, which may clip an action in place."""
        return leaf.clone() if self._speaks_torch else leaf.numpy().copy()

    def _arranged(self, space: spaces.Space[Any], actions: _Tensors, key: Key) -> Any:
        """Arranges the actions as the space is nested."""
        if isinstance(space, spaces.Dict):
            return {name: self._arranged(inner, actions, (*key, str(name))) for name, inner in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._arranged(inner, actions, (*key, str(place))) for place, inner in enumerate(space))
        if key not in actions or (space.shape is not None and actions[key].shape[1:] != space.shape):
            raise SchemaError(f"{key_name(key)} must have one action of {space} for each environment")
        return self._sent(actions[key])
