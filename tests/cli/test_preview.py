import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
from lightning.fabric import Fabric
from tensordict import TensorDict

import batchwire as bw
from batchwire import ffcv
from batchwire import fields as F
from batchwire import stages as S
from batchwire.ffcv import transforms
from tests.helpers import MEAN, STD, lazy_device, photo

SIDE, MARGIN = 48, 8
FIELDS = {"image": F.Image(), "mask": F.Mask(), "boxes": F.Boxes("float32", pad_value=20), "labels": F.Ragged()}


@pytest.fixture
def words(monkeypatch):
    """All that is written on a sheet."""
    written, text = [], PIL.ImageDraw.ImageDraw.text

    def record(pen, place, line, *arguments):
        written.append(line)
        text(pen, place, line, *arguments)

    monkeypatch.setattr(PIL.ImageDraw.ImageDraw, "text", record)
    return written


def photos():
    return bw.open([{"image": PIL.Image.fromarray(photo(SIDE, SIDE, row)), "label": row % 3} for row in range(4)])


def scenes():
    mask = np.zeros((SIDE, SIDE), np.int64)
    mask[30:40, 4:14], mask[30:40, 14:24] = 1, 2
    boxes = [[30, 20, 44, 40], [2, 2, 20, 12]]
    image = np.zeros((SIDE, SIDE, 3), np.uint8)
    return bw.open(
        [{"image": image, "mask": mask, "boxes": boxes[:n], "labels": [1, 0][:n]} for n in (1, 2)], fields=FIELDS
    )


def first_panel(data, top=MARGIN, **options):
    sheet = bw.preview(data, size=SIDE, **options)
    return np.array(sheet)[top : top + SIDE, MARGIN : MARGIN + SIDE].astype(int)


def test_a_dataset_shows_its_pixels_and_is_saved(tmp_path):
    assert np.array_equal(first_panel(photos(), rows=[2]), photo(SIDE, SIDE, 2))
    sheet = bw.preview(photos(), tmp_path / "sheet.png")
    assert np.array_equal(PIL.Image.open(tmp_path / "sheet.png"), sheet)


@pytest.mark.parametrize("device", ["cpu", "lazy"])
@pytest.mark.parametrize(
    "stages",
    [
        [],
        [S.Normalize(MEAN, STD)],
        [S.Normalize(MEAN, STD, torch.bfloat16, on="host")],
        [S.Normalize(MEAN, STD, torch.float64)],
        [S.Convert("float32")],
        [S.Convert("float32", scale=True), S.Normalize(0.5, 2.0)],
        [S.PerBatch(lambda batch: batch), S.Normalize(MEAN, STD)],
        [S.PerBatch(lambda images: images / 255, keys="image")],
    ],
    ids=str,
)
def test_a_batch_shows_the_augmented_colours_however_it_was_converted(stages, device):
    device = lazy_device() if device == "lazy" else device
    loader = bw.Loader(photos(), 4, stages=[S.RandomHorizontalFlip(1), *stages], device=device)
    before = loader.state_dict()
    assert np.abs(first_panel(loader) - photo(SIDE, SIDE, 0)[:, ::-1]).max() <= 1
    assert loader.state_dict() == before


def test_values_of_unknown_range_are_stretched():
    loader = bw.Loader(photos(), 1, stages=[S.PerBatch(lambda images: images * -0.03, keys="image")])
    values = -photo(SIDE, SIDE, 0).astype(float)
    assert np.abs(first_panel(loader) - (values - values.min()) * 255 / np.ptp(values)).max() <= 1


def test_a_loader_that_fabric_wrapped_is_drawn_by_its_plan():
    loader = Fabric(accelerator="cpu", devices=1).setup_dataloaders(
        bw.Loader(photos(), stages=[S.Normalize(MEAN, STD)])
    )
    assert np.array_equal(first_panel(loader), photo(SIDE, SIDE, 0))


def test_a_loader_of_a_stream_is_drawn_as_one_of_its_rows():
    samples = [{"image": PIL.Image.fromarray(photo(8, 8)), "label": row} for row in range(3)]
    sheets = [bw.preview(bw.Loader(data, 3), size=SIDE) for data in (samples, lambda: iter(samples))]
    assert sheets[0].tobytes() == sheets[1].tobytes()


def test_a_given_batch_is_drawn_and_left_alone():
    loader = bw.Loader(photos(), 2, stages=[S.Normalize(MEAN, STD)], memory_format=torch.channels_last)
    _, batch = loader
    kept = batch.clone()
    assert np.array_equal(first_panel(loader, batch=batch, rows=[1]), photo(SIDE, SIDE, 3))
    assert (batch == kept).all()


