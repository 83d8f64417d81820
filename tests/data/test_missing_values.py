"""Nulls in tables, and members that a tar shard lacks."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch

import batchwire as bw
from batchwire import fields as F
from batchwire.data.sources.columns import ColumnSource
from tests.helpers import chw, encoded, pack, photo

NAN = math.nan


def listed(ds):
    return [row["x"].tolist() if torch.is_tensor(row["x"]) else row["x"] for row in ds]


@pytest.mark.parametrize(
    ("column", "options", "expected"),
    [
        ([0.5, None], {}, [0.5, NAN]),
        (pa.array([9, 0.5, None], pa.float32()).cast(pa.float16())[1:], {}, [0.5, NAN]),
        ([[0.5, None], None, [1, 2]], {}, [[0.5, NAN], [NAN, NAN], [1, 2]]),
        ([["a"], None], {}, [["a"], None]),
        ([None, None], {}, [None, None]),
        (["42", None, "a cat"], {"fields": {"x": F.Json()}}, ["42", None, "a cat"]),
        (['{"a": 1}', None], {"fields": {"x": F.Json()}}, [{"a": 1}, None]),
        ([None, [1, 2]], {"fields": {"x": F.Ragged()}}, [[], [1, 2]]),
        ([None, None], {"fields": {"x": F.Ragged("int32")}}, [[], []]),
        ([None, 3], {"fill": {"x": np.int64(-1)}}, [-1, 3]),
        ([None, None], {"fill": {"x": -1}}, [-1, -1]),
        ([None, True], {"fill": {"x": False}}, [False, True]),
        ([None, 0.5], {"fill": {"x": 0}}, [0, 0.5]),
        ([[1, None], None, [3, 4]], {"fill": {"x": 0}}, [[1, 0], [0, 0], [3, 4]]),
        ([[1], None, [3, 4]], {"fill": {"x": [9]}}, [[1], [9], [3, 4]]),
        (["a", None], {"fill": {"x": ""}}, ["a", ""]),
        (["1", None], {"fill": {"x": None}}, ["1", None]),
    ],
    ids=range(17),
)
def test_a_missing_value_has_a_stand_in(tmp_path, column, options, expected):
    ds = bw.open(pa.table({"x": column}), **options)
    for data in (ds, pack(tmp_path, ds)):
        np.testing.assert_equal(listed(data), expected)
    assert len(bw.Loader(ds, len(ds)).peek()) == len(expected)


def test_a_write_keeps_nulls_in_the_fields_that_it_is_given(tmp_path):
    table = pa.table({"x": [[1, 2], None], "caption": ["7", None]})
    ds = pack(tmp_path, table, {"x": F.Ragged(), "caption": F.Json()})
    assert (listed(ds), ds["caption"]) == ([[1, 2], []], ["7", None])


def test_an_image_can_stand_in(tmp_path):
    pixels, blank = photo(6, 8), np.zeros((6, 8, 3), np.uint8)
    ds = bw.open(pa.table({"x": [None, encoded(pixels, "PNG")]}), fields={"x": F.Image()}, fill={"x": blank})
    for data in (ds, pack(tmp_path, ds)):
        assert torch.equal(data["x"], torch.stack([chw(blank), chw(pixels)]))


@pytest.mark.parametrize(
    ("fill", "message"), [({}, "fill="), ({"x": 0.5}, "cannot hold"), ({"x": "a"}, "does not fit"), ({"y": 0}, '"y"')]
)
def test_an_integer_needs_a_fill_that_it_holds(fill, message):
    with pytest.raises(bw.SchemaError, match=message):
        bw.open(pa.table({"x": [1, None]}), fill=fill)


@pytest.mark.filterwarnings("ignore:.*left out")
def test_skipping_leaves_out_every_null_that_has_no_fill(tmp_path):
    table = pa.table({"x": [0.5, None, 2.5], "y": [1.0, 2.0, None]})
    assert listed(bw.open(table, on_error="skip")) == listed(pack(tmp_path, table, on_error="skip")) == [0.5]
    assert listed(bw.open(table, on_error="skip", fill={"y": NAN})) == [0.5, 2.5]


def test_rows_that_are_known_to_be_null_are_not_searched_for(monkeypatch):
    reads, read = [], ColumnSource.read
    monkeypatch.setattr(ColumnSource, "read", lambda *given: reads.append(1) or read(*given))
    with pytest.warns(UserWarning, match="left out 100 of 2000"):
        ds = bw.open(pa.table({"x": [row if row % 20 else None for row in range(2000)]}), on_error="skip")
    assert len(reads) == 101
    assert ds.skipped[1].startswith('sample 20: "x" is null')


def test_keys_leave_out_a_column_that_cannot_be_read(tmp_path):
    table = pa.table({"x": [1, 2], "y": ["a", None], "z": pa.array([1, 2], pa.decimal128(20))})
    with pytest.raises(bw.SchemaError, match="keys="):
        bw.Loader(table, 2)
    assert bw.Loader(table, 2, keys="x").peek()["x"].tolist() == [1, 2]
    with pytest.raises(bw.SchemaError, match=r"keys=, call batchwire\.open"):
        pack(tmp_path, table)
    assert listed(pack(tmp_path, bw.open(table, keys="x"))) == [1, 2]
