import re
import threading
import warnings

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

import batchwire as bw
from batchwire.buffers import compact
from tests.buffers.model import MASK, STACK, Model, World, assert_same, assert_same_state
from tests.helpers import lazy_device

DTYPES = (
    "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn"
)


def everything(**options):
    return bw.ReplayBuffer(24, 2, n_step=2, priority=bw.Prioritized(), frame_stack=STACK, **options)


def stored(replay):
    return replay.transitions()[:].exclude("trajectory_end")


def test_any_dtype_shape_and_key_comes_back_exactly():
    values = torch.arange(6).view(2, 3) % 2
    step = TensorDict({name: values.to(getattr(torch, name)) for name in DTYPES.split()}, [2])
    step["é a/b", "deep", "scalar"], step["empty"] = torch.tensor([1.5, torch.inf]), torch.zeros(2, 0, 3)
    step["agents"] = TensorDict({"x": torch.rand(2, 3, 4), "inner": {"y": torch.rand(2, 3)}}, [2, 3])
    replay = bw.ReplayBuffer(2, 2)
    for _ in range(2):
        replay.add(step)
        assert_same(stored(replay), step)
    batch = replay.sample(5)
    assert batch["agents"].batch_size == batch["agents", "inner"].batch_size == (5, 3)
    assert not batch.is_locked
    assert batch["index"].dtype == torch.int64


@pytest.mark.parametrize(
    "awkward",
    [
        lambda x: x.T.contiguous().T,
        lambda x: x[:1].expand(2, 3),
        lambda x: x.clone().requires_grad_() * 2,
        lambda x: torch.nn.Parameter(x),
        lambda x: torch.complex(x, x).conj(),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: x.to(lazy_device()),
    ],
)
def test_views_gradients_and_other_devices_are_added_by_value(awkward):
    leaf = awkward(torch.rand(2, 3))
    replay = bw.ReplayBuffer(2, 2)
    for _ in range(2):
        replay.add(TensorDict({"x": leaf}, [2]))
        assert torch.equal(stored(replay)["x"], leaf.cpu())
    assert not replay.sample(1)["x"].requires_grad


def test_other_spellings_of_a_step():
    step = TensorDict({"a": torch.ones(1, 2), "next": {"b": torch.tensor([3]), "c": torch.tensor([0.5]).double()}}, [1])
    reordered = TensorDict({"next": {"c": step["next", "c"], "b": step["next", "b"]}, "a": step["a"]}, [1])
    plain = {"a": np.ones((1, 2), np.float32)[:, ::-1], "next": {"b": [3]}, ("next", "c"): [0.5]}
    narrower = {"a": np.ones((1, 2), np.uint8), "next": {"b": np.int32([3]), "c": np.float32([0.5])}}
    replay = bw.ReplayBuffer(20)
    for spelling in (plain, step, step[0], reordered, lazy_stack([step[0]]), narrower):
        replay.add(spelling)
    replay.extend(step)
    replay.extend(step[None])
    replay.extend(step[:0])
    assert_same(stored(replay), torch.cat([step] * 8))


