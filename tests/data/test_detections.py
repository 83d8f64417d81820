"""Keypoints and instance masks are stored exactly, and torchvision's detection datasets load as they are."""

import json
import pickle
import shutil

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch
from torchvision import tv_tensors
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from batchwire.cli import main
from tests.helpers import ROOT, assert_same_batches, encoded, pack, photo

FROZEN = ROOT / "tests" / "frozen" / "objects"
FIELDS = {
    "pose": F.Keypoints("float32", flip_pairs=[(0, 1)], pad_value=-1),
    "masks": F.Masks("bool"),
    "boxes": F.Boxes(),
}


def scene(count, height=12, width=16):
    y, x = np.mgrid[:height, :width]
    masks = [(x >= n) & (x < n + 5) & (y > n % 3) & (y < 9) for n in range(count)]
    return {
        "image": PIL.Image.fromarray(np.uint8(x + 10 * y)),
        "boxes": np.float32([[n, 1, n + 5, 9] for n in range(count)]).reshape(-1, 4),
        "pose": np.float32([[[n, 2, 2], [n + 4, 6, 1]] for n in range(count)]).reshape(-1, 2, 3),
        "masks": np.array(masks, bool).reshape(-1, height, width),
    }


def assert_holds(dataset, samples):
    assert len(dataset) == len(samples)
    for row, sample in zip(dataset, samples, strict=True):
        for key in FIELDS:
            assert torch.equal(row[key], torch.from_numpy(sample[key]))


def test_objects_come_back_exactly_from_every_source(tmp_path):
    samples = [scene(0), scene(9), scene(1, 10, 20)]
    direct, packed = bw.open(samples, fields=FIELDS), pack(tmp_path / "once", samples, FIELDS)
    for dataset in (direct, packed, pickle.loads(pickle.dumps(packed)), pack(tmp_path / "twice", packed)):
        assert dataset.schema["pose"] == packed.schema["pose"]
        assert_holds(dataset, samples)
    assert_holds(bw.open(list(packed)), samples)
    assert_holds(bw.open([packed, direct]).select([4, 0, 2]), [samples[1], samples[0], samples[2]])
    assert_holds(pack(tmp_path / "once", samples, mode="append"), samples * 2)
    table = pa.table({key: [sample[key].tolist() for sample in samples[1:]] for key in FIELDS})
    assert_holds(bw.open(table, fields=FIELDS | {"boxes": F.Boxes("float32")}), samples[1:])
    rows = bw.Loader(packed, 3, keys=["masks", "pose"]).peek()
    assert rows["masks"].shape == (3, 9, 12, 20)
    assert rows["masks"].sum() == sum(sample["masks"].sum() for sample in samples)
    assert rows["masks_length"].tolist() == rows["pose_length"].tolist() == [0, 9, 1]
    assert (rows["pose"][0] == -1).all()


def test_the_frozen_dataset_opens_whole_and_flips_its_pairs():
    """Never regenerate it."""
    assert_holds(bw.open(FROZEN), [scene(2), scene(0), scene(9)])
    batch = bw.Loader(FROZEN, 3, stages=[S.RandomHorizontalFlip(1.0)]).peek()
    assert batch["pose"][0, 1].tolist() == [[10, 6, 1], [14, 2, 2]]


def test_masks_take_far_less_room_than_their_bits(tmp_path):
    y, x = np.mgrid[:480, :640]
    discs = np.array([(x - 60 * n - 100) ** 2 + (y - 240) ** 2 < 90**2 for n in range(8)])
    pack(tmp_path, [{"masks": tv_tensors.Mask(discs)}])
    assert sum(file.stat().st_size for file in tmp_path.glob("*.arrow")) in range(1, discs.size // 100)


@pytest.mark.parametrize("header", [(9, 12, 17), (2**31, 12, 16), (17, 12, 16), (9, 2**20, 2**20)])
def test_damaged_masks_are_refused(tmp_path, header):
    shutil.copytree(FROZEN, tmp_path / "copy")
    (part,) = (tmp_path / "copy").glob("*.arrow")
    part.write_bytes(part.read_bytes().replace(np.uint32([9, 12, 16]).tobytes(), np.uint32(header).tobytes()))
    with pytest.raises(bw.FormatError, match=r"sample 2.*damaged"):
        bw.open(tmp_path / "copy")[2]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("masks", np.full((2, 4, 4), 255, np.uint8), "from 255 to 255. Give masks != 0"),
        ("masks", np.ones((2, 4, 4)), "not floats"),
        ("masks", np.ones((4, 4), bool), r"shape \[n, H, W\]"),
        ("masks", np.ones((2, 0, 4), bool), "no pixels"),
        ("pose", np.ones((2, 51)), "Reshape"),
        ("pose", np.ones((2, 1, 3)), "flip_pairs names point 1"),
        ("pose", np.full((2, 2, 3), 0.1), "cannot hold the keypoints exactly"),
    ],
)
def test_values_that_are_no_masks_or_keypoints_are_refused(key, value, message):
    with pytest.raises(bw.SchemaError, match=f'"{key}".*{message}'):
        bw.open([{key: value}], fields={key: FIELDS[key]})


