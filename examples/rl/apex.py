"""Ape-X DQN on CartPole-v1, with two actor processes and one shared buffer: python examples/rl/apex.py"""

import argparse
import copy

import gymnasium
import torch
from tensordict import TensorDict
from torch import multiprocessing, nn

import batchwire as bw
from batchwire.integrations.gymnasium import Stepper

EPSILONS = (0.4, 0.05)  # An actor for each, which explores so often.
ENVS_PER_ACTOR, CHUNK, BATCH_SIZE, GAMMA, SAMPLES_PER_INSERT, WARM_UP = 8, 16, 128, 0.99, 16, 1000
TARGET_EVERY, PUBLISH_EVERY, EVALUATE_EVERY = 25, 10, 500  # in updates


class QNetwork(nn.Module):
    """A duelling network: the two actions' values differ by very little beside the value of the state."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = torch.tensor([1.0, 1.0, 15.0, 2.0])  # The pole's angle stays within 0.21.
        self.layers = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        value, advantage = self.layers(observation * self.scale).unbind(-1)
        return torch.stack([10 * value - advantage, 10 * value + advantage], -1)


def td_error_of(q: nn.Module, target: nn.Module, batch: TensorDict) -> torch.Tensor:
    following = batch["next"]
    with torch.no_grad():
        best = q(following["observation"]).argmax(-1, keepdim=True)
        future = target(following["observation"]).gather(-1, best) * ~following["terminated"]
        wanted = following["reward"] + GAMMA ** batch.get("steps_to_next_obs", 1) * future
    return (q(batch["observation"]).gather(-1, batch["action"][..., None]) - wanted).squeeze(-1)


@torch.no_grad()
def act(actor: int, replay: bw.ReplayBuffer, published: nn.Module, seed: int) -> None:
    """Fills this actor's environments in the buffer until it is killed. The buffer holds it to the learner's pace."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    envs = range(actor * ENVS_PER_ACTOR, (actor + 1) * ENVS_PER_ACTOR)
    stepper, q = Stepper(gymnasium.make_vec("CartPole-v1", ENVS_PER_ACTOR)), QNetwork()
    stepper.reset(seed=seed)
    while True:
        q.load_state_dict(published.state_dict())
        steps, masks = [], []
        for _ in range(CHUNK):
            explore = torch.rand(ENVS_PER_ACTOR) < EPSILONS[actor]
            action = torch.where(explore, torch.randint(2, explore.shape), q(stepper.observation).argmax(1))
            step, mask = stepper.step(action)
            steps.append(step)
            masks.append(mask)
        chunk = torch.stack(steps, 1)
        replay.extend(chunk, torch.stack(masks, 1), envs=envs, priority=td_error_of(q, q, chunk))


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
    q, updates = QNetwork(), steps * SAMPLES_PER_INSERT // BATCH_SIZE
    target, published = copy.deepcopy(q), copy.deepcopy(q).share_memory()
    optimizer = torch.optim.Adam(q.parameters(), 2.5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, updates)
    priority = bw.Prioritized(alpha=0.6, beta=0.4)
    replay = bw.ReplayBuffer(
        100_000,
        len(EPSILONS) * ENVS_PER_ACTOR,
        n_step=3,
        gamma=GAMMA,
        priority=priority,
        seed=seed,
        min_size=WARM_UP,
        shared=True,
        samples_per_insert=SAMPLES_PER_INSERT,
        timeout=300,
    )
    for actor in range(len(EPSILONS)):
        # A daemon is killed when this process exits, which does the buffer no harm.
        arguments = (actor, replay, published, 100 * (len(EPSILONS) * seed + actor))
        multiprocessing.get_context("spawn").Process(target=act, args=arguments, daemon=True).start()

    for update in range(1, updates + 1):
        priority.beta = 0.4 + 0.6 * update / updates
        batch = replay.sample(BATCH_SIZE)  # Waits for the actors.
        td_error, weights = td_error_of(q, target, batch), batch["priority_weight"]
        optimizer.zero_grad()
        ((weights * td_error**2).sum() / weights.sum()).backward()
        optimizer.step()
        schedule.step()
        replay.update_priority(batch["index"], td_error)

        if update % TARGET_EVERY == 0:
            target.load_state_dict(q.state_dict())
        if update % PUBLISH_EVERY == 0:
            published.load_state_dict(q.state_dict())
        if update % EVALUATE_EVERY == 0:
            print(f"step {len(replay)}: return {evaluate(q, 10, seed=1000 + seed):.1f}")
    print(f"Evaluation return: {evaluate(q, 50, seed=2000 + seed):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=48_000, help="environment steps")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
