"""`PadSequences`, against `torch.nn.utils.rnn.pad_sequence` and a real transformers model."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import batchwire as bw
from batchwire import stages as S
from tests.tokens import numbered_corpus

LENGTHS = [5, 2, 9, 0, 3]


def ragged(*samples, **fields):
    return bw.open(list(samples), fields={key: bw.fields.Ragged() for key in samples[0]} | fields)


def whole(data, *stages, **options):
    return bw.Loader(data, len(data), stages=stages, **options).peek()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("multiple", [1, 4])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.int64, torch.bfloat16, torch.bool, torch.complex64])
@pytest.mark.parametrize("item", [(), (3,)])
def test_the_padding_is_that_of_pad_sequence(side, multiple, dtype, item):
    rows = [torch.randint(0, 99, (n, *item), generator=torch.Generator().manual_seed(n)) for n in LENGTHS]
    batch = whole(ragged(*({"x": row.to(dtype)} for row in rows)), S.PadSequences(1, side, multiple, lengths=True))
    longest = torch.zeros(9 if multiple == 1 else 12, *item, dtype=torch.int64)
    expected = pad_sequence([*rows, longest], True, 1, side)[:-1].to(dtype)
    assert (batch["x"].dtype, batch["x"].tolist()) == (dtype, expected.tolist())
    mask = pad_sequence([torch.ones(len(row), dtype=torch.int64) for row in (*rows, longest)], True, 0, side)[:-1]
    assert torch.equal(batch["attention_mask"], mask)
    assert batch["x_length"].tolist() == LENGTHS


def test_one_value_is_for_the_tokens_and_other_keys_get_what_suits_them():
    keys = ["labels", "input_ids", "attention_mask", "weights"]
    data = ragged({key: [1, 0] for key in keys}, {key: [1] for key in keys}, weights=bw.fields.Ragged(pad_value=-1))
    loader = bw.Loader(data, 2, stages=[S.PadSequences(7)])
    batch = loader.peek()
    assert [(key, leaf[1, 1].item()) for key, leaf in batch.items()] == list(zip(keys, [-100, 7, 0, -1], strict=True))
    assert batch["attention_mask"][0].tolist() == [1, 0]
    assert len(loader.plan.schema) == 4
    assert whole(data, S.PadSequences({"labels": 3}))["labels"][1].tolist() == [1, 3]


def test_two_stages_pad_prompts_on_the_left_and_responses_on_the_right():
    data = ragged({"prompt": [1, 2], "response": [3]}, {"prompt": [4], "response": [5, 6]})
    prompts = S.PadSequences(9, "left", keys="prompt", mask="prompt_mask")
    batch = whole(data, prompts, S.PadSequences(9, keys="response", mask={"response_mask": "response"}))
    assert {key: leaf.tolist() for key, leaf in batch.items()} == {
        "prompt": [[1, 2], [9, 4]],
        "response": [[3, 9], [5, 6]],
        "prompt_mask": [[1, 1], [0, 1]],
        "response_mask": [[1, 0], [1, 1]],
    }


def test_empty_rows_and_no_rows_are_padded():
    assert whole(numbered_corpus([0, 0, 1]).select([0, 1]), S.PadSequences(multiple=8))["input_ids"].shape == (2, 0)
    with pytest.warns(UserWarning, match="size 0"):
        (batch,) = bw.Loader(numbered_corpus([3]), 2, shard=(1, 2), stages=[S.PadSequences(side="left")])
    assert batch["attention_mask"].shape == (0, 0)


def test_it_runs_on_a_device_whose_values_cannot_be_read():
    batch = whole(numbered_corpus(LENGTHS), S.PadSequences(1, "left", 8), device="meta")
    assert (batch["attention_mask"].shape, batch["attention_mask"].device.type) == ((5, 16), "meta")


def test_the_loaders_dtype_comes_before_the_padding():
    data = ragged(*({"input_ids": np.ones(n, np.uint16), "labels": np.ones(n, np.uint16)} for n in (1, 2)))
    with pytest.raises(bw.PlanError, match=r'"labels" is uint16, which cannot hold the padding -100\. Give .* dtype='):
        whole(data, S.PadSequences())
    assert whole(data, S.PadSequences(), dtype={"labels": torch.int64})["labels"].tolist() == [[1, -100], [1, 1]]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda: [S.PadSequences(side="up")], 'side must be "right" or "left"'),
        (lambda: [S.PadSequences(multiple=0)], "multiple must be an integer of at least 1"),
        (lambda: [S.PadSequences("<pad>")], "value must be a number"),
        (lambda: [S.PadSequences({"input_ids": None})], "value must be a number"),
        (lambda: [S.PadSequences(0.5)], "cannot hold the padding 0.5"),
        (lambda: [S.PadSequences(mask=True)], "mask must be a key"),
        (lambda: [S.PadSequences({"tokens": 1})], 'value= names "tokens", but the keys that it pads are "input_ids"'),
        (lambda: [S.PadSequences(mask={"mask": "row"})], 'mask= names "row"'),
        (lambda: [S.PadSequences(mask="row")], '"row" is in the batch already'),
        (lambda: [S.PadSequences(keys="row")], '"row" is int64 .*, not a ragged sequence'),
        (lambda: [S.PadSequences(), S.PadSequences()], "padded by an earlier stage"),
        (lambda: [S.PerBatch(lambda batch: batch), S.PadSequences()], "Move it before PerBatch"),
        (lambda: [S.RandomApply(S.PadSequences())], "RandomApply"),
    ],
)
def test_bad_padding_is_refused_by_name(stages, message):
    with pytest.raises(bw.PlanError, match=message):
        whole(numbered_corpus(LENGTHS), *stages())


def test_a_mask_beside_position_ids_must_be_asked_for():
    data = ragged({"input_ids": [1, 2], "position_ids": [0, 0]})
    with pytest.raises(bw.PlanError, match="would attend to each other"):
        whole(data, S.PadSequences())
    assert "attention_mask" not in whole(data, S.PadSequences(mask=None))
    assert "attention_mask" in whole(data, S.PadSequences(mask={"attention_mask": "input_ids"}))


@pytest.fixture(scope="module")
def model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, pad_token_id=63, eos_token_id=None, initializer_range=0.5, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config).double().eval()


PROMPTS = [torch.arange(n) * 7 % 60 + n for n in (3, 2, 4)] + [torch.arange(9)]


def test_a_models_loss_on_a_batch_is_that_of_its_rows_one_by_one(model):
    batch = whole(ragged(*({"input_ids": row, "labels": row} for row in PROMPTS)), S.PadSequences(63, multiple=8))
    losses = [model(input_ids=row[None], labels=row[None]).loss * (len(row) - 1) for row in PROMPTS]
    torch.testing.assert_close(model(**batch).loss, sum(losses) / sum(len(row) - 1 for row in PROMPTS))


def test_a_model_generates_from_a_batch_what_it_does_from_each_prompt(model):
    batch = whole(ragged(*({"input_ids": row} for row in PROMPTS)), S.PadSequences(63, "left", 8))
    alone = [model.generate(row[None], max_new_tokens=5, do_sample=False)[0, -5:].tolist() for row in PROMPTS]
    assert model.generate(**batch, max_new_tokens=5, do_sample=False)[:, -5:].tolist() == alone
    assert len(set(map(tuple, alone))) == len(PROMPTS)
