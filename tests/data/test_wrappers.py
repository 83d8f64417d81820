"""torch's wrappers, and users' own, keep the fields and class names of the datasets that they hold."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, random_split
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from batchwire.data.dataset import Dataset
from tests.helpers import assert_same_batches, chw, encoded, numbers, pack, photo

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = ["road", "field", "sea"]
FIELDS = {"image": F.Image(), "mask": F.Mask(), "boxes": F.Boxes(), "tokens": F.Ragged(pad_value=-1)}
FLIP = [S.RandomHorizontalFlip(1.0)]


def scene(row):
    return {
        "image": photo(8, 10, row),
        "mask": (np.arange(80, dtype=np.uint8).reshape(8, 10) + row) % 7,
        "boxes": [[1.0, 2, 3 + row / 4, 4]] * (1 + row % 2),
        "tokens": list(range(row + 1)),
        "meta": {"tags": ["a"] * row},
        "blob": b"blob %d" % row,
        "label": row % 3,
    }


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    samples = bw.open([scene(row) for row in range(9)], fields={**FIELDS, "meta": F.Json(), "blob": F.Bytes()})
    return pack(tmp_path_factory.mktemp("scenes"), bw.open(samples, classes=NAMES))


def assert_flips_as_one(data, rows, prefix=()):
    batch = bw.Loader(data, len(rows), stages=FLIP).peek()
    batch = batch[prefix] if prefix else batch
    for at, expected in enumerate(map(scene, rows)):
        assert torch.equal(batch["image"][at], chw(expected["image"]).flip(-1))
        assert batch["mask"][at].tolist() == expected["mask"][:, ::-1].tolist()
        assert batch["boxes"][at, 0].tolist() == [10 - expected["boxes"][0][2], 2, 9, 4]
        assert batch["tokens"][at].tolist() == expected["tokens"] + [-1] * (max(rows) - rows[at])
        assert (batch["meta"][at], batch["blob"][at]) == (expected["meta"], expected["blob"])


class Passing:
    def __init__(self, dataset, change=None):
        self.dataset, self.change = dataset, change

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        return self.change(self.dataset[row]) if self.change else self.dataset[row]


class Tagged(Subset):
    """A subclass that adds nothing to the samples."""


class Backwards(Subset):
    def __getitem__(self, row):
        return super().__getitem__(len(self) - 1 - row)

    def __getitems__(self, rows):
        return [self[row] for row in rows]


TORCHS = {
    "Subset": (lambda ds: Subset(ds, [5, -1, 0, 5]), [5, 8, 0, 5]),
    "tensor": (lambda ds: Subset(ds, torch.tensor([3, 1])), [3, 1]),
    "subclass": (lambda ds: Tagged(ds, range(2, 5)), [2, 3, 4]),
    "ConcatDataset": (lambda ds: ds + ds, [*range(9)] * 2),
    "nested": (lambda ds: Subset(ConcatDataset([Subset(ds, []), Subset(ds + ds, [10, 4]), ds]), [1, 0, 9]), [4, 1, 7]),
    "list": (lambda ds: [Subset(ds, [7]), ds], [7, *range(9)]),
}
USERS = {
    "overriding": (lambda ds: Backwards(ds, [5, 8, 0]), [0, 8, 5]),
    "wrapper": (lambda ds: Subset(Passing(ds), [4, 2]), [4, 2]),
    "rows": (lambda ds: [ds[3], ds[6]], [3, 6]),
    "joined": (lambda ds: Backwards(ds, [1]) + Backwards(ds, [2, 3]), [1, 3, 2]),
}


@pytest.mark.parametrize("name", TORCHS | USERS)
def test_a_wrapper_keeps_fields_and_class_names(scenes, tmp_path, name):
    wrap, rows = (TORCHS | USERS)[name]
    opened = bw.open(wrap(scenes))
    packed = pack(tmp_path, wrap(scenes))
    for data in (wrap(scenes), opened, pickle.loads(pickle.dumps(opened)), packed):
        assert_flips_as_one(data, rows)
    assert (opened.classes, packed.classes, packed.schema) == (NAMES, NAMES, scenes.schema)


@pytest.mark.parametrize("name", TORCHS)
def test_torchs_wrappers_are_not_called_for_each_row(scenes, tmp_path, monkeypatch, name):
    wrap, rows = TORCHS[name]
    calls, original = [], Dataset.__getitem__
    monkeypatch.setattr(Dataset, "__getitem__", lambda self, row: calls.append(row) or original(self, row))
    assert [label for batch in bw.Loader(wrap(scenes), 2) for label in batch["label"]] == [row % 3 for row in rows]
    pack(tmp_path, wrap(scenes))
    assert len(calls) <= 1


def test_a_part_without_names_is_ordinary_until_it_is_packed(scenes, tmp_path):
    both = Subset(scenes, [1]) + Backwards(scenes, [2, 3])
    assert_flips_as_one(both, [1, 3, 2])
    with pytest.warns(UserWarning, match="dataset 1 has no class names.*classes="):
        assert pack(tmp_path / "a", both).classes is None
    named = pack(tmp_path / "b", bw.open(both, classes=NAMES))
    assert_flips_as_one(named, [1, 3, 2])
    assert named.classes == NAMES


def test_the_first_sample_does_not_name_the_labels_of_other_datasets(scenes):
    other = bw.open(scenes, classes=NAMES[::-1])
    assert bw.open(Backwards(scenes, [1]) + Backwards(other, [1])).classes is None


def test_a_split_gives_the_batches_of_its_indices(scenes):
    train, _ = random_split(scenes, [6, 3], torch.Generator().manual_seed(0))
    options = {"stages": [S.RandomResizedCrop(6)], "keys": ["image", "mask", "boxes"], "shuffle": True}
    assert_same_batches(bw.Loader(train, 4, **options), bw.Loader(scenes, 4, indices=train.indices, **options))


def test_stacked_datasets_and_streamed_rows_keep_fields_and_class_names(scenes, tmp_path):
    stack = StackDataset(scene=scenes, other=bw.open(numbers(9)))
    assert_flips_as_one(stack, range(9), "scene")
    streamed = pack(tmp_path, (row for row in scenes if row["label"] == 1))
    assert_flips_as_one(streamed, [1, 4, 7])
    assert bw.open(stack).classes == streamed.classes == NAMES


def test_values_keep_their_fields_under_other_keys(scenes):
    pairs = Passing(scenes, lambda row: (row["image"], row["mask"]))
    image, mask = bw.Loader(pairs, 1, stages=FLIP).peek().values()
    assert torch.equal(image[0], chw(scene(0)["image"]).flip(-1))
    assert mask[0].tolist() == scene(0)["mask"][:, ::-1].tolist()


def test_a_changed_value_keeps_only_what_still_fits(scenes):
    def change(row):
        return {"image": row["image"] // 2, "mask": row["mask"].long(), "tokens": row["tokens"][:1] + 1, "label": 7}

    ds = bw.open(Passing(scenes, change))
    assert ([spec.kind for spec in ds.schema.values()], ds.classes) == (["image", "mask", "array", "array"], None)
    assert bw.Loader(ds, 1, stages=FLIP).peek()["mask"][0].tolist() == scene(0)["mask"][:, ::-1].tolist()
    assert bw.open(Passing(scenes, lambda row: {"label": row["label"].add_(1)})).classes is None


@pytest.mark.parametrize("scale", [lambda boxes: boxes / 10, lambda boxes: boxes.div_(10)], ids=["copy", "in place"])
def test_changed_boxes_are_pointed_out_until_they_are_declared(scenes, tmp_path, scale):
    data = Passing(Subset(scenes, [0]), lambda row: {"image": row["image"], "boxes": scale(row["boxes"])})
    for read in (lambda: bw.open(data), lambda: pack(tmp_path / "a", data)):
        with pytest.warns(UserWarning, match=r'"boxes".*fields\.Boxes\(\).*fields\.Array\(\)'):
            assert read().schema["boxes"].kind == "array"
    assert bw.open(data, fields={"boxes": F.Boxes()}).schema["boxes"].kind == "boxes"
    assert pack(tmp_path / "b", data, {"boxes": F.Array()}).schema["boxes"].kind == "array"


def test_keypoints_move_through_a_wrapper_and_are_refused_if_it_has_changed_them(tmp_path):
    points = tv_tensors.KeyPoints([[1.0, 2.0]], canvas_size=(8, 10))
    ds = pack(tmp_path / "a", [{"image": photo(8, 10), "points": points}], {"image": F.Image()})
    changed = Passing(ds, lambda row: row.set("points", row["points"] + 1))
    for data in (changed, pack(tmp_path / "b", changed)):
        with pytest.raises(bw.PlanError, match='"points" is "keypoints"'):
            bw.Loader(data, stages=FLIP)
    declared = bw.open(changed, fields={"points": F.Keypoints()})
    assert bw.Loader(declared, stages=FLIP).peek()["points"].tolist() == [[[7, 3]]]
    for data in (Subset(ds, [0]), list(ds), pack(tmp_path / "c", list(ds))):
        assert bw.Loader(data, stages=FLIP).peek()["points"].tolist() == [[[8, 2]]]


def test_times_in_two_units_are_not_mixed_by_a_wrapper(tmp_path):
    parts = [bw.open(pa.table({"at": pa.array([1], pa.timestamp(unit))})) for unit in ("s", "ms")]
    for read in (lambda rows: bw.open(rows)[:], lambda rows: pack(tmp_path, rows)):
        with pytest.raises(bw.SchemaError, match=r'"at" is "timestamp\[s\]".*"timestamp\[ms\]"'):
            read(ConcatDataset(map(Passing, parts)))


def test_declared_fields_and_those_of_an_append_come_first(scenes, tmp_path):
    subset = Subset(bw.open(scenes, keys=["image", "mask"]), [2, 4])
    assert [spec.kind for spec in bw.open(subset, fields={"image": F.Array()}).schema.values()] == ["array", "mask"]
    pack(tmp_path, subset, {"image": F.Array(), "mask": F.Array()})
    appended = pack(tmp_path, subset, mode="append")
    assert [spec.kind for spec in appended.schema.values()] == ["array", "array"]
    assert torch.equal(appended[:]["image"], scenes[[2, 4, 2, 4]]["image"])


def test_parts_with_different_fields_are_read_by_their_samples(scenes):
    images = bw.open(scenes, keys="image")
    both = bw.open(bw.open(images[[0]]) + images)
    assert torch.equal(both[[0, 4]]["image"], scenes[[0, 3]]["image"])


def test_rows_of_one_size_need_no_resize_and_others_are_refused_up_front(tmp_path):
    ds = pack(tmp_path, [{"image": photo(4 + row % 2, 6)} for row in range(6)], {"image": F.Image()})
    assert bw.Loader(Subset(ds, [1, 3, 5]), 3).peek()["image"].shape == (3, 3, 5, 6)
    with pytest.raises(bw.PlanError, match="from 4x6 to 5x6"):
        bw.Loader(Subset(ds, [1, 2]), 2)


def test_each_loop_follows_the_indices_as_they_then_are():
    subset = Subset(bw.open(numbers(9)), [0, 1, 2])
    loader = bw.Loader(subset, 3)
    subset.indices[1] = 8
    assert [batch["row"].tolist() for batch in loader] == [[0, 8, 2]]
    subset.indices.append(4)
    with pytest.raises(bw.SchemaError, match="had 3 rows and now has 4"):
        list(loader)


def test_the_fingerprint_does_not_follow_a_random_crop(scenes):
    rng = np.random.default_rng(0)
    data = Passing(scenes, lambda row: {"image": row["image"][:, : rng.integers(2, 8), : rng.integers(4, 10)]})
    assert len({bw.Loader(data, stages=[S.Resize((4, 4))]).state_dict()["dataset"] for _ in range(4)}) == 1


def folder(root, *classes):
    for name in classes:
        (root / name).mkdir(parents=True)
        (root / name / "1.png").write_bytes(encoded(photo(4, 4), "PNG"))
    return root


@pytest.mark.parametrize("read", [ImageFolder, bw.open])
def test_class_names_pass_through_wrappers_unless_they_contradict(tmp_path, read):
    whole, part = read(folder(tmp_path / "whole", "a", "b", "c")), read(folder(tmp_path / "part", "a", "c"))
    split = Subset(whole + whole, [0, 4])
    assert bw.open(split).classes == pack(tmp_path / "split", split).classes == ["a", "b", "c"]
    both = whole + part
    for unnamed in (lambda: bw.open(both), lambda: pack(tmp_path / "both", both)):
        with pytest.warns(UserWarning, match='label 1 means "b" in dataset 0 but "c" in dataset 1.*classes='):
            assert unnamed().classes is None
    image_key, label_key = bw.open(whole).schema
    assert bw.open(Subset(both, [4, 1]), classes=whole.classes)[:][label_key].tolist() == [2, 1]
    assert len(bw.open(both, keys=image_key)) == 5
    both.classes = ["first", "second", "third"]
    assert bw.open(both).classes == pack(tmp_path / "meant", both).classes == both.classes
    assert bw.open(both)[:][label_key].tolist() == [0, 1, 2, 0, 1]


def test_samples_may_give_the_lengths_of_a_ragged_key_themselves():
    ds = bw.open([{"tokens": [5, 6, 0]}, {"tokens": [7, 0, 0]}], fields={"tokens": F.Ragged()})
    rows = [{"tokens": row["tokens"], "tokens_length": row["tokens"].count_nonzero()} for row in (ds[0], ds[1])]
    batch = bw.Loader(rows, 2).peek()
    assert (batch["tokens"].tolist(), batch["tokens_length"].tolist()) == ([[5, 6, 0], [7, 0, 0]], [2, 1])
