"""What a release has stored opens in every later one. Never regenerate these files: add new ones beside them."""

import io
import json
import re
import shutil

import numpy as np
import PIL.Image
import pyarrow as pa
import torch

import batchwire as bw
from batchwire import stages as S
from batchwire.codecs import jpeg_index
from batchwire.data.store.manifest import INDEXED_VERSION
from batchwire.fields.table import FIELDS
from tests.helpers import ROOT, chw, rows_of

FROZEN = ROOT / "tests" / "frozen"


def ramp(row):
    y, x = np.mgrid[: 20 + row, :36]
    return np.stack([4 * x + 10 * row, 5 * y + 60, 2 * (x + y) + 40], axis=2).astype(np.uint8)


def exact_values(row):
    return {
        "label": torch.tensor(row),
        "next": {"done": torch.tensor(row == 2), "mask": torch.tensor([True, row == 1])},
        "half": torch.tensor([[row, 0.5]], dtype=torch.bfloat16),
        "complex": torch.tensor(row + 2j),
    }


def test_a_dataset_of_format_1_opens_whole():
    ds = bw.open(FROZEN / "dataset-1")
    assert len(ds) == 3
    for row, sample in enumerate(ds):
        torch.testing.assert_close(sample.select(*exact_values(row)).to_dict(), exact_values(row), rtol=0, atol=0)
        assert sample["name"] == f"näme {row}"
        assert torch.equal(sample["raw"], chw(ramp(row)))
        assert (sample["tiled"].float() - chw(ramp(row))).abs().mean() < 3
        assert (sample["turned"].float() - chw(np.rot90(ramp(row), -1))).abs().mean() < 3


def values_of_every_kind(row):
    return {
        "tokens": torch.arange(row, dtype=torch.int32),
        "points": torch.full((2 - row, 3), row + 0.5, dtype=torch.bfloat16),
        "flags": torch.arange(row + 1) == 1,
        "boxes": torch.tensor([[0, 1, 2.5, 3]], dtype=torch.float32).expand(row, 4),
        "mask": torch.arange(4 * (row + 1), dtype=torch.int16).view(-1, 4) - 2,
        "cameras": {
            "depth": torch.from_numpy(np.arange(35, dtype=np.uint16).reshape(1, 5, 7) * 1000 + row),
            "bands": torch.arange(7 * 2 * 5, dtype=torch.uint8).view(7, 2, 5) + row,
            "grey": chw(ramp(0)[:5, :6, 0]),
            "rgba": chw(np.dstack([ramp(0), ramp(0)[:, :, 1]])[:5, :6]),
        },
    }


def python_values(row):
    return {"blob": b"\xff\0" * row, "meta": [None, [1, 2.0], {"ä": {"b": True}}][row], "name": f"näme {row}"}


def test_a_dataset_of_format_1_with_every_kind_of_field_opens_whole():
    ds = bw.open(FROZEN / "dataset-1-fields")
    assert [spec.kind for spec in ds.schema.values()] == [
        *("ragged", "ragged", "ragged", "boxes", "mask", "image", "image", "image", "image", "bytes", "json", "text"),
        "image",
    ]
    assert len(ds) == 3
    for row, sample in enumerate(ds):
        expected = values_of_every_kind(row)
        torch.testing.assert_close(sample.select(*expected).to_dict(), expected, rtol=0, atol=0)
        assert {key: sample[key] for key in python_values(row)} == python_values(row)
        assert (sample["unturned"].float() - chw(ramp(0))).abs().mean() < 3
    assert ds[:]["tokens"].tolist() == [[-100] * 4, [0, -100, -100, -100], [0, 1, -100, -100]]
    assert ds[:]["points"].isnan().all(2).tolist() == [[False, False], [False, True], [True, True]]


def test_a_dataset_of_format_2_is_cropped_with_the_indexes_that_it_stores(monkeypatch):
    """Its JPEGs are 4:2:0 with optimised tables, 4:4:4 with restart markers, and progressive with no index."""
    (part,) = (FROZEN / "dataset-2").glob("part-*")
    files = [cell["bytes"] for cell in pa.ipc.open_file(part).read_all()["image"].to_pylist()]
    built, build = [], jpeg_index.build
    monkeypatch.setattr(jpeg_index, "build", lambda data, count: built.append(data.tobytes()) or build(data, count))
    (batch,) = bw.Loader(FROZEN / "dataset-2", 3, stages=[S.CenterCrop(20)])
    assert batch["label"].tolist() == [0, 1, 2]
    for crop, data in zip(batch["image"], files, strict=True):
        whole = chw(PIL.Image.open(io.BytesIO(data)))
        assert torch.equal(crop, whole[:, round((whole.shape[1] - 20) / 2) :, 38:][:, :20, :20])
    assert set(built) <= {files[2]}


def test_a_dataset_of_format_1_keeps_the_class_names_of_each_key():
    ds = bw.open(FROZEN / "class-names")
    assert (ds.classes, ds["label"].tolist(), ds["colour"].tolist()) == (["cat", "dog"], [1, 0, 1], [2, 0, 1])
    assert bw.open(ds, keys="colour").classes == ["red", "green", "blue"]


def test_an_append_to_a_dataset_of_the_first_release_encodes_its_images_as_that_did(tmp_path):
    folder = shutil.copytree(FROZEN / "image-settings", tmp_path / "ds")
    ds = bw.write(folder, [{"image": ramp(1)}], mode="append", progress=False)
    assert (len(ds), ds[0]["image"].shape) == (3, (3, 10, 18))
    torch.testing.assert_close(ds[2]["image"], ds[1]["image"], rtol=0, atol=2)


def test_every_version_kind_and_member_of_the_format_is_in_a_frozen_dataset_that_is_intact():
    manifests = {path.parent: json.loads(path.read_text()) for path in FROZEN.rglob("manifest.json")}
    fields = [field for manifest in manifests.values() for field in manifest["fields"]]
    assert {manifest["version"] for manifest in manifests.values()} == set(range(1, INDEXED_VERSION + 1))
    assert {field["kind"] for field in fields} == set(FIELDS)
    table = (ROOT / "docs" / "format.md").read_text().partition("| In a field |")[2].partition("\n\n")[0]
    documented = {name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in cell.split(", ")}
    assert {f"`{member}`" for field in fields for member in field} == documented
    for folder in manifests:
        bw.verify(folder, progress=False)


def frozen_loader(**order):
    stages = [S.RandomResizedCrop(4), S.RandomHorizontalFlip(), S.RandomTranslate(1), S.Cutout(1)]
    return bw.Loader(
        FROZEN / "dataset-1", 5, stages=stages, keys=["raw", "label"], indices=[0, 1, 2] * 7, seed=3, **order
    )


ORDERS = {"shuffled": {"shuffle": True}, "weighted": {"weights": range(21)}}


def test_loader_state_of_version_1_resumes_to_the_same_rows_and_draws():
    for name, frozen in json.loads((FROZEN / "loader-state-1.json").read_text()).items():
        loader = frozen_loader(**ORDERS[name])
        loader.load_state_dict(frozen["state"])
        batches = list(loader)
        assert rows_of(batches, "label") == frozen["labels"]
        assert (batches[0]["raw"][:, 0].flatten() - torch.tensor(frozen["red"])).abs().max() <= 1
