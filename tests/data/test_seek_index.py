"""Where the seek index of a JPEG is stored or kept, and that it never gives the pixels of anything but its file."""

import io
import json
import os
import pickle

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch

import batchwire as bw
from batchwire import stages as S
from batchwire.codecs import image_files, jpeg_index
from batchwire.data.store import parts
from batchwire.data.writing import packer
from tests import outside
from tests.helpers import chw, encoded, pack, photo

FILES = [encoded(photo(160, 200, seed), quality=90, optimize=seed > 0) for seed in range(3)]
PROGRESSIVE, PNG = encoded(photo(160, 200), progressive=True), encoded(photo(160, 200), "PNG")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Starts with no index in memory, and lists each one that is built and each whole decode."""
    calls = []

    def spy(module, name, label):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: calls.append(label) or function(*arguments))

    monkeypatch.setattr(jpeg_index, "kept", jpeg_index.Kept(1 << 20))
    spy(jpeg_index, "build", "build")
    spy(image_files, "decode_jpeg", "whole")
    return calls


def centres(files):
    return torch.stack([chw(PIL.Image.open(io.BytesIO(data)).convert("RGB"))[:, 60:100, 80:120] for data in files])


def cropped(data):
    (batch,) = bw.Loader(data, 100, stages=[S.CenterCrop(40)], num_workers=0)
    return next(iter(batch.values()))


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def table_of(folder):
    tables = (pa.ipc.open_file(folder / part["file"]).read_all() for part in manifest_of(folder)["parts"])
    return pa.concat_tables(tables, promote_options="permissive")


def samples_of(files):
    return [{"image": data} for data in files]


def test_a_packed_jpeg_has_its_index_beside_its_bytes_and_is_cropped_with_it(tmp_path, calls):
    ds = pack(tmp_path, samples_of(FILES))
    assert [cell["bytes"] for cell in table_of(tmp_path)["image"].to_pylist()] == FILES
    assert manifest_of(tmp_path)["version"] == 2
    calls.clear()
    for data in (ds, pickle.loads(pickle.dumps(ds)), bw.open(tmp_path.as_uri(), cache_dir=tmp_path / "cache")):
        assert torch.equal(cropped(data), centres(FILES))
    assert calls == []


def test_indexes_add_under_a_twentieth_to_real_photos(tmp_path, public_data):
    pack(tmp_path, public_data / "photos")
    cells = table_of(tmp_path)["image"].to_pylist()
    assert all(0 < len(cell["seek_index"]) + 8 <= len(cell["bytes"]) / 25 for cell in cells)
    originals = sum(path.stat().st_size for path in (public_data / "photos").glob("*/*"))
    assert sum(path.stat().st_size for path in tmp_path.iterdir() if path.is_file()) < 1.05 * originals


@pytest.mark.parametrize(
    ("data", "field"),
    [(PNG, None), (PROGRESSIVE, None), (encoded(photo(32, 32)), None), (FILES[0], bw.fields.Image(quality=90))],
    ids=["PNG", "progressive", "tiny", "re-encoded"],
)
def test_a_dataset_without_indexes_is_still_of_version_1(tmp_path, data, field):
    pack(tmp_path, samples_of([data]), field and {"image": field})
    assert manifest_of(tmp_path)["version"] == 1
    assert "seek_index" not in table_of(tmp_path).to_pylist()[0]["image"]


@pytest.mark.parametrize("block_bytes", [1, 1 << 24], ids=["a part has begun", "rows are held"])
def test_the_first_index_of_each_key_may_come_late(tmp_path, monkeypatch, calls, block_bytes):
    monkeypatch.setattr(parts, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(packer, "_GROUP_ROWS", 1)
    left, right = [PNG, FILES[0], PNG, PNG, FILES[1]], [PNG, PNG, PNG, FILES[2], PNG]
    samples = [{"eyes": {"left": left[row], "right": right[row]}, "row": row, "odd": row == 1} for row in range(5)]
    ds = pack(tmp_path, samples)
    calls.clear()
    (batch,) = bw.Loader(ds, 5, "quasi", stages=[S.CenterCrop(40)])
    assert torch.equal(batch["eyes", "left"], centres(left)[batch["row"]])
    assert torch.equal(batch["eyes", "right"], centres(right)[batch["row"]])
    assert calls == []
    assert len(manifest_of(tmp_path)["parts"]) == (3 if block_bytes == 1 else 1)


def unindexed(root, files):
    """A dataset as the first release wrote it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jpeg_index, "index_to_store", lambda image: None)
        return pack(root, samples_of(files))


