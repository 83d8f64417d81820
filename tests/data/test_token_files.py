"""Megatron's `.bin` with its `.idx`, and flat `.bin` files."""

import pickle
import random
import struct

import numpy as np
import pytest
import torch

import batchwire as bw
from batchwire.data.dataset import source_of
from batchwire.fields import Array, Ragged
from tests.data.test_fuzz import LENGTH, check_addresses, damaged, on_linux
from tests.helpers import flat
from tests.tokens import MEGATRON_TYPES, PAD, documents, texts, write_megatron

GIVEN = documents([3, 0, 17, 1, 8, 5])
UINT16 = {"input_ids": Ragged("uint16")}


def lists(ds, key="input_ids"):
    return [row[key].tolist() for row in ds]


@pytest.mark.parametrize("dtype", MEGATRON_TYPES)
def test_a_megatron_file_gives_its_documents_by_either_name(tmp_path, dtype):
    path = write_megatron(tmp_path / "web.v1_text_document.x", GIVEN, dtype)
    for ds in (bw.open(path), bw.open(path.with_suffix(".idx")), pickle.loads(pickle.dumps(bw.open(path)))):
        assert lists(ds) == GIVEN
        assert ds.schema["input_ids"].dtype == getattr(torch, dtype)
        assert ds["input_ids_length"].tolist() == list(map(len, GIVEN))


def test_the_sequences_of_a_document_are_one_row(tmp_path):
    joined = bw.open(write_megatron(tmp_path / "a", GIVEN, bounds=[0, 2, 2, 6]))
    assert lists(joined) == [flat(GIVEN[:2]), [], flat(GIVEN[2:])]
    assert lists(bw.open(write_megatron(tmp_path / "b", GIVEN, bounds=[0]))) == GIVEN
    assert len(bw.open(write_megatron(tmp_path / "c", []))) == 0


@pytest.mark.parametrize("shuffle", [True, "quasi"])
@pytest.mark.parametrize("pattern", ["*.bin", "*.idx", "shard-*"])
def test_shards_load_and_pack_as_one(tmp_path, shuffle, pattern):
    for number in range(2):
        write_megatron(tmp_path / f"shard-{number}", GIVEN[number::2])
    ds = bw.open(tmp_path / pattern, fields={"input_ids": Ragged(pad_value=99)})
    assert bw.Loader(ds, 6).peek()["input_ids"][0].tolist() == GIVEN[0] + [99] * 14
    assert sorted(texts(torch.cat(list(bw.Loader(ds.pack_sequences(17), 2, shuffle))))) == list(filter(None, GIVEN))


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32"])
def test_a_flat_file_is_one_document_or_rows_of_a_declared_shape(tmp_path, dtype):
    tokens = np.arange(65_500, 65_524).astype(dtype)
    tokens.tofile(tmp_path / "train.bin")
    ds = bw.open(tmp_path / "train.bin", fields={"ids": Ragged(dtype)})
    assert lists(ds, "ids") == [tokens.tolist()]
    batches = bw.Loader(ds.pack_sequences(10, key="ids", method="concat"), 2, "quasi")
    assert sorted(torch.cat([batch["ids"] for batch in batches]).flatten().tolist()) == [PAD] * 6 + tokens.tolist()
    rows = bw.open(tmp_path / "train.bin", fields={"input_ids": Array(dtype, [8])})
    assert lists(rows) == tokens.reshape(3, 8).tolist()


def test_a_flat_file_of_over_four_billion_tokens_is_packed_in_place(tmp_path):
    with (tmp_path / "huge.bin").open("wb") as file:
        file.seek(2**32 + 5)  # All before this is a hole, which takes no room.
        file.write(bytes([7, 8, 9]))
    packed = bw.open(tmp_path / "huge.bin", fields={"input_ids": Ragged("uint8")}).pack_sequences(8, method="concat")
    assert (len(packed), packed[-1]["input_ids"].tolist()) == (2**29 + 1, [0] * 5 + [7, 8, 9])


def test_the_header_of_an_llm_c_file_is_not_read_as_tokens(tmp_path):
    path, header = tmp_path / "fineweb.bin", struct.pack("<3i", 20240520, 1, 3).ljust(1024, b"\0")
    path.write_bytes(header + struct.pack("<3H", 5, 6, 7))
    assert lists(bw.open(path, fields=UINT16)) == [[5, 6, 7]]
    with pytest.raises(bw.SchemaError, match="holds uint16, not uint32"):
        bw.open(path, fields={"input_ids": Ragged("uint32")})
    (tmp_path / "cut.bin").write_bytes(header + bytes(4))
    with pytest.raises(bw.FormatError, match="counts 3 tokens"):
        bw.open(tmp_path / "cut.bin", fields=UINT16)


def test_a_flat_file_that_cannot_be_read_as_declared_is_refused(tmp_path):
    (tmp_path / "odd.bin").write_bytes(bytes(7))
    torch.save({}, tmp_path / "pytorch_model.bin")
    for name, fields, message in [
        ("odd.bin", None, r'odd.bin.*dtype is not known.*Ragged\("uint16"\)'),
        ("odd.bin", UINT16, "7 bytes are no whole number of uint16"),
        ("odd.bin", {"input_ids": Array("uint8", [0])}, "no whole number"),
        ("odd.bin", {"input_ids": bw.fields.Text()}, "dtype is not known"),
        ("odd.bin", {"input_ids": Ragged("uint8", length=4)}, "pack_sequences"),
        ("pytorch_model.bin", UINT16, "checkpoint"),
    ]:
        with pytest.raises(bw.BatchwireError, match=message):
            bw.open(tmp_path / name, fields=fields)


def test_an_index_that_does_not_fit_its_tokens_is_refused(tmp_path):
    path = write_megatron(tmp_path / "a", GIVEN)
    with pytest.raises(bw.SchemaError, match="holds uint16, not int32"):
        bw.open(path, fields={"input_ids": Ragged("int32")})
    for size in (66, 70):
        path.unlink()
        path.write_bytes(bytes(size))
        with pytest.raises(bw.FormatError, match=rf"a\.idx.*does not fit the {size} bytes"):
            bw.open(path)
    path.unlink()
    with pytest.raises(bw.FormatError, match=r"a\.bin.*missing"):
        bw.open(path.with_suffix(".idx"))
    with pytest.raises(bw.FormatError, match="each sequence once"):
        bw.open(write_megatron(tmp_path / "b", GIVEN, bounds=[0, 4, 2, 6]))


@on_linux
def test_a_damaged_index_gives_every_token_once_or_a_format_error(tmp_path):
    path, rng, outcomes = write_megatron(tmp_path / "a", GIVEN, bounds=[0, 1, 4, 6]), random.Random(0), set()
    index = path.with_suffix(".idx")
    data = index.read_bytes()
    for turn in range(1500 * LENGTH):
        index.unlink()  # It may still be mapped.
        index.write_bytes(damaged(data, rng, range(9, len(data)))[: None if turn % 8 else rng.randrange(len(data))])
        try:
            ds = bw.open(path)
        except bw.FormatError as error:
            outcomes.add("refused" if str(index) in str(error) else str(error))
            continue
        check_addresses(ds, tmp_path)
        assert flat(lists(ds)) == flat(GIVEN)
        assert source_of(ds).stored_bytes() == path.stat().st_size
        outcomes.add("read")
    assert outcomes == {"refused", "read"}
