"""No stretch, sequence or trace runs from one trajectory into another, or into padding."""

import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.envs import Compose, GymEnv, InitTracker, SerialEnv, StepCounter, TransformedEnv
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator

import batchwire as bw
from tests.buffers.model import MASK, STACK, Model, World, assert_same
from tests.helpers import lazy_device, pack

IDS = ("collector", "traj_ids")
MARKS = pytest.mark.parametrize("mark", ["is_init", IDS], ids=["is_init", "traj_ids"])


def pendulum():
    return TransformedEnv(GymEnv("Pendulum-v1"), Compose(StepCounter(), InitTracker()))


def collected(env, frames):
    return [
        batch.clone() for batch in Collector(env, env.rand_action, frames_per_batch=frames, total_frames=3 * frames)
    ]


@pytest.mark.parametrize(
    ("chunks", "longest"),
    [
        (lambda: [pendulum().rollout(5) for _ in range(3)], 5),
        (lambda: [batch.reshape(-1).exclude("is_init") for batch in collected(SerialEnv(2, pendulum), 10)], 5),
        (lambda: collected(pendulum(), 5), 15),
    ],
    ids=["rollouts", "flattened environments", "one trajectory in three batches"],
)
def test_torchrl_data_is_joined_exactly_where_its_step_count_goes_on(chunks, longest):
    replay = bw.ReplayBuffer(100, n_step=3)
    for chunk in chunks():
        replay.extend(chunk)
    batch = replay.sample(500)
    assert torch.equal(batch["next", "step_count"] - batch["step_count"], batch["steps_to_next_obs"])
    assert torch.equal(batch["steps_to_next_obs"], (longest - batch["step_count"] % longest).clamp(max=3))
    sequences = replay.sample(200, length=longest)
    assert (sequences["step_count"].squeeze(-1).diff()[sequences[MASK][:, 1:]] == 1).all()


def mark_starts(steps, mark, starts):
    """`starts` is bool, in the batch size of `steps`, with time last."""
    return steps.set(mark, starts[..., None].clone() if mark == "is_init" else starts.cumsum(-1) << 32)


def reloaded(replay, folder):
    replay.save(folder)
    return pickle.loads(pickle.dumps(bw.ReplayBuffer.load(folder)))


@MARKS
@pytest.mark.parametrize("options", [{}, {"frame_stack": STACK, "priority": bw.Prioritized()}], ids=["plain", "stacks"])
@pytest.mark.parametrize("length", [1, 2, 9])
def test_a_start_ends_a_trajectory_as_a_cut_does_in_a_list_model(mark, options, length, tmp_path):
    rng, world = np.random.default_rng(length), World(3, end=0.1)
    real, starts = torch.from_numpy(rng.random((3, 30)) < 0.8), torch.from_numpy(rng.random((3, 30)) < 0.25)
    real[:, 0] = True
    steps = mark_starts(torch.stack([world.step(mask) for mask in real.T], 1), mark, starts & real)
    steps[mark][~real] = 1  # What a masked step holds means nothing.
    replay, model = bw.ReplayBuffer(3 * length, 3, 3, 0.9, **options), Model(3 * length, 3, 3, 0.9)
    for time in range(0, 30, 5):
        replay.add(steps[:, time].clone().contiguous(), real[:, time])
        replay.extend(steps[:, time + 1 : time + 5], real[:, time + 1 : time + 5])
        for now in range(time, time + 5):
            model.cut((starts & real)[:, now])
            model.add(steps[:, now], real[:, now])
        model.check(replay.sample(40))
        model.check(replay.sample(20, length=model.longest()))
        exported = replay.transitions()[:]
        assert exported["trajectory_end"].tolist() == [len(model.rest_of_episode(row)) == 1 for row in model.ids]
        replay = reloaded(replay, tmp_path)


def line(count, flags=("done", "terminated", "truncated"), agents=()):
    """Steps of no episode's end, with a reward of 1 and a value of 100, which a discount of 0.99 keeps at 100."""
    ones = torch.ones(count, *agents, 1)
    following = {"reward": ones, "state_value": 100 * ones} | {
        name: torch.zeros_like(ones, dtype=torch.bool) for name in flags
    }
    return TensorDict({"time": torch.arange(count), "state_value": 100 * ones, "next": following}, [count])


def lengths_of_stretchs(replay):
    batch = replay.sample(300)
    steps = batch["steps_to_next_obs"].reshape(300, -1)[:, 0]
    return [length for _, length in sorted(set(zip(batch["time"].tolist(), steps.tolist(), strict=True)))]


