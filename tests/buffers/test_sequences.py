"""Sequences for world models and recurrent agents, `update`, and hindsight."""

import copy
import itertools
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire.buffers import device_ring
from tests.buffers.model import MASK, STACK, Model, World, assert_same, assert_same_state
from tests.buffers.test_properties import chi_square, grow, uneven

STORAGES = {
    "plain": {},
    "stacked": {"frame_stack": STACK},
    "shared": {"shared": True},
    "torch": {"storage_device": "cpu"},
}


@pytest.fixture(autouse=True)
def torch_storage_on_the_cpu(monkeypatch):
    """Makes `storage_device="cpu"` take the path of a GPU."""
    monkeypatch.setattr(device_ring, "_HOST", None)


def check_runs(replay, model, length, burn_in):
    if max(map(len, model.envs)) < burn_in + length:
        with pytest.raises(bw.PlanError, match=f"no environment has {burn_in + length} steps"):
            replay.sample(4, length, burn_in=burn_in, cross_episodes=True)
    else:
        runs = replay.sample(4, length, burn_in=burn_in, cross_episodes=True)
        assert runs[MASK].all()
        model.check(runs, burn_in, cross_episodes=True)


def check_episodes(replay, model):
    if not model.episodes():
        with pytest.raises(bw.PlanError, match="no whole episode"):
            replay.sample(4, "episode")
    else:
        episodes = replay.sample(4, "episode")
        model.check(episodes)
        assert episodes[MASK][:, -1].any()
        assert all(row["id"][row[MASK]].tolist() in model.episodes() for row in episodes)


@pytest.mark.parametrize(("draw", "n_step", "storage"), itertools.product(["uniform", "prioritised"], [1, 3], STORAGES))
def test_every_kind_of_sequence_and_update_matches_a_list_model_through_wrap_around(draw, n_step, storage):
    for num_envs, length in [(1, 1), (2, 4), (3, 11)]:
        seed = [num_envs, n_step, len(draw), len(storage)]
        rng, world, model = (
            np.random.default_rng(seed),
            World(num_envs, seed),
            Model(num_envs * length, num_envs, n_step),
        )
        priority = bw.Prioritized() if draw == "prioritised" else None
        replay, earlier = (
            bw.ReplayBuffer(num_envs * length, num_envs, n_step, priority=priority, **STORAGES[storage]),
            [],
        )
        for _ in range(12):
            grow(replay, model, world, rng)
            if not model.ids:
                continue
            replay.load_state_dict(replay.state_dict())
            burn_in, steps = int(rng.integers(4)), int(rng.integers(1, 6))
            earlier.append(replay.sample(4, steps, burn_in=burn_in))
            model.check(earlier[-1], burn_in)
            check_runs(replay, model, steps, burn_in)
            check_episodes(replay, model)

            late = earlier[rng.integers(len(earlier))]
            actions = torch.from_numpy(rng.normal(size=(*late.shape, 2))).bfloat16()
            replay.update(late["index"], {"action": actions})
            model.update(late["id"].flatten().tolist(), ("action",), actions.flatten(0, 1).float().numpy())
            model.check(replay.sample(12))
        assert world.made > replay.capacity


def modelled(replay, steps=60):
    world, model = World(replay.num_envs, end=0.3), Model(replay.capacity, replay.num_envs)
    for _ in range(steps):
        step = world.step()
        model.add(step)
        replay.add(step)
    return model


def test_a_run_across_episodes_may_start_wherever_it_fits():
    replay = bw.ReplayBuffer(120, 3)
    uneven(replay)
    rows = replay.transitions()[:]["id"]
    starts = [first for env in range(3) for first in rows[(rows - 1) % 3 == env][:-3].tolist()]
    drawn = replay.sample(20_000, 4, cross_episodes=True)["id"][:, 0].numpy()
    assert abs(chi_square(drawn, dict.fromkeys(starts, 1))) < 4


@pytest.mark.parametrize("short", [0, 2], ids=["all environments fit", "one is too short"])
def test_a_run_by_priority_holds_the_step_that_was_drawn_after_its_burn_in(short):
    replay = bw.ReplayBuffer(40, 2, priority=bw.Prioritized(alpha=1, beta=1, eps=0))
    steps = World(1).run(20).set("id", torch.arange(20)[None])
    replay.extend(steps, envs=[0], priority=torch.eye(20)[None, 9] + 3 * torch.eye(20)[None, 19])
    replay.extend(steps[:, :short], envs=[1])
    runs = replay.sample(4000, 3, burn_in=2, cross_episodes=True)
    assert abs(chi_square(runs["id"][:, 2].numpy(), {9: 1, 17: 3})) < 4
    torch.testing.assert_close(runs["priority_weight"][:, 0], torch.where(runs["id"][:, 2] == 9, 1, 1 / 3))


