import gc
import itertools
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire import stages as S
from batchwire.loading.runtime import chunking
from tests.helpers import MEAN, ROOT, STD, assert_same_batches, numbers, pack, python, rows_of, training_stages


def augmented(ds, batch_size, **options):
    return bw.Loader(ds, batch_size, shuffle=True, stages=training_stages(), indices=list(range(10)) * 10, **options)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("batchwire")]


@pytest.mark.parametrize("chunk_bytes", [1, 3 << 20, 1 << 30])
@pytest.mark.parametrize("workers", [0, 1, 4])
def test_batches_are_bit_identical_at_any_worker_count_and_chunk_size(tiled, monkeypatch, workers, chunk_bytes):
    expected = list(augmented(tiled, 16, num_workers=0))
    monkeypatch.setattr(chunking, "_CHUNK_BYTES", chunk_bytes)
    assert_same_batches(augmented(tiled, 16, num_workers=workers), expected)


@pytest.mark.parametrize("world", [2, 4])
def test_a_global_batch_is_bit_identical_at_any_number_of_shards(tiled, world):
    shards = [augmented(tiled, 16 // world, shard=(rank, world)) for rank in range(world)]
    assert_same_batches(map(torch.cat, zip(*shards, strict=True)), augmented(tiled, 16))


def test_draws_differ_by_epoch_seed_position_and_stage(lossless):
    def crops(epoch=0, seed=0):
        loader = bw.Loader(lossless, 8, stages=[S.RandomResizedCrop(8)], indices=[0] * 8, seed=seed)
        loader.set_epoch(epoch)
        return loader.peek()["image"]

    assert len(torch.cat([crops(), crops(epoch=1), crops(seed=1)]).unique(dim=0)) == 24
    twice = [S.CenterCrop(8), S.RandomHorizontalFlip(), S.RandomHorizontalFlip()]
    assert len(bw.Loader(lossless, 32, stages=twice, indices=[0] * 32).peek()["image"].unique(dim=0)) == 2


def test_a_batch_is_an_unlocked_tensordict_of_the_datasets_keys(tiled):
    loader = bw.Loader(tiled, 4, stages=[S.CenterCrop(16), S.Normalize(MEAN, STD)])
    assert isinstance(loader, torch.utils.data.DataLoader)
    batches = list(loader)
    assert [batch.batch_size for batch in batches] == [(4,), (4,), (2,)]
    image, label = batches[0].values()
    assert (image.shape, image.dtype, label.tolist()) == ((4, 3, 16, 16), torch.float32, [0, 1, 2, 3])
    assert (type(batches[0]), batches[0].is_locked, batches[0].device) == (
        TensorDict,
        False,
        torch.device("cpu"),
    )


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[3, 5:], lambda x: x.numpy()[2:], lambda x: x.detach().T])
def test_whatever_is_kept_of_a_batch_is_never_overwritten(keep):
    data = TensorDict({"x": torch.rand(400, 10_000)}, [400])
    loader = bw.Loader(data, 8, shuffle=True, return_index=True)
    kept = [(keep(batch["x"]), batch["index"]) for batch in itertools.islice(loader, 0, None, 5)]
    addresses = [batch["x"].zero_().data_ptr() for _ in range(3) for batch in loader]
    assert len(set(addresses)) < len(addresses) / 2, "memory was not reused, so this shows nothing"
    for part, rows in kept:
        assert (part == keep(data["x"][rows])).all()


def test_changing_a_batch_does_not_change_the_data(tmp_path):
    for ds in (numbers(4), pack(tmp_path, numbers(4))):
        loader = bw.Loader(ds, 4)
        loader.peek()["row"].zero_()
        assert rows_of(loader) == [[0, 1, 2, 3]]


class Faulty(S.RandomHorizontalFlip):
    def edit(self, viewports, rng_key, positions):
        if 57 in positions:
            raise ZeroDivisionError("boom")


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_a_stage_that_raises_in_a_worker_raises_in_the_loop_when_its_batch_is_due(lossless, workers):
    loader = bw.Loader(
        lossless, 10, stages=[S.CenterCrop(8), Faulty()], indices=list(range(10)) * 20, num_workers=workers
    )
    good = []
    with pytest.raises(bw.StageError, match=r'sample 7 .*"image".*Faulty.*ZeroDivisionError: boom') as caught:
        good.extend(loader)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert len(good) == 5
    assert not our_threads()


