"""Images keep their aspect: they are fitted, jittered, letterboxed, or padded to the largest in their batch."""

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import batchwire as bw
from batchwire import stages as S
from batchwire.data import costs
from batchwire.fields import Boxes, Image, Mask
from batchwire.loading.runtime import chunking
from tests.helpers import MEAN, STD, assert_same_batches, chw, lazy_device, pack, photo
from tests.stages.support import (
    DRAWS,
    assert_same_distribution,
    assert_within_rounding,
    drawn,
    first_batch,
    torchvision_draws,
)

SIZES = [(48, 64), (61, 37), (40, 40), (19, 90), (33, 21)]
FIELDS = {"image": Image(), "mask": Mask(), "boxes": Boxes()}
NORMALIZE, VOID = S.Normalize(MEAN, STD), 255


def scene(height, width, seed):
    rng = np.random.default_rng(seed)
    corners = np.sort(rng.random((1 + seed, 2, 2)) * (width, height), axis=1).reshape(-1, 4).astype(np.float32)
    return {"image": photo(height, width, seed), "mask": rng.integers(20, size=(height, width)), "boxes": corners}


SCENES = [scene(*size, seed) for seed, size in enumerate(SIZES)]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("scenes"), SCENES, FIELDS)


def typed(sample):
    boxes = tv_tensors.BoundingBoxes(sample["boxes"], format="xyxy", canvas_size=sample["mask"].shape)
    return {"image": tv_tensors.Image(chw(sample["image"])), "mask": tv_tensors.Mask(sample["mask"]), "boxes": boxes}


def assert_same_scene(row, expected):
    height, width = row.get("image_size", row["mask"].shape)
    assert_within_rounding(row["image"][:, :height, :width], expected["image"])
    assert torch.equal(row["mask"][:height, :width], expected["mask"])
    torch.testing.assert_close(row["boxes"][: row["boxes_length"]], expected["boxes"].data, rtol=0, atol=1e-3)


