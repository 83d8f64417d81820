import contextlib
import ctypes
import errno
import gc
import mmap
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

import batchwire as bw
from batchwire.data.dataset import source_of
from batchwire.data.remote import download
from batchwire.data.remote.cache import Cache
from batchwire.fields.table import layout_of
from tests.helpers import pack
from tests.remote.store import (
    FORK,
    PART_ROWS,
    ROW_BYTES,
    checked_rows,
    children,
    downloads_have_ended,
    eventually,
    table,
)

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="looks at /proc")


def descriptors():
    """Of every kind: psutil's `open_files` leaves out sockets, pipes and deleted files."""
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            yield link.name, link.readlink()


def mapped(store):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line[line.index("/") :]) for line in lines if str(store.cache) in line}


def watch_disk(store):
    """A list of the parts on disk at each request, counting those that were removed but are still mapped."""

    def count(file, start, data):
        names = [path.name for path in (*(store.cache / "parts-1").iterdir(), *mapped(store))]
        counts.append(len({name[:64] for name in names} - {"lock"}))
        return data

    counts, store.on_get = [], count
    return counts


def test_ranks_download_each_part_once_between_them(store):
    def rank(index):
        loader = bw.Loader(store.open(), 4, shuffle=True, shard=(index, 4))
        return lambda: results.put(checked_rows(loader))

    store.fill(8).on_get = lambda file, start, data: time.sleep(0.05) or data
    results = FORK.SimpleQueue()
    list(bw.Loader(store.folder, 4, shuffle=True))  # Compiles once for all.
    with children(*map(rank, range(4))):
        pass
    assert sorted(row for _ in range(4) for row in results.get()) == list(range(8 * PART_ROWS))
    assert sorted(store.downloads()) == list(range(8))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shuffle", [False, "quasi"])
def test_data_larger_than_the_cache_streams_within_the_limit(store, shuffle):
    counts, size = watch_disk(store.fill(20)), store.parts[0].bytes
    loader = bw.Loader(store.open(room=7), 2, shuffle, window_bytes=4 * size, num_workers=0)
    rows = checked_rows(loader)
    assert sorted(rows) == list(range(20 * PART_ROWS))
    assert (rows == sorted(rows)) == (not shuffle)
    assert sorted(store.downloads()) == list(range(20))
    assert max(counts) == 7


def test_ranks_in_quasi_order_download_little_more_than_their_share(store):
    store.fill(21)
    rows = []
    for rank in range(4):
        store.log.write_text("")
        store.cache = store.cache.with_name(f"node-{rank}")
        loader = bw.Loader(store.open(room=8), 4, "quasi", window_bytes=4 * store.parts[0].bytes, shard=(rank, 4))
        rows += checked_rows(loader)
        assert len(store.downloads()) <= 7
    assert sorted(rows) == list(range(21 * PART_ROWS))


@pytest.mark.filterwarnings("ignore:.*over its limit")
def test_a_full_shuffle_of_more_than_the_cache_warns_and_stays_bounded(store):
    counts = watch_disk(store.fill(12))
    with pytest.warns(UserWarning, match='shuffle="quasi"'):
        rows = checked_rows(bw.Loader(store.open(room=3), 64, shuffle=True, num_workers=0))
    assert rows == checked_rows(bw.Loader(store.folder, 64, shuffle=True))
    assert max(counts) == 3


def test_datasets_that_fit_only_one_at_a_time_stay_bounded_when_joined(store):
    urls, counts = [f"{store.url}/{index}" for index in range(4)], watch_disk(store)
    for index in range(4):
        pack(store.folder / str(index), table(4 * PART_ROWS, 4 * PART_ROWS * index), part_size=PART_ROWS * ROW_BYTES)
    limit = 13 * next(store.folder.glob("0/*.arrow")).stat().st_size
    data = bw.open(urls, storage_options=store.options, cache_dir=store.cache, cache_limit=limit)
    with pytest.warns(UserWarning, match='shuffle="quasi"'):
        assert sorted(checked_rows(bw.Loader(data, 64, shuffle=True, num_workers=0))) == list(range(16 * PART_ROWS))
    assert max(counts) == 13


def test_ranks_finish_with_a_limit_below_one_part(store):
    def rank(index):
        def work():
            with pytest.warns(UserWarning, match="over its limit"):
                rows = checked_rows(bw.Loader(data, 4, "quasi", window_bytes=1, shard=(index, 2), num_workers=1))
            results.put(rows)

        return work

    data, results = store.fill(10).open(room=0.5), FORK.SimpleQueue()
    bw.Loader(store.folder, 4, "quasi").peek()
    with children(rank(0), rank(1)):
        pass
    assert sorted(results.get() + results.get()) == list(range(10 * PART_ROWS))
    assert len(store.cached()) <= 2


def test_a_part_stays_while_another_process_reads_it(store):
    source = source_of(store.fill(6).open(room=2))
    refs = source.read(np.arange(3), [("row",)])["row",]
    spec = source.specs["row",]
    del source
    with children(lambda: [store.open(room=2)[row] for row in range(PART_ROWS, 6 * PART_ROWS, PART_ROWS)]):
        pass
    assert store.cached(f"{store.parts[0].sha256}*")
    assert len(store.cached()) == 2
    assert layout_of(spec).gather(refs).tolist() == [0, 1, 2]
    del refs
    with children(lambda: store.open(room=2)[PART_ROWS]):
        pass
    assert not store.cached(f"{store.parts[0].sha256}*")


