"""A time comes as the count that its table holds, with its unit on record, or is refused by key."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from tensordict import TensorDict

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from tests.helpers import pack

TYPES = {
    "timestamp[ms]": pa.timestamp("ms"),
    "timestamp[ns, UTC]": pa.timestamp("ns", "Asia/Tokyo"),
    "duration[s]": pa.duration("s"),
    "time32[ms]": pa.time32("ms"),
    "time64[us]": pa.time64("us"),
    "date32[day]": pa.date32(),
    "integer": pa.int64(),
}
NANOSECONDS = np.datetime64("2024-05-01", "ns")
TIMES = [
    datetime.datetime(2024, 5, 1),
    datetime.date(2024, 5, 1),
    datetime.time(12),
    datetime.timedelta(1),
    pd.Timestamp("2024-05-01", tz="UTC"),
    pd.Series([NANOSECONDS]),
    NANOSECONDS,
    np.array([5], "m8[ns]"),
    [np.timedelta64(5, "ns"), 5],
    [[NANOSECONDS]],
    [[np.array([NANOSECONDS])]],
]


@pytest.mark.parametrize("meaning", TYPES)
def test_a_columns_unit_is_kept_through_lists_structs_fields_and_packing(tmp_path, meaning):
    counts = pa.array([3, 5], TYPES[meaning])
    lists = pa.ListArray.from_arrays([0, 0, 2], counts)
    nested = pa.StructArray.from_arrays([counts], ["at"])
    table = pa.table({"plain": counts, "coded": counts.dictionary_encode(), "lists": lists, "nested": nested})
    declared = {"plain": F.Array(), "lists": F.Ragged(length=2)}
    packed = pack(tmp_path / "once", table, declared)
    for ds in (bw.open(table), bw.open(table, fields=declared), packed, pack(tmp_path / "twice", packed, shuffle=True)):
        assert [spec.meaning for spec in ds.schema.values()] == [meaning] * 4
        assert sorted(ds[:]["plain"].tolist()) == [3, 5]


@pytest.mark.parametrize("value", TIMES, ids=repr)
@pytest.mark.parametrize("field", [None, F.Array("int64"), F.Ragged("int64")], ids=repr)
def test_a_time_in_a_sample_is_refused_with_advice(value, field):
    with pytest.raises(bw.SchemaError, match=r'"when".*: .* as an integer, in one unit'):
        bw.open([{"when": value}], fields=field and {"when": field})


@pytest.mark.parametrize("value", TIMES, ids=repr)
def test_no_other_way_in_turns_a_time_into_a_number(value):
    add = S.PerSample(lambda sample, rng: {"when": value})
    for read in (
        lambda: bw.open([{"when": 5}, {"when": value}])[1],
        lambda: bw.open([{"when": value}], fields={"when": F.Json()}),
        lambda: bw.open(TensorDict({}, [1]).set_non_tensor("when", value)),
        lambda: bw.Loader([{"x": 0}], stages=[add]),
    ):
        with pytest.raises(bw.SchemaError, match='"when"'):
            read()


@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[s]"])
@pytest.mark.parametrize("fields", [None, {"when": F.Array("int64")}])
def test_numpy_files_of_times_are_refused(tmp_path, dtype, fields):
    np.savez(tmp_path / "a.npz", when=np.array([1, 2], dtype))
    with pytest.raises(bw.SchemaError, match='"when"'):
        bw.open(tmp_path / "a.npz", fields=fields)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([decimal.Decimal("1.50")], pa.decimal64(9, 2)),
        pa.array([[decimal.Decimal("1.50")]], pa.list_(pa.decimal32(5, 2))),
    ],
    ids=lambda column: str(column.type),
)
@pytest.mark.parametrize("fields", [None, {"x": F.Array()}, {"x": F.Json()}])
def test_decimals_are_refused_rather_than_read_without_their_scale(column, fields):
    with pytest.raises(bw.SchemaError, match='"x"'):
        bw.open(pa.table({"x": column}), fields=fields)
