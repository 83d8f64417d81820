import io
import json
import pickle
import subprocess
import tarfile

import numpy as np
import PIL.Image
import pytest

import batchwire as bw
from batchwire import stages as S
from tests.helpers import chw, encoded, pack, photo
from tests.readers import assert_reads


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def members(row, folder=""):
    files = {
        "JPG": encoded(photo(8, 10, row)),
        "cls": b"%d\n" % row,
        "depth.png": encoded(photo(4, 4, row), "PNG"),
        "txt": ("é" * row).encode(),
        "json": json.dumps({"row": [row]}).encode(),
        "npy": npy(np.full((2, 2), row, ">i2")),
        "ids.npy": npy(np.arange(row % 3)),
        "pyd": pickle.dumps(row),
    }
    return [(f"{folder}{row:04}.{extension}", data) for extension, data in files.items()]


def expected(rows):
    return {
        "jpg": [chw(PIL.Image.open(io.BytesIO(encoded(photo(8, 10, row))))) for row in rows],
        "cls": np.array(rows),
        "depth.png": [chw(photo(4, 4, row)) for row in rows],
        "txt": ["é" * row for row in rows],
        "json": [{"row": [row]} for row in rows],
        "npy": [np.full((2, 2), row, np.int16) for row in rows],
        "ids.npy": [np.arange(row % 3) for row in rows],
        "pyd": [pickle.dumps(row) for row in rows],  # It stays bytes.
    }


def shard(path, files, format=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", format=format) as archive:
        for name, data in files:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            archive.addfile(info, io.BytesIO(data))
    return path


def samples(rows, folder=""):
    return [member for row in rows for member in members(row, folder)]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_shard_gives_its_samples_under_long_names(tmp_path, format):
    folder = f"v1.0/{'é' * 60}/"
    litter = [("README", b"x"), (f"{folder}._0001.JPG", b"x"), ("__meta__/a.json", b"x")]
    path = shard(tmp_path / "a.tar", litter + samples(range(5), folder), format)
    assert len(pickle.dumps(assert_reads(path, expected(range(5)), tmp_path))) < 1000
    assert list(bw.open(path, keys=["__key__", "cls"])[[4]]["__key__"]) == [f"{folder}0004"]


def test_shards_are_named_by_a_range_a_glob_or_a_list(tmp_path):
    paths = [shard(tmp_path / f"s-0{n}.tar", samples(rows)) for n, rows in enumerate([[0, 1], [], [2], [3, 4]])]
    for data in (tmp_path / "s-{00..03}.tar", str(tmp_path / "s-*.tar"), paths):
        assert_reads(data, expected(range(5)), tmp_path)
    with pytest.raises(FileNotFoundError, match=r"s-04\.tar"):
        bw.open(tmp_path / "s-{00..04}.tar")
    (tmp_path / "cat.tar").write_bytes(b"".join(path.read_bytes() for path in paths))
    for data in (tmp_path / "cat.tar", shard(tmp_path / "a.tar.gz", samples(range(5)))):
        assert bw.open(data)[:]["cls"].tolist() == [0, 1, 2, 3, 4]


def test_a_shard_that_tar_made_need_not_be_sorted(tmp_path):
    (tmp_path / "files").mkdir()
    for name, data in samples(range(5)):
        (tmp_path / "files" / name).write_bytes(data)
    subprocess.run(["tar", "-cf", "a.tar", "./files"], cwd=tmp_path, check=True)
    rows = bw.open(tmp_path / "a.tar")
    assert sorted((int(row["cls"]), row["txt"]) for row in rows) == [(row, "é" * row) for row in range(5)]
    (tmp_path / "files" / "0009.jpg").symlink_to("0001.JPG")
    subprocess.run(["tar", "-cf", "b.tar", "./files"], cwd=tmp_path, check=True)
    with pytest.raises(bw.FormatError, match=r"b\.tar.*0009\.jpg.* is a link"):
        bw.open(tmp_path / "b.tar")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("0000.cls", None, '"cls" is missing'),
        ("0000.cls", b"cat", '"cls": "cat" is not an integer'),
        ("0000.JPG", b"", '"jpg": .*not a readable image'),
        ("0000.JPG", encoded(photo(8, 10))[:-20], "truncated"),
        ("0000.txt", b"\xff", '"txt": the stored text is damaged'),
        ("0000.json", b"{", '"json": the stored json is damaged'),
        ("0000.ids.npy", npy(np.array([{}])), '"ids.npy": it holds pickled'),
    ],
    ids=range(7),
)
def test_a_bad_member_fails_by_name_or_is_skipped(tmp_path, name, data, message):
    files = {**dict(samples(range(4))), name: data}
    path = shard(tmp_path / "a.tar", [(name, data) for name, data in files.items() if data is not None])
    with pytest.raises(bw.BatchwireError, match=rf'sample 0 \("0000" in .*a\.tar"\).*{message}'):
        list(bw.open(path))
    with pytest.warns(UserWarning, match=f"(?s)left out 1 of 4.*{message}"):
        ds = bw.open(path, on_error="skip")
    assert bw.Loader(ds, 4, stages=[S.RandomHorizontalFlip()], keys=["jpg", "cls"]).peek()["cls"].tolist() == [1, 2, 3]
    with pytest.warns(UserWarning, match="0000"):
        assert pack(tmp_path / "packed", path, on_error="skip")[:]["cls"].tolist() == [1, 2, 3]


def test_dots_in_the_names_of_samples_are_pointed_out(tmp_path):
    with pytest.raises(bw.FormatError, match=r'300 keys, such as "299\.cls"'):
        bw.open(shard(tmp_path / "a.tar", [(f"{row}.{row}.cls", b"1") for row in range(300)]))


def test_a_cut_or_changed_shard_is_refused(tmp_path):
    path = shard(tmp_path / "a.tar", samples([1, 2])[6:10], tarfile.GNU_FORMAT)
    whole = path.read_bytes()
    with tarfile.open(path) as archive:
        headers = [info.offset for info in archive]
    cuts = [whole[:size] for size in range(0, len(whole.rstrip(b"\0")), 128)]
    changes = [whole[:at] + b"\x37" + whole[at + 1 :] for start in headers for at in range(start, start + 148, 5)]
    zeroed = whole[: headers[2]] + bytes(512) + whole[headers[2] + 512 :]
    unfilled = whole[: headers[2]] + bytes(2 << 20)
    for data in [*cuts, *(data for data in changes if data != whole), zeroed, unfilled]:
        path.unlink()
        path.write_bytes(data)
        with pytest.raises(bw.FormatError, match=r"a\.tar.*(truncated|damaged)"):
            bw.open(path)
