"""TorchRL's collector and DQN trainer on batchwire's buffer, on CartPole-v1: python examples/rl/torchrl_dqn.py"""

import argparse

import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.trainers.algorithms import DQNTrainer

import batchwire as bw
from batchwire.integrations.torchrl import ReplayBuffer

GAMMA, STEPS_PER_BATCH, UPDATES_PER_BATCH, EVALUATE_EVERY = 0.99, 200, 40, 2000


class QNetwork(nn.Module):
    """A duelling network: the two actions' values differ by very little beside the value of the state."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = torch.tensor([1.0, 1.0, 15.0, 2.0])  # The pole's angle stays within 0.21.
        self.layers = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        value, advantage = self.layers(observation * self.scale).unbind(-1)
        return torch.stack([10 * value - advantage, 10 * value + advantage], -1)


def make_env(seed: int) -> GymEnv:
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    env.set_seed(seed)
    return env


@torch.no_grad()
def evaluate(actor: QValueActor, episodes: int, seed: int) -> float:
    env = make_env(seed)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        return sum(env.rollout(500, actor)["next", "reward"].sum().item() for _ in range(episodes)) / episodes


def main(steps: int, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env = make_env(seed)
    actor = QValueActor(QNetwork(), spec=env.action_spec)
    explore = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=steps // 2)
    collector = Collector(
        env,
        TensorDictSequential(actor, explore),
        frames_per_batch=STEPS_PER_BATCH,
        total_frames=steps,
        auto_register_policy_transforms=True,
    )
    loss = DQNLoss(actor, action_space="categorical", double_dqn=True)
    loss.make_value_estimator(gamma=GAMMA)
    optimizer = torch.optim.Adam(loss.parameters(), 2.5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps // STEPS_PER_BATCH)

    # The one line that is not TorchRL's. Its loss applies the priority weights and the n-step discount by itself.
    buffer = ReplayBuffer(100_000, batch_size=128, n_step=5, gamma=GAMMA, priority=bw.Prioritized(), seed=seed)

    trainer = DQNTrainer(
        collector=collector,
        total_frames=steps,
        frame_skip=1,
        optim_steps_per_batch=UPDATES_PER_BATCH,
        loss_module=loss,
        optimizer=optimizer,
        replay_buffer=buffer,
        target_net_updater=SoftUpdate(loss, tau=0.05),
        greedy_module=explore,
        enable_logging=False,
        progress_bar=False,
    )

    def after_batch() -> None:
        schedule.step()
        if buffer.write_count % EVALUATE_EVERY == 0:
            print(f"step {buffer.write_count}: return {evaluate(actor, 1, seed=1000 + seed):.1f}")

    trainer.register_op("post_steps", after_batch)
    trainer.train()
    print(f"Evaluation return: {evaluate(actor, 10, seed=2000 + seed):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="environment steps")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
