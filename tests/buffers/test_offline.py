"""What `extend` takes besides a TensorDict, and the export of transitions."""

import copy

import gymnasium
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer
from torch.utils._pytree import tree_map

import batchwire as bw
from batchwire.buffers.ring import Ring
from batchwire.integrations.gymnasium import Stepper
from tests.buffers.model import MASK, World, assert_same
from tests.buffers.test_gymnasium import Counting, action
from tests.buffers.test_replay import stored
from tests.buffers.test_rollout import filled


@pytest.mark.parametrize(("num_envs", "shape"), [(3, (3, 4)), (1, (4,)), (1, (1, 4)), (1, (1,)), (1, (1, 1))])
def test_extend_takes_a_dict_of_arrays(num_envs, shape):
    steps, replay = World(num_envs).run(shape[-1]).exclude("action").reshape(shape), bw.ReplayBuffer(24, num_envs)
    for _ in range(2):
        replay.extend(steps.numpy())
    assert_same(stored(replay), torch.cat([steps, steps], -1).reshape(-1))


def test_extend_names_the_array_of_another_length_and_num_envs():
    replay, steps = bw.ReplayBuffer(200), World(4).run(50)
    with pytest.raises(bw.SchemaError, match=r'"y" has shape \[3\], but "x" has \[4, 2\]'):
        replay.extend({"x": np.zeros((4, 2)), "y": np.zeros(3)})
    for given in (steps, steps.to_dict()):
        with pytest.raises(bw.SchemaError, match=r"not \[4, 50\].* make the buffer with num_envs=4"):
            replay.extend(given)
    with pytest.raises(bw.SchemaError, match=r"not \[4, 50\]. The first size is the length of envs"):
        bw.ReplayBuffer(200, 4).extend(steps, envs=[0, 1])
    replay = bw.ReplayBuffer(200, num_envs=4)
    replay.extend(steps)
    assert len(replay) == 200


def test_extend_takes_the_real_steps_of_a_rollout():
    (rollout, model), replay = filled(8, 3, 0.7), bw.ReplayBuffer(48, 3)
    replay.extend(rollout.data)
    assert stored(replay)["id"].tolist() == model.ids
    model.check(replay.sample(20, length=3))
    replay.extend(rollout.data, rollout.data["id"] % 2 == 0)
    assert len(replay) == len(model.ids) + sum(each % 2 == 0 for each in model.ids)
    assert MASK in rollout.data.keys(True)


def recorded(env, steps):
    """Plays an episode, which is left unfinished if it has more steps."""
    first, push = env.reset()[0], {"push": np.float32([7]), "pair": (0, 1)}
    observations, rewards, terminations, truncations, _ = zip(
        *(env.step(copy.deepcopy(push)) for _ in range(steps)), strict=True
    )
    outcomes = {"rewards": list(rewards), "terminations": list(terminations), "truncations": list(truncations)}
    stacked = tree_map(lambda *parts: np.stack(parts), first, *observations)
    return EpisodeBuffer(
        observations=stacked, actions=tree_map(lambda part: np.stack([part] * steps), push), **outcomes
    )


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("num_envs", [1, 3])
def test_a_minari_dataset_gives_the_steps_that_stepper_does(tmp_path, monkeypatch, num_envs):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = Counting(4)
    episodes = [recorded(env, steps) for steps in (4, 4, 2, 4)]
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("counting-v0", episodes, **spaces)
    stepper, live = Stepper(gymnasium.vector.SyncVectorEnv([lambda: Counting(4)])), bw.ReplayBuffer(14)
    for steps in (4, 4, 2, 4):
        stepper.reset()
        for _ in range(steps):
            live.add(*stepper.step(action(7, 1)))

    replay = bw.ReplayBuffer(15, num_envs)
    replay.extend(minari.load_dataset("counting-v0"))
    assert_same(stored(replay), stored(live))
    ends = replay.transitions()["trajectory_end"].nonzero()[:, 0].tolist()
    assert ends == ([3, 7, 9, 13] if num_envs == 1 else [3, 7, 8, 9, 13])


def test_a_write_reads_the_transitions_in_bulk_and_keeps_the_released_fingerprint(tmp_path, monkeypatch):
    replay, reads, read = bw.ReplayBuffer(2000, 2, compact=True), [], Ring.read
    replay.extend(World(2).run(10).repeat(1, 120))
    monkeypatch.setattr(Ring, "read", lambda *args: reads.append(1) or read(*args))
    dataset = bw.write(tmp_path / "data", replay.transitions(), progress=False)
    assert len(reads) < 20
    assert_same(dataset[:], replay.transitions()[:])

    class Transitions:
        """They were a map-style dataset of this name."""

        __qualname__, __len__, __getitem__ = "Transitions", dataset.__len__, dataset.__getitem__

    assert bw.Loader(replay.transitions(), 4).state_dict() == bw.Loader(Transitions(), 4).state_dict()
