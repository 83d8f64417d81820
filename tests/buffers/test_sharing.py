"""Processes that share a buffer see one buffer, whenever they start and however they end."""

import contextlib
import copy
import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from tests.buffers.model import STACK, Model, World, assert_same
from tests.buffers.test_processes import FORK, in_a_fork
from tests.helpers import python
from tests.released.pins import pinned_file

OPTIONS = {
    "plain": lambda folder: {},
    "prioritised": lambda folder: {"priority": bw.Prioritized(), "n_step": 3},
    "all": lambda folder: {"priority": bw.Prioritized(), "n_step": 2, "frame_stack": STACK, "path": folder},
}


def numbers(*values):
    return TensorDict({"x": torch.tensor(values)}, [len(values)])


def stored(replay):
    return replay.transitions()[:]["x"].tolist()


def shared_files():
    links = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(str(link.readlink()))
    return [line for line in (*links, *Path("/proc/self/maps").read_text().splitlines()) if "batchwire-replay" in line]


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_what_a_child_adds_to_an_empty_shared_buffer_is_sampled_as_from_a_private_one(options, tmp_path):
    shared, private = (bw.ReplayBuffer(40, 2, shared=shared, **options(tmp_path)) for shared in (True, False))

    def play(replay):
        world = World(2, glitch=0.5)  # Compact storage must grow.
        replay.add(world.step())
        replay.extend(world.run(50))
        batch = replay.sample(8)
        if replay.priority:
            replay.update_priority(batch["index"], batch["id"].float())

    play(private)
    in_a_fork(lambda: play(shared))
    assert (len(shared), shared.nbytes) == (40, private.nbytes)
    assert_same(shared.sample(64), private.sample(64))
    assert_same(shared.sample(8, length=3), private.sample(8, length=3))
    assert_same(shared.transitions()[:], private.transitions()[:])


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("shared", [False, True])
def test_chunks_of_some_environments_agree_with_the_model(shared, options, tmp_path):
    options, rng, world = options(tmp_path), np.random.default_rng(0), World(4, glitch=0.1)
    replay, model = bw.ReplayBuffer(32, 4, shared=shared, **options), Model(32, 4, options.get("n_step", 1))
    for _ in range(12):
        envs, steps = rng.permutation(4)[: rng.integers(1, 4)], world.run(rng.integers(1, 7))
        real = (rng.random(steps.shape) < 0.9) & np.isin(np.arange(4), envs)[:, None]
        replay.extend(steps[envs], real[envs], envs=envs)
        for time_step in range(steps.shape[1]):
            model.add(steps[:, time_step], real[:, time_step])
        if len(model.ids) or len(replay):
            assert replay.transitions()[:]["id"].tolist() == model.ids
            model.check(replay.sample(16))


def test_priorities_that_come_with_steps_are_those_that_an_update_would_give():
    given, updated = (bw.ReplayBuffer(12, 2, priority=bw.Prioritized()) for _ in range(2))
    errors, real = torch.tensor([0.5, -3.0, torch.nan, 0.0]), torch.tensor([True, True, False, True])
    given.extend(numbers(1, 2, 3, 4), real, envs=[1], priority=errors[:, None])
    updated.extend(numbers(1, 2, 4), envs=[1])
    updated.update_priority([1, 3, 5], errors[real])
    for replay in (given, updated):
        replay.extend(numbers(5), envs=[0])
    assert_same(given.sample(100), updated.sample(100))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"envs": [2]}, "from 0 to 1"),
        ({"envs": [-1]}, "at least 0"),
        ({"envs": [0, 0]}, "each once"),
        ({"envs": []}, "a list of environments"),
        ({"envs": 0}, "a list of environments"),
        ({"envs": torch.tensor([True, False])}, "must be an integer"),
        ({"envs": [0, 1]}, r"\[2, T\]"),
        ({"envs": [0], "priority": [1.0]}, "one real number for each step"),
        ({"envs": [0], "priority": [1.0, np.inf]}, "inf at position 1"),
    ],
    ids=str,
)
def test_bad_environments_or_priorities_change_nothing(arguments, message):
    replay = bw.ReplayBuffer(8, 2, priority=bw.Prioritized())
    with pytest.raises(bw.BatchwireError, match=message):
        replay.extend(numbers(1, 2), **arguments)
    assert replay.nbytes == 0
    with pytest.raises(bw.PlanError, match=r"priority=Prioritized\(\)"):
        bw.ReplayBuffer(8).extend(numbers(1), priority=[1.0])


