"""Append, shuffle, skipping, and the column-wise path."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire.data.sources.tensors import TensorSource
from batchwire.data.store.manifest import Manifest
from tests.helpers import ROOT, chw, encoded, numbers, pack, photo


def column(ds, key="row"):
    return ds[:][key].tolist()


def image_folder(root, **counts):
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            (root / name / f"{number}.jpg").write_bytes(encoded(photo(20, 30, number)))
    return root


def test_append_makes_the_dataset_then_adds_to_it_in_its_keys_order_and_types(tmp_path):
    pack(tmp_path, [{"a": np.float32(1), "n": {"b": "x", "c": 2}}], mode="append")
    ds = pack(tmp_path, [{"n": {"c": 3, "b": "y"}, "a": 4}], mode="append")
    assert list(ds.schema) == ["a", ("n", "b"), ("n", "c")]
    assert (ds[:]["a"].dtype, column(ds, "a"), column(ds, ("n", "c"))) == (torch.float32, [1, 4], [2, 3])
    assert column(pack(tmp_path, ds, mode="append"), "a") == [1, 4, 1, 4]


@pytest.mark.parametrize(
    ("samples", "fields", "message"),
    [
        ([{"x": [1, 2]}], None, r'"y" is int64 \[\] in ".*" but missing'),
        ([{"x": [1, 2], "y": 0, "z": 0}], None, '"z" is missing in'),
        ([{"x": [1, 2, 3], "y": 0}], None, r'sample 0: "x": found int64 \[3\]'),
        ([{"x": [1, 2], "y": "cat"}], None, 'sample 0: "y"'),
        ([{"x": [1, 2], "y": 0}], {"y": bw.fields.Array("int8")}, '"y" is int64 .* but int8'),
        (TensorDict({"x": torch.ones(3, 2), "y": torch.arange(3)}, [3]), None, '"x": found float32'),
        ([], None, "no samples"),
    ],
)
def test_append_refuses_other_keys_or_types(tmp_path, samples, fields, message):
    pack(tmp_path, [{"x": [1, 2], "y": 0}])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(bw.SchemaError, match=message):
        pack(tmp_path, samples, fields, mode="append")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_appended_images_are_encoded_as_the_first_were_and_may_have_other_sizes(tmp_path):
    field = bw.fields.Image(max_side=np.int64(40), quality=50, mode="L")
    assert pack(tmp_path / "a", [{"image": photo(80, 80)}], {"image": field}).schema["image"].shape == (1, 40, 40)
    ds = pack(tmp_path / "a", [{"image": photo(100, 200)}], mode="append")
    assert ds.schema["image"].shape == (1, None, None)
    assert torch.equal(ds[1]["image"], pack(tmp_path / "b", [{"image": photo(100, 200)}], {"image": field})[0]["image"])

    grey = photo(90, 90)[:, :, 0]
    ds = pack(tmp_path / "a", [{"image": grey}], {"image": bw.fields.Image()}, mode="append")
    assert torch.equal(ds[2]["image"], chw(grey))
    assert pack(tmp_path / "a", [{"image": grey}], mode="append")[3]["image"].shape == (1, 40, 40)


def test_a_dataset_from_before_manifests_had_checksums_can_be_appended_to(tmp_path):
    for path in (ROOT / "tests" / "frozen" / "dataset-1").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    bw.verify(tmp_path, progress=False)
    ds = pack(tmp_path, tmp_path, mode="append")
    assert all(torch.equal(ds[row][key], ds[row + 3][key]) for row in range(3) for key in ds.schema if key != "name")


def test_append_never_mixes_the_meanings_of_labels(tmp_path):
    folder = tmp_path / "ds"
    pack(folder, image_folder(tmp_path / "1", cat=1, dog=1))
    with pytest.raises(bw.SchemaError, match=r'label 0 means "cat" in .* but "dog" in the new'):
        pack(folder, image_folder(tmp_path / "2", dog=1), mode="append")
    pack(folder, image_folder(tmp_path / "3", cat=1, dog=1, emu=1), mode="append")
    pack(folder, tmp_path / "1", mode="append")
    ds = pack(folder, [{"image": photo(20, 30), "label": 2}], mode="append")
    assert [ds.classes[label] for label in column(ds, "label")] == [
        "cat",
        "dog",
        "cat",
        "dog",
        "emu",
        "cat",
        "dog",
        "emu",
    ]

    pack(folder, [{"image": encoded(photo(20, 30)), "label": 0}], mode="overwrite")
    with pytest.warns(UserWarning, match="have no names"):
        assert pack(folder, tmp_path / "1", mode="append").classes is None


def test_a_shuffle_is_the_same_mixed_permutation_from_every_kind_of_input(tmp_path):
    samples = [{"row": row} for row in range(3000)]
    kinds = {"list": samples, "iterator": iter(samples), "tensors": numbers(3000)}
    first, *others = (column(pack(tmp_path / name, kind, shuffle=True, seed=5)) for name, kind in kinds.items())
    assert others == [first, first]
    assert sorted(first) == list(range(3000))
    assert np.histogram2d(range(3000), first, bins=5)[0].min() > 80  # of 120
    assert column(pack(tmp_path / "other", samples, shuffle=True)) != first
    assert len(list((tmp_path / "iterator").iterdir())) == 2


def test_a_shuffled_iterable_is_encoded_once_and_appended_after_the_old_rows(tmp_path):
    samples = [{"image": photo(40, 50, row), "row": row} for row in range(8)]
    field = {"image": bw.fields.Image(quality=30)}
    plain = pack(tmp_path / "a", samples, field)
    ds = pack(tmp_path / "a", iter(samples), mode="append", shuffle=True)
    assert column(ds)[:8] == sorted(column(ds)[8:]) != column(ds)[8:]
    assert all(torch.equal(sample["image"], plain[int(sample["row"])]["image"]) for sample in ds)


def test_the_memory_of_a_shuffle_does_not_grow_with_the_rows(tmp_path):
    rows = 4_000_000
    data = TensorDict({"x": torch.zeros(1, dtype=torch.uint8).expand(rows)}, [rows])
    pack(tmp_path / "warm", data[:9], shuffle=True)
    tracemalloc.start()
    try:
        pack(tmp_path / "ds", data, shuffle=True, part_size=1 << 20, num_workers=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * rows  # A table of the order would take 8 bytes a row.


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_leaves_out_bad_files_and_names_them(tmp_path, workers):
    root = image_folder(tmp_path / "in", cat=3, dog=3)
    (root / "cat" / "0.jpg").write_bytes(b"not a picture")
    (root / "dog" / "1.jpg").write_bytes(encoded(photo(99, 99))[:-900])
    with pytest.raises(bw.SchemaError, match=r"cat/0\.jpg"):
        pack(tmp_path / "ds", root, num_workers=workers)
    with pytest.warns(UserWarning, match=r"(?s)left out 2 sample.*cat/0\.jpg.*dog/1\.jpg") as caught:
        ds = pack(tmp_path / "ds", root, on_error="skip", num_workers=workers)
    assert caught[0].filename.endswith("helpers.py")
    assert column(ds, "label") == [0, 0, 1, 1]
    assert torch.equal(ds[3]["image"], bw.open(root)[5]["image"])


class Flawed:
    def __len__(self):
        return 8

    def __getitem__(self, row):
        flawed = {0: None, 1: {"row": None}, 3: {"row": 0.5}, 4: {"other": 1}}
        return flawed[row] if row in flawed else {"row": 12 // (6 - row)}


def test_a_function_is_told_of_every_sample_that_is_left_out(tmp_path):
    errors = []
    assert column(pack(tmp_path, Flawed(), on_error=errors.append)) == [3, 12, -12]
    assert [str(error)[:8] for error in errors] == [f"sample {row}" for row in (0, 1, 3, 4, 6)]
    assert isinstance(errors[-1].__cause__, ZeroDivisionError)


def test_skip_does_not_hide_the_death_of_a_generator_or_the_loss_of_everything(tmp_path):
    with pytest.raises(bw.SchemaError, match="sample 3 could not be made"):
        pack(tmp_path, ({"row": 1 // (3 - row)} for row in range(9)), on_error="skip")
    with pytest.warns(UserWarning, match="and 50 more"), pytest.raises(bw.SchemaError, match="All were left out"):
        pack(tmp_path, [{"row": None}] * 150, on_error="skip")
    assert not list(tmp_path.iterdir())


def test_arrays_are_packed_by_column_to_the_same_table_as_by_row(tmp_path, monkeypatch):
    values = torch.arange(50 * 6).reshape(50, 6)
    data = TensorDict(
        {
            "strided": values[:, 1],
            "n": {"half": values.bfloat16().reshape(50, 2, 3), "flag": values[:, 0] % 4 == 0, "flags": values % 4 == 0},
            "complex": values * 1j,
            "empty": values[:, :0],
        },
        [50],
    )
    pack(tmp_path / "rows", list(data.unbind(0)))
    asked, sample = [], TensorSource.sample
    monkeypatch.setattr(TensorSource, "sample", lambda self, row: asked.append(row) or sample(self, row))
    pack(tmp_path / "columns", data)
    by_row, by_column = (pa.ipc.open_file(next(tmp_path.glob(f"{n}/part-*"))).read_all() for n in ("rows", "columns"))
    assert by_column.equals(by_row)
    assert asked == [0]


def test_a_declared_field_holds_for_arrays_too(tmp_path):
    data = TensorDict({"x": torch.zeros(3, 8, 9, dtype=torch.uint8)}, [3])
    assert pack(tmp_path / "a", data, {"x": bw.fields.Image()}).schema["x"].kind == "image"
    with pytest.raises(bw.SchemaError, match="uint8"):
        pack(tmp_path / "b", data, {"x": bw.fields.Array("int32")})


def test_a_row_that_fails_among_columns_is_named_and_alone_left_out(tmp_path, monkeypatch):
    def read(self, rows, keys, read=TensorSource.read):
        if 4 in rows:
            raise bw.FormatError("it is null")
        return read(self, rows, keys)

    monkeypatch.setattr(TensorSource, "read", read)
    with pytest.raises(bw.FormatError, match="sample 4: it is null"):
        pack(tmp_path, numbers(6))
    with pytest.warns(UserWarning, match="sample 4"):
        assert column(pack(tmp_path, numbers(6), on_error="skip")) == [0, 1, 2, 3, 5]


def test_a_part_ends_with_the_row_that_fills_it(tmp_path):
    assert column(pack(tmp_path / "a", numbers(250), part_size=800)) == list(range(250))
    assert [part.rows for part in Manifest.read(tmp_path / "a").parts] == [100, 100, 50]
    texts = ["x" * size for size in (10, 500, 10, 10, 10, 900, 900, 0)]
    assert [row["t"] for row in pack(tmp_path / "b", [{"t": text} for text in texts], part_size=400)] == texts
    assert [part.rows for part in Manifest.read(tmp_path / "b").parts] == [2, 4, 1, 1]


@pytest.mark.parametrize(
    "wrong", [{"mode": "a"}, {"shuffle": "quasi"}, {"on_error": "ignore"}, {"part_size": 0}, {"sharded": True}], ids=str
)
def test_a_wrong_argument_is_named(tmp_path, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        pack(tmp_path, numbers(1), **wrong)


def test_a_stored_image_is_refused_as_an_array_by_its_kind(tmp_path):
    images = bw.open([{"image": np.zeros((6, 8, 3), np.uint8)}], fields={"image": bw.fields.Image()})
    with pytest.raises(bw.SchemaError, match='"image": it is an image in the data'):
        bw.write(tmp_path / "arrays", images, {"image": bw.fields.Array()}, progress=False)


def test_a_write_returns_its_own_rows_after_the_working_directory_has_changed(tmp_path, monkeypatch):
    def samples():
        monkeypatch.chdir("elsewhere")
        yield {"row": 1}

    monkeypatch.chdir(tmp_path)
    bw.write("elsewhere/ds", [{"row": 2}], progress=False)
    assert column(bw.write("ds", samples(), progress=False)) == [1]