@MARKS
def test_a_dataset_and_a_save_that_lacks_the_ends_are_cut_by_their_keys(mark, tmp_path):
    steps, replay = mark_starts(line(8), mark, torch.arange(8) == 5), bw.ReplayBuffer(6, n_step=3)
    replay.extend(pack(tmp_path, steps))
    assert lengths_of_stretchs(replay) == [3, 2, 1, 3, 2, 1]
    state = replay.state_dict()
    state["sections"]["ends"].zero_()
    replay.load_state_dict(state)
    assert lengths_of_stretchs(replay) == [3, 2, 1, 3, 2, 1]


@pytest.mark.parametrize("is_init", [torch.ones(1), torch.ones(20, 1, dtype=torch.bool)], ids=["float", "each agent"])
def test_is_init_may_have_any_dtype_and_shape(is_init):
    steps, replay = line(4), bw.ReplayBuffer(4, n_step=3, compact=True)
    steps["is_init"] = torch.stack([is_init * (time == 2) for time in range(4)])
    steps["next", "is_init"] = torch.zeros_like(steps["is_init"])
    replay.extend(steps)
    assert lengths_of_stretchs(replay) == [2, 1, 2, 1]


def with_agents(count, agents):
    steps, group = line(count), line(count, agents=[agents]).exclude("time")
    group["next", "reward"] = torch.arange(count * agents).view(count, agents, 1).float()
    steps["agents"], steps["next", "agents"] = group.exclude("next"), group["next"]
    steps["agents"].batch_size = steps["next", "agents"].batch_size = [count, agents]
    return steps


@pytest.mark.parametrize("compact", [False, True])
def test_every_reward_is_summed_and_nothing_else(compact):
    steps, replay = with_agents(6, 5), bw.ReplayBuffer(6, n_step=3, gamma=0.5, compact=compact)
    steps["agents", "reward"] = steps["next", "agents", "reward"].roll(1, 0)  # Compact storage pools it with its twin.
    summed = [("next", "agents", "reward"), ("next", "judge", "reward", "style")]
    kept = [("next", "episode_reward"), ("next", "observation", "reward")]
    for key in summed[1:] + kept:
        steps[key] = torch.arange(6)
    replay.extend(steps)
    for sample in replay.sample(40):
        stretch = steps[sample["time"] : sample["time"] + 3]
        for key in [("next", "reward"), *summed]:
            assert torch.equal(sample[key], sum(0.5**k * reward for k, reward in enumerate(stretch[key])))
        assert_same(sample.select(*kept), stretch[-1].select(*kept))


def group_keys(*names):
    return {name: ("agents", "state_value" if name == "value" else name) for name in names}


def test_torchrl_bootstraps_the_n_step_reward_of_a_group_that_has_the_only_reward():
    steps, replay = with_agents(6, 2).exclude(("next", "reward")), bw.ReplayBuffer(6, n_step=3, gamma=0.99)
    steps["next", "agents", "reward"].fill_(1)
    replay.extend(steps)
    estimator = TD0Estimator(gamma=0.99, value_network=None)
    estimator.set_keys(**group_keys("reward", "done", "terminated", "value"))
    torch.testing.assert_close(estimator(replay.sample(20))["value_target"], torch.full((20, 2, 1), 100.0))


def test_a_stretch_stops_where_one_agent_ends_and_a_sequence_goes_on():
    steps, replay = with_agents(6, 2), bw.ReplayBuffer(6, n_step=3, gamma=1)
    steps["next", "agents", "terminated"][2, 1] = True
    replay.extend(steps)
    assert lengths_of_stretchs(replay) == [3, 2, 1, 3, 2, 1]
    sequences = replay.sample(50, length=6)
    whole = sequences[sequences[MASK].all(1)][0]
    assert whole["next", "agents", "terminated"][:, 1, 0].tolist() == [True] * 3 + [False] * 3
    assert whole["next", "agents", "reward"][:, 1, 0].tolist() == [9, 8, 5, 27, 20, 11]


def from_replay(steps):
    replay = bw.ReplayBuffer(len(steps))
    replay.extend(steps)
    return replay.sample(60, length=4)


def from_rollout(steps):
    rollout = bw.RolloutBuffer(len(steps))
    for step in steps:
        rollout.add(step)
    before = rollout.data.clone()
    (sequences,) = rollout.minibatches(100, length=4)
    assert_same(rollout.data, before)
    return sequences


