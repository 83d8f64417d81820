"""What can be tried of macOS and Windows on Linux. None of it replaces a run on those systems."""

import fcntl
import gzip
import io
import multiprocessing
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from tensordict import TensorDict

from tests.helpers import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="imitates other systems on Linux")


def _read_compressed_files(bw, folder):
    np.savez_compressed(folder / "rows.npz", x=np.arange(5))
    pa.parquet.write_table(pa.table({"x": range(5)}), folder / "rows.parquet")
    with tarfile.open(folder / "rows.tar.gz", "w:gz") as archive:
        for row in range(5):
            member = tarfile.TarInfo(f"{row}.cls")
            member.size = 1
            archive.addfile(member, io.BytesIO(str(row).encode()))
    for name, key in [("rows.npz", "x"), ("rows.parquet", "x"), ("rows.tar.gz", "cls")]:
        assert bw.open(folder / name)[:][key].tolist() == list(range(5))
    (folder / "empty.tar.gz").write_bytes(gzip.compress(b""))
    with pytest.raises(bw.BatchwireError, match=r"empty\.tar\.gz"):
        bw.open(folder / "empty.tar.gz")


def _write_and_load(bw, folder):
    def failing():
        yield from ({"x": row} for row in range(3000))
        raise RuntimeError("no more")

    with pytest.raises(bw.SchemaError, match="no more"):
        bw.write(folder / "train", failing(), part_size=1000, progress=False)
    assert not (folder / "train").exists()
    old = bw.write(folder / "train", [{"x": 0}, {"x": 1}], progress=False)
    with pytest.warns(UserWarning, match="no file locks"):
        bw.write(folder / "train", [{"x": 2}, {"x": 3}], mode="overwrite", progress=False)
    assert [batch["x"].tolist() for batch in bw.Loader(folder / "train", 2)] == [[2, 3]]
    assert old[:]["x"].tolist() == [0, 1]
    assert list((folder / "train").glob(".*")) == []


def _write_to_a_url(bw, folder):
    data = bw.write("memory://train", [{"x": 0}, {"x": 1}], progress=False)
    assert len(data) == 2
    with pytest.raises(OSError, match=r"cannot be read on Windows.*Copy its files to a folder"):
        data[0]
    import fsspec

    fsspec.filesystem("memory").get("/train/", str(folder / "copy"), recursive=True)
    assert bw.open(folder / "copy")[:]["x"].tolist() == [0, 1]


def _save_a_buffer(bw, folder):
    flags = torch.zeros(1, dtype=torch.bool)
    after = {"observation": torch.ones(2), "reward": torch.ones(1), "done": flags, "terminated": flags}
    buffer = bw.ReplayBuffer(8)
    for _ in range(2):
        buffer.add(TensorDict(observation=torch.zeros(2), next=after))
        buffer.save(folder / "replay.zip")
    assert len(bw.ReplayBuffer.load(folder / "replay.zip")) == 2


def use_as_on_windows(folder):
    import batchwire

    for use in (_read_compressed_files, _write_and_load, _write_to_a_url, _save_a_buffer):
        use(batchwire, Path(folder))
        print(use.__name__)


@pytest.mark.slow
def test_data_is_read_written_and_saved_under_the_rules_of_windows(tmp_path):
    script = "from tests import windows, test_other_systems as t; windows.pretend(); t.use_as_on_windows(%r)"
    assert len(python("-c", script % str(tmp_path)).split()) == 4


def test_on_macos_a_sync_empties_the_drives_cache_too(tmp_path, monkeypatch):
    from batchwire.files import sync

    calls = []
    with (tmp_path / "file").open("wb") as file, monkeypatch.context() as patch:
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda *arguments: calls.append(arguments))
        patch.setattr(sys, "platform", "darwin")
        sync(file)
        assert calls == [(file.fileno(), 51)]


@pytest.mark.slow
def test_ffcvs_writer_works_where_processes_are_spawned(tmp_path):
    import batchwire as bw
    from batchwire.ffcv import DatasetWriter, fields

    samples = [(np.full((8, 8, 3), row, np.uint8), row) for row in range(6)]
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        kinds = {"image": fields.RGBImageField(), "label": fields.IntField()}
        DatasetWriter(tmp_path / "train.beton", kinds, num_workers=2).from_indexed_dataset(samples, chunksize=2)
    finally:
        multiprocessing.set_start_method(method, force=True)
    assert bw.open(tmp_path / "train.beton")[:]["label"].flatten().tolist() == list(range(6))
