"""Each kind of field returns what it was given, from every kind of source, or refuses it."""

import io
import math
import re

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensordict import NonTensorStack
from torchvision import tv_tensors

import batchwire as bw
from batchwire.fields import Array, Boxes, Bytes, Image, Json, Mask, Ragged, Text
from tests.data.test_arrays import DTYPES, bits
from tests.helpers import chw, encoded, has_text_in_no_rows, pack, photo

SIDES = st.tuples(st.integers(1, 9), st.integers(1, 9))
LABEL_DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def rows(values):
    return st.lists(values, min_size=1, max_size=4)


def datasets(folder, values, field):
    """Packed; read in place; and packed again from each of those, with no field named."""
    samples, fields = [{"in": {"x": value}} for value in values], {("in", "x"): field}
    direct = [pack(folder / "packed", samples, fields), bw.open(samples, fields=fields)]
    copies = [pack(folder / f"copy {i}", ds) for i, ds in enumerate(direct)]
    assert all(copy.schema == direct[0].schema for copy in copies)
    return direct + copies


def loaded(ds):
    return bw.Loader(ds, len(ds), num_workers=0).peek()


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape, bits(got)) == (expected.dtype, expected.shape, bits(expected))


def assert_come_back(folder, values, field, expected):
    found = datasets(folder, values, field)
    assert_same_bits(loaded(bw.open([{"x": values[0]}] * 2, fields={"x": field}))["x"], torch.stack([expected[0]] * 2))
    if len({value.shape for value in expected}) == 1:
        assert_same_bits(loaded(found[0])["in", "x"], torch.stack(expected))
    for ds in found:
        together = ds[:]
        for row, value in enumerate(expected):
            assert_same_bits(ds[row]["in", "x"], value)
            assert_same_bits(together[row]["in", "x"], value)


def assert_come_back_padded(folder, values, field):
    lengths = [len(value) for value in values]
    longest = field.length or max(lengths)
    pad = torch.tensor(field.pad_value, dtype=values[0].dtype)
    padded = torch.stack([torch.cat([own, pad.expand(longest - len(own), *own.shape[1:])]) for own in values])
    for ds in datasets(folder, values, field):
        for row, value in enumerate(values):
            assert list(ds[row]["in"].keys()) == ["x"]
            assert_same_bits(ds[row]["in", "x"], value)
        for batch in (ds[:], loaded(ds)):
            assert_same_bits(batch["in", "x"], padded)
            assert_same_bits(batch["in", "x_length"], torch.tensor(lengths))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=4)
@given(lengths=rows(st.integers(0, 5)), item=st.lists(st.integers(1, 3), max_size=2), fixed=st.booleans())
def test_ragged_values_of_any_bits_come_back(tmp_path_factory, dtype, lengths, item, fixed):
    raw = np.random.default_rng(0).integers(2 if dtype == torch.bool else 256, size=20 * 9 * 16, dtype=np.uint8)
    items = torch.from_numpy(raw).view(dtype)[: sum(lengths) * math.prod(item)].reshape(sum(lengths), *item)
    field = Ragged(length=5, pad_value=1) if fixed else Ragged()
    assert_come_back_padded(tmp_path_factory.mktemp("ds"), items.split(lengths), field)


@settings(max_examples=15)
@given(st.data(), st.sampled_from([32, 64]), st.sampled_from([Boxes(), Boxes(length=6, pad_value=math.nan)]))
def test_boxes_come_back(tmp_path_factory, data, width, field):
    corners = arrays.arrays(
        f"float{width}", st.tuples(st.integers(0, 6), st.just(2), st.just(2)), elements=st.floats(-9, 1e6, width=width)
    )
    values = [torch.from_numpy(np.sort(own, axis=1).reshape(-1, 4)) for own in data.draw(rows(corners))]
    assert_come_back_padded(tmp_path_factory.mktemp("ds"), values, field)


@pytest.mark.parametrize("dtype", LABEL_DTYPES)
@settings(max_examples=4)
@given(data=st.data())
def test_masks_come_back(tmp_path_factory, dtype, data):
    values = data.draw(rows(arrays.arrays(dtype, SIDES)))
    assert_come_back(tmp_path_factory.mktemp("ds"), values, Mask(), list(map(torch.from_numpy, values)))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 13])
@settings(max_examples=4)
@given(data=st.data())
def test_images_of_any_depth_and_channels_come_back(tmp_path_factory, dtype, channels, data):
    values = data.draw(rows(arrays.arrays(dtype, SIDES.map(lambda size: (*size, channels)))))
    field = Image(channels=13) if channels == 13 else Image()
    assert_come_back(tmp_path_factory.mktemp("ds"), values, field, list(map(chw, values)))


