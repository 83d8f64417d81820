"""What lies on an image's pixels moves with them, or is refused by name."""

import io

import numpy as np
import PIL.Image
import pytest
import torch
from tensordict import TensorDict
from torchvision import tv_tensors
from torchvision.transforms import v2

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from tests.helpers import chw, pack, photo

SIZE = (12, 20)
FLIP = v2.RandomHorizontalFlip(1.0)


class Skeleton(tv_tensors.KeyPoints):
    pass


def pixels(*shape):
    return torch.arange(np.prod([*shape, *SIZE])).remainder(251).to(torch.uint8).view(*shape, *SIZE)


def points(size=SIZE):
    return tv_tensors.KeyPoints([[3.0, 5.0], [11.0, 2.0]], canvas_size=size)


def boxes(form, *numbers):
    return tv_tensors.BoundingBoxes([list(map(float, numbers))], format=form, canvas_size=SIZE)


PARTS = {
    "keypoints": (points(), F.Array()),
    "ragged keypoints": (points(), F.Ragged()),
    "subclass": (Skeleton(points(), canvas_size=SIZE), F.Array()),
    "video": (tv_tensors.Video(pixels(2, 3).float()), None),
    "float image": (tv_tensors.Image(pixels(1).float()), None),
    "instances": (tv_tensors.Mask(pixels(2) % 2), F.Ragged()),
    "other format": (boxes("XYWH", 1, 2, 5, 4), F.Ragged()),
    "rotated": (boxes("CXCYWHR", 8, 6, 4, 2, 30), F.Array()),
}
MOVERS = [
    S.RandomResizedCrop(8),
    S.Resize((8, 8)),
    S.CenterCrop(8),
    S.RandomCrop(8),
    S.Pad(1),
    S.Letterbox(8),
    S.ScaleJitter(8),
    S.RandomHorizontalFlip(),
    S.RandomVerticalFlip(),
    S.RandomTranslate(1),
    S.RandomRotation(10),
    S.RandomAffine(10),
    S.RandAugment(),
    S.TrivialAugmentWide(),
    S.MixUp(num_classes=2),
    S.CutMix(num_classes=2),
    S.RandomApply([S.RandomHorizontalFlip()]),
    S.RandomChoice([S.Grayscale(3), S.RandomVerticalFlip()]),
    S.Views({"a": [S.Views({"b": [S.CenterCrop(4)]})]}),
]


def sample(part):
    return {"image": tv_tensors.Image(chw(photo(*SIZE))), "part": part, "label": 1}


def as_array(part):
    """One sample, whose part is declared to be no more than an array."""
    return bw.open([sample(part)], fields={"part": F.Array()})


def first_row(data, *stages, **options):
    return bw.Loader(data, 1, stages=stages, **options).peek()[0]


def per_sample(transform, **options):
    return S.PerSample(lambda sample, rng: transform(sample), **options)


def refused(key="part"):
    return pytest.raises(bw.PlanError, match=f'"{key}" is .* leave behind')


@pytest.mark.parametrize("stage", MOVERS, ids=lambda stage: stage.name)
@pytest.mark.parametrize("name", ["keypoints", "video"])
def test_every_stage_that_moves_pixels_refuses_keypoints_and_videos_that_are_only_arrays(name, stage):
    with refused():
        bw.Loader(as_array(PARTS[name][0]), stages=[stage])


@pytest.mark.parametrize("name", PARTS)
def test_a_part_loads_as_it_is_and_each_fix_of_its_refusal_works_before_and_after_packing(tmp_path, name):
    part, field = PARTS[name]
    direct = bw.open([sample(part)], fields=field and {"part": field})
    pack(tmp_path / "once", [sample(part)], field and {"part": field})
    pack(tmp_path / "twice", tmp_path / "once", shuffle=True)
    flipped = FLIP(sample(part))
    for data in (direct, bw.open(tmp_path / "once"), bw.open(tmp_path / "twice")):
        assert torch.equal(first_row(data, S.Cutout(2), S.Views({"a": []}))["part"], part)
        with refused():
            first_row(data, S.RandomHorizontalFlip(1.0))
        assert torch.equal(first_row(data, S.RandomHorizontalFlip(1.0), keys="image")["image"], flipped["image"])
        assert torch.equal(first_row(data, S.RandomHorizontalFlip(1.0, keys="image"))["part"], part)
        moved = first_row(data, per_sample(FLIP))
        assert torch.equal(moved["image"], flipped["image"])
        assert torch.equal(moved["part"], flipped["part"])


