"""What a release has stored opens in every later one. Never regenerate these files: add new ones beside them."""

import json

import numpy as np
import torch

import batchwire as bw
from batchwire import stages as S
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