@pytest.mark.parametrize(
    ("field", "strategy"), [(Text(), st.text()), (Bytes(), st.binary()), (Json(), JSON)], ids=["text", "bytes", "json"]
)
@settings(max_examples=20)
@given(data=st.data())
def test_python_values_come_back_as_themselves(tmp_path_factory, field, strategy, data):
    values = data.draw(rows(strategy))
    found = datasets(tmp_path_factory.mktemp("ds"), values, field)
    for ds in [*found, bw.open(found[0][:])]:
        # By repr, to which 1, 1.0 and True differ, and so does the order of keys.
        assert repr([row["in", "x"] for row in ds]) == repr(values)
        for batch in (ds[:], loaded(ds)):
            assert isinstance(batch.get(("in", "x")), NonTensorStack)
            assert repr(batch.get(("in", "x")).tolist()) == repr(values)


def test_json_lists_of_one_length_stay_one_value_a_row_and_are_the_callers(tmp_path):
    packed = pack(tmp_path, [{"x": [i, [i]]} for i in range(2)], {"x": Json()})
    for ds in (packed, bw.open(packed[:])):
        ds[0]["x"].clear()
        assert ds[:].get("x").batch_size == (2,)
        assert list(ds[:]["x"]) == [[0, [0]], [1, [1]]]


@has_text_in_no_rows
def test_every_kind_comes_in_one_lazy_stack_and_in_no_rows(tmp_path):
    fields = {"mask": Mask(), "tokens": Ragged(pad_value=-1), "boxes": Boxes(length=2), "meta": Json()}
    samples = [{"mask": np.ones((n, 2), bool), "tokens": [7] * n, "boxes": [[0, 0, n, n]], "meta": [n]} for n in (1, 2)]
    ds = pack(tmp_path, samples, fields)
    assert ds[:]["tokens"].tolist() == [[7, -1], [7, 7]]
    assert ds[:]["boxes_length"].tolist() == [1, 1]
    assert [(row["meta"], len(row["mask"])) for row in ds[:]] == [([1], 1), ([2], 2)]
    shapes = {key: tuple(leaf.shape) for key, leaf in ds[:0].items()}
    assert shapes == {
        "mask": (0, 0, 0),
        "tokens": (0, 0),
        "boxes": (0, 2, 4),
        "meta": (0,),
        "tokens_length": (0,),
        "boxes_length": (0,),
    }


def test_lists_fill_a_ragged_field_and_an_empty_one_fits_any(tmp_path):
    samples = [{"ids": ids, "xy": xy} for ids, xy in [([], [[0.5, 1]]), ([65535, 0], []), (np.array([]), [])]]
    ds = pack(tmp_path, samples, {"ids": Ragged("uint16"), "xy": Ragged("float16")})
    assert_same_bits(ds[:]["ids"], torch.tensor([[0, 0], [65535, 0], [0, 0]], dtype=torch.uint16))
    assert_same_bits(ds[0]["xy"], torch.tensor([[0.5, 1]], dtype=torch.float16))
    assert ds[1]["xy"].shape == (0, 2)


@pytest.mark.parametrize(
    ("first", "dtype"),
    [
        ([[1, 2, 3, 4]], torch.float64),
        (np.array([[1, 2, 3, 4]]), torch.float32),
        (torch.tensor([[1, 2, 3, 4]], dtype=torch.bfloat16), torch.float32),
    ],
)
def test_boxes_take_any_numbers_that_they_hold_exactly(tmp_path, first, dtype):
    ds = pack(tmp_path, [{"x": value} for value in (first, [], np.float32([[0, 0, 0.5, 0.5]]))], {"x": Boxes()})
    assert_same_bits(ds[:]["x"], torch.tensor([[[1, 2, 3, 4]], [[0, 0, 0, 0]], [[0, 0, 0.5, 0.5]]], dtype=dtype))


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize("mode", ["P", "L", "1", "I;16"])
def test_a_mask_file_gives_its_labels_not_its_colours(tmp_path, mode):
    labels = np.arange(12).reshape(3, 4) * {"I;16": 5000}.get(mode, 20)
    labels = labels > 99 if mode == "1" else labels.astype(np.uint16 if mode == "I;16" else np.uint8)
    image = PIL.Image.fromarray(labels)
    if mode == "P":
        image.putpalette(bytes(reversed(range(256))) * 3)
    assert image.mode == mode
    (tmp_path / "mask.png").write_bytes(png(image))
    values = [png(image), tmp_path / "mask.png", image, np.asarray(image), torch.from_numpy(labels)[None]]
    assert_come_back(tmp_path, values, Mask(), [torch.from_numpy(labels)] * 5)
    assert_come_back(tmp_path / "wide", values, Mask("int64"), [torch.from_numpy(labels).long()] * 5)


