import ctypes
import dataclasses
import mmap
import os
import resource
import sys
import time

import numpy as np
import psutil
import pyarrow as pa
import pytest

import batchwire as bw
from batchwire.data.dataset import source_of
from batchwire.data.store.manifest import MANIFEST, Manifest, Part
from tests.helpers import flat, numbers, pack, rows_of

linux = pytest.mark.skipif(sys.platform != "linux", reason="looks at Linux's page cache")


def replace_parts(folder, parts):
    (folder / MANIFEST).write_bytes(dataclasses.replace(Manifest.read(folder), parts=parts).to_bytes())


def test_5000_parts_open_with_1024_descriptors_and_outlive_an_overwrite(tmp_path):
    pack(tmp_path, numbers(1))
    parts = []
    for number in range(5000):  # Not by the writer, which would sync each.
        path, block = tmp_path / f"part-{number:05}-0.arrow", pa.record_batch({"row": [2 * number, 2 * number + 1]})
        with pa.ipc.new_file(str(path), block.schema) as file:
            file.write_batch(block)
        parts.append(Part(path.name, 2, path.stat().st_size, f"{number:064x}"))
    replace_parts(tmp_path, parts)

    limits, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        loaders = [bw.Loader(ds, 100, shuffle) for ds in [bw.open(tmp_path)] for shuffle in (True, "quasi")]
        assert psutil.Process().num_fds() <= descriptors
        pack(tmp_path, numbers(3), mode="overwrite")
        assert not any((tmp_path / part.file).exists() for part in parts)
        for loader in loaders:
            assert sorted(flat(rows_of(loader))) == list(range(10_000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class Sparse:
    """A file that leaves a hole for a huge buffer, which is zeros but for its end."""

    closed = False

    def __init__(self, file):
        self._file = file

    def write(self, data):
        hole = len(data) - 4096 if len(data) > 1 << 30 else 0
        self._file.seek(hole, os.SEEK_CUR)
        self._file.write(memoryview(data)[hole:])


def huge_part(folder, block):
    path = folder / "part-00000-0.arrow"
    with path.open("wb") as file, pa.ipc.new_file(Sparse(file), block.schema) as writer:
        writer.write_batch(block)
    replace_parts(folder, [Part(path.name, len(block), path.stat().st_size, "0" * 64)])
    return bw.open(folder)


def zeros_ending_in(size, end):
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory[-len(end) :] = end
    return pa.py_buffer(memory)


@pytest.mark.parametrize("shuffle", [False, "quasi"])
def test_values_past_4_gib_are_read(tmp_path, shuffle):
    far = 2**32 + 4096

    def last_rows(ds, key, count):
        indices = range(len(ds) - count, len(ds))
        (batch,) = bw.Loader(ds, count, shuffle, indices=indices, return_index=True, window_bytes=1 << 33)
        return [batch[key][at] for at in batch["index"].argsort().tolist()]

    pack(tmp_path / "text", [{"text": ""}])
    offsets = pa.py_buffer(np.array([0, far - 10, far - 6, far]))
    texts = pa.Array.from_buffers(pa.large_string(), 3, [None, offsets, zeros_ending_in(far, b"past4 GiB!")])
    assert last_rows(huge_part(tmp_path / "text", pa.record_batch({"text": texts})), "text", 2) == ["past", "4 GiB!"]

    pack(tmp_path / "rows", [{"x": np.int64(0)}])
    column = pa.Array.from_buffers(pa.int64(), far // 8, [None, zeros_ending_in(far, np.arange(1, 4).tobytes())])
    assert last_rows(huge_part(tmp_path / "rows", pa.record_batch({"x": column})), "x", 4) == [0, 1, 2, 3]


@pytest.fixture
def cold(tmp_path):
    """12 MB of images, text and arrays, of which nothing is cached."""
    rng = np.random.default_rng(0)
    samples = (
        {"image": rng.integers(0, 256, (30 + row % 5, 64, 3), np.uint8), "in": {"text": "t" * 3000, "x": np.ones(400)}}
        for row in range(1000)
    )
    pack(tmp_path, samples, {"image": bw.fields.Image()}, part_size=5 << 20)
    for path in tmp_path.glob("part-*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached(tmp_path) > 1 << 20:
        pytest.skip("this file system keeps files in memory")
    return tmp_path


def cached(folder):
    total = 0
    for path in folder.glob("part-*"):
        with pa.memory_map(str(path)) as file:
            mapping = file.read_buffer(1).parent
        pages = np.zeros(-(-mapping.size // mmap.PAGESIZE), np.uint8)
        assert not ctypes.CDLL(None).mincore(
            ctypes.c_void_p(mapping.address), ctypes.c_size_t(mapping.size), pages.ctypes
        )
        total += np.count_nonzero(pages & 1) * mmap.PAGESIZE
    return total


def resident(folder):
    return sum(region.rss for region in psutil.Process().memory_maps() if region.path.startswith(str(folder)))


@linux
@pytest.mark.parametrize(("keys", "row_bytes"), [(None, 12_344), ([("in", "x")], 3200), ([("in", "text")], 3000)])
def test_opening_reads_only_headers_and_a_hint_fetches_just_its_rows_and_keys(cold, keys, row_bytes):
    source, slack = source_of(bw.open(cold)), 64 * mmap.PAGESIZE
    assert (headers := cached(cold)) < slack
    source.read_ahead.will_read(np.array([[100, 150], [350, 500]]), keys or source.specs)
    deadline = time.monotonic() + 30
    while cached(cold) < 200 * row_bytes and time.monotonic() < deadline:
        time.sleep(0.01)
    assert cached(cold) >= 200 * row_bytes
    for row in [*range(100, 150), *range(350, 500)]:  # Touching a page that was left out would read far around it.
        source.read_one(row, keys or source.specs)
    assert cached(cold) < headers + 200 * row_bytes + slack


@linux
def test_a_quasi_epoch_leaves_nothing_resident_where_a_full_shuffle_leaves_all(cold):
    ds = bw.open(cold)
    stages = [bw.stages.CenterCrop(30)]
    list(bw.Loader(ds, 50, "quasi", stages=stages, window_bytes=2 << 20))
    assert resident(cold) == 0
    list(bw.Loader(ds, 50, True, stages=stages))
    assert resident(cold) > 10e6