def changed(key, change):
    return lambda step: step.set(key, change(step[key]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda step: step.exclude(("next", "note")), 'lacks ("next", "note")'),
        (lambda step: step.set("more", torch.ones(2)), 'has new "more"'),
        (lambda step: step.set("index", torch.ones(2)), 'has new "index"'),
        (lambda step: step.set("id", TensorDict({"x": torch.ones(2)}, [2])), 'lacks "id" and has new ("id", "x")'),
        (lambda step: step.set("observation", torch.ones(2)), 'has new "observation"'),
        (
            changed(("next", "reward"), lambda x: x[:, 0]),
            '("next", "reward") has shape [2], but the buffer takes [2, 1]',
        ),
        (changed(("next", "reward"), torch.Tensor.double), '("next", "reward") is float64, but the first step made it'),
        (changed(("next", "reward"), torch.Tensor.int), "is int32, but"),
        (changed("action", torch.Tensor.half), "is float16, but the first step made it bfloat16"),
        (changed("id", torch.Tensor.float), "is float32, but"),
        (changed(("observation", "pixels"), torch.Tensor.char), "is int8, but"),
        (changed(("observation", "state"), torch.Tensor.long), "is int64, but"),
        (changed(("next", "done"), torch.Tensor.byte), "is uint8, but"),
        (changed(("next", "reward"), torch.Tensor.to_sparse), '("next", "reward") is not a dense tensor'),
        (changed("id", lambda x: x.to("meta")), '"id" is not a dense tensor with data'),
        (lambda step: step.set_non_tensor("id", "text"), '"id" is not a tensor'),
        (lambda step: {**step, "id": ["a", "b"]}, '"id" must be a tensor or an array of numbers'),
        (lambda step: step[:1], "batch size [2], as num_envs is, not [1]"),
        (lambda step: [step], "a TensorDict or a dict, not list"),
    ],
)
def test_a_bad_step_is_named_and_changes_nothing(spoil, message):
    world, replay, untouched, rollout = World(2), everything(), everything(), bw.RolloutBuffer(2, 2)
    steps = world.run(15)
    replay.extend(steps)
    untouched.extend(steps)
    rollout.add(steps[:, 0])
    for buffer in (replay, rollout):
        with pytest.raises(bw.SchemaError, match=re.escape(message)):
            buffer.add(spoil(world.step()))
    assert_same_state(replay, untouched)
    rollout.add(steps[:, 1])
    assert_same(rollout.data.exclude("collector"), steps[:, :2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda replay, batch: replay.update_priority(batch["index"], [1, 2, torch.nan]), "is nan at position 2"),
        (lambda replay, batch: replay.update_priority(batch["index"], [9, -torch.inf, 1]), "is -inf at position 1"),
        (lambda replay, batch: replay.update_priority(batch["index"], torch.ones(3, 3)), "not torch.float32 [3, 3]"),
        (lambda replay, batch: replay.update_priority(batch["index"].float(), torch.ones(3)), "must be the int64"),
        (lambda replay, batch: replay.update_priority([29, 30], [5, 5]), "index 30, at position 1, is not from"),
        (lambda replay, batch: replay.update_priority([-2], [5]), "index -2"),
        (lambda replay, batch: replay.sample(0), "batch_size must be an integer of at least 1"),
        (lambda replay, batch: replay.sample(2, length=1.5), "length must be an integer"),
        (lambda replay, batch: replay.add(World(2).step(), [1, 0]), "mask must be bool [2], not int64 [2]"),
        (lambda replay, batch: replay.add(World(2).step(), [True]), "mask must be bool [2], not bool [1]"),
        (lambda replay, batch: replay.extend(World(2).step()), "batch size [2, T], with time last, not [2]"),
        (lambda replay, batch: replay.extend(World(3).run(2)), "not [3, 2]"),
        (lambda replay, batch: replay.extend([World(2).step()]), "not list"),
        (lambda replay, batch: replay.extend(bw.open(batch.select("id"))), 'lacks ("observation", "pixels")'),
        (lambda replay, batch: setattr(replay.priority, "beta", torch.nan), "beta must be a number"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(call, message):
    replay, untouched, steps = everything(), everything(), World(2, end=0).run(15)
    for buffer in (untouched, replay):
        buffer.extend(steps)
        batch = buffer.sample(3)
    with pytest.raises(bw.BatchwireError, match=re.escape(message)):
        call(replay, batch)
    assert_same_state(replay, untouched)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda step: step.set("index", step["id"]), 'writes "index" itself'),
        (lambda step: step.set("priority_weight", step["id"]), 'writes "priority_weight" itself'),
        (lambda step: step.set("collector", step["id"]), 'writes ("collector", "mask") itself'),
        (lambda step: step.exclude(("next", "reward")), 'real numbers in ("next", "reward")'),
        (lambda step: step.select("observation", ("next", "reward")), "must know where episodes end"),
        (changed(("next", "done"), torch.Tensor.float), 'one bool a step in ("next", "done"), not float32 [1]'),
        (lambda step: step.exclude(("next", "observation")), "needs a key with a twin"),
        (lambda step: step.apply(lambda x: x.movedim(1, -1) if x.ndim == 4 else x), "along the first dimension"),
        (lambda step: step.empty(), "no keys"),
    ],
)
def test_a_bad_first_step_fixes_no_schema(spoil, message):
    replay = everything()
    with pytest.raises(bw.SchemaError, match=re.escape(message)):
        replay.add(spoil(World(2).step()))
    replay.add(World(2).step())
    assert len(replay) == 2