def padded(pictures, fill, multiple=1):
    height, width = (-(-max(one.shape[axis] for one in pictures) // multiple) * multiple for axis in (-2, -1))
    return torch.stack([F.pad(one, [0, 0, width - one.shape[-1], height - one.shape[-2]], fill) for one in pictures])


@pytest.mark.parametrize("max_size", [29, 64, 100])
def test_resize_without_a_size_sets_the_longer_side_as_in_torchvision(scenes, max_size):
    batch = first_batch(scenes, S.Resize(None, max_size=max_size), S.PadToLargest())
    for row, sample in zip(batch, SCENES, strict=True):
        assert_same_scene(row, v2.Resize(None, max_size=max_size)(typed(sample)))
    alone = first_batch(bw.open(SCENES[:1], fields=FIELDS), S.Resize(None, max_size=max_size))
    assert_same_scene(alone[0], v2.Resize(None, max_size=max_size)(typed(SCENES[0])))


@pytest.mark.parametrize("size", [(50, 50), (24, 71)], ids=str)
def test_a_letterbox_is_the_largest_resize_that_fits_between_bars(scenes, size):
    batch = first_batch(scenes, S.Letterbox(size, (1, 2, 114), mask_fill=VOID))
    for row, sample, (height, width) in zip(batch, SCENES, SIZES, strict=True):
        factor = min(size[0] / height, size[1] / width)
        inner = int(height * factor + 1e-9), int(width * factor + 1e-9)
        down, across = size[0] - inner[0], size[1] - inner[1]
        bars = [across // 2, down // 2, across - across // 2, down - down // 2]
        fill = {tv_tensors.Image: (1, 2, 114), tv_tensors.Mask: VOID, "others": 0}
        assert_same_scene(row, v2.Compose([v2.Resize(inner), v2.Pad(bars, fill)])(typed(sample)))


def test_scale_jitter_draws_and_resizes_as_torchvision_does(scenes):
    stage, theirs = S.ScaleJitter((70, 40), (0.3, 1.7)), v2.ScaleJitter((70, 40), (0.3, 1.7))
    for size in [(48, 64), (19, 90)]:
        wanted = np.array([params["size"] for params in torchvision_draws(theirs, *size)])
        for axis, side in zip(drawn(stage, *size, range(DRAWS)), wanted.T, strict=True):
            assert_same_distribution(axis["size"], side)
    for row, sample in zip(first_batch(scenes, stage, S.PadToLargest()), SCENES, strict=True):
        params = {"size": row["image_size"].tolist()}
        assert_same_scene(row, {key: theirs.transform(value, params) for key, value in typed(sample).items()})


def test_a_thin_image_keeps_one_pixel():
    ds = bw.open([{"image": photo(1, 300)}], fields={"image": Image()})
    for stage in (S.Resize(None, max_size=10), S.ScaleJitter(10, (1, 1))):
        assert first_batch(ds, stage, S.PadToLargest())["image_size"].tolist() == [[1, 10]]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("multiple", [1, 32])
def test_each_batch_is_padded_to_its_largest_and_tells_the_true_sizes(scenes, multiple, memory_format):
    stage = S.PadToLargest(multiple, (7, 8, 9), mask_fill=VOID)
    batches = list(bw.Loader(scenes, 2, stages=[stage], memory_format=memory_format))
    for first, batch in zip(range(0, 5, 2), batches, strict=True):
        samples = [typed(sample) for sample in SCENES[first : first + 2]]
        assert list(batch.keys()) == ["image", "mask", "boxes", "image_size", "boxes_length"]
        assert batch["image_size"].tolist() == list(map(list, SIZES[first : first + 2]))
        assert torch.equal(batch["image"], padded([one["image"] for one in samples], [7, 8, 9], multiple))
        assert torch.equal(batch["mask"], padded([one["mask"] for one in samples], VOID, multiple))
        assert batch["image"].is_contiguous(memory_format=memory_format)


def test_a_rank_without_rows_gets_a_batch_without_rows(scenes):
    batch = next(iter(bw.Loader(scenes, 2, stages=[NORMALIZE, S.PadToLargest(8)], indices=[0], shard=(1, 2))))
    assert (batch["image"].shape, batch["image_size"].shape) == ((0, 3, 0, 0), (0, 2))


def test_preview_draws_the_margin_in_its_colour(scenes):
    loader = bw.Loader(scenes, 2, stages=[S.PadToLargest(64, (200, 0, 50)), NORMALIZE], keys="image")
    panel = np.array(bw.preview(loader, size=64))[8:72, 8:72]
    assert np.array_equal(panel[:48], SCENES[0]["image"])
    assert (panel[48:] == (200, 0, 50)).all()


def test_padding_does_not_clamp_boxes():
    sample = {**SCENES[0], "boxes": np.array([[-3, -2, 500, 600]], np.float32)}
    assert first_batch(bw.open([sample], fields=FIELDS), S.PadToLargest(8))["boxes"].tolist() == [[[-3, -2, 500, 600]]]


@pytest.mark.parametrize("device", ["cpu", "lazy"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_fill_is_a_colour_before_normalize_and_a_value_after_it(scenes, device, dtype):
    options = {"device": lazy_device() if device == "lazy" else device, "dtype": dtype, "keys": "image"}
    images = [chw(sample["image"]) for sample in SCENES]
    before = first_batch(scenes, S.PadToLargest(8, 114), NORMALIZE, **options)["image"].cpu()
    torch.testing.assert_close(before, F.normalize(padded(images, 114, 8) / 255, MEAN, STD).to(dtype))
    after = first_batch(scenes, NORMALIZE, S.PadToLargest(8, 0.5), **options)["image"].cpu()
    torch.testing.assert_close(after, padded([F.normalize(one / 255, MEAN, STD) for one in images], 0.5, 8).to(dtype))


def test_sixteen_bits_mirrored_borders_and_a_mask_alone_are_padded():
    deep = [sample["image"] * np.uint16(257) for sample in SCENES]
    batch = first_batch(bw.open([{"image": one} for one in deep], fields={"image": Image()}), S.PadToLargest(4, 999))
    assert torch.equal(batch["image"].int(), padded([chw(one).int() for one in deep], 999, 4))
    ds, samples = bw.open(SCENES, fields=FIELDS), [v2.Pad(3, padding_mode="edge")(chw(one["image"])) for one in SCENES]
    assert torch.equal(first_batch(ds, S.Pad(3, padding_mode="edge"), S.PadToLargest())["image"], padded(samples, 0))
    alone = first_batch(ds, S.PadToLargest(keys="mask"), keys="mask")
    assert alone["mask_size"].tolist() == list(map(list, SIZES))


def two_views(scenes, **options):
    view = [S.ScaleJitter(40), S.RandomHorizontalFlip(), S.ColorJitter(0.3)]
    stages = [S.Views({"a": [*view, S.PadToLargest(16)], "b": view}), S.PadToLargest(keys="b"), NORMALIZE]
    return bw.Loader(scenes, 6, True, stages=stages, indices=list(range(5)) * 5, **options)


def test_each_view_is_padded_for_itself(scenes):
    batch = two_views(scenes).peek()
    for view, multiple in (("a", 16), ("b", 1)):
        largest = batch[view, "image_size"].max(0).values
        assert list(batch[view, "image"].shape[2:]) == (-(-largest // multiple) * multiple).tolist()
        assert batch[view, "mask"].shape[1:] == batch[view, "image"].shape[2:]
    assert not torch.equal(batch["a", "image_size"], batch["b", "image_size"])


@pytest.mark.parametrize(("workers", "limit"), [(0, 1), (1, 30_000), (3, 1), (3, 1 << 30)])
def test_padded_batches_have_the_same_bits_however_the_work_is_cut(scenes, monkeypatch, workers, limit):
    expected = list(two_views(scenes, num_workers=0))
    monkeypatch.setattr(chunking, "_CHUNK_BYTES", max(limit, 100))
    monkeypatch.setattr(costs, "PORTION_BYTES", limit)
    assert_same_batches(two_views(scenes, num_workers=workers), expected)


def test_reused_memory_is_padded_anew_and_kept_batches_stay_whole():
    images = [photo(side, 500 - side, side) for side in (300, 200, 250, 260, 100, 420, 240, 230)]
    ds = bw.open([{"image": image} for image in images], fields={"image": Image()})
    expected = [padded([chw(image) for image in images[at : at + 2]], 0) for at in range(0, 8, 2)]
    loader = bw.Loader(ds, 2, stages=[S.PadToLargest()])
    assert all(torch.equal(batch["image"], wanted) for batch, wanted in zip(loader, expected, strict=True))
    assert all(torch.equal(batch["image"], wanted) for batch, wanted in zip(list(loader), expected, strict=True))


def test_the_error_for_sizes_that_differ_names_a_fix_that_works(scenes):
    with pytest.raises(bw.PlanError, match=r'"image" varies in size.*PadToLargest\(\)'):
        first_batch(scenes, S.ScaleJitter(32))
    assert len(first_batch(scenes, S.ScaleJitter(32), S.PadToLargest())) == len(SCENES)


LATER = [
    S.RandomHorizontalFlip(),
    S.ColorJitter(0.1),
    S.PadToLargest(),
    S.Views({"a": []}),
    S.PerSample(lambda sample, rng: sample),
    S.Kernel(lambda image, rng: None),
]


@pytest.mark.parametrize("stage", LATER, ids=lambda stage: stage.name)
def test_a_stage_on_pixels_is_refused_after_the_padding(scenes, stage):
    with pytest.raises(bw.PlanError, match=r'stage 1.*"image" was padded .* by stage 0, PadToLargest. Move'):
        first_batch(scenes, S.PadToLargest(), stage)


def test_padding_is_refused_where_its_result_would_mislead(scenes):
    with pytest.raises(bw.PlanError, match="must apply to every sample"):
        first_batch(scenes, S.RandomApply(S.PadToLargest()))
    with pytest.raises(bw.PlanError, match="a mixture has no one true size"):
        first_batch(scenes, S.PadToLargest(), S.MixUp(), keys="image")
    with pytest.raises(bw.PlanError, match='"image_size" is needed for the sizes of "image"'):
        first_batch(bw.open([{**SCENES[0], "image_size": 3}], fields=FIELDS), S.PadToLargest())
    with pytest.raises(bw.SchemaError, match=r"sample 1.*cannot move together"):
        first_batch(bw.open([SCENES[0], {**SCENES[1], "mask": SCENES[0]["mask"]}], fields=FIELDS), S.PadToLargest())


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: S.Resize(None), "size"),
        (lambda: S.Resize(None, max_size=0), "max_size"),
        (lambda: S.ScaleJitter(1024, (0, 1)), "scale_range"),
        (lambda: S.ScaleJitter(1024, (1, 1e30)), "scale_range"),
        (lambda: S.PadToLargest(0), "multiple"),
        (lambda: S.Letterbox(8, {}), "fill"),
    ],
    ids=range(6),
)
def test_bad_arguments_are_refused_by_name(make, name):
    with pytest.raises(bw.PlanError, match=f": {name} must be"):
        make()
