"""`Normalize` on keys that are no images, against NumPy in float64."""

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from tests.helpers import MEAN, STD, assert_same_batches, lazy_device
from tests.stages.support import first_batch

ROWS = 12
VALUES = np.random.default_rng(0).normal([5, -300, 0], [1, 20, 0.01], (ROWS, 3))


def by_stats(dataset, key="x", **options):
    stats = dataset.stats(key)
    return S.Normalize(stats["mean"], stats["std"], keys=key, **options)


def standardized(values, of=None):
    of = np.asarray(values if of is None else of, np.float64)
    return torch.from_numpy((values - of.mean(0)) / of.std(0)).float()


@pytest.mark.parametrize(
    "values",
    [
        VALUES.astype(np.float32),
        VALUES[:, 0].astype(np.float32),
        VALUES[:, :1].astype(np.float16),
        VALUES.reshape(ROWS // 2, 2, 3),
        VALUES + 1e9,
        (VALUES * 1000).astype(np.int64) + 2**40,
        (VALUES * 1000).astype(np.int64).astype(np.uint8),
        np.random.default_rng(1).integers(256, size=(ROWS, 6, 8, 3), dtype=np.uint8),
        VALUES > [5, -300, 0],
    ],
    ids=lambda values: f"{values.dtype}{list(values.shape[1:])}",
)
def test_the_stats_of_a_key_give_it_mean_0_and_std_1(values):
    dataset = bw.open({"x": values})
    torch.testing.assert_close(first_batch(dataset, by_stats(dataset))["x"], standardized(values), atol=1e-5, rtol=1e-5)


def test_a_window_takes_the_stats_of_its_rows_or_its_own():
    dataset = bw.open({"x": VALUES})
    windows = dataset.windows({"x": range(3)}, None)
    stacked = windows["x"].numpy()
    torch.testing.assert_close(first_batch(windows, by_stats(dataset))["x"], standardized(stacked, VALUES))
    torch.testing.assert_close(first_batch(windows, by_stats(windows))["x"], standardized(stacked))


def double(sample, rng):
    return {"x": 2 * sample["x"]}


@pytest.mark.parametrize("field", [F.Ragged(), F.Ragged(length=6, pad_value=-7)], ids=["longest", "fixed"])
def test_the_items_of_a_ragged_key_are_normalised_and_its_padding_is_not(field):
    pieces = np.split(VALUES, [3, 3, 8])
    dataset = bw.open([{"x": piece} for piece in pieces], fields={"x": field})
    stages = [S.Convert("float32", keys="x"), by_stats(dataset), S.PerSample(double)]
    for options in ({}, {"processes": 1}):
        batch = first_batch(dataset, *stages, **options)
        assert batch["x_length"].tolist() == [3, 0, 5, 4]
        for row, piece in zip(batch["x"], pieces, strict=True):
            torch.testing.assert_close(row[: len(piece)], 2 * standardized(piece, VALUES), atol=1e-4, rtol=0)
            assert (row[len(piece) :] == field.pad_value).all()
    assert first_batch(dataset.select([1]), stages[1])["x_length"].tolist() == [0]


def test_a_number_that_never_varies_becomes_0():
    dataset = bw.open({"x": np.column_stack([VALUES[:, 0], np.full(ROWS, 0.1)])})
    assert not first_batch(dataset, by_stats(dataset))["x"][:, 1].any()


def test_it_gives_the_same_on_a_device_after_per_batch_and_for_all_under_a_key():
    dataset = bw.open({"x": {"a": VALUES.astype(np.float32), "b": VALUES.astype(np.float32).reshape(ROWS, 1, 1, 3)}})
    stage = S.Normalize([1, 2, 3], [2, 4, 8], "bfloat16", keys="x")
    expected = first_batch(dataset, stage)
    assert torch.equal(
        expected["x", "a"], ((dataset["x", "a"] - torch.tensor([1, 2, 3])) / 2 ** torch.arange(1, 4)).bfloat16()
    )
    assert_same_batches([first_batch(dataset, S.PerBatch(lambda batch: batch), stage)], [expected])
    assert_same_batches([first_batch(dataset, stage, device=lazy_device()).cpu()], [expected])


def test_images_take_stats_with_sides_of_1_and_torchvisions_floats_go_by_channel():
    pixels = torch.arange(27, dtype=torch.uint8).view(3, 3, 3)
    expected = v2.Normalize(MEAN, STD)(pixels / 255)
    shaped = S.Normalize(np.reshape(MEAN, (3, 1, 1)), torch.tensor(STD).view(3, 1, 1))
    torch.testing.assert_close(first_batch([{"x": tv_tensors.Image(pixels)}], shaped)["x"][0], expected)
    floats = [{"x": tv_tensors.Video(pixels[None] / 255)}]
    torch.testing.assert_close(first_batch(floats, S.Normalize(MEAN, STD, keys="x"))["x"][0, 0], expected)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([S.Normalize([0, 0], 1, keys="x")], r'"x" is float64 \[3\], but mean has shape \[2\]'),
        ([S.Normalize(0, np.ones((2, 3)), keys="x")], r"std has shape \[2, 3\]"),
        ([S.Normalize(0, np.ones((2, 1)), keys="words")], r"std has shape \[2, 1\]"),
        ([S.Normalize(0, 1, keys="z")], "only real numbers"),
        ([S.Normalize(0, 1, keys=["x", "image"])], '"image" is image .* but "x" is a vector'),
        ([S.Normalize(0, 0, keys="image")], "std must be other than 0"),
        ([S.Normalize(np.zeros((3, 8, 8)), 1, keys="image")], "a value for each channel"),
        ([S.Normalize(np.zeros(8), 1, keys="grid"), S.CenterCrop(4, keys="grid")], "number by number"),
        ([S.PerBatch(lambda batch: batch), S.Normalize(0, 1, keys="words")], "its padding would change"),
    ],
)
def test_stats_that_do_not_suit_the_key_are_refused(stages, message):
    pixels = torch.zeros(3, 8, 8, dtype=torch.uint8)
    sample = {
        "x": VALUES[0],
        "z": np.ones(2, complex),
        "words": [1],
        "image": tv_tensors.Image(pixels),
        "grid": pixels[0],
    }
    with pytest.raises(bw.PlanError, match=message):
        bw.Loader(bw.open([sample], fields={"words": F.Ragged()}), stages=stages)


@pytest.mark.parametrize("mean", [[[0, 1], [2]], [[0, float("nan")]], [[]]])
def test_a_mean_that_is_no_array_of_numbers_is_refused(mean):
    with pytest.raises(bw.PlanError, match="mean must be a finite number"):
        S.Normalize(mean, 1, keys="x")
