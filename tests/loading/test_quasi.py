import collections
import contextlib
import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwire as bw
from batchwire.data.dataset import Dataset, source_of
from batchwire.data.source import ReadAhead, Source
from batchwire.loading.sampling.quasi import QuasiOrder
from batchwire.loading.sampling.sharding import Schedule, Shard
from tests.helpers import ROOT, assert_same_batches, flat, numbers, rows_of, training_stages

pytestmark = pytest.mark.filterwarnings("ignore:.*size 0")

ROW = 1000


class Watched(Source, ReadAhead):
    """Row numbers that claim `ROW` bytes each, and keep count of what is announced."""

    def __init__(self, rows, parts=None):
        self._inner, self._parts = source_of(bw.open(numbers(rows))), parts
        self.specs, self.loops = self._inner.specs, []
        self.held, self.announced = np.zeros(rows, int), np.zeros(rows, int)
        self.spans, self.most_held, self.unannounced = [], 0, 0

    def __len__(self):
        return len(self._inner)

    def read(self, rows, keys):
        self.unannounced += (self.held[rows] == 0).sum()
        return self._inner.read(rows, keys)

    def identity(self):
        return b""

    @property
    def read_ahead(self):
        return self

    def stored_bytes(self):
        return ROW * len(self)

    def parts(self):
        return None if self._parts is None else np.array([[rows, rows * ROW] for rows in self._parts]).reshape(-1, 2)

    def looping(self, scattered):
        self.loops.append(scattered)
        return contextlib.nullcontext()

    def will_read(self, spans, keys):
        for begin, end in spans.tolist():
            self.spans.append((begin, end))
            self.held[begin:end] += 1
            self.announced[begin:end] += 1
        self.most_held = max(self.most_held, np.count_nonzero(self.held))

    def done_with(self, spans, keys):
        for begin, end in spans:
            self.held[begin:end] -= 1


def quasi(source, batch, held=10**6, **options):
    """A loader that may hold `held` rows."""
    source = Watched(source) if isinstance(source, int) else source
    return bw.Loader(
        Dataset(source), batch, **{"shuffle": "quasi", "num_workers": 0, **options}, window_bytes=held * ROW
    )


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def resumed(state, loader):
    loader.load_state_dict(state)
    return loader


@st.composite
def datasets(draw):
    """The sizes of the parts or None, the rows, and the indices or None."""
    parts = draw(st.lists(st.integers(0, 40), min_size=1, max_size=8))
    rows = sum(parts)
    indices = draw(st.none() | st.lists(st.integers(0, rows - 1), max_size=60)) if rows else None
    return draw(st.sampled_from([None, parts])), rows, indices


SPLITS = st.tuples(st.integers(1, 4), st.integers(1, 7), st.booleans())


@settings(max_examples=150)
@given(dataset=datasets(), held=st.integers(2, 200), splits=st.lists(SPLITS, min_size=1, max_size=4), data=st.data())
def test_each_sample_comes_once_through_any_resumes_and_steps_are_those_of_a_full_shuffle(dataset, held, splits, data):
    parts, rows, indices = dataset
    left, state = collections.Counter(range(rows) if indices is None else indices), None
    for number, (world, batch, drop_last) in enumerate(splits):
        options = {"indices": indices, "drop_last": drop_last}
        ranks = [quasi(Watched(rows, parts), batch, held, shard=(rank, world), **options) for rank in range(world)]
        sizes = [
            [item.size for item in Schedule(left.total(), 0, batch, drop_last, Shard(rank, world))]
            for rank in range(world)
        ]
        if not sizes[0]:
            return
        steps = len(sizes[0]) if number == len(splits) - 1 else data.draw(st.integers(0, len(sizes[0]) - 1))
        for loader, expected in zip(ranks, sizes, strict=True):
            batches = rows_of(itertools.islice(resumed(state, loader) if state else loader, steps))
            assert list(map(len, batches)) == expected[:steps]
            left.subtract(flat(batches))
        assert min(left.values()) >= 0
        state = saved(ranks[-1])
        assert all(saved(loader) == state for loader in ranks)
    assert left.total() < (world * batch if drop_last else 1)
    assert (state["epoch"], state["position"], state["splits"]) == (1, 0, [])


@pytest.mark.parametrize("rows", [1031, 5000, 70_001])
@pytest.mark.parametrize("held", [600, 3000, 10**6])
def test_an_epoch_of_long_runs_is_a_permutation(rows, held):
    seen = flat(flat(rows_of(quasi(rows, 500, held, shard=(rank, 3))) for rank in range(3)))
    assert sorted(seen) == list(range(rows))