@pytest.mark.parametrize("exif", [True, False])
def test_a_mask_file_is_turned_like_an_image(tmp_path, exif):
    labels, tags = np.arange(6, dtype=np.uint8).reshape(2, 3), PIL.Image.Exif()
    tags[0x0112] = 6
    ds = pack(tmp_path, [{"x": encoded(labels, "PNG", exif=tags)}], {"x": Mask(exif=exif)})
    assert ds[0]["x"].tolist() == np.rot90(labels, -1 if exif else 0).tolist()


def test_torchvisions_types_tell_their_fields(tmp_path):
    sample = {
        "image": tv_tensors.Image(torch.arange(36, dtype=torch.uint8).view(3, 4, 3)),
        "mask": tv_tensors.Mask(torch.eye(4, 3, dtype=torch.uint8)),
        "boxes": tv_tensors.BoundingBoxes([[0.0, 1, 2, 3]], format="XYXY", canvas_size=(4, 3)),
    }
    ds = pack(tmp_path, [sample])
    assert all(ds.schema[key].kind == key and torch.equal(ds[0][key], value) for key, value in sample.items())


def test_cameras_are_nested_keys_and_a_stack_is_an_array(tmp_path):
    views = {"left": photo(8, 9), "wrist": photo(5, 4, seed=1)}
    sample = {
        "cameras": {name: PIL.Image.fromarray(own) for name, own in views.items()},
        "stack": np.stack([photo(8, 9)] * 2),
    }
    ds = pack(tmp_path / "a", [sample])
    assert all(torch.equal(ds[0]["cameras", name], chw(own)) for name, own in views.items())
    assert (ds.schema["stack"].kind, ds.schema["stack"].shape) == ("array", (2, 8, 9, 3))
    with pytest.raises(bw.SchemaError, match=r'sample 0: "cameras".*Give each image a key of its own'):
        pack(tmp_path / "b", [{"cameras": list(sample["cameras"].values())}])


def test_bytes_take_a_file_and_a_buffer_that_is_reused(tmp_path):
    def samples():
        buffer = bytearray(b"one")
        yield {"x": memoryview(buffer)}
        buffer[:] = b"two"
        yield {"x": buffer}
        yield {"x": tmp_path / "file"}

    (tmp_path / "file").write_bytes(b"three")
    assert list(pack(tmp_path / "ds", samples(), {"x": Bytes()})[:]["x"]) == [b"one", b"two", b"three"]


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


def looped(container):
    container[0] = container
    return container


