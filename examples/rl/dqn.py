"""Double DQN with prioritised 3-step replay on CartPole-v1: python examples/rl/dqn.py"""

import argparse
import copy

import gymnasium
import torch
from tensordict import TensorDict
from torch import nn
from tqdm import trange

import batchwire as bw
from batchwire.integrations.gymnasium import Stepper

NUM_ENVS, BATCH_SIZE, GAMMA = 8, 128, 0.99
WARM_UP, EXPLORATION, TARGET_EVERY, EVALUATE_EVERY = 1000, 12_000, 200, 4000  # in environment steps


class QNetwork(nn.Module):
    """A duelling network: the two actions' values differ by very little beside the value of the state."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = torch.tensor([1.0, 1.0, 15.0, 2.0])  # The pole's angle stays within 0.21.
        self.layers = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        value, advantage = self.layers(observation * self.scale).unbind(1)
        return torch.stack([10 * value - advantage, 10 * value + advantage], 1)


def td_error_of(q: nn.Module, target: nn.Module, batch: TensorDict) -> torch.Tensor:
    following = batch["next"]
    with torch.no_grad():
        best = q(following["observation"]).argmax(1, keepdim=True)
        # Only termination stops the bootstrap. An episode that ran out of time still had a future.
        future = target(following["observation"]).gather(1, best) * ~following["terminated"]
        wanted = following["reward"] + GAMMA ** batch["steps_to_next_obs"] * future
    return (q(batch["observation"]).gather(1, batch["action"][:, None]) - wanted).squeeze(1)


@torch.no_grad()
def evaluate(q: nn.Module, episodes: int, seed: int) -> float:
    stepper = Stepper(gymnasium.make_vec("CartPole-v1", episodes))
    stepper.reset(seed=seed)
    returns, playing = torch.zeros(episodes, 1), torch.ones(episodes, 1, dtype=torch.bool)
    while playing.any():
        step, _ = stepper.step(q(stepper.observation).argmax(1))
        returns += step["next", "reward"] * playing
        playing &= ~step["next", "done"]
    return returns.mean().item()


def main(steps: int, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    q = QNetwork()
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), 2.5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps // NUM_ENVS)
    stepper = Stepper(gymnasium.make_vec("CartPole-v1", NUM_ENVS))
    stepper.reset(seed=seed)
    priority = bw.Prioritized(alpha=0.6, beta=0.4)
    replay = bw.ReplayBuffer(100_000, NUM_ENVS, n_step=3, gamma=GAMMA, priority=priority, seed=seed)

    progress = trange(NUM_ENVS, steps + 1, NUM_ENVS, desc="DQN", unit=" steps", unit_scale=NUM_ENVS)
    for step in progress:
        with torch.no_grad():
            greedy = q(stepper.observation).argmax(1)
        explore = torch.rand(NUM_ENVS) < max(0.05, 1 - step / EXPLORATION)
        replay.add(*stepper.step(torch.where(explore, torch.randint(2, (NUM_ENVS,)), greedy)))
        if step < WARM_UP:
            continue

        priority.beta = 0.4 + 0.6 * step / steps
        batch = replay.sample(BATCH_SIZE)
        td_error = td_error_of(q, target, batch)
        weights = batch["priority_weight"]
        optimizer.zero_grad()
        ((weights * td_error**2).sum() / weights.sum()).backward()
        optimizer.step()
        schedule.step()
        replay.update_priority(batch["index"], td_error)

        if step % TARGET_EVERY == 0:
            target.load_state_dict(q.state_dict())
        if step % EVALUATE_EVERY == 0:
            progress.write(f"step {step}: return {evaluate(q, 10, seed=1000 + seed):.1f}")
    print(f"Evaluation return: {evaluate(q, 50, seed=2000 + seed):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60_000, help="environment steps")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