def test_a_stage_that_cannot_apply_to_one_sample_names_it(lossless):
    with pytest.raises(bw.StageError, match=r"sample 6 .*Cutout.*does not fit"):
        list(bw.Loader(lossless, 10, stages=[S.Cutout(2), S.CenterCrop(8)]))


def test_breaking_out_of_loops_leaves_no_thread(tiled):
    loader = augmented(tiled, 4, num_workers=3)
    for _ in range(50):
        for _ in loader:
            assert our_threads()
            break
    assert not our_threads()


def test_a_dropped_loader_is_freed_without_the_garbage_collector(tiled):
    gc.disable()
    try:
        loader = augmented(tiled, 4)
        next(iter(loader))
        reference = weakref.ref(loader)
        del loader
        assert reference() is None
    finally:
        gc.enable()


def test_two_loops_over_one_loader_are_two_epochs(tiled):
    loader, twin = augmented(tiled, 16), augmented(tiled, 16)
    firsts, seconds = zip(*zip(loader, loader, strict=True), strict=True)
    assert_same_batches([*firsts, *seconds], [*twin, *twin])


def test_a_pickled_loader_goes_on_where_it_was(tiled):
    loader = augmented(tiled, 16, memory_format=torch.channels_last).to(torch.bfloat16)
    list(loader)
    assert_same_batches(pickle.loads(pickle.dumps(loader)), loader)


def test_a_process_may_exit_or_fork_in_the_middle_of_a_loop():
    script = """
import os, torch, batchwire as bw
from tests.helpers import numbers
loader = bw.Loader(numbers(10_000), 10, num_workers=2)
loop = iter(loader)
next(loop)
if not os.fork():
    print(sum(len(batch) for batch in loader), flush=True)
    os._exit(0)
os.wait()
"""
    assert python("-c", script) == "10000\n"


def test_an_error_names_its_key_once():
    with pytest.raises(bw.SchemaError, match='sample 1, read "a": found float64'):
        list(bw.Loader([{"a": 1}, {"a": 1.5}], 2))


def test_a_loop_that_outlives_the_modules_ends_quietly(tmp_path):
    script = f"""
import contextlib, logging, os, batchwire as bw
from batchwire import threads
from batchwire.loading import engine
from batchwire.data.sources import anchors
from batchwire.native import pages
from tests.helpers import numbers, pack
logging.getLogger("batchwire.compiling").disabled = True
os.loop = iter(bw.Loader(pack({str(tmp_path)!r}, numbers(10_000)), 10, "quasi", num_workers=2))
os.other = iter(bw.Loader(numbers(10_000), 10, num_workers=2))
os.stream = iter(bw.Loader(lambda: ((row,) for row in range(10_000)), 10, processes=1, multiprocessing_context="fork"))
next(os.loop), next(os.other), next(os.stream)
os.modules = contextlib, engine, threads, pages, anchors
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stderr == ""


def test_a_loop_that_goes_on_in_an_exit_handler_fails_rather_than_ends_early():
    script = """
import atexit

@atexit.register
def afterwards():
    print(len(list(bw.Loader(numbers(100), 10, num_workers=2))))
    try:
        next(loop)
    except RuntimeError as error:
        print(error)

import batchwire as bw
from tests.helpers import numbers
loop = iter(bw.Loader(numbers(100), 10, num_workers=0))
next(loop)
"""
    assert python("-c", script).splitlines() == ["10", "the loop's threads have ended, since the process is exiting"]


@pytest.mark.parametrize("data", [numbers(1), bw.stream(lambda: iter([{"row": 0}]), sharded=False)])
def test_a_warning_points_at_the_users_loop(data):
    with pytest.warns(UserWarning, match="size 0") as caught:
        list(bw.Loader(data, 2, shard=(1, 2)))
    assert [warning.filename for warning in caught] == [__file__]
