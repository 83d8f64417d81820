"""Gets correct transitions from a Gymnasium vector environment, in any of its autoreset modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from batchwire import extras
from batchwire.batch import CPU, nest
from batchwire.errors import PlanError, SchemaError
from batchwire.schema import Key, key_name

extras.require("gymnasium", __name__)

from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

__all__ = ["Stepper"]

_OBSERVATION = ("observation",)
_Arrays = dict[Key, np.ndarray]


class Stepper:
    """Steps a vector environment, and gives each step as a TensorDict that the buffers take.

    `("next", "observation")` is always the one that the action led to, and never that of a reset. Observations of Dict
    and Tuple spaces are nested, a tuple's under "0", "1", ...

    Args:
        envs: A vector environment that takes and gives NumPy arrays.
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
        self._current: _Arrays | None = None
        self._resetting = np.zeros(envs.num_envs, bool)

    @property
    def observation(self) -> Any:
        """What the next action should answer: a new tensor or TensorDict of `[num_envs]`, on the CPU."""
        tree = _tensors({key: array.copy() for key, array in self._started().items()})["observation"]
        return tree if isinstance(tree, torch.Tensor) else TensorDict(tree, [self.envs.num_envs], device=CPU)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Resets the environments and returns `observation`. In mid-episode, also call the replay buffer's `cut`."""
        chosen = (options or {}).get("reset_mask", np.True_)
        observation, self.info = self.envs.reset(seed=seed, options=options and dict(options))
        self._current = _copies(observation, _OBSERVATION)
        self._resetting = self._resetting & ~chosen
        return self.observation

    def step(self, action: Any, **extras: Any) -> tuple[TensorDict, torch.Tensor]:
        """Returns the step, of batch size `[num_envs]`, and the mask of real transitions: `buffer.add(step, mask)`.

        Args:
            action: A tensor on any device, or an array; for a Dict or Tuple space, a TensorDict, dict or tuple of them.
            extras: More keys for the step, such as `action_log_prob`. They are copied.
        """
        before, count = self._started(), self.envs.num_envs
        actions = _copies(action, ("action",))
        # Built first, so that a key of the wrong shape raises while the environments are where they were.
        step = TensorDict(_tensors(before | actions), [count], device=CPU)
        if "observation" in extras:
            raise SchemaError('"observation" comes from the environment. Give the extra key another name')
        if extras:  # Copied, since a recurrent state is often reset in place before the step is added.
            step.update(TensorDict(extras, [count], device=CPU).clone())
        sent = _arranged(self.envs.single_action_space, actions, ("action",))
        observation, reward, terminated, truncated, self.info = self.envs.step(sent)

        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        done, real = terminated | truncated, ~self._resetting
        reached, self._current = _copies(observation, _OBSERVATION), _copies(observation, _OBSERVATION)
        if self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = done.copy()
        elif self._mode == AutoresetMode.SAME_STEP:
            self._put_final_observations(reached, done)
        elif done.any():
            self._current = _copies(self.envs.reset(options={"reset_mask": done.copy()})[0], _OBSERVATION)
        outcome = {
            "reward": np.array(reward, np.float32),
            "terminated": terminated,
            "truncated": truncated,
            "done": done,
        }
        following = reached | {(name,): array.reshape(count, -1) for name, array in outcome.items()}
        step.update({"next": _tensors(following)})
        return step, torch.from_numpy(real)

    def _started(self) -> _Arrays:
        if self._current is None:
            raise PlanError("the environments have not been reset. Call the Stepper's reset() first")
        return self._current

    def _put_final_observations(self, reached: _Arrays, done: np.ndarray) -> None:
        for env in np.flatnonzero(done):
            try:
                final = self.info[env]["final_obs"] if isinstance(self.info, list) else self.info["final_obs"][env]
            except KeyError:
                raise SchemaError(
                    'an episode ended, but there is no info["final_obs"]. Is autoreset same-step?'
                ) from None
            arrays = _copies(final, _OBSERVATION)
            for key, array in reached.items():
                if key not in arrays or arrays[key].shape != array.shape[1:]:
                    raise SchemaError(
                        f'info["final_obs"] does not match {key_name(key)}. A vector wrapper has changed only one of '
                        "them: wrap the single environments instead"
                    )
                array[env] = arrays[key]


def _copies(value: Any, key: Key) -> _Arrays:
    """Returns a copy of each array in `value` by key. An environment made with `copy=False` overwrites its arrays."""
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {at: array for name, child in items for at, array in _copies(child, (*key, str(name))).items()}
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    array = np.array(value, order="C")
    if array.dtype.kind not in "biufc":
        raise SchemaError(f"{key_name(key)} is not an array of numbers. Leave it out with a wrapper")
    return {key: array}


def _tensors(arrays: _Arrays) -> dict[str, Any]:
    return nest({key: torch.from_numpy(array) for key, array in arrays.items()})


def _arranged(space: spaces.Space[Any], actions: _Arrays, key: Key) -> Any:
    """Arranges copies of the actions as the space is nested, since an environment may clip an action in place."""
    if isinstance(space, spaces.Dict):
        return {name: _arranged(inner, actions, (*key, str(name))) for name, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_arranged(inner, actions, (*key, str(place))) for place, inner in enumerate(space))
    if key not in actions or (space.shape is not None and actions[key].shape[1:] != space.shape):
        raise SchemaError(f"{key_name(key)} must have one action of {space} for each environment")
    return actions[key].copy()