def test_a_step_never_goes_on_from_that_of_another_process():
    replay = bw.ReplayBuffer(8, shared=True)
    replay.extend(numbers(1, 2))
    in_a_fork(lambda: [replay.extend(numbers(value)) for value in (3, 4)])
    replay.extend(numbers(5, 6))
    assert replay.transitions()[:]["trajectory_end"].tolist() == [False, True] * 3


def test_the_first_step_of_any_process_fixes_the_schema_for_all():
    replay = bw.ReplayBuffer(8, shared=True)

    def check():
        with pytest.raises(bw.SchemaError, match="first step made it int64"):
            replay.extend(numbers(0.5))
        replay.extend(numbers(2))

    in_a_fork(check, meanwhile=lambda: replay.extend(numbers(1)))
    assert stored(replay) == [1, 2]


@pytest.mark.parametrize("mapped", [False, True])
def test_a_state_is_loaded_for_every_process_or_for_none(mapped, tmp_path):
    replay, source = bw.ReplayBuffer(8, shared=True, path=tmp_path if mapped else None), bw.ReplayBuffer(8, seed=3)
    replay.extend(numbers(1, 2))
    source.extend(numbers(0.5, 1.5, 2.5))
    state, rows = source.state_dict(), replay.transitions()
    with pytest.raises(bw.FormatError):
        replay.load_state_dict({**state, "sections": {**state["sections"], "ends": torch.zeros(1)}})
    assert rows[:]["x"].tolist() == [1, 2]
    in_a_fork(lambda: replay.load_state_dict(state))
    assert_same(replay.sample(20), source.sample(20))
    with pytest.raises(bw.PlanError, match="replaced"):
        rows[:]


def test_saves_and_copies_of_a_shared_buffer_are_shared_buffers_of_their_own(tmp_path):
    replay = bw.ReplayBuffer(8, shared=True)
    replay.extend(numbers(1))
    replay.save(tmp_path)
    copies = [bw.ReplayBuffer.load(tmp_path), pickle.loads(pickle.dumps(replay)), copy.deepcopy(replay)]
    in_a_fork(lambda: [other.extend(numbers(2)) for other in copies])
    assert [stored(other) for other in (replay, *copies)] == [[1], [1, 2], [1, 2], [1, 2]]
    assert "shared" not in bw.ReplayBuffer.load(tmp_path, shared=False).state_dict()


def test_shared_memory_has_no_name_and_goes_with_the_buffer():
    gc.collect()
    before, names = shared_files(), set(Path("/dev/shm").iterdir())
    replay = bw.ReplayBuffer(8, shared=True, priority=bw.Prioritized())
    replay.extend(numbers(1))
    assert len(shared_files()) > len(before)
    assert all(name.endswith("(deleted)") for name in shared_files())
    assert not [name for name in set(Path("/dev/shm").iterdir()) - names if "batchwire" in name.name]
    del replay
    assert shared_files() == before


def test_a_capacity_beyond_memory_is_refused_and_the_buffer_stays_usable():
    replay = bw.ReplayBuffer(2**24, shared=True)
    with pytest.raises(MemoryError, match="Lower the capacity"):
        replay.add({"x": np.zeros((1, 2**20), np.uint8)})
    replay.extend(numbers(1))
    assert stored(replay) == [1]


