import itertools
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate import Accelerator, skip_first_batches
from accelerate.utils import DataLoaderConfiguration

import batchwire as bw
from batchwire.integrations.accelerate import prepare
from tests.distributed.frameworks import accelerated, interleaved, linear, points
from tests.distributed.spmd import on_ranks
from tests.helpers import flat, lazy_device, rows_of


def broken_epoch(folder):
    with accelerated() as accelerator:
        assert accelerator.num_processes == 2
        _, loader = accelerator.prepare(linear(), bw.Loader(points(23), 4, shuffle=True))
        first = rows_of(loader)
        second = rows_of(itertools.islice(loader, 1))
        accelerator.save_state(folder)
        dist.barrier()
    with accelerated() as accelerator:
        _, loader = accelerator.prepare(linear(), bw.Loader(points(23), 4, shuffle=True))
        accelerator.load_state(folder)
        return first, second + rows_of(loader)


def test_prepare_shards_once_and_load_state_resumes(ranks, tmp_path):
    alone = bw.Loader(points(23), 23, shuffle=True)
    for epoch in zip(*ranks.run(2, broken_epoch, str(tmp_path)), strict=True):
        assert interleaved(epoch) == flat(rows_of(alone))


@on_ranks(2)
def test_the_helper_puts_batches_on_the_accelerators_device(rank, world_size):
    with accelerated() as accelerator, mock.patch.object(Accelerator, "device", lazy_device()):
        (batch,) = prepare(accelerator, bw.Loader(points(8), 4))
    assert (batch.batch_size, batch["row"].device.type, batch["row"].cpu()[0]) == ((4,), "lazy", 4 * rank)


@on_ranks(1)
def test_what_would_silently_change_the_batches_is_refused(rank, world_size):
    with pytest.raises(bw.PlanError, match="load_state_dict"):
        list(skip_first_batches(bw.Loader(points(8), 4, num_workers=0), 1))
    splitting = accelerated(dataloader_config=DataLoaderConfiguration(split_batches=True))
    with splitting as accelerator, pytest.raises(bw.PlanError, match="split_batches"):
        prepare(accelerator, bw.Loader(points(8)))
