import collections
import re

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import batchwire as bw
from batchwire.fields import Array
from tests.helpers import pack

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64),
    *(torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn),
    *(torch.float8_e5m2, torch.complex64, torch.complex128),
]


def bits(tensor):
    return (
        tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()
        if tensor.numel()
        else []
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=8)
@given(shape=st.lists(st.integers(0, 4), max_size=3), rows=st.integers(1, 5))
def test_any_bits_of_any_dtype_and_shape_come_back(tmp_path_factory, dtype, shape, rows):
    raw = np.random.default_rng(rows).integers(2 if dtype == torch.bool else 256, size=rows * 64 * 16, dtype=np.uint8)
    values = torch.from_numpy(raw).view(dtype)[: rows * int(np.prod(shape))].reshape(rows, *shape)
    ds = pack(tmp_path_factory.mktemp("ds"), [{"x": value} for value in values])
    for got in (ds[:]["x"], bw.Loader(ds, rows).peek()["x"], torch.stack([row["x"] for row in ds])):
        assert (got.dtype, got.shape, bits(got)) == (dtype, values.shape, bits(values))


def test_python_and_numpy_values_get_the_dtypes_that_a_dataloader_gives(tmp_path):
    samples = [
        {"i": i, "f": i / 3, "b": i > 0, "n": np.float32(i), "a": np.arange(3, dtype=np.int16)} for i in range(3)
    ]
    expected = next(iter(torch.utils.data.DataLoader(samples, 3)))
    torch.testing.assert_close(pack(tmp_path, samples)[:].to_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.arange(6, dtype=">i4").reshape(2, 3).T, torch.arange(6, dtype=torch.int32).view(2, 3).T),
        (torch.tensor([1 + 2j]).conj(), torch.tensor([1 - 2j])),
        (torch.ones(2, requires_grad=True), torch.ones(2)),
        (torch.arange(8)[::2], torch.tensor([0, 2, 4, 6])),
        ([[1, 2.5], [3, 4]], torch.tensor([[1, 2.5], [3, 4]], dtype=torch.float64)),
        ([np.float32(1), np.float32(2)], torch.tensor([1.0, 2.0])),
        (2**63 - 1, torch.tensor(2**63 - 1)),
        (float("nan"), torch.tensor(float("nan"), dtype=torch.float64)),
    ],
)
def test_unusual_values_come_back(tmp_path, value, expected):
    torch.testing.assert_close(pack(tmp_path, [{"x": value}])[0]["x"], expected, rtol=0, atol=0, equal_nan=True)


def test_keys_keep_their_names_nesting_and_order(tmp_path):
    sample = {"z" * 40: 1, "größe 大": {"b.c": 2, "a": {"deep": 3}}, "a/../b": 4, "größe 大.b.c": 5}
    row = pack(tmp_path, [sample, dict(reversed(sample.items()))])[1]
    assert row.to_dict() == sample
    assert list(row.keys()) == list(sample)


def test_tuples_are_named_by_names_fields_or_position(tmp_path):
    point = collections.namedtuple("point", "x y")
    assert list(pack(tmp_path / "a", [(1, 2)]).schema) == ["0", "1"]
    assert list(pack(tmp_path / "b", [(1, 2)], names=("x", ("y", "z"))).schema) == ["x", ("y", "z")]
    assert pack(tmp_path / "c", [(1, 2)], {"x": Array(), "y": Array()})[0].to_dict() == {"x": 1, "y": 2}
    assert list(pack(tmp_path / "d", [point(1, 2)]).schema) == ["x", "y"]


def test_samples_may_be_tensordicts(tmp_path):
    data = TensorDict({"a": torch.rand(4, 2), "next": {"done": torch.rand(4) < 0.5}}, [4])
    assert (pack(tmp_path, data.unbind(0))[:] == data).all()


