"""Saved loader state counts packed rows, so every packing and its fingerprint stay as they were first released."""

import hashlib

import pytest

import batchwire as bw
from batchwire.data.dataset import source_of
from tests.released.pins import pinned_file, pinned_value
from tests.tokens import documents, write_megatron

# More than two blocks of rows of 16 tokens. Some documents are empty, and some too long.
LENGTHS = [row * row * 7919 % 1009 % (37 if row % 9 == 0 else 11) for row in range(7000)]
PACKINGS = {
    "fit": {"length": 40},
    "fit, seed": {"length": 40, "seed": 0},
    "fit, split": {"length": 16, "overflow": "split"},
    "fit, split, separator, seed": {"length": 16, "overflow": "split", "separator": 1, "seed": 5},
    "fit, cut, pad_value": {"length": 16, "overflow": "cut", "pad_value": 1},
    "concat": {"length": 16, "method": "concat"},
    "concat, separator, seed": {"length": 16, "method": "concat", "separator": 1, "seed": 5},
}


@pytest.mark.parametrize("name", PACKINGS)
def test_a_packing_gives_the_rows_and_the_fingerprint_of_its_release(tmp_path, name):
    packed = bw.open(write_megatron(tmp_path / "text", documents(LENGTHS))).pack_sequences(**PACKINGS[name])
    digests = {key: hashlib.sha256(leaf.numpy().tobytes()).hexdigest()[:32] for key, leaf in packed[:].items()}
    found = {"rows": len(packed), "first": packed[0]["input_ids"].tolist(), **digests}
    found["fingerprint"] = source_of(packed).fingerprint()
    assert found == pinned_value("packings-1.jsonl", name, lambda: found)


def test_a_flat_token_file_has_the_fingerprint_of_its_release():
    path = pinned_file("sources-1/tokens.bin", lambda path: path.write_bytes(bytes(range(64))))
    found = source_of(bw.open(path, fields={"input_ids": bw.fields.Ragged("uint16")})).fingerprint()
    assert found == pinned_value("packings-1.jsonl", "flat file", lambda: found)
