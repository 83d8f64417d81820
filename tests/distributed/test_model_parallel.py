"""Ranks that hold parts of one replica of the model get the same rows."""

import pickle
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DistributedType
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import batchwire as bw
from batchwire.integrations.lightning import Fabric
from tests.distributed.frameworks import accelerated, launched, linear, start
from tests.distributed.spmd import on_ranks
from tests.helpers import flat, numbers, rows_of


def make(**options):
    return bw.Loader(numbers(24), 3, num_workers=0, **options)


def split_in_two():
    return ModelParallelStrategy(
        lambda model, mesh: model, data_parallel_size=dist.get_world_size() // 2, tensor_parallel_size=2
    )


def replicas_rows(**options):
    return rows_of(make(shard=(dist.get_rank() // 2, dist.get_world_size() // 2), **options))


@on_ranks(2, 4)
@launched()
def test_fabric_shards_over_the_strategys_data_parallel_ranks(rank, world_size):
    for kind in (Fabric, lightning.Fabric):
        fabric = start(kind, strategy=split_in_two())
        theirs = fabric.setup_dataloaders(DataLoader(range(24), 3))
        for options in ({}, {"use_distributed_sampler": False}):
            loader = fabric.setup_dataloaders(make(shuffle=True), **options)
            assert (loader.sampler.rank, len(loader)) == (theirs.sampler.rank, len(theirs))
            assert loader.state_dict()["global_batch"] == 3 * theirs.sampler.num_replicas
            assert rows_of(loader) == replicas_rows(shuffle=True)
    assert len(flat(rows_of(fabric.setup_dataloaders(make(shard=None))))) == 24
    with pytest.raises(bw.MismatchError, match="the seed is"):
        next(iter(fabric.setup_dataloaders(make(seed=rank % 2))))


@on_ranks(2)
@launched()
def test_the_strategy_bears_only_on_the_loader_that_it_was_given(rank, world_size):
    loader = make()
    start(lightning.Fabric, strategy=split_in_two()).setup_dataloaders(loader)
    assert (len(loader), len(make()), len(pickle.loads(pickle.dumps(loader)))) == (8, 4, 4)
    assert len(start(lightning.Fabric).setup_dataloaders(loader)) == 4


class Recording(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.seen = []

    def configure_model(self):
        self.layer = linear()

    def training_step(self, batch):
        self.seen.append(batch["row"].tolist())
        return self.layer.bias.sum()

    validation_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@on_ranks(2, 4)
@launched()
def test_trainer_shards_over_the_strategys_data_parallel_ranks(rank, world_size):
    for run, options in [("fit", {}), ("validate", {"use_distributed_sampler": False}), ("predict", {})]:
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(world_size // 2, 2)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=world_size, strategy=strategy, max_epochs=1, **quiet, **options
        )
        getattr(trainer, run)(model := Recording(), make())
        assert model.seen == replicas_rows(), run


@on_ranks(4)
def test_accelerate_shards_as_it_does_its_own_loaders(rank, world_size):
    for names in [("dp_shard", "tp"), ("dp_replicate", "cp"), ("dp_replicate", "dp_shard")]:
        with accelerated() as accelerator:
            # Accelerate builds its mesh only on accelerators.
            accelerator.state.device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
            theirs, ours = accelerator.prepare(DataLoader(range(24), 3), make())
            assert rows_of(ours) == [batch.tolist() for batch in theirs]
    with accelerated() as accelerator:
        accelerator.state.distributed_type = DistributedType.MEGATRON_LM
        with pytest.raises(bw.PlanError, match=r"Megatron-LM.*shard="):
            list(accelerator.prepare_data_loader(make()))
        assert rows_of(accelerator.prepare_data_loader(make(shard=(rank // 2, 2)))) == replicas_rows()


@on_ranks(2)
def test_a_trainer_on_one_device_among_several_ranks_is_told_that_it_gets_a_share(rank, world_size):
    def predicted(**options):
        trainer = lightning.Trainer(accelerator="cpu", devices=1, logger=False, enable_progress_bar=False)
        trainer.predict(model := Recording(), make(**options))
        return len(flat(model.seen))

    with pytest.warns(UserWarning, match="one device.*shard=None"):
        assert predicted() == 12
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*one device")
        assert (predicted(shard=None), predicted(shard=dist.group.WORLD)) == (24, 12)