def test_masks_are_tinted_and_boxes_outlined_where_they_are():
    panel, expected = first_panel(bw.open(scenes(), keys=["image", "mask", "boxes"])), np.zeros((SIDE, SIDE), bool)
    expected[20:40, 30:44] = True
    expected[22:38, 32:42] = False
    expected[30:40, 4:24] = True
    assert np.array_equal(panel.any(2), expected)
    assert (panel[35, 8] != panel[35, 18]).any()
    doubled = np.array(bw.preview(bw.open(scenes(), keys=["image", "mask"]), size=2 * SIDE))[MARGIN:, MARGIN:]
    assert np.array_equal(doubled[: 2 * SIDE : 2, : 2 * SIDE : 2].any(2), scenes()[0]["mask"] > 0)


def test_padding_is_not_drawn(words):
    loader = bw.Loader(scenes(), 2)
    batch = loader.peek()
    batch["boxes"][0, 1] = torch.tensor([1.0, 1, 9, 9])
    names = {"labels": ["cat", "dog"]}
    expected = first_panel(scenes(), classes=names)
    assert [word for word in words if not word.startswith("#")] == ["dog", "dog", "cat"]
    assert np.array_equal(first_panel(loader, batch=batch, classes=names), expected)
    assert np.array_equal(first_panel(batch, classes=names), expected)


def test_each_view_has_its_own_mask_and_boxes():
    views = S.Views({"a": [], "b": [S.RandomHorizontalFlip(1)]})
    loader = bw.Loader(scenes(), 2, keys=["image", "mask", "boxes"], stages=[views])
    sheet = np.array(bw.preview(loader, size=SIDE, count=1))[MARGIN + 16 :, MARGIN:][:SIDE]
    assert sheet[:, :SIDE].any()
    assert np.array_equal(sheet[:, SIDE + 4 : 2 * SIDE + 4], sheet[:, :SIDE][:, ::-1])


def test_labels_get_their_names_and_text_stays_text(folder, words):
    bw.preview(folder, count=2)
    assert words == ["#0   60x80", "label: cat (0)", "#4   60x84", "label: dog (1)"]
    words.clear()
    loader = bw.Loader(photos(), 2, stages=[S.CutMix(num_classes=3)])
    bw.preview(loader, count=1, classes=["ant", "bee", "cow"])
    ant = loader.peek()["label"][0, 0]
    assert 0 < ant < 1
    assert set(words[1].removeprefix("label: ").split(", ")) == {f"ant {ant:.0%}", f"bee {1 - ant:.0%}"}
    words.clear()
    sample = {"image": PIL.Image.new("LA", (9, 9)), "text": "a\nb", "meta": {"k": [1]}, "long": "x" * 999}
    bw.preview(bw.Loader(bw.open([sample], fields={"meta": F.Json()})))
    assert words[1:3] == [r"text: a\nb", "meta: {'k': [1]}"]
    assert words[3].endswith("x...")


def test_plain_arrays_are_recognised_or_declared():
    pixels = torch.from_numpy(photo(SIDE, SIDE))[None]
    assert np.array_equal(first_panel(TensorDict({"x": pixels}, [1])), pixels[0])
    assert np.array_equal(first_panel(TensorDict({"x": pixels.permute(0, 3, 1, 2) / 255}, [1])), pixels[0])
    target = TensorDict({"y": (pixels[..., 0] > 128).long()}, [1])
    assert np.array_equal(first_panel(target, kinds={"y": "mask"}).any(2), target["y"][0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"count": 0}, ValueError, "count must be"),
        ({"rows": [4]}, IndexError, "row 4 is outside"),
        ({"rows": []}, ValueError, "no samples"),
        ({"size": 100_000}, ValueError, "the sheet would be"),
        ({"kinds": {"label": "boxes"}}, ValueError, r'"label" is not \[n, 4\]'),
        ({"kinds": {"other": "mask"}}, ValueError, 'names "other"'),
        ({"kinds": {"image": "photo"}}, ValueError, "not 'photo'"),
        ({"batch": TensorDict({}, [1])}, TypeError, "goes with the loader"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        bw.preview(photos(), **options)


@pytest.mark.parametrize("planar", [False, True])
def test_an_ffcv_loader_is_drawn_as_its_dataset_is(planar, words):
    pipeline = [transforms.NormalizeImage([120, 110, 100], [60, 50, 40], np.float32)]
    loader = ffcv.Loader(photos(), 4, pipelines={"image": pipeline + [transforms.ToTorchImage()] * planar})
    sheet, plain = (np.asarray(bw.preview(data, size=SIDE, classes=["a", "b", "c"])) for data in (loader, photos()))
    np.testing.assert_array_equal(sheet, plain)
    assert words.count("label: b (1)") == 2
