"""Short forms of the examples. A random policy gets about 22 on CartPole, and about -1,200 on Pendulum."""

import re

import pytest

from tests.helpers import python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "steps", "least"),
    [("ppo", 4096, 60), ("dqn", 4000, 60), ("sac", 4000, -900), ("apex", 8000, 60), ("torchrl_dqn", 2000, 60)],
)
def test_the_short_form_learns(name, steps, least):
    printed = python(f"examples/rl/{name}.py", "--steps", steps)
    assert re.search(r"step \d+: return", printed)
    assert float(re.search(r"Evaluation return: (\S+)", printed)[1]) > least


def test_grpo_learns_to_copy():
    first, *_, last = map(float, re.findall(r"step \d+: reward ([\d.]+)", python("examples/rl/grpo.py", "--steps", 20)))
    assert first < 0.25
    assert last > 0.5
