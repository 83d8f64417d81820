"""Packed sequences at a URL."""

import numpy as np
import pytest
import torch

import batchwire as bw
from batchwire.data.store.manifest import Manifest
from tests.helpers import assert_same_batches, pack
from tests.tokens import PAD, corpus, documents

LENGTHS = np.random.default_rng(0).integers(1, 9, 24_000)


@pytest.fixture
def local(store):
    given = documents(LENGTHS)
    ds = pack(store.folder, corpus(given, labels=given), part_size=1 << 17)
    store.parts = Manifest.read(store.folder).parts
    assert len(store.parts) > 10
    return ds


def test_planning_downloads_each_part_once_even_for_scattered_rows(store, local):
    rows = np.random.default_rng(0).permutation(len(local))
    assert len(store.open(room=3).select(rows).pack_sequences(8)) == len(local.select(rows).pack_sequences(8))
    assert sorted(store.downloads()) == list(range(len(store.parts)))


@pytest.mark.parametrize("method", ["fit", "concat"])
def test_the_batches_and_the_state_are_those_of_a_local_copy(store, local, method):
    loaders = [bw.Loader(ds.pack_sequences(8, method=method, seed=1), 512, True) for ds in (store.open(), local)]
    assert_same_batches(*loaders)
    assert loaders[0].state_dict() == loaders[1].state_dict()


@pytest.mark.parametrize("method", ["fit", "concat"])
@pytest.mark.parametrize("shuffle", [False, "quasi"])
def test_a_small_cache_gives_every_token_once_for_at_most_two_downloads_of_a_part(store, local, method, shuffle):
    packed = store.open(room=7).pack_sequences(8, method=method, seed=1)
    before = len(store.downloads())
    tokens = torch.cat([batch["input_ids"] for batch in bw.Loader(packed, 64, shuffle)])
    assert tokens[tokens != PAD].sort().values.equal(torch.arange(2, 2 + LENGTHS.sum()))
    assert len(store.downloads()) - before <= 2 * len(store.parts)
