"""`processes=` runs the user's Python in worker processes."""

import gc
import itertools
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import PIL.Image
import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, get_worker_info

import batchwire as bw
from batchwire import stages as S
from batchwire.data import costs
from batchwire.loading.runtime import stats
from tests.helpers import flat, numbers, photo, python, rows_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="most of these fork, and some read /proc")


class Made(torch.utils.data.Dataset):
    def __init__(self, rows, make):
        self.rows, self.make = rows, make

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return self.make(row)


def draws(row):
    return {"row": row, "draws": torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])}


def more_draws(sample, rng):
    return {**sample, "more": draws(0)["draws"]}


def joined(batches):
    return torch.cat(list(batches)).to_dict()


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def no_worker_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def test_batches_are_those_of_a_dataloader():
    dataset = Made(50, lambda row: (torch.full((3, 40, 50), row / 3).permute(2, 0, 1), row, np.arange(3) + row))
    for batch, expected in zip(bw.Loader(dataset, 8, processes=2), DataLoader(dataset, 8), strict=True):
        assert_equal(list(batch.values()), expected)


@pytest.mark.parametrize("portion", [costs.PORTION_BYTES, 50_000])
def test_every_kind_of_value_and_the_stages_after_it_give_what_threads_give(monkeypatch, portion):
    def sample(row):
        image = PIL.Image.fromarray(photo(60 + row, 90, row))
        return {"image": image, "tokens": list(range(row)), "text": "é" * row, "x": np.float32(row)}

    def mirrored(sample, rng):
        return {"image": sample["image"].flip(2), "noise": torch.tensor(rng.random())}

    monkeypatch.setattr(costs, "PORTION_BYTES", portion)
    dataset = bw.open(Made(20, sample), fields={"tokens": bw.fields.Ragged("int64")})
    views = S.Views({"a": [S.PerSample(mirrored), S.Resize((8, 8))], "b": [S.RandomResizedCrop(8)]})
    for stages in ([S.RandomResizedCrop(16)], [S.RandomHorizontalFlip(), views]):
        threads, processes = (
            bw.Loader(dataset, 8, True, stages=stages, return_index=True, processes=count) for count in (0, 2)
        )
        for ours, expected in zip(processes, threads, strict=True):
            assert list(ours.pop("text")) == list(expected.pop("text"))
            assert_equal(ours.to_dict(), expected.to_dict())
    assert repr(processes.plan).startswith("processes")


@pytest.mark.parametrize("joins", [False, True])
def test_global_generators_give_the_same_bits_at_any_split_and_after_a_resume(joins):
    data = bw.open([Made(10, draws), Made(20, draws)]) if joins else Made(30, draws)

    def loader(batch_size=4, **options):
        return bw.Loader(data, batch_size, weights=torch.ones(30), stages=[S.PerSample(more_draws)], **options)

    first = loader(processes=1)
    expected, next_epoch = joined(first), joined(first)
    every_draw = torch.cat([epoch[key] for epoch in (expected, next_epoch) for key in ("draws", "more")])
    assert len(every_draw.unique()) == every_draw.numel()
    assert_equal(joined(loader(7, processes=3)), expected)
    assert_equal(loader(processes=2).peek()["draws"], expected["draws"][:4])
    assert_equal(joined(loader(15, processes=1, shard=(1, 2)))["draws"], expected["draws"][15:])
    broken, resumed = loader(processes=2), loader(5, processes=3)
    begun = list(itertools.islice(broken, 3))
    resumed.load_state_dict(broken.state_dict())
    assert_equal(joined([*begun, *resumed]), expected)


def test_a_loop_leaves_the_callers_generators_alone():
    loader = bw.Loader(Made(8, draws), 4, processes=1)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    list(loader)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_per_sample_runs_in_workers_on_any_source():
    stage = S.PerSample(lambda sample, rng: {**sample, "pid": torch.tensor(os.getpid())})
    rows = joined(bw.Loader(numbers(40), 4, stages=[stage], processes=2))
    assert rows["row"].tolist() == list(range(40))
    assert len({*rows["pid"].tolist()} - {os.getpid()}) == 2


def test_workers_know_who_they_are():
    def who(row):
        info = get_worker_info()
        return (-1, -1, False) if info is None else (info.id, info.num_workers, info.dataset is dataset)

    dataset = Made(24, who)
    seen = zip(*(column.tolist() for column in joined(bw.Loader(dataset, 2, processes=3)).values()), strict=True)
    assert set(seen) == {(0, 3, True), (1, 3, True), (2, 3, True)}


