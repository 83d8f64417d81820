import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

import batchwire as bw
from batchwire import stages as S
from tests.helpers import chw, pack, photo
from tests.stages.support import assert_within_rounding, drawn, load, repeated

BICUBIC = InterpolationMode.BICUBIC


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([S.Resize((224, 224))], [v2.Resize((224, 224))]),
        ([S.Resize((7, 40))], [v2.Resize((7, 40))]),
        ([S.Resize((1, 1))], [v2.Resize((1, 1))]),
        ([S.Resize((64, 100))], [v2.Resize((64, 100))]),
        ([S.CenterCrop(224, resize=256)], [v2.Resize(256), v2.CenterCrop(224)]),
        ([S.CenterCrop((30, 51), resize=33)], [v2.Resize(33), v2.CenterCrop((30, 51))]),
        ([S.Resize(40), S.CenterCrop(35)], [v2.Resize(40), v2.CenterCrop(35)]),
        ([S.CenterCrop(60), S.Resize(20)], [v2.CenterCrop(60), v2.Resize(20)]),
        ([S.Resize(48), S.Resize((20, 21))], [v2.Resize(48), v2.Resize((20, 21))]),
    ],
    ids=str,
)
def test_resizing_agrees_with_torchvision(lossless, photos, ours, theirs):
    for got, pixels in zip(load(lossless, *ours), photos, strict=True):
        expected = chw(pixels)
        for transform in theirs:
            expected = transform(expected.float()).round()
        assert_within_rounding(got, expected)
    uint8 = torch.stack([v2.Compose(theirs)(chw(pixels)) for pixels in photos])
    assert (load(lossless, *ours).float() - uint8).abs().mean() < 0.5


@pytest.mark.parametrize("size", [(20, 30), (150, 200)])
def test_bicubic_agrees_with_torchvision(lossless, photos, size):
    for got, pixels in zip(load(lossless, S.Resize(size, BICUBIC)), photos, strict=True):
        assert_within_rounding(got, F.resize(chw(pixels).float(), size, BICUBIC).clamp(0, 255))


@pytest.mark.parametrize(("height", "width"), [(30, 90), (90, 31), (40, 40)])
@pytest.mark.parametrize("max_size", [None, 21, 50])
def test_the_shorter_side_and_max_size_give_torchvisions_size(height, width, max_size):
    pixels = photo(height, width)
    got = load(repeated(pixels, 1), S.Resize(20, max_size=max_size, keys="image"))[0]
    assert_within_rounding(got, F.resize(chw(pixels).float(), [20], max_size=max_size))


@pytest.mark.parametrize("size", [1, 8, 9, (50, 61), (130, 7), 600])
def test_center_crop_equals_torchvisions_padding_included(lossless, photos, size):
    expected = torch.stack([v2.CenterCrop(size)(chw(pixels)) for pixels in photos])
    assert torch.equal(load(lossless, S.CenterCrop(size)), expected)


def test_random_resized_crop_is_torchvisions_resized_crop_of_its_box(lossless, photos):
    stage = S.RandomResizedCrop((48, 64))
    for position, (got, pixels) in enumerate(zip(load(lossless, stage), photos, strict=True)):
        (down,), (across,) = drawn(stage, *pixels.shape[:2], [position])
        box = (int(down["start"]), int(across["start"]), int(down["span"]), int(across["span"]))
        assert_within_rounding(got, F.resized_crop(chw(pixels).float(), *box, [48, 64]))


@pytest.mark.parametrize(
    ("height", "width", "scale"), [(375, 500, (0.08, 1)), (40, 400, (0.08, 1)), (400, 40, (0.9, 1))]
)
def test_random_resized_crop_draws_from_torchvisions_distribution(height, width, scale):
    down, across = drawn(S.RandomResizedCrop(8, scale), height, width, range(3000))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        boxes = [v2.RandomResizedCrop(8, scale).make_params([torch.empty(1, height, width)]) for _ in range(3000)]
    ours = {"top": down["start"], "left": across["start"], "height": down["span"], "width": across["span"]}
    for name, values in ours.items():
        assert ks_2samp(values, [box[name] for box in boxes]).statistic < 0.05, name


@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_flip_mirrors_with_probability_p(p):
    pixels = photo(9, 45)
    images = load(repeated(pixels, 2000), S.RandomHorizontalFlip(p, keys="image"))
    flipped, kept = ((images == image).flatten(1).all(1) for image in (F.hflip(chw(pixels)), chw(pixels)))
    assert (flipped ^ kept).all()
    assert flipped.float().mean() == pytest.approx(p, abs=0.03 if 0 < p < 1 else 0)


def assert_uniform_over(images, candidates):
    counts = (images[:, None] == torch.stack(candidates)).flatten(2).all(2).sum(0)
    assert counts.sum() == len(images)
    assert 0.6 < counts.min() / counts.float().mean() < counts.max() / counts.float().mean() < 1.4


def test_translate_is_a_random_crop_of_the_padded_image():
    pixels = photo(10, 12)
    padded = F.pad(chw(pixels), [2], fill=[1, 2, 3])
    candidates = [F.crop(padded, top, left, 10, 12) for top in range(5) for left in range(5)]
    assert_uniform_over(load(repeated(pixels, 2500), S.RandomTranslate(2, (1, 2, 3), keys="image")), candidates)