@given(dataset=datasets(), held=st.integers(2, 200), before=SPLITS, split=SPLITS, data=st.data())
def test_a_resume_at_the_same_size_is_exact_also_after_one_at_another(dataset, held, before, split, data):
    def loader(world, batch, drop_last):
        parts, rows, indices = dataset
        return quasi(Watched(rows, parts), batch, held, indices=indices, drop_last=drop_last, shard=(world // 2, world))

    first = loader(*before)
    list(itertools.islice(first, data.draw(st.integers(0, 3))))
    unbroken, broken = (resumed(saved(first), loader(*split)) for _ in range(2))
    expected = rows_of(unbroken) + rows_of(unbroken)
    steps = data.draw(st.integers(0, len(expected)))
    got = rows_of(itertools.islice(itertools.chain(broken, broken), steps))
    again = resumed(saved(broken), loader(*split))
    assert got + rows_of(itertools.islice(itertools.chain(again, again), len(expected) - steps)) == expected


def test_a_resume_repeats_the_draws_at_any_worker_count_and_peek_and_pickle_follow(tiled):
    def loader(workers):
        options = {"stages": training_stages(), "indices": list(range(10)) * 6, "shard": (1, 2), "return_index": True}
        return bw.Loader(tiled, 4, "quasi", num_workers=workers, window_bytes=200_000, **options)

    unbroken, broken = list(loader(0)), loader(1)
    list(itertools.islice(broken, 3))
    rest = resumed(saved(broken), loader(3))
    assert list(rest.batch_sampler) == rows_of(unbroken[3:], "index")
    assert_same_batches([rest.peek()], unbroken[3:4])
    assert_same_batches(pickle.loads(pickle.dumps(rest)), unbroken[3:])
    assert_same_batches(rest, unbroken[3:])


@pytest.mark.filterwarnings("ignore:.*left before its end")
def test_two_open_loops_keep_their_own_splits():
    loader = quasi(200, 4, 20, shard=(0, 2))
    list(itertools.islice(loader, 5))
    loader, twin = (resumed(saved(loader), quasi(200, 7, 20)) for _ in range(2))
    firsts, seconds = zip(*zip(loader, loader, strict=False), strict=True)
    assert rows_of(firsts) == rows_of(twin)
    assert rows_of(seconds) == rows_of(twin)[: len(seconds)]


@pytest.mark.parametrize("world", [1, 4])
@pytest.mark.parametrize("classes", [2, 10, 100, 1000])
def test_data_sorted_by_class_mixes_about_as_well_as_under_a_full_shuffle(classes, world):
    def mixing(shuffle):
        loader = quasi(200_000, 256, 20_000, shuffle=shuffle, shard=(world - 1, world), drop_last=True)
        labels = np.array(rows_of(loader)) * classes // 200_000
        counts = np.stack([np.bincount(batch, minlength=classes) for batch in labels])
        return np.count_nonzero(counts, axis=1), np.abs(counts / 256 - 1 / classes).sum(axis=1)

    (distinct, distance), (full_distinct, full_distance) = mixing("quasi"), mixing(True)
    assert distinct.mean() > (0.9 if classes <= 100 else 0.8) * full_distinct.mean()
    assert distance.mean() < 1.15 * full_distance.mean()


def test_each_epoch_and_seed_has_other_windows_and_drops_other_rows():
    loader = quasi(10_000, 300, 2000, drop_last=True)
    epochs = [flat(rows_of(loader)) for _ in range(3)] + [flat(rows_of(quasi(10_000, 300, 2000, seed=1)))[:9900]]
    for one, other in itertools.combinations(epochs, 2):
        assert len(set(one[:1000]) & set(other[:1000])) < 200
        assert len(set(range(10_000)) - set(one) - set(other)) < 20


def test_ranks_that_share_a_part_each_get_rows_from_all_over_it():
    for rank in range(4):
        rows = np.array(flat(rows_of(quasi(Watched(4000, [4000]), 100, shard=(rank, 4)))))
        assert np.bincount(rows // 400, minlength=10).min() > 80


@pytest.mark.parametrize("indices", [None, range(0, 300_000, 2)], ids=["all", "indices"])
def test_a_rank_announces_its_own_rows_only_in_long_runs_and_holds_one_window(indices):
    source = Watched(300_000)
    rows = flat(rows_of(quasi(source, 64, 20_000, shard=(1, 3), indices=indices)))
    assert sorted(rows) == np.flatnonzero(source.announced).tolist()
    assert source.announced.max() == 1
    assert (source.unannounced, source.held.any(), source.loops) == (0, False, [False])
    assert 15_000 < source.most_held <= 20_000
    assert indices or np.median(np.diff(source.spans)) >= 20_000 // 2 // 512


@pytest.mark.parametrize("shuffle", ["quasi", False])
def test_parts_are_announced_whole_once_and_a_few_at_a_time(shuffle):
    sizes = np.random.default_rng(0).integers(500, 1001, 60).tolist()
    parts = set(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    sources = [Watched(sum(sizes), sizes) for _ in range(3)]
    for rank, source in enumerate(sources):
        list(quasi(source, 16, 8000, shard=(rank, 3), shuffle=shuffle))
        assert set(source.spans) <= parts
        assert (source.announced.max(), source.unannounced, source.held.any()) == (1, 0, False)
        assert source.most_held <= 8000
    assert sum(len(source.spans) for source in sources) <= (60 + 2 if shuffle else 3 * 60)


def test_after_a_resume_at_another_size_a_rank_reads_little_more_than_its_share():
    loader = quasi(300_000, 100, 4000, shard=(0, 4))
    list(itertools.islice(loader, 250))
    source = Watched(300_000)
    rows = flat(rows_of(resumed(saved(loader), quasi(source, 64, 4000, shard=(1, 3)))))
    assert source.announced.sum() < 1.1 * len(rows)
    assert (source.unannounced, source.held.any()) == (0, False)
    assert source.most_held <= 4000


@pytest.mark.parametrize("options", [{"shuffle": True}, {"weights": [1] * 9}, {"indices": [3, 1]}])
def test_a_source_hears_when_rows_will_be_scattered(options):
    source = Watched(9, [3, 3, 3])
    list(quasi(source, 2, **{"shuffle": False, **options}))
    assert (source.loops, source.spans) == ([True], [])


def test_a_break_takes_back_all_that_was_announced():
    source = Watched(20_000)
    loader = quasi(source, 10, 1000, num_workers=2)
    for steps in (1, 2, 50, 51, 120):
        list(itertools.islice(loader, steps))
        assert not source.held.any()
    assert source.announced.any()


def test_a_billion_rows_on_1024_ranks_need_no_table_of_rows():
    class Huge(Watched):
        def __len__(self):
            return 10**9

    order = QuasiOrder(Huge(1), 0, None, 1 << 30)
    splits = [Schedule(10**9, 0, 256, False, Shard(0, 1024))]
    splits.append(Schedule(10**9, 256 * 1024 * 999, 200, False, Shard(999, 1000)))
    rows = order.rows(0, splits)
    seen = np.concatenate([rows(np.arange(item.first, item.first + item.size)) for item in splits[1]])
    assert len(np.unique(seen)) == len(seen) == (10**9 - 256 * 1024 * 999) // 1000
    assert np.bincount(seen // 10**8).min() > 0.9 * len(seen) / 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1] * 9}, "cannot follow weights="),
        ({"order": lambda *_: range(9)}, "cannot follow order="),
        ({"window_bytes": 10}, "too small to mix rows of about 8 bytes"),
        ({"window_bytes": "1GB"}, "window_bytes must be an integer"),
        ({"shuffle": "quasy"}, 'True, False or "quasi"'),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(bw.PlanError, match=message):
        bw.Loader(numbers(9), **{"shuffle": "quasi", **options})


@pytest.mark.parametrize(
    "splits",
    [None, [], [[0, 2, 5, False]], [[8, 2, 4, False]], [[0, 0, 4, False]], [[0, 2, 4]], [[0, 2, "4", False]], 3],
)
def test_damaged_splits_are_refused(splits):
    loader = quasi(100, 4, 20, shard=(0, 2))
    list(itertools.islice(loader, 2))
    state = saved(loader)
    with pytest.raises(bw.FormatError, match="splits"):
        loader.load_state_dict({**state, "splits": splits})
    assert saved(loader) == state


def test_a_source_sets_the_default_window():
    source = Watched(1000, [10] * 100)
    source.window_bytes = lambda: 60 * ROW
    assert bw.Loader(Dataset(source), 5, "quasi").state_dict()["order"] == "quasi-random in windows of 3 parts"


def test_state_from_another_window_is_refused():
    with pytest.raises(bw.MismatchError, match=r"windows of 10 rows.*windows of 20 rows"):
        resumed(saved(quasi(100, 4, 20)), quasi(100, 4, 40))


def test_stored_state_resumes_to_the_same_rows():
    for case in json.loads((ROOT / "tests/frozen/loader-state-1-quasi.json").read_text()):
        loader = resumed(case["state"], quasi(Watched(**case["source"]), **case["loader"]))
        for expected in case["epochs"]:
            rows = flat(rows_of(loader))
            assert rows[:8] + rows[-8:] == expected
