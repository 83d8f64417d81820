"""PPO on CartPole-v1, on two Fabric ranks that share their rollouts: python examples/rl/ppo.py"""

import argparse

import gymnasium
import torch
from tensordict import TensorDict
from torch import nn
from torch.distributions import Categorical
from tqdm import trange

import batchwire as bw
from batchwire.integrations.gymnasium import Stepper
from batchwire.integrations.lightning import Fabric

NUM_ENVS, ROLLOUT_STEPS = 8, 32  # on each rank
MINIBATCH, EPOCHS, CLIP = 256, 10, 0.2


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = mlp(2), mlp(1)

    def forward(self, observation: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.actor(observation), self.critic(observation)


@torch.no_grad()
def collect(agent: Agent, stepper: Stepper, rollout: bw.RolloutBuffer) -> None:
    rollout.clear()
    while not rollout.full:
        policy = Categorical(logits=agent.actor(stepper.observation))
        action = policy.sample()
        rollout.add(*stepper.step(action, action_log_prob=policy.log_prob(action)))
    data = rollout.data
    data["state_value"] = agent.critic(data["observation"])
    data["next", "state_value"] = agent.critic(data["next", "observation"])
    bw.gae(data, gamma=0.98, lmbda=0.8)


def loss_of(model: nn.Module, batch: TensorDict) -> torch.Tensor:
    logits, value = model(batch["observation"])
    ratio = (Categorical(logits=logits).log_prob(batch["action"]) - batch["action_log_prob"]).exp()
    advantage = batch["advantage"].squeeze(-1)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -gain.mean() + 0.5 * nn.functional.mse_loss(value, batch["value_target"])


@torch.no_grad()
def evaluate(agent: Agent, rank: int, episodes: int, seed: int) -> float:
    """The mean return of the greedy policy, over so many episodes on each rank."""
    stepper = Stepper(gymnasium.make_vec("CartPole-v1", episodes))
    stepper.reset(seed=seed + rank * episodes)  # Gymnasium gives the environments consecutive seeds.
    returns, playing = torch.zeros(episodes, 1), torch.ones(episodes, 1, dtype=torch.bool)
    while playing.any():
        step, _ = stepper.step(agent.actor(stepper.observation).argmax(-1))
        returns += step["next", "reward"] * playing
        playing &= ~step["next", "done"]
    return bw.td_all_reduce(returns.mean()).item()


def main(steps: int, seed: int) -> None:
    torch.set_num_threads(1)
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    rank, ranks = fabric.global_rank, fabric.world_size
    rank_seed = seed * ranks + rank
    torch.manual_seed(rank_seed)

    agent = Agent()
    steps_per_update = ranks * NUM_ENVS * ROLLOUT_STEPS
    updates = max(1, steps // steps_per_update)
    optimizer = torch.optim.Adam(agent.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, updates)
    model, wrapped_optimizer = fabric.setup(agent, optimizer)  # Every rank now has rank 0's weights.
    stepper = Stepper(gymnasium.make_vec("CartPole-v1", NUM_ENVS))
    stepper.reset(seed=rank_seed)
    rollout = bw.RolloutBuffer(ROLLOUT_STEPS, NUM_ENVS, seed=seed)

    progress = trange(1, updates + 1, desc="PPO", unit=" updates", disable=rank > 0)
    for update in progress:
        collect(agent, stepper, rollout)
        # One td_all_gather gives each rank all the rollouts. They deal the same minibatches, and split each.
        for batch in rollout.gather().minibatches(MINIBATCH, EPOCHS):
            wrapped_optimizer.zero_grad()
            fabric.backward(loss_of(model, batch[rank::ranks]))
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            wrapped_optimizer.step()
        schedule.step()
        if update % 8 == 0:
            score = evaluate(agent, rank, 5, seed=1000 + seed)
            if rank == 0:
                progress.write(f"step {update * steps_per_update}: return {score:.1f}")
    fabric.print(f"Evaluation return: {evaluate(agent, rank, 25, seed=2000 + seed):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=65_536, help="environment steps, over both ranks")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