def test_sharing_works_with_the_calls_that_macos_has(monkeypatch, tmp_path):
    monkeypatch.setattr("batchwire.files._memfd_create", None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    replays = [bw.ReplayBuffer(8, shared=True)]
    in_a_fork(lambda: replays.pop().extend(numbers(1)))
    assert stored(replays[0]) == [1]
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [0]
    replays.clear()
    assert not list(tmp_path.iterdir())


def test_windows_refuses_to_share(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(bw.PlanError, match="shared=True needs Linux or macOS"):
        bw.ReplayBuffer(8, shared=True)


def act_when_spawned(replay, queue):
    replay.extend(numbers(1, 2), envs=[1])
    queue.get().extend(numbers(3))


def spawn():
    context = multiprocessing.get_context("spawn")
    first, second, queue = bw.ReplayBuffer(8, 2, shared=True), bw.ReplayBuffer(8, shared=True), context.Queue()
    actor = context.Process(target=act_when_spawned, args=(first, queue))
    actor.start()
    second.extend(numbers(0))
    queue.put(second)
    actor.join()
    assert (stored(first), stored(second)) == ([1, 2], [0, 3])


@pytest.mark.slow
def test_a_spawned_process_shares_a_buffer_that_it_gets_as_an_argument_or_from_a_queue():
    python("-c", "from tests.buffers.test_sharing import spawn; spawn()")


ACTORS, CHUNK, WIDTH = 2, 500, 48


def checkable(env, first):
    """Steps in which every value follows from the step's index, and each observation is the last one's next."""
    index = torch.arange(first, first + CHUNK + 1) * ACTORS + env
    frames = index.int()[:, None].repeat(1, WIDTH)
    following = {"observation": frames[1:], "check": -index[:-1]}
    return TensorDict({"observation": frames[:-1], "next": following}, [CHUNK]), 1.0 + index[:-1] % 7


def added_by(replay):
    ring = replay.state_dict()["ring"]
    return ring["counts"] if ring else [0] * ACTORS


def act_until_killed(replay, env, finished):
    """A killed actor's successor goes on from the steps that were stored. Its updates change no priority."""
    torch.set_num_threads(1)
    first = added_by(replay)[env]
    while True:
        steps, errors = checkable(env, first)
        replay.extend(steps, envs=[env], priority=errors)
        finished[env] = first = first + CHUNK
        replay.update_priority(-steps["next", "check"], errors)


def assert_whole(batch):
    index = batch["index"]
    assert (batch["observation"] == index[:, None]).all()
    assert (batch["next", "observation"] == index[:, None] + ACTORS).all()
    assert (batch["next", "check"] == -index).all()
    # The weight shows that the row has its own priority, and that the tree knows the lowest.
    torch.testing.assert_close(batch["priority_weight"], 1 / (1.0 + index % 7))


def kill_actors(compact, kills, rows, monkeypatch):
    priority, rng = bw.Prioritized(alpha=1, beta=1, eps=0), random.Random(0)
    replay = bw.ReplayBuffer(2000, ACTORS, priority=priority, compact=compact, shared=True)
    finished, undone = FORK.RawArray("q", ACTORS), FORK.RawArray("q", 2)
    warm = bw.ReplayBuffer(2000, ACTORS, priority=priority, compact=compact)  # So that no actor compiles.
    warm.extend(checkable(0, 0)[0], envs=[0], priority=checkable(0, 0)[1])
    warm.update_priority([0], [1.0])
    recover = type(warm._holder.ring).recover

    def counting(ring):
        undone[int(ring._undo[0])] += 1  # Whether the dead one was in the middle of a row.
        recover(ring)

    monkeypatch.setattr(type(warm._holder.ring), "recover", counting)

    def start(env):
        actor = FORK.Process(target=act_until_killed, args=(replay, env, finished), daemon=True)
        actor.start()
        return actor

    actors, sampled, killed = [start(env) for env in range(ACTORS)], 0, 0
    try:
        while killed < kills or sampled < rows or not (all(undone) or killed > 500):
            env = rng.randrange(ACTORS)
            before = finished[env]
            while finished[env] == before:  # The others are not blocked by the last kill.
                assert actors[env].is_alive()
                time.sleep(0.001)
            assert_whole(replay.sample(rows // kills // 2))
            time.sleep(rng.random() * 0.003)
            actors[env].kill()
            actors[env].join()
            assert_whole(replay.sample(rows // kills // 2))
            assert finished[env] <= added_by(replay)[env] <= finished[env] + 2 * CHUNK
            actors[env], sampled, killed = start(env), sampled + rows // kills, killed + 1
    finally:
        for actor in actors:
            actor.kill()
            actor.join()
    assert all(undone), "no actor died in the middle of a row, or none between rows with the lock"
    assert_same(copy.deepcopy(replay).sample(1000), replay.sample(1000))  # A copy has built its tree anew.


@pytest.mark.slow
@pytest.mark.parametrize("compact", [False, True])
def test_a_million_rows_are_whole_and_finished_adds_are_counted_while_actors_are_killed(compact, monkeypatch):
    kill_actors(compact, 40, 1_000_000, monkeypatch)


def test_a_process_that_dies_with_the_lock_blocks_nobody_even_if_its_own_child_lives():
    replay, (reader, writer) = bw.ReplayBuffer(8, shared=True), os.pipe()
    replay.extend(numbers(1))

    class Fatal:
        __getitem__ = None

        def __len__(self):
            if not os.fork():
                os.close(writer)
                os.read(reader, 1)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)

    actor = FORK.Process(target=replay.extend, args=[Fatal()])
    actor.start()
    os.waitid(os.P_PID, actor.pid, os.WEXITED | os.WNOWAIT)
    adder = threading.Thread(target=replay.extend, args=[numbers(2)], daemon=True)
    adder.start()
    adder.join(60)
    was_blocked = adder.is_alive()
    for end in (reader, writer):
        os.close(end)
    actor.join()
    assert (was_blocked, actor.exitcode, stored(replay)) == (False, -signal.SIGKILL, [1, 2])


@pytest.mark.parametrize(("chunk", "batch_size", "ratio"), [(1, 64, 8), (50, 1, 0.5), (30, 200, 2)])
def test_actor_and_learner_keep_the_ratio_whatever_their_sizes(chunk, batch_size, ratio):
    replay = bw.ReplayBuffer(300, shared=True, samples_per_insert=ratio, min_size=10)
    sampled, total = FORK.RawValue("q"), 300

    def act():
        for added in range(0, total, chunk):
            replay.extend(numbers(*range(added, added + chunk)))
            assert (added - 10) * ratio <= sampled.value + max(10 * ratio, 2 * batch_size)

    actor = FORK.Process(target=act)
    actor.start()
    while sampled.value <= (total - 10) * ratio:
        sampled.value += batch_size
        replay.sample(batch_size)
        assert sampled.value - batch_size <= (len(replay) - 10) * ratio
    actor.join()
    assert actor.exitcode == 0


def test_a_wait_times_out_and_changes_nothing_and_then_the_other_side_can_go_on():
    replay, twin = bw.ReplayBuffer(20, samples_per_insert=2, timeout=0.01, min_size=2), bw.ReplayBuffer(20)
    with pytest.raises(TimeoutError, match=r"samples_per_insert=2.*0\.01 s \(timeout\) for more steps"):
        replay.sample(1)
    for buffer in (replay, twin):
        buffer.extend(numbers(1, 2, 3, 4, 5))
    for write in (replay.add, replay.extend):
        with pytest.raises(TimeoutError, match=r"for more samples.*min_size"):
            write(numbers(6))
    assert_same(replay.sample(7), twin.sample(7))
    with pytest.raises(TimeoutError, match="for more steps"):
        replay.sample(1)
    for buffer in (replay, twin):
        buffer.add(numbers(6))
    assert_same(replay.sample(7), twin.sample(7))


def step_that_ends(ends):
    return {"next": {"done": torch.tensor([[ends]])}}


@pytest.mark.parametrize("options", [{"length": 30, "cross_episodes": True}, {"length": "episode"}], ids=str)
def test_actors_go_on_past_their_lead_while_the_learner_waits_for_its_first_sequence(options):
    replay = bw.ReplayBuffer(100, samples_per_insert=4)
    actor = threading.Thread(target=lambda: [replay.add(step_that_ends(t == 29)) for t in range(30)], daemon=True)
    actor.start()
    assert replay.sample(1, **options).shape == (1, 30)
    actor.join()
    for _ in range(3):  # What the actor ran ahead is still owed: 29 * 4 samples.
        replay.sample(1, **options)
    assert replay.state_dict()["rate_limit"]["sampled"] == 120


def test_a_limited_buffer_waits_only_for_sequences_that_can_come():
    replay = bw.ReplayBuffer(4, samples_per_insert=4, timeout=0, min_size=4)
    for t in range(5):
        replay.add(step_that_ends(t == 2))  # The episode's first step is overwritten.
    with pytest.raises(TimeoutError, match="a whole episode"):
        replay.sample(1, "episode")
    with pytest.raises(bw.PlanError, match="raise the capacity"):
        replay.sample(1, 5, cross_episodes=True)


def test_a_saved_rate_limit_goes_on_where_it_was_and_a_new_one_starts_even():
    def write(path):
        replay = bw.ReplayBuffer(20, shared=True, samples_per_insert=2, timeout=0)
        replay.extend(numbers(1, 2, 3, 4))
        replay.sample(3)
        replay.save(path)

    def samples_left(replay):
        for count in range(100):
            try:
                replay.sample(1)
            except TimeoutError:
                return count
        return None

    loaded = bw.ReplayBuffer.load(pinned_file("replay-1-shared.zip", write))
    other = bw.ReplayBuffer(20, samples_per_insert=5, timeout=0)
    other.load_state_dict(loaded.state_dict())
    assert (samples_left(loaded), samples_left(other)) == (4, 1)
    in_a_fork(lambda: loaded.add(numbers(5)))
    assert stored(loaded) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("option", [{"samples_per_insert": 0}, {"samples_per_insert": -1}, {"timeout": None}], ids=str)
def test_a_bad_rate_limit_is_refused_by_name(option):
    with pytest.raises(bw.PlanError, match=f"^{next(iter(option))} must be"):
        bw.ReplayBuffer(8, **{"samples_per_insert": 1, **option})
