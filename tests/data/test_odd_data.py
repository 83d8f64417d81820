"""Ordinary data that is a little odd: images, shards and samples. And the fixes that errors name."""

import errno
import gc
import gzip
import io
import os
import tarfile
import weakref

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import default_collate
from torchvision.datasets import ImageFolder

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from batchwire.data.dataset import source_of
from tests.helpers import chw, encoded, pack, photo

PIXELS = photo(16, 16)


def test_every_file_that_imagefolder_reads_gives_its_pixels(tmp_path):
    files = [encoded(PIXELS, name) for name in ("JPEG2000", "ICO", "DDS")]
    files += [encoded(PIXELS, "AVIF")] if ".avif" in PIL.Image.registered_extensions() else []
    later = {"save_all": True, "append_images": [PIL.Image.new("RGB", (16, 16), "blue")]}
    files += [encoded(PIXELS, name, **later) for name in ("GIF", "PNG", "WEBP", "TIFF")]
    for name, text in [("exif", "words"), ("Raw profile type exif", "\nexif\n2\nzz")]:
        notes = PIL.PngImagePlugin.PngInfo()
        notes.add_itxt(name, text)
        files.append(encoded(PIXELS, "PNG", pnginfo=notes))
    (tmp_path / "in/a").mkdir(parents=True)
    for row, data in enumerate(files):
        (tmp_path / f"in/a/{row}.jpg").write_bytes(data)
    expected = torch.stack([chw(np.array(image)) for image, _ in ImageFolder(tmp_path / "in")])
    assert torch.equal(bw.Loader(tmp_path / "in", len(files)).peek()["image"], expected)
    assert torch.equal(pack(tmp_path / "out", tmp_path / "in")["image"], expected)
    with pytest.raises(bw.SchemaError, match="several frames"):
        pack(tmp_path / "mask", [{"mask": encoded(PIXELS, "GIF", **later)}], {"mask": F.Mask()})
    stills = [data for data in files[:-6] if not (data.startswith(b"DDS") and PIL.__version__.startswith("11.0."))]
    for data in stills:
        with pytest.raises(bw.SchemaError, match="not a readable image"):
            pack(tmp_path / "cut", [{"image": data[: len(data) // 2]}])


def shard(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def test_members_that_differ_only_in_format_are_one_key(tmp_path):
    files = {"0.png": encoded(PIXELS, "PNG"), "0.json.gz": gzip.compress(b"[0]"), "1.bmp": encoded(PIXELS, "BMP")}
    paths = [shard(tmp_path / "a.tar", files | {"1.json": b"[1]"}), shard(tmp_path / "empty.tar", {})]
    ds = bw.open(paths)
    assert (list(ds.schema), ds["json"]) == (["bmp", "json"], [[0], [1]])
    assert torch.equal(bw.open(paths, keys="png")["png"], torch.stack([chw(PIXELS)] * 2))


def test_a_gzipped_member_is_unpacked_on_request(tmp_path):
    packed = gzip.compress(b'{"a": 1}')
    path = shard(tmp_path / "a.tar", {"0.json.gz": packed, "1.json.gz": packed[:-4]})
    assert bw.open(path)[0]["json.gz"] == packed
    assert (
        bw.open(path, fields={"json.gz": F.Json()})[0]["json.gz"] == bw.open(path, keys="json")[0]["json"] == {"a": 1}
    )
    with pytest.raises(bw.FormatError, match=r"sample 1.*not a whole gzip"):
        bw.open(path, keys="json")[1]


@pytest.mark.parametrize("odd", ["README.md", "photo v1.2.cls"])
def test_a_stray_file_is_blamed_and_skipping_leaves_the_rest(tmp_path, odd):
    path = shard(tmp_path / "a.tar", {odd: b"9", "a.cls": b"1", "b.cls": b"2"})
    with pytest.raises(bw.SchemaError, match=f'sample 0 ."{odd.partition(".")[0]}" in'):
        bw.open(path)
    with pytest.warns(UserWarning, match="left out 1 of 3"):
        assert bw.open(path, on_error="skip")["cls"].tolist() == [1, 2]


def test_a_member_that_few_samples_have_is_named_and_can_be_filled(tmp_path):
    path = shard(tmp_path / "a.tar", {"a.cls": b"1", "b.cls": b"2", "b.txt": b"hi"})
    with pytest.raises(bw.SchemaError, match=r'1 of 2 samples have it, as "b.txt" does.*fill='):
        bw.open(path)
    assert bw.open(path, fill={"txt": ""})["txt"] == ["", "hi"]


def test_shards_whose_values_tell_no_type_take_that_of_the_others(tmp_path):
    shards = [
        {"other": pa.array([], pa.string())},
        {"ids": [[]], "x": [None], "note": pa.array([None], pa.float64()), "box": [None]},
        {"ids": [[1, 2]], "x": [0.5], "note": ["a"], "box": [{"w": 2.0}]},
    ]
    for index, columns in enumerate(shards):
        pq.write_table(pa.table(columns), tmp_path / f"{index}.parquet")
    ds = bw.open(tmp_path / "*.parquet", fill={"note": ""})
    assert (ds["ids_length"].tolist(), ds["note"]) == ([0, 2], ["", "a"])
    np.testing.assert_equal([ds["x"].numpy(), ds["box", "w"].numpy()], [[np.nan, 0.5], [np.nan, 2]])
    joined = bw.open([bw.open(tmp_path / "0.parquet"), ds])
    assert (joined["note"], len(joined[:0]), len(bw.Loader(joined, 2, "quasi").peek())) == (["", "a"], 0, 2)


@pytest.mark.filterwarnings("ignore:Feather V1")
def test_old_arrow_formats_are_named_with_a_way_to_read_them(tmp_path):
    table, stream, feather = pa.table({"x": [1, 2]}), str(tmp_path / "a.arrows"), str(tmp_path / "a.feather")
    with pa.ipc.new_stream(stream, table.schema, options=pa.ipc.IpcWriteOptions(use_legacy_format=True)) as writer:
        writer.write_table(table)
    pyarrow.feather.write_feather(table, feather, version=1)
    for path, call, fixed in [
        (stream, "open_stream", pa.ipc.open_stream(stream).read_all()),
        (feather, "read_table", pyarrow.feather.read_table(feather)),
    ]:
        with pytest.raises(bw.FormatError, match=f"old format.*{call}"):
            bw.open(path)
        assert bw.open(fixed)["x"].tolist() == [1, 2]


def test_samples_give_the_values_that_dataloader_collates(tmp_path):
    def sample(row):
        crops = [torch.full((3, side, side), row) for side in (4, 4, 2)]
        return crops, (torch.ones(2) * row, (row, "name")), [f"tag {row}", "b"], [{"w": torch.tensor(row)}], (row, 0.5)

    samples = list(map(sample, range(3)))
    crops, (vector, (number, names)), tags, weights, pair = default_collate(samples)
    for batch in (bw.Loader(samples, 3).peek(), pack(tmp_path, iter(samples))[:]):
        tensors = [*batch["0"].values(), batch["1", "0"], batch["1", "1", "0"], batch["3", "0", "w"]]
        assert all(map(torch.equal, tensors, [*crops, vector, number, weights[0]["w"]]))
        assert list(batch["1", "1", "1"]) == list(names)
        assert list(batch["2"]) == [list(row) for row in zip(*tags, strict=True)]
        assert batch["4"].T.tolist() == [column.tolist() for column in pair]


def test_a_sample_may_be_a_bare_value(tmp_path):
    samples = list(torch.arange(6).view(3, 2))
    assert torch.equal(bw.Loader(samples, 3).peek()["0"], default_collate(samples))
    assert torch.equal(bw.open(samples, names=["x"])["x"], default_collate(samples))
    assert pack(tmp_path, (torch.ones(n) for n in (1, 2)), {"x": F.Ragged()})["x_length"].tolist() == [1, 2]


def test_an_int_and_then_a_float_name_the_field_that_takes_both():
    samples = [{"x": 1, "y": [1]}, {"x": 0.5, "y": [1, 0.5]}]
    with pytest.raises(bw.SchemaError, match=r'fields.Array\("float64"\)'):
        bw.open(samples)[1]
    with pytest.raises(bw.SchemaError, match=r'fields.Ragged\("float64"\)'):
        bw.open(samples, fields={"x": F.Array("float64"), "y": F.Ragged()})[1]
    ds = bw.open(samples, fields={"x": F.Array("float64"), "y": F.Ragged("float64")})
    assert (ds["x"].tolist(), ds["y"].tolist()) == ([1, 0.5], [[1, 0], [1, 0.5]])


@pytest.mark.parametrize("image", [PIXELS, chw(PIXELS)], ids=["HWC", "CHW"])
def test_the_fixes_for_data_without_an_image_key_work(image):
    samples = [{"x": image, "vector": torch.ones(2)}]
    with pytest.raises(bw.PlanError, match=r"no image key.*fields.Image\(\).*keys=.*Convert"):
        bw.Loader(samples, stages=[S.RandomHorizontalFlip(1)])
    stages = [S.RandomHorizontalFlip(1), S.Convert("int64", keys="vector")]
    batch = bw.Loader(bw.open(samples, fields={"x": F.Image()}), stages=stages).peek()
    assert torch.equal(batch["x"][0], chw(PIXELS).flip(2))
    assert batch["vector"].dtype == torch.int64


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*packed"):
        pack(tmp_path / "packed", [{"x": 1}])


def test_a_source_and_its_temporary_file_go_with_the_dataset(tmp_path):
    (tmp_path / "0.txt").write_text("hello")
    pq.write_table(pa.table({"file": ["0.txt"]}), tmp_path / "a.parquet")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as shard:
        shard.add(tmp_path / "0.txt", "0.txt")
    gc.disable()
    try:
        for name, options in {
            "a.parquet": {"fields": {"file": bw.fields.Bytes()}},
            "a.tgz": {"keys": "__key__"},
        }.items():
            source = weakref.ref(source_of(bw.open(tmp_path / name, **options)))
            assert source() is None, name
    finally:
        gc.enable()
