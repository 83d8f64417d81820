import gymnasium
import pytest
import torch

import batchwire as bw
from batchwire.integrations.gymnasium import Stepper
from tests.buffers.model import MASK, STACK, World, assert_same, assert_same_state
from tests.buffers.test_rollout import filled, results, valued

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(td):
    return td.device.type == "cuda" and all(leaf.is_cuda for leaf in td.values(True, True))


def test_steps_come_from_a_gpu_and_samples_go_to_it():
    here, there = (
        bw.ReplayBuffer(40, 2, n_step=3, priority=bw.Prioritized(), device=device, frame_stack=STACK)
        for device in (None, "cuda")
    )
    world, mask = World(2, end=0.1), torch.tensor([True, False])
    steps = world.run(30)
    here.extend(steps)
    there.extend(steps.cuda())
    for length in [None, 2] * 5:
        step = world.step(mask)
        here.add(step, mask)
        with torch.device("cuda"):
            there.add(step.cuda().apply(lambda x: x.requires_grad_(x.is_floating_point())), mask.cuda())
            batch = there.sample(64, length)
            there.update_priority(batch["index"], batch["next", "reward"])
        expected = here.sample(64, length)
        here.update_priority(expected["index"], expected["next", "reward"])
        assert on_gpu(batch)
        assert not batch.is_locked
        assert_same(batch.cpu(), expected)
    assert_same_state(there, here)


def test_a_state_that_was_mapped_to_a_gpu_loads(tmp_path):
    replay, loaded = bw.ReplayBuffer(40, 2), bw.ReplayBuffer(40, 2)
    replay.extend(World(2).run(30))
    torch.save(replay.state_dict(), tmp_path / "state")
    loaded.load_state_dict(torch.load(tmp_path / "state", map_location="cuda"))
    assert_same_state(loaded, replay)


@pytest.mark.parametrize("batch", [(64, 512), (3, 37), (5, 1)])
def test_gae_on_a_gpu_matches_the_kernel(batch):
    td = valued(*batch)
    td[MASK] = torch.rand(batch, generator=torch.Generator().manual_seed(0)) < 0.9
    with torch.autocast("cuda"):
        there = bw.gae(td.cuda())
    assert on_gpu(there)
    torch.testing.assert_close(results(there), results(bw.gae(td)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("length", [None, 3])
def test_a_rollout_on_a_gpu_deals_the_same_minibatches(length):
    here, there = (filled(9, 3, 0.8, device=device)[0].gather() for device in ("cpu", "cuda"))
    assert on_gpu(there.data)
    for ours, theirs in zip(here.minibatches(4, 2, length), there.minibatches(4, 2, length), strict=True):
        assert on_gpu(theirs)
        assert_same(theirs.cpu(), ours)


def test_a_policy_on_a_gpu_drives_the_stepper():
    stepper = Stepper(gymnasium.make_vec("CartPole-v1", 2))
    stepper.reset(seed=0)
    step, _ = stepper.step(torch.tensor([0, 1], device="cuda"), value=torch.tensor([2.0, 3.0], device="cuda"))
    assert (step["action"].tolist(), step["value"].tolist(), step["value"].is_cpu) == ([0, 1], [2, 3], True)
