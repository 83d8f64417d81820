import itertools
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import batchwire as bw
from batchwire import cores
from tests.distributed.spmd import on_ranks
from tests.helpers import flat, numbers, rows_of


def make(size=40, **options):
    return bw.Loader(numbers(size), **{"batch_size": 2, "shuffle": True, **options})


@on_ranks(4)
def test_a_mesh_dimension_or_a_group_shards_within_itself(rank, world_size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    assert rows_of(make(shard=mesh["dp"])) == rows_of(make(shard=(rank // 2, 2)))
    assert rows_of(make(shard=mesh.get_group("tp"))) == rows_of(make(shard=(rank % 2, 2)))
    with pytest.raises(bw.PlanError, match=r'mesh\["dp"\]'):
        make(shard=mesh)


@on_ranks(2)
def test_ranks_share_the_cores_where_no_launcher_says_how_many_there_are(rank, world_size):
    with (
        mock.patch("os.sched_getaffinity", return_value=set(range(16))),
        mock.patch.object(cores, "_quota", return_value=64),
    ):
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
