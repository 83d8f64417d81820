"""The stored form of each kind: other tools read it, and damage to it is an error."""

import json
import struct
import zlib

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest

import batchwire as bw
from batchwire.fields import Boxes, Bytes, Image, Json, Mask, Ragged
from tests.helpers import encoded, pack, photo

FIELDS = {
    "tokens": Ragged("int32", length=900),
    "boxes": Boxes(),
    "blob": Bytes(),
    "meta": Json(),
    "mask": Mask(),
    "depth": Image(),
}


def sample(row):
    return {
        "tokens": [row] * (700 + row),
        "boxes": np.zeros((300 + row, 4), np.float32),
        "blob": bytes(500 + row),
        "meta": "a" * (2000 + row),
        "mask": np.zeros((211 + row, 3), np.int16),
        "depth": np.zeros((223 + row, 5), np.uint16),
    }


def damaged(folder, old, new):
    pack(folder, [sample(0), sample(1)], FIELDS)
    (part,) = folder.glob("part-*.arrow")
    assert part.read_bytes().count(old) == 1
    part.write_bytes(part.read_bytes().replace(old, new))
    return bw.open(folder)


def offsets(*numbers):
    return np.int64(numbers).tobytes()


@pytest.mark.parametrize(
    ("key", "old", "new", "message"),
    [
        ("tokens", offsets(0, 700, 1401), offsets(0, 2**40, 1401), "outside its part"),
        ("tokens", offsets(0, 700, 1401), offsets(0, 901, 1401), "longer than its field's length"),
        ("boxes", offsets(0, 300, 601), offsets(0, 602, 601), "outside its part"),
        ("blob", offsets(0, 500, 1001), offsets(0, -1, 1001), "outside its part"),
        ("meta", b'"' + b"a" * 2000 + b'"', b"[" * 1001 + b"]" * 1001, "nested more than 32 deep"),
        ("meta", b'"' + b"a" * 2000 + b'"', b"\xff" * 2002, "stored json is damaged"),
        ("mask", np.int32([211, 212]).tobytes(), np.int32([422, 212]).tobytes(), "do not fit its size"),
        ("mask", np.int32([211, 212]).tobytes(), np.int32([2**30, 212]).tobytes(), "size is impossible"),
        ("depth", np.int32([223, 224]).tobytes(), np.int32([446, 224]).tobytes(), "do not fit its size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_value_is_an_error_that_names_sample_and_key(tmp_path, key, old, new, message):
    ds = damaged(tmp_path, old, new)
    for index in (0, [0, 1]):
        with pytest.raises(bw.FormatError, match=rf'sample 0 \(in .*"{key}": .*{message}'):
            ds[index]


def edit_field(folder, key, **changes):
    manifest = json.loads((folder / "manifest.json").read_text())
    next(entry for entry in manifest["fields"] if entry["key"] == [key]).update(changes)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("tokens", {"shape": [3]}),
        ("tokens", {"shape": [None, 0]}),
        ("tokens", {"shape": [None, 2**40]}),
        ("tokens", {"dtype": "int64"}),
        ("tokens", {"length": -1}),
        ("tokens", {"pad_value": "nan"}),
        ("boxes", {"dtype": "int32"}),
        ("blob", {"kind": "pickle"}),
        ("mask", {"dtype": "float16"}),
        ("mask", {"dtype": "int64"}),
        ("mask", {"extent": [[211, 3]]}),
        ("depth", {"shape": [2**62, None, None]}),
        ("depth", {"shape": [2, None, None]}),
    ],
    ids=str,
)
def test_a_manifest_that_misdescribes_a_field_is_an_error(tmp_path, key, changes):
    pack(tmp_path, [sample(0), sample(1)], FIELDS)
    edit_field(tmp_path, key)
    assert len(bw.open(tmp_path)[:]) == 2
    edit_field(tmp_path, key, **changes)
    with pytest.raises(bw.FormatError):
        bw.open(tmp_path)[:]


def test_only_8_bit_images_may_be_jpegs(tmp_path):
    pack(tmp_path, [{"image": encoded(photo(8, 8))}])
    edit_field(tmp_path, "image", dtype="uint16")
    with pytest.raises(bw.FormatError, match="do not fit its size and encoding"):
        bw.open(tmp_path)[0]


def resized_png(height, width):
    data = encoded(np.zeros((4, 4), np.uint8), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def resized_jpeg(height, width):
    return encoded(photo(8, 8)).replace(
        b"\x08\x00\x08\x00\x08\x03", b"\x08" + struct.pack(">HH", height, width) + b"\x03"
    )


@pytest.mark.parametrize("field", [Image(), Image(quality=90), Mask()], ids=["image", "re-encoded", "mask"])
@pytest.mark.parametrize(
    "value",
    [resized_png(16385, 16384), resized_jpeg(16385, 16384), np.broadcast_to(np.uint8(0), (16385, 16384))],
    ids=["png", "jpeg", "array"],
)
def test_a_picture_past_the_limit_on_pixels_is_refused_unread(tmp_path, field, value):
    expected = 'sample 0: "x": .*16385x16384 pixels, and the limit is 268,435,456'
    with pytest.raises(bw.SchemaError, match=expected):
        pack(tmp_path, [{"x": value}], {"x": field})
    with pytest.raises(bw.SchemaError, match=expected):
        bw.open([{"x": value}], fields={"x": field})[0]


def test_a_stored_jpeg_that_declares_more_than_was_recorded_is_refused_unread(tmp_path):
    pack(tmp_path, [{"image": encoded(photo(8, 8))}])
    (part,) = tmp_path.glob("part-*.arrow")
    part.write_bytes(part.read_bytes().replace(encoded(photo(8, 8)), resized_jpeg(16000, 16000)))
    with pytest.raises(bw.FormatError, match="not the recorded one"):
        bw.open(tmp_path)[0]


def test_pillows_own_limit_on_pixels_has_no_say_over_jpegs_and_pngs(tmp_path, monkeypatch):
    files = [encoded(photo(8, 8), format) for format in ("JPEG", "PNG")]
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 4)
    assert pack(tmp_path, [{"image": data} for data in files])[:]["image"].shape == (2, 3, 8, 8)


def test_columns_have_arrows_own_types_with_64_bit_offsets(tmp_path):
    pack(tmp_path, [sample(0)], FIELDS)
    (part,) = tmp_path.glob("part-*.arrow")
    table = pa.ipc.open_file(part).read_all()
    table.validate(full=True)
    assert table.schema.types[:4] == [
        pa.large_list(pa.int32()),
        pa.large_list(pa.fixed_shape_tensor(pa.float32(), [4])),
        pa.large_binary(),
        pa.json_(pa.large_string()),
    ]


def test_an_append_is_held_to_each_kind_without_naming_it_again(tmp_path):
    whole = pack(tmp_path / "whole", map(sample, range(2)), FIELDS)
    pack(tmp_path / "grown", [sample(0)], FIELDS)
    grown = pack(tmp_path / "grown", [sample(1)], mode="append")
    assert grown.schema == whole.schema
    assert (grown[1] == whole[1]).all()
    with pytest.raises(bw.SchemaError, match="the field's length is 900"):
        pack(tmp_path / "grown", [sample(201)], mode="append")
