import itertools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import batchwire as bw
from batchwire.loading import agreement
from tests.distributed.spmd import on_ranks
from tests.helpers import flat, numbers, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:.*have not begun")


def make(size=40, **options):
    return bw.Loader(numbers(size), **{"batch_size": 2, "shuffle": True, **options})


def twin(epoch):
    loader = make(shard=(dist.get_rank(), dist.get_world_size()))
    loader.set_epoch(epoch)
    return rows_of(loader)


def impatient(patience=0.5, stall=1.0):
    return mock.patch.multiple(agreement, PATIENCE=patience, STALL=stall)


@on_ranks(4)
def test_a_mesh_dimension_or_a_group_shards_within_itself(rank, world_size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    assert rows_of(make(shard=mesh["dp"])) == rows_of(make(shard=(rank // 2, 2)))
    assert rows_of(make(shard=mesh.get_group("tp"))) == rows_of(make(shard=(rank % 2, 2)))
    with pytest.raises(bw.PlanError, match=r'mesh\["dp"\]'):
        make(shard=mesh)


@on_ranks(2, 3)
def test_ranks_that_differ_all_get_an_error_that_names_the_difference(rank, world_size):
    odd = rank == 1
    at_other_epoch, resumed, started = make(), make(), make(shard=None)
    at_other_epoch.set_epoch(odd)
    next(iter(started))
    if odd:
        resumed.load_state_dict(started.state_dict())
    cases = {
        "seed": make(seed=int(odd)),
        "dataset": make(40 + odd),
        "order": make(shuffle=odd),
        "batch size": make(batch_size=2 + odd),
        "epoch": at_other_epoch,
        "position": resumed,
    }
    for name, loader in cases.items():
        with pytest.raises(bw.MismatchError, match=rf"the {name} is .* on rank \d but .*peek\(\).*shard=None"):
            next(iter(loader))
    assert rows_of(make()) == twin(0)


@on_ranks(2)
def test_a_loop_on_one_rank_is_noticed_by_both_during_training(rank, world_size):
    loader = make()
    make(shard=None).peek()  # Kernels are then ready, whatever the cache holds.
    dist.barrier()
    if rank == 0:
        next(iter(loader))
    with impatient(2.0), pytest.raises(bw.MismatchError, match=r"rank 0 has moved on.*loader\.peek\(\)"):  # noqa: PT012
        for _ in loader:
            dist.all_reduce(torch.ones(1))


@on_ranks(2)
def test_a_loop_on_one_rank_does_not_hang_while_the_other_waits_elsewhere(rank, world_size):
    loader = make()
    with impatient():
        if rank == 0:
            next(iter(loader))
        dist.barrier()
        with pytest.raises(bw.MismatchError, match=r"loader\.peek\(\)"):
            rows_of(loader), rows_of(loader)


@on_ranks(2)
def test_whole_epochs_on_one_rank_warn_and_then_raise(rank, world_size):
    loader = make()
    with impatient():
        if rank == 0:
            with pytest.warns(UserWarning, match="other ranks have not begun.*shard=None"):
                list(loader)
            with pytest.raises(bw.MismatchError, match="have not read the one before"):
                list(loader)
        dist.barrier()
        with pytest.raises(bw.MismatchError):
            list(loader)


@on_ranks(2)
def test_peek_and_unsharded_loaders_on_one_rank_are_fine(rank, world_size):
    loader = make()
    if rank == 0:
        assert rows_of([loader.peek()]) == twin(0)[:1]
        assert len(list(make(shard=None))) == 20
    assert [rows_of(loader), rows_of(loader)] == [twin(0), twin(1)]


@on_ranks(2)
def test_set_epoch_on_every_rank_mends_a_loop_on_one(rank, world_size):
    loader = make()
    if rank == 0:
        next(iter(loader))
    for epoch in range(2):
        loader.set_epoch(epoch)
        assert rows_of(loader) == twin(epoch)
    assert rows_of(loader) == twin(2)


@on_ranks(2, 3)
def test_ranks_that_break_alike_or_repeat_an_epoch_raise_no_alarm(rank, world_size):
    loader = make()
    for epoch, steps in enumerate([1, 3, None, 1, None, None]):
        assert rows_of(itertools.islice(loader, steps)) == twin(epoch)[:steps]
    loader.set_epoch(5)
    next(iter(loader))
    assert rows_of(loader) == twin(6)


@on_ranks(2)
def test_a_rank_that_is_only_slow_raises_no_alarm(rank, world_size):
    loader = make()
    with impatient(0.1, 1.5):
        for _ in loader:
            time.sleep(0.3 * rank)
        assert rows_of(loader) == twin(1)


@on_ranks(2)
def test_the_cores_are_shared_among_the_ranks(rank, world_size):
    with mock.patch("os.cpu_count", return_value=16), mock.patch("batchwire.threads.usable_cores", return_value=16):
        assert make().num_workers == 8


@on_ranks(3)
def test_a_quasi_epoch_begun_by_three_ranks_is_finished_by_two(rank, world_size):
    def loader(**options):
        return make(100, shuffle="quasi", window_bytes=200, **options)

    first, pair, seen = loader(), dist.new_group([0, 1]), [None] * world_size
    rows = rows_of(itertools.islice(first, 5))
    if rank < 2:
        second = loader(batch_size=3, shard=pair)
        second.load_state_dict(first.state_dict())
        rows += rows_of(second)
    dist.all_gather_object(seen, flat(rows))
    assert sorted(flat(seen)) == list(range(100))
    with pytest.raises(bw.MismatchError, match="the order is"):
        next(iter(make(100, shuffle="quasi", window_bytes=200 + 100 * rank)))
