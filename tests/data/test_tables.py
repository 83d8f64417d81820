import datetime
import decimal
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwire as bw
from tests.helpers import chw, encoded, has_text_in_no_rows, pack, photo
from tests.readers import assert_reads, assert_value

ROWS = 11
GRID = np.arange(ROWS * 6, dtype=np.float32).reshape(ROWS, 2, 3)
TOKENS = [np.arange(row % 4, dtype=np.int32) + row for row in range(ROWS)]
POINTS = [GRID[row, : row % 3] for row in range(ROWS)]
WORDS = [["a", "é"][: row % 3] for row in range(ROWS)]
COLUMNS = {
    "int": (pa.array(np.arange(ROWS, dtype=np.int8)), np.arange(ROWS, dtype=np.int8)),
    "half": (pa.array(GRID[:, 0, 0].astype(np.float16)), GRID[:, 0, 0].astype(np.float16)),
    "flag": (pa.array(np.arange(ROWS) % 3 == 0), np.arange(ROWS) % 3 == 0),
    "flags": (pa.array((GRID[:, 0] % 4 == 0).tolist()), GRID[:, 0] % 4 == 0),
    "day": (pa.array([datetime.date(1970, 1, 1 + row) for row in range(ROWS)]), np.arange(ROWS, dtype=np.int32)),
    "even": (pa.array(GRID.tolist(), pa.list_(pa.large_list(pa.float32()))), GRID),
    "fixed": (pa.array(GRID[:, 0].tolist(), pa.list_(pa.float32(), 3)), GRID[:, 0]),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID), GRID),
    "tokens": (pa.array(TOKENS), TOKENS),
    "points": (pa.array([array.tolist() for array in POINTS], pa.list_(pa.list_(pa.float32()))), POINTS),
    "text": (pa.array(["é" * row for row in range(ROWS)]), ["é" * row for row in range(ROWS)]),
    "category": (pa.array(list("abcabcabcab")).dictionary_encode(), list("abcabcabcab")),
    "code": (pa.array([5, 9] * 5 + [5]).dictionary_encode(), np.array([5, 9] * 5 + [5])),
    "blob": (pa.array([b"\xff" * row for row in range(ROWS)]), [b"\xff" * row for row in range(ROWS)]),
    "json": (pa.array([f'{{"n": {row}}}' for row in range(ROWS)], pa.json_()), [{"n": row} for row in range(ROWS)]),
    "words": (pa.array(WORDS), WORDS),
    "uneven": (pa.array([[[1], [row] * row] for row in range(ROWS)]), [[[1], [row] * row] for row in range(ROWS)]),
}
TABLE = pa.table(
    {
        **{name: array for name, (array, _) in COLUMNS.items()},
        "next": [{"reward": row / 2} for row in range(ROWS)],
        "objects": [[{"id": int(token)} for token in tokens] for tokens in TOKENS],
    }
)
EXPECTED = {
    **{name: values for name, (_, values) in COLUMNS.items()},
    ("next", "reward"): np.arange(ROWS) / 2,
    ("objects", "id"): [tokens.astype(np.int64) for tokens in TOKENS],
}
FORMATS = ["a.parquet", "file.arrow", "stream.arrow", "lz4.feather"]


def save(table, path, rows=4):
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows)
    elif path.suffix == ".feather":
        pyarrow.feather.write_feather(table, path, compression="lz4", chunksize=rows)
    else:
        with (pa.ipc.new_stream if "stream" in path.name else pa.ipc.new_file)(path, table.schema) as writer:
            writer.write_table(table, rows)
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_every_column_type_gives_its_values(tmp_path, name):
    ds = assert_reads(save(TABLE, tmp_path / name), EXPECTED, tmp_path)
    kinds = {key: ds.schema[key].kind for key in ("even", "tokens", "points", "blob", "category", "uneven")}
    assert list(kinds.values()) == ["array", "ragged", "ragged", "bytes", "text", "json"]
    assert len(pickle.dumps(ds)) < 1000


def test_a_table_in_memory_may_be_sliced_anywhere(tmp_path):
    table = pa.concat_tables([TABLE.slice(0, 3), TABLE.slice(3, 0), TABLE.slice(3, 6), TABLE.slice(9)])
    assert_reads(table, EXPECTED, tmp_path)
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 5], pa.int8()))
    assert bw.open(pa.table({"x": flags}))[:]["x"].view(torch.uint8).tolist() == [0, 1]


