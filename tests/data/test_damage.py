import json
import os
import shutil
import sys

import numpy as np
import pytest

import batchwire as bw
from batchwire.data.store import manifest as manifests
from batchwire.data.store.manifest import Manifest, Part
from tests.helpers import numbers, pack


@pytest.fixture
def folder(tmp_path):
    pack(tmp_path / "ds", [{"row": row, "text": f"text {row}"} for row in range(4)], part_size=30)
    return tmp_path / "ds"


def parts_of(folder):
    return sorted(folder.glob("part-*"))


def edit(folder, change):
    document = json.loads((folder / "manifest.json").read_text())
    del document["sha256"]
    change(document)
    (folder / "manifest.json").write_text(json.dumps(document))


def verify(folder):
    bw.verify(folder, num_workers=0, progress=False)


def test_verify_finds_a_flip_of_any_byte_of_any_file_and_names_the_file(folder):
    verify(folder)
    assert len(parts_of(folder)) == 2
    for path in folder.iterdir():
        with path.open("r+b", buffering=0) as file:
            for at, byte in enumerate(path.read_bytes()):
                os.pwrite(file.fileno(), bytes([byte ^ 1 << at % 8]), at)
                with pytest.raises(bw.FormatError, match=path.name):
                    verify(folder)
                os.pwrite(file.fileno(), bytes([byte]), at)


def test_no_other_value_of_any_byte_of_the_manifest_goes_unseen(tmp_path):
    pack(tmp_path, numbers(1))
    data = (tmp_path / "manifest.json").read_bytes()
    whole, opened = Manifest.parse(data, "manifest"), 0
    for at, byte in enumerate(data):
        for value in {*(byte ^ 1 << bit for bit in range(8)), *b' \t\r\n"\\0a,}'} - {byte}:
            try:
                changed = Manifest.parse(data[:at] + bytes([value]) + data[at + 1 :], "manifest")
            except bw.FormatError:
                continue
            assert changed == whole  # White space in its last line, which is no reason not to open it.
            assert changed.edited
            opened += 1
    assert 0 < opened < 30


def test_verify_names_every_damaged_part_and_shows_progress(folder, capsys):
    bw.verify(folder)
    assert "100%" in capsys.readouterr().err
    first, second = parts_of(folder)
    first.unlink()
    second.write_bytes(second.read_bytes() + b"\0")
    with pytest.raises(bw.FormatError, match=f"{first.name}.*missing.*\n.*{second.name}.*but has more"):
        bw.verify(folder)
    with pytest.raises(FileNotFoundError, match="no dataset"):
        bw.verify(folder.parent)


def test_a_manifest_that_a_tool_rewrote_opens_and_verifies_once_its_checksum_is_removed(folder):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2))
    assert len(bw.open(folder)) == 4
    with pytest.raises(bw.FormatError, match=r"manifest\.json.*edited"):
        verify(folder)
    edit(folder, lambda document: None)
    verify(folder)
    edit_rows = json.loads(path.read_text())
    edit_rows["parts"][0]["rows"] = 3
    path.write_text(json.dumps(edit_rows))
    with pytest.raises(bw.FormatError, match=r"part-00000.*rows"):
        verify(folder)


def linked_outside(part):
    part.symlink_to(shutil.move(part, part.parents[1]))


def replaced_by(make):
    return lambda part: (part.unlink(), make(part))


@pytest.mark.parametrize("read", [bw.open, verify])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda part: part.write_bytes(b""), "bytes"),
        (linked_outside, "outside the dataset"),
        (replaced_by(lambda part: part.symlink_to(part)), "missing or damaged"),
        (replaced_by(lambda part: part.symlink_to("nowhere")), "missing"),
        (replaced_by(os.mkfifo), "not a regular file"),
        (replaced_by(os.mkdir), "not a regular file"),
    ],
)
def test_a_part_that_is_no_file_of_the_dataset_is_refused(folder, read, damage, message):
    damage(part := parts_of(folder)[1])
    with pytest.raises(bw.FormatError, match=f"{part.name}.*{message}"):
        read(folder)