def test_burn_in_leaves_every_step_as_likely_to_be_trained_on_first():
    replay = bw.ReplayBuffer(60, 2)
    model = modelled(replay)
    drawn = replay.sample(10_000, 2, burn_in=5)["id"][:, 5].numpy()
    assert abs(chi_square(drawn, dict.fromkeys(model.ids, 1))) < 4


@pytest.mark.parametrize("priority", [None, bw.Prioritized(alpha=1, eps=0)], ids=["uniform", "prioritised"])
def test_whole_episodes_are_drawn_whatever_their_lengths_by_the_priority_of_their_first_steps(priority):
    replay = bw.ReplayBuffer(60, 2, priority=priority)
    chances = {ids[0]: 1 + ids[0] % 3 if priority else 1 for ids in modelled(replay).episodes()}
    if priority:
        batch = replay.sample(2000)
        replay.update_priority(batch["index"], 1 + batch["id"] % 3)
    assert abs(chi_square(replay.sample(5000, "episode")["id"][:, 0].numpy(), chances)) < 4


def test_a_stored_is_init_keeps_its_form_and_gains_the_starts_after_flags():
    replay, time = bw.ReplayBuffer(6), torch.arange(6)
    replay.extend(TensorDict({"is_init": (time == 4).long(), "next": {"done": (time == 1)[:, None]}}, [6]))
    torch.testing.assert_close(replay.sample(1, 6, cross_episodes=True)["is_init"], torch.tensor([[1, 0, 1, 0, 1, 0]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda replay, index: replay.sample(2, burn_in=2), "burn_in= needs a number in length=, not None"),
        (lambda replay, index: replay.sample(2, "episode", cross_episodes=True), "cross_episodes= needs a number"),
        (lambda replay, index: replay.sample(2, "all"), 'length must be an integer or "episode"'),
        (lambda replay, index: replay.sample(2, 3, burn_in=-1), "burn_in must be an integer of at least 0"),
        (lambda replay, index: replay.sample(2, 13, cross_episodes=True), "Each holds 12, so raise the capacity"),
        (lambda replay, index: replay.update(index, index), "values is a dict or a TensorDict"),
        (lambda replay, index: replay.update(index, {"id": index, "z": index}), 'the buffer has no "z"'),
        (lambda replay, index: replay.update(index, {"id": index[:2]}), '"id" has shape [2], but the buffer takes [3]'),
        (lambda replay, index: replay.update(index, {"id": index.float()}), '"id" is float32'),
        (lambda replay, index: replay.update(index.int(), {"id": index}), "index must be the int64"),
        (lambda replay, index: replay.update([29, 30], {"id": [5, 5]}), "index at position 1 is not from a sample"),
        (lambda replay, index: replay.update([29, -2], {"id": [5, 5]}), "index at position 1 is not from a sample"),
        (lambda replay, index: replay.update([29], {("next", "done"): [[True]]}), "says where trajectories end"),
        (lambda replay, index: replay.update([29], {("next", "note"): [1]}), "with n_step=2"),
        (lambda replay, index: replay.update([29], {("observation", "state"): [[1.0] * 5]}), "leave out compact="),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(call, message):
    replay = bw.ReplayBuffer(24, 2, n_step=2, frame_stack=STACK)
    replay.extend(World(2).run(15))
    index, untouched = replay.sample(3)["index"], copy.deepcopy(replay)
    with pytest.raises(bw.BatchwireError, match=re.escape(message)):
        call(replay, index)
    assert_same_state(replay, untouched)


def closeness(achieved, goal):
    return -(achieved - goal)[:, 0].abs()


def with_goals(steps):
    """A step achieves its own id, and no step achieves the goal that is stored."""
    achieved = steps["id"][..., None].float().expand(*steps.shape, 5)
    for node in (steps["observation"], steps["next", "observation"]):
        node.update({"achieved_goal": achieved.clone(), "desired_goal": -torch.ones_like(achieved)})
    return steps


class GoalWorld(World):
    def step(self, mask=None):
        return with_goals(super().step(mask))


def check_relabelled(row, model, goal):
    """Checks a real step of a sample against the model with this goal, or with its own if that is -1."""
    stretch = model.rest_of_episode(int(row["id"]))[: model.n_step]
    rewards = [step["next", "reward"][0] if goal == -1 else -abs(step["id",] - goal) for step in stretch]
    expected = sum(model.gamma**k * reward for k, reward in enumerate(rewards))
    assert row["next", "reward"].item() == pytest.approx(expected, rel=1e-5, abs=1e-6)
    assert (
        row["observation", "desired_goal"].tolist() == row["next", "observation", "desired_goal"].tolist() == [goal] * 5
    )


@pytest.mark.parametrize(("strategy", "n_step", "storage"), itertools.product(["future", "final"], [1, 3], STORAGES))
def test_hindsight_takes_goals_from_the_rest_of_the_episode_and_rewards_each_step_for_them(strategy, n_step, storage):
    rng, world, model = np.random.default_rng(n_step), GoalWorld(2, end=0.15), Model(14, 2, n_step)
    hindsight = bw.Hindsight(closeness, strategy=strategy, fraction=0.7)
    replay, plain = (bw.ReplayBuffer(14, 2, n_step, hindsight=each, **STORAGES[storage]) for each in (hindsight, None))
    for _ in range(6):
        for _ in range(4):
            step = world.step(mask := rng.random(2) < [2, 0.7])
            for buffer in (replay, plain, model):
                buffer.add(step, mask)
        for options in ({}, {"length": 3, "burn_in": 1}):
            batch, unchanged = replay.sample(5, **options), plain.sample(5, **options)
            changed = ("observation", "desired_goal"), ("next", "observation", "desired_goal"), ("next", "reward")
            assert_same(batch.exclude(*changed), unchanged.exclude(*changed))
            for rows in batch.reshape(5, -1):
                start = rows[options.get("burn_in", 0)]
                goal = start["observation", "desired_goal"][0].item()
                rest = [step["id",] for step in model.rest_of_episode(int(start["id"]))]
                assert goal in [-1, *(rest if strategy == "future" else rest[-1:])]
                for row in rows[rows["index"] >= 0]:
                    check_relabelled(row, model, goal)
                assert not rows[rows["index"] < 0].select(*changed).any()
    assert_same(replay.transitions()[:], plain.transitions()[:])


def test_hindsight_relabels_its_fraction_and_spreads_goals_evenly_over_the_future():
    replay = bw.ReplayBuffer(4, hindsight=bw.Hindsight(lambda *pair: closeness(*pair).numpy()))
    replay.extend(GoalWorld(1, end=0).run(4))
    batch = replay.sample(20_000)
    goals = batch["observation", "desired_goal"][batch["id"] == 1, 0].numpy()
    assert abs(chi_square(goals, dict.fromkeys([-1, 1, 2, 3, 4], 0.2))) < 4


def test_a_buffer_with_hindsight_is_never_restored_without_it(tmp_path):
    replay = bw.ReplayBuffer(20, hindsight=bw.Hindsight(closeness))
    replay.extend(GoalWorld(1).run(30))
    replay.save(tmp_path)
    with pytest.raises(bw.PlanError, match="Pass hindsight="):
        bw.ReplayBuffer.load(tmp_path)
    with pytest.raises(bw.PlanError, match="Pass hindsight="):
        bw.ReplayBuffer(20).load_state_dict(replay.state_dict())
    copies = bw.ReplayBuffer.load(tmp_path, hindsight=bw.Hindsight(closeness)), pickle.loads(pickle.dumps(replay))
    expected = replay.sample(30)
    for loaded in copies:
        assert_same(loaded.sample(30), expected)


def test_a_frozen_save_knows_that_it_had_hindsight_and_where_its_oldest_episodes_start():
    """Each environment took 7 steps and keeps 4. Their episodes have 3 and 2 steps, and a step achieves its time."""
    path = Path(__file__).parents[1] / "frozen" / "replay-1-hindsight.zip"
    with pytest.raises(bw.PlanError, match="Pass hindsight="):
        bw.ReplayBuffer.load(path)
    hindsight = bw.Hindsight(closeness, goal="goal", achieved="time", fraction=1, strategy="final")
    episodes = bw.ReplayBuffer.load(path, hindsight=hindsight).sample(20, "episode")
    assert episodes["next", "time"][..., 0].unique(dim=0).tolist() == [[3, 4, 5], [4, 5, 0]]
    assert episodes["goal"][episodes[MASK]].unique().tolist() == [5]


@pytest.mark.parametrize(
    ("options", "sampled", "message"),
    [
        ({"goal": "aim"}, {}, 'hindsight needs "aim". Add it, or name another key in Hindsight\'s goal='),
        ({"achieved": ("observation", "state")}, {}, "Give them one shape and dtype"),
        ({"strategy": "episode"}, {}, 'strategy must be "future" or "final"'),
        ({"reward": lambda achieved, goal: goal}, {}, "one reward for each goal, as [5, 1], not [5, 5]"),
        ({}, {"length": 2, "cross_episodes": True}, "cross_episodes=True cannot combine with hindsight="),
    ],
)
def test_hindsight_that_cannot_work_is_named(options, sampled, message):
    def use():
        replay = bw.ReplayBuffer(9, hindsight=bw.Hindsight(**{"reward": closeness, **options}))
        replay.extend(GoalWorld(1).run(9))
        replay.sample(5, **sampled)

    with pytest.raises(bw.BatchwireError, match=re.escape(message)):
        use()
