"""The data that every library is given, and what each must give back."""

import numpy as np

NUM_ENVS, BATCH_SIZE, OBSERVATIONS, ACTIONS = 8, 256, 17, 6
ALPHA, BETA, GAMMA, LMBDA = 0.6, 0.4, 0.99, 0.95
ROLLOUT, MANY_ENVS = (64, 512), 4096
SUMMARIES = {
    "R1": "sample 256",
    "R2": "prioritised sample and update",
    "R3": "add a step of 8 environments",
    "R4": "GAE on 64 x 512",
    "R5": "add a step of 4,096 environments",
}


def transitions(*batch: int, observations: int = OBSERVATIONS, actions: int = ACTIONS) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    observation = rng.random((*batch, observations), np.float32)
    return {
        "observation": observation,
        "action": rng.random((*batch, actions), np.float32),
        "next_observation": observation + 1,
        "reward": rng.random((*batch, 1), np.float32),
        "done": rng.random((*batch, 1)) < 0.001,
    }


def as_tensordict(arrays: dict[str, np.ndarray]):
    import torch
    from tensordict import TensorDict

    own = {name: torch.from_numpy(array) for name, array in arrays.items()}
    flags = {"terminated": own["done"].clone(), "truncated": torch.zeros_like(own["done"]), "done": own["done"]}
    following = {"observation": own["next_observation"], "reward": own["reward"], **flags}
    batch = own["done"].shape[:-1]
    return TensorDict({"observation": own["observation"], "action": own["action"], "next": following}, batch)


def wide_step():
    return as_tensordict(transitions(MANY_ENVS, observations=48, actions=12))


def td_errors():
    """New ones for each update, so that the priorities differ."""
    import itertools

    import torch

    return itertools.cycle(torch.rand(64, BATCH_SIZE).unbind())


def rollout() -> dict[str, np.ndarray]:
    """`"value"` has one more step than the others."""
    rng, (envs, steps) = np.random.default_rng(0), ROLLOUT
    value, reward = rng.random((envs, steps + 1), np.float32), rng.random(ROLLOUT, np.float32)
    return {"value": value, "reward": reward, "done": rng.random(ROLLOUT) < 0.005}


def rollout_tensordict():
    import torch
    from tensordict import TensorDict

    value, reward, done = (torch.from_numpy(array[..., None]) for array in rollout().values())
    following = {"state_value": value[:, 1:].clone(), "reward": reward, "terminated": done, "done": done.clone()}
    return TensorDict({"state_value": value[:, :-1].clone(), "next": following}, ROLLOUT)


def check(name: str, result) -> None:
    """R1 and R2 return a sample's observations and next observations, and R4 the advantages."""
    if name in ("R1", "R2"):
        observation, following = result
        assert observation.shape == (BATCH_SIZE, OBSERVATIONS)
        assert (observation + 1).equal(following)
    elif name == "R4":
        value, reward, done = rollout().values()
        expected, running = np.empty(ROLLOUT), 0
        for t in reversed(range(ROLLOUT[1])):
            running = reward[:, t] - value[:, t] + GAMMA * ~done[:, t] * (value[:, t + 1] + LMBDA * running)
            expected[:, t] = running
        np.testing.assert_allclose(np.asarray(result).reshape(ROLLOUT), expected, atol=1e-3)
