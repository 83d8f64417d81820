"""DataFrames, dicts of arrays, lazy stacks and lists of images, and several columns as one vector."""

import io
import re

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from tests.helpers import chw, encoded, pack, photo
from tests.readers import assert_reads


def test_a_dataframe_gives_its_rows_in_their_order(tmp_path):
    frame = pd.DataFrame(
        {
            "id": [10, 11, 12],
            0: np.float32([0.5, 1.5, 2.5]),
            "label": pd.Categorical(["dog", "cat", "dog"], ["dog", "cat", "bird"]),
            "text": ["a", "b", "c"],
            "tokens": [[1], [2, 3], []],
            "grid": list(np.arange(12).reshape(3, 2, 2)),
        }
    )
    frame = frame.set_index("id").iloc[[2, 0, 1]]
    expected = {
        "id": frame.index.to_numpy(),
        "0": frame[0].to_numpy(),
        "label": frame["label"].cat.codes.tolist(),
        "text": frame["text"].tolist(),
        "tokens": [np.array(tokens, np.int64) for tokens in frame["tokens"]],
        "grid": frame["grid"].tolist(),
    }
    assert assert_reads(frame, expected, tmp_path).classes == ["dog", "cat", "bird"]
    assert len(bw.open([frame, frame])) == 6


def test_a_dataframes_gaps_and_paths_are_those_of_any_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "0.png").write_bytes(encoded(photo(4, 4), "PNG"))
    frame = pd.DataFrame({"x": [0.5, np.nan], "n": pd.array([None, 2], "Int64"), "label": pd.Categorical(["a", None])})
    frame["image"], frame["odd"] = "0.png", object()
    with pytest.raises(bw.SchemaError, match='"odd"'):
        bw.open(frame)
    ds = bw.open(frame, keys=list(frame)[:-1], fields={"image": F.Image()}, fill={"n": 0, "label": -1})
    monkeypatch.chdir(tmp_path.parent)
    assert (ds["x"].isnan().tolist(), ds["n"].tolist(), ds["label"].tolist()) == ([False, True], [0, 2], [0, -1])
    assert torch.equal(ds[1]["image"], chw(photo(4, 4)))


def test_a_dict_holds_any_column(tmp_path):
    pixels = [photo(4, 5, seed) for seed in range(2)]
    half, array = torch.ones(2, 3, dtype=torch.bfloat16), np.arange(8.0).reshape(2, 4)[::-1]
    data = {"half": half, "inner": {"array": array, "n": range(2)}, "name": np.array(["a", "b"])}
    data["image"] = list(map(PIL.Image.fromarray, pixels))
    expected = {"half": half, ("inner", "array"): array, ("inner", "n"): [0, 1], "name": ["a", "b"]}
    assert_reads(data, {**expected, "image": list(map(chw, pixels))}, tmp_path)
    assert_reads({"half": half}, {"half": half}, tmp_path)
    assert_reads(pa.record_batch({"n": [4, 5]}), {"n": [4, 5]}, tmp_path)
    with pytest.raises(bw.SchemaError, match='"x" has 2, "y" has 3'):
        bw.open({"x": half, "y": torch.ones(3)})
    assert len(bw.open({"x": half, "y": torch.ones(3)}, keys="y")) == 3


def test_a_write_applies_its_fields_and_classes_to_columns(tmp_path):
    data = {"ids": [torch.ones(1), torch.ones(2)], "image": [PIL.Image.new("RGB", (20, 20))] * 2, "label": ["a", "b"]}
    fields = {"ids": F.Ragged(), "image": F.Image(max_side=10), "label": F.Array("int64")}
    ds = pack(tmp_path, data, fields, classes=["b", "a"])
    assert (ds["ids_length"].tolist(), ds["image"].shape, ds["label"].tolist()) == ([1, 2], (2, 3, 10, 10), [1, 0])


@pytest.mark.parametrize(
    "data", [{"x": [1], ("x", "y"): [1]}, {"x": torch.ones(1, device="meta"), "y": [1]}], ids=range(2)
)
def test_columns_that_form_no_rows_are_refused(data):
    with pytest.raises(bw.SchemaError, match='"x"'):
        bw.open(data)


def test_loader_state_tells_dicts_apart():
    state = bw.Loader({"x": np.arange(4), "y": [1, 2, 3, 4]}, 2).state_dict()
    bw.Loader({"x": np.arange(4), "y": [1, 2, 3, 4]}, 2).load_state_dict(state)
    for other in ({"x": np.arange(4) + 1, "y": [1, 2, 3, 4]}, {"x": np.arange(4), "y": [1, 2, 3, 5]}):
        with pytest.raises(bw.errors.BatchwireError):
            bw.Loader(other, 2).load_state_dict(state)