BOX, LABELS, PIXELS = np.float32([[0, 0, 1, 1]]), np.zeros((2, 2), np.uint8), np.zeros((5, 6, 3), np.uint16)
REFUSED = [
    (Ragged(length=3), [1], [1, 2, 3, 4], "it has 4 items, but the field's length is 3"),
    (Ragged(), [1], [1.5], "found float64 [1] where the field is ragged int64 [?]"),
    (Ragged(), [1], [True], "found bool [1]"),
    (Ragged(), [1], np.int32([1]), "Cast it first"),
    (Ragged(), [[1, 2]], [[1, 2, 3]], "Only the first side may vary"),
    (Ragged(), [1], 1, "Wrap it in a list"),
    (Ragged(), [1], [2**63], "cannot hold"),
    (Ragged("uint16"), [1], [1, 65536], "uint16 cannot hold"),
    (Ragged("uint64"), [1], [-1], "uint64 cannot hold"),
    (Ragged("float32"), [0.5], [0.1], "float32 cannot hold"),
    (Ragged(), [1], ["a"], "fields.Json()"),
    (Ragged(), [1], looped([1, 1]), "contains itself"),
    (Array(), [1], nested(100, lambda value: [value]), "nested more than 32 deep"),
    (Array(), [1], [1, 2], "Ragged"),
    (Boxes(length=1), BOX, np.zeros((2, 4)), "it has 2 items"),
    (Boxes(), BOX, [0, 0, 1, 1], "shape [n, 4]"),
    (Boxes(), BOX, [[0, 0, 9, 9], [5, 5, 2, 2]], "box 1 is [5.0, 5.0, 2.0, 2.0]"),
    (Boxes(), BOX, [[0, 0, math.nan, 1]], "finite"),
    (Boxes(), BOX, [[0, 0, 0.1, 1]], "float32 cannot hold"),
    (Boxes(), BOX, np.array([[0, 0, 2**24 + 1, 1]]), "float32 cannot hold"),
    (Boxes(), BOX, tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYWH", canvas_size=(2, 2)), "are XYWH"),
    (Mask(), LABELS, np.full((2, 2), 256), "uint8 cannot hold its values, from 256 to 256"),
    (Mask(), LABELS, np.int8([[-1, 1]]), "uint8 cannot hold"),
    (Mask("bool"), LABELS, np.uint8([[0, 255]]), "bool cannot hold"),
    (Mask(), LABELS, encoded(np.full((2, 2), 300, np.uint16), "PNG"), "uint8 cannot hold"),
    (Mask(), LABELS, np.zeros((2, 2)), "integers or bools, not float64"),
    (Mask(), LABELS, np.zeros((3, 2, 2), int), "a mask is [H, W]"),
    (Mask(), LABELS, encoded(photo(4, 4), "PNG"), "one channel, but this image is RGB"),
    (Mask(), LABELS, "mask.png", "pathlib.Path"),
    (Image(), LABELS, b"no picture", "fields.Bytes()"),
    (Mask(), LABELS, LABELS[:0], "no pixels"),
    (Image(), PIXELS, PIXELS.astype(np.uint8), "found uint8 pixels where the field is uint16"),
    (Image(mode="RGB"), PIXELS, PIXELS[:, :, 0], "found 1 channel(s) where the field has 3"),
    (Image(), PIXELS, np.zeros((5, 6, 13), np.uint16), "fields.Image(channels=)"),
    (Image(), PIXELS, np.stack([PIXELS] * 2), "Give each image a key of its own"),
    (Image(), PIXELS, [PIXELS] * 2, "Give each image a key of its own"),
    (Text(), "a", b"a", "found bytes where the field is text"),
    (Text(), "a", "\ud800", "surrogates"),
    (Bytes(), b"a", "a", "found str where the field is bytes"),
    (Json(), 1, {"a": (1, 2)}, "type tuple"),
    (Json(), 1, {1: 2}, "keys are strings"),
    (Json(), 1, [math.inf], "Out of range"),
    (Json(), 1, [np.int64(1)], "type int64"),
    (Json(), 1, b"a", "type bytes"),
    (Json(), 1, nested(33, lambda value: {"a": value}), "nested more than 32 deep"),
    (Json(), 1, looped([1]), "contains itself"),
]


@pytest.mark.parametrize(("field", "good", "bad", "message"), REFUSED, ids=[case[-1] for case in REFUSED])
def test_a_value_that_would_not_come_back_is_refused_by_sample_and_key(tmp_path, field, good, bad, message):
    samples, expected = [{"x": value} for value in (good, good, bad)], 'sample 2: "x": .*' + re.escape(message)
    with pytest.raises(bw.SchemaError, match=expected):
        pack(tmp_path / "ds", samples, {"x": field})
    assert not list(tmp_path.iterdir())
    with pytest.raises(bw.SchemaError, match=expected):
        bw.open(samples, fields={"x": field})[:]


@pytest.mark.parametrize(
    ("sample", "field", "message"),
    [
        ({"x": []}, Ragged(), "Ragged(dtype=...)"),
        ({"x": np.zeros((2, 0))}, Ragged(), "an item must have"),
        ({"x": np.uint8([1])}, Ragged(pad_value=-100), "uint8 cannot hold pad_value=-100"),
        ({"x": PIXELS}, Image(quality=90), "JPEG has 8 bits"),
        ({"x": [1], "x_length": 1}, Ragged(), 'lengths of "x" under "x_length"'),
        ({"x": BOX, "x_length": {"y": 1}}, Boxes(), 'lengths of "x" under "x_length"'),
        ({"x": 1, "y": nested(32, lambda value: {"y": value})}, Array(), '"y" is nested more than 32 deep'),
    ],
)
def test_a_first_sample_that_fits_no_schema_is_refused(tmp_path, sample, field, message):
    with pytest.raises(bw.SchemaError, match=re.escape(message)):
        pack(tmp_path, [sample], {"x": field})
    with pytest.raises(bw.SchemaError, match=re.escape(message)):
        bw.open([sample], fields={"x": field})


def test_the_deepest_keys_and_json_come_back(tmp_path):
    key, value = ("k",) * 31, nested(32, lambda value: [value, "[{\\", '"['])
    row = pack(tmp_path, [{key: {"a": value, "b": [[1j]]}}], {(*key, "a"): Json(), (*key, "b"): Ragged()})[0]
    assert (row[key]["a"], row[key]["b"].tolist()) == (value, [[1j]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Ragged(length=0), "length"),
        (lambda: Ragged(shape=(None, 3)), "one item"),
        (lambda: Ragged(pad_value="0"), "pad_value"),
        (lambda: Ragged("int64", pad_value=0.5), "pad_value"),
        (lambda: Ragged("bool", pad_value=2), "pad_value"),
        (lambda: Ragged("float16", pad_value=-1e9), "pad_value"),
        (lambda: Boxes("int32"), "float32 or float64"),
        (lambda: Mask("bfloat16"), "integer"),
        (lambda: Image(dtype="float32"), "uint8, uint16"),
        (lambda: Image(mode="L", channels=3), "channels=3"),
    ],
)
def test_impossible_fields_are_refused(make, message):
    with pytest.raises(bw.SchemaError, match=message):
        make()
