import copy
import ctypes
import itertools
import mmap

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from tests.buffers.model import MASK, STACK, Model, World, assert_same

COMPACTIONS = {"plain": {}, "compact": {"compact": True}, "stacked": {"compact": True, "frame_stack": STACK}}
OPTIONS = list(itertools.product(["uniform", "prioritised"], [1, 3], COMPACTIONS, ["memory", "mapped"]))


def grow(replay, model, world, rng):
    num_envs = replay.num_envs
    masks = rng.random((num_envs, rng.choice([1, 1, 2, 9]))) < rng.choice([0.6, 1])
    steps = [world.step(mask) for mask in masks.T]
    for step, mask in zip(steps, masks.T, strict=True):
        model.add(step, mask)
    if len(steps) == 1:
        replay.add(steps[0], None if masks.all() else masks[:, 0])
    else:
        replay.extend(torch.stack(steps, 1), None if masks.all() else masks)
    if rng.random() < 0.1:
        replay.cut(masks[:, 0])
        model.cut(masks[:, 0])


@pytest.mark.parametrize(("draw", "n_step", "compaction", "storage"), OPTIONS)
def test_every_combination_matches_a_list_model_through_wrap_around(tmp_path, draw, n_step, compaction, storage):
    for case, (num_envs, length) in enumerate([(1, 1), (1, 9), (3, 2), (4, 11)]):
        seed = 4 * OPTIONS.index((draw, n_step, compaction, storage)) + case
        rng, capacity = np.random.default_rng(seed), num_envs * length + num_envs - 1
        world, model = World(num_envs, seed, glitch=rng.choice([0, 0.2])), Model(capacity, num_envs, n_step, 0.9)
        priority = bw.Prioritized(alpha=0.7, beta=0.5, eps=0.01) if draw == "prioritised" else None
        path = tmp_path if storage == "mapped" else None
        replay = bw.ReplayBuffer(capacity, num_envs, n_step, 0.9, priority, path=path, **COMPACTIONS[compaction])
        priorities, highest, earlier = {}, 1.0, []
        for turn in range(16):
            grow(replay, model, world, rng)
            assert len(replay) == len(model.ids)
            if not model.ids:
                continue
            if turn == 8:
                replay.save(tmp_path / "saved")
                replay = bw.ReplayBuffer.load(tmp_path / "saved")
            if turn == 12:
                replay = copy.deepcopy(replay)
            priorities = {first: priorities.get(first, highest) for first in model.ids}
            for batch in (replay.sample(6), replay.sample(3, length=rng.integers(model.longest() + 3) + 1)):
                model.check(batch)
                earlier.append((batch, batch.clone()))
                if priority:
                    starts = batch if batch.batch_dims == 1 else batch[:, 0]
                    lowest = min(priorities.values())
                    weights = [(priorities[first] / lowest) ** -0.5 for first in starts["id"].tolist()]
                    np.testing.assert_allclose(starts["priority_weight"], weights, rtol=1e-6)
            if priority:
                late, _ = earlier[rng.integers(len(earlier))]
                errors = rng.normal(size=late.shape) * 3
                replay.update_priority(late["index"], torch.from_numpy(errors))
                for first, error in zip(late["id"].flatten().tolist(), errors.flat, strict=True):
                    if first in priorities:
                        priorities[first] = (abs(error) + 0.01) ** 0.7
                        highest = max(highest, priorities[first])
        assert world.made > capacity
        assert set(replay.sample(3000)["id"].tolist()) <= set(model.ids)
        for kept, original in earlier:
            assert_same(kept, original)