@pytest.mark.parametrize("name", ["keypoints", "ragged keypoints", "video"])
def test_a_part_is_known_after_a_join_and_through_wrappers(tmp_path, name):
    class Shifted:
        def __len__(self):
            return 1

        def __getitem__(self, row):
            return {"image": self.rows[row]["image"], "part": self.rows[row]["part"] + 1}

    part, field = PARTS[name]
    plain = bw.open([sample(part.as_subclass(torch.Tensor))], fields=field and {"part": field})
    typed, wrapper = pack(tmp_path / "typed", [sample(part)], field and {"part": field}), Shifted()
    wrapper.rows = typed
    for number, data in enumerate(([plain, typed], torch.utils.data.Subset(typed, [0]), list(typed), wrapper)):
        for read in (data, pack(tmp_path / str(number), data)):
            with refused():
                first_row(read, S.RandomHorizontalFlip())


def test_keys_lets_views_and_mixing_leave_a_part_alone():
    data = as_array(points())
    for stage in (S.Views({"a": [S.CenterCrop(4)]}, keys="image"), S.MixUp(num_classes=2, keys="image")):
        assert torch.equal(first_row(data, stage)["part"], points())
    with pytest.raises(bw.PlanError, match='"part" is "keypoints", which cannot be mixed'):
        first_row(data, S.MixUp(num_classes=2, keys=["image", "part"]))


def test_a_list_of_keypoints_is_keypoints():
    with refused():
        first_row([sample([points(), points()])], S.CenterCrop(4))


@pytest.mark.parametrize("name", ["other format", "rotated"])
def test_boxes_that_no_field_moves_are_refused_unless_declared(name):
    with pytest.raises(bw.SchemaError, match='"part"'):
        bw.open([sample(PARTS[name][0])])


def test_boxes_keep_one_format_from_sample_to_sample():
    data = bw.open([sample(boxes(form, 4, 4, 2, 2)) for form in ("XYWH", "CXCYWH")], fields={"part": F.Array()})
    with pytest.raises(bw.SchemaError, match=r'sample 1: "part" is "boxes\[XYWH\]"'):
        data[1]


def test_a_leaf_of_a_tensordict_is_not_left_behind_by_a_stage_that_has_to_name_its_array():
    data = TensorDict({"image": torch.from_numpy(photo(*SIZE))[None], "part": points()[:1]}, [1])
    data["part"] = tv_tensors.KeyPoints(data["part"], canvas_size=SIZE)
    flip = S.RandomHorizontalFlip(1.0, keys="image")
    for stages in ([flip], [S.Cutout(1, keys="image"), flip], [S.Views({"a": [flip]}, keys="image")]):
        with refused():
            first_row(data, *stages)
    assert first_row(data, per_sample(dict))["part"].tolist() == [3, 5]
    data["part"] = data["part"].as_subclass(torch.Tensor)
    assert first_row(data, flip)["part"].tolist() == [3, 5]


def test_torchvision_moves_the_leaves_of_a_tensordict_together():
    whole = {
        "clip": tv_tensors.Video(pixels(1, 2, 3)),
        "part": tv_tensors.KeyPoints(points()[None], canvas_size=SIZE),
        "instances": tv_tensors.Mask(pixels(1, 2)),
    }
    batch = bw.Loader(TensorDict(whole, [1]), stages=[per_sample(FLIP)]).peek()
    assert all(torch.equal(batch[key], value) for key, value in FLIP(whole).items())


def test_coordinates_in_a_sample_without_an_image_move_once_they_are_given_a_canvas():
    def flip_on_canvas(sample):
        sample["part"].canvas_size = SIZE
        return FLIP(sample)

    with pytest.raises(bw.SchemaError, match=r'"part" cannot move.*canvas_size'):
        first_row([{"part": points()}], per_sample(FLIP))
    assert torch.equal(first_row([{"part": points()}], per_sample(flip_on_canvas))["part"], FLIP(points()))


@pytest.mark.parametrize("name", PARTS)
def test_a_part_that_a_function_adds_is_not_left_behind(name):
    add = per_sample(lambda sample: {**sample, "new": PARTS[name][0]})
    with refused("new"):
        first_row([sample(0)], add, S.CenterCrop(4))


def test_a_key_stays_keypoints_through_a_function_unless_that_makes_it_something_else():
    data, crop = as_array(points()), S.CenterCrop(4)
    for kept in (
        per_sample(lambda sample: {**sample, "part": sample["part"] + 1}),
        per_sample(dict, numpy=True),
        S.RandomChoice([S.Grayscale(3), per_sample(dict, kinds={"part": "array"})]),
    ):
        with refused():
            first_row(data, kept, crop)
    count = per_sample(lambda sample: {**sample, "part": len(sample["part"])})
    assert first_row(data, count, crop)["part"] == 2
    plain = per_sample(lambda sample: {**sample, "part": sample["part"] / 2}, kinds={"part": "array"})
    assert torch.equal(first_row(data, plain, crop)["part"], points() / 2)


