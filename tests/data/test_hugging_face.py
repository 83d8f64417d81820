"""Every dataset here is built locally."""

import pickle

import datasets
import numpy as np
import PIL.Image
import pytest
import torch
from datasets import Array2D, ClassLabel, Features, Image, List, Value

import batchwire as bw
from tests.helpers import chw, encoded, pack, photo, python
from tests.readers import assert_reads

NAMES = ["cat", "dog", "émeu"]
FEATURES = Features(
    {
        "image": Image(),
        "label": ClassLabel(names=NAMES),
        "tokens": List(Value("int32")),
        "grid": Array2D((2, 2), "float32"),
        "objects": {"bbox": List(List(Value("float32"), length=4)), "kind": List(ClassLabel(names=["a", "b"]))},
        "caption": Value("string"),
    }
)


def build(rows=12, features=FEATURES):
    samples = [
        {
            "image": {"bytes": encoded(photo(8, 10, row), "JPEG" if row % 2 else "PNG"), "path": None},
            "label": row % 3,
            "tokens": list(range(row % 5)),
            "grid": np.full((2, 2), row),
            "objects": {"bbox": [[row, 0, 1, 1]] * (row % 3), "kind": [1] * (row % 3)},
            "caption": f"row {row}",
        }
        for row in range(rows)
    ]
    return datasets.Dataset.from_list(samples, features=features)


def as_it_reads(dataset):
    rows = list(dataset)
    return {
        "image": [chw(row["image"]) for row in rows],
        "label": np.array([row["label"] for row in rows]),
        "tokens": [np.array(row["tokens"], np.int32) for row in rows],
        "grid": [np.array(row["grid"], np.float32) for row in rows],
        ("objects", "bbox"): [np.array(row["objects"]["bbox"], np.float32).reshape(-1, 4) for row in rows],
        ("objects", "kind"): [np.array(row["objects"]["kind"], np.int64) for row in rows],
        "caption": [row["caption"] for row in rows],
    }


VIEWS = {
    "whole": lambda ds: ds,
    "slice": lambda ds: ds.select(range(3, 10)),
    "select": lambda ds: ds.select([7, 7, 0, 11]),
    "shuffle": lambda ds: ds.shuffle(seed=0),
    "filter": lambda ds: ds.shuffle(seed=1).filter(lambda label: label != 1, input_columns="label"),
    "split": lambda ds: ds.train_test_split(5, seed=0)["test"],
    "concatenated": lambda ds: datasets.concatenate_datasets([ds.select(range(5, 9)), ds.shuffle(seed=2)]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_dataset_gives_the_rows_that_it_gives_itself(tmp_path, view):
    dataset = VIEWS[view](build())
    assert assert_reads(dataset, as_it_reads(dataset), tmp_path).classes == NAMES


def test_its_files_keep_their_images_and_classes_and_are_not_pickled(tmp_path):
    dataset = build(60)
    dataset.to_parquet(tmp_path / "train.parquet")
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    for data in (tmp_path / "train.parquet", tmp_path / "saved" / "data-*.arrow"):
        assert assert_reads(data, as_it_reads(dataset), tmp_path).classes == NAMES
    assert len(pickle.dumps(bw.open(datasets.load_from_disk(tmp_path / "saved")))) < dataset.data.nbytes / 3
    python("-c", f"import sys, batchwire; batchwire.open({str(data)!r}); assert 'datasets' not in sys.modules")


def test_state_tells_one_selection_from_another():
    state = bw.Loader(build().shuffle(seed=0), keys="label").state_dict()
    bw.Loader(build().shuffle(seed=0), keys="label").load_state_dict(state)
    for other in (build().shuffle(seed=1), build().shuffle(seed=0).flatten_indices()):
        with pytest.raises(bw.BatchwireError, match="dataset"):
            bw.Loader(other, keys="label").load_state_dict(state)


def test_images_may_be_paths_or_grey_and_masks_keep_their_indices(tmp_path):
    labels = np.arange(80, dtype=np.uint8).reshape(8, 10) % 5
    palette = PIL.Image.fromarray(labels)
    palette.putpalette(range(30))
    (tmp_path / "1.png").write_bytes(encoded(photo(8, 10), "PNG"))
    columns = {"photo": [str(tmp_path / "1.png")], "grey": [PIL.Image.fromarray(labels)], "mask": [palette]}
    dataset = datasets.Dataset.from_dict(columns, Features(photo=Image(), grey=Image(mode="L"), mask=Image()))
    expected = {"photo": [chw(photo(8, 10))], "grey": [chw(labels)], "mask": [labels]}
    ds = assert_reads(dataset, expected, tmp_path, fields={"mask": bw.fields.Mask()})
    assert pack(tmp_path / "b", dataset, {"mask": bw.fields.Mask()})[0]["mask"].tolist() == labels.tolist()
    (tmp_path / "1.png").unlink()
    with pytest.raises(bw.FormatError, match=r'sample 0: "photo": .*1\.png" is no local file'):
        ds[0]


def test_a_format_picks_columns_and_a_transform_is_run():
    assert list(bw.open(build().with_format("torch", columns=["label"])).schema) == ["label"]
    doubled = build().with_transform(lambda rows: {"double": [2 * label for label in rows["label"]]})
    assert torch.equal(bw.Loader(doubled, 4).peek()["double"], torch.tensor([0, 2, 4, 0]))


def test_only_selected_nulls_are_refused():
    dataset = datasets.Dataset.from_dict({"x": [1, None, 3]})
    assert bw.open(dataset.filter(lambda row: row["x"] is not None))[:]["x"].tolist() == [1, 3]
    with pytest.raises(bw.SchemaError, match='sample 0, which was sample 1: "x" is null'):
        bw.open(dataset.select([1, 0]))


def test_splits_and_other_class_names_are_not_mixed(tmp_path):
    with pytest.raises(TypeError, match='splits "train", "test"'):
        bw.open(build().train_test_split(2))
    other = Features({**FEATURES, "objects": {**FEATURES["objects"], "kind": List(ClassLabel(names=["b", "a"]))}})
    with pytest.raises(bw.SchemaError, match='label 0 means "a" in dataset 0 but "b" in dataset 1'):
        bw.open([build(), build(features=other)])
    build().to_parquet(tmp_path / "0.parquet")
    build(features=other).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(bw.SchemaError, match=r"1\.parquet.*other class names"):
        bw.open(tmp_path / "*.parquet")
