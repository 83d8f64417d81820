"""Windows over a dataset at a URL, whose episodes cross the borders of its parts."""

import numpy as np
import pytest
import torch

import batchwire as bw
from batchwire.data.dataset import source_of
from batchwire.data.remote.reader import Reader
from tests.helpers import pack
from tests.remote.store import PART_ROWS, ROW_BYTES

PARTS, EPISODE_ROWS = 21, 24


@pytest.fixture
def episodes(store):
    rows = torch.arange(PARTS * PART_ROWS)
    filler = torch.zeros(len(rows), ROW_BYTES - 24, dtype=torch.uint8)
    columns = {"row": rows, "step": rows, "episode_index": rows // EPISODE_ROWS, "filler": filler}
    pack(store.folder, columns, part_size=PART_ROWS * ROW_BYTES)
    return lambda **options: bw.open(store.url, storage_options=store.options, cache_dir=store.cache, **options)


@pytest.mark.filterwarnings("error:The cache in")
@pytest.mark.parametrize("shuffle", [False, "quasi"])
def test_windows_at_a_url_are_right_within_a_cache_for_nine_parts(episodes, store, shuffle):
    limit = 9 * max(part.stat().st_size for part in store.folder.glob("*.arrow"))
    windows = episodes(cache_limit=limit).windows({"step": [-2, 0, 5]}, drop_last=1)
    batch = torch.cat(list(bw.Loader(windows, 1, shuffle, num_workers=0)))
    rows, first = batch["row"][:, None], batch["episode_index"][:, None] * EPISODE_ROWS
    assert sorted(batch["row"].tolist()) == [row for row in range(PARTS * PART_ROWS) if (row + 1) % EPISODE_ROWS]
    assert torch.equal(batch["step"], (rows + torch.tensor([-2, 0, 5])).clamp(first, first + EPISODE_ROWS - 1))


def test_the_parts_that_windows_reach_are_fetched_ahead_but_not_past_an_episode(episodes, monkeypatch):
    read_ahead, announced = source_of(episodes().windows({"step": [-2, 5]})).read_ahead, []
    monkeypatch.setattr(Reader, "announce", lambda _, parts: announced.append(parts))
    for part, keys in ((1, "step"), (2, "step"), (3, "step"), (1, "row")):
        read_ahead.will_read(np.array([[part, part + 1]]) * PART_ROWS, [(keys,), ("step_is_pad",)])
    assert announced == [[0, 1, 2], [1, 2], [3, 4], [1]]
