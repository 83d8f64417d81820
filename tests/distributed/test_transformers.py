"""transformers' real `Trainer` on a loader, with tiny models that are made here."""

import contextlib
import copy
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState

import batchwire as bw
from batchwire.integrations.transformers import Trainer
from tests.distributed.frameworks import launched
from tests.released.pins import pinned_file

PAD = 3
SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def classifier():
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, pad_token_id=PAD, initializer_range=0.5)
    return transformers.BertForSequenceClassification(config)


def writer():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=0.5))


def sentences(count):
    rng = np.random.default_rng(0)
    return [rng.integers(4, 32, 2 + row % 5) for row in range(count)]


def labelled(count):
    samples = [{"input_ids": ids, "label": int(ids[0] % 2), "note": "unused"} for ids in sentences(count)]
    return bw.open(samples, fields={"input_ids": bw.fields.Ragged()})


def documents(count):
    samples = [{"input_ids": ids, "labels": ids} for ids in sentences(count)]
    return bw.open(samples, fields=dict.fromkeys(samples[0], bw.fields.Ragged()))


@contextlib.contextmanager
def trainer_of(folder, model, loader=None, settings=(), **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    with launched() if dist.is_initialized() else contextlib.nullcontext():
        try:
            arguments = transformers.TrainingArguments(str(folder), **{**quiet, **dict(settings)})
            yield Trainer(model, arguments, train_dataset=loader, **options)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def trained(folder, checkpoint=None, batch_size=2, **settings):
    settings = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "learning_rate": 0.01, **settings}
    settings |= {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    loader = bw.Loader(labelled(19), batch_size, shuffle=True)
    with trainer_of(folder, classifier(), loader, settings, eval_dataset=bw.Loader(labelled(3), 2)) as trainer:
        trainer.train(checkpoint and f"{folder}/checkpoint-{checkpoint}")
        return weights(trainer.model)


def resume_at(folder, steps):
    unbroken = trained(folder)
    assert not torch.equal(unbroken, weights(classifier()))
    for step in steps:
        if dist.is_initialized():
            dist.barrier()
        assert torch.equal(trained(folder, step), unbroken), step


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    resume_at(tmp_path, steps=(5, 7))  # An epoch has five steps.


def test_a_resumed_run_on_two_ranks_ends_with_the_weights_of_an_unbroken_one(ranks, tmp_path):
    ranks.run(2, resume_at, str(tmp_path), (3, 4))  # An epoch has three steps.


def test_a_checkpoint_with_the_loader_state_of_version_1_resumes_and_a_newer_one_is_refused(tmp_path):
    unbroken, file = trained(tmp_path, max_steps=3), tmp_path / "checkpoint-2" / "loader_state_0.pt"
    frozen = pinned_file("transformers-loader-state-1.pt", lambda path: shutil.copy(file, path))
    torch.save(torch.load(frozen) | {"version": 99}, file)
    with pytest.raises(bw.FormatError, match=r"version 99.*Upgrade"):
        trained(tmp_path, 2, max_steps=3)
    shutil.copy(frozen, file)
    assert torch.equal(trained(tmp_path, 2, max_steps=3), unbroken)


def test_a_resume_that_would_miscount_is_refused_and_the_fix_works(tmp_path):
    before = trained(tmp_path, max_steps=2)
    with pytest.raises(bw.MismatchError, match=r"batch size is 3, but 2 .*ignore_data_skip=True"):
        trained(tmp_path, 2, batch_size=3)
    (tmp_path / "checkpoint-2" / "loader_state_0.pt").unlink()
    with pytest.raises(bw.MismatchError, match="not saved with a Loader"):
        trained(tmp_path, 2)
    assert not torch.equal(trained(tmp_path, 2, batch_size=3, max_steps=4, ignore_data_skip=True), before)


def predict_seven(folder, batch_size):
    model, data = classifier().eval(), labelled(7)
    with torch.no_grad():
        alone = [model(row["input_ids"][None], labels=row["label"][None]) for row in data]
    with trainer_of(folder, model) as trainer:
        result = trainer.predict(bw.Loader(data, batch_size))
    torch.testing.assert_close(torch.from_numpy(result.predictions), torch.cat([one.logits for one in alone]))
    assert result.label_ids.tolist() == data["label"].tolist()
    assert result.metrics["test_loss"] == pytest.approx(np.mean([one.loss for one in alone]), rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_predict_on_uneven_ranks_gives_each_rows_own_result_in_order(ranks, tmp_path, batch_size):
    ranks.run(2, predict_seven, str(tmp_path), batch_size)


def test_predict_in_one_process_gives_each_rows_own_result_in_order(tmp_path):
    predict_seven(tmp_path, 4)


def step_on_three(folder):
    model = writer()
    expected = copy.deepcopy(model)
    rows = [torch.from_numpy(ids)[None] for ids in sentences(3)]
    tokens = sum(ids.shape[1] - 1 for ids in rows)
    sum(expected(ids, labels=ids).loss * (ids.shape[1] - 1) / tokens for ids in rows).backward()
    torch.optim.SGD(expected.parameters(), 1.0).step()
    steps = 2 if dist.is_initialized() else 1
    settings = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "gradient_accumulation_steps": steps}
    loader = bw.Loader(documents(3), 1 if dist.is_initialized() else 3)
    with trainer_of(folder, model, loader, {**settings, "max_steps": 1}) as trainer:
        trainer.train()
    torch.testing.assert_close(weights(model), weights(expected))


def test_padding_has_no_loss(tmp_path):
    step_on_three(tmp_path)


def test_a_rank_without_rows_adds_nothing_to_the_gradient(ranks, tmp_path):
    ranks.run(2, step_on_three, str(tmp_path))


def test_metrics_by_batch_hear_of_the_last_one(tmp_path):
    seen = []

    def count(prediction, compute_result):
        seen.append(len(prediction.label_ids))
        return {"rows": sum(seen)} if compute_result else None

    with trainer_of(tmp_path, classifier(), None, {"batch_eval_metrics": True}, compute_metrics=count) as trainer:
        assert trainer.evaluate({"held": bw.Loader(labelled(7), 3)})["eval_held_rows"] == 7


def test_other_datasets_are_treated_as_by_the_stock_trainer(tmp_path):
    samples = [{"input_ids": [5, 6 + row], "label": row % 2} for row in range(4)]
    with trainer_of(tmp_path, classifier(), samples, {"max_steps": 1}) as trainer:
        assert trainer.train().global_step == 1
        assert trainer.predict(samples).predictions.shape == (4, 2)


def test_what_would_silently_change_the_batches_is_refused(tmp_path):
    loader = bw.Loader(labelled(4), 2)
    for settings, options, message in [
        ({}, {"data_collator": list}, "PerBatch"),
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ({"eval_strategy": "epoch"}, {"eval_dataset": loader}, "second one"),
    ]:
        refusal = pytest.raises(bw.PlanError, match=message)
        with trainer_of(tmp_path, classifier(), loader, settings, **options) as trainer, refusal:
            trainer.train()
