import numpy as np
import torch
from buffers_with import workloads as w
from tensordict import TensorDict

import batchwire as bw


def contenders(size):
    steps, errors = w.as_tensordict(w.transitions(w.NUM_ENVS, size // w.NUM_ENVS)), w.td_errors()
    uniform = bw.ReplayBuffer(size, w.NUM_ENVS)
    prioritised = bw.ReplayBuffer(size, w.NUM_ENVS, priority=bw.Prioritized(w.ALPHA, w.BETA))
    uniform.extend(steps)
    prioritised.extend(steps)
    step, rollout = w.as_tensordict(w.transitions(w.NUM_ENVS)), w.rollout_tensordict()

    def sample():
        batch = uniform.sample(w.BATCH_SIZE)
        return batch["observation"], batch["next", "observation"]

    def sample_and_update():
        batch = prioritised.sample(w.BATCH_SIZE)
        prioritised.update_priority(batch["index"], next(errors))
        return batch["observation"], batch["next", "observation"]

    yield "R1", sample
    yield "R2", sample_and_update
    yield "R3", lambda: uniform.add(step)
    yield "R4", lambda: bw.gae(rollout, w.GAMMA, w.LMBDA)["advantage"]

    wide, wide_step = bw.ReplayBuffer(size, w.MANY_ENVS), w.wide_step()
    for _ in range(size // w.MANY_ENVS):
        wide.add(wide_step)
    yield "R5", lambda: wide.add(wide_step)


def frame_buffer(size):
    return bw.ReplayBuffer(size, compact=True, frame_stack=4)


def frame_episodes(length=1000):
    """The same memory each time, with other frames in it."""
    rng, done = np.random.default_rng(0), (torch.arange(length) == length - 1)[:, None]
    stacks = torch.empty(length + 1, 4, 84, 84, dtype=torch.uint8)
    flags = {"terminated": done, "truncated": torch.zeros_like(done), "done": done}
    following = {"observation": stacks[1:], "reward": torch.ones(length, 1), **flags}
    episode = TensorDict({"observation": stacks[:-1], "action": torch.arange(length), "next": following}, [length])
    while True:
        frames = torch.from_numpy(rng.integers(256, size=(length + 4, 84, 84), dtype=np.uint8))
        stacks.copy_(frames.unfold(0, 4, 1).movedim(-1, 1))
        yield episode
