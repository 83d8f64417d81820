import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from tensordict import NonTensorStack

import batchwire as bw
from batchwire.integrations.lightning import ExactResume, precision_plugin
from tests.distributed.frameworks import interleaved, launched, linear, points
from tests.helpers import flat, rows_of


def data():
    return points(23).set("name", NonTensorStack(*map(str, range(23))))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = linear(), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch["row"].tolist()))
        loss = torch.nn.functional.cross_entropy(self.layer(batch["x"]), batch["label"])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        assert batch.batch_size == batch["row"].shape
        self.log("seen", float(len(batch)), reduce_fx="sum", sync_dist=True)
        self.log("mean", batch["row"].double().mean(), sync_dist=True, batch_size=float(len(batch)))

    test_step = validation_step

    def predict_step(self, batch):
        return batch.set("logits", self.layer(batch["x"]))

    def predict_dataloader(self):
        return bw.Loader(data(), 4, True, drop_last=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"enable_checkpointing": "callbacks" in options, "max_epochs": 3, **quiet, **options}
    return lightning.Trainer(accelerator="cpu", devices=dist.get_world_size(), **options)


@launched()
def fit(options, checkpoint=None):
    model = Model()
    trainer(**options).fit(model, bw.Loader(data(), 4, shuffle=True), bw.Loader(data(), 4), ckpt_path=checkpoint)
    return model.seen, model.layer.weight.tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"limit_train_batches": 2}, {"use_distributed_sampler": False}, {"reload_dataloaders_every_n_epochs": 1}],
    ids=str,
)
def test_fit_shards_once_and_reshuffles(ranks, options):
    results, alone = ranks.run(2, fit, options), bw.Loader(points(23), 23, shuffle=True)
    for epoch in range(3):
        rows = interleaved([[rows for number, rows in seen if number == epoch] for seen, _ in results])
        assert rows == flat(rows_of(alone))[: 8 * options.get("limit_train_batches", 3)]


@launched()
def evaluate():
    loader = bw.Loader(data(), 4)
    return [run(Model(), loader, verbose=False)[0] for run in (trainer().validate, trainer().test)]


@pytest.mark.parametrize("world", [1, 2])
def test_validate_and_test_see_every_sample_once(ranks, world):
    assert ranks.run(world, evaluate) == [[{"seen": 23, "mean": pytest.approx(11)}] * 2] * world


@launched()
def predict(from_hook, precision):
    indices = []

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            indices.append(batch_indices)

    loader = None if from_hook else Model().predict_dataloader()
    options = {"plugins": precision_plugin(precision)} if precision.endswith("true") else {"precision": precision}
    batches = trainer(callbacks=[Writer()], enable_checkpointing=False, **options).predict(Model(), loader)
    assert indices == rows_of(batches)
    assert all(batch.batch_size == batch["row"].shape and batch["row"].dtype == torch.int64 for batch in batches)
    return rows_of(batches), batches[0]["logits"].dtype


@pytest.mark.parametrize(
    ("from_hook", "precision", "dtype"),
    [
        (False, "32-true", torch.float32),
        (True, "bf16-true", torch.bfloat16),
        (False, "bf16-mixed", torch.bfloat16),
        (False, "64-true", torch.float64),
    ],
)
def test_predict_gives_every_sample_once_with_its_index_at_any_precision(ranks, from_hook, precision, dtype):
    rows, dtypes = zip(*ranks.run(2, predict, from_hook, precision), strict=True)
    assert interleaved(rows) == flat(rows_of(bw.Loader(points(23), 23, shuffle=True)))
    assert dtypes == (dtype, dtype)