@pytest.mark.parametrize(
    "options",
    [{"capacity": 0}, {"capacity": 1e3}, {"num_envs": 11}, {"n_step": 0}, {"gamma": 1.5}, {"priority": True},
     {"frame_stack": 0}, {"min_size": 11}, {"seed": None}],
)  # fmt: skip
def test_bad_options_are_refused(options):
    with pytest.raises(bw.PlanError, match="capacity" if "num_envs" in options else next(iter(options))):
        bw.ReplayBuffer(**{"capacity": 10, **options})


def test_sampling_before_enough_is_stored_raises():
    world, replay = World(2), bw.ReplayBuffer(10, 2, min_size=3)
    for held, mask in [(0, [False, False]), (0, [True, True]), (2, [False, True])]:
        with pytest.raises(bw.PlanError, match=f"holds {held} transitions, and sampling needs 3"):
            replay.sample(1)
        replay.add(world.step(), mask)
    with pytest.raises(bw.PlanError, match="draws uniformly"):
        replay.update_priority(replay.sample(8)["index"], torch.ones(8))


@pytest.mark.parametrize(
    ("dtype", "summed"), [(torch.int8, torch.float32), (torch.bfloat16,) * 2, (torch.float64,) * 2]
)
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_n_step_sums_rewards_of_any_dtype_and_shape(dtype, summed, shape):
    following = {"reward": torch.full((4, *shape), 101, dtype=dtype), "truncated": torch.tensor([0, 0, 1, 0]).bool()}
    replay = bw.ReplayBuffer(4, n_step=2, gamma=0.5)
    replay.extend(TensorDict({"t": torch.arange(4), "next": following}, [4]))
    batch = replay.sample(30)
    whole = (batch["t"] < 2).view(30, *[1] * len(shape)).expand(30, *shape)
    torch.testing.assert_close(batch["next", "reward"], torch.where(whole, 151.5, 101).to(summed))
    torch.testing.assert_close(batch["steps_to_next_obs"], 1 + whole.long())