def test_appending_to_a_dataset_of_version_1_keeps_its_parts_and_indexes_the_new_rows(tmp_path, calls):
    fingerprint = bw.Loader(old := unindexed(tmp_path, FILES[:1])).state_dict()["dataset"]
    before = manifest_of(tmp_path)
    pack(tmp_path, samples_of(FILES[1:]), mode="append")
    ds = pack(tmp_path, samples_of([PNG]), mode="append")
    assert (before["version"], manifest_of(tmp_path)["version"]) == (1, 2)
    assert manifest_of(tmp_path)["parts"][:1] == before["parts"]
    assert bw.Loader(pickle.loads(pickle.dumps(old))).state_dict()["dataset"] == fingerprint
    bw.verify(tmp_path, progress=False)
    calls.clear()
    assert torch.equal(cropped(ds), centres([*FILES, PNG]))
    assert calls == ["build"]
    assert [cell["bytes"] for cell in table_of(tmp_path)["image"].to_pylist()][:3] == FILES


@pytest.mark.parametrize(
    "make", [outside.folder, outside.tar, outside.table, outside.ffcv_file, outside.path_samples, unindexed]
)
def test_other_jpegs_are_indexed_once_as_they_are_read(tmp_path, calls, make):
    data = bw.open(make(tmp_path, FILES))
    calls.clear()
    for _ in range(2):
        assert torch.equal(cropped(data), centres(FILES))
    assert calls == ["build"] * 3


def test_an_odd_file_is_tried_once_and_decoded_whole(calls):
    for _ in range(2):
        assert torch.equal(cropped(samples_of([PROGRESSIVE, FILES[0]])), centres([PROGRESSIVE, FILES[0]]))
    assert calls == ["build", "build", "whole", "whole"]


def test_an_image_that_is_needed_whole_is_not_indexed(calls):
    bw.Loader(samples_of(FILES), 3, stages=[S.Resize((8, 8))], num_workers=0).peek()
    assert calls == ["whole"] * 3


def twins():
    """Two pictures in files of one length and one header, so that an index of one could pass for the other's."""
    files = [encoded(photo(160, 200, seed), quality=90) for seed in (4, 5)]
    return [data.ljust(max(map(len, files)), b"\0") for data in files]


def overwrite(path, old, new):
    """Changes a file in place, and leaves its size and its time as they were."""
    status, at = path.stat(), path.read_bytes().index(old)
    with path.open("r+b") as file:
        file.seek(at)
        file.write(new)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "make",
    [outside.folder, outside.tar, outside.ffcv_file, unindexed, lambda root, files: pack(root, samples_of(files))],
)
def test_an_index_does_not_outlive_a_change_of_its_file(tmp_path, make):
    old, new = twins()
    ds = bw.open(make(tmp_path, [old]))
    assert torch.equal(cropped(ds), centres([old]))
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file() and old in path.read_bytes())
    overwrite(path, old, new)
    assert torch.equal(cropped(ds), centres([new]))


def test_a_file_that_is_damaged_below_the_crop_after_it_was_indexed_is_refused(tmp_path):
    ds = bw.open(outside.folder(tmp_path, FILES[:1]))
    cropped(ds)
    overwrite(tmp_path / "files" / "0000.jpg", FILES[0][-100:], b"\xff\xd9")
    with pytest.raises(bw.FormatError, match=r"sample 0.*truncated"):
        cropped(ds)


def test_a_damaged_index_is_passed_over_and_verify_finds_it(tmp_path):
    ds = pack(tmp_path, samples_of(FILES))
    (part,), index = tmp_path.glob("part-*"), table_of(tmp_path).to_pylist()[1]["image"]["seek_index"]
    for at in range(0, len(index), 3):
        damaged = index[:at] + bytes([index[at] ^ 1 << at % 8]) + index[at + 1 :]
        overwrite(part, index, damaged)
        assert torch.equal(cropped(ds), centres(FILES)), at
        if at % 60 == 0:
            with pytest.raises(bw.FormatError, match=part.name):
                bw.verify(tmp_path, progress=False)
        overwrite(part, damaged, index)


def test_kept_indexes_stay_within_their_limit_and_most_of_them_last_an_epoch():
    kept, points, hits = jpeg_index.Kept(100_000), np.zeros(75, np.int64), []
    for files in [range(300)] * 3 + [range(300, 350)] * 100:
        hits.append(0)
        for key in np.random.default_rng(len(hits)).permutation(files).tolist():
            if kept.get((key, 0)) is None:
                kept.offer((key, 0), points)
            else:
                hits[-1] += 1
            assert kept.nbytes <= kept.limit
        assert sum(kept.get((key, 0)) is not None for key in range(350)) == 100
    assert min(hits[1:3]) > 85
    assert hits[-1] == 50, "another dataset takes over"
    kept.offer((-1, 0), np.zeros(100_000, np.int64))
    assert kept.get((-1, 0)) is None
