import json
import tarfile
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torchvision.datasets import ImageFolder

import batchwire as bw
from batchwire import fields as F
from tests.beton import write_beton
from tests.helpers import chw, encoded, pack, photo


def test_a_folder_is_packed_as_torchvision_reads_it(cli, folder):
    out, err = cli("pack", folder, "train")
    assert out.startswith('Packed 6 samples. "train" has 6 rows in ')
    assert not err
    ours, theirs = bw.open("train"), ImageFolder(folder)
    assert ours.classes == theirs.classes
    for row, (image, label) in zip(ours, theirs, strict=True):
        assert row["label"] == label
        assert (row["image"].float() - chw(image)).abs().mean() < 1


def test_images_are_reencoded_and_an_append_keeps_the_settings(cli, fails, folder):
    assert "Packing" in cli("pack", folder, "train", "--max-side", 40, "--quality", 80, "--progress").err
    assert "Pass --overwrite to replace it, or --append to add to it" in fails("pack", folder, "train")
    assert '"train" has 12 rows' in cli("pack", folder, "train", "--append").out
    assert [row["image"].shape[2] for row in bw.open("train")] == [40] * 12
    assert json.loads(cli("info", "train", "--json").out)["keys"][0]["settings"] == {"max_side": 40, "quality": 80}
    cli("pack", folder, "train", "--overwrite", "--image-mode", "L", "--workers", 0)
    assert [row["image"].shape for row in bw.open("train")] == [(1, 60, 80 + row) for row in range(6)]


def test_several_sources_are_shuffled_into_parts(cli):
    Path("split=a").mkdir()
    np.save("split=a/x.npy", np.arange(500))
    np.save("y.npy", np.arange(500, 1000))
    orders = []
    for seed in (1, 1, 2):
        cli("pack", "split=a/*.npy", "y.npy", "all", "--overwrite", "--shuffle", "--seed", seed, "--part-size", "2k")
        orders.append(bw.open("all")[:]["data"].tolist())
    assert orders[0] == orders[1] != orders[2] != sorted(orders[2]) == list(range(1000))
    assert len(list(Path("all").glob("*.arrow"))) == 4


def test_numpy_files_get_keys_and_fields(cli):
    pixels = np.stack([photo(12, 16, seed) for seed in range(3)])
    np.save("x.npy", pixels)
    np.save("y.npy", np.arange(3))
    cli("pack", "camera/left=x.npy", "label=y.npy", "train", "--field", "camera/left=image")
    rows = bw.open("train")[:]
    assert torch.equal(rows["camera", "left"], torch.from_numpy(pixels).permute(0, 3, 1, 2))
    assert rows["label"].tolist() == [0, 1, 2]


def test_tables_shards_and_betons_are_packed(cli, fails, folder):
    pq.write_table(pa.table({"a/b": [[1, 2], [3, 4]], "odd": [None, 1]}), "t.parquet")
    assert "--key" in fails("pack", "t.parquet", "table")
    cli("pack", "t.parquet", "table", "--key", '["a/b"]', "--field", '["a/b"]=ragged')
    assert str(bw.open("table").schema) == '{"a/b": ragged int64 [?]}'

    Path("seg.png").write_bytes(encoded(np.full((60, 80), 7, np.uint8), "PNG"))
    with tarfile.open("0.tar", "w") as shard:
        shard.add(folder / "cat" / "0.jpg", "a.jpg")
        shard.add("seg.png", "a.seg.png")
    cli("pack", "*.tar", "shards", "--field", "seg.png=mask")
    assert torch.equal(bw.open("shards")[0]["seg.png"], torch.full((60, 80), 7, dtype=torch.uint8))

    write_beton(Path("x.beton"), {"label": "int"}, [(4,), (5,)])
    cli("pack", "x.beton", "beton")
    assert bw.open("beton")[:]["label"].tolist() == [4, 5]


def test_exif_rotation_can_be_turned_off(cli):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    Path("turned").mkdir()
    Path("turned/a.jpg").write_bytes(encoded(photo(20, 30), exif=exif))
    cli("pack", "turned", "upright")
    cli("pack", "turned", "stored", "--no-exif", "--quality", 90)
    assert [bw.open(name)[0]["image"].shape for name in ("upright", "stored")] == [(3, 30, 20), (3, 20, 30)]


def test_bad_samples_stop_the_pack_or_are_listed(cli, fails, folder):
    for number in range(25):
        (folder / "dog" / f"bad\x1b[2J\n{number}.jpg").write_text("404")
    (folder / "stray.jpg").write_bytes(encoded(photo(8, 8)))
    assert r"bad\u001b[2J\n0.jpg" in fails("pack", folder, "train")
    assert not list(Path().glob("train/*"))

    out, err = cli("pack", folder, "train", "--on-error", "skip")
    assert out.startswith("Packed 6 samples. Left out 26 samples.")
    assert len(err.splitlines()) == 21
    assert not cli("pack", folder, "again", "--on-error", "skip", "--report", "skipped.txt").err
    listed = Path("skipped.txt").read_text().splitlines()
    assert len(listed) == 26
    assert sum("stray.jpg" in line for line in listed) == 1


def test_reencoding_spares_what_jpeg_cannot_hold_and_never_strands_boxes(cli, fails):
    sample = {"image": photo(30, 40), "depth": np.full((30, 40), 999, np.uint16), "boxes": [[1, 2, 30, 20]]}
    pack("scenes", [sample], {"image": F.Image(), "depth": F.Image(), "boxes": F.Boxes()})
    cli("pack", "scenes", "small", "--max-side", 20)
    assert bw.open("small")[0]["boxes"].tolist() == [[0.5, 1, 15, 10]]
    assert '"depth" has 16 bits' in cli("pack", "scenes", "lossy", "--quality", 10).err
    row = bw.open("lossy")[0]
    assert not torch.equal(row["image"], chw(sample["image"]))
    assert (row["depth"].numpy() == 999).all()
    assert "no image to re-encode" in fails("pack", "scenes", "none", "--key", "boxes", "--quality", 10, code=2)


def test_a_forgotten_dest_costs_no_data(fails):
    for name in "ab":
        np.save(f"{name}.npy", np.arange(3))
    assert "b.npy" in fails("pack", "a.npy", "b.npy", "--overwrite")
    assert np.load("b.npy").tolist() == [0, 1, 2]


def test_every_command_takes_a_url(cli, fails, folder, s3_url, s3_options):
    remote = "--storage-options", json.dumps(s3_options)
    assert "no dataset" in fails("info", s3_url, *remote)
    cli("pack", folder, s3_url, *remote)
    assert json.loads(cli("info", s3_url, "--json", *remote).out)["parts"] == 1
    assert "is intact" in cli("verify", s3_url, *remote).out
    cli("preview", s3_url, "--cache-dir", "cache", "--cache-limit", "1G", *remote)
    assert Path("preview.png").exists()
    assert list(Path("cache").rglob("*"))
    assert "samples/s" in cli("bench", s3_url, "--seconds", 0.01, *remote).out
    cli("pack", s3_url, "copy", *remote)
    assert bw.open("copy")[:]["label"].tolist() == [0, 0, 0, 1, 1, 1]