def test_the_seed_alone_decides_the_draws_and_defaults_change_nothing():
    steps = World(2).run(20)

    def drawn(seed):
        replay = everything(seed=seed)
        replay.extend(steps[:, 1:])
        replay.add(steps[:, 0].contiguous(), [True, False])
        replay.update_priority(replay.sample(4)["index"], [0.1, 2, 3, 4])
        replay.load_state_dict(replay.state_dict())
        return replay.sample(16, length=2)

    expected, generator = drawn(0), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.inference_mode():
            under_defaults = drawn(0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(under_defaults, expected)
    assert not torch.equal(drawn(1)["index"], expected["index"])
    assert torch.equal(torch.get_rng_state(), generator)


def test_samples_arrive_on_the_device_and_errors_may_come_from_it():
    device, steps = lazy_device(), World(2).run(20)
    there, here = everything(device=device), everything()
    for replay in (there, here):
        replay.extend(steps)
        batch = replay.sample(8)
        replay.update_priority(batch["index"], batch["next", "reward"])
    batch = there.sample(8, length=2)
    assert {leaf.device.type for leaf in batch.values(True, True)} == {"lazy"}
    assert_same(batch.cpu(), here.sample(8, length=2))


def test_one_thread_adds_while_another_samples():
    steps = World(2, end=0.1, glitch=0.1).run(400)
    replay, model = bw.ReplayBuffer(16, 2, priority=bw.Prioritized(), frame_stack=STACK), Model(800, 2)
    rows = [step.contiguous() for step in steps.unbind(1)]
    for step in rows:
        model.add(step)
    replay.add(rows[0])
    sampled, batches = threading.Event(), []

    def add():
        for t, step in enumerate(rows[1:]):
            if t % 8 == 0:  # So that the two overlap however they are scheduled.
                sampled.clear()
                sampled.wait(timeout=60)
            replay.add(step)

    adder = threading.Thread(target=add)
    adder.start()
    while adder.is_alive():
        sampled.set()
        batches.append(replay.sample(50))
        replay.update_priority(batches[-1]["index"], batches[-1]["next", "reward"])
    by_id = steps.transpose(0, 1).reshape(-1)
    drawn = torch.cat(batches)
    assert_same(drawn.exclude("index", "priority_weight"), by_id[drawn["id"] - 1])
    assert all(batch["id"].max() - batch["id"].min() < 16 for batch in batches)
    assert len({int(batch["id"].max()) for batch in batches}) > 10


def atari(frames_seen):
    stacks = frames_seen[np.maximum(np.arange(len(frames_seen))[:, None] + np.arange(-3, 1), 0)]
    count = len(stacks) - 1
    done = (torch.arange(count) == count - 1)[:, None]
    following = {"observation": stacks[1:], "reward": torch.ones(count, 1), "terminated": done, "done": done}
    return TensorDict({"observation": stacks[:-1], "action": torch.arange(count), "next": following}, [count])


def test_atari_frames_take_at_most_7800_bytes_a_transition():
    replay, rng = bw.ReplayBuffer(2500, priority=bw.Prioritized(), frame_stack=4), np.random.default_rng(0)
    for _ in range(4):
        episode = atari(torch.from_numpy(rng.integers(256, size=(1001, 84, 84), dtype=np.uint8)))
        replay.extend(episode)
    assert 84 * 84 < replay.nbytes / len(replay) <= 7800
    assert_same(replay.transitions()[-1000::50].exclude("trajectory_end"), episode[::50])


def test_data_that_does_not_compact_is_kept_exactly_with_a_warning(monkeypatch):
    monkeypatch.setattr(compact, "_WARN_BYTES", 0)
    steps, replay = World(1, glitch=1).run(100)[0], bw.ReplayBuffer(100, frame_stack=STACK)
    with pytest.warns(UserWarning, match="saves little on"):
        replay.extend(steps)
    assert_same(stored(replay), steps)


def test_a_mapped_buffer_is_in_a_file_that_goes_away_with_it(tmp_path):
    psutil = pytest.importorskip("psutil")

    def mapped_bytes():
        return sum(region.size for region in psutil.Process().memory_maps() if str(tmp_path) in region.path)

    replay = bw.ReplayBuffer(1000, frame_stack=STACK, path=tmp_path / "new" / "folder")
    replay.extend(World(1).run(3))
    assert mapped_bytes() > replay.nbytes / 2
    assert replay.sample(2, length=1)[MASK].all()
    del replay
    assert mapped_bytes() == 0
    assert not list((tmp_path / "new" / "folder").iterdir())


def test_a_tensor_that_wraps_others_is_refused_and_not_read_at_a_null_address():
    def wrapped(tensor):
        return torch.masked.masked_tensor(tensor, torch.ones_like(tensor, dtype=torch.bool))

    replay, values = bw.ReplayBuffer(8, 2), torch.ones(2)
    with warnings.catch_warnings(action="ignore"):  # torch calls its masked tensors a prototype.
        leaf, mask = wrapped(values), wrapped(torch.tensor([True, False]))
    with pytest.raises(bw.SchemaError, match='"x" is not a dense tensor'):
        replay.add({"x": leaf})
    with pytest.raises(bw.SchemaError, match="mask is not a dense tensor"):
        replay.add({"x": values}, mask)
    replay.add({"x": torch.nn.Parameter(values)})
    assert replay.transitions()[:]["x"].tolist() == [1, 1]


def test_a_tensorclass_with_nested_keys_is_a_step():
    @tensorclass
    class Step:
        next: TensorDict

    replay = bw.ReplayBuffer(8, 2)
    replay.add(Step(next=TensorDict({"reward": torch.arange(2)}, [2]), batch_size=[2]))
    assert replay.transitions()[:]["next", "reward"].tolist() == [0, 1]


def test_extend_refuses_time_first_even_where_the_sizes_fit():
    replay, steps = bw.ReplayBuffer(8, 2), TensorDict({"x": torch.arange(4).view(2, 2)}, [2, 2], names=["time", "env"])
    with pytest.raises(bw.SchemaError, match='named "time"'):
        replay.extend(steps)
    replay.extend(steps.transpose(0, 1))
    assert replay.transitions()[:]["x"].tolist() == [0, 2, 1, 3]
