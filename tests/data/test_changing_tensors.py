"""Whatever the caller does to the tensors that a loader reads, it gives right rows or an error, and never crashes."""

import gc
import pickle
import threading
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire import stages as S
from batchwire.data.sources.anchors import CAN_ANCHOR
from tests.helpers import flat, rows_of

needs_anchors = pytest.mark.skipif(not CAN_ANCHOR, reason="this torch cannot hand memory to another storage")


def grid(start=0):
    return torch.arange(start, start + 64.0).view(4, 4, 4).clone()


def opened(leaf, batch_size=4, **options):
    return bw.Loader(TensorDict({"x": leaf}, [len(leaf)]), batch_size, **options)


def give_data(leaf, other):
    leaf.data = other


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.transpose_(1, 2), "layout"),
        (lambda x: give_data(x, grid(100).permute(2, 1, 0)), "layout"),
        (lambda x: give_data(x, torch.zeros(4, 1, 1).expand(4, 4, 4)), "layout"),
        (lambda x: x.as_strided_((4, 4, 4), (4, 2, 1)), "layout"),
        (lambda x: x.resize_(2, 4, 4), "shape"),
        (lambda x: x.resize_(400, 4, 4), "shape"),
        (lambda x: x.set_(), "shape"),
        (lambda x: give_data(x, grid().int()), "dtype"),
        (lambda x: x.untyped_storage().resize_(0), "lost its values"),
        (lambda x: x.untyped_storage().resize_(255), "lost its values"),
    ],
)
def test_a_leaf_that_can_no_longer_be_read_in_place_is_refused_by_key(change, message):
    leaf = grid()
    loader = opened(leaf)
    change(leaf)
    for read in (loader.peek, lambda: list(loader), lambda: loader.dataset[3]):
        with pytest.raises(bw.SchemaError, match=f'"x" .*{message}'):
            read()


def test_opening_again_gives_the_rows_of_a_leaf_with_a_new_layout():
    leaf = grid()
    loader = opened(leaf)
    leaf.transpose_(1, 2)
    with pytest.raises(bw.SchemaError, match="Open it again"):
        loader.peek()
    assert torch.equal(opened(leaf).peek()["x"], leaf)


def test_a_leaf_that_turns_into_a_lazy_conjugate_is_refused():
    leaf = torch.full((4, 2), 1 + 2j)
    loader = opened(leaf)
    leaf.data = leaf.conj()
    with pytest.raises(bw.SchemaError, match=r'"x" .*layout'):
        loader.peek()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: give_data(x, grid(100)),
        lambda x: x.set_(torch.arange(128.0).view(8, 4, 4)[1::2]),
        lambda x: x.untyped_storage().resize_(1 << 20),
        lambda x: x.share_memory_().add_(1),
    ],
)
def test_a_leaf_that_moves_between_loops_is_followed(change):
    leaf = grid()
    loader = opened(leaf)
    list(loader)
    change(leaf)
    assert torch.equal(next(iter(loader))["x"], leaf)


def test_a_tensor_whose_storage_was_freed_is_refused_wherever_it_comes_from():
    freed = grid()
    freed.untyped_storage().resize_(0)
    sound = {"x": grid()}
    for read in (
        lambda: opened(freed),
        lambda: bw.Loader([sound, {"x": freed}], 2).peek(),
        lambda: bw.Loader([sound], stages=[S.PerSample(lambda sample, rng: {"x": freed})]),
    ):
        with pytest.raises(bw.SchemaError, match=r'"x".* dense tensor'):
            read()


