"""A buffer is never half shared: another process has a whole copy, or is told that it has not."""

import copy
import multiprocessing
import threading
import traceback
import warnings

import pytest
import torch
import torch.multiprocessing
from tensordict import TensorDict

import batchwire as bw
from tests.buffers.model import STACK, World, assert_same, assert_same_state
from tests.helpers import python

FORK = multiprocessing.get_context("fork")
WRITES = {
    "add": lambda replay: replay.add(World(2, seed=1).step()),
    "extend": lambda replay: replay.extend(World(2, seed=1).run(3)),
    "extend by a dataset": lambda replay: replay.extend(bw.open(World(1, seed=1).run(4)[0])),
    "cut": lambda replay: replay.cut(),
    "update_priority": lambda replay: replay.update_priority([0], [5.0]),
    "load_state_dict": lambda replay: replay.load_state_dict(filled().state_dict()),
}
READS = {
    "sample": lambda replay, rows, folder: replay.sample(8),
    "transitions": lambda replay, rows, folder: rows[:],
    "state_dict": lambda replay, rows, folder: replay.state_dict(),
    "save": lambda replay, rows, folder: replay.save(folder),
}


def filled(path=None):
    replay = bw.ReplayBuffer(10, 2, n_step=2, priority=bw.Prioritized(), frame_stack=STACK, path=path)
    replay.extend(World(2).run(5))
    return replay


def in_a_fork(check, meanwhile=lambda: None):
    """Runs `meanwhile` here after the fork, and then `check` in the child."""
    ours, theirs = FORK.Pipe()

    def child():
        theirs.recv()
        try:
            torch.set_num_threads(1)  # A forked child has none of OpenMP's threads.
            warnings.simplefilter("error")
            check()
            theirs.send(None)
        except BaseException:
            theirs.send(traceback.format_exc())

    process = FORK.Process(target=child)
    process.start()
    try:
        meanwhile()
        ours.send(None)
        assert ours.poll(120), "the child hangs"
        failure = ours.recv()
        assert failure is None, failure
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_forked_child_cannot_change_a_mapped_buffer_but_can_change_its_deep_copy(write, tmp_path):
    replay, expected = filled(tmp_path), filled(tmp_path)
    write(expected)

    def check():
        for _ in range(2):
            with pytest.raises(bw.PlanError, match=r"forked process .* path=.*copy\.deepcopy"):
                write(replay)
        for private in (copy.deepcopy(replay), filled(tmp_path)):
            write(private)
            assert_same_state(private, expected)

    in_a_fork(check)
    assert_same_state(replay, filled(tmp_path))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_forked_child_that_changes_its_copy_is_warned_once(write):
    replay, expected = filled(), filled()
    write(expected)

    def check():
        write(copy.deepcopy(replay))
        with pytest.warns(UserWarning, match="forked.*no other process sees") as caught:
            write(replay)
        assert [warning.filename for warning in caught] == [__file__]
        assert_same_state(replay, expected)
        for another in WRITES.values():
            another(replay)

    in_a_fork(check)
    assert_same_state(replay, filled())
    with warnings.catch_warnings(action="error"):
        write(replay)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_buffer_that_was_empty_at_the_fork_is_a_private_copy(mapped, tmp_path):
    replay, steps = bw.ReplayBuffer(10, 2, path=tmp_path if mapped else None), World(2).run(4)

    def check():
        with pytest.warns(UserWarning, match="forked"):
            replay.add(steps[:, 0])
        replay.extend(steps[:, 1:])
        assert_same(replay.transitions()[:].exclude("trajectory_end"), steps.reshape(-1))

    in_a_fork(check, meanwhile=lambda: WRITES["add"](replay))
    assert len(replay) == 2


@pytest.mark.parametrize("mapped", [False, True])
def test_a_forked_child_reads_what_the_buffer_held_at_the_fork(mapped, tmp_path):
    replay, twin = filled(tmp_path if mapped else None), filled()
    expected = twin.sample(8), twin.transitions()[:]

    def check():
        assert_same(replay.sample(8), expected[0])
        assert_same(replay.transitions()[:], expected[1])

    in_a_fork(check, meanwhile=lambda: replay.sample(3) if mapped else WRITES["extend"](replay))


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_forked_child_cannot_read_mapped_rows_that_its_parent_has_added_to(read, tmp_path):
    replay = filled(tmp_path)
    rows = replay.transitions()

    def check():
        with pytest.raises(bw.PlanError, match="has since added to the buffer"):
            read(replay, rows, tmp_path)

    in_a_fork(check, meanwhile=lambda: WRITES["add"](replay))
    assert not list(tmp_path.iterdir())


def test_a_fork_while_another_thread_is_in_the_buffer_does_not_hang_the_child():
    replay, inside, leave = filled(), threading.Event(), threading.Event()
    rows, expected = replay.transitions(), filled().sample(8)

    class Waiting:
        __getitem__ = None

        def __len__(self):
            inside.set()
            leave.wait()
            return 0

    def check():
        assert_same(replay.sample(8), expected)
        assert len(rows[:]) == 10

    thread = threading.Thread(target=replay.extend, args=[Waiting()])
    thread.start()
    inside.wait()
    in_a_fork(check, meanwhile=leave.set)
    thread.join()


class Subclass(bw.ReplayBuffer):
    pass


def step_of(value):
    return TensorDict({"x": torch.tensor([value])}, [1])


def spawned(rank, replays, rollout, parent_has_added):
    warnings.simplefilter("error")
    for replay in replays:
        replay.add(step_of(2))
        assert replay.transitions()[:]["x"].tolist() == [1, 2]
    parent_has_added.wait()
    rollout.add(step_of(2))
    assert rollout.data["x"].tolist() == [[1, 2]]


def spawn(folder):
    replays = [bw.ReplayBuffer(2), bw.ReplayBuffer(2, priority=bw.Prioritized(), path=folder), Subclass(2)]
    rollout, added = bw.RolloutBuffer(2), torch.multiprocessing.get_context("spawn").Event()
    for buffer in (*replays, rollout):
        buffer.add(step_of(1))
    child = torch.multiprocessing.spawn(spawned, (replays, rollout, added), join=False)
    for buffer in (*replays, rollout):
        buffer.add(step_of(3))
    added.set()
    child.join()
    assert [replay.transitions()[:]["x"].tolist() for replay in replays] == [[1, 3]] * 3
    assert rollout.data["x"].tolist() == [[1, 3]]


@pytest.mark.slow
def test_a_spawned_process_gets_whole_copies_of_filled_buffers(tmp_path):
    python("-c", f"from tests.buffers.test_processes import spawn; spawn({str(tmp_path)!r})")


def test_an_index_counts_steps_so_any_buffer_that_has_added_as_many_takes_it(tmp_path):
    """That lets an index outlive a save. It is also why the manual says that another buffer's is not always refused."""
    replay, shorter = filled(), bw.ReplayBuffer(10, 2, priority=bw.Prioritized())
    shorter.add(World(2).step())
    index = replay.sample(50)["index"].max()[None]
    replay.save(tmp_path)
    loaded = bw.ReplayBuffer.load(tmp_path)
    loaded.update_priority(index, [1e30])
    assert (loaded.sample(20)["index"] == index).all()
    with pytest.raises(bw.SchemaError, match="not from a sample of this buffer"):
        shorter.update_priority(index, [1.0])
