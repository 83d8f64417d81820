"""Ragged keys and Python values, which have no place in a batch until it is whole."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import batchwire as bw
from batchwire import stages as S
from batchwire.fields import Bytes, Json, Ragged
from tests.helpers import has_text_in_no_rows, lazy_device, pack


@settings(max_examples=25)
@given(lengths=st.lists(st.integers(0, 9), min_size=1, max_size=90), size=st.integers(1, 80), workers=st.integers(0, 2))
def test_a_ragged_key_is_padded_to_the_longest_of_its_batch(lengths, size, workers):
    points = [torch.arange(2.0 * length).view(-1, 2) + row for row, length in enumerate(lengths)]
    ds = bw.open([{"points": value, "y": 0} for value in points], fields={"points": Ragged(pad_value=-1)})
    for batch in bw.Loader(ds, size, shuffle=True, num_workers=workers, return_index=True):
        assert list(batch.keys()) == ["points", "y", "points_length", "index"]
        assert torch.equal(batch["points"], pad_sequence([points[row] for row in batch["index"]], True, -1))
        assert batch["points_length"].tolist() == [lengths[row] for row in batch["index"]]


def test_a_fixed_length_conversions_and_a_device(tmp_path):
    ds = pack(
        tmp_path, [{"ids": np.arange(n, dtype=np.uint16)} for n in (2, 0, 3)], {"ids": Ragged(length=4, pad_value=9)}
    )
    options = {"stages": [S.Convert("int64", keys="ids")], "dtype": {"ids_length": "int32"}, "device": lazy_device()}
    ids, lengths = bw.Loader(ds, 3, **options).peek().cpu().values()
    assert (ids.dtype, ids.tolist()) == (torch.int64, [[0, 1, 9, 9], [9] * 4, [0, 1, 2, 9]])
    assert (lengths.dtype, lengths.tolist()) == (torch.int32, [2, 0, 3])


def test_a_stage_that_outgrows_the_fixed_length_is_an_error_not_a_cut():
    ds = bw.open([{"ids": np.arange(n)} for n in (1, 2, 3)], fields={"ids": Ragged(length=4)})
    good, twice = [], S.PerSample(lambda sample, rng: {"ids": sample["ids"].repeat(2)})
    with pytest.raises(bw.SchemaError, match=r'sample 2, "ids".*6 items'):
        good.extend(batch["ids"].tolist() for batch in bw.Loader(ds, 1, stages=[twice]))
    assert good == [[[0, 0, 0, 0]], [[0, 1, 0, 1]]]


def test_python_values_come_back_one_for_each_row(tmp_path):
    values = [None, [1, 2], {"a": {"b": []}}, "text", 1.5]
    ds = pack(
        tmp_path,
        [{"json": value, "bytes": bytes(row)} for row, value in enumerate(values)],
        {"json": Json(), "bytes": Bytes()},
    )
    for stages in ([], [S.PerSample(lambda sample, rng: sample)]):
        (batch,) = bw.Loader(ds, 5, stages=stages)
        assert [row["json"] for row in batch] == values
        assert [row["bytes"] for row in batch] == [bytes(row) for row in range(5)]


@has_text_in_no_rows
def test_an_empty_batch_has_every_key():
    ds = bw.open([{"ids": np.arange(3), "name": "a"}], fields={"ids": Ragged()})
    with pytest.warns(UserWarning, match="size 0"):
        (batch,) = bw.Loader(ds, 1, shard=(1, 2))
    assert (batch["ids"].shape, batch["ids_length"].shape, list(batch.keys())) == (
        (0, 0),
        (0,),
        ["ids", "name", "ids_length"],
    )