def saving(folder):
    by_step = ModelCheckpoint(folder, "step{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False)
    by_epoch = ModelCheckpoint(folder, "epoch{step}", save_top_k=-1, auto_insert_metric_name=False)
    return [by_step, by_epoch]


def steps_of(checkpoint):
    return int(checkpoint.stem.removeprefix("step").removeprefix("epoch"))


def fit_and_save(folder, options):
    return fit({**options, "callbacks": saving(folder)})


@pytest.mark.parametrize("options", [{}, {"limit_val_batches": 0}, {"limit_train_batches": 2}], ids=str)
def test_every_checkpoint_resumes_to_the_batches_and_weights_of_the_unbroken_run(ranks, tmp_path, options):
    unbroken = ranks.run(2, fit_and_save, tmp_path, options)
    checkpoints = sorted(tmp_path.iterdir())
    assert len(checkpoints) == len(unbroken[0][0]) + 3
    for path in checkpoints:
        resumed = ranks.run(2, fit, options, path)
        for (seen, weights), (all_seen, final) in zip(resumed, unbroken, strict=True):
            assert [rows for _, rows in seen] == [rows for _, rows in all_seen[steps_of(path) :]], path.name
            assert weights == final


@launched()
def fit_with_callback(batch_size, peek=False, checkpoint=None, folder=None, options=None):
    model, loader, callbacks = Model(), bw.Loader(data(), batch_size, shuffle=True), [ExactResume()]
    if peek:
        next(iter(loader))
    if folder:
        callbacks += saving(folder)
    fitter = trainer(callbacks=callbacks, enable_checkpointing=bool(folder), max_epochs=2, **(options or {}))
    fitter.fit(model, loader, bw.Loader(data(), 4), ckpt_path=checkpoint)
    return [rows for _, rows in model.seen]


@pytest.mark.parametrize(("world", "batch_size"), [(1, 8), (1, 3), (2, 8), (2, 2)])
def test_the_callback_resumes_every_checkpoint_at_any_size_with_no_sample_lost(ranks, tmp_path, world, batch_size):
    (unbroken,) = ranks.run(1, fit_with_callback, 8, True, None, tmp_path)
    for path in sorted(tmp_path.iterdir()):
        resumed = ranks.run(world, fit_with_callback, batch_size, False, path)
        assert interleaved(resumed) == flat(unbroken[steps_of(path) :]), path.name


def test_the_callback_resumes_limited_epochs(ranks, tmp_path):
    options = {"limit_train_batches": 2}
    (unbroken,) = ranks.run(1, fit_with_callback, 4, True, None, tmp_path, options)
    for path in sorted(tmp_path.iterdir()):
        assert ranks.run(1, fit_with_callback, 4, False, path, None, options) == [unbroken[steps_of(path) :]], path.name


@launched()
def resume_larger(checkpoint):
    with pytest.warns(UserWarning, match="ExactResume"):
        trainer().fit(Model(), bw.Loader(data(), 8, shuffle=True), ckpt_path=checkpoint)
    with pytest.raises(bw.PlanError, match="overfit_batches"):
        trainer(overfit_batches=1).fit(Model(), bw.Loader(data(), 8))


def test_what_a_stock_trainer_cannot_do_is_said(ranks, tmp_path):
    ranks.run(1, fit_and_save, tmp_path, {})
    ranks.run(1, resume_larger, tmp_path / "step2.ckpt")


@launched()
def fit_mixture(weights, callbacks=(), checkpoint=None):
    model, mixture = Model(), bw.mix([points(9), points(5)], weights, length=8)
    fitter = trainer(callbacks=list(callbacks), enable_checkpointing=not checkpoint, max_epochs=2)
    fitter.fit(model, bw.Loader(mixture, 4, shuffle=True, num_workers=0), ckpt_path=checkpoint)
    return model.seen


def resume_mixture(folder):
    unbroken, at_the_end = fit_mixture((3, 1), saving(folder)), folder / "epoch2.ckpt"
    assert fit_mixture((3, 1), (), at_the_end) == unbroken[2:]
    with pytest.raises(bw.MismatchError, match=r"repeat or skip rows.*ExactResume"):
        fit_mixture((1, 3), (), at_the_end)
    assert len(fit_mixture((1, 3), [ExactResume()], at_the_end)) == 2
    assert len(fit_mixture((1, 3), (), folder / "step1.ckpt")) == 3


def test_a_stock_trainer_is_refused_only_where_it_would_lose_a_mixtures_progress(ranks, tmp_path):
    ranks.run(1, resume_mixture, tmp_path)
