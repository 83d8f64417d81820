"""Keypoints, instance masks and boxes move as torchvision moves them, and are dropped together."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as V

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from batchwire.pixels.programs import WARP
from tests.helpers import assert_same_batches, chw, encoded, pack, photo
from tests.stages.support import drawn, first_batch, programs_of, replay

SIZES, COUNTS = [(48, 64), (61, 37), (40, 40)], [3, 0, 11]
PAIRS, SWAPPED = [(0, 3), (1, 2)], [3, 2, 1, 0, 4]
FLIP = S.RandomHorizontalFlip(1.0)


def scene(size, count, seed=0):
    rng, (height, width) = np.random.default_rng(seed), size
    corners = np.sort(rng.random((count, 2, 2)) * (width, height), axis=1).reshape(-1, 4)
    blobs = (rng.random((count, height // 3 + 1, width // 3 + 1)) < 0.4).repeat(3, 1).repeat(3, 2)
    points = (rng.random((count, 5, 2)) * (width - 1, height - 1)).astype(np.float32)
    return {
        "image": tv_tensors.Image(chw(photo(height, width, seed))),
        "boxes": tv_tensors.BoundingBoxes(corners.astype(np.float32), format="XYXY", canvas_size=size),
        "masks": tv_tensors.Mask(blobs[:, :height, :width].astype(np.uint8)),
        "points": tv_tensors.KeyPoints(points, canvas_size=size),
        "labels": torch.arange(count),
    }


def with_visibility(points):
    return torch.cat([points.as_subclass(torch.Tensor), torch.full((*points.shape[:-1], 1), 2.0)], -1)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    samples = [scene(size, count, seed) for seed, (size, count) in enumerate(zip(SIZES, COUNTS, strict=True))]
    posed = [{**sample, "pose": with_visibility(sample["points"])} for sample in samples]
    return samples, pack(tmp_path_factory.mktemp("scenes"), posed, {"pose": F.Keypoints(flip_pairs=PAIRS)})


def unpadded(batch, row, key):
    return batch[key][row, : batch[f"{key}_length"][row]]


def torchvision_steps(stage, number, position, size):
    """torchvision's functions for what a stage does to one sample, each with whether it mirrors."""
    if not hasattr(stage, "edit"):
        ops = programs_of(stage, *size, [position], number)[0]
        return [(lambda value, op=op: replay(op, value), False) for op in ops if op["code"] == WARP]
    (down,), (across,) = drawn(stage, *size, [position], number)
    if min(down["step"], across["step"]) < 0:
        return [(V.hflip if across["step"] < 0 else V.vflip, True)]
    part, scaled, offset, shown = (
        [int(axis[name]) for name in names for axis in (down, across)]
        for names in (["start", "span"], ["scaled"], ["offset"], ["size"])
    )

    def framed(value):
        value = V.resized_crop(value, *part, scaled)
        if stage.border != "constant" and isinstance(value, tv_tensors.Mask):
            return V.crop(V.pad(value, 3, padding_mode=stage.border), offset[0] + 3, offset[1] + 3, *shown)
        return V.crop(value, *offset, *shown)

    return [(framed, False)]


