"""Streams, on one rank. tests/distributed/test_stream_ranks.py has those that need a process group."""

import io
import itertools
import json
import os
import pickle
import random
import signal
import tarfile

import datasets
import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import batchwire as bw
from batchwire import stages as S
from tests.helpers import ROOT, encoded, flat, numbers, photo, rows_of


def counting(rows):
    return lambda: ({"row": row} for row in range(rows))


class ByWorker(IterableDataset):
    """Worker `n` has every row that leaves the remainder `n`, and the last worker ten more."""

    def __init__(self, rows):
        self.rows = rows

    def own_rows(self):
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        return [*range(worker, self.rows - 10, workers), *range(self.rows - 10, self.rows * (worker == workers - 1))]

    def __iter__(self):
        return ({"row": row} for row in self.own_rows())


class Continuing(ByWorker):
    """Goes on from where it is, as torchdata's examples do."""

    place = yielded = 0

    def __iter__(self):
        for row in self.own_rows()[self.place :]:
            self.place, self.yielded = self.place + 1, self.yielded + 1
            yield {"row": row}
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Restarting(Continuing):
    """Starts afresh, unless it has just been given a state."""

    start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for row in self.own_rows()[self.place :]:
            self.place += 1
            yield {"row": row}

    def load_state_dict(self, state):
        self.start = state["place"]


def resumed(make, steps):
    """The batches of a loop that is broken after some steps, and goes on in a new loader."""
    broken, other = make(), make()
    begun = list(itertools.islice(broken, steps))
    other.load_state_dict(json.loads(json.dumps(broken.state_dict())))
    return [*begun, *other]


@pytest.mark.filterwarnings("ignore:.*size 0")
@settings(max_examples=25)
@given(rows=st.integers(1, 40), world=st.integers(1, 4), size=st.integers(1, 5), drop_last=st.booleans())
def test_a_stream_is_shared_out_as_its_rows_would_be(rows, world, size, drop_last):
    for rank in range(world):
        options = {"shard": (rank, world), "drop_last": drop_last, "num_workers": 0}
        streamed = bw.Loader(bw.stream(counting(rows), sharded=False), size, **options)
        assert rows_of(streamed) == rows_of(bw.Loader(numbers(rows), size, **options))


def test_stages_fields_and_dtypes_apply_as_to_rows():
    samples = [(encoded(photo(40 + row, 50, row)), list(range(row + 1)), 0.5) for row in range(7)]
    reading = {"names": ["image", "tokens", "x"], "fields": {"tokens": bw.fields.Ragged()}}
    options = {"stages": [S.RandomResizedCrop(8)], "dtype": torch.float16, "return_index": True}
    for processes in (0, 1):
        streamed = bw.Loader(bw.stream(samples, **reading), 3, processes=processes, **options)
        for ours, expected in zip(streamed, bw.Loader(bw.open(samples, **reading), 3, **options), strict=True):
            torch.testing.assert_close(ours.to_dict(), expected.to_dict(), rtol=0, atol=0)
        assert len(streamed) == 3


def test_an_endless_stream_has_no_length_and_is_read_only_a_little_ahead():
    made = []
    loader = bw.Loader(lambda: (made.append(row) or (row,) for row in itertools.count()), 4, num_workers=2)
    assert rows_of(itertools.islice(loader, 100), "0")[-1] == [396, 397, 398, 399]
    assert len(made) < 500
    with pytest.raises(TypeError, match="not known"):
        len(loader)


def test_the_shuffle_buffer_gives_each_sample_once_in_a_new_order_each_epoch():
    loader = bw.Loader(bw.stream(counting(105), shuffle_buffer=20), 8)
    first, second = flat(rows_of(loader)), flat(rows_of(loader))
    assert sorted(first) == sorted(second) == list(range(105))
    assert first != second
    assert 10 < max(abs(row - place) for place, row in enumerate(first)) < 20


