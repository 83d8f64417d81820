"""Made-up environments, and a slow replay buffer of lists to compare with."""

import numpy as np
import torch
from tensordict import TensorDict

MASK = ("collector", "mask")
STACK, FRAME = 3, (5, 4)


class World:
    """Environments with stacked frames and episodes of random lengths. `"id"` numbers every step that was made.

    With the chance `glitch`, a frame of a stack is not the one that compact storage expects.
    """

    def __init__(self, num_envs, seed=0, end=0.2, glitch=0.0):
        self.rng, self.end, self.glitch, self.made = np.random.default_rng(seed), end, glitch, 0
        self.stacks = [self._reset() for _ in range(num_envs)]

    def _frame(self):
        return self.rng.integers(256, size=FRAME, dtype=np.uint8)

    def _reset(self):
        first = self._frame()
        return [[first] * STACK, [0 * first] * (STACK - 1) + [first]][self.rng.integers(2)]

    def _glitched(self, stack):
        return [self._frame() if self.rng.random() < self.glitch else frame for frame in stack]

    def step(self, mask=None):
        """An environment that `mask` leaves out gives a row too, but does not move."""
        count, rng = len(self.stacks), self.rng
        before = [self._glitched(stack) for stack in self.stacks]
        after = [self._glitched([*stack[1:], self._frame()]) for stack in before]
        terminated, truncated = rng.random((2, count, 1)) < self.end / 2
        for env in range(count) if mask is None else np.flatnonzero(mask):
            self.stacks[env] = self._reset() if terminated[env] or truncated[env] else after[env]
        ids, self.made = torch.arange(self.made + 1, self.made + 1 + count, device="cpu"), self.made + count

        def observation(stacks):
            pixels = torch.from_numpy(np.array(stacks))
            return {"pixels": pixels, "state": pixels[:, -1, :, 0].double(), "lives": pixels[:, -1, 0, 0].short()}

        following = {
            "observation": observation(after),
            "reward": torch.from_numpy(rng.normal(size=(count, 1)).astype(np.float32)),
            "terminated": torch.from_numpy(terminated),
            "truncated": torch.from_numpy(truncated),
            "done": torch.from_numpy(terminated | truncated),
            "note": -ids,
        }
        action = torch.from_numpy(rng.normal(size=(count, 2))).bfloat16()
        return TensorDict({"id": ids, "observation": observation(before), "action": action, "next": following}, [count])

    def run(self, steps):
        return torch.stack([self.step() for _ in range(steps)], 1)


def arrays(td):
    leaves = {key if isinstance(key, tuple) else (key,): leaf for key, leaf in td.items(True, True)}
    return {
        key: (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy().copy() for key, leaf in leaves.items()
    }


class Model:
    def __init__(self, capacity, num_envs=1, n_step=1, gamma=0.99):
        self.length, self.n_step, self.gamma = capacity // num_envs, n_step, gamma
        self.envs, self.last, self.first = [[] for _ in range(num_envs)], set(), set()

    def add(self, step, mask=None):
        columns = arrays(step)
        for env, rows in enumerate(self.envs):
            if mask is None or mask[env]:
                if not rows or int(rows[-1]["id",]) in self.last:
                    self.first.add(int(columns["id",][env]))
                rows.append({key: column[env] for key, column in columns.items()})
                if rows[-1]["next", "done"]:
                    self.last.add(int(rows[-1]["id",]))
                del rows[: -self.length]

    def cut(self, mask):
        self.last |= {int(rows[-1]["id",]) for rows, chosen in zip(self.envs, mask, strict=True) if rows and chosen}

    @property
    def ids(self):
        return [int(row["id",]) for rows in self.envs for row in rows]

    def rest_of_episode(self, first):
        [rows] = [rows[at:] for rows in self.envs for at, row in enumerate(rows) if row["id",] == first]
        ends = [at for at, row in enumerate(rows) if int(row["id",]) in self.last]
        return rows[: ends[0] + 1] if ends else rows

    def update(self, ids, key, values):
        stored = {int(row["id",]): row for rows in self.envs for row in rows}
        for each, value in zip(ids, values, strict=True):
            if each in stored:
                stored[each][key] = value

    def episodes(self):
        """The ids of each episode that has ended and is wholly in store."""
        rests = ([int(row["id",]) for row in self.rest_of_episode(first)] for first in self.ids if first in self.first)
        return [rest for rest in rests if rest[-1] in self.last]

    def window(self, start, length, burn_in=0, cross=False):
        """The ids of a sequence whose step number `burn_in` is `start`, with `None` for padding."""
        [ids] = [ids for rows in self.envs if start in (ids := [int(row["id",]) for row in rows])]
        before, after = ids[: ids.index(start)], ids[ids.index(start) :]
        if not cross:
            before = before[max([at + 1 for at, each in enumerate(before) if each in self.last], default=0) :]
            after = after[: len(self.rest_of_episode(start))]
        return ([None] * burn_in + before)[len(before) :] + (after + [None] * length)[:length]

    def longest(self):
        return max(len(self.rest_of_episode(first)) for first in self.ids)

    def transition(self, first):
        stretch = self.rest_of_episode(first)[: self.n_step]
        row = {key: stretch[-1 if key[0] == "next" else 0][key] for key in stretch[0]}
        if self.n_step > 1:
            row["next", "reward"] = sum(
                self.gamma**k * float(step["next", "reward"][0]) for k, step in enumerate(stretch)
            )
            row["steps_to_next_obs",] = len(stretch)
        return row

    def sequence(self, ids, marks_starts):
        rows = {each: {**self.transition(each), MASK: True} for each in ids if each is not None}
        for each, following in zip(ids, [*ids[1:], "none"], strict=True):
            if each is not None:
                row = rows[each]
                if (following is None or following in self.first) and ("next", "truncated") in row:
                    row["next", "truncated"] = row["next", "truncated"] | ~row["next", "done"]
                    row["next", "done"] = np.ones(1, bool)
                if marks_starts:
                    row["is_init",] = np.array([each in self.first])
        padding = {key: np.zeros_like(value) for key, value in next(iter(rows.values())).items()}
        return [rows.get(each, padding) for each in ids]

    def check(self, batch, burn_in=0, cross_episodes=False):
        """Every value of a sample, padding too, given only where each of its rows starts."""
        got = arrays(batch.exclude("index", "priority_weight"))
        if batch.batch_dims == 1:
            rows = [self.transition(first) for first in got["id",]]
        else:
            starts, length = got["id",][:, burn_in].tolist(), batch.batch_size[1] - burn_in
            windows = [self.window(start, length, burn_in, cross_episodes) for start in starts]
            rows = [row for ids in windows for row in self.sequence(ids, burn_in or cross_episodes)]
        assert got.keys() == rows[0].keys()
        for key, values in got.items():
            expected = np.array([row[key] for row in rows]).reshape(values.shape)
            if key == ("next", "reward") and self.n_step > 1:
                np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-7)
            else:
                assert np.array_equal(values, expected), key


def assert_same(one, other):
    assert one.batch_size == other.batch_size
    torch.testing.assert_close(one.to_dict(), other.to_dict(), rtol=0, atol=0)


def assert_same_state(one, other):
    one, other = one.state_dict(), other.state_dict()
    torch.testing.assert_close(one.pop("sections"), other.pop("sections"), rtol=0, atol=0)
    assert one == other