ESTIMATORS = {
    "TD(1)": lambda: TD1Estimator(gamma=0.99, value_network=None),
    "TD(lambda)": lambda: TDLambdaEstimator(gamma=0.99, lmbda=0.95, value_network=None),
    "GAE": lambda: GAE(gamma=0.99, lmbda=0.95, value_network=None),
}


@pytest.mark.parametrize("sequences_of", [from_replay, from_rollout])
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("flags", [("done", "terminated", "truncated"), ("done", "terminated"), "agents"], ids=str)
def test_torchrl_carries_no_trace_in_from_the_padding(sequences_of, estimator, flags):
    steps, estimator = with_agents(11, 2) if flags == "agents" else line(11, flags), ESTIMATORS[estimator]()
    if flags == "agents":
        steps["next", "agents", "reward"].fill_(1)
        estimator.set_keys(**group_keys("reward", "done", "terminated", "value"))
    sequences = sequences_of(mark_starts(steps, IDS, torch.arange(11) == 5))
    assert not sequences[MASK].all()
    for key, leaf in sequences.items(True, True):
        if "state_value" in key:
            leaf.fill_(100)  # A critic gives the padding a value too.
    targets = estimator(sequences)["value_target"][sequences[MASK]]
    torch.testing.assert_close(targets, torch.full_like(targets, 100))


@pytest.mark.parametrize("sequences_of", [from_replay, from_rollout])
def test_only_a_step_before_padding_gets_flags_and_an_episodes_end_keeps_its_own(sequences_of):
    steps = line(9)
    steps["next", "terminated"][1] = steps["next", "done"][1] = True
    sequences = sequences_of(steps)
    padding_follows = torch.nn.functional.pad(~sequences[MASK][:, 1:], (0, 1))
    cut, over = (sequences["time"] == 8) & padding_follows, sequences["time"] == 1
    assert cut.any()
    for name, expected in {"terminated": over, "truncated": cut, "done": over | cut}.items():
        assert torch.equal(sequences["next", name].squeeze(-1), expected)


@pytest.mark.parametrize("sequences_of", [from_replay, from_rollout])
def test_a_lone_done_flag_stays_as_it_was_stored_since_it_also_forbids_bootstrapping(sequences_of):
    sequences = sequences_of(line(9, flags=["done"]))
    assert not sequences[MASK].all()
    assert not sequences["next", "done"].any()


@MARKS
def test_a_rollouts_sequence_stays_in_one_trajectory(mark):
    steps, rollout = mark_starts(line(9), mark, torch.arange(9) == 4), bw.RolloutBuffer(9)
    steps[mark][[1, 3]] = 1 if mark == "is_init" else 7
    for time, step in enumerate(steps):
        rollout.add(step, torch.tensor([time not in (1, 3)]))
    (sequences,) = rollout.minibatches(9, length=6)
    assert sorted(row["time"][row[MASK]].tolist() for row in sequences) == [[0, 2], [4, 5, 6, 7, 8]]


@MARKS
@pytest.mark.parametrize("layout", ["time last", "time first", "lazy device"])
@pytest.mark.parametrize("agents", [(), (2,)], ids=["one agent", "two agents"])
def test_gae_gives_what_torchrl_gives_for_each_trajectory_by_itself(mark, layout, agents):
    generator = torch.Generator().manual_seed(0)
    steps = torch.stack([line(20, agents=agents) for _ in range(3)])
    for key in ("state_value", ("next", "state_value"), ("next", "reward")):
        steps[key] = torch.randn(steps[key].shape, generator=generator)
    real = torch.rand(3, 20, generator=generator) < 0.8
    starts = real & (torch.rand(3, 20, generator=generator) < 0.3)
    expected = torch.zeros_like(steps["state_value"])
    for env in range(3):
        numbers = starts[env].cumsum(0)
        for number in numbers[real[env]].unique():
            chosen = real[env] & (numbers == number)
            expected[env, chosen] = ESTIMATORS["GAE"]()(steps[env][chosen])["advantage"]
    mark_starts(steps, mark, starts).set(MASK, real)[mark][~real] = 1
    if layout == "time first":
        got = bw.gae(steps.transpose(0, 1).refine_names("time", None))["advantage"].transpose(0, 1)
    else:
        got = bw.gae(steps.to(lazy_device()) if layout == "lazy device" else steps)["advantage"].cpu()
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("count", [0, 1])
def test_gae_takes_too_few_steps_for_a_start(count):
    steps = mark_starts(mark_starts(line(count), IDS, torch.ones(count) == 1), "is_init", torch.ones(count) == 1)
    torch.testing.assert_close(bw.gae(steps)["value_target"], torch.full((count, 1), 100.0))