def test_columns_combine_into_a_vector(tmp_path):
    frame = pd.DataFrame({"a": [1, 2**40 + 1], "label": [0, 1], "b": np.float32([0.5, 1.5]), "c": [[1, 2], [3, 4]]})
    ds = bw.open(frame, classes=["no", "yes"])
    vectors = np.column_stack([frame["b"], frame["a"], frame["c"].tolist()])
    view = assert_reads(ds.combine({"x": ["b", "a", "c"]}), {"x": vectors, "label": [0, 1]}, tmp_path)
    assert view.classes == ["no", "yes"]
    assert torch.equal(ds.combine({"b": ["b", "a"]}, "float32")["b"], torch.from_numpy(vectors[:, :2]).float())
    for vector, message in [({"label": ["a"]}, "key already"), ({"x": []}, "no keys"), ({"x": ["d"]}, '"d"')]:
        with pytest.raises(bw.SchemaError, match=message):
            ds.combine(vector)
    with pytest.raises(bw.SchemaError, match='"x" has complex numbers, which float64 cannot hold'):
        bw.open({"z": torch.tensor([1j])}).combine({"x": ["z"]}, "float64")
    with pytest.raises(bw.SchemaError, match=r'unlike "t".*categories='):
        bw.open({"t": ["b", "a"]}).combine({"x": ["t"]})
    assert bw.open({"t": ["b", "a"]}, categories="t").combine({"x": ["t"]})["x"].tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("odd", "dtype"),
    [
        *((300, "uint8"), (-1, "uint64"), (1.5, "int64"), (np.inf, "int32"), (2, "bool"), (1e6, "float16")),
        *((2.0**63, "int64"), (2.0**64, "uint64")),
    ],
)
def test_a_vector_refuses_a_value_that_its_dtype_cannot_hold(odd, dtype):
    view = bw.open({"a": [1, 0], "b": [1, odd]}).combine({"x": ["a", "b"]}, dtype)
    assert view[0]["x"].tolist() == [1, 1]
    with pytest.raises(bw.SchemaError, match=f'sample 1.*"b".*{dtype} cannot hold {re.escape(str(odd))}'):
        bw.Loader(view, 2).peek()


def test_a_lazy_stack_of_uneven_rows_is_a_dataset(tmp_path):
    images = [chw(photo(height, 8)) for height in (5, 6)]
    expected = {"image": images, "mask": [image[0] for image in images], "ids": [torch.arange(n) for n in (1, 3)]}
    rows = lazy_stack([TensorDict({key: column[row] for key, column in expected.items()}) for row in range(2)])
    ds = bw.open(rows)
    assert [spec.kind for spec in ds.schema.values()] == ["image", "mask", "ragged"]
    for data in (ds, pack(tmp_path, rows), bw.open(ds[[0, 1]], keys=["image", "mask"])):
        assert all(torch.equal(data[row][key], expected[key][row]) for key in data.schema for row in range(2))
    assert bw.Loader(rows, 2, stages=[S.CenterCrop(4)]).peek()["ids"].tolist() == [[0, 0, 0], [0, 1, 2]]


@pytest.mark.parametrize("counts", [(2, 2), (1, 0, 2)], ids=str)
def test_hugging_faces_lists_of_images_are_nested_keys(tmp_path, counts):
    lists = [[encoded(photo(4, 5, 2 * row + at), "PNG") for at in range(count)] for row, count in enumerate(counts)]
    theirs = datasets.Dataset.from_dict({"images": lists}, datasets.Features(images=datasets.List(datasets.Image())))
    black = PIL.Image.new("RGB", (5, 4))
    padded = [[*(PIL.Image.open(io.BytesIO(file)) for file in files), black, black] for files in lists]
    expected = {("images", str(at)): [chw(np.array(images[at])) for images in padded] for at in range(2)}
    assert_reads(theirs, expected | ({"images_length": counts} if 0 in counts else {}), tmp_path)


def test_a_tensordict_takes_the_field_that_a_stage_asks_for():
    images = torch.stack([chw(photo(8, 8))] * 2)
    rows = TensorDict({"image": images, "meta": {"id": torch.arange(2), "split": "train"}}, [2])
    with pytest.raises(bw.PlanError, match="fields="):
        bw.Loader(rows, 2, stages=[S.CenterCrop(4)])
    batch = bw.Loader(bw.open(rows, fields={"image": F.Image()}), 2, stages=[S.CenterCrop(4)]).peek()
    assert torch.equal(batch["image"], images[:, :, 2:6, 2:6])
    assert (batch["meta", "id"].tolist(), batch["meta", "split"]) == ([0, 1], ["train", "train"])


def test_a_dict_with_a_single_value_is_refused_with_what_it_needs():
    with pytest.raises(TypeError, match="an item for each row"):
        bw.open({"x": np.zeros(3), "y": 3})
