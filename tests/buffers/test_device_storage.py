"""`storage_device=`. Without a GPU, torch's lazy device stands in, and the CPU runs the same torch code quickly."""

import copy
import itertools
import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import batchwire as bw
from batchwire.buffers import device_ring
from tests.buffers.model import World, assert_same, assert_same_state
from tests.buffers.test_replay import DTYPES
from tests.buffers.test_sequences import GoalWorld, closeness
from tests.buffers.test_trajectories import mark_starts
from tests.helpers import lazy_device

cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
KINDS = [{}, {"length": 3}, {"length": 2, "burn_in": 2}, {"length": 2, "cross_episodes": True}]


@pytest.fixture
def device(request, monkeypatch):
    monkeypatch.setattr(device_ring, "_HOST", None)
    return lazy_device() if request.param == "lazy" else torch.device(request.param)


def on(*devices):
    return pytest.mark.parametrize("device", devices, indirect=True)


def assert_alike(there, here):
    """A device rounds sums and powers in its own way."""
    assert there.batch_size == here.batch_size
    torch.testing.assert_close(there.cpu().to_dict(), here.to_dict(), rtol=1e-6, atol=1e-7)


def assert_state_alike(there, here):
    one, other = there.state_dict(), here.state_dict()
    if here.priority:
        torch.testing.assert_close(*(state["sections"].pop("priorities").view(torch.float64) for state in (one, other)))
    torch.testing.assert_close(one.pop("sections"), other.pop("sections"), rtol=0, atol=0)
    assert one == other


@on("cpu", cuda)
@pytest.mark.parametrize(
    ("draw", "n_step", "mark"),
    itertools.product(["uniform", "prioritised"], [1, 3], ["is_init", ("collector", "traj_ids")]),
    ids=str,
)
def test_a_device_stores_and_draws_what_the_host_does_through_wrap_around(device, draw, n_step, mark):
    for num_envs, length in [(1, 1), (3, 2), (4, 9)]:
        rng, world = np.random.default_rng([length, n_step]), World(num_envs)
        priority = bw.Prioritized() if draw == "prioritised" else None
        here, there = (
            bw.ReplayBuffer(num_envs * length, num_envs, n_step, priority=priority, storage_device=place)
            for place in (None, device)
        )
        for turn in range(8):
            envs = rng.permutation(num_envs)[: rng.integers(num_envs) + 1]
            steps = world.run(int(rng.choice([2, 3, 13])))[envs]
            real, starts, cuts = torch.from_numpy(
                rng.random((3, *steps.shape)) < [[[0.8 if turn else 1]], [[0.2]], [[0.1]]]
            )
            mark_starts(steps, mark, starts).set("trajectory_end", cuts)
            errors = torch.from_numpy(rng.normal(size=steps.shape)) * 3 if priority and turn % 2 else None
            chosen = rng.random(num_envs) < 0.2
            for replay, place in ((here, "cpu"), (there, device)):
                replay.extend(steps.to(place), real.to(place), envs=envs, priority=errors)
                replay.cut(chosen)
            assert len(there) == len(here)
            for options in KINDS[: 4 if length > 1 else 3]:
                expected, batch = here.sample(9, **options), there.sample(9, **options)
                assert_alike(batch, expected)
            for replay, drawn in ((here, expected), (there, batch)) if priority else ():
                replay.update_priority(drawn["index"], torch.arange(drawn.numel()).view(drawn.shape) % 5)
            assert_state_alike(there, here)


class Waits(TorchDispatchMode):
    """Records each call that moves a tensor between the host and a device, or whose result the host must read."""

    def __init__(self):
        super().__init__()
        self.calls, self.waits = 0, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves([args, kwargs, result]) if isinstance(leaf, torch.Tensor)]
        reads = torch.Tag.data_dependent_output in function.tags
        if "index" in function.name():
            reads = any(getattr(index, "dtype", None) == torch.bool for index in tree_leaves(args[1]))
        elif torch.Tag.dynamic_output_shape in function.tags:
            reads = True
        self.calls += 1
        if reads or len({tensor.device.type for tensor in tensors if tensor.ndim}) > 1:
            self.waits.append(function.name())
        return result


