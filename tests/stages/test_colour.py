import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from batchwire import stages as S
from batchwire.pixels import programs
from tests.helpers import MEAN, STD, chw, photo
from tests.stages.support import (
    DRAWS,
    assert_same_distribution,
    assert_within_rounding,
    load,
    programs_of,
    repeated,
    replay,
    torchvision_draws,
)

AS_IMAGE = S.RandomHorizontalFlip(0, keys="image")
FIXED = [
    *(
        ("ColorJitter", {name: (factor, factor)})
        for name in ("brightness", "contrast", "saturation")
        for factor in (0, 0.6, 1.7)
    ),
    *(("ColorJitter", {"hue": (turns, turns)}) for turns in (-0.5, -0.07, 0.2, 0.5)),
    ("Grayscale", {}),
    ("Grayscale", {"num_output_channels": 3}),
    ("RandomGrayscale", {"p": 1}),
    *(("RandomSolarize", {"threshold": threshold, "p": 1}) for threshold in (0, 100.5, 255)),
    ("GaussianBlur", {"kernel_size": 23, "sigma": 1.7}),
    ("GaussianBlur", {"kernel_size": (3, 9), "sigma": 3.0}),
    ("GaussianBlur", {"kernel_size": 5, "sigma": 0.1}),
]


@pytest.mark.parametrize(("name", "arguments"), FIXED, ids=str)
@pytest.mark.parametrize("channels", [1, 3])
def test_each_stage_agrees_with_torchvision_at_fixed_parameters(name, arguments, channels):
    for seed in range(2):
        pixels = photo(61, 83, seed)[..., :channels].copy()
        (got,) = load(repeated(pixels, 1), getattr(S, name)(**arguments, keys="image"))
        with torch.random.fork_rng(devices=[]):
            assert_within_rounding(got, getattr(v2, name)(**arguments)(chw(pixels)))


def test_jitter_applies_its_ops_in_the_order_drawn():
    pixels, stage = photo(40, 50, 1), S.ColorJitter(0.4, 0.4, 0.4, 0.1, keys="image")
    for got, program in zip(load(repeated(pixels, 12), stage), programs_of(stage, 40, 50, range(12)), strict=True):
        expected = chw(pixels)
        for op in program:
            expected = replay(op, expected)
        assert_within_rounding(got, expected, odd_share=0.01)  # A later op can widen a difference of one level.


def test_jitter_draws_as_torchvision_does():
    arguments = (0.4, (0.5, 0.7), 1.5, 0.1)
    ours, theirs = (
        programs_of(S.ColorJitter(*arguments), 8, 8, range(DRAWS)),
        torchvision_draws(v2.ColorJitter(*arguments), 8, 8),
    )
    codes = {
        "brightness": programs.BRIGHTNESS,
        "contrast": programs.CONTRAST,
        "saturation": programs.SATURATION,
        "hue": programs.HUE,
    }
    for number, (name, code) in enumerate(codes.items()):
        assert_same_distribution(ours["amount"][ours["code"] == code], [params[f"{name}_factor"] for params in theirs])
        assert_same_distribution(
            (ours["code"] == code).argmax(1), [params["fn_idx"].tolist().index(number) for params in theirs]
        )
    assert len(np.unique(ours["code"], axis=0)) == 24


def test_blur_draws_as_torchvision_does():
    theirs = [params["sigma"][0] for params in torchvision_draws(v2.GaussianBlur(5), 8, 8)]
    assert_same_distribution(programs_of(S.GaussianBlur(5), 8, 8, range(DRAWS))["amount"][:, 0], theirs)


@pytest.mark.parametrize("stage", [S.RandomGrayscale(0.3), S.RandomSolarize(0, 0.3)], ids=str)
def test_p_is_the_share_of_images_that_change(stage):
    pixels = np.array([[[200, 10, 10]]], np.uint8)
    changed = (load(repeated(pixels, DRAWS), AS_IMAGE, stage) != chw(pixels)).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(0.3, abs=0.03)


def test_a_blur_wider_than_the_image_reflects_again():
    pixels = photo(2, 3)
    (got,) = load(repeated(pixels, 1), S.GaussianBlur(9, 2.0, keys="image"))
    padded = chw(np.pad(pixels, ((4, 4), (4, 4), (0, 0)), "reflect"))
    assert_within_rounding(got, F.gaussian_blur(padded, 9, 2.0)[:, 4:-4, 4:-4])


def test_colour_stages_fit_between_geometry_and_normalisation(lossless, photos):
    ours = [
        S.ColorJitter((1.2, 1.2)),
        S.CenterCrop(30),
        S.Grayscale(),
        S.Grayscale(3),
        S.Pad(2, 7),
        S.Normalize(MEAN, STD),
    ]
    for got, pixels in zip(load(lossless, *ours), photos, strict=True):
        grey = F.rgb_to_grayscale(F.center_crop(F.adjust_brightness(chw(pixels), 1.2), 30), 3)
        torch.testing.assert_close(got, F.normalize(F.pad(grey, 2, 7) / 255, MEAN, STD), rtol=0, atol=0.02)
