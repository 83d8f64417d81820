import numpy as np
import pytest
import torch
from scipy.stats import kstest
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import batchwire as bw
from batchwire import stages as S
from tests.helpers import MEAN, STD, chw, photo
from tests.stages.support import DRAWS, assert_same_distribution, drawn, load, repeated, torchvision_draws

MODES = ["constant", "edge", "reflect", "symmetric"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [3, (2, 5), (1, 0, 4, 7)], ids=str)
def test_pad_and_vertical_flip_agree_with_torchvision(padding, mode):
    pixels = photo(12, 17)
    (got,) = load(
        repeated(pixels, 1), S.RandomVerticalFlip(1, keys="image"), S.Pad(padding, 9, mode), S.RandomHorizontalFlip(1)
    )
    assert torch.equal(got, F.hflip(v2.Pad(padding, 9, mode)(F.vflip(chw(pixels)))))


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_margin_wider_than_the_image_is_as_in_numpy(mode):
    pixels = photo(1, 3)
    (got,) = load(repeated(pixels, 1), S.Pad(8, padding_mode=mode, keys="image"))
    assert torch.equal(got, chw(np.pad(pixels, ((8, 8), (8, 8), (0, 0)), mode)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("arguments", [(10, None, False), (12, 4, False), ((20, 9), (1, 2), True)], ids=str)
def test_random_crop_gives_torchvisions_crops(arguments, mode):
    pixels = photo(12, 14)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        crop = v2.RandomCrop(*arguments, 77, mode)
        theirs = torch.stack([crop(chw(pixels)) for _ in range(1200)])
    ours = load(repeated(pixels, 1200), S.RandomCrop(*arguments, 77, mode, keys="image"))
    assert torch.equal(ours.unique(dim=0), theirs.unique(dim=0))


def test_random_crop_draws_as_torchvision_does():
    arguments = ((50, 20), (1, 2, 3, 4), True)
    theirs = torchvision_draws(v2.RandomCrop(*arguments), 30, 60)
    down, across = drawn(S.RandomCrop(*arguments), 30, 60, range(DRAWS))
    assert_same_distribution(down["offset"], [params["top"] - params["padding"][1] for params in theirs])
    assert_same_distribution(across["offset"], [params["left"] - params["padding"][0] for params in theirs])


def test_an_image_smaller_than_the_crop_is_named(lossless):
    with pytest.raises(bw.StageError, match=r"sample 2 .*RandomCrop.*pad_if_needed=True"):
        load(lossless, S.RandomCrop(100))


def test_erasing_draws_as_torchvision_does():
    down, across = drawn(S.RandomErasing(1), 40, 70, range(DRAWS))
    theirs = torchvision_draws(v2.RandomErasing(1), 40, 70)
    for axis, begin, side in ((down, "i", "h"), (across, "j", "w")):
        assert_same_distribution(axis["hole_begin"], [params[begin] for params in theirs])
        assert_same_distribution(axis["hole_end"] - axis["hole_begin"], [params[side] for params in theirs])
    assert (drawn(S.RandomErasing(0.2), 40, 70, range(DRAWS))[0]["hole_end"] > 0).mean() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("value", [(1.0, -2.0, 0.5), "random"], ids=str)
def test_erasing_paints_its_rectangle_and_nothing_else(value, layout):
    pixels, stage = photo(40, 70), S.RandomErasing(0.8, value=value)
    images = load(repeated(pixels, 20), S.Normalize(MEAN, STD, keys="image"), stage, memory_format=layout)
    normalised, painted = F.normalize(chw(pixels) / 255, MEAN, STD), []
    for got, down, across in zip(images, *drawn(stage, 40, 70, range(20)), strict=True):
        (top, bottom), (left, right) = (axis[["hole_begin", "hole_end"]].tolist() for axis in (down, across))
        hole = got[:, top:bottom, left:right]
        painted.append(hole)
        colour = hole if value == "random" else torch.tensor(value)[:, None, None]
        torch.testing.assert_close(got, F.erase(normalised, top, left, bottom - top, right - left, colour))
    if value == "random":
        noise = torch.cat([hole.flatten(1) for hole in painted], 1)
        assert kstest(noise.flatten(), "norm").pvalue > 0.001
        assert (noise.corrcoef() - torch.eye(3)).abs().max() < 0.05