def test_a_function_may_make_an_array_of_inferred_keypoints():
    heat = per_sample(lambda sample: {**sample, "part": pixels(2).float()})
    assert torch.equal(first_row([sample(points())], heat, S.CenterCrop(4))["part"], pixels(2).float())


def test_boxes_that_a_function_converts_are_not_moved_as_corners():
    given, convert = sample(boxes("XYXY", 1, 2, 6, 8)), v2.ConvertBoundingBoxFormat("CXCYWH")
    expected, flip = convert(FLIP(given))["part"], S.RandomHorizontalFlip(1.0)
    with pytest.raises(bw.PlanError, match=r'"part" is "boxes\[CXCYWH\]".* after this stage'):
        first_row([given], per_sample(convert), flip)
    assert torch.equal(first_row([given], flip, per_sample(convert))["part"], expected)
    assert torch.equal(first_row([given], per_sample(convert), per_sample(FLIP))["part"], expected)


def test_a_function_must_return_boxes_of_one_format():
    data = [{**sample(boxes("XYXY", 1, 2, 6, 8)), "label": row} for row in range(2)]
    convert = per_sample(lambda sample: v2.ConvertBoundingBoxFormat("XYWH")(sample) if sample["label"] else sample)
    with pytest.raises(bw.SchemaError, match=r'sample 1.*"part" is "boxes\[XYXY\]"'):
        bw.Loader(data, 2, stages=[convert]).peek()


@pytest.mark.parametrize("name", ["keypoints", "other format"])
def test_a_write_does_not_shrink_an_image_away_from_its_coordinates(tmp_path, name):
    part, field = PARTS[name]
    packed = pack(tmp_path / "whole", [sample(part)], {"image": F.Image(max_side=20), "part": field or F.Array()})
    for data in ([sample(part)], packed):
        with pytest.raises(bw.SchemaError, match=r'max_side would shrink.*"part"'):
            pack(tmp_path / "small", data, {"image": F.Image(max_side=10), "part": field or F.Array()})


@pytest.mark.parametrize("exif", [True, False])
@pytest.mark.parametrize(
    "make", [points, lambda size: tv_tensors.BoundingBoxes([[1.0, 1, 2, 2]], format="XYXY", canvas_size=size)]
)
def test_exif_does_not_turn_a_photo_away_from_its_canvas(tmp_path, make, exif):
    file, tags = io.BytesIO(), PIL.Image.Exif()
    tags[PIL.Image.ExifTags.Base.Orientation] = 6
    PIL.Image.fromarray(photo(*SIZE)).save(file, "JPEG", exif=tags)
    canvas = SIZE if exif else SIZE[::-1]
    data = [{"image": file.getvalue(), "part": make(canvas)}]
    for read in (lambda fields: bw.open(data, fields=fields), lambda fields: pack(tmp_path, data, fields)):
        with pytest.raises(bw.SchemaError, match=rf'"part" has a canvas.*Image\(exif={not exif}\)'):
            read({"image": F.Image(exif=exif)})
        assert read({"image": F.Image(exif=not exif)})[0]["image"].shape[1:] == canvas


@pytest.mark.parametrize("key", ["image", "part"])
def test_a_copy_that_a_function_adds_stays_as_it_is(key):
    given = sample(boxes("XYXY", 1, 2, 6, 8))
    keep = per_sample(lambda sample: {**sample, "original": sample[key].clone()})
    row = first_row([given], keep, S.RandomHorizontalFlip(1.0))
    assert torch.equal(row["original"], given[key])
    assert torch.equal(row[key], FLIP(given)[key])


def test_the_fixes_for_a_part_that_a_function_adds_work():
    mask, flip = tv_tensors.Mask(chw(photo(*SIZE))[0]), S.RandomHorizontalFlip(1.0)

    def add(sample):
        return {**sample, "new": mask}

    with pytest.raises(bw.PlanError, match="kinds= of the PerSample"):
        first_row([sample(0)], per_sample(add), flip)
    for kind, expected in (("array", mask), ("mask", FLIP(mask))):
        assert torch.equal(first_row([sample(0)], per_sample(add, kinds={"new": kind}), flip)["new"], expected)


def test_a_function_may_flatten_the_image_of_a_split():
    split = torch.utils.data.Subset(bw.open([sample(0)]), [0])
    row = first_row(split, per_sample(lambda sample: {"image": sample["image"].flatten()}))
    assert torch.equal(row["image"], sample(0)["image"].flatten())


def test_a_part_that_a_function_renames_is_no_copy():
    rename = per_sample(lambda sample: {"image": sample["image"], "target": sample["part"]})
    with refused("target"):
        first_row([sample(boxes("XYXY", 1, 2, 6, 8))], rename, S.CenterCrop(4))
