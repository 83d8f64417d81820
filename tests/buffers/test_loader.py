"""`Loader(replay, ...)`: samples that are drawn ahead, with stages on their frames."""

import itertools
import json
import pickle
import threading

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchvision.transforms import v2

import batchwire as bw
from batchwire import stages as S
from tests.helpers import MEAN, STD, assert_same_batches, lazy_device

SIDE, PAD, NEXT = 12, 2, ("next", "observation")


def steps(count, shape=(4, SIDE, SIDE), first=0):
    frames = torch.from_numpy(np.random.default_rng(first).integers(256, size=(count + 1, *shape), dtype=np.uint8))
    rows, done = torch.arange(first, first + count), torch.zeros(count, 1, dtype=torch.bool)
    after = {"observation": frames[1:], "reward": rows[:, None].float(), "done": done}
    return TensorDict({"observation": frames[:-1], "row": rows, "next": after}, [count])


def filled(data, capacity=None, **options):
    replay = bw.ReplayBuffer(capacity or len(data), **options)
    replay.extend(data)
    return replay


def shift(mode="edge", **options):
    return S.RandomCrop(SIDE, PAD, padding_mode=mode, **options)


def take(loader, count):
    return list(itertools.islice(loader, count))


def corners(shifted, stored, mode="edge"):
    """Where each stack was cut from its padded original. It fails if no one place gives all its frames."""
    padded, found = np.pad(stored.numpy(), [(0, 0)] * (stored.ndim - 2) + [(PAD, PAD)] * 2, mode), []
    for stack, whole in zip(shifted.numpy(), padded, strict=True):
        places = itertools.product(range(2 * PAD + 1), repeat=2)
        found.append(next(p for p in places if np.array_equal(stack, whole[..., p[0] :, p[1] :][..., :SIDE, :SIDE])))
    return found


@pytest.mark.parametrize("mode", ["edge", "reflect", "constant"])
@pytest.mark.parametrize("outer", [(4,), (9,), (3,), (1,), (2, 3)], ids=str)
def test_a_shift_moves_all_frames_of_a_stack_alike_and_keeps_its_shape(outer, mode):
    data = steps(20, (*outer, SIDE, SIDE))
    stages = [shift(mode, keys="observation"), shift(mode, keys=NEXT)]
    batch = next(iter(bw.Loader(filled(data), 200, stages=stages)))
    stored = data[batch["index"]]
    now, then = (corners(batch[key], stored[key], mode) for key in ("observation", NEXT))
    assert len(set(now)) == len(set(then)) == (2 * PAD + 1) ** 2
    assert now != then
    assert_same_batches([batch.exclude("observation", NEXT, "index")], [stored.exclude("observation", NEXT)])


def test_a_stage_without_keys_takes_all_frames_with_one_draw_and_no_other_bytes():
    data = steps(20).update({"ram": torch.ones(20, 128, dtype=torch.uint8), "grid": torch.ones(20, 2, 9).byte()})
    loader = bw.Loader(filled(data, frame_stack=4), 32, stages=[shift(), S.Convert("float32")])
    batch = loader.peek()
    stored = data[batch["index"]]
    assert corners(batch["observation"], stored["observation"]) == corners(batch[NEXT], stored[NEXT])
    assert_same_batches([batch.select("ram", "grid")], [stored.select("ram", "grid")])
    assert str(loader.plan.schema[NEXT]) == f"image float32 [4, {SIDE}, {SIDE}]"
    assert bw.preview(loader, count=2).width > 0
    loader.set_stages([shift(keys="observation"), S.Convert("float32")])
    assert loader.peek()[NEXT].dtype == torch.float32


@pytest.mark.parametrize("channels_last", [False, True])
def test_frames_of_three_channels_are_colour_images(channels_last):
    data = steps(6, (SIDE, SIDE, 3) if channels_last else (3, SIDE, SIDE))
    batch = bw.Loader(filled(data), 5, stages=[S.Pad(2, padding_mode="edge"), S.Normalize(MEAN, STD)]).peek()
    stored = data["observation"][batch["index"]].movedim(-1 if channels_last else 1, 1)
    torch.testing.assert_close(
        batch["observation"], v2.Normalize(MEAN, STD)(v2.Pad(2, padding_mode="edge")(stored) / 255)
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"n_step": 3, "priority": bw.Prioritized()}, {"frame_stack": 4}, {"shared": True}],
    ids=["plain", "n-step", "compact", "shared"],
)
def test_without_stages_each_transition_is_what_sample_gives(options):
    replay = filled(steps(30), 20, **options)
    twin = filled(steps(30), 20, **options)
    batch, samples = torch.cat(take(bw.Loader(replay, 100), 3)), twin.sample(500)
    assert set(batch["index"].tolist()) == set(range(10, 30))
    assert_same_batches([batch], [samples[[samples["index"].tolist().index(index) for index in batch["index"]]]])
    assert_same_batches([replay.sample(500)], [samples])  # The buffer's own generator has not moved.


def test_the_index_serves_update_priority_and_later_batches_follow_it():
    replay = filled(steps(50), priority=bw.Prioritized(alpha=1, eps=1e-9))
    replay.update_priority(torch.arange(50), torch.ones(50))
    batches = iter(bw.Loader(replay, 16, stages=[shift()]))
    first = next(batches)
    replay.update_priority(first["index"][:1], torch.tensor([1e9]))
    rows = [set(batch["row"].tolist()) for batch in take(batches, 5)]
    assert [len(some) > 1 for some in rows] == [True, True, True, False, False]
    assert rows[-1] == {int(first["row"][0])}