def test_a_ragged_column_is_padded_as_declared_and_never_cut():
    ds = bw.open(pa.table({"x": [[1], [1, 2], [1, 2, 3]]}), fields={"x": bw.fields.Ragged(length=2, pad_value=-1)})
    assert bw.Loader(ds, 2).peek()["x"].tolist() == [[1, -1], [1, 2]]
    with pytest.raises(bw.SchemaError, match=r'sample 2.*"x".* 3 '):
        list(bw.Loader(ds, 2))


def test_shards_are_one_table_in_natural_order(tmp_path):
    for number, (start, count) in {2: (0, 1), 9: (1, 0), 10: (1, 6), 11: (7, 4)}.items():
        part = TABLE.slice(start, count)
        save(part.select(part.column_names[::-1]) if number == 10 else part, tmp_path / f"train-{number}.parquet")
    with pytest.raises(bw.FormatError, match=r"give a pattern such as .*\*\.parquet"):
        bw.open(tmp_path)
    assert_reads(tmp_path / "train-*.parquet", EXPECTED, tmp_path)


def test_shards_that_differ_are_named(tmp_path):
    first = save(pa.table({"x": [1], "y": ["a"]}), tmp_path / "first.parquet")
    for other, message in [({"x": [1]}, 'it has "x", but'), ({"x": [1.0], "y": ["b"]}, '"x" is "double", but "int64"')]:
        with pytest.raises(bw.SchemaError, match=rf"other\.arrow.*{message}.*first\.parquet"):
            bw.open([first, save(pa.table(other), tmp_path / "other.arrow")])
    large = save(pa.table({"y": pa.array(["b"], pa.large_string()), "z": [0]}), tmp_path / "large.arrow")
    assert list(bw.open([first, large], keys="y")[:]["y"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ([1, 2, None, 4], "x"),
        (["a", "b", None, "d"], "x"),
        ([[1], [2], None, [4]], "x"),
        ([[1], [], [3, None], [4]], "x"),
        ([[[1]], [[2]], [None], [[4]]], "x"),
        (pa.array([[1], [2], None, [4]], pa.list_(pa.int64(), 1)), "x"),
        ([{"y": 1}, {"y": 2}, None, {"y": 4}], ("x", "y")),
        ([[{"y": 1}], [], [None], [{"y": 4}]], ("x", "y")),
    ],
)
def test_a_null_is_refused_by_key_and_row_or_skipped(tmp_path, values, key):
    table = pa.table({"row": range(4), "x": values})
    path = save(table, tmp_path / "a.arrow")
    for read in (bw.open, lambda path: pack(tmp_path / "packed", path)):
        with pytest.raises(bw.SchemaError, match=r'sample 2 .*a\.arrow.*"x".* is null'):
            read(path)
    assert len(bw.open(path, keys="row")) == 4
    with pytest.warns(UserWarning, match="left out 1 of 4"):
        ds = bw.open(path, on_error="skip")
    whole = bw.open(save(table.take([0, 1, 3]), tmp_path / "b.arrow"))
    for row, expected in zip(ds, whole, strict=True):
        assert_value(row[key], expected[key])
    assert ds[:]["row"].tolist() == [0, 1, 3]


@settings(max_examples=60)
@given(
    rows=st.lists(
        st.none() | st.lists(st.none() | st.lists(st.none() | st.integers(0, 9), min_size=2, max_size=2), max_size=3),
        max_size=8,
    ),
    chunk=st.integers(1, 5),
    inner=st.sampled_from([pa.list_(pa.int16()), pa.list_(pa.int16(), 2)]),
)
@pytest.mark.filterwarnings("ignore:left out")
def test_lists_with_nulls_anywhere_give_the_whole_rows(tmp_path_factory, rows, chunk, inner):
    rows = [*rows, [[1, 2]]]
    path = save(pa.table({"x": pa.array(rows, pa.list_(inner))}), tmp_path_factory.mktemp("lists") / "a.arrow", chunk)
    whole = [row for row in rows if row is not None and all(pair is not None and None not in pair for pair in row)]
    assert [row["x"].tolist() for row in bw.open(path, on_error="skip")] == whole


