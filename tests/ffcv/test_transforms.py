import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchvision import transforms as tv
from torchvision.transforms.v2 import functional as F

import batchwire as bw
from batchwire import stages as S
from batchwire.ffcv import transforms as T
from batchwire.ffcv.loader import Loader, OrderOption
from tests.beton import write_beton
from tests.ffcv.pipelines import MEAN, ROWS, STD, column, small_images
from tests.helpers import lazy_device

IMAGES = np.stack(small_images())


@pytest.fixture
def through(files):
    """The images of all rows, after some operations."""
    return lambda *operations: Loader(files["small"], ROWS, pipelines={"image": operations}).peek()["image"]


def test_flips_are_drawn_for_each_sample_and_each_field(tmp_path, through):
    assert np.array_equal(through(T.RandomHorizontalFlip(1.0)), IMAGES[:, :, ::-1])
    path = write_beton(tmp_path / "a.beton", dict.fromkeys("abc", "raw"), [(image,) * 3 for image in IMAGES])
    flip = [T.RandomHorizontalFlip()]
    batch = Loader(path, ROWS, pipelines={"a": flip, "b": flip}).peek()
    a, b, c = ((leaf.numpy() != IMAGES).any((1, 2, 3)) for leaf in batch.values())
    assert (a.any(), a.all(), (a != b).any(), c.any()) == (True, False, True, False)


def test_translate_and_cutout_give_one_of_ffcvs_results(through):
    for image, shifted, cut in zip(
        IMAGES, through(T.RandomTranslate(1, (1, 2, 3))), through(T.Cutout(10, (1, 2, 3))), strict=True
    ):
        padded = np.full((14, 18, 3), (1, 2, 3))
        padded[1:-1, 1:-1] = image
        assert any(np.array_equal(shifted, padded[y : y + 12, x : x + 16]) for y, x in np.ndindex(3, 3))
        holes = np.repeat(image[None], 21, 0)
        for hole, (y, x) in zip(holes, np.ndindex(3, 7), strict=True):
            hole[y : y + 10, x : x + 10] = 1, 2, 3
        assert (holes == cut.numpy()).all((1, 2, 3)).any()


def test_random_resized_crop_takes_scale_ratio_and_size_in_that_order(through):
    whole = through(T.RandomResizedCrop((1, 1), (4 / 3, 4 / 3), 8)).permute(0, 3, 1, 2)
    expected = F.resize(torch.from_numpy(IMAGES).permute(0, 3, 1, 2), [8, 8])
    torch.testing.assert_close(whole, expected, atol=1, rtol=0)


@pytest.mark.parametrize(
    ("operation", "adjust"),
    [
        (T.RandomBrightness, F.adjust_brightness),
        (T.RandomContrast, F.adjust_contrast),
        (T.RandomSaturation, F.adjust_saturation),
    ],
)
def test_colour_changes_by_a_factor_within_the_magnitude_with_probability_p(through, operation, adjust):
    plain, changed = through(T.ToTorchImage()), through(operation(0.5), T.ToTorchImage())
    options = torch.stack([adjust(plain, factor) for factor in np.linspace(0.5, 1.5, 201)])
    assert (options.int() - changed).abs().amax((2, 3, 4)).amin(0).max() <= 2
    assert 4 < (plain != changed).flatten(1).any(1).sum() < ROWS - 4


@pytest.mark.parametrize("channels_last", [True, False])
def test_layouts_are_ffcvs_whatever_the_other_fields_want(tmp_path, through, channels_last):
    path = write_beton(tmp_path / "a.beton", dict.fromkeys("ab", "raw"), [(image,) * 2 for image in IMAGES])
    a, b = Loader(path, ROWS, pipelines={"a": [T.ToTorchImage(channels_last)]}).peek().values()
    assert b.is_contiguous()
    for images in a, through(T.ToTorchImage(channels_last)):
        assert images.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        assert np.array_equal(images.permute(0, 2, 3, 1), IMAGES)


def test_arrays_go_through_image_operations_in_their_own_shape():
    data = TensorDict({"rgb": torch.from_numpy(IMAGES), "grey": torch.from_numpy(IMAGES[..., 0].copy())}, [ROWS])
    flip = [T.RandomHorizontalFlip(1.0)]
    batch = Loader(data, ROWS, pipelines={"rgb": flip, "grey": flip}).peek()
    assert all(torch.equal(batch[key], data[key].flip(2)) for key in ("rgb", "grey"))


def test_view_squeeze_and_int16_as_half_precision():
    halves = torch.arange(6).half().view(1, 1, 2, 3)
    data = TensorDict({"x": halves.view(torch.int16)}, [1])

    def result(*operations):
        return Loader(data, 1, pipelines={"x": operations}).peek()["x"]

    torch.testing.assert_close(result(T.View(np.float16), T.Squeeze(), T.Convert("float32")), halves[0].float())
    torch.testing.assert_close(result(T.ToTorchImage(), T.Convert("float32")), halves.permute(0, 3, 1, 2).float())
    assert result(T.ToTorchImage(convert_back_int16=False)).dtype == torch.int16
    assert [result(T.Squeeze(dim)).shape for dim in (0, 1, -3, 2)] == [(1, 1, 2, 3), (1, 2, 3), (1, 2, 3), (1, 1, 2, 3)]