class Bulk(Made):
    def __getitems__(self, rows):
        return [(row, len(rows)) for row in rows]


class Collating(Made):
    def __getitems__(self, rows):
        return torch.tensor(rows), torch.zeros(len(rows))


class Overriding(Bulk):
    def __getitem__(self, row):
        return row, 0


@pytest.mark.parametrize(("kind", "asked"), [(Bulk, 2), (Collating, 0), (Overriding, 0)])
def test_getitems_is_used_where_it_gives_the_same_samples(kind, asked):
    rows = joined(bw.Loader(Subset(kind(9, lambda row: (row, 0)), [8, 1, 5, 2]), 2, processes=2))
    assert (rows["0"].tolist(), rows["1"].tolist()) == ([8, 1, 5, 2], [asked] * 4)


class FromFile(torch.utils.data.Dataset):
    """Opens its file at the first sample, as datasets for DataLoader do."""

    def __init__(self, path, file=None):
        self.path, self.file = path, file

    def __len__(self):
        return 100

    def __getitem__(self, row):
        if self.file is None:
            self.file, self.opener = self.path.open("rb", buffering=0), os.getpid()
        self.file.seek(row)
        time.sleep(0.001)
        return {**draws(self.file.read(1)[0]), "is_own": getattr(self, "opener", None) == os.getpid()}


@pytest.fixture
def counting(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(100)))
    return tmp_path / "bytes"


def test_workers_share_no_open_file(counting):
    lazy = joined(bw.Loader(ConcatDataset([FromFile(counting)]), 5, processes=3))
    assert lazy["is_own"].all()
    with counting.open("rb", buffering=0) as file:
        eager = joined(bw.Loader(FromFile(counting, file), 5, processes=3))
    assert lazy["row"].tolist() == eager["row"].tolist() == list(range(100))


@pytest.mark.slow
def test_spawned_workers_give_the_bits_of_forked_ones(counting):
    def rows(method):
        stages = [S.PerSample(more_draws)]
        return joined(bw.Loader(FromFile(counting), 8, stages=stages, processes=1, multiprocessing_context=method))

    assert_equal(rows("spawn"), rows("fork"))


def test_what_cannot_be_spawned_is_explained():
    with pytest.raises(bw.PlanError, match=r"spawn need the dataset and the stages pickled.*lambda"):
        list(bw.Loader(Made(4, lambda row: (row,)), processes=1, multiprocessing_context="spawn"))


@pytest.mark.slow
def test_a_program_without_a_file_is_told_how_to_start_its_workers():
    code = """
import batchwire as bw

class Typed(list):
    pass

for method in ("spawn", "fork"):
    try:
        print(len(list(bw.Loader(Typed([(1,), (2,)]), processes=1, multiprocessing_context=method))), "batches")
    except bw.StageError as error:
        print(error)
"""
    advice, followed = python("-c", code).splitlines()
    assert advice.endswith('Run the program from a file, or pass multiprocessing_context="fork"')
    assert followed == "2 batches"


class Unpicklable(Exception):
    def __init__(self, one, two):
        super().__init__(one + two)


def raising(error):
    raise error


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        (lambda: 1 / 0, bw.StageError, "ZeroDivisionError"),
        (lambda: raising(Unpicklable("a", "b")), bw.StageError, "Unpicklable: ab"),
        (lambda: (0.5,), bw.SchemaError, "found float64"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), bw.StageError, "killed by signal 9.*memory"),
        (lambda: sys.exit(3), bw.StageError, "exited with code 3"),
    ],
    ids=["raises", "raises what cannot be sent", "misfit", "killed", "exits"],
)
def test_a_failing_worker_names_the_sample(odd, error, message):
    loader, rows = bw.Loader(Made(100, lambda row: odd() if row == 61 else (row,)), 8, processes=2), []
    with pytest.raises(error, match=f"sample 61.*{message}") as caught:
        rows.extend(batch["0"].tolist() for batch in loader)
    assert caught.value.sample == 61
    assert flat(rows) == list(range(loader.state_dict()["position"]))