@needs_anchors
@pytest.mark.parametrize(
    "move",
    [TensorDict.share_memory_, TensorDict.memmap_, lambda td: ForkingPickler.loads(ForkingPickler.dumps(td))],
    ids=["shared", "mapped", "sent"],
)
def test_memory_that_a_worker_is_reading_outlives_a_move(move):
    values = np.arange(64 * 8).reshape(64, 8).copy()
    memory, data = weakref.ref(values), TensorDict({"x": torch.from_numpy(values)}, [64])
    del values
    reading, moved = threading.Event(), threading.Event()

    def pause(sample, rng):
        if sample["x"][0] == 32 * 8:  # The addresses of the rows after this one are taken already.
            reading.set()
            moved.wait(60)
        return sample

    loop = iter(bw.Loader(data, 32, stages=[S.PerSample(pause)], num_workers=2))
    batches = [next(loop)]
    assert reading.wait(60)
    move(data)
    alive = memory() is not None
    moved.set()
    batches += loop
    assert alive
    assert flat(flat(rows_of(batches, "x"))) == list(range(64 * 8))
    assert data["x"].flatten().tolist() == list(range(64 * 8))


@needs_anchors
def test_a_leaf_that_is_shared_during_a_loop_stays_shared_and_its_old_memory_goes():
    values = np.zeros((64, 8))
    memory, leaf = weakref.ref(values), torch.from_numpy(values)
    del values
    loader = opened(leaf, 1, num_workers=0)
    for step, batch in enumerate(loader):  # noqa: B007
        if step == 0:
            leaf.share_memory_().fill_(1)
    gc.collect()
    assert (leaf.is_shared(), memory(), batch["x"].sum()) == (True, None, 8)


@needs_anchors
def test_a_storage_cannot_be_freed_until_the_last_loop_over_it_ends():
    leaf = grid()
    view, address = leaf[:, 0], leaf.data_ptr()
    first, second = iter(opened(leaf, 1)), iter(opened(view, 1))
    for loop in (first, second):
        next(loop)
    first.close()
    with pytest.raises(RuntimeError, match="not resizable"):
        leaf.untyped_storage().resize_(0)
    assert [batch["x"].tolist() for batch in second] == grid()[1:, :1].tolist()
    assert leaf.data_ptr() == address
    assert torch.equal(leaf.resize_(1000, 4, 4)[:4], grid())


def test_a_loop_leaves_tensors_as_they_were():
    values, shared = np.zeros((64, 2)), torch.zeros(64).share_memory_()
    data = TensorDict({"numpy": torch.from_numpy(values), "shared": shared, "plain": torch.zeros(64)}, [64])
    loader = bw.Loader(data, 1, num_workers=0)
    loop = iter(loader)
    next(loop)
    data["numpy"].fill_(1)
    assert (values.sum(), shared.is_shared(), data["plain"].is_shared()) == (128, True, False)
    assert pickle.loads(pickle.dumps(loader)).dataset[0]["numpy"].tolist() == [1, 1]
    assert list(loop)[-1]["numpy"].tolist() == [[1, 1]]
    assert [leaf.untyped_storage().resizable() for leaf in (data["numpy"], data["plain"])] == [False, True]


def test_a_new_storage_during_a_loop_is_refused_and_serves_the_next():
    leaf = torch.zeros(64, 2)
    loader = opened(leaf, 1, num_workers=0)
    loop = iter(loader)
    next(loop)
    leaf.data = torch.ones(64, 2)
    with pytest.raises(bw.SchemaError, match=r'"x" .*between loops'):
        list(loop)
    assert all(batch["x"].all() for batch in loader)


def test_a_buffer_that_the_users_code_returns_again_and_again_is_copied_each_time():
    class Reusing:
        buffer = np.zeros(3)

        def __len__(self):
            return 8

        def __getitem__(self, row):
            self.buffer.resize(1000, refcheck=False)
            self.buffer.resize(3, refcheck=False)
            self.buffer[:] = row
            return {"x": self.buffer}

    out = torch.zeros(3, dtype=torch.float64)
    stages = [S.PerSample(lambda sample, rng: {"x": out.set_(sample["x"] * 2)})]
    assert bw.Loader(Reusing(), 8, stages=stages).peek()["x"][:, 0].tolist() == list(range(0, 16, 2))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_indices_and_weights_are_those_that_the_loader_was_made_with(kind):
    indices, weights = kind([3, 1, 2]), kind([0.0, 1.0, 0.0])
    loader = opened(torch.arange(4), indices=indices, weights=weights)
    indices[:], weights[:] = 10**9, 1
    assert rows_of(loader, "x") == [[1, 1, 1]]
