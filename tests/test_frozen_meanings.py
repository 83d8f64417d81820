"""Datasets with and without the manifest's `meaning`, and loader states from before it. Never regenerate the files.

`frozen/meanings/unrecorded` and `loader-states.json` were made by release 72b1000, which records no meanings.
"""

import datetime
import json
import shutil

import pyarrow as pa
import pytest
import torch
from torchvision import tv_tensors

import batchwire as bw
from batchwire import stages as S
from tests.helpers import ROOT, pack, rows_of

FROZEN = ROOT / "tests" / "frozen" / "meanings"
DAY = 86_400_000


def times():
    days = [datetime.datetime(1970, 1, day) for day in (1, 2, 3)]
    return pa.table({"when": pa.array(days, pa.timestamp("ms")), "row": [0, 1, 2]})


def poses():
    image = tv_tensors.Image(torch.zeros(1, 2, 4, dtype=torch.uint8))
    return [
        {"image": image, "joints": tv_tensors.KeyPoints([[row, 1.0]], canvas_size=(2, 4)), "row": row}
        for row in range(3)
    ]


def test_recorded_units_open_with_their_counts():
    ds = bw.open(FROZEN / "times")
    assert [spec.meaning for spec in ds.schema.values()] == ["timestamp[ms]", "integer"]
    assert ds[:]["when"].tolist() == [0, DAY, 2 * DAY]


def test_recorded_keypoints_open_as_keypoints():
    assert bw.open(FROZEN / "poses")[:]["joints"].tolist() == [[[row, 1]] for row in range(3)]
    with pytest.raises(bw.PlanError, match='"joints" is "keypoints"'):
        bw.Loader(FROZEN / "poses", stages=[S.RandomHorizontalFlip()])


def test_a_dataset_that_recorded_no_unit_takes_more_times(tmp_path):
    shutil.copytree(FROZEN / "unrecorded", tmp_path / "copy")
    assert pack(tmp_path / "copy", times(), mode="append")[:]["when"].tolist() == [0, DAY, 2 * DAY] * 2
    assert len(bw.open([FROZEN / "unrecorded", FROZEN / "times"])) == 6


@pytest.mark.parametrize(
    ("name", "data"), [("times", times()), ("poses", poses()), ("unrecorded", FROZEN / "unrecorded")]
)
def test_a_state_from_before_meanings_resumes(name, data):
    loader = bw.Loader(data, 1)
    loader.load_state_dict(json.loads((FROZEN / "loader-states.json").read_text())[name])
    assert rows_of(loader) == [[1], [2]]


@pytest.mark.parametrize(("field", "meaning"), [(0, "keypoints"), (1, 7), (1, ["keypoints"])])
def test_a_meaning_that_no_writer_makes_is_damage(tmp_path, field, meaning):
    shutil.copytree(FROZEN / "poses", tmp_path / "copy")
    manifest = json.loads((tmp_path / "copy" / "manifest.json").read_text())
    manifest["fields"][field]["meaning"] = meaning
    (tmp_path / "copy" / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(bw.FormatError, match="manifest"):
        bw.open(tmp_path / "copy")
