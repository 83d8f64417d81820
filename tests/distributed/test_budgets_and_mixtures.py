"""A token budget, a mixture and both together, under each framework on two real ranks."""

import itertools

import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

import batchwire as bw
from batchwire import stages as S
from batchwire.integrations.lightning import ExactResume
from tests.distributed.frameworks import accelerated, launched, linear, start
from tests.distributed.spmd import on_ranks
from tests.distributed.test_trainer import trainer
from tests.distributed.test_transformers import trainer_of, writer
from tests.helpers import flat, rows_of
from tests.tokens import numbered_corpus

FIRST, SECOND = range(17), range(17, 24)
KINDS = ["budget", "mixture", "both"]


def loader_of(kind, weights=(2, 1), **options):
    data = numbered_corpus([2 + row * 5 % 7 for row in range(24)])
    if kind != "budget":
        data = bw.mix([data.select(FIRST), data.select(SECOND)], weights)
    sizes = {"batch_size": 3} if kind == "mixture" else {"max_tokens": 16}
    return bw.Loader(data, **{"shuffle": True, "stages": [S.PadSequences()], "num_workers": 0, **sizes, **options})


def expected(kind, epochs):
    """This rank's batches, from a loader that no framework has touched."""
    loader = loader_of(kind, shard=(dist.get_rank(), dist.get_world_size()))
    return flat(rows_of(loader) for _ in range(epochs))


def assert_whole_passes(by_rank):
    counts = np.zeros(24, int)
    for step in zip(*by_rank, strict=True):
        np.add.at(counts, flat(step), 1)
        assert np.ptp(counts[FIRST]) <= 1
        assert np.ptp(counts[SECOND]) <= 1
    assert counts.min() >= 2


@launched()
def under_fabric(kind):
    def prepared():
        return start(lightning.Fabric).setup_dataloaders(loader_of(kind))

    before, after = prepared(), prepared()
    rows = rows_of(before) + rows_of(itertools.islice(before, 2))
    after.load_state_dict(before.state_dict())
    assert rows + rows_of(after) + rows_of(after) == expected(kind, 3)


def under_accelerate(kind, folder):
    with accelerated() as accelerator:
        _, loader = accelerator.prepare(linear(), loader_of(kind))
        rows = rows_of(loader) + rows_of(itertools.islice(loader, 2))
        accelerator.save_state(folder)
        dist.barrier()
    with accelerated() as accelerator:
        _, loader = accelerator.prepare(linear(), loader_of(kind))
        accelerator.load_state(folder)
        assert rows + rows_of(loader) + rows_of(loader) == expected(kind, 3)


@pytest.mark.parametrize("kind", KINDS)
def test_fabric_and_accelerate_give_and_resume_the_loaders_own_batches(ranks, tmp_path, kind):
    ranks.run(2, under_fabric, kind)
    ranks.run(2, under_accelerate, kind, str(tmp_path))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = linear(), []

    def training_step(self, batch):
        self.seen.append(batch["row"].tolist())
        return self.layer(batch["input_ids"][:, :2].float()).mean()

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@launched()
def fit(kind, folder, step=None, weights=(2, 1)):
    model = Model()
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False)
    fitter = trainer(callbacks=[ExactResume(), *([] if step else [saving])], enable_checkpointing=not step)
    fitter.fit(model, loader_of(kind, weights), ckpt_path=step and f"{folder}/{step}.ckpt")
    if not step:
        assert model.seen == expected(kind, 3)
        assert rows_of(trainer().predict(model, loader_of(kind))) == expected(kind, 1)
    return model.seen


@pytest.mark.parametrize("kind", KINDS)
def test_lightnings_trainer_fits_predicts_and_resumes_also_at_another_size_and_under_new_weights(ranks, tmp_path, kind):
    unbroken = ranks.run(2, fit, kind, tmp_path)
    step = len(unbroken[0]) // 3 + 2
    assert ranks.run(2, fit, kind, tmp_path, step) == [seen[step:] for seen in unbroken]
    (alone,) = ranks.run(1, fit, kind, tmp_path, step, (1, 1))
    before = [flat(batches) for batches in zip(*unbroken, strict=True)][:step]
    assert_whole_passes([before + alone])
    assert kind != "budget" or len(flat(before + alone)) == 3 * 24


def train(kind, folder, step=None, weights=(2, 1)):
    seen = []

    def note(batch):
        seen.append(batch["row"].tolist())
        return batch.update({"input_ids": batch["input_ids"] % 32, "labels": batch["input_ids"] % 32})

    loader = loader_of(kind, weights, stages=[S.PadSequences(), S.PerBatch(note)])
    settings = {"max_steps": 22, "save_strategy": "no" if step else "steps", "save_steps": 7}
    with trainer_of(folder, writer(), loader, settings) as fitter:
        fitter.train(step and f"{folder}/checkpoint-{step}")
    assert step or seen == expected(kind, 8)[:22]
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_the_transformers_trainer_resumes_also_under_new_weights(ranks, tmp_path, kind):
    unbroken = ranks.run(2, train, kind, str(tmp_path))
    assert ranks.run(2, train, kind, str(tmp_path), 7) == [seen[7:] for seen in unbroken]
    for weights in [(1, 1), (5, 2)] if kind != "budget" else []:
        resumed = ranks.run(2, train, kind, str(tmp_path), 7, weights)
        assert len(resumed[0]) == 15
        assert_whole_passes([seen[:7] + rest for seen, rest in zip(unbroken, resumed, strict=True)])


def test_the_transformers_trainer_refuses_lengths_of_keys_that_are_padded_on_the_left(tmp_path):
    loader = loader_of("budget", stages=[S.PadSequences(side="left", lengths=True)])
    with trainer_of(tmp_path, writer(), loader) as fitter, pytest.raises(bw.PlanError, match="lengths= off"):
        fitter.train()


@on_ranks(2)
def test_ranks_with_other_weights_or_budgets_are_found(rank, world_size):
    with pytest.raises(bw.MismatchError, match="weights"):
        list(loader_of("mixture", (2, 1 + rank / 1000)))
    with pytest.raises(bw.MismatchError, match="up to 17 tokens"):
        list(loader_of("budget", max_tokens=16 + rank))
