import gc
import threading
import weakref

import pytest

from batchwire import threads
from batchwire.threads import ordered_map
from tests.helpers import python


def loop(function, tasks):
    with ordered_map(function, tasks, workers=2, ahead=2) as results:
        yield from results


def test_results_come_in_order_and_an_error_in_its_place():
    results = loop(lambda task: 6 // task, [3, 2, 1, 0, 6])
    assert [next(results) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_the_collector_may_end_a_loop_whose_workers_need_a_lock_that_this_thread_has(monkeypatch):
    def work(task):
        workers.add(threading.current_thread())
        if task:
            blocked.set()
            with lock:
                pass

    monkeypatch.setattr(threads, "PATIENCE", 0.05)
    lock, blocked, workers = threading.Lock(), threading.Event(), set()
    with lock:
        cycle = [loop(work, range(5))]
        cycle.append(cycle)
        next(cycle[0])
        assert blocked.wait(60)
        del cycle
        gc.collect()
    for worker in list(workers):
        worker.join(60)
        assert not worker.is_alive()


def test_a_task_that_failed_is_freed_without_the_collector():
    def fail(task):
        raise KeyError

    task = threading.Event()
    freed, results = weakref.ref(task), loop(fail, iter([task]))
    del task
    gc.disable()
    try:
        with pytest.raises(KeyError):
            next(results)
        assert freed() is None
    finally:
        gc.enable()


EXITS = """
import atexit, threading, time

@atexit.register
def afterwards():
    try:
        list(results)
    except RuntimeError as error:
        print(error)

from batchwire.threads import ordered_map

def work(task):
    if task == 1:
        begun.set()
        time.sleep(0.3)
        print("finished")

begun, block = threading.Event(), ordered_map(work, range(9), 1, 2)
results = block.__enter__()
next(results)
begun.wait()
"""


def test_exit_waits_for_the_task_under_way_and_then_the_loop_fails_rather_than_hangs():
    assert python("-c", EXITS).splitlines() == [
        "finished",
        "the loop's threads have ended, since the process is exiting",
    ]