@on("lazy", cuda)
@pytest.mark.parametrize("everything", [False, True], ids=["uniform", "prioritised, 3-step, hindsight"])
def test_adding_sampling_and_updating_never_wait_for_the_device(device, everything):
    options = {"n_step": 3, "priority": bw.Prioritized(), "hindsight": bw.Hindsight(closeness)} if everything else {}
    here, there = (bw.ReplayBuffer(12, 2, storage_device=place, **options) for place in (None, device))
    steps, mask = GoalWorld(2).run(8), torch.tensor([True, False])

    def train(replay, first, rest, mask):
        replay.extend(first)
        batches = [replay.sample(5)]
        for step in rest:
            replay.add(step, mask)
        replay.cut(mask)
        for kind in KINDS[: 3 if everything else 4]:
            batches.append(replay.sample(5, **kind))
        replay.update(batches[-1]["index"], {"id": -batches[-1]["id"]})
        if everything:
            replay.update_priority(batches[-1]["index"], batches[-1]["next", "reward"])
        return [*batches, replay.sample(20)]

    given = steps[:, :5], steps[:, 5:].unbind(1), mask
    moved = given[0].to(device), [step.to(device) for step in given[1]], mask.to(device)
    for replay in (here, there):  # Under a dispatch mode, the lazy device cannot make tensors that have views.
        replay.add(steps[:, 0])
    with Waits() as seen:
        batches = train(there, *moved)
    assert seen.calls > 100
    assert seen.waits == []
    for batch, expected in zip(batches, train(here, *given), strict=True):
        assert {leaf.device.type for leaf in [batch, *batch.values(True, True)]} == {device.type}
        assert_alike(batch, expected)
    with Waits() as seen:  # It does see a wait where there is one.
        batches[0]["id"].cpu()
    assert seen.waits


@on("lazy", cuda)
def test_a_save_of_a_device_opens_on_the_host_and_the_other_way_round(device, tmp_path):
    there = bw.ReplayBuffer(12, 2, 2, priority=bw.Prioritized(), storage_device=device, device="cpu")
    there.extend(World(2).run(8))
    there.update_priority(there.sample(4)["index"], [1.0, 2, 3, 4])
    there.save(tmp_path)
    here = bw.ReplayBuffer.load(tmp_path)
    assert_same(here.transitions()[:], there.transitions()[:])
    here.save(tmp_path)
    again = [bw.ReplayBuffer.load(tmp_path, storage_device=device), copy.deepcopy(there), there]
    expected = here.sample(9, "episode")
    for replay, place in zip(again, [device.type, "cpu", "cpu"], strict=True):
        batch = replay.sample(9, "episode")
        assert batch["id"].device.type == place
        assert_alike(batch, expected)


@on("cpu", cuda)
def test_any_dtype_is_kept_whatever_the_callers_defaults(device):
    values = torch.arange(6).view(2, 3) % 2
    step = TensorDict({name: values.to(getattr(torch, name)) for name in DTYPES.split()}, [2])
    here, there = bw.ReplayBuffer(4, 2), bw.ReplayBuffer(4, 2, storage_device=device)
    with torch.inference_mode(), torch.device("meta"):
        there.add(step)
        there.load_state_dict(there.state_dict())
    there.add(step, [False, True])
    with torch.device("meta"):
        batch = there.sample(8)
    here.add(step)
    here.add(step, [False, True])
    assert_same(batch.cpu(), here.sample(8))
    assert_same_state(there, here)


@on("cpu", cuda)
@pytest.mark.parametrize(
    "update",
    [
        lambda replay: replay.update_priority([0, 1], [5, torch.nan]),
        lambda replay: replay.update_priority([0, 6], [5, 5]),
        lambda replay: replay.update([0, -2], {"id": [5, 5]}),
    ],
    ids=["NaN", "a later index", "a negative index"],
)
def test_an_update_with_a_bad_value_changes_nothing_and_the_next_save_warns(device, update):
    replay = bw.ReplayBuffer(8, 2, priority=bw.Prioritized(), storage_device=device)
    replay.extend(World(2).run(3))
    untouched = copy.deepcopy(replay)
    update(replay)
    with pytest.warns(UserWarning, match="An update of this buffer changed nothing"):
        replay.state_dict()
    with warnings.catch_warnings(action="error"):
        assert_same_state(replay, untouched)


@pytest.mark.parametrize(
    "option",
    [{"compact": True}, {"frame_stack": 2}, {"path": "."}, {"shared": True}, {"samples_per_insert": 2}],
    ids=str,
)
def test_options_of_the_hosts_memory_are_refused_by_name(option):
    with pytest.raises(bw.PlanError, match=f"storage_device= cannot combine with {next(iter(option))}="):
        bw.ReplayBuffer(8, storage_device="cuda", **option)
    assert len(bw.ReplayBuffer(8, storage_device="cpu", **option)) == 0


def test_a_device_that_is_not_there_is_refused_when_the_buffer_is_made():
    with pytest.raises(bw.PlanError, match="storage_device must be present"):
        bw.ReplayBuffer(8, storage_device="cuda:99")
