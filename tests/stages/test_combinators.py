import pickle

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as F

import batchwire as bw
from batchwire import stages as S
from tests.helpers import MEAN, STD, assert_same_batches, chw, photo
from tests.stages.support import DRAWS, assert_within_rounding, first_batch, load, repeated

FLIP, INVERT = S.RandomHorizontalFlip(1, keys="image"), S.RandomSolarize(0, 1, keys="image")


def shares(stage, *outcomes):
    pixels = photo(5, 6)
    images = load(repeated(pixels, DRAWS), stage)
    found = [(images == outcome(chw(pixels))).flatten(1).all(1).sum().item() for outcome in outcomes]
    assert sum(found) == DRAWS
    return pytest.approx([count / DRAWS for count in found], abs=0.03)


def test_random_apply_applies_all_or_none():
    assert shares(S.RandomApply([FLIP, INVERT], 0.3), lambda x: F.invert(F.hflip(x)), lambda x: x) == [0.3, 0.7]


def test_random_choice_applies_one_by_its_weight_and_nests():
    stage = S.RandomChoice([FLIP, [S.RandomApply(INVERT, 0.25)], S.Pad(3, keys="image")], p=[1, 4, 0])
    assert shares(stage, F.hflip, F.invert, lambda x: x) == [0.2, 0.2, 0.6]


def test_choices_that_each_give_one_size_form_a_batch(lossless, photos):
    images = load(lossless, S.RandomChoice([S.Resize((9, 9)), S.CenterCrop(9)]))
    cropped = [torch.equal(got, F.center_crop(chw(pixels), 9)) for got, pixels in zip(images, photos, strict=True)]
    assert 0 < sum(cropped) < len(photos)
    for got, pixels, is_crop in zip(images, photos, cropped, strict=True):
        if not is_crop:
            assert_within_rounding(got, F.resize(chw(pixels).float(), (9, 9)))


def test_views_are_independent_and_leave_each_other_alone(lossless, photos):
    crop = [S.RandomResizedCrop(16), S.ColorJitter(0.5)]
    views = S.Views({"a": crop, "b": crop, "dark": [S.ColorJitter((0, 0)), S.CenterCrop(4)], "plain": S.CenterCrop(8)})
    batch = first_batch(lossless, views, S.Convert("float32"))
    assert list(batch.keys(True, True)) == [*((name, "image") for name in ("a", "b", "dark", "plain")), "label"]
    assert (batch["a", "image"] != batch["b", "image"]).flatten(1).any(1).all()
    assert not batch["dark", "image"].any()
    assert torch.equal(batch["plain", "image"], torch.stack([F.center_crop(chw(rgb), 8) for rgb in photos]).float())


def test_a_view_takes_its_mask_along():
    pixels = photo(30, 40)
    ds = bw.open(
        [{"image": pixels, "mask": pixels[..., 0]}] * 4, fields={"image": bw.fields.Image(), "mask": bw.fields.Mask()}
    )
    for view in first_batch(ds, S.RandomVerticalFlip(), S.Views({name: S.RandomCrop(9) for name in "ab"})).values():
        assert torch.equal(view["image"][:, 0], view["mask"])


def add_noise(sample, rng):
    return {**sample, "noise": rng.random()}


def darken(image, rng):
    image[rng.integers(0, image.shape[0])] = 0


def test_a_whole_recipe_gives_the_same_bits_at_any_split_and_after_pickling(tiled):
    view = [
        S.RandomResizedCrop(24),
        S.RandomApply([S.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        S.RandomChoice([S.GaussianBlur(5), S.RandAugment(), S.Kernel(darken)]),
        S.RandomCrop(20, 2, padding_mode="reflect"),
        S.PerSample(add_noise),
    ]
    stages = [S.Views({"a": view, "b": view}), S.Normalize(MEAN, STD), S.RandomErasing(value="random")]
    whole = bw.Loader(tiled, 10, shuffle=True, stages=stages, num_workers=0)
    expected = whole.peek()
    assert len(np.unique([expected[name, "noise"] for name in "ab"])) == 20
    assert_same_batches([torch.cat(list(bw.Loader(tiled, 3, shuffle=True, stages=stages, num_workers=3)))], [expected])
    ranks = [bw.Loader(tiled, 5, shuffle=True, stages=stages, shard=(rank, 2)).peek() for rank in range(2)]
    assert_same_batches([torch.cat(ranks)], [expected])
    assert_same_batches(pickle.loads(pickle.dumps(whole)), [expected])


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (S.RandomApply(S.Resize((4, 4))), '"image" varies in size'),
        (S.RandomApply([S.Grayscale(), S.Grayscale(3)]), "Use RandomGrayscale"),
        (S.RandomApply(S.PerSample(add_noise)), "only the sizes of images may change"),
        (S.RandomApply([S.Pad(0), S.Normalize(0, 1)]), r"stage 1\.1, Normalize: it must apply to every sample"),
        (S.RandomChoice([S.Pad(0), abs]), r"stage 1\.1\.0, .* is not a stage"),
        (S.Views({"label": []}), 'the view "label" clashes'),
        (S.Views({"a": S.Cutout(9)}), r'stage 1\."a"\.0, Cutout: \("a", "image"\) is 8x8'),
        (S.Views({"a": S.MixUp()}), "Move it after Views"),
    ],
    ids=str,
)
def test_an_impossible_combination_is_refused(lossless, stage, message):
    with pytest.raises(bw.PlanError, match=message):
        bw.Loader(lossless, stages=[S.CenterCrop(8), stage])
