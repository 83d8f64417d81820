"""`Loader(max_tokens=)`."""

import itertools
import json
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwire as bw
from batchwire import stages as S
from tests.tokens import numbered_corpus


def ranks_of(data, world, state=None, **options):
    loaders = [bw.Loader(data, shard=(rank, world), num_workers=0, **options) for rank in range(world)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def rows_in(steps):
    return [[batch["row"].tolist() for batch in step] for step in steps]


def flat(steps):
    return [row for step in rows_in(steps) for batch in step for row in batch]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(0, 96), min_size=1, max_size=60),
    max_tokens=st.integers(96, 400),
    cap=st.none() | st.integers(1, 9),
    multiple=st.sampled_from([1, 8, 32]),
    shuffle=st.booleans(),
    legs=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 5)), min_size=1, max_size=3),
)
def test_every_sample_comes_once_within_the_budget_across_ranks_and_resumes(
    lengths, max_tokens, cap, multiple, shuffle, legs
):
    options = {"max_tokens": max_tokens, "batch_size": cap, "shuffle": shuffle}
    data, steps, state = numbered_corpus(lengths), [], None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for world, count in [*legs, (3, None)]:
            loaders = ranks_of(data, world, state, stages=[S.PadSequences(multiple=multiple)], **options)
            steps += itertools.islice(zip(*loaders, strict=True), count)
            state = loaders[0].state_dict()
            assert all(loader.state_dict() == state for loader in loaders)
            if state["epoch"]:
                break
    assert (sorted(flat(steps)) if shuffle else flat(steps)) == list(range(len(lengths)))
    for batch in itertools.chain(*steps):
        assert batch["input_ids"].numel() <= max_tokens
        assert len(batch) <= (cap or max_tokens)
        assert len(batch) or any("size 0" in str(warning.message) for warning in caught)
        assert batch["attention_mask"].sum(1).tolist() == [lengths[row] for row in batch["row"].tolist()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("world", [2, 3, 4, 7])
def test_no_rank_goes_without_rows_and_a_resume_from_any_step_gives_the_same_batches(world):
    data = numbered_corpus([60, 55, 50, 64, 40] * 5 + [20] * 15)  # Most batches have one row, so the last steps borrow.
    for seed in range(4):
        loaders, whole, states = ranks_of(data, world, max_tokens=64, shuffle=True, seed=seed), [], []
        for step in zip(*loaders, strict=True):
            whole.append(step)
            states.append(loaders[0].state_dict())
        assert len(whole) == len(loaders[0])
        assert min(map(len, itertools.chain(*whole))) > 0
        for done, state in enumerate(states[:-1], 1):
            resumed = ranks_of(data, world, state, max_tokens=64, shuffle=True, seed=seed)
            assert rows_in(zip(*resumed, strict=True)) == rows_in(whole[done:])


def test_batches_of_web_like_documents_have_under_5_percent_padding_and_change_each_epoch():
    lengths = np.random.default_rng(0).lognormal(5.77, 0.9, 40_000).astype(int).clip(1, 2048)
    assert 420 < lengths.mean() < 480
    loader = bw.Loader(numbered_corpus(lengths), max_tokens=16_384, shuffle=True, stages=[S.PadSequences(multiple=8)])
    epochs = [[(frozenset(b["row"].tolist()), b["input_ids"].numel()) for b in loader] for _ in range(2)]
    for epoch in epochs:
        padded = sum(tokens for _, tokens in epoch)
        assert len(epoch) == len(loader)
        assert lengths.sum() > 0.95 * padded
        assert padded > 0.95 * 16_384 * len(epoch)
    assert len({rows for rows, _ in epochs[0]} & {rows for rows, _ in epochs[1]}) < len(loader) / 100


def test_drop_last_leaves_out_only_a_step_that_lacks_a_batch_for_some_rank():
    loaders = ranks_of(numbered_corpus([10] * 14), 3, max_tokens=20, drop_last=True)
    for _ in range(2):
        assert rows_in(zip(*loaders, strict=True)) == [[[0, 1], [2, 3], [4, 5]], [[6, 7], [8, 9], [10, 11]]]


def test_the_budget_holds_for_every_loaded_key_and_follows_indices():
    fields = {"source": bw.fields.Ragged(), "target": bw.fields.Ragged(length=6), "unused": bw.fields.Ragged()}
    samples = [{"source": [1] * n, "target": [1], "unused": [1] * 99, "row": n} for n in range(1, 13)]
    options = {"keys": ["source", "target", "row"], "indices": [11, 0, 1, 2, 3, 8], "return_index": True}
    loader = pickle.loads(pickle.dumps(bw.Loader(bw.open(samples, fields=fields), max_tokens=18, **options)))
    assert [batch["index"].tolist() for batch in loader] == [[11], [0, 1, 2], [3, 8]] == list(loader.batch_sampler)
    assert len(loader.sampler) == 6
    assert "max_tokens=18" in repr(loader)


def test_each_sample_has_draws_of_its_own_at_any_world_size():
    def draws(world):
        stage = S.PerSample(lambda sample, rng: {**sample, "draw": rng.integers(2**62)})
        loaders = ranks_of(numbered_corpus(range(1, 30)), world, max_tokens=64, shuffle=True, stages=[stage])
        return {int(row["row"]): int(row["draw"]) for batch in itertools.chain(*loaders) for row in batch}

    assert draws(1) == draws(3)
    assert len(set(draws(3).values())) == 29


def corpora(weights):
    rng = np.random.default_rng(0)
    sources = {"short": numbered_corpus(rng.integers(1, 12, 150)), "long": numbered_corpus(rng.integers(20, 64, 23))}
    return bw.mix(sources, weights, source_key="source")


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_budgeted_mixture_gives_whole_passes_through_epochs_resumes_and_new_weights(drop_last):
    counts, state = {"short": np.zeros(150, int), "long": np.zeros(23, int)}, None
    for world, weights, steps in [(2, [3, 1], 25), (3, [3, 1], 7), (1, [1, 1], 50), (4, [9, 1], 15), (2, [3, 1], 9)]:
        loaders = ranks_of(corpora(weights), world, state, max_tokens=128, shuffle=True, drop_last=drop_last)
        epochs = itertools.chain.from_iterable(zip(*loaders, strict=True) for _ in itertools.count())
        for step in itertools.islice(epochs, steps):
            for batch in step:
                assert 0 < batch["input_ids"].numel() <= 128
                np.add.at(counts[batch["source"][0]], batch["row"].numpy(), 1)
            assert all(np.ptp(seen) <= 1 for seen in counts.values())
        state = loaders[0].state_dict()
    assert state["epoch"] >= 3


def test_a_source_can_be_added_to_a_budgeted_mixture_at_a_resume():
    sources = {"old": numbered_corpus(range(1, 21)), "new": numbered_corpus([5] * 9)}
    before = bw.Loader(bw.mix({"old": sources["old"]}, [1]), max_tokens=40, shuffle=True)
    rows = next(iter(before))["row"].tolist()
    mixed = bw.mix(sources, [1, 1], source_key="source")
    (after,) = ranks_of(mixed, 1, before.state_dict(), max_tokens=40, shuffle=True)
    rows += [row for batch in [*after, *after] if batch["source"][0] == "old" for row in batch["row"].tolist()]
    assert sorted(rows[:20]) == list(range(20))
    with pytest.raises(bw.MismatchError, match="another order"):
        ranks_of(mixed, 1, before.state_dict(), max_tokens=50, shuffle=True)


def test_a_budgeted_mixture_holds_its_shares_of_the_rows_and_has_as_many_steps_in_each_epoch():
    loader = bw.Loader(corpora([3, 1]), max_tokens=128, shuffle=True)
    epochs = [list(loader) for _ in range(10)]
    assert {len(epoch) for epoch in epochs} == {len(loader)}
    names = [name for batch in itertools.chain(*epochs) for name in batch["source"]]
    assert names.count("long") / len(names) == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 29}, 'sample 1: "input_ids" has 30 items, which is over max_tokens=29. Raise that to 31'),
        ({"max_tokens": 31, "stages": [S.PadSequences(multiple=8)]}, "sample 1: .* 30 items, or 32 with padding"),
        ({"max_tokens": 29, "indices": [0, 2]}, "sample 1, which was sample 2"),
        ({"max_tokens": 0}, "max_tokens must be an integer of at least 1"),
        ({"max_tokens": 64, "keys": "row"}, "no ragged key"),
        ({"max_tokens": 64, "shuffle": "quasi"}, 'max_tokens= .* shuffle="quasi"'),
        ({"max_tokens": 64, "shuffle": "yes"}, "shuffle must be"),
        ({"max_tokens": 64, "weights": [1, 1, 1]}, "max_tokens= .* weights="),
        ({"max_tokens": 64, "order": lambda epoch, rng: [0]}, "max_tokens= .* order="),
    ],
)
def test_what_a_budget_cannot_do_is_refused_by_name(options, message):
    with pytest.raises(bw.PlanError, match=message):
        bw.Loader(numbered_corpus([3, 30, 31]), **options)


