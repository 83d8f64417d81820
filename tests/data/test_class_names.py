"""Labels mean what their names say, and the names reach a packed dataset."""

import json
import pickle
import warnings

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import ClassLabel, Features, List, Value
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import batchwire as bw
from tests.helpers import chw, encoded, numbers, pack, photo
from tests.readers import assert_reads
from tests.recordings import Recording

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FINE, COARSE, TAGS = ["oak", "elm", "cod"], ["tree", "fish"], ["old", "wet"]
PIXELS = photo(4, 4)


def images(root, *folders):
    for name in folders:
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / "1.png").write_bytes(encoded(PIXELS, "PNG"))
    return root


def table(fine=FINE):
    features = Features(fine=ClassLabel(names=fine), coarse=ClassLabel(names=COARSE), tags=List(ClassLabel(names=TAGS)))
    return datasets.Dataset.from_dict({"fine": [2, 0, -1], "coarse": [1, 0, 0], "tags": [[1], [0, 1], []]}, features)


def names_of(ds):
    return {key: bw.open(ds, keys=key).classes for key in ds.schema}


@pytest.mark.parametrize("form", ["folder", "packed", "torchvision", "hugging face"])
def test_a_split_that_lacks_a_class_takes_the_numbers_of_another(tmp_path, form):
    train, val = bw.open(images(tmp_path / "train", *"abcd")), images(tmp_path / "val", *"abd")
    columns = {"image": [str(val / name / "1.png") for name in "abd"], "label": [0, 1, 2]}
    data, options = {
        "folder": lambda: (val, {}),
        "packed": lambda: (pack(tmp_path / "stored", val), {}),
        "torchvision": lambda: (ImageFolder(val), {"names": ["image", "label"]}),
        "hugging face": lambda: (
            datasets.Dataset.from_dict(columns, Features(image=datasets.Image(), label=ClassLabel(names=[*"abd"]))),
            {},
        ),
    }[form]()
    expected = {"image": [chw(PIXELS)] * 3, "label": [0, 1, 3]}
    renumbered = assert_reads(data, expected, tmp_path, classes=train.classes, **options)
    assert renumbered.classes == [*"abcd"]
    assert bw.open([train, renumbered])[:]["label"].tolist() == [0, 1, 2, 3, 0, 1, 3]
    assert list(bw.open(data, classes=train.classes, keys="image", **options).schema) == ["image"]
    state = bw.Loader(bw.open(data, **options)).state_dict()
    bw.Loader(bw.open(data, classes=[*"abde"], **options)).load_state_dict(state)
    with pytest.raises(bw.MismatchError, match="dataset"):
        bw.Loader(renumbered).load_state_dict(state)
    with pytest.raises(bw.SchemaError, match='the class "d" is not in classes='):
        bw.open(data, classes=[*"abc"], **options)


def test_the_advice_of_a_join_or_an_append_that_would_mix_labels_works(tmp_path):
    train, val = images(tmp_path / "train", *"abc"), images(tmp_path / "val", *"ac")
    packed = pack(tmp_path / "packed", train)
    for mix in (lambda: bw.open([train, val]), lambda: pack(tmp_path / "packed", val, mode="append")):
        with pytest.raises(bw.SchemaError, match="classes=names"):
            mix()
    appended = pack(tmp_path / "packed", bw.open(val, classes=packed.classes), mode="append")
    for ds in (bw.open([train, val], classes=packed.classes), appended):
        assert (ds.classes, ds[:]["label"].tolist()) == ([*"abc"], [0, 1, 2, 0, 2])


def test_bare_numbers_get_names_and_text_gets_numbers(tmp_path):
    named = assert_reads(numbers(2), {"row": [0, 1]}, tmp_path, classes=("no", "yes"))
    with pytest.warns(UserWarning, match="dataset 1 has no class names.*classes="):
        assert bw.open([named, numbers(2)]).classes is None
    assert bw.open([named, numbers(2)], classes=named.classes).classes == ["no", "yes"]
    texts = pa.table({"id": [7, 8, 9], "label": ["yes", "no", "yes"]})
    assert_reads(texts, {"id": [7, 8, 9], "label": np.array([1, 0, 1])}, tmp_path, classes=["no", "yes"])
    with pytest.raises(bw.SchemaError, match='sample 1: "label": the class "no" is not in'):
        bw.open(texts, classes=["yes"])[:]


