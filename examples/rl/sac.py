"""SAC on Pendulum-v1, with TorchRL's SACLoss on batchwire's samples: python examples/rl/sac.py"""

import argparse

import gymnasium
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule, set_interaction_type
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from tqdm import trange

import batchwire as bw
from batchwire.integrations.gymnasium import Stepper

NUM_ENVS, BATCH_SIZE, GAMMA, TORQUE = 4, 256, 0.98, 2.0
WARM_UP, EVALUATE_EVERY = 1000, 1000  # in environment steps


def make_actor() -> ProbabilisticActor:
    network = nn.Sequential(MLP(3, 2, num_cells=[64, 64], activation_class=nn.ReLU), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, in_keys=["observation"], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -TORQUE, "high": TORQUE},
    )


@torch.no_grad()
def act(actor: ProbabilisticActor, stepper: Stepper, how: InteractionType) -> torch.Tensor:
    with set_interaction_type(how):
        return actor(TensorDict({"observation": stepper.observation}, [stepper.envs.num_envs]))["action"]


def evaluate(actor: ProbabilisticActor, episodes: int, seed: int) -> float:
    stepper = Stepper(gymnasium.make_vec("Pendulum-v1", episodes))
    stepper.reset(seed=seed)
    total, done = 0.0, False
    while not done:  # Every episode is truncated after 200 steps.
        step, _ = stepper.step(act(actor, stepper, InteractionType.DETERMINISTIC))
        total, done = total + step["next", "reward"].mean().item(), step["next", "done"].all()
    return total


def main(steps: int, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    actor = make_actor()
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64], activation_class=nn.ReLU), in_keys=["observation", "action"])
    objective = SACLoss(actor, critic, alpha_init=0.2, target_entropy=-1.0, loss_function="l2")
    objective.make_value_estimator(gamma=GAMMA)
    targets = SoftUpdate(objective, tau=0.02)
    optimizer = torch.optim.Adam(objective.parameters(), 3e-3, fused=True)
    stepper = Stepper(gymnasium.make_vec("Pendulum-v1", NUM_ENVS))
    stepper.reset(seed=seed * NUM_ENVS)
    replay = bw.ReplayBuffer(100_000, NUM_ENVS, n_step=3, gamma=GAMMA, seed=seed)

    progress = trange(NUM_ENVS, steps + 1, NUM_ENVS, desc="SAC", unit=" steps", unit_scale=NUM_ENVS)
    for step in progress:
        if step < WARM_UP:
            replay.add(*stepper.step(torch.empty(NUM_ENVS, 1).uniform_(-TORQUE, TORQUE)))
            continue
        replay.add(*stepper.step(act(actor, stepper, InteractionType.RANDOM)))

        losses = objective(replay.sample(BATCH_SIZE))
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
        optimizer.step()
        targets.step()

        if step % EVALUATE_EVERY == 0:
            progress.write(f"step {step}: return {evaluate(actor, 10, seed=1000 + seed):.1f}")
    print(f"Evaluation return: {evaluate(actor, 50, seed=2000 + 50 * seed):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12_000, help="environment steps")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