def brighten(sample, rng):
    return {"observation": sample["observation"] // 2 + int(rng.integers(99))}


def training_run(**options):
    replay, batches = filled(steps(4), 10, priority=bw.Prioritized()), []
    stages = [shift(), S.PerSample(brighten, keys="observation"), S.Convert("float32", scale=True)]
    for step, batch in enumerate(itertools.islice(bw.Loader(replay, 40, stages=stages, **options), 12)):
        replay.extend(steps(2, first=4 + 2 * step))
        replay.update_priority(batch["index"], batch["row"] % 3 + 1.0)
        replay.priority.beta = 0.4 + step / 30
        batches.append(batch)
    return batches


def test_a_run_that_adds_and_updates_has_the_same_bits_with_any_workers():
    expected = training_run(num_workers=0)
    assert 4 + 2 * 5 <= expected[-1]["row"].max() < 4 + 2 * 8
    for options in ({"num_workers": 1}, {"num_workers": 8}, {"processes": 1}):
        assert_same_batches(training_run(**options), expected)


def test_a_resume_goes_on_exactly_and_loops_ranks_and_seeds_differ():
    replay = filled(steps(50))

    def loader(**options):
        return bw.Loader(replay, 8, stages=[shift()], **options)

    expected, stopped, resumed = take(loader(), 5), loader(), loader(num_workers=0)
    assert_same_batches([stopped.peek()], expected[:1])
    take(stopped, 2)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert_same_batches(take(pickle.loads(pickle.dumps(resumed)), 3), expected[2:])
    assert_same_batches(take(resumed, 3), expected[2:])
    others = [stopped, loader(seed=1), loader(shard=(1, 2)), loader(shard=(0, 2))]
    assert len({tuple(take(other, 1)[0]["index"].tolist()) for other in others}) == len(others)
    with pytest.raises(bw.MismatchError, match="another dataset"):
        bw.Loader(filled(steps(3, (3, 8, 8)))).load_state_dict(stopped.state_dict())


def test_a_transition_is_whole_while_another_thread_overwrites_the_ring():
    replay, is_over = filled(steps(8).apply(torch.zeros_like)), threading.Event()

    def act():
        for step in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            replay.extend(steps(1).apply(lambda leaf, step=step: torch.full_like(leaf, step % 200)))

    actor = threading.Thread(target=act)
    actor.start()
    try:
        batch = torch.cat(take(bw.Loader(replay, 16, stages=[shift()]), 20))
    finally:
        is_over.set()
        actor.join()
    assert all((batch[key] == batch["row"].view(-1, 1, 1, 1)).all() for key in ("observation", NEXT))


def test_only_delivered_batches_count_against_samples_per_insert():
    def calls_until_timeout(sample):
        batches = []
        with pytest.raises(TimeoutError):
            batches.extend(sample() for _ in range(99))
        return len(batches)

    replay, twin = (filled(steps(11), samples_per_insert=2, timeout=0.05) for _ in range(2))
    assert calls_until_timeout(iter(bw.Loader(replay, 4)).__next__) == calls_until_timeout(lambda: twin.sample(4)) == 6


def test_batches_go_to_the_buffers_device_and_a_loop_leaves_no_thread():
    threads = threading.active_count()
    assert take(bw.Loader(filled(steps(5), device=lazy_device()), 2), 1)[0].device.type == "lazy"
    assert take(bw.Loader(filled(steps(5), device=lazy_device()), 2, device="cpu"), 1)[0].device.type == "cpu"
    assert threading.active_count() <= threads


def test_a_loader_may_be_made_before_min_size_is_reached():
    replay = filled(steps(1), 20, min_size=5)
    loader = bw.Loader(replay, 4, shuffle=True, stages=[shift()])
    with pytest.raises(bw.PlanError, match=r"holds 1 transitions, and sampling needs 5 \(min_size\)"):
        take(loader, 1)
    replay.extend(steps(4))
    assert len(take(loader, 1)[0]) == 4
    with pytest.raises(TypeError, match="never end"):
        len(loader)


def test_a_buffer_whose_keys_change_is_refused():
    replay = filled(steps(5))
    loader = bw.Loader(replay, 2)
    replay.load_state_dict(filled(steps(5, (1, 5, 5))).state_dict())
    with pytest.raises(bw.SchemaError, match="Make a new loader"):
        take(loader, 1)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: bw.ReplayBuffer(5), {}, "Add a step before making the loader"),
        (lambda: filled(steps(5), storage_device=lazy_device()), {}, "has a storage_device"),
        (lambda: filled(steps(5)), {"weights": [1] * 5}, "weights= is not for a replay buffer"),
        (lambda: filled(steps(5)), {"shuffle": "quasi"}, "shuffle= is not for a replay buffer"),
        (lambda: filled(steps(5)), {"return_index": True}, "return_index= is not for a replay buffer"),
        (lambda: filled(steps(5)), {"stages": [S.ColorJitter(0.2)]}, "1 or 3 channels"),
    ],
)
def test_what_cannot_work_is_refused(make, options, message):
    with pytest.raises(bw.PlanError, match=message):
        bw.Loader(make(), 2, **options)