def test_each_key_can_be_numbered_anew_and_unlabelled_rows_stay_so(tmp_path):
    with pytest.raises(bw.SchemaError, match=r"not clear which.*classes=\{key: names\}"):
        bw.open(table(), classes=FINE)
    classes = {"fine": FINE[::-1], "tags": TAGS[::-1]}
    expected = {"fine": [0, 2, -1], "coarse": [1, 0, 0], "tags": [np.array(row, int) for row in ([0], [1, 0], [])]}
    assert names_of(assert_reads(table(), expected, tmp_path, classes=classes)) == {**classes, "coarse": COARSE}


def test_a_flag_for_each_class_is_not_taken_for_a_list_of_labels():
    samples = type("Samples", (list,), {"classes": [*"abc"]})([{"label": [1, 0, 0]}])
    with pytest.raises(bw.SchemaError, match=r"flag for each class.*Ragged"):
        bw.open(samples, classes=[*"cba"])
    assert bw.open(samples, classes=[*"cba"], fields={"label": bw.fields.Ragged()})[0]["label"].tolist() == [1, 2, 2]


def test_the_classes_of_a_mask_are_numbered_anew_but_not_its_void():
    sample = {"mask": np.array([[0, 1, 255]], np.uint8)}
    ds = bw.open([sample], fields={"mask": bw.fields.Mask()}, classes=["sky", "sea"])
    assert bw.Loader(bw.open(ds, classes=["sea", "land", "sky"])).peek()["mask"].tolist() == [[[2, 0, 255]]]
    with pytest.raises(bw.SchemaError, match=r"uint8.*cannot be numbered"):
        bw.open(ds, classes=[*map(str, range(300)), "sky", "sea"])


@pytest.mark.parametrize("classes", ["ab", {"a", "b"}, [0, 1], [], {"row": "ab"}])
def test_classes_that_are_no_list_of_names_are_refused(classes):
    with pytest.raises(TypeError, match="list of names"):
        bw.open(numbers(2), classes=classes)


WAYS = {
    "table": lambda folder: pack(folder, table()),
    "repacked": lambda folder: pack(folder / "b", pack(folder / "a", table()), shuffle=True),
    "pickled": lambda folder: pickle.loads(pickle.dumps(pack(folder, table()))),
    "joined": lambda folder: pack(folder / "b", [pack(folder / "a", table(FINE)), table()]),
    "appended": lambda folder: pack(folder, table()) and pack(folder, table(), mode="append"),
    "Subset": lambda folder: pack(folder, Subset(table(), [1, 0]), {"tags": bw.fields.Ragged()}),
    "streamed": lambda folder: pack(
        folder, table().select([1, 0]).to_iterable_dataset(), {"tags": bw.fields.Ragged()}, shuffle=True
    ),
    "transformed": lambda folder: pack(folder, table().with_transform(dict), {"tags": bw.fields.Ragged()}),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_names_of_every_key_reach_a_packed_dataset(tmp_path, way):
    assert names_of(WAYS[way](tmp_path)) == {"fine": FINE, "coarse": COARSE, "tags": TAGS}


def test_the_names_of_every_key_are_read_at_a_url(tmp_path):
    pack(tmp_path / "stored", table())
    ds = bw.open((tmp_path / "stored").as_uri(), cache_dir=tmp_path / "cache")
    for data in (ds, pickle.loads(pickle.dumps(ds)), pack(tmp_path / "copy", ds)):
        assert names_of(data) == {"fine": FINE, "coarse": COARSE, "tags": TAGS}


def test_an_append_checks_and_extends_the_names_of_every_key(tmp_path):
    pack(tmp_path, table())
    with pytest.raises(bw.SchemaError, match=r'"fine": label 0 means "oak".*classes=\{"fine": names\}'):
        pack(tmp_path, table(FINE[::-1]), mode="append")
    pack(tmp_path, bw.open(table(FINE[::-1]), classes={"fine": FINE}), mode="append")
    ds = pack(tmp_path, table([*FINE, "eel"]), mode="append")
    assert (names_of(ds)["fine"], ds[:]["fine"].tolist()) == ([*FINE, "eel"], [2, 0, -1, 0, 2, -1, 2, 0, -1])


def test_names_that_cannot_be_kept_are_pointed_out(tmp_path):
    bare = table().cast_column("coarse", Value("int64"))
    with pytest.warns(UserWarning, match='dataset 1 has no class names for "coarse"'):
        assert names_of(bw.open([table(), bare]))["coarse"] is None
    pack(tmp_path / "a", bare)
    with pytest.warns(UserWarning, match='labels of "coarse" in .* have no names'):
        pack(tmp_path / "a", table(), mode="append")
    assert names_of(pack(tmp_path / "b", bw.open(tmp_path / "a", classes={"coarse": COARSE})))["coarse"] == COARSE


def test_one_list_of_names_is_stored_once_and_damaged_ones_are_refused(tmp_path):
    pack(tmp_path / "one", images(tmp_path / "photos", "cat", "dog"))
    assert (tmp_path / "one" / "manifest.json").read_text().count('"cat"') == 1
    pack(tmp_path / "many", table())
    document = json.loads((tmp_path / "many" / "manifest.json").read_text())
    document["fields"][0]["classes"] = "oak"
    (tmp_path / "many" / "manifest.json").write_text(json.dumps(document))
    with pytest.raises(bw.FormatError, match="not a list of names"):
        bw.open(tmp_path / "many")


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("a", "b"), ["a", "b"]),
        (np.array(["a", "b"]), ["a", "b"]),
        ([("cod", "Gadus"), ("eel",)], ["cod, Gadus", "eel"]),
    ],
)
def test_class_names_are_taken_in_the_forms_that_datasets_have_them(tmp_path, classes, expected):
    samples = type("Samples", (list,), {"classes": classes})([{"label": 0}])
    assert bw.open(samples).classes == pack(tmp_path, samples).classes == expected


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/cat", "train/dog", "test/cat"], r'look like splits.*/train"'),
        (["train2017", "val2017"], "look like splits"),
        (["seg_train/a", "seg_test/a", "seg_pred"], "look like splits"),
        (["Training/cat", "Training/dog"], "look like splits"),
        (["images"], 'images" is taken for a class'),
        (["images", "masks"], 'images" is taken for a class'),
    ],
)
def test_subfolders_that_are_no_classes_are_pointed_out_until_they_are_named(tmp_path, folders, message):
    root = images(tmp_path / "root", *folders)
    theirs = ImageFolder(root)
    for read in (lambda: bw.open(root), lambda: pack(tmp_path / "packed", root)):
        with pytest.warns(UserWarning, match=f"{message}.*classes="):
            assert read()[:]["label"].tolist() == theirs.targets
    assert bw.open(root, classes=theirs.classes)[:]["label"].tolist() == theirs.targets
    assert len(bw.open(root, keys="image")) == len(theirs)