def test_a_stream_is_refused_and_a_mixture_names_the_source_of_a_row_that_is_too_long():
    with pytest.raises(bw.PlanError, match="max_tokens= needs numbered rows"):
        bw.Loader(lambda: iter([{"x": [1]}]), max_tokens=8)
    with pytest.raises(bw.PlanError, match=r'source "long", sample \d+: "input_ids" has'):
        bw.Loader(corpora([1, 1]), max_tokens=32)


def test_a_stage_that_lengthens_rows_cannot_pass_the_budget():
    longer = S.PerSample(
        lambda sample, rng: {"input_ids": torch.cat([sample["input_ids"]] * 2)},
        keys="input_ids",
        fields={"input_ids": bw.fields.Ragged()},
    )
    with pytest.raises(bw.SchemaError, match='"input_ids" has 4 rows of 8, which is over the budget'):
        list(bw.Loader(numbered_corpus([4] * 8), max_tokens=16, stages=[longer]))


def test_new_stages_may_pad_less_than_the_batches_were_formed_for_but_not_more():
    loader = bw.Loader(numbered_corpus([3] * 8), max_tokens=32, stages=[S.PadSequences(multiple=8)])
    with pytest.raises(bw.PlanError, match=r'multiple=16 could take "input_ids" over max_tokens=32.* new loader'):
        loader.set_stages([S.PadSequences(multiple=16)])
    assert loader.peek()["input_ids"].shape == (4, 8)
    loader.set_stages([S.PadSequences(multiple=4)])
    assert loader.peek()["input_ids"].shape == (4, 4)


