"""TorchRL's own collectors and trainers run on our buffer, and leave in it what they leave in theirs."""

import copy
import os
import pickle
import time

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv, RewardSum, SerialEnv, StepCounter
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import DQNLoss, SACLoss, SoftUpdate
from torchrl.trainers import ReplayBufferTrainer
from torchrl.trainers.algorithms import DQNTrainer, SACTrainer

import batchwire as bw
from batchwire.integrations.torchrl import ReplayBuffer
from tests.buffers.model import MASK, assert_same, assert_same_state
from tests.buffers.test_processes import in_a_fork
from tests.helpers import python

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental/prototype feature", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def cartpole():
    return GymEnv("CartPole-v1", categorical_action_encoding=True).append_transform(StepCounter())


def numbers(*shape):
    x = torch.arange(torch.Size(shape).numel()).view(shape)
    return TensorDict({"x": x}, shape)


def collect(buffer, envs, **options):
    torch.manual_seed(0)
    env = cartpole() if envs == 1 else SerialEnv(envs, cartpole)
    env.set_seed(0)
    collector = Collector(env, env.rand_action, frames_per_batch=20, total_frames=60, replay_buffer=buffer, **options)
    for _ in collector:
        pass
    collector.shutdown()
    return buffer


def assert_two_steps_follow(batch):
    """Holds for CartPole with a step counter and `n_step=2`, unless two trajectories were joined."""
    assert (batch["next", "step_count"] - batch["step_count"] == batch["steps_to_next_obs"]).all()
    assert batch["steps_to_next_obs"].max() == 2


@pytest.mark.parametrize("options", [{}, {"extend_buffer": False}], ids=["batches", "single steps"])
def test_a_collector_leaves_what_it_leaves_in_torchrls_buffer(options):
    ours = collect(ReplayBuffer(50), 1, **options)
    theirs = collect(TensorDictReplayBuffer(storage=LazyTensorStorage(50)), 1, **options)
    assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count) == (50, 60)
    for index in (slice(None), slice(5, 20, 3), 7, -1, [3, 49], torch.arange(50) % 3 == 0):
        assert_same(ours[index], theirs[:][index].exclude("index"))
    for key in ("action", ("next", "reward")):
        assert ours[key].equal(theirs[key])
    batch, info = ours.sample(30, return_info=True)
    assert_same(ours[info["index"]], batch.exclude("index"))


@pytest.mark.parametrize(("envs", "num_envs"), [(2, 1), (2, 2), (1, 2), (2, 5), (4, 2), (5, 2)])
def test_the_trajectories_of_a_collectors_environments_are_never_joined(envs, num_envs):
    buffer = collect(ReplayBuffer(100, batch_size=500, n_step=2, num_envs=num_envs), envs)
    assert len(buffer) == 60
    assert_two_steps_follow(buffer.sample())


def test_rows_without_trajectory_ids_end_at_their_last_real_step():
    buffer, real = ReplayBuffer(10), torch.tensor([[True, True, False], [True, True, True]])
    index = buffer.extend(numbers(2, 3).set(MASK, real))
    assert buffer[index]["x"].tolist() == [0, 1, 3, 4, 5]
    assert buffer.transitions()[:]["trajectory_end"].tolist() == [False, True, False, False, True]


@pytest.mark.parametrize("flatten", [False, True])
def test_the_trainers_hook_adds_samples_sets_priorities_and_resumes(flatten):
    def hook():
        return ReplayBufferTrainer(
            ReplayBuffer(10, priority=bw.Prioritized(1, eps=0)), 200, flatten_tensordicts=flatten
        )

    first, second = hook(), hook()
    first.extend(numbers(2, 3).set(("next", "truncated"), torch.zeros(2, 3, 1, dtype=torch.bool)))
    batch = first.sample(None)
    first.update_priority(batch.set("td_error", torch.stack([0 * batch["x"], -1.0 * (batch["x"] == 4)], 1)))
    second.load_state_dict(first.state_dict())
    assert second.sample(None)["x"].tolist() == [4] * 200


def test_steps_that_have_td_errors_are_drawn_by_them():
    buffer = ReplayBuffer(10, 50, priority=bw.Prioritized(1, eps=0), priority_key="error", num_envs=2)
    index = buffer.extend(numbers(4).set("error", torch.tensor([0.0, 0.0, 2.0, 0.0])))
    batch = next(iter(buffer))
    assert (batch["x"].tolist(), batch["index"].tolist()) == ([2] * 50, [index[2]] * 50)