def test_a_folder_of_robot_recordings_is_not_silently_taken_for_classes_of_videos(tmp_path):
    recording = Recording(tmp_path / "monday", "v3.0")
    with pytest.warns(UserWarning, match='monday" is taken for a class, but is a LeRobot dataset'):
        bw.open(tmp_path)
    assert len(bw.open(recording.root)) == len(recording.actions)


@pytest.mark.parametrize(
    "classes",
    [
        ["bus", "train"],
        ["bullet_train", "freight_train"],
        ["blood_test", "toy_train", *"abc"],
        ["images", "text"],
        ["a"],
    ],
)
def test_classes_with_such_names_are_not(tmp_path, classes):
    assert bw.open(images(tmp_path, *classes)).classes == sorted(classes)


def test_an_empty_folder_needs_no_warning_once_the_classes_are_named(tmp_path):
    (images(tmp_path, "a", "c") / "b").mkdir()
    assert bw.open(tmp_path, classes=[*"abc"])[:]["label"].tolist() == [0, 2]
    assert bw.open(tmp_path, classes=[*"ca"])[:]["label"].tolist() == [1, 0]


@pytest.mark.parametrize(("name", "inner"), [("metadata.csv", ""), ("metadata.jsonl", "photos/")])
def test_a_file_of_metadata_gives_the_rows_that_hugging_face_reads(tmp_path, monkeypatch, name, inner):
    root = images(tmp_path / "root", inner)
    text = f'{{"file_name": "{inner}1.png", "label": 5}}\n' if inner else "file_name,label\n1.png,5\n"
    (root / name).write_text(text)
    assert list(bw.open(root, keys="image").schema) == ["image"]
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    theirs = datasets.load_dataset("imagefolder", data_dir=str(root), split="train", cache_dir=tmp_path / "cache")
    for data in (theirs, root):
        assert_reads(data, {"image": [chw(PIXELS)], "label": [5]}, tmp_path)


def test_a_loader_that_leaves_the_labels_out_is_not_warned_of_them(tmp_path):
    root = images(tmp_path, "train", "test")
    with pytest.warns(UserWarning, match="train"):
        bw.Loader(root)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(bw.Loader(root, keys=["image"]).peek().keys()) == ["image"]