def test_an_error_brings_its_cause_and_the_workers_traceback():
    with pytest.raises(bw.StageError) as caught:
        list(bw.Loader(Made(4, lambda row: (1 // (3 - row),)), 4, processes=1))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "1 // (3 - row)" in caught.value.__notes__[0]


def test_a_lack_of_shared_memory_names_the_sample():
    def sample(row):
        if row == 4:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return (np.zeros(100_000 * (row >= 4) + 1),)

    dataset = bw.open(Made(8, sample), fields={"0": bw.fields.Ragged()})
    with pytest.raises(bw.StageError, match="sample 4: there is no shared memory"):
        list(bw.Loader(dataset, 4, processes=1))


def test_rows_go_through_the_pipe_where_memory_cannot_be_shared(monkeypatch):
    monkeypatch.setattr("batchwire.files._memfd_create", None)
    rows = joined(bw.Loader(Made(9, lambda row: (torch.full((50_000,), row),)), 2, processes=2))
    assert_equal(rows["0"], torch.arange(9)[:, None].expand(9, 50_000))


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_see_changes_between_loops_unless_they_persist(persistent):
    dataset = Made(8, lambda row: (0,))
    loader = bw.Loader(dataset, 2, processes=2, persistent_workers=persistent)
    next(iter(loader))
    dataset.make = lambda row: (1,)
    assert joined(loader)["0"].tolist() == [0 if persistent else 1] * 8


def test_persistent_workers_are_replaced_once_one_has_died(tmp_path):
    def sample(row):
        return os._exit(1) if row == 5 and not (tmp_path / "mended").exists() else (row,)

    loader = bw.Loader(Made(8, sample), 2, processes=2, persistent_workers=True)
    with pytest.raises(bw.StageError, match="sample 5"):
        list(loader)
    (tmp_path / "mended").touch()
    assert flat(rows_of(loader, "0")) == list(range(8))
    del loader
    gc.collect()


@pytest.mark.slow
def test_breaking_out_of_200_loops_leaves_processes_descriptors_and_shared_memory_flat():
    def wide(row):
        return (torch.full((10_000,), row),)

    def held():
        maps, me = Path("/proc/self/maps").read_text(), psutil.Process()
        return len(me.children()), me.num_fds(), maps.count("memfd:") + maps.count("/dev/shm/")

    endless = bw.stream(lambda: map(wide, itertools.count()), sharded=False)
    loaders = [bw.Loader(data, 4, processes=2) for data in (Made(1000, wide), endless)]
    after = []
    for loop in range(200):
        for _ in loaders[loop % 2]:
            break
        after.append(held())
    assert set(after[2:]) == {after[1]}


@pytest.mark.slow
def test_workers_end_when_their_parent_is_killed():
    code = """
import os, time, batchwire as bw
def samples():
    print("started", flush=True)
    os.kill(os.getppid(), 9)
    time.sleep(60)
    print("alive", flush=True)
bw.Loader(samples, processes=1, multiprocessing_context="fork")
"""
    assert python("-c", code, check=False).split() == ["started"]


def test_a_loop_that_waits_on_python_says_once_what_to_pass(monkeypatch):
    monkeypatch.setattr(stats, "_NOTICEABLE_WAIT", 0.05)
    slow = Made(64, lambda row: time.sleep(0.004) or (row,))
    bw.Loader(slow, 4).peek()  # Kernels compile here.
    loader = bw.Loader(slow, 4, num_workers=0)
    with pytest.warns(UserWarning, match=r"processes=\d") as caught:
        list(itertools.chain(loader, loader))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        for count in (0, 2):
            list(bw.Loader(slow, 4, processes=count))


def test_a_loader_shows_its_data_arguments_and_batches():
    loader = bw.Loader(numbers(5), 2, shuffle=True, stages=[S.PerSample(more_draws)], processes=2)
    assert repr(loader) == (
        f"Loader({loader.dataset!r}, batch_size=2, shuffle=True, stages=[PerSample(more_draws)], processes=2) "
        f"-> {loader.plan.schema}"
    )


def test_an_interrupted_peek_leaves_no_answer_for_the_next_loop(tmp_path):
    def interrupting(row):
        if get_worker_info() and not (tmp_path / "done").exists():
            (tmp_path / "done").touch()
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(0.2)
        return {"row": row}

    loader = bw.Loader(Made(16, interrupting), 2, processes=1, persistent_workers=True)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            loader.peek()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert flat(rows_of(loader)) == list(range(16))