def test_fields_say_how_a_column_is_read(tmp_path):
    pixels = [photo(6, 8, seed) for seed in range(4)]
    boxes = [np.full((row, 4), row, np.float32) for row in range(4)]
    table = {
        "image": [encoded(image, "PNG") for image in pixels],
        "mask": [{"bytes": encoded(image[:, :, 0], "PNG"), "path": None} for image in pixels],
        "boxes": [array.tolist() for array in boxes],
        "ids": [[row, 7] for row in range(4)],
        "meta": [{"a": row} for row in range(4)],
        "dumped": [f"[{row}]" for row in range(4)],
    }
    F = bw.fields
    fields = {"image": F.Image(), "mask": F.Mask(), "boxes": F.Boxes("float32"), "ids": F.Ragged(), "meta": F.Json()}
    fields["dumped"] = F.Json()
    expected = {
        **table,
        "dumped": [[row] for row in range(4)],
        "image": list(map(chw, pixels)),
        "mask": [image[:, :, 0] for image in pixels],
        "boxes": boxes,
        "ids": np.array(table["ids"]),
    }
    path = save(pa.table(table), tmp_path / "a.parquet")
    ds = assert_reads(path, expected, tmp_path, fields=fields)
    assert [spec.kind for spec in ds.schema.values()] == ["image", "mask", "boxes", "ragged", "json", "json"]
    assert torch.equal(pack(tmp_path / "b", path, {"image": F.Image()})[1]["image"], chw(pixels[1]))
    with pytest.raises(bw.SchemaError, match=r'sample 0: "ids": found int64 .* field is .*int32'):
        bw.open(path, fields={"ids": F.Ragged("int32")})
    with pytest.raises(bw.SchemaError, match='fields= names "nothing"'):
        bw.open(path, fields={"nothing": F.Image()})


def test_a_column_of_no_kind_is_named_and_can_be_left_out(tmp_path):
    turned = pa.FixedShapeTensorArray.from_numpy_ndarray(GRID[:1].transpose(0, 2, 1))
    for column in ([decimal.Decimal("1.5")], [[b"x"]], turned):
        path = save(pa.table({"x": [1], "odd": column}), tmp_path / "a.arrow")
        with pytest.raises(bw.SchemaError, match=r'a\.arrow.*"odd" is of type .*keys='):
            bw.open(path)
        assert bw.open(path, keys=["x"])[0]["x"] == 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_large_file_is_opened_in_bounded_memory(tmp_path, name):
    rows = np.random.default_rng(0).integers(0, 256, (4096, 16384), np.uint8)
    column = pa.FixedSizeBinaryArray.from_buffers(pa.binary(16384), 4096, [None, pa.py_buffer(rows)])
    path = save(pa.table({"x": column}), tmp_path / name, 256)
    default, pool = pa.default_memory_pool(), _POOLS.setdefault(name, pa.proxy_memory_pool(pa.default_memory_pool()))
    before = default.bytes_allocated()
    pa.set_memory_pool(pool)
    try:
        ds = bw.open(path)
    finally:
        pa.set_memory_pool(default)
    assert pool.max_memory() < rows.nbytes / 2
    assert default.bytes_allocated() - before < 1 << 20
    assert ds[4000]["x"] == rows[4000].tobytes()
    path.unlink()


_POOLS = {}  # A pool must outlive whatever it allocated.


@has_text_in_no_rows
@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_file_is_refused_and_a_changed_byte_never_crashes(tmp_path, name):
    path = save(TABLE.select(["int", "tokens", "text"]).slice(0, 4), tmp_path / name, 2)
    whole = path.read_bytes()
    for at in range(0, len(whole), 4):
        path.unlink()
        path.write_bytes(whole[:at])
        with pytest.raises(bw.FormatError, match=name):
            bw.open(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            bw.open(path)[:]
        except bw.BatchwireError as error:
            assert name in str(error)  # noqa: PT017


def test_a_tables_images_are_not_shrunk_away_from_their_boxes():
    table = pa.table({"image": [encoded(photo(32, 32, 0), "PNG")], "boxes": [[[8.0, 8.0, 30.0, 30.0]]]})
    dataset = bw.open(table, fields={"image": bw.fields.Image(max_side=16), "boxes": bw.fields.Boxes()})
    with pytest.raises(bw.SchemaError, match="leave its boxes where they were"):
        dataset[0]


def test_the_class_names_of_one_column_do_not_pass_to_another():
    features = b'{"info": {"features": {"split": {"_type": "ClassLabel", "names": ["train", "test"]}}}}'
    table = pa.table({"split": [0, 1], "label": [1, 0], "digit": [1, 0]}, metadata={"huggingface": features})
    assert bw.open(table).classes is None
    named = bw.open(table, keys=["split", "digit"])
    assert named.classes == bw.open(named, keys="split").classes == ["train", "test"]
    assert bw.open(named, keys="digit").classes is None
