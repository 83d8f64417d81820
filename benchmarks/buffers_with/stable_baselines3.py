import torch
from buffers_with import workloads as w
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer


def contenders(size):
    spaces, infos = (Box(0, 2, (w.OBSERVATIONS,)), Box(0, 1, (w.ACTIONS,))), [{}] * w.NUM_ENVS
    replay = ReplayBuffer(size, *spaces, device="cpu", n_envs=w.NUM_ENVS)
    own = w.transitions(size // w.NUM_ENVS, w.NUM_ENVS)
    columns = own["observation"], own["next_observation"], own["action"], own["reward"][..., 0], own["done"][..., 0]
    for step in zip(*columns, strict=True):
        replay.add(*step, infos)

    (envs, steps), (value, reward, done) = w.ROLLOUT, w.rollout().values()
    rollout = RolloutBuffer(steps, *spaces, device="cpu", gae_lambda=w.LMBDA, gamma=w.GAMMA, n_envs=envs)
    rollout.values[:], rollout.rewards[:], rollout.episode_starts[1:] = value.T[:-1], reward.T, done.T[:-1]
    last_value = torch.from_numpy(value[:, -1])

    def sample():
        batch = replay.sample(w.BATCH_SIZE)
        return batch.observations, batch.next_observations

    def advantages():
        rollout.compute_returns_and_advantage(last_value, done[:, -1])
        return rollout.advantages.T

    yield "R1", sample
    yield "R3", lambda: replay.add(*step, infos)
    yield "R4", advantages
