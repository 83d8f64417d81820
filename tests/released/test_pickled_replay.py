"""A buffer that the release pickled goes on sampling and adding as it did."""

import operator
import pickle

import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire.integrations import torchrl
from tests.released.pins import arrays_of, assert_pinned_arrays, pinned_file

ENVS = 2
OPTIONS = {
    "plain": dict,
    "prioritised": lambda: {"priority": bw.Prioritized(0.7, 0.5)},
    "n-step": lambda: {"n_step": 3, "gamma": 0.5},
    "frame-stacked": lambda: {"frame_stack": 3},
    "all": lambda: {"priority": bw.Prioritized(), "n_step": 2, "frame_stack": 3, "device": "cpu", "min_size": 4},
}


def step(time):
    clock = time + 50 * torch.arange(ENVS)[:, None]
    frames = (clock + torch.arange(4))[:, :, None].expand(ENVS, 4, 20).to(torch.uint8)
    terminated, truncated = clock % 7 == 6, clock % 11 == 10
    following = {"observation": frames[:, 1:], "reward": clock.float(), "terminated": terminated}
    following |= {"truncated": truncated, "done": terminated | truncated}
    return TensorDict({"observation": frames[:, :3], "action": clock[:, 0], "next": following}, [ENVS])


def play(replay, times):
    for time in times:
        replay.add(step(time), torch.tensor([True, time % 6 != 5]))
        if time % 9 == 8:
            replay.cut()
        if replay.priority and time > 2:
            batch = replay.sample(3)
            replay.update_priority(batch["index"], batch["action"] % 4 + 0.5)


def sampled(replay, title):
    """The flags of a sequence are left out: the release's did not stop a trace at its last real step."""
    sequences = replay.sample(6, length=3).exclude(("next", "done"), ("next", "truncated"))
    return {title: replay.sample(16), f"{title}, sequences": sequences, f"{title}, stored": replay.transitions()[:]}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_pickled_buffer_of_the_release_goes_on_as_it_did(name):
    def write(path):
        replay = bw.ReplayBuffer(24, ENVS, seed=5, **OPTIONS[name]())
        play(replay, range(15))
        path.write_bytes(pickle.dumps(replay))

    replay = pickle.loads(pinned_file(f"replay-pickles-1/{name}.pickle", write).read_bytes())
    batches = sampled(replay, "loaded")
    play(replay, range(15, 20))
    batches |= sampled(replay, "after more steps")
    assert_pinned_arrays(f"replay-pickles-1/{name}", arrays_of(batches), lambda key, _: 1e-6 * ("weight" in key))


def test_a_pickled_empty_buffer_of_the_release_keeps_its_options():
    def write(path):
        path.write_bytes(pickle.dumps(bw.ReplayBuffer(24, ENVS, seed=5, **OPTIONS["all"]())))

    replay = pickle.loads(pinned_file("replay-pickles-1/empty.pickle", write).read_bytes())
    play(replay, range(8))
    arrays = arrays_of(sampled(replay, "filled"))
    assert_pinned_arrays("replay-pickles-1/empty", arrays, lambda key, _: 1e-6 * ("weight" in key))


def test_a_pickled_buffer_for_torchrl_keeps_its_batch_size_its_hindsight_and_its_sharing():
    def write(path):
        hindsight = bw.Hindsight(operator.sub, goal="goal", achieved="time", fraction=0.5, strategy="final")
        options = {"hindsight": hindsight, "shared": True, "samples_per_insert": 8}
        replay = torchrl.ReplayBuffer(24, 16, priority_key="error", num_envs=ENVS, seed=5, **options)
        replay.extend(torch.stack([with_goal(step(time)) for time in range(15)], 1))
        path.write_bytes(pickle.dumps(replay))

    def with_goal(step):
        time = step["next", "reward"]
        return step.update({"goal": -time, "next": {"time": time}})

    replay = pickle.loads(pinned_file("replay-pickles-1/torchrl.pickle", write).read_bytes())
    assert (replay.batch_size, replay.priority_key, replay.shared) == (16, "error", True)
    batch = replay.sample()
    relabelled = batch["goal"] > 0
    assert 0 < relabelled.sum() < 16
    assert batch["next", "reward"].equal(batch["next", "time"] - batch["goal"] * relabelled)
    assert_pinned_arrays("replay-pickles-1/torchrl", arrays_of({"loaded": batch}), lambda key, _: 0)


def test_a_pickled_rollout_buffer_of_the_release_goes_on_as_it_did():
    def write(path):
        rollout = bw.RolloutBuffer(4, ENVS, seed=5)
        rollout.add(step(0), torch.tensor([True, False]))
        path.write_bytes(pickle.dumps(rollout))

    rollout = pickle.loads(pinned_file("replay-pickles-1/rollout.pickle", write).read_bytes())
    for time in range(1, 4):
        rollout.add(step(time))
    batches = {"data": rollout.data, "dealt": torch.cat(list(rollout.minibatches(3, epochs=2)))}
    assert_pinned_arrays("replay-pickles-1/rollout", arrays_of(batches), lambda key, _: 0)
