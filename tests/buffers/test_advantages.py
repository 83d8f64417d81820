"""The options of `gae`, and `vtrace`."""

import re

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives.value import GAE
from torchrl.objectives.value.functional import vtrace_advantage_estimate

import batchwire as bw
from tests.buffers.model import MASK
from tests.buffers.test_rollout import results, valued
from tests.helpers import lazy_device

devices = pytest.mark.parametrize("device", [lambda: "cpu", lazy_device], ids=["host", "device"])
estimators = pytest.mark.parametrize("estimator", [bw.gae, bw.vtrace], ids=["gae", "vtrace"])


def off_policy(*batch, tail=(1,)):
    td, generator = valued(*batch, tail=tail), torch.Generator().manual_seed(1)
    taken, target = -torch.rand(2, *batch, *tail[:-1], generator=generator)
    return td.update({"action_log_prob": taken, "target_log_prob": target})


@devices
@pytest.mark.parametrize(
    ("batch", "rho", "c"), [((8, 100), 1, 1), ((37,), 1.5, 0.7), ((2, 3, 20), 9, 9), ((5, 1), 1, 1)]
)
def test_vtrace_matches_torchrl(device, batch, rho, c):
    td = off_policy(*batch)
    logs = td["target_log_prob"][..., None], td["action_log_prob"][..., None]
    following = [td["next", key] for key in ("state_value", "reward", "done", "terminated")]
    expected = vtrace_advantage_estimate(0.9, *logs, td["state_value"], *following, rho, c)
    td = td.to(device())
    assert bw.vtrace(td, 0.9, rho_thresh=rho, c_thresh=c) is td
    torch.testing.assert_close(tuple(results(td).values()), expected, rtol=1e-5, atol=1e-5)


@estimators
@devices
def test_a_last_value_and_masks_give_what_the_real_steps_give_with_all_their_next_values(estimator, device):
    td, last = off_policy(3, 60), torch.tensor([1.0, 2.0, 3.0])
    td[MASK] = torch.rand(3, 60, generator=torch.Generator().manual_seed(0)) < 0.8
    truncated = td["next", "done"] & ~td["next", "terminated"]
    assert truncated.any()
    given = td.clone()
    given["next", "state_value"][~truncated] = given["state_value"][~td[MASK]] = torch.nan
    given = estimator(given.to(device()), last_value=last).cpu()
    for env in range(3):
        real = td[env][td[MASK][env]].exclude("collector")
        shifted = torch.cat([real["state_value"][1:], last[env].view(1, 1)])
        real["next", "state_value"] = torch.where(truncated[env, td[MASK][env]], real["next", "state_value"], shifted)
        torch.testing.assert_close(results(given[env][td[MASK][env]]), results(estimator(real)), rtol=0, atol=1e-5)
    assert not given["advantage"][~td[MASK]].any()


@devices
def test_gae_takes_time_first_one_last_value_and_integer_dones(device):
    generator = torch.Generator().manual_seed(0)
    values, rewards = torch.randn(2, 25, 4, generator=generator)
    dones = (torch.rand(24, 4, generator=generator) < 0.2).long()
    expected, running = torch.empty(24, 4), 0
    for t in reversed(range(24)):
        running = rewards[t] - values[t] + 0.9 * (1 - dones[t]) * (values[t + 1] + 0.8 * running)
        expected[t] = running
    td = TensorDict({"state_value": values[:-1], "next": {"reward": rewards[:-1], "done": dones}}, [24, 4])
    td = bw.gae(td.to(device()), 0.9, 0.8, last_value=values[-1, :, None], time_dim=0)
    torch.testing.assert_close(td["advantage"].cpu(), expected)


def test_a_last_value_alone_cannot_bootstrap_a_truncation():
    td = valued(4, 60).exclude(("next", "state_value"))
    with pytest.raises(bw.SchemaError, match=re.escape('Set ("next", "state_value")')):
        bw.gae(td, last_value=torch.zeros(4))
    assert "advantage" not in td
    td["next", "state_value"] = td["state_value"]
    assert bw.gae(td, last_value=torch.zeros(4))["advantage"].isfinite().all()


def test_gae_of_groups_matches_torchrl_with_the_groups_keys():
    td, agents = valued(3, 40).exclude("state_value", ("next", "state_value")), valued(3, 40, 2, seed=1)
    td["next", "done"] |= td["next", "terminated"]
    for group in ("red", "blue"):
        td[group], td["next", group] = agents.exclude("next"), agents["next"].select("state_value")
    td["next", "red", "reward"] = agents["next", "reward"]
    both, red = bw.gae(td.clone()), bw.gae(td.clone(), group="red")
    assert "advantage" not in red["blue"]
    for group in ("red", "blue"):
        given, reference = td.clone(), GAE(gamma=0.99, lmbda=0.95, value_network=None, vectorized=False)
        for name in ("reward", "done", "terminated"):
            given["next", group].setdefault(name, td["next", name][:, :, None].expand(3, 40, 2, 1))
        names = ("reward", "done", "terminated", "advantage", "value_target")
        reference.set_keys(value=(group, "state_value"), **{name: (group, name) for name in names})
        torch.testing.assert_close(results(both[group]), results(reference(given)[group]), rtol=0, atol=1e-5)
    with pytest.raises(bw.PlanError, match="Name one with group="):
        bw.gae(td, last_value=torch.zeros(3, 2))


def test_a_groups_flags_end_one_agents_trace_and_the_environments_end_all():
    zeros, ended = torch.zeros(4, 2), torch.tensor([[0, 0], [1, 0], [0, 0], [0, 0]])
    following = {"reward": torch.ones(4), "done": torch.tensor([0, 0, 1, 0]), "terminated": torch.zeros(4).bool()}
    following["agents"] = {"state_value": zeros, "terminated": ended, "done": ended}
    td = bw.gae(TensorDict({"agents": {"state_value": zeros}, "next": following}, [4]), gamma=1, lmbda=1)
    assert td["agents", "advantage"].T.tolist() == [[2, 1, 1, 1], [3, 2, 1, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda td: bw.gae(td, time_dim=2), "time_dim is 2, but the batch size is [2, 3]"),
        (
            lambda td: bw.gae(td, last_value=torch.zeros(3)),
            "last_value has shape [3], but one step's values have [2, 1]",
        ),
        (lambda td: bw.gae(td, group="agents"), 'gae needs a tensor in ("agents", "state_value")'),
        (lambda td: bw.vtrace(td), 'vtrace needs a tensor in "target_log_prob"'),
        (lambda td: bw.vtrace(td, c_thresh=-1), "c_thresh must be a number"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(bw.BatchwireError, match=re.escape(message)):
        call(valued(2, 3))