@pytest.mark.parametrize("pairs", [[0, 1], [(0, 1), (1, 2)], [(0, -1)], [(0.0, 1.0)], [(0, 1, 2)], [(0, 1), (2,)], 3])
def test_flip_pairs_must_be_distinct_pairs_of_indices(pairs):
    with pytest.raises(bw.SchemaError, match="flip_pairs"):
        F.Keypoints(flip_pairs=pairs)


def test_keypoints_with_other_pairs_do_not_join(tmp_path):
    pack(tmp_path, [scene(1)], FIELDS)
    with pytest.raises(bw.SchemaError, match="flip_pairs"):
        pack(tmp_path, [scene(1)], {"pose": F.Keypoints("float32", pad_value=-1)}, mode="append")


def test_max_side_shrinks_objects_as_resize_does(tmp_path):
    samples = [scene(3, 30, 40), scene(2), scene(0, 50, 25)]
    for sample in samples:
        sample["mask"] = np.array(sample["image"]).astype(np.int16)
        sample["image"] = encoded(np.array(sample["image"]), "PNG")
    fields = FIELDS | {"mask": F.Mask()}
    whole, small = pack(tmp_path / "whole", samples, fields), fields | {"image": F.Image(max_side=20)}
    assert main(["pack", str(tmp_path / "whole"), str(tmp_path / "packed"), "--max-side", "20"]) == 0
    for data in (
        pack(tmp_path / "small", samples, small),
        bw.open(samples, fields=small),
        bw.open(tmp_path / "packed"),
    ):
        for row, size in enumerate([(15, 20), (12, 16), (20, 10)]):
            expected = bw.Loader(whole, 1, indices=[row], stages=[S.Resize(size)]).peek()[0]
            assert data[row]["image"].shape[1:] == size
            assert all(torch.equal(data[row][key], expected[key]) for key in fields)
        assert bw.Loader(data, 1, keys="boxes").peek()["boxes"][0, 0].tolist() == [0, 0.5, 2.5, 4.5]