def test_the_part_unused_for_longest_goes_first(store):
    store.fill(4)
    for part in (0, 1, 2, 0, 3, 0, 2, 1):
        store.open(room=3)[part * PART_ROWS]
        time.sleep(0.02)
    assert store.downloads() == [0, 1, 2, 3, 1]


@pytest.mark.parametrize("part", [0, 1], ids=["same part", "other part"])
def test_a_killed_download_leaves_nothing_that_is_trusted_or_kept(store, monkeypatch, part):
    def die_halfway():
        store.on_get = lambda file, start, data: os.kill(os.getpid(), signal.SIGKILL) if start else data
        store.open()[0]

    monkeypatch.setattr(download, "PIECE_BYTES", 10_000)
    store.fill(2)
    with children(die_halfway, exit_code=-signal.SIGKILL):
        pass
    assert (len(store.cached("*.draft")), store.cached()) == (1, [])
    assert checked_rows([store.open()[[part * PART_ROWS + 15]]]) == [part * PART_ROWS + 15]
    assert not store.cached("*.draft")


def test_a_waiting_rank_takes_over_from_one_that_is_killed(store):
    def hang():
        store.on_get = lambda *_: time.sleep(100)
        store.open()[0]

    store.fill(1)
    with children(hang, exit_code=-signal.SIGKILL) as [child]:
        eventually(store.downloads)
        threading.Timer(0.2, child.kill).start()
        assert checked_rows([store.open()[:]]) == list(range(PART_ROWS))
    assert store.downloads() == [0, 0]


def test_a_truncated_or_deleted_copy_is_downloaded_again(store):
    store.fill(2).open()[:]
    short, gone = store.cached()
    os.truncate(short, 100)
    gone.unlink()
    assert checked_rows([store.open()[:]]) == list(range(2 * PART_ROWS))


def test_other_files_in_the_cache_folder_are_left_alone(store):
    store.fill(4).open()[0]
    [own] = store.cached()
    others = [store.cache / own.name, own.with_name("notes.part"), own.with_name(f"{own.stem}.mine.draft")]
    for path in others:
        path.write_bytes(bytes(100_000))
    for part in (1, 2, 3, 0):
        store.open(room=1)[part * PART_ROWS]
    assert [path.stat().st_size for path in others] == [100_000] * 3


def test_a_full_disk_names_the_cache(store, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    data = store.fill(1).open()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"{store.cache}.*No space left.*cache_limit="):
        data[0]
    assert not store.cached("*.draft") + store.cached()


def test_a_child_forked_during_a_download_neither_hangs_nor_disturbs_it(store):
    parent, forked = os.getpid(), threading.Event()

    def parent_is_slow(file, start, data):
        if os.getpid() == parent and file != store.parts[0].file:
            forked.wait(100)
        return data

    def read_all():
        assert checked_rows(bw.Loader(data, 8)) == list(range(4 * PART_ROWS))

    data = store.fill(4).open()
    store.on_get = parent_is_slow
    batches = iter(bw.Loader(data, 1, num_workers=0))
    first = next(batches)
    eventually(lambda: len(store.downloads()) == 4)
    with children(read_all):
        forked.set()
        assert checked_rows([first, *batches]) == list(range(4 * PART_ROWS))
    assert sorted(store.downloads()) == list(range(4))


def test_loops_and_datasets_leave_no_threads_descriptors_or_mappings(store):
    def held():
        """Not counts, since what earlier tests left open may close at any moment."""
        eventually(downloads_have_ended)
        gc.collect()
        return set(threading.enumerate()), set(descriptors()), mapped(store)

    def gained():
        return [len(now - then) for now, then in zip(held(), before, strict=True)]

    store.fill(40)
    before = held()
    for shuffle in (False, True, "quasi") * 3:
        next(iter(bw.Loader(store.open(), 4, shuffle)))
    batches = iter(bw.Loader(store.open(), 320, shuffle=True, num_workers=0))
    next(batches)
    assert gained()[1:] == [1, 40]
    del batches
    assert gained() == [0, 0, 0]


def test_a_cached_part_is_in_memory_before_it_is_read(store):
    def in_memory():
        pages = (ctypes.c_ubyte * -(-mapping.size // mmap.PAGESIZE))()
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(mapping.address), ctypes.c_size_t(mapping.size), pages) == 0
        return [bool(page & 1) for page in pages]

    store.fill(1).open()[0]
    with store.cached()[0].open("rb") as file, pa.memory_map(file.name) as mapped:
        mapping = mapped.read_buffer()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if any(in_memory()):
        pytest.skip("this file system keeps its files in memory")
    source, spans = source_of(store.open()), np.array([[0, PART_ROWS]])
    source.read_ahead.will_read(spans, [])
    eventually(lambda: all(in_memory()))
    source.read_ahead.done_with(spans, [])


def test_room_is_counted_right_while_another_download_ends(store, monkeypatch):
    def first_is_slow(file, start, data):
        if file == store.parts[0].file:
            counted.wait(100)
        return data

    def entries_and_then_the_first_ends(cache):
        found = entries(cache)
        counted.set()
        slow.join(0.3)
        return found

    store.fill(3).open()[2 * PART_ROWS]
    store.on_get, counted, entries = first_is_slow, threading.Event(), Cache._entries
    slow = threading.Thread(target=store.open(room=2).__getitem__, args=[0])
    slow.start()
    eventually(lambda: 0 in store.downloads())
    monkeypatch.setattr(Cache, "_entries", entries_and_then_the_first_ends)
    store.open(room=2)[PART_ROWS]
    slow.join()
    assert len(store.cached()) == 2