def test_python_numbers_take_a_declared_dtype_that_holds_them(tmp_path):
    ds = pack(tmp_path, [{"x": 3, "y": [0.5, 2]}], {"x": Array(np.uint8), "y": Array("bfloat16", (2,))})
    expected = {"x": torch.tensor(3, dtype=torch.uint8), "y": torch.tensor([0.5, 2], dtype=torch.bfloat16)}
    torch.testing.assert_close(ds[0].to_dict(), expected)


@pytest.mark.parametrize(
    ("good", "bad", "field", "message"),
    [
        (1, 1.5, None, "found float64 [] where the field is int64 []"),
        (1, True, None, "found bool []"),
        (1, 2**63, None, "cannot hold"),
        (0.5, 2**53 + 1, None, "cannot hold"),
        (1, 256, Array("uint8"), "uint8 cannot hold 256"),
        (1, -1, Array("uint8"), "uint8 cannot hold -1"),
        (0.5, 0.1, Array("float32"), "float32 cannot hold 0.1"),
        (np.zeros(3, np.float32), np.zeros(3), None, "found float64 [3] where the field is float32 [3]"),
        (np.zeros(3), np.zeros((1, 3)), None, "found float64 [1, 3] where the field is float64 [3]"),
        ([1, 2], [3], None, "declare the key in fields= as bw.fields.Ragged()"),
        ([1, 2], [[1], [2, 3]], None, "rows of equal length"),
        (1, None, None, "type NoneType"),
        (np.zeros(1), np.ma.zeros(1), None, "mask"),
        (torch.zeros(2), torch.zeros(2).to_sparse(), None, "dense"),
    ],
)
def test_a_value_that_would_not_come_back_is_refused_by_sample_and_key(tmp_path, good, bad, field, message):
    samples = [{"next": {"x": value}} for value in [good] * 5 + [bad]]
    with pytest.raises(bw.SchemaError, match=r'sample 5: \("next", "x"\): .*' + re.escape(message)):
        pack(tmp_path / "ds", samples, field and {("next", "x"): field})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([{"a": 1, "b": 2}, {"a": 1}], {}, 'sample 1: it lacks "b"'),
        ([{"a": 1}, {"a": 1, "\x1b[2J": 2}], {}, r'sample 1: it has the new key "\u001b[2J"'),
        ([None], {}, "sample 0: a sample is a dict"),
        ([{"a": {}}], {}, '"a" is empty'),
        ([{}], {}, "no keys"),
        ([{1: 1}], {}, "keys must be strings"),
        ([{"a": 1, ("a", "b"): 2}], {}, '"a" holds a value'),
        ([(1, 2)], {"names": ["a"]}, "it has 2 items"),
        ([(1, 2)], {"names": ["a", "a"]}, "a key twice"),
        ([{"a": 1}], {"fields": {"b": Array()}}, 'fields= names "b"'),
        ([], {}, "no samples"),
    ],
)
def test_malformed_samples_are_refused(tmp_path, samples, options, message):
    with pytest.raises(bw.SchemaError, match=re.escape(message)):
        pack(tmp_path, samples, **options)


def test_pyarrow_alone_reads_a_dataset(tmp_path):
    values = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    pack(tmp_path, [{"x": x, "meta": {"id": i, "even": i % 2 == 0}} for i, x in enumerate(values)])
    (part,) = tmp_path.glob("part-*.arrow")
    table = pa.ipc.open_file(part).read_all()
    np.testing.assert_array_equal(table["x"].chunk(0).to_numpy_ndarray(), values)
    assert table["meta"].to_pylist() == [{"id": i, "even": i % 2 == 0} for i in range(4)]


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_a_tensor_that_wraps_others_is_refused_and_not_read_at_a_null_address(tmp_path):
    wrapped = torch.masked.masked_tensor(torch.ones(2, 3), torch.ones(2, 3, dtype=torch.bool))
    with pytest.raises(bw.SchemaError, match='"x" is not a dense tensor'):
        bw.open(TensorDict({"x": wrapped}, [2]))
    with pytest.raises(bw.SchemaError, match=r'sample 0: "x".*dense'):
        bw.write(tmp_path, [{"x": wrapped}], progress=False)
