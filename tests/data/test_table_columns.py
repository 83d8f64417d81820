"""A table has the columns that pandas and pyarrow read from it."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwire as bw
from tests.helpers import pack
from tests.readers import assert_reads

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FRAME = pd.DataFrame({"x": np.arange(6.0), "y": np.arange(6) % 2})


def columns(frame):
    return {name: frame[name].tolist() for name in frame.columns}


@pytest.mark.parametrize("form", ["parquet", "feather", "table"])
def test_an_index_without_a_name_is_a_key_only_on_request(tmp_path, form):
    frame = FRAME.iloc[[4, 0, 3]]
    data = pa.Table.from_pandas(frame)
    if form != "table":
        data = tmp_path / f"rows.{form}"
        getattr(frame, f"to_{form}")(data)
    assert_reads(data, columns(frame), tmp_path)
    assert_reads(data, {"__index_level_0__": [4, 0, 3]}, tmp_path, keys="__index_level_0__")


def test_shards_with_and_without_a_stored_index_are_one_table(tmp_path):
    for number, frame in enumerate([FRAME, FRAME.iloc[[4, 0, 3]], FRAME.set_axis([*"abcdef"])]):
        frame.to_parquet(tmp_path / f"{number}.parquet")
    whole = pd.concat(pd.read_parquet(tmp_path / f"{number}.parquet") for number in range(3))
    assert_reads(tmp_path / "*.parquet", columns(whole), tmp_path)


def test_a_named_index_stays_within_reach_however_pandas_stored_it(tmp_path):
    frame = FRAME.set_axis(pd.RangeIndex(10, 22, 2, name="id"))
    frame.to_parquet(tmp_path / "0.parquet")
    frame.iloc[[4, 0, 3]].to_parquet(tmp_path / "1.parquet")
    assert "id" not in pq.read_schema(tmp_path / "0.parquet").names
    assert_reads(tmp_path / "0.parquet", columns(frame), tmp_path)
    for data in (tmp_path / "0.parquet", pa.Table.from_pandas(frame)):
        assert_reads(data, {"id": frame.index.tolist()}, tmp_path, keys="id")
    whole = pd.concat([frame, frame.iloc[[4, 0, 3]]])
    assert_reads(tmp_path / "*.parquet", {**columns(whole), "id": whole.index.tolist()}, tmp_path)
    with pytest.raises(bw.SchemaError, match='without their index "id"'):
        bw.open(pa.Table.from_pandas(frame).slice(2), keys="id")


@pytest.fixture
def hive(tmp_path):
    rows = {"x": np.arange(6.0), "label": [0, 1, 2, 0, 1, 2], "site": ["a/b", "é =", "7"] * 2}
    pq.write_to_dataset(pa.table(rows), tmp_path / "run=1", partition_cols=["label", "site"])
    (tmp_path / "run=1" / "_SUCCESS").touch()
    return tmp_path / "run=1"


@pytest.mark.parametrize("pattern", ["", "**/*.parquet", "label={0..2}/*/*.parquet"])
def test_partitions_are_the_columns_that_pyarrow_gives(hive, tmp_path, pattern):
    theirs = pq.read_table(hive).select(["x", "label", "site"])
    expected = {**theirs.to_pydict(), "label": theirs["label"].to_numpy()}
    assert_reads(hive / pattern, expected, tmp_path)
    assert_reads(hive / pattern, {"label": expected["label"]}, tmp_path, keys="label")
    named = bw.open(hive / pattern, keys="site", classes={"site": ["7", "a/b", "é ="]})
    assert [named.classes[number] for number in named[:]["site"]] == expected["site"]


def test_only_folders_that_the_pattern_leaves_open_are_columns(hive):
    files = sorted(hive.rglob("*.parquet"))
    assert list(bw.open(files).schema) == ["x", "label", "site"]
    assert list(bw.open(hive / "label=1" / "*" / "*.parquet").schema) == ["x", "site"]
    assert list(bw.open(files[0]).schema) == ["x"]


def test_a_partition_that_some_files_lack_is_pointed_out(tmp_path):
    pq.write_to_dataset(pa.table({"x": [1, 2], "label": [5, None]}), tmp_path, partition_cols=["label"])
    with pytest.warns(UserWarning, match='column "label".*HIVE_DEFAULT.*keys='):
        assert list(bw.open(tmp_path).schema) == ["x"]
    assert len(bw.open(tmp_path, keys="x")) == 2
    with pytest.warns(UserWarning, match="left out 1 of 2"):
        assert bw.open(tmp_path, keys=["x", "label"], on_error="skip")[:]["label"].tolist() == [5]


def test_a_stored_column_comes_before_a_folder_of_its_name(tmp_path):
    for label in (0, 1):
        (tmp_path / f"label={label}").mkdir()
        pq.write_table(pa.table({"label": [label + 0.5]}), tmp_path / f"label={label}" / "a.parquet")
    assert bw.open(tmp_path)[:]["label"].tolist() == [0.5, 1.5]


def test_a_dataset_that_has_the_index_of_a_table_takes_more_of_it(tmp_path):
    path, keys = tmp_path / "rows.parquet", ["x", "y", "__index_level_0__"]
    FRAME.iloc[[4, 0, 3]].to_parquet(path)
    pack(tmp_path / "packed", bw.open(path, keys=keys))
    with pytest.raises(bw.SchemaError, match=r"__index_level_0__.*open the data with keys="):
        pack(tmp_path / "packed", bw.open(path), mode="append")
    pack(tmp_path / "packed", bw.open(path, keys=keys), mode="append")
    assert pack(tmp_path / "packed", path, mode="append")[:]["__index_level_0__"].tolist() == [4, 0, 3] * 3


def test_a_dataset_that_lacks_the_partitions_of_a_table_takes_its_stored_columns(hive, tmp_path):
    pack(tmp_path / "packed", bw.open(hive, keys="x"))
    for data in (hive, bw.open(hive)):
        with pytest.warns(UserWarning, match='lacks "label", "site"'):
            ds = pack(tmp_path / "packed", data, mode="append")
    assert ds[:].to_dict().keys() == {"x"}
    assert ds[:]["x"].tolist() == pq.read_table(hive)["x"].to_pylist() * 3
