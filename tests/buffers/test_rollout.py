import re

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives.value import GAE

import batchwire as bw
from tests.buffers.model import MASK, Model, World, assert_same
from tests.distributed.harness import Ranks
from tests.helpers import lazy_device


def valued(*batch, tail=(1,), seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    value, next_value, reward = torch.randn(3, *batch, *tail, generator=generator, dtype=dtype)
    terminated, truncated = torch.rand(2, *batch, *tail, generator=generator) < 0.03
    following = {"state_value": next_value, "reward": reward, "terminated": terminated, "done": terminated | truncated}
    return TensorDict({"state_value": value, "next": following}, batch)


def results(td):
    return td.select("advantage", "value_target").cpu().to_dict()


@pytest.mark.parametrize("device", [lambda: "cpu", lazy_device], ids=["kernel", "torch"])
@pytest.mark.parametrize(
    ("batch", "tail", "gamma", "lmbda"),
    [((64, 512), (1,), 0.99, 0.95), ((37,), (1,), 1, 1), ((2, 3, 50), (1,), 0.9, 0), ((3, 20), (4, 1), 0.9, 0.8),
     ((5, 1), (1,), 0.9, 0.8)],
)  # fmt: skip
def test_gae_matches_torchrl(device, batch, tail, gamma, lmbda):
    td = valued(*batch, tail=tail)
    expected = GAE(gamma=gamma, lmbda=lmbda, value_network=None, vectorized=False)(td.clone())
    td = td.to(device())
    assert bw.gae(td, gamma, lmbda) is td
    assert td["advantage"].device.type == torch.device(device()).type
    torch.testing.assert_close(results(td), results(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("device", [lambda: "cpu", lazy_device], ids=["kernel", "torch"])
def test_truncation_bootstraps_termination_does_not_and_masked_steps_are_passed_over(device):
    nan, flags = torch.nan, torch.eye(6, dtype=torch.bool)
    following = {
        "state_value": torch.tensor([2, nan, 10, nan, 4, nan]),
        "reward": torch.tensor([1, nan, 1, 1, 1, nan]),
        "truncated": flags[2],
        "terminated": flags[3],
    }
    td = TensorDict({"state_value": torch.ones(6), "next": following, MASK: ~(flags[1] | flags[5])}, [6])
    td = bw.gae(td.to(device()), gamma=0.5, lmbda=0.5)
    assert td["advantage"].tolist() == [1 + 0.25 * 5, 0, 5, 0, 2, 0]
    assert td["value_target"].tolist() == [3.25, 0, 6, 1, 3, 0]


def test_gae_takes_a_named_time_any_float_and_flags_shared_by_agents():
    td = valued(4, 30, tail=(3, 1))
    for key in ("done", "terminated"):
        td["next", key] = td["next", key][:, :, :1].expand(4, 30, 3, 1)
    expected = results(bw.gae(td.clone()))
    shared = td.clone().set(("next", "done"), td["next", "done"][:, :, 0])
    shared["next", "reward"] = td["next", "reward"].squeeze(-1).double()
    shared["state_value"].requires_grad_()
    with torch.device("meta"):
        torch.testing.assert_close(results(bw.gae(shared)), expected)
    assert not shared["value_target"].requires_grad
    first = td.transpose(0, 1).refine_names("time", None)
    torch.testing.assert_close(results(bw.gae(first).transpose(0, 1)), expected)
    assert bw.gae(valued(2, 3, dtype=torch.float64))["advantage"].dtype == torch.float64
    assert bw.gae(valued(2, 3, dtype=torch.bfloat16))["advantage"].dtype == torch.float32


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda td: td.exclude(("next", "state_value")), 'needs a tensor in ("next", "state_value")'),
        (lambda td: td.exclude(("next", "terminated")), 'needs a tensor in ("next", "terminated")'),
        (lambda td: td.exclude(("next", "done")), 'needs a tensor in ("next", "done")'),
        (lambda td: td.set(("next", "done"), torch.zeros(2, 3, 1)), '("next", "done") must be bool'),
        (lambda td: td.set(("next", "reward"), torch.zeros(2, 3, 2)), '("next", "reward") has shape [2, 3, 2]'),
        (lambda td: td[0, 0], "last batch dimension is time"),
    ],
)
def test_gae_names_bad_input(spoil, message):
    with pytest.raises(bw.SchemaError, match=re.escape(message)):
        bw.gae(spoil(valued(2, 3)))


