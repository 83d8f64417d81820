import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from tensordict import TensorDict

import batchwire as bw
from batchwire.integrations.gymnasium import Stepper
from tests.helpers import lazy_device

NUMBERS = spaces.Box(-1000, 1000, (3,), np.float32)


class Counting(gymnasium.Env):
    """Shows its episode, its time and the last action. Even episodes terminate, and odd ones are truncated."""

    observation_space = spaces.Dict({"at": NUMBERS, "more": spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(2)])})
    action_space = spaces.Dict({"push": spaces.Box(0, 100, (1,)), "pair": spaces.Tuple([spaces.Discrete(2)] * 2)})

    def __init__(self, length):
        self.length, self.episode = length, -1

    def _shown(self, push):
        return {"at": np.float32([self.episode, self.t, push]), "more": (self.t, np.int8([self.t % 2, 1]))}

    def reset(self, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self._shown(-1), {}

    def step(self, action):
        self.t += 1
        push, over = float(action["push"][0]), self.t == self.length
        action["push"][0] = 0
        return self._shown(push), 10 * self.t, over and self.episode % 2 == 0, over and self.episode % 2 == 1, {}


def action(value, count):
    return {"push": torch.full((count, 1), float(value)), "pair": (np.zeros(count, int), np.ones(count, int))}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "vector", [SyncVectorEnv, functools.partial(AsyncVectorEnv, context="fork")], ids=["sync", "async"]
)
def test_every_autoreset_mode_gives_exactly_the_real_transitions(vector, mode):
    lengths = [1, 3, 4]
    envs = vector([functools.partial(Counting, length) for length in lengths], copy=False, autoreset_mode=mode)
    stepper, replay, steps = Stepper(envs), bw.ReplayBuffer(90, 3), []
    assert stepper.reset(seed=0).batch_size == (3,)
    for t in range(20):
        shown = stepper.observation["at"]
        steps.append(stepper.step(action(t, 3), shown=shown, env=np.arange(3), next={"shown": shown}))
        stepper.observation["at"].zero_()
    envs.close()
    for step, real in steps:
        replay.add(step, real)

    stored = replay.transitions()[:]
    for env, length in enumerate(lengths):
        of_env = stored[stored["env"] == env]
        assert len(of_env) == (20 - 20 // (length + 1) if mode == AutoresetMode.NEXT_STEP else 20)
        episode, t = torch.arange(len(of_env)) // length, torch.arange(len(of_env)) % length
        push, last = of_env["action", "push"][:, 0], t == length - 1
        assert torch.equal(
            of_env["observation", "at"], torch.stack([episode, t, torch.where(t > 0, push.roll(1), -1)], 1)
        )
        assert torch.equal(of_env["next", "observation", "at"], torch.stack([episode, t + 1, push], 1))
        assert torch.equal(of_env["next", "observation", "more", "0"], t + 1)
        assert torch.equal(of_env["shown"], of_env["observation", "at"])
        assert torch.equal(of_env["next", "shown"], of_env["shown"])
        expected = {
            "reward": 10.0 * (t + 1),
            "terminated": last & (episode % 2 == 0),
            "truncated": last & (episode % 2 == 1),
            "done": last,
        }
        for key, values in expected.items():
            torch.testing.assert_close(of_env["next", key], values[:, None])


def test_gymnasiums_own_vector_cartpole_gives_no_row_of_a_reset():
    stepper, replay = Stepper(gymnasium.make_vec("CartPole-v1", 4)), bw.ReplayBuffer(400, 4)
    with torch.device("meta"):
        stepper.reset(seed=0)
        for _ in range(50):
            replay.add(*stepper.step(np.ones(4, int)))
    stored = replay.transitions()[:]
    assert stored["next", "terminated"].sum() > 12
    position, speed = stored["observation"][:, :2].T
    torch.testing.assert_close(stored["next", "observation"][:, 0], position + 0.02 * speed)


def test_frame_stacks_of_gymnasium_are_compacted():
    def make():
        wide = gymnasium.wrappers.TransformObservation(
            gymnasium.make("CartPole-v1"), lambda x: np.tile(x, 200), spaces.Box(-np.inf, np.inf, (800,))
        )
        return gymnasium.wrappers.FrameStackObservation(wide, 4)

    stepper = Stepper(SyncVectorEnv([make] * 2))
    plain, compact = bw.ReplayBuffer(200, 2), bw.ReplayBuffer(200, 2, frame_stack=4)
    stepper.reset(seed=0)
    for _ in range(150):
        step = stepper.step(np.ones(2, int))
        plain.add(*step)
        compact.add(*step)
    assert (plain.sample(500) == compact.sample(500)).all()
    assert compact.nbytes < plain.nbytes / 6


def test_a_reset_by_hand_is_not_followed_by_a_masked_step():
    stepper = Stepper(SyncVectorEnv([lambda: Counting(1)] * 2))
    stepper.reset()
    stepper.step(TensorDict({"push": torch.ones(2, 1), "pair": {"0": [0, 0], "1": [1, 1]}}, [2]))
    stepper.reset(options={"reset_mask": np.array([True, False])})
    assert stepper.step(action(1, 2))[1].tolist() == [True, False]


def test_misuse_is_named():
    envs = SyncVectorEnv([lambda: Counting(1)] * 2)
    with pytest.raises(bw.PlanError, match="make_vec"):
        Stepper(Counting(1))
    with pytest.raises(bw.PlanError, match="the environment's own"):
        Stepper(envs, AutoresetMode.SAME_STEP)
    stepper = Stepper(envs)
    with pytest.raises(bw.PlanError, match="reset"):
        stepper.step(action(1, 2))
    stepper.reset()
    with pytest.raises(bw.SchemaError, match=r'"push"\) must have one action of Box'):
        stepper.step({**action(1, 2), "push": torch.ones(2)})
    del envs.metadata["autoreset_mode"], envs.autoreset_mode
    with pytest.raises(bw.PlanError, match="Pass autoreset_mode="):
        Stepper(envs)


def test_extras_are_copied_and_cannot_replace_the_observation():
    stepper, hidden = Stepper(gymnasium.make_vec("CartPole-v1", 2)), torch.ones(2, 3)
    before = stepper.reset(seed=0)
    with pytest.raises(bw.SchemaError, match='"observation" comes from the environment'):
        stepper.step([0, 1], observation=hidden)
    step, _ = stepper.step([0, 1], hidden=hidden, next={"hidden": hidden})
    hidden.zero_()
    assert step["hidden"].all()
    assert step["next", "hidden"].all()
    assert torch.equal(step["observation"], before)


class Simulator(gymnasium.vector.VectorEnv):
    """Takes and gives tensors on a device, and reuses them. Environment `e` counts to `e + 2`, and terminates there."""

    num_envs, single_action_space = 3, spaces.Box(0, 9, (1,))

    def __init__(self, device, mode):
        self.metadata, self.mode = {"autoreset_mode": mode}, mode
        self.time, self.lengths = torch.zeros(3, 1, device=device), torch.arange(2, 5, device=device)[:, None]

    def reset(self, seed=None, options=None):
        self.time *= ~options["reset_mask"][:, None] if options else 0
        return {"time": self.time}, {}

    def step(self, action):
        self.time.copy_(torch.where(self.time == self.lengths, 0, self.time + 1))
        reward, done, info = (self.time + action)[:, 0], self.time == self.lengths, {}
        action.zero_()
        if self.mode == AutoresetMode.SAME_STEP:
            info["final_obs"] = {"time": self.time.clone()}
            self.time *= ~done
        return {"time": self.time}, reward, done[:, 0].long(), torch.zeros_like(done[:, 0]), info


@pytest.mark.parametrize("device", [lambda: "cpu", lazy_device], ids=["host", "device"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_environment_that_speaks_torch_is_stepped_on_its_device(device, mode):
    device = torch.device(device())
    stepper = Stepper(Simulator(device, mode))
    assert stepper.reset()["time"].device.type == device.type
    steps, masks = zip(*(stepper.step(np.full((3, 1), 0.5, np.float32), t=[t] * 3) for t in range(7)), strict=True)
    assert {leaf.device.type for leaf in [masks[-1], *steps[-1].values(True, True)]} == {device.type}
    steps, real = torch.stack([step.cpu() for step in steps], 1), torch.stack(masks, 1).cpu()
    for env, length in enumerate([2, 3, 4]):
        of_env = steps[env][real[env]]
        assert len(of_env) == (7 - 7 // (length + 1) if mode == AutoresetMode.NEXT_STEP else 7)
        time = (torch.arange(len(of_env)) % length)[:, None].float()
        following = {"observation": {"time": time + 1}, "reward": time + 1.5, "truncated": time < 0}
        following |= dict.fromkeys(["done", "terminated"], time == length - 1)
        expected = {"observation": {"time": time}, "action": 0 * time + 0.5, "next": following}
        torch.testing.assert_close(of_env.exclude("t").to_dict(), expected)
