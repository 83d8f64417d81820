"""Hindsight experience replay: a sample pretends that its goal was one that the episode went on to achieve."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchwire.arguments import Checks
from batchwire.buffers.columns import REWARD, Columns, Tensors
from batchwire.buffers.draws import Request
from batchwire.buffers.ring_tensors import RingTensors
from batchwire.buffers.stretches import Stretches
from batchwire.buffers.tensors import as_tensor, spread
from batchwire.errors import SchemaError
from batchwire.rng import rng_key_of
from batchwire.schema import KeyLike, as_key, key_name


class Hindsight:
    """Makes a `ReplayBuffer` give some of a sample's rows a goal that their episode achieved, and the reward for it.

    What is stored does not change, and neither do a sample's flags. A sequence gets one goal for all its steps.

    Args:
        reward: `reward(achieved, goal)` gets two `[n, ...]` tensors on the storage's device, and returns `n` rewards.
        goal: The key of the goal. Its twin under `"next"`, if there is one, is replaced too.
        achieved: The key that says what was achieved. It is read under `"next"`.
        fraction: The chance that a row is relabelled.
        strategy: `"future"` takes what was achieved at a random step from the row's own to the last of its episode in
            store, and `"final"` what was achieved at that last one.

    >>> Hindsight(lambda achieved, goal: -((achieved - goal).norm(dim=-1) > 0.05).float()).fraction
    0.8
    """

    def __init__(
        self,
        reward: Callable[[Tensor, Tensor], Any],
        *,
        goal: KeyLike = ("observation", "desired_goal"),
        achieved: KeyLike = ("observation", "achieved_goal"),
        fraction: float = 0.8,
        strategy: str = "future",
    ) -> None:
        check = Checks("Hindsight")
        if not callable(reward):
            raise check.refusal("reward", "a function of (achieved, goal)", reward)
        self.reward, self.goal, self.achieved = reward, as_key(goal), as_key(achieved)
        self.fraction = check.number("fraction", fraction)
        self.strategy = check.choice("strategy", strategy, ("future", "final"))


def check_goals(hindsight: Hindsight, columns: Columns) -> None:
    """Raises unless steps with these columns can be relabelled."""
    specs, achieved = columns.specs, ("next", *hindsight.achieved)
    for key, option in ((hindsight.goal, "goal"), (achieved, "achieved")):
        if key not in specs:
            raise SchemaError(f"hindsight needs {key_name(key)}. Add it, or name another key in Hindsight's {option}=")
    for key in (hindsight.goal, ("next", *hindsight.goal)):
        if specs.get(key, specs[achieved]) != specs[achieved]:
            raise SchemaError(
                f"hindsight puts {key_name(achieved)}, which is {specs[achieved]}, in the place of {key_name(key)}, "
                f"which is {specs[key]}. Give them one shape and dtype"
            )
    if REWARD not in specs or not specs[REWARD].dtype.is_floating_point:
        raise SchemaError(f"hindsight needs floats in {key_name(REWARD)}")
    columns.require_episodes("hindsight's goals")


def relabel(
    hindsight: Hindsight, ring: RingTensors, request: Request, starts: Tensor, found: Stretches, leaves: Tensors
) -> tuple[Tensors, Tensor]:
    """Returns a sample's new goals by key, and the reward of each step of each stretch."""
    draws = ring.uniforms(rng_key_of(request.rng_key, 0, "hindsight"), request.call, 2 * request.size)
    chosen, ahead = draws[: request.size] < hindsight.fraction, ring.steps_to_end(starts)
    if hindsight.strategy == "future":
        ahead = (draws[request.size :] * (ahead + 1)).long()
    key = ("next", *hindsight.achieved)
    goal, achieved = (
        ring.read_key(key, ring.slots_at(starts // ring.length, starts + ahead)),
        ring.read_key(key, found.slots),
    )

    def goal_of_each(leaf: Tensor) -> Tensor:
        return goal.reshape(len(goal), *(1,) * (leaf.ndim - goal.ndim), *goal.shape[1:]).expand_as(leaf)

    def replaced(leaf: Tensor, new: Tensor, slots: Tensor) -> Tensor:
        return torch.where(spread(spread(chosen, slots) & (slots >= 0), leaf), new, leaf)

    # Every row goes to the function, since picking the chosen ones would wait for a device.
    last, rewards = found.slots.ndim - 1, ring.read_key(REWARD, found.slots)
    pairs = achieved.flatten(0, last), goal_of_each(achieved).flatten(0, last).clone()
    new = as_tensor("the result of Hindsight's reward", hindsight.reward(*pairs))
    if new.numel() != rewards.numel() or new.shape[:1] != pairs[0].shape[:1]:
        wanted = list(rewards.flatten(0, last).shape)
        raise SchemaError(
            f"Hindsight's reward must return one reward for each goal, as {wanted}, not {list(new.shape)}"
        )
    keys = [key for key in (hindsight.goal, ("next", *hindsight.goal)) if key in leaves]
    goals = {key: replaced(leaves[key], goal_of_each(leaves[key]), found.firsts) for key in keys}
    return goals, replaced(rewards, new.detach().to(rewards).reshape(rewards.shape), found.slots)
