import collections

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency
from torchvision.transforms import InterpolationMode, v2

from batchwire import stages as S
from batchwire.pixels import programs
from tests.helpers import chw, photo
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

TIES = 0.005


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomRotation", {"degrees": (17, 17)}),
        ("RandomRotation", {"degrees": (180, 180)}),
        ("RandomRotation", {"degrees": (-100, -100), "center": (5, 30), "fill": (1, 2, 3)}),
        ("RandomAffine", {"degrees": (17, 17), "scale": (0.7, 0.7), "fill": 200}),
        ("RandomAffine", {"degrees": (-8, -8), "scale": (1.3, 1.3), "shear": (11, 11, -23, -23), "center": (20, 3)}),
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", [InterpolationMode.NEAREST, InterpolationMode.BILINEAR], ids=str)
def test_rotation_and_affine_agree_with_torchvision(name, arguments, mode):
    pixels = photo(61, 83)
    (got,) = load(repeated(pixels, 1), getattr(S, name)(**arguments, interpolation=mode, keys="image"))
    with torch.random.fork_rng(devices=[]):
        expected = getattr(v2, name)(**arguments, interpolation=mode)(chw(pixels))
        covered = getattr(v2, name)(**{**arguments, "fill": 0}, interpolation=mode)(torch.ones(3, 61, 83))
    away_from_edge = (covered < 1e-6) | (covered > 1 - 1e-4)  # torchvision fades that one pixel twice.
    assert away_from_edge.float().mean() > 0.9
    assert_within_rounding(got[away_from_edge], expected[away_from_edge], TIES)


def test_the_edge_of_a_bilinear_warp_blends_with_the_fill():
    white = np.full((9, 9, 3), 255, np.uint8)
    assert (load(repeated(white, 1), S.RandomRotation((30, 30), "bilinear", fill=255, keys="image")) == 255).all()


def test_affine_draws_as_torchvision_does():
    arguments = (20, (0.1, 0.3), (0.8, 1.5), (-5, 10, 3, 4))
    ours = programs_of(S.RandomAffine(*arguments), 40, 90, range(DRAWS))[:, 0]
    theirs = torchvision_draws(v2.RandomAffine(*arguments), 40, 90)
    for name in ("angle", "scale"):
        assert_same_distribution(ours[name], [params[name] for params in theirs])
    for axis, name in enumerate("xy"):
        assert_same_distribution(ours[f"shift_{name}"], [params["translate"][axis] for params in theirs])
        assert_same_distribution(ours[f"shear_{name}"], [params["shear"][axis] for params in theirs])
    turned = -programs_of(S.RandomRotation((5, 60)), 8, 8, range(DRAWS))["angle"][:, 0]
    assert_same_distribution(
        turned, [params["angle"] for params in torchvision_draws(v2.RandomRotation((5, 60)), 8, 8)]
    )


POLICIES = [
    ("RandAugment", {"num_ops": 1}),
    ("RandAugment", {"num_ops": 1, "magnitude": 27}),
    ("TrivialAugmentWide", {"num_magnitude_bins": 4}),
]


@pytest.mark.parametrize(("name", "arguments"), POLICIES, ids=str)
def test_a_policy_gives_torchvisions_images_as_often_as_torchvision(name, arguments):
    """By pixels alone: each of torchvision's results is matched to the nearest of ours."""
    pixels = photo(24, 32, 1) // 2 + 40  # Even sides, or a quarter turn would land between pixels.
    ours, counts = load(repeated(pixels, DRAWS), getattr(S, name)(**arguments, keys="image")).unique(
        dim=0, return_counts=True
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        policy = getattr(v2, name)(**arguments)
        theirs = torch.stack([policy(chw(pixels)) for _ in range(DRAWS // 2)])
    nearest = torch.cdist(theirs.flatten(1).float(), ours.flatten(1).float(), p=1).argmin(1)
    for got, expected in zip(ours[nearest], theirs, strict=True):
        assert_within_rounding(got, expected, odd_share=0.04)
    matched = collections.Counter(nearest.tolist())
    assert len(matched) == len(ours)
    assert chi2_contingency([counts.tolist(), [matched[i] for i in range(len(ours))]]).pvalue > 0.001


@pytest.mark.parametrize("channels", [1, 3])
def test_randaugment_runs_its_ops_one_after_another(channels):
    pixels, stage = photo(70, 90)[..., :channels].copy(), S.RandAugment(3, fill=128, keys="image")
    written = programs_of(stage, 70, 90, range(40))
    assert set(written["code"].flat) == set(range(12)) - {programs.HUE, programs.BLUR}
    for got, program in zip(load(repeated(pixels, 40), stage), written, strict=True):
        expected = chw(pixels)
        for op in program:
            expected = replay(op, expected, fill=128)
        assert (got.float() - expected).abs().mean() < 0.5
