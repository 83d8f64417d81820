import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import batchwire as bw
from batchwire import stages as S
from batchwire.fields import Boxes, Image, Mask
from batchwire.pixels.programs import WARP
from tests.helpers import MEAN, STD, assert_same_batches, chw, pack, photo
from tests.stages.support import assert_within_rounding, drawn, first_batch, programs_of, replay

SIZES = [(48, 64), (61, 37), (40, 40)]
VOID = 255


def labelled(height, width, seed, dtype=np.uint8):
    rng = np.random.default_rng(seed)
    corners = np.sort(rng.random((seed, 2, 2)) * (width, height), axis=1)
    mask = rng.integers(0, 20, (height, width)).astype(dtype)
    return {"image": photo(height, width, seed), "mask": mask, "boxes": corners.reshape(-1, 4).astype(np.float32)}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    samples = [labelled(*size, seed) for seed, size in enumerate(SIZES)]
    return samples, pack(
        tmp_path_factory.mktemp("scenes"), samples, {"image": Image(), "mask": Mask(), "boxes": Boxes()}
    )


def moved(stage, stage_number, position, size):
    """torchvision's function for what the stage does to one sample."""
    if isinstance(stage, S.RandomAffine):
        return lambda value, fill: replay(programs_of(stage, *size, [position], stage_number)[0, 0], value, fill)
    (down,), (across,) = drawn(stage, *size, [position], stage_number)
    if isinstance(stage, S.RandomResizedCrop | S.Resize):
        window = [int(axis[name]) for name in ("start", "span") for axis in (down, across)]
        return lambda value, fill: F.resized_crop(value, *window, [int(down["size"]), int(across["size"])])
    if isinstance(stage, S.RandomHorizontalFlip | S.RandomVerticalFlip):
        return lambda value, fill: (
            F.hflip(value) if across["step"] < 0 else F.vflip(value) if down["step"] < 0 else value
        )
    window = [int(down["offset"]) + 9, int(across["offset"]) + 9, int(down["size"]), int(across["size"])]

    def cropped(value, fill):
        border = "constant" if isinstance(value, tv_tensors.BoundingBoxes) else stage.border
        return F.crop(F.pad(value, 9, fill, border), *window)

    return cropped


def has_area(boxes):
    return (boxes[:, 2:] > boxes[:, :2]).all(1)


def assert_same_boxes(got, expected, inside):
    """In torchvision, a box that has left the image can gain an area again."""
    torch.testing.assert_close(got[inside], expected[inside], rtol=0, atol=1e-3)
    assert not has_area(got[~inside]).any()


MOVES = [
    S.RandomResizedCrop((30, 35), scale=(0.3, 1)),
    S.Resize((47, 29)),
    S.RandomHorizontalFlip(),
    S.RandomVerticalFlip(),
    S.RandomTranslate(5, mask_fill=VOID),
    S.RandomCrop(28, 4, mask_fill=VOID),
    S.RandomCrop(28, 4, padding_mode="reflect"),
    S.Pad((1, 2, 3, 4), mask_fill=VOID),
    S.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), 10, mask_fill=VOID),
]


@settings(max_examples=40)
@given(stages=st.lists(st.sampled_from(MOVES), max_size=4))
def test_image_mask_and_boxes_move_together_as_in_torchvision(scenes, stages):
    (samples, ds), stages = scenes, [*stages, MOVES[0]]
    batch = first_batch(ds, *stages)
    for position, (sample, got) in enumerate(zip(samples, batch, strict=True)):
        image, mask = chw(sample["image"]), tv_tensors.Mask(sample["mask"])
        boxes = tv_tensors.BoundingBoxes(sample["boxes"], format="xyxy", canvas_size=mask.shape)
        inside = has_area(boxes)
        for number, stage in enumerate(stages):
            move = moved(stage, sum(earlier.random for earlier in stages[:number]), position, mask.shape)
            image, mask, boxes = move(image, 0), move(mask, VOID), move(boxes, 0)
            inside &= has_area(boxes)
        assert (got["image"].float() - image).abs().mean() < 0.7
        assert (got["mask"] != mask).float().mean() <= 0.01 * any(isinstance(stage, S.RandomAffine) for stage in stages)
        assert_same_boxes(got["boxes"][: got["boxes_length"]], boxes, inside)


