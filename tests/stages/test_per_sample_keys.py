"""`PerSample` on some keys and with declared fields, and replacing a loader's stages."""

import numpy as np
import pytest
import torch

import batchwire as bw
from batchwire import stages as S
from batchwire.fields import Array, Boxes, Image, Ragged
from tests.helpers import chw, encoded, pack, photo, rows_of


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    samples = [{"image": photo(20, 24, row), "caption": "abcdef"[: row + 1], "row": row} for row in range(6)]
    return pack(tmp_path_factory.mktemp("captioned"), samples, {"image": Image()})


def tokenise(sample, rng):
    (caption,) = sample.values()
    return {key: list(caption.encode()) for key in ("ids", "labels")}


TOKENISE = S.PerSample(tokenise, keys="caption", fields={"ids": Ragged("int32"), "labels": Ragged(pad_value=-100)})


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize(
    "crop", [S.RandomResizedCrop(8), S.Views({"a": [S.RandomCrop(8)], "b": [S.RandomCrop(4)]})], ids=["crop", "views"]
)
def test_a_function_of_one_key_leaves_the_images_as_they_are_without_it(captioned, crop, processes):
    plain = bw.Loader(captioned, 6, stages=[crop, S.Normalize(0.5, 0.5)])
    loader = bw.Loader(captioned, 6, stages=[crop, TOKENISE, S.Normalize(0.5, 0.5)], processes=processes)
    (expected,), (batch,) = plain, loader
    assert "caption" not in batch
    assert (batch.select(*expected.exclude("caption").keys(True, True)) == expected.exclude("caption")).all()
    assert batch["labels"][1].tolist() == [97, 98, -100, -100, -100, -100]
    assert (batch["ids"].dtype, batch["ids_length"].tolist()) == (torch.int32, [1, 2, 3, 4, 5, 6])


def test_the_images_stay_fused_around_it(captioned):
    loader = bw.Loader(captioned, 6, stages=[S.RandomResizedCrop(8), TOKENISE, S.Normalize(0.5, 0.5)])
    assert "decode + RandomResizedCrop + Normalize" in str(loader.plan)


def test_a_function_of_the_image_sees_the_stages_before_it(captioned):
    invert = S.PerSample(lambda sample, rng: {"image": 255 - sample["image"]}, keys="image")
    (plain,), (batch,) = (bw.Loader(captioned, 6, stages=[S.RandomCrop(8), *more]) for more in ([], [invert]))
    assert torch.equal(batch["image"], 255 - plain["image"])
    assert list(batch.keys()) == ["image", "caption", "row"]


def test_a_declared_image_may_be_returned_as_a_file(captioned):
    def fetch(sample, rng):
        return {"other": encoded(photo(9, 9, int(sample["row"])), "PNG")}

    (batch,) = bw.Loader(captioned, 6, stages=[S.PerSample(fetch, keys="row", fields={"other": Image()})])
    assert torch.equal(batch["other"][4], chw(photo(9, 9, 4)))


def test_a_declared_image_cannot_shrink_away_from_its_boxes():
    data = bw.open([{"image": photo(20, 20), "boxes": [[0, 0, 20, 20]]}], fields={"image": Image(), "boxes": Boxes()})
    shrink = S.PerSample(lambda sample, rng: sample, keys="image", fields={"image": Image(max_side=10)})
    with pytest.raises(bw.PlanError, match=r'"boxes" would stay.*Resize\(None, max_size=10\)'):
        bw.Loader(data, stages=[shrink])
    assert bw.Loader(data, stages=[shrink], keys="image").peek()["image"].shape == (1, 3, 10, 10)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda sample, rng: sample, {"keys": "text"}, 'unknown key "text"'),
        (lambda sample, rng: {"row": 1}, {"keys": "caption"}, 'not given "row". Add it to keys='),
        (lambda sample, rng: sample, {"fields": {"ids": Ragged()}}, 'fields= names "ids", which it did not return'),
        (lambda sample, rng: {"x": np.ones(2)}, {"fields": {"x": Array("int64")}}, '"x": found float64'),
        (
            tokenise,
            {"keys": "caption", "fields": {"ids": Ragged(length=4), "labels": Ragged()}},
            "sample 4.*5 items",
        ),
    ],
)
def test_what_does_not_fit_is_named(captioned, function, options, message):
    with pytest.raises(bw.BatchwireError, match=message):
        list(bw.Loader(captioned, 6, stages=[S.PerSample(function, **options)]))


def test_replaced_stages_keep_the_epoch_and_refused_ones_change_nothing(captioned):
    loader, large = (bw.Loader(captioned, 6, True, stages=[S.RandomCrop(size)]) for size in (4, 8))
    assert rows_of(loader) == rows_of(large)
    loader.set_stages([S.RandomCrop(8)])
    with pytest.raises(bw.PlanError, match="keys="):
        loader.set_stages([S.RandomCrop(2, keys="none")])
    assert loader.plan.schema == large.plan.schema
    assert torch.equal(next(iter(loader))["image"], next(iter(large))["image"])