@pytest.mark.parametrize(
    ("kind", "processes", "buffer"),
    [*itertools.product([ByWorker, Continuing, Restarting], [0], [0, 7]), (ByWorker, 3, 0), (Continuing, 2, 10)],
)
def test_a_resume_is_exact(kind, processes, buffer):
    def make():
        return bw.Loader(bw.stream(kind(30), sharded=True, shuffle_buffer=buffer), 4, processes=processes)

    unbroken = make()
    expected, next_epoch = rows_of(unbroken), rows_of(unbroken)
    assert sorted(flat(expected)) == sorted(flat(next_epoch)) == list(range(30))
    for steps in (3, 7) if processes else range(8):
        assert rows_of(resumed(make, steps)) == expected
    assert rows_of(resumed(make, 8)) == expected + next_epoch


def test_a_stream_with_a_state_replays_nothing():
    broken, data = bw.Loader(Continuing(100), 10), Continuing(100)
    list(itertools.islice(broken, 9))
    other = bw.Loader(data, 10)
    other.load_state_dict(broken.state_dict())
    data.yielded = 0
    assert rows_of(other) == [list(range(90, 100))]
    assert data.yielded == 10


@pytest.mark.parametrize("kind", [Continuing, Restarting])
def test_looking_at_a_stream_with_a_state_loses_nothing(kind):
    data = kind(30)
    loader = bw.Loader(data, 4, num_workers=0)
    loader.peek(), next(iter(loader))
    assert flat(rows_of(loader)) == flat(rows_of(bw.Loader(data, 4))) == list(range(30))
    with pytest.raises(bw.PlanError, match="moved it during this loop"):
        [loader.peek() for _ in loader]


def test_a_stream_that_does_not_split_itself_resumes_at_other_sizes():
    def make(size, **options):
        return bw.Loader(bw.stream(Continuing(50), sharded=False, shuffle_buffer=16), size, **options)

    broken = make(7)
    rows = rows_of(itertools.islice(broken, 3))
    others = [make(3, shard=(rank, 2), processes=2) for rank in range(2)]
    for other in others:
        other.load_state_dict(broken.state_dict())
    assert flat(rows) + flat(flat(zip(*map(rows_of, others), strict=True))) == flat(rows_of(make(5)))


def test_random_code_in_workers_repeats_after_a_resume_and_at_any_number_of_processes():
    def noise(sample, rng):
        return {**sample, "noise": torch.rand(())}

    def make(processes=2):
        data = bw.stream(lambda: ({"row": random.random()} for _ in range(20)), sharded=False, shuffle_buffer=6)
        return bw.Loader(data, 4, stages=[S.PerSample(noise)], processes=processes)

    expected = torch.cat(list(make(1)))
    assert len(expected["row"].unique()) == len(expected["noise"].unique()) == 20
    assert (torch.cat(resumed(make, 2)) == expected).all()


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("processes", [0, 2])
def test_a_hugging_face_stream_gives_its_rows_and_resumes(shuffled, processes):
    data = datasets.Dataset.from_dict({"row": range(40)}).to_iterable_dataset(num_shards=4)
    data = data.shuffle(seed=1, buffer_size=8) if shuffled else data
    theirs = [sample["row"] for sample in data]

    def make():
        return bw.Loader(bw.stream(data, sharded=True), 6, processes=processes)

    expected = rows_of(make())
    assert sorted(flat(expected)) == sorted(theirs)
    assert processes or flat(expected) == theirs
    assert rows_of(resumed(make, 3)) == expected == rows_of(make())


@pytest.mark.parametrize("sharded", [False, True])
def test_a_webdataset_pipeline_gives_what_a_dataloader_gives(tmp_path, sharded):
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for row in range(5 * shard, 5 * shard + 5):
                member = tarfile.TarInfo(f"{row}.cls")
                member.size = 1
                tar.addfile(member, io.BytesIO(str(row).encode()))
    data = webdataset.WebDataset(sorted(map(str, tmp_path.iterdir())), shardshuffle=False).decode().to_tuple("cls")
    ours = flat(rows_of(bw.Loader(bw.stream(data, sharded=sharded), 3, processes=2), "0"))
    assert ours == [label for (label,) in DataLoader(data, None, num_workers=2 * sharded)]


