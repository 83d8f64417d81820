import ctypes
import gc
import itertools
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from tests.helpers import flat, pack, python, rows_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ROWS = 200
SHUFFLES = (True, "quasi")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    pack(folder, TensorDict({"row": torch.arange(ROWS), "x": torch.rand(ROWS, 2048)}, [ROWS]), part_size=1 << 20)
    return folder


def make(folder, shuffle):
    return bw.Loader(folder, 16, shuffle, num_workers=2, window_bytes=1 << 20)


def assert_flat(action, times):
    """Memory may grow by the allocator's slack. One leaked batch is 128 KiB or more."""

    def usage():
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        memory, parts = psutil.Process().memory_info(), Path("/proc/self/maps").read_text().count(".arrow")
        return threading.active_count(), psutil.Process().num_fds(), parts, memory.rss - memory.shared

    for turn in range(10):
        action(turn)
    before = usage()
    for turn in range(times):
        action(turn)
    after = usage()
    assert all(now <= then for now, then in zip(after[:3], before[:3], strict=True)), (before, after)
    assert after[3] - before[3] < (4 << 20) + 4096 * times


def test_1000_breaks_leave_nothing(folder):
    loaders = [make(folder, shuffle) for shuffle in SHUFFLES]
    assert_flat(lambda turn: list(itertools.islice(loaders[turn % 2], 1)), 1000)


def test_loaders_dropped_in_the_middle_of_a_loop_leave_nothing(folder):
    def drop(turn):
        cycle = [iter(make(folder, SHUFFLES[turn % 2]))]
        next(cycle[0])
        if turn % 10 < 2:
            cycle.append(cycle)  # The garbage collector ends this one, in any thread.

    assert_flat(drop, 100)


def test_two_loaders_at_once_each_give_their_epoch_and_leave_nothing(folder):
    dataset = bw.open(folder)
    loaders = [make(dataset, shuffle) for shuffle in SHUFFLES]

    def both(_):
        for batches in zip(*zip(*loaders, strict=True), strict=True):
            assert sorted(flat(rows_of(batches))) == list(range(ROWS))

    assert_flat(both, 30)


class Interrupting:
    """Presses Ctrl-C once the loop has had its first batch, and waits for the second."""

    def __init__(self):
        self.armed, self.waiting = False, threading.Event()

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        if row == 32 and self.armed:
            self.armed = False
            self.waiting.wait(10)
            time.sleep(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.01)
        return {"row": row, "x": torch.zeros(8192)}


def test_ctrl_c_leaves_nothing_and_a_state_that_resumes():
    dataset = Interrupting()
    loader = bw.Loader(dataset, 32, num_workers=2, indices=range(64))

    def loop(seen):
        for batch in loader:
            seen += batch["row"].tolist()
            dataset.waiting.set()

    def interrupt(_):
        dataset.armed, dataset.waiting, seen = True, threading.Event(), []
        with pytest.raises(KeyboardInterrupt):
            loop(seen)
        loader.load_state_dict(loader.state_dict())
        loop(seen)
        assert seen == list(range(64))

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
    try:
        assert_flat(interrupt, 20)
    finally:
        signal.signal(signal.SIGINT, handler)


FORKS = """
import os, signal, sys, threading, psutil, batchwire as bw
loader = bw.Loader(sys.argv[1], 16, "quasi", num_workers=2, window_bytes=1 << 20)
loop, dropped = iter(loader), iter(loader)
rows = next(loop)["row"].tolist()
next(dropped)
descriptors = psutil.Process().num_fds()
for _ in range(3):
    if not os.fork():
        signal.alarm(100)
        del dropped
        try:
            next(loop)
        except bw.PlanError as error:
            print("before a fork" in str(error), sum(map(len, loader)), threading.active_count(), flush=True)
        os._exit(0)
    os.wait()
    rows += next(loop)["row"].tolist()
rows += [row for batch in loop for row in batch["row"].tolist()]
print(sorted(rows) == list(range(len(loader.dataset))), psutil.Process().num_fds() - descriptors)
"""


def test_a_forked_child_is_refused_its_parents_loop_but_may_start_its_own(folder):
    assert python("-c", FORKS, folder).splitlines() == [f"True {ROWS} 1"] * 3 + ["True 0"]