@pytest.mark.parametrize("draw", ["uniform", "prioritised"])
@pytest.mark.parametrize("num_envs", [64, 70])
def test_many_environments_match_the_list_model_in_lockstep_and_apart(tmp_path, num_envs, draw):
    rng, capacity = np.random.default_rng(num_envs), 4 * num_envs
    world, model = World(num_envs, 1), Model(capacity, num_envs, 3, 0.9)
    replay = bw.ReplayBuffer(capacity, num_envs, 3, 0.9, bw.Prioritized() if draw == "prioritised" else None)
    for turn in range(9):
        mask = rng.random(num_envs) < (0.7 if turn == 6 else 1)
        step = world.step(mask)
        model.add(step, mask)
        replay.add(step, mask if turn % 3 == 0 else None)
        if turn == 2:
            replay.save(tmp_path / "saved")
            replay = bw.ReplayBuffer.load(tmp_path / "saved")
        replay = copy.deepcopy(replay) if turn in (4, 7) else replay
        model.check(replay.sample(40))
        model.check(replay.sample(5, length=3))
        assert set(replay.sample(6000)["id"].tolist()) == set(model.ids)


@pytest.mark.parametrize("mark", ["is_init", ("collector", "traj_ids")], ids=["is_init", "ids"])
def test_marks_end_the_trajectories_of_many_environments(mark):
    starts = torch.from_numpy(np.random.default_rng(0).random((64, 7)) < 0.3)
    replay = bw.ReplayBuffer(64 * 5, 64)
    for step in (starts if mark == "is_init" else starts.cumsum(1)).unbind(1):
        replay.add(TensorDict({mark: step.clone()}, [64]))
    assert torch.equal(replay.transitions()[:]["trajectory_end"].view(64, 5)[:, :4], starts[:, 3:])


@pytest.mark.parametrize("private", [True, False])
def test_values_of_every_width_come_back_with_and_without_torchs_private_helpers(monkeypatch, private):
    if not private:
        monkeypatch.setattr("batchwire.buffers.shortcuts._private", lambda name: None)
    widths, rng = [0, 1, 2, 4, 15, 16, 17, 31, 32, 33, 64, 65, 256, 257], np.random.default_rng(0)
    steps = TensorDict(
        {str(width): rng.integers(256, size=(3, 64, width), dtype=np.uint8) for width in widths}, [3, 64]
    )
    replay = bw.ReplayBuffer(3 * 64, 64)
    for step in steps:
        replay.add(step)
    for _ in range(2):
        batch = replay.sample(50)
        assert_same(batch.exclude("index"), steps.flatten()[batch["index"]].to("cpu"))