@pytest.mark.parametrize("stage", [S.RandAugment(3, 20, interpolation="bilinear"), S.TrivialAugmentWide()], ids=str)
def test_masks_and_boxes_follow_a_policys_warps_and_ignore_its_colours(stage):
    sample = labelled(40, 50, 3, np.int64)
    ds = bw.open([sample] * 30, fields={"image": Image(), "mask": Mask(), "boxes": Boxes()})
    for got, program in zip(first_batch(ds, stage), programs_of(stage, 40, 50, range(30)), strict=True):
        mask = tv_tensors.Mask(sample["mask"])
        boxes = tv_tensors.BoundingBoxes(sample["boxes"], format="xyxy", canvas_size=(40, 50))
        inside = has_area(boxes)
        for op in program[program["code"] == WARP]:
            mask, boxes = replay(op, mask), replay(op, boxes)
            inside &= has_area(boxes)
        assert (got["mask"] != mask).float().mean() < 0.04  # torchvision's own result differs between CPUs.
        assert_same_boxes(got["boxes"], boxes, inside)


def test_colour_erasing_and_dtype_leave_masks_and_boxes_alone(scenes):
    crop = S.CenterCrop(32)
    plain = first_batch(scenes[1], crop)
    batch = first_batch(
        scenes[1], crop, S.ColorJitter(0.5), S.Normalize(MEAN, STD), S.RandomErasing(1), dtype="bfloat16"
    )
    assert list(batch.keys()) == ["image", "mask", "boxes", "boxes_length"]
    assert batch["image"].dtype == torch.bfloat16
    torch.testing.assert_close(batch.exclude("image").to_dict(), plain.exclude("image").to_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "fill"), [(np.bool_, 1), (np.int16, -1), (np.int64, 2**60 + 1)])
def test_a_mask_keeps_its_dtype_and_exact_values(dtype, fill):
    sample = labelled(9, 8, 1, dtype)
    ds = bw.open([sample], fields={"image": Image(), "mask": Mask()})
    got = first_batch(ds, S.Pad(1, mask_fill=fill))["mask"][0].numpy()
    np.testing.assert_array_equal(got, np.pad(sample["mask"], 1, constant_values=fill), strict=True)


def test_a_mask_of_another_size_is_refused_until_it_is_resized():
    samples = [{"image": photo(20, 30), "mask": np.zeros(size, np.uint8)} for size in [(20, 30), (10, 15)]]
    ds = bw.open(samples, fields={"image": Image(), "mask": Mask()})
    with pytest.raises(bw.SchemaError, match=r'sample 1, "mask".* is 10x15 but "image" is 20x30'):
        first_batch(ds, S.RandomResizedCrop(8))
    assert first_batch(ds, S.Resize((20, 20)), S.RandomResizedCrop(8))["mask"].shape == (2, 8, 8)


def test_boxes_follow_the_camera_that_they_are_stored_beside():
    sample = {"left": labelled(20, 30, 1), "right": labelled(40, 90, 2)}
    kinds = {"image": Image, "mask": Mask, "boxes": Boxes}
    ds = bw.open([sample], fields={(side, name): kind() for side in sample for name, kind in kinds.items()})
    (got,) = first_batch(ds, S.Resize((10, 10)), S.RandomCrop(10))
    for side, (height, width) in {"left": (20, 30), "right": (40, 90)}.items():
        np.testing.assert_allclose(got[side, "boxes"], sample[side]["boxes"] * 10 / ((width, height) * 2), rtol=1e-5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("dtype", "channels"), [(np.uint16, 1), (np.uint16, 3), (np.uint8, 7)])