sides = st.tuples(st.integers(12, 70), st.integers(12, 70))
GEOMETRY = st.one_of(
    sides.map(S.Resize),
    sides.map(S.CenterCrop),
    sides.map(lambda size: S.RandomResizedCrop(size, scale=(0.3, 1))),
    sides.map(lambda size: S.RandomCrop(size, padding=2, pad_if_needed=True, mask_fill=255)),
    st.sampled_from(["constant", "edge", "reflect", "symmetric"]).map(lambda mode: S.Pad((1, 3), padding_mode=mode)),
    sides.map(lambda size: S.Letterbox(size, 114, mask_fill=255)),
    st.sampled_from([S.ScaleJitter((40, 50), (0.5, 1.5)), S.Resize(None, max_size=50)]),
    st.sampled_from([S.RandomHorizontalFlip(0.7), S.RandomVerticalFlip(0.7), S.RandomTranslate(5), S.Resize(30)]),
    st.sampled_from(
        [S.RandomAffine(40, (0.2, 0.2), (0.7, 1.3), 10, "bilinear"), S.RandomRotation(90), S.RandAugment(4)]
    ),
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(stages=st.lists(GEOMETRY, min_size=1, max_size=4))
def test_keypoints_masks_and_boxes_agree_with_torchvision(scenes, stages):
    samples, dataset = scenes
    stages = [*stages, S.Resize((33, 45))]
    batch = first_batch(dataset, *stages)
    assert batch["masks"].shape == (3, 11, 33, 45)
    assert not batch["masks"][0, 3:].any()
    assert not batch["masks"][1].any()
    for row in (0, 2):
        boxes, masks, points = (samples[row][key] for key in ("boxes", "masks", "points"))
        visible, whole = torch.ones(points.shape[:2], dtype=torch.bool), torch.ones(len(boxes), dtype=torch.bool)
        order, number = torch.arange(5), 0
        for stage in stages:
            for move, mirrors in torchvision_steps(stage, number, row, masks.shape[1:]):
                boxes, masks, points = map(move, (boxes, masks, points))
                visible &= ((points >= 0) & (points < torch.tensor(points.canvas_size[::-1]))).all(-1)
                whole &= (boxes[:, 2:] > boxes[:, :2]).all(1)  # torchvision's warps give a flat box an area again.
                order = order[SWAPPED] if mirrors else order
            number += stage.random
        assert torch.allclose(unpadded(batch, row, "points"), points, atol=0.01)
        assert torch.allclose(unpadded(batch, row, "boxes")[whole], boxes[whole], atol=0.01)
        pose = torch.cat([points.as_subclass(torch.Tensor), 2.0 * visible[..., None]], -1)[:, order]
        assert torch.allclose(unpadded(batch, row, "pose"), pose, atol=0.01)
        ties = 0 if all(hasattr(stage, "edit") for stage in stages) else 0.01  # In a warp, two pixels may be as near.
        assert (unpadded(batch, row, "masks") != masks).float().mean() <= ties


def test_objects_follow_their_image_in_views_and_in_only_some_samples():
    sample = scene((40, 40), 2)
    sample["image"] = tv_tensors.Image(sample["masks"][:1] * 255)
    maybe = [S.RandomApply([S.RandomVerticalFlip(1.0)]), S.RandomChoice([FLIP, S.Cutout(1, fill=128)])]
    batch = first_batch([sample] * 12, S.Views({"a": maybe, "b": maybe}))
    seen = set()
    for view in (row[name] for row in batch for name in "ab"):
        kept = view["image"][0] != 128
        assert torch.equal(view["masks"][0][kept] * 255, view["image"][0][kept])
        ways = [lambda value: value, V.hflip, V.vflip, lambda value: V.hflip(V.vflip(value))]
        (way,) = (at for at, move in enumerate(ways) if torch.equal(move(sample["masks"]), view["masks"]))
        assert torch.allclose(view["points"], ways[way](sample["points"]))
        seen.add(way)
    assert len(seen) == 4


@pytest.mark.parametrize("rows", [[0, 1, 2], [1], [2, 1]], ids=str)
def test_masks_are_padded_as_their_images_are(scenes, rows):
    samples, dataset = scenes
    batch = bw.Loader(dataset, 3, indices=rows, stages=[S.PadToLargest(32, mask_fill=255)]).peek()
    height, width = batch["image"].shape[-2:]
    for at, row in enumerate(rows):
        expected = V.pad(samples[row]["masks"], [0, 0, width - SIZES[row][1], height - SIZES[row][0]])
        assert torch.equal(unpadded(batch, at, "masks"), expected)
        assert torch.equal(unpadded(batch, at, "points"), samples[row]["points"])


def test_batches_do_not_depend_on_the_workers(scenes):
    stages = [S.RandomResizedCrop(24), S.RandomRotation(30), S.SanitizeBoundingBoxes(3)]
    loaders = (bw.Loader(scenes[1], 2, stages=stages, indices=[0, 1, 2] * 3, num_workers=count) for count in (0, 3))
    assert_same_batches(*loaders)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_the_points_of_one_object_keep_their_dtype_and_swap_in_a_flip(dtype):
    points = tv_tensors.KeyPoints(torch.tensor([[3, 5], [11, 2], [7, 7]], dtype=dtype), canvas_size=(12, 20))
    data = [{"image": tv_tensors.Image(chw(photo(12, 20))), "points": points}]
    got, expected = first_batch(data, FLIP, S.Resize((18, 30)))["points"][0], V.resize(V.hflip(points), [18, 30])
    assert got.dtype == dtype
    assert torch.equal(got, expected)
    paired = bw.open(data, fields={"points": F.Keypoints(flip_pairs=[(0, 2)])})
    assert first_batch(paired, FLIP)["points"][0].tolist() == [[12, 7], [8, 2], [16, 5]]


def test_torchvision_moves_objects_in_a_function_but_for_points_with_visibility(scenes):
    dataset = scenes[1]
    flip = S.PerSample(lambda sample, rng: v2.RandomHorizontalFlip(1.0)(sample))
    keys, crop = ["image", "masks", "points"], S.CenterCrop(20)
    assert_same_batches([first_batch(dataset, flip, crop, keys=keys)], [first_batch(dataset, FLIP, crop, keys=keys)])
    with pytest.raises(bw.SchemaError, match=r'"pose" cannot move, since .* no visibility'):
        first_batch(dataset, S.PerSample(lambda sample, rng: v2.Resize((8, 8))(sample)))
    passed = first_batch(dataset, S.PerSample(lambda sample, rng: sample), FLIP, crop)
    assert_same_batches([passed], [first_batch(dataset, FLIP, crop)])


@pytest.mark.parametrize("key", ["masks", "points"])
def test_mixing_refuses_objects_and_erasing_leaves_them(key):
    sample = {name: value for name, value in scene((20, 20), 2).items() if name in ("image", key)} | {"label": 0}
    for stage in (S.MixUp, S.CutMix):
        with pytest.raises(bw.PlanError, match=f'"{key}" is .* cannot be mixed'):
            first_batch([sample], stage(num_classes=2))
        assert torch.equal(first_batch([sample], stage(num_classes=2, keys="image"))[key][0], sample[key])
    assert torch.equal(first_batch([sample], S.Cutout(15), S.RandomErasing(1.0))[key][0], sample[key])


def test_masks_of_another_size_than_their_image_are_refused():
    sample = scene((20, 20), 2) | {"image": scene((20, 24), 2)["image"]}
    with pytest.raises(bw.SchemaError, match=r'sample 0.*"masks".*20x20 but their image is 20x24'):
        first_batch([sample], FLIP)
    with pytest.raises(bw.PlanError, match=r'"masks" is .* Use PerSample'):
        first_batch([sample], S.Kernel(lambda masks, rng: None, keys="masks"))


@pytest.mark.parametrize(("min_size", "min_area"), [(1, 1), (6, 1), (1, 150)])
def test_sanitizing_drops_what_torchvision_drops(scenes, min_size, min_area):
    samples, dataset = scenes
    batch = first_batch(dataset, S.CenterCrop(22), S.SanitizeBoundingBoxes(min_size, min_area), FLIP)
    assert 0 < batch["boxes_length"].sum() < sum(COUNTS)
    for row in (0, 2):
        cropped = v2.CenterCrop(22)(samples[row])
        expected = v2.RandomHorizontalFlip(1.0)(v2.SanitizeBoundingBoxes(min_size, min_area)(cropped))
        expected["points"] = expected["points"][expected["labels"]]
        for key in ("boxes", "masks", "labels", "points"):
            assert torch.allclose(unpadded(batch, row, key), expected[key], atol=1e-4)
    assert torch.equal(batch["pose_length"], batch["boxes_length"])


def annotated():
    boxes = [[1.0, 1, 5, 5], [2, 2, 2, 9], [12, 1, 19, 9], [15, 5, 21, 9]]
    target = {"boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(10, 20))}
    target |= {name: [0, 1, 2, 3] for name in ("labels", "area", "iscrowd", "scores", "tokens")}
    sample = {"image": tv_tensors.Image(chw(photo(10, 20))), "label": 7, "target": target}
    return bw.open([sample], fields={("target", "tokens"): F.Ragged()})


def test_sanitizing_takes_cocos_keys_along_and_others_only_if_they_are_named():
    def kept(**options):
        target = first_batch(annotated(), S.SanitizeBoundingBoxes(**options))["target"][0]
        return {name for name, value in target.items() if value.tolist() == [0, 2]}

    assert kept() == {"labels", "area", "iscrowd"}
    assert kept(labels=[("target", "scores"), ("target", "tokens")]) == {"scores", "tokens"}
    assert kept(labels=[]) == set()


def test_sanitizing_takes_along_a_key_that_was_found_to_have_an_item_for_each_box(tmp_path):
    samples = [scene((40, 40), count, count) | {"scores": torch.arange(count) / 2} for count in (6, 9)]
    for data in (samples, pack(tmp_path, samples)):
        batch = first_batch(data, S.SanitizeBoundingBoxes(10))
        assert 0 < batch["scores_length"].sum() < 15
        assert torch.equal(batch["scores"], batch["labels"] / 2)


@pytest.mark.parametrize("name", ["category", "categories"])
def test_sanitizing_keeps_the_objects_of_a_hugging_face_table_in_line(name):
    def table(classes):
        objects = {"id": [[5, 6]], "bbox": [[[1, 1, 1, 1], [2, 2, 8, 8]]], name: [classes]}
        columns = {"id": [9], "image": [encoded(photo(10, 10), "PNG")], "objects": objects}
        return bw.open(columns, fields={"image": F.Image(), ("objects", "bbox"): F.Boxes()})

    objects = first_batch(table([3, 4]), S.SanitizeBoundingBoxes())["objects"][0]
    assert [objects[key].tolist() for key in ("id", "bbox", name)] == [[6], [[2, 2, 8, 8]], [4]]
    with pytest.raises(bw.PlanError, match=f"{name}.* is JSON.*labels="):
        first_batch(table(["cat", "dog"]), S.SanitizeBoundingBoxes())
    objects = first_batch(table(["cat", "dog"]), S.SanitizeBoundingBoxes(labels=[("objects", "id")]))["objects"][0]
    assert (objects["id"].tolist(), objects[name]) == ([6], ["cat", "dog"])


def test_each_view_drops_its_own_labels():
    sanitize = S.SanitizeBoundingBoxes()
    views = {"whole": [sanitize], "middle": [S.CenterCrop((10, 8)), sanitize], "never": []}
    row = first_batch(annotated(), S.Views(views))[0]
    assert row["whole", "target", "labels"].tolist() == [0, 2]
    assert row["middle", "target", "labels"].tolist() == [2]
    assert row["target", "labels"].tolist() == [0, 1, 2, 3]
    with pytest.raises(bw.PlanError, match=r"could belong to any of .* in each view"):
        first_batch(annotated(), S.Views({"a": [], "b": []}), sanitize)


def test_a_later_stage_on_the_outer_labels_leaves_those_of_a_view_alone():
    def add_ten(labels, rng):
        labels += 10

    views = S.Views({"a": [S.SanitizeBoundingBoxes()]})
    row = first_batch(annotated(), views, S.Kernel(add_ten, keys=("target", "labels")))[0]
    assert row["target", "labels"].tolist() == [10, 11, 12, 13]
    assert row["a", "target", "labels"].tolist() == [0, 2]


@pytest.mark.parametrize("labels", [["labels"], []])
def test_the_masks_and_keypoints_of_objects_go_with_their_boxes_whatever_labels_names(labels):
    sample = scene((20, 20), 3)
    sample["boxes"][1] = 0
    sample["others"], sample["corners"] = scene((20, 20), 2)["masks"], sample["points"][0, :3].clone()
    data = bw.open([sample], fields={"corners": F.Keypoints()})
    row = first_batch(data, S.SanitizeBoundingBoxes(0.01, 0, labels=labels))[0]
    for key in "boxes", "masks", "points":
        assert torch.equal(row[key], sample[key][[0, 2]])
    for key in "others", "corners":  # These are not one for each box.
        assert torch.equal(row[key], sample[key])


def test_sanitizing_may_apply_to_only_some_samples(scenes):
    stages = [S.CenterCrop(8), S.RandomApply([S.SanitizeBoundingBoxes(100)])]
    batch = bw.Loader(scenes[1], 12, stages=stages, indices=[0] * 12).peek()
    assert set(batch["labels_length"].tolist()) == {0, 3}
    assert torch.equal(batch["masks_length"], batch["labels_length"])


def test_sanitizing_refuses_keys_that_do_not_line_up_with_the_boxes():
    data = [scene((20, 20), 2) | {"scene_labels": [1, 0, 1], "id": 4}]
    with pytest.raises(bw.SchemaError, match=r'sample 0.*"scene_labels".*3 items, but "boxes" has 2 boxes.*labels='):
        first_batch(data, S.SanitizeBoundingBoxes())
    assert first_batch(data, S.SanitizeBoundingBoxes(labels=["labels", "masks"]))["scene_labels"].shape == (1, 3)
    with pytest.raises(bw.PlanError, match=r'"id" is .* no items to drop'):
        first_batch(data, S.SanitizeBoundingBoxes(labels="id"))
    with pytest.raises(bw.PlanError, match="there are no boxes"):
        first_batch(data, S.SanitizeBoundingBoxes(), keys="image")
