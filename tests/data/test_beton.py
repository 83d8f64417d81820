import ctypes
import io
import json
import os
import pickle
import random
import struct
import tarfile
import tracemalloc

import numpy as np
import PIL.Image
import pytest
import torch

import batchwire as bw
from batchwire import stages as S
from batchwire.data.dataset import source_of
from batchwire.data.sources import columns
from tests.beton import write_beton
from tests.helpers import chw, encoded, pack, photo

FIELDS = {
    "label": "int",
    "image": "jpeg",
    "blob": "bytes",
    "sixteen_letters_": "raw",
    "weight": "float",
    "vec": "ndarray",
    "meta": "json",
    "swapped": "tensor",
}
SAMPLES = [
    (
        -row,
        photo(16 + row, 24, row),
        bytes(range(row % 3)),
        photo(4, 5, row),
        row / 3,
        np.arange(6, dtype="<f2").reshape(2, 3) + np.float16(row),
        {"id": [row, None], "name": "é" * row},
        np.array([row, 300], ">i4"),
    )
    for row in range(5)
]
ROWS_AT = 24 + len(FIELDS) * 1041


@pytest.fixture
def beton(tmp_path):
    return write_beton(tmp_path / "train.beton", FIELDS, SAMPLES)


def test_a_file_that_ffcv_wrote_gives_the_values_written(public_data):
    folder = public_data / "beton"
    expected, objects = np.load(folder / "mixed.expected.npz"), json.loads((folder / "mixed.expected.json").read_text())
    (batch,) = bw.Loader(folder / "mixed.beton", 24)
    assert list(batch.keys()) == ["image", "label", "weight", "vec", "tensor", "blob", "meta"]
    for key in ("label", "weight", "vec", "tensor"):
        torch.testing.assert_close(batch[key], torch.from_numpy(expected[key]), rtol=0, atol=0)
    assert [list(blob) for blob in batch["blob"]] == objects["blob"]
    assert list(batch["meta"]) == objects["meta"]
    errors = np.abs(batch["image"].permute(0, 2, 3, 1).numpy().astype(int) - expected["image"]).mean((1, 2, 3))
    assert errors.max() < 2
    assert not errors[:2].any()  # These are stored raw.


def test_every_field_type_comes_back_directly_pickled_and_packed(beton, tmp_path):
    ds = bw.open(beton)
    assert len(pickle.dumps(ds)) < 1000
    for opened in (ds, pickle.loads(pickle.dumps(ds)), pack(tmp_path / "packed", beton)):
        assert opened.schema == ds.schema
        for row, (label, image, blob, raw, weight, vec, meta, swapped) in zip(opened, SAMPLES, strict=True):
            assert (row["label"].item(), row["weight"].item(), row["blob"], row["meta"]) == (label, weight, blob, meta)
            assert torch.equal(row["image"], chw(PIL.Image.open(io.BytesIO(encoded(image, quality=90)))))
            assert torch.equal(row["sixteen_letters_"], chw(raw))
            assert (row["vec"].tolist(), row["swapped"].tolist()) == (vec.tolist(), swapped.tolist())
    batch = bw.Loader(beton, 5, shuffle=True, return_index=True, stages=[S.CenterCrop(4)]).peek()
    assert torch.equal(batch["label"], -batch["index"])
    assert batch["swapped"][:, 0].tolist() == batch["index"].tolist()


@pytest.mark.parametrize("kinds", ["raw int", "raw bytes", "int raw bytes", "int", "bytes"])
def test_refs_are_found_at_any_alignment(tmp_path, kinds):
    values = {"int": lambda row: row, "raw": lambda row: photo(2, 3, row), "bytes": lambda row: b"x" * row}
    fields = {kind: kind for kind in kinds.split()}
    samples = [tuple(values[kind](row) for kind in fields) for row in range(3)]
    last = bw.open(write_beton(tmp_path / "a.beton", fields, samples))[2]
    for kind, value in zip(fields, samples[2], strict=True):
        assert torch.equal(last[kind], chw(value)) if kind == "raw" else last[kind] == value


def test_a_file_cut_anywhere_is_refused(beton):
    whole = beton.read_bytes()
    for size in [*range(0, len(whole), 97), *range(len(whole) - 73, len(whole))]:
        beton.write_bytes(whole[:size])
        with pytest.raises(bw.FormatError, match=r"train\.beton.*truncated"):
            bw.open(beton)