@pytest.mark.parametrize(
    ("odd", "processes", "message"),
    [
        (lambda: 1 / 0, 0, "ZeroDivisionError"),
        (lambda: 1 / 0, 1, "ZeroDivisionError"),
        (lambda: "text", 0, '"row"'),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 1, "killed by signal 9"),
    ],
    ids=["raises", "raises in a worker", "misfit", "killed"],
)
def test_a_faulty_sample_is_named_after_the_batches_before_it(odd, processes, message):
    loader = bw.Loader(lambda: ({"row": odd() if row == 24 else row} for row in range(50)), 4, processes=processes)
    rows = []
    with pytest.raises(bw.BatchwireError, match=f"sample 24.*{message}"):
        rows.extend(batch["row"].tolist() for batch in loader)
    assert flat(rows) == list(range(24))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (counting(4), {"processes": 2}, "sharded=True"),
        (counting(4), {"shard": (0, 2)}, "sharded=True"),
        (counting(4), {"shuffle": True}, "shuffle_buffer="),
        (counting(4), {"indices": [1]}, "indices= needs numbered rows"),
        (counting(4)(), {}, "Pass the function"),
        (lambda made=counting(4)(): made, {}, "the same generator each time"),  # noqa: B008
        (counting(0), {}, "the stream is empty"),
    ],
    ids=["processes", "ranks", "shuffle", "indices", "generator", "wrapped generator", "empty"],
)
def test_what_a_stream_cannot_do_is_refused(data, options, message):
    with pytest.raises(bw.BatchwireError, match=message):
        bw.Loader(data, 2, **options)


def test_a_stream_that_does_not_start_again_is_pointed_out():
    file = io.StringIO("0\n1\n2\n")
    loader = bw.Loader(lambda: ({"row": int(line)} for line in file), 2)
    assert list(loader)
    with pytest.warns(UserWarning, match="may not start again.*open its file, inside"):
        assert not list(loader)


def test_a_stream_that_only_claims_to_split_itself_is_pointed_out():
    with pytest.warns(UserWarning, match="get_worker_info"):
        list(bw.Loader(bw.stream(counting(4), sharded=True), 2, processes=2))


def test_a_state_that_does_not_fit_is_refused():
    broken = bw.Loader(bw.stream(ByWorker(30), sharded=True), 4)
    list(itertools.islice(broken, 5))
    state = broken.state_dict()
    assert pickle.loads(pickle.dumps(broken)).state_dict() == state
    for other in (
        bw.Loader(bw.stream(ByWorker(30), sharded=True), 4, shard=(0, 2)),
        bw.Loader(bw.stream(ByWorker(30), shuffle_buffer=5), 4),
        bw.Loader(numbers(30), 4),
    ):
        with pytest.raises(bw.MismatchError, match="another"):
            other.load_state_dict(state)
    with pytest.raises(bw.FormatError, match="bookmarks"):
        broken.load_state_dict(state | {"bookmarks": [[21, 0, None]]})
    shorter = bw.Loader(ByWorker(12), 4)
    shorter.load_state_dict(state)
    with pytest.raises(bw.MismatchError, match="ends before"):
        list(shorter)


def frozen_loader():
    def noise(sample, rng):
        return {**sample, "noise": torch.tensor([random.randrange(99), np.random.randint(99), torch.randint(99, ())])}

    data = bw.stream(Continuing(30), sharded=True, shuffle_buffer=8)
    return bw.Loader(data, 4, seed=3, stages=[S.PerSample(noise)], processes=2)


def test_stream_state_of_version_1_resumes_to_the_same_rows_and_draws():
    frozen = json.loads((ROOT / "tests" / "frozen" / "loader-state-stream-1.json").read_text())
    loader = frozen_loader()
    loader.load_state_dict(frozen["state"])
    batches = list(loader)
    assert (rows_of(batches), rows_of(batches, "noise")) == (frozen["rows"], frozen["noise"])
