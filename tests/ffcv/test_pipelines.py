import numpy as np
import PIL.Image
import pytest
import torch

import batchwire as bw
from batchwire import stages as S
from tests import helpers
from tests.ffcv.pipelines import MEAN, PIPELINES, ROWS, STD, column, small_images
from tests.helpers import assert_same_batches, lazy_device


@pytest.mark.parametrize("name", PIPELINES)
def test_every_order_of_the_operations_gives_one_result(files, name):
    first, *others = map(list, PIPELINES[name](files[name]))
    assert others
    for other in others:
        assert_same_batches(other, first)
    images, labels = first[0].values()
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert (images.dtype, images.shape, labels.dtype, labels.shape) == (
        (torch.float32, (4, 3, 12, 16), torch.int64, (4, 1))
        if name == "small"
        else (torch.float16, (4, 3, 224, 224), torch.int64, (4,))
    )


def test_images_are_normalised_on_the_scale_of_bytes(files):
    batches = list(next(PIPELINES["small"](files["small"])))
    rows = column(batches, "label").flatten().tolist()
    assert sorted(rows) == list(range(ROWS)) != rows
    expected = (np.stack(small_images())[rows] - MEAN) / STD
    np.testing.assert_allclose(column(batches, "image").permute(0, 2, 3, 1), expected, atol=1e-5)


def test_the_training_pipeline_is_the_native_pipeline_in_one_pass(files):
    loader = next(PIPELINES["training"](files["training"]))
    stages = [S.RandomResizedCrop(224), S.RandomHorizontalFlip(), S.Normalize(helpers.MEAN, helpers.STD, "float16")]
    native = bw.Loader(files["training"], 4, "quasi", stages=stages, drop_last=True, memory_format=torch.channels_last)
    assert len(loader) == ROWS // 4
    for ours, theirs in zip(loader, native, strict=True):
        torch.testing.assert_close(ours.to_dict(), theirs.to_dict())
    assert "decode + RandomResizedCrop + RandomHorizontalFlip + NormalizeImage" in str(loader.plan)


def test_the_validation_pipeline_crops_the_central_square_and_then_resizes(files):
    batches = list(next(PIPELINES["validation"](files["validation"])))
    assert column(batches, "label").tolist() == list(range(ROWS))
    for image, sample in zip(column(batches, "image"), bw.open(files["validation"]), strict=True):
        whole = sample["image"].permute(1, 2, 0).numpy()
        side = int(224 / 256 * min(whole.shape[:2]))
        top, left = ((length - side) // 2 for length in whole.shape[:2])
        square = PIL.Image.fromarray(whole[top : top + side, left : left + side])
        expected = np.asarray(square.resize((224, 224), PIL.Image.Resampling.BILINEAR))
        assert np.abs(image.permute(1, 2, 0).numpy() * STD + MEAN - expected).max() < 1.5


@pytest.mark.parametrize("name", PIPELINES)
def test_uint8_crosses_to_an_accelerator_in_every_order(files, name):
    for loader in PIPELINES[name](files[name], "meta"):
        before, after = str(loader.plan).split("to meta")
        assert "image uint8" in before
        assert "NormalizeImage" in after
        assert "NormalizeImage" not in before
        assert loader.peek()["image"].is_meta


def test_another_device_gets_the_same_values(files):
    there, here = (next(PIPELINES["small"](files["small"], device)).peek() for device in (lazy_device(), "cpu"))
    assert [leaf.device.type for leaf in there.values()] == ["lazy", "lazy"]
    assert_same_batches([there.cpu()], [here])
