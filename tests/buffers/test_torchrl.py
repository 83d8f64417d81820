"""TorchRL's losses take our batches as they are, and give what the formulas give."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, DQNLoss, SACLoss

import batchwire as bw
from tests.buffers.model import MASK

GAMMA = 0.9
pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def steps(action):
    terminated, truncated = torch.rand(2, 2, 30, 1) < 0.12
    flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    following = {"observation": torch.randn(2, 30, 3), "reward": torch.randn(2, 30, 1), **flags}
    return TensorDict({"observation": torch.randn(2, 30, 3), "action": action, "next": following}, [2, 30])


def sampled(action, length=None):
    replay = bw.ReplayBuffer(60, 2, n_step=3, gamma=GAMMA, priority=bw.Prioritized())
    replay.extend(steps(action))
    replay.update_priority(replay.sample(100)["index"], torch.randn(100))
    return replay, replay.sample(64, length)


def target_of(batch, next_value):
    discount = GAMMA ** batch["steps_to_next_obs"] * ~batch["next", "terminated"]
    return batch["next", "reward"].squeeze(-1) + discount.squeeze(-1) * next_value


def weighted(batch, losses):
    return (batch["priority_weight"] * losses).sum() / batch["priority_weight"].sum()


@pytest.mark.parametrize("length", [None, 4])
def test_torchrls_dqn_loss_is_right_on_our_samples(length):
    replay, batch = sampled(torch.randint(2, (2, 30)), length)
    q = nn.Linear(3, 2)
    objective = DQNLoss(QValueActor(q, spec=Categorical(2)), action_space="categorical", loss_function="l2")
    objective.make_value_estimator(gamma=GAMMA)
    chosen = q(batch["observation"]).gather(-1, batch["action"][..., None]).squeeze(-1)
    errors = chosen - target_of(batch, q(batch["next", "observation"]).amax(-1))
    torch.testing.assert_close(objective(batch)["loss"], weighted(batch, errors**2))
    replay.update_priority(batch["index"], batch["td_error"])


class AtTheMean(TanhNormal):
    def rsample(self, sample_shape=()):
        return self.loc.tanh()

    def rsample_and_log_prob(self, sample_shape=()):
        return self.rsample(), self.log_prob(self.rsample())


def test_torchrls_sac_loss_is_right_on_our_samples():
    _, batch = sampled(torch.rand(2, 30, 1))
    policy = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    module = TensorDictModule(policy, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(module, ["loc", "scale"], distribution_class=AtTheMean)
    critics = [MLP(4, 1, num_cells=[8]) for _ in range(2)]
    operators = [ValueOperator(critic, ["observation", "action"]) for critic in critics]
    objective = SACLoss(actor, operators, alpha_init=0.3, target_entropy=-1.0, loss_function="l2")
    objective.make_value_estimator(gamma=GAMMA)

    def q(observation, action):
        return torch.stack([critic(observation, action).squeeze(-1) for critic in critics])

    def soft_value(observation):
        loc, scale = policy(observation)
        log_prob = torch.distributions.Normal(loc, scale).log_prob(loc) - (1 - loc.tanh() ** 2).log()
        return q(observation, loc.tanh()).amin(0) - 0.3 * log_prob.squeeze(-1)

    errors = q(batch["observation"], batch["action"]) - target_of(batch, soft_value(batch["next", "observation"]))
    losses = objective(batch)
    torch.testing.assert_close(losses["loss_qvalue"], weighted(batch, (errors**2).sum(0)))
    torch.testing.assert_close(losses["loss_actor"], weighted(batch, -soft_value(batch["observation"])))


@pytest.mark.parametrize("length", [None, 4])
def test_torchrls_ppo_loss_is_right_on_our_minibatches(length):
    policy, critic, rollout = nn.Linear(3, 2), nn.Linear(3, 1), bw.RolloutBuffer(30, 2)
    for step in steps(torch.randint(2, (2, 30))).set("action_log_prob", -torch.rand(2, 30)).unbind(1):
        rollout.add(step, torch.rand(2) < 0.9)
    for key in ((), ("next",)):
        rollout.data[*key, "state_value"] = critic(rollout.data[*key, "observation"])
    bw.gae(rollout.data)
    batch = next(rollout.minibatches(16, length=length))
    module = TensorDictModule(policy, ["observation"], ["logits"])
    actor = ProbabilisticActor(
        module, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    losses = ClipPPOLoss(actor, ValueOperator(critic, ["observation"]), loss_critic_type="l2")(batch)

    real = batch if length is None else batch[batch[MASK]]
    log_prob = policy(real["observation"]).log_softmax(-1).gather(-1, real["action"][:, None])
    ratio = (log_prob - real["action_log_prob"][:, None]).exp()
    gain = torch.minimum(ratio * real["advantage"], ratio.clamp(0.8, 1.2) * real["advantage"])
    torch.testing.assert_close(losses["loss_objective"], -gain.mean())
    torch.testing.assert_close(
        losses["loss_critic"], ((critic(real["observation"]) - real["value_target"]) ** 2).mean()
    )
