import numba
import numpy as np
import pytest
import torch
from scipy.stats import kstest
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchvision.transforms import v2

import batchwire as bw
from batchwire import stages as S
from tests.helpers import MEAN, STD, chw, lazy_device, numbers
from tests.stages.support import first_batch, load

CROP = S.CenterCrop(8)


def test_a_kernel_changes_an_image_of_any_size_in_place_or_returns_one(lossless, photos):
    def swap_channels(image, rng):
        return image[:, :, ::-1]

    @numba.njit
    def mark_middle(image, rng):
        image[image.shape[0] // 2, image.shape[1] // 2] = (1, 2, 3)

    got = load(lossless, S.Kernel(swap_channels), S.Kernel(mark_middle), CROP)
    for image, pixels in zip(got, photos, strict=True):
        expected = pixels[..., ::-1].copy()
        mark_middle.py_func(expected, None)
        assert torch.equal(image, v2.CenterCrop(8)(chw(expected)))
    assert torch.equal(lossless[0]["image"], chw(photos[0]))


def test_a_kernel_draws_anew_for_each_sample_and_alike_for_its_keys():
    def draw(value, rng):
        value[0] += rng.random(dtype=np.float32)  # Half of a 64-bit draw, whose other half must not carry over.

    samples = [{"scalar": 0.0, "ragged": np.zeros(1 + row % 3)} for row in range(500)]
    loader = bw.Loader(
        bw.open(samples, fields={"ragged": bw.fields.Ragged()}), 500, stages=[S.Kernel(draw, keys=["scalar", "ragged"])]
    )
    (first,), (second,) = loader, loader
    assert torch.equal(first["scalar"], first["ragged"][:, 0])
    assert not first["ragged"][:, 1:].any()
    assert kstest(torch.cat([first["scalar"], second["scalar"]]), "uniform").pvalue > 0.001
    assert len(torch.cat([first["scalar"], second["scalar"]]).unique()) == 1000
    assert samples[0]["ragged"][0] == 0


def calls_python(image, rng):
    image.no_such_method()


def returns_floats(image, rng):
    return image / 2


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([S.Kernel(calls_python)], r'(?s)stage 1, Kernel\(calls_python\): "image" .* cannot compile.*no_such_method'),
        ([S.Kernel(lambda image: None)], r"stage 1, Kernel\(<lambda>\): .* function\(value, rng\)"),
        ([S.Kernel(returns_floats)], r"Kernel\(returns_floats\): .* returns array\(float64"),
        ([S.Normalize(0, 1), S.Kernel(returns_floats)], "Move Normalize after it"),
    ],
)
def test_a_kernel_that_cannot_run_is_named_at_construction(lossless, stages, message):
    with pytest.raises(bw.PlanError, match=message):
        bw.Loader(lossless, stages=[CROP, *stages])


def test_a_kernel_that_reads_out_of_bounds_names_the_sample(lossless):
    def paint(image, rng):
        image[60, 60, 0] = 0

    with pytest.raises(bw.StageError, match=r'sample 3 .*"image": Kernel\(paint\): IndexError'):
        load(lossless, S.Kernel(paint), CROP)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_per_sample_takes_a_torchvision_transform(lossless, photos, layout):
    theirs = v2.Compose([v2.Resize((9, 12)), v2.ToDtype(torch.float32, scale=True)])
    stage = S.PerSample(lambda sample, rng: {**sample, "image": theirs(sample["image"])})
    got = load(lossless, stage, S.RandomHorizontalFlip(1), S.Normalize(MEAN, STD), memory_format=layout)
    assert got.is_contiguous(memory_format=layout)
    torch.testing.assert_close(got, torch.stack([v2.Normalize(MEAN, STD)(theirs(chw(rgb))).flip(-1) for rgb in photos]))