def coco(folder, counts, **options):
    images, annotations = [], []
    for image, count in enumerate(counts):
        PIL.Image.fromarray(photo(30, 40, image)).save(folder / f"{image}.jpg")
        images.append({"id": image, "file_name": f"{image}.jpg", "height": 30, "width": 40})
        for n in range(count):
            shape = {"bbox": [9.0 * n + 1, 2.5, 8, 20], "segmentation": [[9 * n + 1, 3, 9 * n + 9, 3, 9 * n + 5, 22]]}
            facts = {"id": len(annotations), "image_id": image, "category_id": n + 1, "area": 76.5, "iscrowd": 0}
            annotations.append(shape | facts)
    (folder / "all.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return wrap_dataset_for_transforms_v2(CocoDetection(folder, folder / "all.json"), **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pycocotools is behind NumPy.
@pytest.mark.parametrize("counts", [(0, 0, 1, 3), (1, 1, 0, 4), (2, 0, 1, 2), (1, 3)], ids=str)
@pytest.mark.parametrize("keys", [None, ("boxes", "labels", "masks", "area", "iscrowd")], ids=["default", "masks"])
def test_torchvisions_coco_loads_and_packs_as_it_is(tmp_path, counts, keys):
    dataset, stages = coco(tmp_path, counts, target_keys=keys), [S.CenterCrop(20), S.SanitizeBoundingBoxes()]
    batch = bw.Loader(dataset, 4, stages=stages).peek()
    for name, samples in (("indexed", dataset), ("iterated", (dataset[row] for row in range(len(counts))))):
        packed = pack(tmp_path / name, samples)
        assert packed[:]["1", "labels_length"].tolist() == list(counts)
        assert_same_batches([bw.Loader(packed, 4, stages=stages).peek()["1"]], [batch["1"]])
        assert not keys or all(row["1", "masks"].shape[1:] == (30, 40) for row in packed)
    for row, count in enumerate(counts):
        expected = v2.Compose([v2.CenterCrop(20), v2.SanitizeBoundingBoxes()])(dataset[row])[1] if count else {}
        length = len(expected.get("boxes", ()))
        assert all(batch["1", f"{key}_length"][row] == length for key in keys or ("boxes", "labels"))
        for key in {"boxes", "labels", "masks"} & set(expected):
            assert torch.equal(batch["1", key][row, :length], expected[key])


def boxed(count, **others):
    boxes = tv_tensors.BoundingBoxes(torch.ones(count, 4), format="XYXY", canvas_size=(4, 4))
    return {"boxes": boxes, **others}


def test_only_keys_whose_length_changes_with_the_boxes_are_taken_for_ragged():
    def kinds(counts):
        plane = tv_tensors.Mask(torch.ones(1, 4, 4, dtype=torch.uint8))
        schema = bw.open([boxed(n, labels=[1] * n, size=[4], plane=plane) for n in counts]).schema
        return [spec.kind for spec in schema.values()]

    assert kinds([1, 1, 1]) == ["boxes", "array", "array", "mask"]
    assert kinds([1, 1, 2]) == kinds([0, 1]) == ["boxes", "ragged", "array", "mask"]


def test_a_state_resumes_although_the_keys_of_objects_come_in_another_order():
    def loader(names):
        return bw.Loader([boxed(n, **dict.fromkeys(names, [n] * n)) for n in (1, 2)], 1)

    before, after = loader(["area", "iscrowd"]), loader(["iscrowd", "area"])
    next(iter(before))
    after.load_state_dict(before.state_dict())
    assert [batch["area"].tolist() for batch in after] == [[[2, 2]]]


@pytest.mark.parametrize("faulty", [boxed(2), {"labels": [1], "id": 0}], ids=["no labels", "no boxes"])
def test_a_sample_with_objects_may_not_leave_out_a_key(faulty):
    samples = [boxed(1, labels=[1], id=0), {"id": 1}, {"id": 2, **faulty}]
    dataset = bw.open(samples, fields={"labels": F.Ragged()})
    assert dataset[:2]["labels_length"].tolist() == [1, 0]
    with pytest.raises(bw.SchemaError, match=r"sample 2.*lacks"):
        dataset[2]


def test_a_write_that_looks_ahead_keeps_samples_whose_buffers_are_reused(tmp_path):
    def samples():
        number, file = np.zeros(2), tmp_path / "reused"
        for row, count in enumerate([1, 1, 1, 2, 1]):
            number[:] = row
            file.write_bytes(bytes([row]))
            yield boxed(count, labels=[row] * count, number=number, file=file)

    rows = pack(tmp_path / "packed", samples(), {"file": F.Bytes()})[:]
    assert rows["number"][:, 0].tolist() == rows["labels"][:, 0].tolist() == [0, 1, 2, 3, 4]
    assert list(rows["file"]) == [bytes([row]) for row in range(5)]


def test_a_sample_without_objects_can_start_an_append(tmp_path):
    pack(tmp_path, [boxed(2, labels=[1, 2], id=0), boxed(1, labels=[1], id=1)])
    assert pack(tmp_path, [{"id": 2}], mode="append")[:]["labels_length"].tolist() == [2, 1, 0]


def test_a_preview_draws_masks_and_the_points_that_are_visible():
    masks = np.zeros((2, 64, 64), bool)
    masks[0, 4:24, 4:24] = masks[1, 14:34, 14:34] = True
    sample = {"image": PIL.Image.new("RGB", (64, 64)), "masks": masks, "pose": [[[50, 10, 2], [50, 50, 0]]]}
    dataset = bw.open([sample], fields={key: FIELDS[key] for key in ("masks", "pose")})
    for data in (dataset, bw.Loader(dataset, 1, stages=[S.Normalize(0.5, 0.5)])):
        sheet = bw.preview(data, size=64).crop((8, 8, 72, 72))
        first, both, second, point, hidden = map(sheet.getpixel, [(8, 8), (19, 19), (30, 30), (50, 10), (50, 50)])
        assert len({first, both, second, point, hidden}) == 5
        assert hidden == (0, 0, 0)