def test_a_linked_folder_and_a_folder_of_links_open(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    (tmp_path / "links").mkdir()
    for path in folder.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    assert len(bw.open(tmp_path / "link")) == len(bw.open(tmp_path / "links")) == 4


def test_a_bad_offset_names_the_sample_and_the_part(folder):
    part = parts_of(folder)[1]
    good, bad = (np.array(offsets, np.int64).tobytes() for offsets in ([0, 6, 12], [0, 1 << 40, 12]))
    part.write_bytes(part.read_bytes().replace(good, bad))
    for read in (lambda: bw.open(folder)[2], lambda: list(bw.Loader(folder, 4))):
        with pytest.raises(bw.FormatError, match=f"sample 2.*{part.name}"):
            read()


def field(**entry):
    return lambda document: document["fields"][0].update(entry)


def part(**entry):
    return lambda document: document["parts"][0].update(entry)


@pytest.mark.parametrize(
    "change",
    [
        *(part(file=name) for name in ("/etc/passwd", "../ds/part-0-a.arrow", "part-0-a.arrow\n", "\x1b[2J", 5)),
        *(part(rows=rows) for rows in (-1, 0, True, 2.0, "2", 10**30)),
        *(field(key=key) for key in ("row", [], [1], ["text"], ["text", "inner"], ["\ud800"], ["k"] * 33)),
        *(field(shape=shape) for shape in ([2**31], [2**16, 2**16], [0, 2**70])),
        field(kind="ragged", shape=[None], length=2**31 - 1, pad_value=0),
        part(sha256=None),
        lambda document: document.update(version=True),
        lambda document: document.update(classes="abc"),
        lambda document: document.update(fields=[]),
        lambda document: document.update(parts=[]),
        lambda document: document.update(parts=document["parts"] * 2),
    ],
)
def test_a_manifest_that_is_impossible_is_refused_by_name(folder, change):
    edit(folder, change)
    with pytest.raises(bw.FormatError, match=r"manifest\.json") as caught:
        bw.open(folder)
    assert str(caught.value).isprintable()


def test_a_newer_version_is_refused_for_reading_and_for_writing(folder):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 3, "new": []'))
    for use in (bw.open, verify, *(lambda at, m=m: pack(at, numbers(1), mode=m) for m in ("append", "overwrite"))):
        with pytest.raises(bw.FormatError, match=r"manifest\.json.*version 3.*Upgrade"):
            use(folder)


def test_a_manifest_that_is_too_large_or_too_deep_or_a_pipe_is_refused_unparsed(folder):
    path = folder / "manifest.json"
    os.truncate(path, 1 << 36)  # sparse
    with pytest.raises(bw.FormatError, match="over the limit"):
        bw.open(folder)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10**8)
    try:
        for text in ("[" * 10**6, '{"]\\"":' * 10**6):
            path.write_text(text)
            with pytest.raises(bw.FormatError, match="nests deeper"):
                bw.open(folder)
    finally:
        sys.setrecursionlimit(limit)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(bw.FormatError, match="not a regular file"):
        bw.open(folder)


def test_brackets_in_names_are_not_nesting(tmp_path):
    key = '\\"' + "[" * 99 + "\\"
    assert list(pack(tmp_path, [{key: 1, "{" * 99: 2}]).schema) == [key, "{" * 99]


def test_the_limit_leaves_room_for_a_billion_photos_and_binds_the_writer_too(folder, monkeypatch):
    parts = [Part(f"part-{n:06}-0123456789ab.arrow", 1790, 268_500_000, "0" * 64) for n in range(1000)]
    per_part = len(Manifest(Manifest.read(folder).specs, parts, None).to_bytes()) / 1000
    assert 2 * per_part * (10**9 / 1790) < manifests.MAX_BYTES

    monkeypatch.setattr(manifests, "MAX_BYTES", 2000)
    with pytest.raises(bw.FormatError, match="larger part_size"):
        pack(folder, numbers(50), mode="overwrite", part_size=8)
    assert (len(bw.open(folder)), len(parts_of(folder))) == (4, 2)