def test_wide_images_are_resized_padded_warped_and_normalised(dtype, channels, layout):
    top = np.iinfo(dtype).max
    pixels = np.dstack([photo(45, 60, seed) for seed in range(3)])[..., :channels].astype(dtype) * dtype(top // 255)
    ds, floats = bw.open([{"image": pixels}], fields={"image": Image(channels=channels)}), chw(pixels).float()

    def loaded(*stages):
        return first_batch(ds, *stages, memory_format=layout)["image"][0]

    assert torch.equal(loaded(), chw(pixels))
    got = loaded(S.RandomHorizontalFlip(1), S.CenterCrop(40), S.Resize((17, 50)), S.Pad(2, 9))
    assert got.dtype == chw(pixels).dtype
    assert_within_rounding(got, F.pad(F.resize(F.center_crop(F.hflip(floats), 40), (17, 50)), 2, 9))
    turned = F.rotate(floats, 20, F.InterpolationMode.BILINEAR)
    assert_within_rounding(loaded(S.RandomRotation((20, 20), "bilinear")), turned)
    torch.testing.assert_close(loaded(S.Normalize(0.5, 0.25)), (floats / top - 0.5) / 0.25)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (S.Pad(1, mask_fill=-1), '"mask" is uint8, but mask_fill is -1'),
        (S.ColorJitter(1, keys="mask"), '"mask" is mask uint8 .*, but this stage is for images'),
        (S.RandomHorizontalFlip(keys="boxes"), '"boxes" has no image to follow'),
        (S.Resize((8, 8), keys="image"), '"mask" varies in size'),
        (S.MixUp(), '"mask" is mask .* cannot be mixed'),
    ],
    ids=str,
)
def test_what_cannot_be_done_to_a_mask_or_boxes_is_refused(scenes, stage, message):
    with pytest.raises(bw.PlanError, match=message):
        bw.Loader(scenes[1], stages=[stage])


def boxed(count=1):
    sample = {**labelled(20, 30, 0), "boxes": np.array([[1, 2, 10, 12]], np.float32), "label": 0}
    return bw.open([sample] * count, fields={"image": Image(), "mask": Mask(), "boxes": Boxes()})


def test_a_box_that_has_left_the_image_never_comes_back():
    assert not has_area(first_batch(boxed(), S.CenterCrop((20, 8)), S.RandomRotation((20, 20)))["boxes"][0])


def test_boxes_follow_the_choice_that_their_image_took():
    choice = S.RandomChoice([S.Resize((40, 60)), S.Resize((10, 10)), []])
    boxes = first_batch(boxed(12), choice, S.Resize((20, 30)))["boxes"]
    torch.testing.assert_close(boxes, torch.tensor([1.0, 2, 10, 12]).expand(12, 1, 4))


def test_torchvisions_transforms_move_masks_and_boxes_inside_per_sample():
    flip = v2.RandomHorizontalFlip(1)
    with torch.random.fork_rng(devices=[]):
        got = first_batch(boxed(), S.PerSample(lambda sample, rng: flip(sample)))
    assert_same_batches([got], [first_batch(boxed(), S.RandomHorizontalFlip(1))])


def test_per_batch_draws_alike_for_each_key():
    batch = first_batch(boxed(), S.PerBatch(lambda leaf, rng: torch.full((1,), rng.random()), keys=["image", "mask"]))
    assert batch["image"] == batch["mask"]


@pytest.mark.parametrize(
    ("key", "change", "numpy", "message"),
    [
        ("boxes", lambda boxes: boxes[:, :2], False, r"has shape \[1, 2\], unlike boxes"),
        ("image", lambda image: image.permute(1, 2, 0).numpy(), False, r"a \[C, H, W\] tensor"),
        ("image", chw, True, r"an \[H, W, C\] NumPy array"),
    ],
)
def test_per_sample_cannot_pass_off_another_layout(key, change, numpy, message):
    with pytest.raises(bw.SchemaError, match=message):
        first_batch(boxed(), S.PerSample(lambda sample, rng: {**sample, key: change(sample[key])}, numpy=numpy))


def test_masks_are_not_left_unmixed_after_per_batch():
    with pytest.raises(bw.PlanError, match="cannot be mixed"):
        first_batch(boxed(), S.PerBatch(lambda batch: batch), S.CutMix(num_classes=2))
