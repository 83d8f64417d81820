"""A store with faults to order: a local folder, served as `faulty://`, which logs each download."""

import contextlib
import multiprocessing
import threading
import time
from pathlib import Path

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from tensordict import TensorDict

import batchwire as bw
from batchwire.data.store.manifest import Manifest
from tests.helpers import pack

PART_ROWS, ROW_BYTES = 16, 1024
FORK = multiprocessing.get_context("fork")


class FaultyFileSystem(LocalFileSystem):
    protocol = "faulty"
    cachable = False

    def __init__(self, store, **_):
        super().__init__()
        self._store = store

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + str(path).split("://")[-1].partition("/")[2] if "://" in str(path) else str(path)

    def cat_file(self, path, start=None, end=None):
        data = super().cat_file(path, start=start, end=end)
        if not path.endswith(".arrow"):
            return data
        with self._store.log.open("a") as log:
            log.write(f"{Path(path).name} {start}\n")
        return self._store.on_get(Path(path).name, start, data)

    def put_file(self, local, path):
        self._store.on_put(Path(path).name)
        super().put_file(local, path)


fsspec.register_implementation("faulty", FaultyFileSystem, clobber=True)


class Store:
    """`on_get(file, start, data)` returns what a request for a part gets, and `on_put(file)` may refuse one."""

    def __init__(self, root):
        self.folder, self.cache, self.log = root / "store", root / "cache", root / "log"
        self.url, self.options = f"faulty://{self.folder}", {"store": self}
        self.on_get, self.on_put = _unchanged, str
        self.log.touch()

    def fill(self, parts):
        pack(self.folder, table(parts * PART_ROWS), part_size=PART_ROWS * ROW_BYTES)
        self.parts = Manifest.read(self.folder).parts
        assert len(self.parts) == parts
        return self

    def open(self, room=None):
        """With a cache for `room` parts."""
        limit = room and int(room * self.parts[0].bytes)
        return bw.open(self.url, storage_options=self.options, cache_dir=self.cache, cache_limit=limit)

    def downloads(self):
        """The numbers of the parts whose first bytes were asked for."""
        requests = (line.split() for line in self.log.read_text().splitlines())
        return [int(file.split("-")[1]) for file, start in requests if start == "0"]

    def cached(self, pattern="*.part"):
        return sorted(self.cache.glob(f"*/{pattern}"))


def _unchanged(file, start, data):
    return data


def table(rows, first=0):
    row = torch.arange(first, first + rows)
    return TensorDict({"row": row, "x": row[:, None] * 1000 + torch.arange(ROW_BYTES // 8 - 1)}, [rows])


def checked_rows(batches):
    rows = []
    for batch in batches:
        assert torch.equal(batch["x"], batch["row"][:, None] * 1000 + torch.arange(batch["x"].shape[1]))
        rows += batch["row"].tolist()
    return rows


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def downloads_have_ended():
    return not any(thread.name.startswith("download") for thread in threading.enumerate())


@contextlib.contextmanager
def children(*works, exit_code=0):
    def run(work):
        torch.set_num_threads(1)
        work()

    processes = [FORK.Process(target=run, args=[work]) for work in works]
    for process in processes:
        process.start()
    try:
        yield processes
        for process in processes:
            process.join(100)
        assert [process.exitcode for process in processes] == [exit_code] * len(works)
    finally:
        for process in processes:
            process.kill()