def test_sharing_keeps_the_contents_and_emptying_reaches_every_process():
    buffer = ReplayBuffer(100, 20, priority=bw.Prioritized())
    buffer.extend(numbers(50))
    twin = pickle.loads(pickle.dumps(buffer))
    assert (buffer.shared, buffer.share().shared) == (False, True)
    first = buffer.sample()
    assert_same(first, twin.sample())
    in_a_fork(buffer.empty)
    assert (len(buffer), buffer.write_count) == (0, 0)
    in_a_fork(lambda: buffer.extend(numbers(50)))
    assert not buffer.sample()["x"].equal(first["x"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda buffer: buffer.sample(), bw.PlanError, "Give batch_size="),
        (lambda buffer: buffer.extend(numbers(3)), bw.SchemaError, "2 environments .* share equally"),
        (lambda buffer: buffer.extend(torch.zeros(4)), bw.SchemaError, "takes TensorDicts, not Tensor"),
        (lambda buffer: buffer.extend(numbers(2, 2).refine_names("time", None)), bw.SchemaError, "time last"),
        (lambda buffer: buffer.update_tensordict_priority(buffer[:]), bw.SchemaError, "no TD errors in 'td_error'"),
        (lambda buffer: buffer[4], IndexError, "only 4"),
    ],
    ids=["no size", "uneven", "a tensor", "time first", "no errors", "past the end"],
)
def test_a_bad_call_is_named_and_changes_nothing(call, error, message):
    buffer = ReplayBuffer(10, num_envs=2, priority=bw.Prioritized())
    buffer.extend(numbers(4))
    before = copy.deepcopy(buffer)
    with pytest.raises(error, match=message):
        call(buffer)
    assert_same_state(buffer, before)


def dqn():
    env = cartpole()
    actor = QValueActor(nn.Linear(4, 2), spec=env.action_spec)
    return DQNTrainer, env, actor, DQNLoss(actor, action_space="categorical")


def sac():
    env = GymEnv("Pendulum-v1")
    policy = TensorDictModule(nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(policy, ["loc", "scale"], spec=env.action_spec, distribution_class=TanhNormal)
    return SACTrainer, env, actor, SACLoss(actor, ValueOperator(MLP(4, 1, num_cells=[8]), ["observation", "action"]))


def trainer_of(algorithm, buffer, **options):
    kind, env, actor, loss = algorithm()
    loss.make_value_estimator()  # TorchRL 0.14 cannot load a checkpoint into a loss that has none yet.
    env = env.append_transform(RewardSum(["reward"], ["reward_sum"]))
    collector = Collector(env, actor, frames_per_batch=20, total_frames=60, init_random_frames=20)
    return kind(
        collector=collector,
        total_frames=60,
        frame_skip=1,
        optim_steps_per_batch=3,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        replay_buffer=buffer,
        target_net_updater=SoftUpdate(loss, tau=0.1),
        progress_bar=False,
        checkpoint=Checkpoint(),
        **options,
    )


@pytest.mark.parametrize("algorithm", [dqn, sac])
def test_torchrls_trainer_learns_from_the_buffer_and_checkpoints_it(algorithm, tmp_path):
    buffer, resumed = (ReplayBuffer(100, batch_size=16, n_step=2, priority=bw.Prioritized()) for _ in range(2))
    trainer = trainer_of(algorithm, buffer, save_trainer_file=tmp_path / "trainer")
    before = [parameter.clone() for parameter in trainer.loss_module.parameters()]
    trainer.train()
    assert buffer.write_count == 60
    assert not all(map(torch.equal, before, trainer.loss_module.parameters()))
    trainer_of(algorithm, resumed).load_from_file(tmp_path / "trainer")
    assert_same_state(resumed, buffer)
    assert len(buffer.sample(200)["priority_weight"].unique()) > 10


def collect_in_processes(start_method, in_background):
    torch.multiprocessing.set_start_method(start_method, force=True)
    buffer = ReplayBuffer(1000, batch_size=500, n_step=2)
    actor = QValueActor(nn.Linear(4, 2), spec=cartpole().action_spec)
    kind = MultiAsyncCollector if in_background else MultiSyncCollector
    collector = kind([cartpole] * 2, actor, frames_per_batch=20, total_frames=120, replay_buffer=buffer)
    if in_background:
        collector.start()
        while buffer.write_count < 120:
            assert all(worker.is_alive() for worker in collector.procs)
            time.sleep(0.05)
    else:
        list(collector)
        assert buffer.write_count == 120
    collector.shutdown()
    assert_two_steps_follow(buffer.sample())
    os._exit(0)  # TorchRL's weight scheme starts a thread in `__del__`, which hangs while the interpreter ends.


@pytest.mark.slow
@pytest.mark.parametrize("how", [("spawn", False), ("fork", True)], ids=["in turns", "in the background"])
def test_multi_process_collectors_fill_a_buffer_that_was_made_private_and_empty(how):
    python("-c", f"from tests.buffers.test_torchrl_buffer import collect_in_processes as run; run{how}")