def test_per_sample_with_numpy_gives_and_takes_interleaved_arrays(lossless, photos):
    def transpose(sample, rng):
        return {
            "image": sample["image"].transpose(1, 0, 2),
            "size": {"width": sample["image"].shape[1]},
            "name": str(sample["label"]),
        }

    batch = first_batch(lossless, S.PerSample(transpose, numpy=True), CROP, S.Convert("int16", keys="size"))
    assert torch.equal(batch["image"], torch.stack([v2.CenterCrop(8)(chw(rgb).mT) for rgb in photos]))
    assert batch["size", "width"].tolist() == [rgb.shape[1] for rgb in photos]
    assert list(batch["name"]) == list("0123456789")


def test_per_sample_sees_earlier_conversions_and_can_tokenise(lossless):
    seen = S.PerSample(lambda sample, rng: {"mean": sample["image"].mean()})
    normalised = load(lossless, CROP, S.Normalize(MEAN, STD))
    torch.testing.assert_close(
        first_batch(lossless, CROP, S.Normalize(MEAN, STD), seen)["mean"], normalised.mean((1, 2, 3))
    )
    tokenise = S.PerSample(lambda sample, rng: {"ids": list(sample["text"].encode())}, kinds={"ids": "ragged"})
    batch = first_batch([{"text": text} for text in ("ab", "", "c")], tokenise)
    assert (batch["ids"].tolist(), batch["ids_length"].tolist()) == ([[97, 98], [0, 0], [99, 0]], [2, 0, 1])


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        (lambda: {"x": 1.5}, bw.SchemaError, r'"x" is float64 \[\], but was int64 \[\] for sample 0'),
        (lambda: {"x": [1, 2]}, bw.SchemaError, 'fields={"x": fields.Ragged'),
        (lambda: {"y": 1}, bw.SchemaError, 'returned the keys "y"'),
        (lambda: None, bw.SchemaError, "must return the sample"),
        (lambda: 1 / 0, bw.StageError, "ZeroDivisionError"),
    ],
)
def test_a_faulty_sample_is_named_after_the_batches_before_it(odd, error, message):
    def mostly_fine(sample, rng):
        return odd() if sample["row"] == 5 else {"x": int(sample["row"])}

    good = []
    with pytest.raises(error, match=rf"sample 5, PerSample\(mostly_fine\): .*{message}"):
        good.extend(batch["x"].tolist() for batch in bw.Loader(numbers(8), 2, stages=[S.PerSample(mostly_fine)]))
    assert good == [[0, 1], [2, 3]]


def test_an_image_that_per_sample_leaves_at_another_size_is_never_batched(lossless):
    with pytest.raises(bw.SchemaError, match=r"sample 1 .*its size is not that of the other images"):
        load(lossless, S.PerSample(lambda sample, rng: sample))


def test_per_batch_takes_functions_and_modules_and_runs_on_the_device():
    def jitter(batch, rng):
        assert batch.device.type == "lazy"
        return batch.set("noise", batch["x"] + rng.random())

    stages = [
        S.PerBatch(torch.nn.ReLU(), keys="x"),
        S.PerBatch(TensorDictModule(torch.square, ["x"], ["square"])),
        S.PerBatch(jitter),
        S.Convert("int32", keys="square"),
    ]
    data = TensorDict({"x": torch.tensor([-1.0, 2, 0, 3])}, [4])
    batch = torch.cat([td.cpu() for td in bw.Loader(data, 2, stages=stages, device=lazy_device(), dtype="float64")])
    assert [leaf.dtype for leaf in batch.values()] == [torch.float64, torch.int32, torch.float64]
    assert (batch["x"].tolist(), batch["square"].tolist()) == ([0, 2, 0, 3], [0, 4, 0, 9])
    assert 0 < batch["noise"][0] != batch["noise"][2] > 0


def test_normalize_after_per_batch_sees_what_that_made(lossless):
    invert = S.PerBatch(v2.RandomInvert(1), keys="image")
    expected = v2.Normalize(MEAN, STD)((255 - load(lossless, CROP)) / 255)
    with torch.random.fork_rng(devices=[]):
        torch.testing.assert_close(load(lossless, CROP, invert, S.Normalize(MEAN, STD)), expected)


def test_a_failing_batch_stage_is_named():
    with pytest.raises(bw.SchemaError, match=r"position 0, PerBatch\(len\): the function must return a TensorDict"):
        first_batch(numbers(3), S.PerBatch(len))
