"""A mixture of datasets at URLs."""

import itertools
import shutil

import numpy as np
import pytest

import batchwire as bw
from tests.remote.store import PART_ROWS, Store, checked_rows, downloads_have_ended, eventually, table

PARTS = 12


@pytest.fixture
def stores(tmp_path, cache_home):
    for name in "ab":
        (tmp_path / name).mkdir()
    yield [Store(tmp_path / "a").fill(PARTS), Store(tmp_path / "b").fill(PARTS // 2)]
    eventually(downloads_have_ended)


def loader_of(stores, shuffle, weights=(12, 6, 1), **options):
    sources = [*(store.open(room=7.5) for store in stores), table(PART_ROWS)]
    window = 3 * 2 * stores[0].parts[0].bytes + 999  # Each source has two windows of one part.
    mixed = bw.mix(sources, weights, source_key="source")
    return bw.Loader(mixed, 4, shuffle, window_bytes=window, num_workers=0, **options)


def rows_by_source(batches):
    names = np.array([name for batch in batches for name in batch["source"]])
    rows = np.array(checked_rows(batches))
    return [rows[names == name].tolist() for name in "012"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shuffle", [False, "quasi"])
def test_an_epoch_downloads_each_part_once_through_a_cache_that_is_too_small_for_all(stores, shuffle):
    rows = rows_by_source(list(loader_of(stores, shuffle)))
    assert list(map(sorted, rows)) == [list(range(parts * PART_ROWS)) for parts in (PARTS, PARTS // 2, 1)]
    assert [sorted(store.downloads()) for store in stores] == [list(range(PARTS)), list(range(PARTS // 2))]


def test_the_parts_that_a_rank_needs_next_are_fetched_ahead(stores):
    batches = iter(loader_of(stores, "quasi"))
    next(batches)
    eventually(lambda: [len(store.downloads()) for store in stores] == [2, 2])
    batches.close()


def test_each_rank_downloads_only_its_share(stores):
    for rank in range(2):
        list(loader_of(stores, "quasi", shard=(rank, 2)))
        eventually(downloads_have_ended)
        assert [len(store.downloads()) for store in stores] == [
            (rank + 1) * parts for parts in (PARTS // 2, PARTS // 4)
        ]
        for store in stores:
            shutil.rmtree(store.cache)


def test_a_resume_at_another_size_and_under_new_weights_finishes_each_pass(stores):
    before = [loader_of(stores, "quasi", shard=(rank, 2)) for rank in range(2)]
    steps = list(itertools.islice(zip(*before, strict=True), 9))
    after = loader_of(stores, "quasi", (1, 1, 1))
    after.load_state_dict(before[0].state_dict())
    rows = rows_by_source([*itertools.chain(*steps), *after])
    for given, parts in zip(rows[:2], (PARTS, PARTS // 2), strict=True):
        assert sorted(given[: parts * PART_ROWS]) == list(range(parts * PART_ROWS))
