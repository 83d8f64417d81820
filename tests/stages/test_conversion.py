import itertools

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchvision.transforms import v2

import batchwire as bw
from batchwire import stages as S
from batchwire.native.float_formats import ELEMENTS, narrow
from batchwire.native.jit import kernel
from tests.helpers import MEAN, STD, assert_same_batches

PIXELS = torch.from_numpy(np.random.default_rng(0).integers(256, size=(6, 21, 37, 3), dtype=np.uint8))
IMAGES = PIXELS.permute(0, 3, 1, 2)
DATA = TensorDict({"image": PIXELS, "label": torch.arange(6, dtype=torch.int32), "score": torch.rand(6).double()}, [6])
AS_IMAGE = S.CenterCrop((21, 37), keys="image")
NORMALIZED = v2.Normalize(MEAN, STD)(IMAGES.double() / 255)


def load(*stages, **options):
    return bw.Loader(DATA, 6, stages=[AS_IMAGE, *stages], **options).peek()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_normalize_agrees_with_torchvision_and_has_the_bits_of_the_device_path(dtype, layout):
    stage = S.Normalize(MEAN, STD, dtype)
    loader = bw.Loader(DATA, 6, stages=[AS_IMAGE, stage], memory_format=layout)
    got = loader.peek()["image"]
    assert got.is_contiguous(memory_format=layout)
    torch.testing.assert_close(got, NORMALIZED.to(dtype))
    assert torch.equal(got, stage.affine(bw.Loader(DATA, stages=[AS_IMAGE]).plan.schema["image"])(IMAGES))


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_normalize_takes_any_number_of_channels(channels):
    pixels = PIXELS.repeat(1, 1, 1, 2)[..., :channels]
    mean = [0.1, 0.2, 0.3, 0.4][:channels]
    got = bw.Loader(TensorDict({"x": pixels}, [6]), 6, stages=[S.Normalize(mean, 0.5, keys="x")]).peek()["x"]
    torch.testing.assert_close(got, v2.Normalize(mean, [0.5] * channels)(pixels.permute(0, 3, 1, 2) / 255))


@kernel
def _narrow_all(values, out):
    for i in range(len(values)):
        out[i] = narrow(values[i], out)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounds_as_torch_does_at_every_boundary(dtype):
    upper = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([upper, upper + 1, upper + 0xFFF]).view(np.float32)
    values = values[~np.isnan(values)]
    out = np.empty(len(values), ELEMENTS[dtype])
    _narrow_all(values, out)
    assert torch.equal(torch.from_numpy(out).view(torch.int16), torch.from_numpy(values).to(dtype).view(torch.int16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool], ids=str)
def test_convert_casts_images_as_torch_does(dtype):
    assert torch.equal(load(S.Convert(dtype))["image"], IMAGES.to(dtype))
    if dtype.is_floating_point:
        torch.testing.assert_close(load(S.Convert(dtype, scale=True))["image"], (IMAGES.double() / 255).to(dtype))


@pytest.mark.parametrize(
    "stages",
    [
        [S.Convert("float32", scale=True), S.Normalize(MEAN, STD)],
        [S.Convert("float64", scale=True), S.Normalize(MEAN, STD)],
        [S.Convert("float32"), S.Normalize(np.multiply(MEAN, 255), torch.tensor(STD) * 255)],
    ],
)
def test_floats_are_not_scaled_a_second_time(stages):
    torch.testing.assert_close(load(*stages)["image"], NORMALIZED.float())


def test_every_dtype_spelling_in_every_place_gives_one_result():
    random = [S.RandomResizedCrop(16), S.RandomHorizontalFlip()]
    expected = load(*random, S.Normalize(MEAN, STD))
    expected["label"] = expected["label"].long()
    for spelling, at, normalize_at in itertools.product(
        [np.int64, np.dtype("i8"), torch.int64, "int64", int], range(4), range(3)
    ):
        stages = list(random)
        stages.insert(normalize_at, S.Normalize(MEAN, STD, np.float32))
        stages.insert(at, S.Convert(spelling, keys="label"))
        assert_same_batches([load(*stages)], [expected])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_an_image_is_whole_wherever_in_a_cache_line_it_starts_and_ends(dtype, layout):
    for shape in itertools.product((1, 7, 33), (1, 19), (1, 2, 3, 4)):
        pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (65, *shape), np.uint8))
        stages, expected = [S.Pad((1, 0), fill=9, keys="x")], v2.Pad((1, 0), 9)(pixels.permute(0, 3, 1, 2))
        if dtype != torch.uint8:  # Powers of two, with which any order of the arithmetic gives the same bits.
            divisors = [2**channel for channel in range(shape[2])]
            stages.append(S.Normalize(0, np.divide(divisors, 255), dtype))
            expected = (expected / torch.tensor(divisors).view(-1, 1, 1)).to(dtype)
        batch = bw.Loader(TensorDict({"x": pixels}, [65]), 65, stages=stages, memory_format=layout).peek()
        assert torch.equal(batch["x"], expected), shape


def test_a_fill_is_in_the_units_of_its_place_in_the_pipeline():
    hole = load(S.Cutout(5, 0))["image"] != load(S.Cutout(5, 1))["image"]
    before = load(S.Cutout(5, 255), S.Normalize(MEAN, STD))["image"]
    after = load(S.Normalize(MEAN, STD), S.Cutout(5, -0.25))["image"]
    torch.testing.assert_close(before, v2.Normalize(MEAN, STD)(IMAGES.masked_fill(hole, 255) / 255))
    torch.testing.assert_close(after, NORMALIZED.float().masked_fill(hole, -0.25))


def test_the_loaders_dtype_casts_floating_leaves_only_or_the_keys_named():
    def dtypes(dtype):
        return [leaf.dtype for leaf in load(S.Normalize(MEAN, STD), dtype=dtype).values()]

    assert dtypes(None) == [torch.float32, torch.int32, torch.float64]
    assert dtypes("bfloat16") == [torch.bfloat16, torch.int32, torch.bfloat16]
    assert dtypes({"label": np.float32}) == [torch.float32, torch.float32, torch.float64]
    plain = load(S.Normalize(MEAN, STD))["image"]
    assert torch.equal(load(S.Normalize(MEAN, STD), dtype=torch.float16)["image"], plain.half())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: S.Normalize(0.5, 0), "std"),
        (lambda: S.Normalize(0.5, 1, torch.uint8), "floating"),
        (lambda: S.Normalize(0.5, 1, on="gpu"), "on must"),
        (lambda: S.Convert("float"), "add the width"),
        (lambda: S.Convert("text"), "not a dtype"),
        (lambda: S.Convert(None), "not a dtype"),
        (lambda: S.Convert("int64", scale=True), "floating"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(bw.PlanError, match=message):
        make()