def test_normalising_gives_the_same_bits_before_and_after_a_module(through):
    normalize, module = T.NormalizeImage(MEAN, STD, np.float16), torch.nn.Identity()
    expected = through(normalize)
    assert torch.equal(through(module, normalize), expected)
    assert torch.equal(through(T.Convert(np.float32), normalize, T.View(torch.float16)), expected)
    assert torch.equal(through(T.ToTorchImage(), T.ModuleWrapper(module), normalize), expected.permute(0, 3, 1, 2))
    by_torchvision = through(T.ToTorchImage(), T.Convert(torch.float32), tv.Normalize(MEAN, STD))
    torch.testing.assert_close(by_torchvision.half(), expected.permute(0, 3, 1, 2))


def test_a_module_runs_on_the_cpu_unless_to_device_precedes_it(through):
    seen, module = [], torch.nn.Identity()
    module.register_forward_hook(lambda _, given, result: seen.append(result.device.type))
    assert through(module, T.ToDevice(lazy_device()), module).device.type == "lazy"
    assert seen == ["cpu", "lazy"]
    with pytest.raises(bw.SchemaError, match="Flatten must return a tensor of 23 rows"):
        through(torch.nn.Flatten(0))


def test_a_native_stage_may_stand_in_a_pipeline(through):
    assert np.array_equal(through(S.RandomVerticalFlip(1.0), T.ToTensor()), IMAGES[:, ::-1])


@pytest.mark.parametrize("same_lambda", [True, False])
def test_images_and_labels_are_mixed_alike(files, same_lambda):
    def loader(*ending):
        image = [T.RandomHorizontalFlip(0), T.ImageMixup(2.0, same_lambda), T.ToTensor(), T.ToTorchImage()]
        pipelines = {"image": image, "label": [T.LabelMixup(2.0, same_lambda), T.ToTensor(), *ending]}
        return Loader(files["small"], 11, order=OrderOption.RANDOM, drop_last=False, pipelines=pipelines)

    batches = list(loader())
    for (images, labels), other in zip(
        (batch.values() for batch in batches), loader(T.MixupToOneHot(ROWS)), strict=True
    ):
        assert (images.dtype, labels.dtype) == (torch.uint8, torch.float32)
        assert images.is_contiguous(memory_format=torch.channels_last)
        label, before, kept = labels[:, 0].long(), labels[:, 1].long(), labels[:, 2]
        assert torch.equal(before, label.roll(1))
        weights = torch.eye(ROWS)[label] * kept[:, None] + torch.eye(ROWS)[before] * (1 - kept[:, None])
        torch.testing.assert_close(other["label"], weights)
        expected = np.einsum("br,rhwc->bchw", weights, IMAGES)
        assert np.abs(images.numpy() - expected).max() < 0.501
    assert len(column(batches, "label")[:, 2].unique()) == (3 if same_lambda else ROWS)


def test_a_label_beyond_num_classes_is_an_error(files):
    with pytest.raises(bw.SchemaError, match="label 3 is not one of num_classes=3"):
        Loader(files["small"], 4, pipelines={"label": [T.LabelMixup(1, True), T.MixupToOneHot(3)]}).peek()


def test_poison_and_replace_label_follow_rows_through_a_shuffle(tmp_path):
    fields = {"image": "raw", "label": "int", "index": "int"}
    path = write_beton(tmp_path / "a.beton", fields, [(image, row % 3, row) for row, image in enumerate(IMAGES)])
    rng = np.random.default_rng(0)
    mask, alpha, chosen = rng.integers(0, 256, (12, 16, 3), np.uint8), rng.random((12, 16)), [17, 2, 9]
    image = [T.Poison(mask, alpha, chosen, (10, 200)), T.RandomHorizontalFlip(1.0)]
    pipelines = {"image": image, "label": [T.ReplaceLabel(chosen, 7)]}
    loader = Loader(path, 4, order=OrderOption.RANDOM, indices=range(1, 21), pipelines=pipelines)
    images, labels = IMAGES.astype(float), np.arange(ROWS) % 3
    images[chosen] = (images[chosen] * (1 - alpha[..., None]) + mask * alpha[..., None]).clip(10, 200)
    labels[chosen] = 7
    for batch in [*loader, *pickle.loads(pickle.dumps(loader))]:
        rows = batch["index"].flatten().numpy()
        assert np.abs(batch["image"].numpy() - images[rows, :, ::-1]).max() < 1
        assert batch["label"].flatten().tolist() == labels[rows].tolist()
    with pytest.raises(bw.SchemaError, match=r"sample 2 .*Poison: the image is \[12, 16, 3\], but alpha is \[4, 4\]"):
        list(Loader(path, 4, pipelines={"image": [T.Poison(mask[:4, :4], alpha[:4, :4], chosen)]}))
