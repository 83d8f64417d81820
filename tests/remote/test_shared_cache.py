"""A cache folder that nodes share, on a file system whose locks hold on one node only."""

import fcntl
import os
import socket
import time

import pytest

from batchwire.data.remote import reader
from tests.remote.store import PART_ROWS, checked_rows, children


def on_another_node(work, name="another-node"):
    """In a process that sees none of our locks."""

    def run():
        socket.gethostname, fcntl.lockf = lambda: name, lambda *_: None
        work()

    with children(run):
        pass


def during_our_download(store, action):
    def on_get(file, start, data):
        store.on_get = lambda file, start, data: data
        action()
        return data

    store.on_get = on_get


@pytest.fixture
def store(store):
    store.fill(3).open()[2 * PART_ROWS]  # Compiles once for all.
    store.cached()[0].unlink()
    store.log.write_text("")
    return store


@pytest.mark.parametrize("part", [0, 1], ids=["same part", "other part"])
def test_another_node_leaves_our_draft_alone(store, part):
    def another_node_reads():
        drafts.append(store.cached("*.draft"))
        on_another_node(lambda: checked_rows([store.open()[[part * PART_ROWS]]]))
        drafts.append(store.cached("*.draft"))

    drafts = []
    during_our_download(store, another_node_reads)
    assert checked_rows([store.open()[:PART_ROWS]]) == list(range(PART_ROWS))
    assert len(drafts[0]) == 1
    assert drafts[1] == drafts[0]
    assert (store.downloads(), store.cached("*.draft")) == ([0, part], [])


def test_a_part_that_another_node_finished_first_is_not_replaced_under_it(store):
    def another_node_reads():
        on_another_node(lambda: store.open()[0])
        theirs.append(store.cached()[0].stat())

    theirs = []
    during_our_download(store, another_node_reads)
    store.open()[0]
    assert os.path.samestat(store.cached()[0].stat(), theirs[0])


def test_the_draft_of_a_node_that_died_is_removed_after_a_day(store):
    def die():
        store.on_get = lambda *_: os._exit(0)
        store.open()[0]

    on_another_node(die)
    [draft] = store.cached("*.draft")
    for part, hours, left in [(1, 23, [draft]), (2, 25, [])]:
        os.utime(draft, (time.time() - hours * 3600,) * 2)
        store.open()[part * PART_ROWS]
        assert store.cached("*.draft") == left


def test_a_draft_that_is_removed_anyway_is_downloaded_again(store):
    during_our_download(store, lambda: store.cached("*.draft")[0].unlink())
    assert checked_rows([store.open()[:PART_ROWS]]) == list(range(PART_ROWS))
    assert store.downloads() == [0, 0]


def test_a_part_that_another_node_evicts_before_it_is_mapped_is_downloaded_again(store, monkeypatch):
    def evict_and_open(*arguments):
        monkeypatch.setattr(reader, "open_part", open_part)
        on_another_node(lambda: store.open(room=1)[PART_ROWS])
        return open_part(*arguments)

    open_part = reader.open_part
    monkeypatch.setattr(reader, "open_part", evict_and_open)
    assert checked_rows([store.open()[:PART_ROWS]]) == list(range(PART_ROWS))
    assert store.downloads() == [0, 1, 0]