@pytest.mark.parametrize(
    ("at", "patch", "message"),
    [
        (0, b"\3", "version 3"),
        (2, b"\0\0", "0 fields"),
        (2, b"\xff\xff", "65535 fields"),
        (8, struct.pack("<Q", 2**63), "cannot hold 9223372036854775808 samples"),
        (8, struct.pack("<Q", 4), "30 entries, not 24"),
        (16, bytes(8), "unfinished"),
        (24, b"\xff", '"label" is a custom field'),
        (24, b"\7", "of type 7"),
        (25, b"image", "one name"),
        (24 + 5 * 1041 + 17, struct.pack("<2Q", 0, 2**62), '"vec" cannot have the shape'),
        (24 + 5 * 1041 + 17 + 264, b'[["", "|O8"]]', '"vec" has the dtype'),
        (ROWS_AT + 8, b"\2", '"image" of sample 0'),
        (ROWS_AT + 9, b"\xff" * 4, '"image" of sample 0'),
        (ROWS_AT + 13, b"\xff" * 8, '"image" of sample 0'),
        (ROWS_AT + 29, b"\xff" * 8, '"blob" of sample 0'),
        (-8, struct.pack("<Q", 2**63 - 1), "overlap"),
    ],
)
def test_damage_is_refused_when_the_file_is_opened(beton, at, patch, message):
    data = bytearray(beton.read_bytes())
    at %= len(data)
    data[at : at + len(patch)] = patch
    beton.write_bytes(data)
    with pytest.raises(bw.FormatError, match=rf"train\.beton.*{message}"):
        bw.open(beton)


def test_a_pickled_dataset_notices_that_its_file_was_replaced(beton, tmp_path):
    pickled = pickle.dumps(bw.open(beton))
    write_beton(tmp_path / "new.beton", FIELDS, SAMPLES[::-1]).replace(beton)
    with pytest.raises(bw.FormatError, match=r"changed.*train\.beton"):
        pickle.loads(pickled)


@pytest.mark.parametrize("format", ["beton", "npy", "tar"])
def test_rows_that_are_announced_are_fetched_and_no_others(tmp_path, monkeypatch, format):
    rows, path, fetched = np.arange(6 * 99, dtype=np.int32).reshape(6, 99), tmp_path / f"a.{format}", []
    if format == "beton":
        write_beton(path, {"x": "ndarray"}, [(row,) for row in rows])
    elif format == "npy":
        np.save(path, rows)
    else:
        with tarfile.open(path, "w") as archive:
            for number, row in enumerate(rows):
                row.tofile(tmp_path / "row")
                archive.add(tmp_path / "row", f"{number}.bin")
    source = source_of(bw.open(path))
    assert len(list(bw.Loader(path, 2, shuffle="quasi"))) == 3
    monkeypatch.setattr(columns, "fetch_ranges", fetched.extend)
    source.read_ahead.will_read(np.array([[4, 6], [1, 2]]), source.specs)
    assert b"".join(ctypes.string_at(int(low), int(high - low)) for low, high in fetched) == rows[[4, 5, 1]].tobytes()


def mutated(whole, rng):
    """Most changes fall on bytes that are not padding, or beside them."""
    data, live = bytearray(whole), np.flatnonzero(np.frombuffer(whole, np.uint8))
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.choice([rng.randrange(24), ROWS_AT + rng.randrange(500), rng.choice(live), rng.choice(live) + 1])
        number = rng.choice(
            [0, 1, 2**16 - 1, 2**31, 2**63 - 1, 2**63, 2**64 - 1, len(whole), rng.randrange(len(whole))]
        )
        patch = rng.choice([rng.randbytes(1), rng.randbytes(1), struct.pack("<Q", number)[: rng.choice([2, 4, 8])]])
        data[at : at + len(patch)] = patch
    return data


def test_fuzzed_files_are_read_or_refused_by_name_in_little_memory(beton):
    """BATCHWIRE_FUZZ_ROUNDS asks for a longer run."""
    whole, rounds, refusals = beton.read_bytes(), int(os.environ.get("BATCHWIRE_FUZZ_ROUNDS", 400)), []

    def read():
        ds = bw.open(beton)
        return list(ds), list(bw.Loader(ds, 5, stages=[S.Resize((4, 4))], num_workers=0))

    read()
    tracemalloc.start()
    try:
        for seed in range(rounds):
            beton.unlink()
            beton.write_bytes(mutated(whole, random.Random(seed)))
            try:
                read()
            except bw.FormatError as error:
                refusals.append(str(error))
            assert tracemalloc.get_traced_memory()[1] < 64 << 20, seed
    finally:
        tracemalloc.stop()
    assert rounds / 4 < len(refusals) < rounds
    assert all("train.beton" in message for message in refusals)
