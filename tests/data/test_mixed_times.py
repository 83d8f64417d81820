"""Times whose counts mean different things never share a key, however their rows come together."""

import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import ConcatDataset

import batchwire as bw
from tests.helpers import pack

MS, US = pa.timestamp("ms"), pa.timestamp("us")


def table(kind):
    return pa.table({"when": pa.array([86_400_000], kind)})


def ways_to_join(folder, one, other):
    paths = [folder / "one.parquet", folder / "other.parquet"]
    for rows, path in zip((one, other), paths, strict=True):
        pq.write_table(rows, path)
    first, second = map(bw.open, paths)
    declared = {"when": bw.fields.Array()}

    def append(name, **options):
        pack(folder / name, first)
        return pack(folder / name, second, mode="append", **options)

    return [
        lambda: bw.open(paths),
        lambda: bw.open([first, second]),
        lambda: bw.open([pack(folder / "a", first), pack(folder / "b", second)]),
        lambda: bw.open(ConcatDataset([first, second])),
        lambda: bw.open(ConcatDataset([first, second]), fields=declared),
        lambda: pack(folder / "c", ConcatDataset([first, second])),
        lambda: append("d"),
        lambda: append("e", shuffle=True, fields=declared),
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (MS, US),
        (MS, pa.timestamp("ms", "UTC")),
        (MS, pa.duration("ms")),
        (MS, pa.int64()),
        (pa.int32(), pa.date32()),
        (pa.duration("s"), pa.duration("ns")),
        (pa.time64("us"), pa.time64("ns")),
    ],
    ids=str,
)
def test_two_meanings_are_refused_by_key(tmp_path, one, other):
    for join in ways_to_join(tmp_path, table(one), table(other)):
        with pytest.raises(bw.SchemaError, match='"when" is'):
            join()
    assert len(bw.open(tmp_path / "d")) == 1


def test_casting_a_column_lets_it_join(tmp_path):
    cast = table(MS).cast(table(US).schema).cast(table(MS).schema)
    for join in ways_to_join(tmp_path, table(MS), cast):
        assert join()[:]["when"].tolist() == [86_400_000] * 2


def test_instants_in_two_time_zones_are_one_key():
    instant = datetime.datetime(2024, 5, 1, tzinfo=datetime.UTC)
    zones = [pa.table({"when": pa.array([instant], pa.timestamp("s", zone))}) for zone in ("UTC", "Asia/Tokyo")]
    assert bw.open(list(map(bw.open, zones)))[:]["when"].tolist() == [instant.timestamp()] * 2


def test_integers_in_samples_take_the_unit_that_they_join_and_do_not_hide_it(tmp_path):
    plain, ms, us = bw.open([{"when": 5}]), bw.open(table(MS)), bw.open(table(US))
    pack(tmp_path / "joined", [plain, ms])
    for rows in (plain, ms, plain):
        pack(tmp_path / "appended", rows, mode="append")
    for join in (
        lambda: bw.open([plain, ms, us]),
        lambda: pack(tmp_path / "joined", us, mode="append"),
        lambda: pack(tmp_path / "appended", us, mode="append"),
    ):
        with pytest.raises(bw.SchemaError, match=r'"when" is "timestamp\[ms\]" .* but "timestamp\[us\]"'):
            join()


def periods(frequency):
    return pa.Table.from_pandas(pd.DataFrame({"when": pd.period_range("2024-01", periods=1, freq=frequency)}))


def test_periods_of_two_frequencies_are_refused(tmp_path):
    for join in ways_to_join(tmp_path, periods("M"), periods("D")):
        with pytest.raises(bw.SchemaError, match=r'"when" is "period\[.\]"'):
            join()


def test_periods_are_known_where_pandas_has_not_registered_their_type():
    marks = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq": "M"}'}
    unregistered = pa.table([[648]], pa.schema([pa.field("when", pa.int64(), metadata=marks)]))
    joined = bw.open([bw.open(unregistered), bw.open(periods("M"))])
    assert (joined.schema["when"].meaning, joined[:]["when"].tolist()) == ("period[M]", [648, 648])


def int96(path, year):
    moment = datetime.datetime(year, 12, 31, 1, 2, 3, 456789)
    kind = pa.struct({"id": pa.int64(), "ends": pa.list_(US)})
    rows = pa.table({"when": pa.array([moment], US), "spans": pa.array([{"id": 1, "ends": [moment]}], kind)})
    pq.write_table(rows, path, use_deprecated_int96_timestamps=True, store_schema=False)
    if pq.read_table(path, coerce_int96_timestamp_unit="ms")["when"][0].as_py().year != year:
        pytest.skip("this pyarrow writes a time before 1970 wrongly")
    return (moment - datetime.datetime(1970, 1, 1)) // datetime.timedelta(microseconds=1)


@pytest.mark.parametrize("year", [1677, 1969, 2261])
def test_int96_comes_as_nanoseconds(tmp_path, year):
    microseconds = int96(tmp_path / "a.parquet", year)
    assert bw.open(tmp_path / "a.parquet")[0]["when"] == 1000 * microseconds


@pytest.mark.parametrize("year", [1, 1676, 2262, 9999])
def test_int96_that_nanoseconds_cannot_hold_is_refused_and_both_fixes_work(tmp_path, year):
    path = tmp_path / "a.parquet"
    microseconds = int96(path, year)
    for keys, name in ((None, '"when"'), ("spans", '"ends"')):
        with pytest.raises(bw.SchemaError, match=rf"a.parquet.*{name}.* {year:04}-12-31"):
            bw.open(path, keys=keys)
    assert bw.open(path, keys=("spans", "id"))[0]["spans", "id"] == 1
    assert bw.open(pq.read_table(path, coerce_int96_timestamp_unit="us"))[0]["when"] == microseconds