def filled(steps, num_envs, keep=1.0, seed=0, **options):
    world, model, rng = World(num_envs, seed), Model(steps * num_envs, num_envs), np.random.default_rng(seed)
    rollout = bw.RolloutBuffer(steps, num_envs, **options)
    while not rollout.full:
        mask = rng.random(num_envs) < keep
        step = world.step(mask)
        rollout.add(step, mask)
        model.add(step, mask)
    return rollout, model


@pytest.mark.parametrize(("keep", "size"), [(1, 13), (1, 64), (1, 2), (1, 1), (0.8, 8), (0.8, 100)])
def test_minibatches_hold_each_real_step_once_an_epoch_and_never_a_lone_row(keep, size):
    rollout, model = filled(13, 5, keep)
    batches = list(rollout.minibatches(size, epochs=3))
    sizes = [len(batch) for batch in batches]
    assert min(size, 2) <= min(sizes) <= max(sizes) <= min(max(size, 3), min(sizes) + 1)
    assert len(batches) == 3 * (32 if size == 2 else -(-65 // size))
    everything = torch.cat(batches)
    model.check(everything)
    epochs = everything["id"].view(3, -1).tolist()
    assert all(sorted(epoch) == sorted(model.ids) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize(("keep", "length"), [(1, 1), (1, 4), (0.7, 3), (0.7, 30)])
def test_sequence_minibatches_hold_each_real_step_once_and_stay_in_one_episode(keep, length):
    rollout, model = filled(20, 3, keep)
    batches = list(rollout.minibatches(4, length=length))
    assert all(len(batch) <= 4 and batch.shape[1:] == (length,) for batch in batches)
    everything = torch.cat(batches)
    model.check(everything)
    assert sorted(everything["id"][everything[MASK]].tolist()) == sorted(model.ids)


def test_a_rollout_is_filled_used_and_cleared_and_what_was_kept_stays():
    steps, rollout = World(2).run(6), bw.RolloutBuffer(3, 2, seed=1)
    kept = []
    for part in (steps[:, :3], steps[:, 3:]):
        for step in part.unbind(1):
            with pytest.raises(bw.PlanError, match=r"has \d of its 3 steps"):
                rollout.minibatches(2)
            with torch.inference_mode(), torch.device("meta"):
                rollout.add(step)
        with pytest.raises(bw.PlanError, match="Call clear"):
            rollout.add(step)
        assert not rollout.data["action"].is_inference()
        rollout.data["twice"] = 2 * rollout.data["id"]
        with torch.device("meta"):
            [batch] = rollout.minibatches(6)
        assert torch.equal(batch["twice"], 2 * batch["id"])
        kept.append((rollout.data, (batch["id"] - 1) % 6))
        rollout.clear()
    assert_same(torch.cat([data for data, _ in kept], 1).exclude("collector", "twice"), steps)
    assert not torch.equal(kept[0][1], kept[1][1])


def test_a_rollout_on_a_device_deals_the_same_minibatches():
    here, there = (filled(4, 2, 0.8, device=device)[0] for device in ("cpu", lazy_device()))
    for length in (None, 3):
        for ours, theirs in zip(here.minibatches(4, 1, length), there.minibatches(4, 1, length), strict=True):
            assert theirs["id"].device.type == "lazy"
            assert_same(theirs.cpu(), ours)


def gathered():
    rank = torch.distributed.get_rank()
    rollout, _ = filled(5, 2 + rank, 0.8, seed=rank)
    orders = [torch.cat(list(rollout.gather().minibatches(8)))["action"] for _ in range(2)]
    return rollout.data, rollout.gather().data, orders


def test_gather_joins_the_environments_of_all_ranks_which_then_shuffle_alike(tmp_path):
    ranks = Ranks(tmp_path)
    try:
        (own_0, all_0, orders_0), (own_1, all_1, orders_1) = ranks.run(2, gathered)
    finally:
        ranks.close()
    assert_same(all_0, torch.cat([own_0, own_1]))
    assert_same(all_1, all_0)
    assert len(orders_0[0]) == all_0[MASK].sum()
    torch.testing.assert_close(orders_0, orders_1)
    assert not torch.equal(*orders_0)


def endless(**options):
    """Two steps of two environments, with rewards of 1 and values of 0."""
    replay, zeros = bw.ReplayBuffer(4, 2, **options), torch.zeros(2, 2, 1)
    following = {"state_value": zeros, "reward": zeros + 1, "terminated": zeros > 0, "done": zeros > 0}
    replay.extend(TensorDict({"state_value": zeros, "next": following}, [2, 2]))
    return replay


def test_the_trace_stays_within_each_environment_of_exported_transitions():
    assert bw.gae(endless().transitions()[:], gamma=1, lmbda=1)["advantage"].flatten().tolist() == [2, 1, 2, 1]


def test_gae_refuses_rewards_that_are_sums_already():
    sequences = endless(n_step=2).sample(16, length=2)
    with pytest.raises(bw.SchemaError, match="steps_to_next_obs"):
        bw.gae(sequences)
    assert "advantage" not in sequences


@pytest.mark.parametrize("num_envs", [1, 3])
def test_a_rollout_is_extended_by_tensordicts_dicts_and_other_rollouts(num_envs):
    expected = filled(9, num_envs, 0.7)[0].data
    steps, real, rollout = expected.exclude("collector"), expected[MASK], bw.RolloutBuffer(9, num_envs)
    rollout.extend(steps[:, :2].to_dict(), real[:, :2].numpy())
    rollout.add(steps[:, 2], real[:, 2])
    rollout.extend(expected[:, 3:3])
    rollout.extend(expected[:, 3:4].squeeze(0))
    with pytest.raises(bw.PlanError, match="room for 5 more of its 9 steps, not 9"):
        rollout.extend(expected)
    with pytest.raises(bw.SchemaError, match="make the buffer with num_envs=4"):
        rollout.extend(World(4).run(2))
    rollout.extend(expected[:, 4:].squeeze(0).to_dict())
    assert_same(rollout.data, expected)


@pytest.mark.parametrize("device", [lambda: "cpu", lazy_device], ids=["host", "device"])
def test_a_cut_truncates_the_newest_real_step_of_the_chosen_environments(device):
    steps, rollout = World(4, end=0).run(4), bw.RolloutBuffer(4, 4, device())
    steps["next", "done"][2, 1] = steps["next", "terminated"][2, 1] = True
    real = torch.tensor([[1, 1], [1, 0], [1, 1], [1, 1]]).bool()
    rollout.cut()
    rollout.extend(steps[:, :2], real)
    rollout.cut([True, True, True, False])
    rollout.extend(steps[:, 2:])
    data = rollout.data.cpu()
    assert data["next", "done"].nonzero()[:, :2].tolist() == [[0, 1], [1, 0], [2, 1]]
    assert data["next", "truncated"].nonzero()[:, :2].tolist() == [[0, 1], [1, 0]]
    [sequences] = rollout.minibatches(7, length=4)
    assert sorted(sequences[MASK].sum(1).tolist()) == [1, 2, 2, 2, 2, 2, 4]


def test_a_cut_that_no_flag_could_mark_is_refused():
    rollout = bw.RolloutBuffer(2)
    rollout.add({"next": {"done": [False]}})
    with pytest.raises(bw.SchemaError, match="truncated"):
        rollout.cut()