def test_cutout_is_an_erase_anywhere_inside():
    pixels = photo(6, 8)
    candidates = [F.erase(chw(pixels), top, left, 3, 4, torch.tensor(9)) for top in range(4) for left in range(5)]
    assert_uniform_over(load(repeated(pixels, 2000), S.Cutout((3, 4), 9, keys="image")), candidates)


def apply_slowly(image, stages, position):
    """Each stage on its own, by torchvision, with the parameters that the stage draws."""
    stage_number = 0
    for stage in stages:
        (down,), (across,) = drawn(stage, *image.shape[1:], [position], stage_number)
        stage_number += stage.random
        size = [int(down["size"]), int(across["size"])]
        fill = torch.tensor(stage.fill).view(-1, 1, 1)
        if stage.resizes:
            box = (down["start"], across["start"], down["span"], across["span"])
            image = F.resized_crop(image, *map(int, box), size).round()
        elif isinstance(stage, S.CenterCrop):
            image = F.center_crop(image, size)
        elif isinstance(stage, S.RandomTranslate):
            image = (
                F.crop(F.pad(image - fill, [50]), 50 + int(down["offset"]), 50 + int(across["offset"]), *size) + fill
            )
        elif isinstance(stage, S.Cutout):
            image = F.erase(image, int(down["hole_begin"]), int(across["hole_begin"]), 2, 2, fill)
        elif across["step"] < 0:
            image = F.hflip(image)
    return image


sides, fills = st.tuples(st.integers(2, 40), st.integers(2, 40)), st.sampled_from([0, 200])
any_stage = st.one_of(
    st.builds(S.Resize, sides),
    st.builds(S.CenterCrop, sides),
    st.builds(S.RandomResizedCrop, sides),
    st.builds(S.RandomHorizontalFlip),
    st.builds(S.RandomTranslate, st.sampled_from([1, 5, 45]), fills),
    st.builds(S.Cutout, st.just(2), fills),
)


@settings(max_examples=250)
@given(
    stages=st.lists(any_stage, min_size=1, max_size=6),
    size=sides,
    channels=st.integers(1, 4),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_any_chain_of_stages_fuses_to_what_they_do_one_by_one(stages, size, channels, layout):
    pixels = np.tile(photo(*size), 2)[:, :, :channels].copy()
    images = load(repeated(pixels, 4), S.CenterCrop(size, keys="image"), *stages, memory_format=layout)
    assert images.is_contiguous(memory_format=layout)
    for position, got in enumerate(images):
        error = (got - apply_slowly(chw(pixels).float(), stages, position)).abs()
        assert error.max() <= sum(stage.resizes for stage in stages)


@pytest.mark.parametrize("stage", [S.RandomResizedCrop(40), S.CenterCrop(50, resize=60), S.CenterCrop(33)], ids=str)
def test_decoding_only_the_crop_changes_no_pixel(tiled, tmp_path, stage):
    decoded = pack(
        tmp_path,
        ({"image": row["image"].permute(1, 2, 0).numpy()} for row in tiled),
        {"image": bw.fields.Image()},
    )
    stages = [stage, S.RandomHorizontalFlip(), S.RandomTranslate(45)]
    assert torch.equal(load(tiled, *stages), load(decoded, *stages))


def test_large_photos_are_decoded_a_few_at_a_time_with_the_same_result(tmp_path):
    images = [np.tile(photo(400, 600, seed), (6, 4, 1)) for seed in range(3)]
    ds = pack(tmp_path, [{"image": image} for image in images], {"image": bw.fields.Image(quality=80)})
    expected = torch.stack([F.resize(row["image"], [32, 32]) for row in ds])
    assert_within_rounding(load(ds, S.Resize((32, 32))), expected)


def test_one_draw_serves_every_image_of_a_sample_unless_keys_narrows_it(tmp_path):
    image = bw.fields.Image()
    ds = pack(tmp_path, [{"a": photo(40, 50), "b": photo(40, 50)}] * 8, {"a": image, "b": image})
    both = bw.Loader(ds, 8, stages=[S.RandomResizedCrop(16), S.RandomHorizontalFlip()]).peek()
    assert torch.equal(both["a"], both["b"])
    assert len(both["a"].unique(dim=0)) == 8
    one = bw.Loader(ds, 8, stages=[S.RandomResizedCrop(16, keys="a")]).peek()
    assert one["a"].shape == (8, 3, 16, 16)
    assert torch.equal(one["b"][0], chw(photo(40, 50)))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: S.Resize(0), "size"),
        (lambda: S.Resize(2.5), "size"),
        (lambda: S.Resize(8, "lanczos"), "interpolation"),
        (lambda: S.Resize(8, antialias=False), "antialias"),
        (lambda: S.Resize(8, max_size=8), "max_size"),
        (lambda: S.CenterCrop((1, 2, 3)), "size"),
        (lambda: S.CenterCrop(8, resize=-1), "resize"),
        (lambda: S.RandomResizedCrop(8, scale=(1, 0.5)), "scale"),
        (lambda: S.RandomResizedCrop(8, ratio=(0, 1)), "ratio"),
        (lambda: S.RandomHorizontalFlip(1.5), "p"),
        (lambda: S.RandomTranslate(-1), "padding"),
        (lambda: S.Cutout(8, fill=float("nan")), "fill"),
    ],
)
def test_a_bad_argument_is_named(make, name):
    with pytest.raises(bw.PlanError, match=f": {name} must be"):
        make()