def between_unreadable_pages(values, at_end):
    """A copy of some bytes that touches a page which cannot be read."""
    size = -(-values.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    placed = memory[mmap.PAGESIZE + at_end * (size - values.size) :][: values.size].reshape(values.shape)
    placed[:] = values
    return torch.from_numpy(placed)


@pytest.mark.parametrize("num_envs", [128, 129, 333])
@pytest.mark.parametrize("widths", [[1], [64], [0, 1, 2, 63, 64, 65, 0, 200, 1]], ids=str)
def test_a_step_of_many_environments_is_stored_whole_and_nothing_around_it_is_touched(num_envs, widths):
    rng, replay, added = np.random.default_rng(0), bw.ReplayBuffer(3 * num_envs, num_envs), []
    for turn in range(5):
        values = (rng.integers(256, size=(num_envs, width), dtype=np.uint8) for width in widths)
        leaves = {str(place): between_unreadable_pages(each, turn % 2) for place, each in enumerate(values)}
        added.append(TensorDict(leaves, [num_envs], "cpu"))
        replay.add(added[-1])
        batch = replay.sample(40 * num_envs)
        assert_same(batch.exclude("index"), torch.cat(added)[batch["index"]])


def chi_square(ids, chances):
    """In standard deviations from what is expected."""
    seen = np.array([np.count_nonzero(ids == first) for first in chances])
    assert seen.sum() == len(ids)
    expected = np.array(list(chances.values())) * len(ids) / sum(chances.values())
    return (((seen - expected) ** 2 / expected).sum() - len(seen) + 1) / (2 * len(seen)) ** 0.5


def uneven(replay, steps=60):
    world, model, rng = World(3), Model(replay.capacity, 3), np.random.default_rng(0)
    for _ in range(steps):
        mask = rng.random(3) < [1, 0.1, 0.5]
        step = world.step(mask)
        model.add(step, mask)
        replay.add(step, mask)
    return model.ids


@pytest.mark.parametrize("length", [None, 2])
def test_uniform_draws_are_even_over_unevenly_filled_environments(length):
    replay = bw.ReplayBuffer(120, 3)
    ids = uneven(replay)
    drawn = torch.cat([replay.sample(5000, length)["id"].view(5000, -1)[:, 0] for _ in range(10)]).numpy()
    assert abs(chi_square(drawn, dict.fromkeys(ids, 1))) < 4


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_frequencies_match_the_priorities(alpha):
    replay = bw.ReplayBuffer(120, 3, priority=bw.Prioritized(alpha, eps=0.1))
    ids = uneven(replay)
    batch = replay.sample(5000)
    replay.update_priority(batch["index"], -(batch["id"] % 7).float())
    drawn = torch.cat([replay.sample(5000)["id"] for _ in range(10)]).numpy()
    assert abs(chi_square(drawn, {first: (first % 7 + 0.1) ** alpha for first in ids})) < 4
    assert alpha == 0 or chi_square(drawn, dict.fromkeys(ids, 1)) > 50


def test_frequencies_match_the_priorities_in_a_deep_tree():
    replay = bw.ReplayBuffer(40_000, priority=bw.Prioritized(alpha=1, beta=1, eps=0))
    replay.extend(TensorDict({"id": torch.arange(50_000)}, [50_000]))
    batch = replay.sample(30_000)
    errors = torch.ones(50_000)
    errors[batch["id"]] = batch["id"] / 5000
    replay.update_priority(batch["index"], errors[batch["id"]])
    drawn = replay.sample(100_000)
    chances = dict(enumerate(errors.view(100, 500).sum(1).tolist()[20:], 20))
    assert abs(chi_square((drawn["id"] // 500).numpy(), chances)) < 4
    torch.testing.assert_close(drawn["priority_weight"], 1 / errors[drawn["id"]])
    assert_same(copy.deepcopy(replay).sample(1000), replay.sample(1000))


def test_a_million_updates_leave_no_drift_and_never_draw_an_empty_slot():
    replay = bw.ReplayBuffer(5000, priority=bw.Prioritized(alpha=1, beta=1, eps=0))
    replay.extend(TensorDict({"id": torch.arange(600)}, [600]))
    batch, rng = replay.sample(20_000), np.random.default_rng(0)
    assert len(batch["id"].unique()) == 600
    for _ in range(50):
        replay.update_priority(batch["index"], 10 ** rng.uniform(-20, 20, 20_000))
    replay.update_priority(batch["index"], (batch["id"] == 599) * 3e-30 + (batch["id"] == 77) * 1e-30)
    drawn = replay.sample(20_000)
    assert abs(chi_square(drawn["id"].numpy(), {599: 3, 77: 1})) < 4
    torch.testing.assert_close(drawn["priority_weight"], torch.where(drawn["id"] == 77, 1, 1 / 3))
    replay.update_priority(batch["index"], torch.zeros(20_000))
    with pytest.raises(bw.PlanError, match="every priority is 0"):
        replay.sample(1)


def test_beta_can_be_annealed():
    replay = bw.ReplayBuffer(2, priority=bw.Prioritized(alpha=1, beta=0, eps=0))
    replay.extend(World(1).run(2))
    batch = replay.sample(50)
    replay.update_priority(batch["index"], torch.where(batch["id"] == 1, 1.0, 4.0)[:, None])
    for beta, low in [(0, 1), (0.5, 0.5), (1, 0.25)]:
        replay.priority.beta = beta
        assert replay.sample(100)["priority_weight"].min() == low


def test_padding_has_no_index_and_no_weight():
    replay = bw.ReplayBuffer(50, priority=bw.Prioritized())
    replay.extend(World(1).run(50))
    batch = replay.sample(50, length=4)
    assert not batch[MASK].all()
    assert torch.equal(batch["index"] != -1, batch[MASK])
    assert torch.equal(batch["priority_weight"], batch[MASK].float())
    replay.update_priority(batch["index"], torch.where(batch[MASK], 1, torch.nan))