def test_the_state_of_another_budget_is_refused():
    state = bw.Loader(numbered_corpus([4] * 8), max_tokens=16).state_dict()
    for options in {"max_tokens": 8}, {"max_tokens": 16, "batch_size": 2}, {"batch_size": 4}:
        with pytest.raises(bw.MismatchError, match=r"another order: .* up to 16 tokens"):
            bw.Loader(numbered_corpus([4] * 8), **options).load_state_dict(state)


def test_worker_processes_give_the_same_batches():
    def batches(**options):
        stage = S.PerSample(lambda sample, rng: {**sample, "draw": rng.integers(2**62)})
        loader = bw.Loader(corpora([3, 1]), max_tokens=512, shuffle=True, stages=[stage], **options)
        return [(batch["row"].tolist(), batch["draw"].tolist()) for batch in loader]

    assert batches(processes=1, multiprocessing_context="fork") == batches(processes=0)


def test_no_rows_give_no_batches():
    assert list(bw.Loader(numbered_corpus([3]), max_tokens=8, shuffle=True, indices=[])) == []


@pytest.mark.parametrize(("length", "rows"), [(4, [4, 2]), (7, [2, 2, 2])])
def test_a_key_that_is_cut_into_segments_counts_by_their_length(length, rows):
    data, stages = numbered_corpus([100, 2, 3, 1, 2, 50]), [S.CenterSegment(length), S.PadSequences(multiple=4)]
    batches = list(bw.Loader(data, max_tokens=16, stages=stages))
    assert [batch["input_ids"].shape for batch in batches] == [(count, 16 // rows[0]) for count in rows]
    with pytest.raises(bw.PlanError, match='"input_ids" has rows of 17 items, which is over max_tokens=16'):
        bw.Loader(data, max_tokens=16, stages=[S.CenterSegment(17)])
