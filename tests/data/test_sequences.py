"""`Dataset.pack_sequences`."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwire as bw
from batchwire import stages as S
from tests.helpers import assert_same_batches, flat, pack
from tests.tokens import NO_LOSS, PAD, SEPARATOR, corpus, documents, segments, texts, write_megatron

METHODS = ["fit", "concat"]
LENGTHS = st.lists(st.integers(0, 40), min_size=1, max_size=40)
SEEDS = st.sampled_from([None, 0, 1])


def like_text(count, mean=460, most=2048):
    return np.random.default_rng(0).lognormal(np.log(mean) - 0.4, 0.9, count).astype(np.int64).clip(1, most)


def of_lengths(lengths):
    """Documents of zeros, which cost no memory until they are read."""
    offsets = np.append(0, np.cumsum(lengths))
    return bw.open(pa.table({"input_ids": pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.uint8))}))


def best_fit_decreasing(lengths, width):
    rooms = []
    for length in sorted(filter(None, lengths), reverse=True):
        room = min((room for room in rooms if room >= length), default=width)
        if room < width:
            rooms.remove(room)
        rooms.append(room - length)
    return sorted(rooms)


@given(LENGTHS, st.integers(40, 140))
def test_fit_keeps_documents_whole_and_leaves_the_room_that_best_fit_does(lengths, width):
    given = documents(lengths)
    rows = corpus(given).pack_sequences(width) if any(lengths) else []
    assert sorted(texts(rows)) == sorted(filter(None, given))
    assert sorted(int((row["input_ids"] == PAD).sum()) for row in rows) == best_fit_decreasing(lengths, width)


@given(LENGTHS, st.integers(1, 50), st.sampled_from([None, SEPARATOR]))
def test_concat_joins_the_documents_in_order_and_pads_only_the_last_row(lengths, width, separator):
    given = documents(lengths)
    joined = flat(document + [separator] * bool(separator and document) for document in given)
    rows = corpus(given).pack_sequences(width, method="concat", separator=separator)[:]
    assert rows["input_ids"].flatten().tolist() == joined + [PAD] * (-len(joined) % width)


@given(LENGTHS, st.integers(1, 50), st.sampled_from(METHODS), st.sampled_from([None, SEPARATOR]), SEEDS)
def test_positions_restart_and_labels_have_no_loss_at_each_segment_and_in_padding(
    lengths, width, method, separator, seed
):
    given = [document + [separator] * bool(separator) for document in documents(lengths) if document]
    ds = corpus(documents(lengths))
    rows = list(ds.pack_sequences(width, method=method, overflow="split", separator=separator, seed=seed))
    for row in rows:
        for tokens, positions, labels in zip(*(segments(row, key) for key in row.keys()), strict=True):  # noqa: SIM118
            assert positions == list(range(len(tokens)))
            assert labels == [NO_LOSS, *(NO_LOSS if token == PAD else token for token in tokens[1:])]
            assert set(tokens) == {PAD} or any(tokens == text[at:][: len(tokens)] for text in given for at in range(41))
    assert sorted(flat(texts(rows))) == sorted(flat(given))
    if method == "fit":
        assert sorted(texts(rows)) == sorted(text[at:][:width] for text in given for at in range(0, len(text), width))


@pytest.mark.filterwarnings("ignore:.*some batches have size 0")
@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=60),
    method=st.sampled_from(METHODS),
    seed=SEEDS,
    shuffle=st.sampled_from([False, True, "quasi"]),
    runs=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 3)), min_size=1, max_size=3),
)
def test_every_token_comes_once_at_any_ranks_and_across_resumes(lengths, method, seed, shuffle, runs):
    """Each run has its world size, its batch size and its steps. The last one finishes the epoch."""
    given, seen, state = documents(lengths), [], None
    for number, (world, batch_size, steps) in enumerate(runs):
        packed = corpus(given).pack_sequences(16, method=method, overflow="split", seed=seed)
        loaders = [bw.Loader(packed, batch_size, shuffle, shard=(rank, world), num_workers=0) for rank in range(world)]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            batches = itertools.islice(loader, None if number == len(runs) - 1 else steps)
            seen += [token for batch in batches for token in batch["input_ids"].flatten().tolist() if token != PAD]
        state = loaders[0].state_dict()
        if len(seen) >= sum(lengths):
            break
    assert sorted(seen) == flat(given)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", [None, 3])
def test_every_token_comes_once_from_many_blocks(method, seed):
    lengths = like_text(9000, 7, 50)
    rows = corpus(documents(lengths)).pack_sequences(16, method=method, overflow="split", seed=seed)
    tokens = torch.cat([batch["input_ids"] for batch in bw.Loader(rows, 64, True)])
    assert len(tokens) > 3000
    assert tokens[tokens != PAD].sort().values.equal(torch.arange(2, 2 + lengths.sum()))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_model_gives_the_logits_and_the_loss_of_the_documents_one_by_one(method, attention):
    transformers = pytest.importorskip("transformers")
    given = documents([5, 1, 17, 9, 3, 20, 12, 2, 7, 14])
    labels = [[NO_LOSS] * (len(text) // 3) + text[len(text) // 3 :] for text in given]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, initializer_range=0.3, attn_implementation=attention, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    ds = corpus(given, "uint16", labels=labels, attention_mask=[[1] * len(text) for text in given])
    (batch,) = bw.Loader(ds.pack_sequences(24, method=method), 8)
    packed = model(**batch, use_cache=False)

    label_of, total, count = dict(zip(flat(given), flat(labels), strict=True)), 0, 0
    for text in texts(batch):
        targets = torch.tensor([[label_of[token] for token in text]])
        alone, scored = model(torch.tensor([text]), labels=targets), int((targets[:, 1:] != NO_LOSS).sum())
        logits = packed.logits[torch.isin(batch["input_ids"], torch.tensor(text))]
        torch.testing.assert_close(logits, alone.logits[0], atol=1e-4, rtol=1e-4)
        total, count = total + (alone.loss * scored if scored else 0), count + scored
    torch.testing.assert_close(packed.loss, total / count)
    assert method == "concat" or sorted(texts(batch)) == given
    attending = model(**batch, attention_mask=torch.ones_like(batch["input_ids"]), use_cache=False)
    assert (attending.logits - packed.logits).abs().max() > 0.1


def test_the_offsets_for_flash_attention_are_those_that_transformers_finds():
    utils = pytest.importorskip("transformers.modeling_flash_attention_utils")
    positions = corpus(documents([5, 1, 7, 8, 3, 1, 2])).pack_sequences(8)[:]["position_ids"]
    (offsets, _), (longest, _) = utils.prepare_fa_kwargs_from_position_ids(positions)
    found = bw.attention_offsets(positions)
    assert list(found) == list(utils.FlashAttentionKwargs.__annotations__)
    torch.testing.assert_close([found["cu_seq_lens_q"], found["cu_seq_lens_k"]], [offsets, offsets])
    assert found["max_length_q"] == found["max_length_k"] == longest == 8
    assert bw.attention_offsets(positions[:0])["cu_seq_lens_q"].tolist() == [0]
    assert bw.attention_offsets(torch.tensor([[3, 4, 0], [1, 2, 3]]))["cu_seq_lens_q"].tolist() == [0, 2, 3, 6]


@pytest.mark.parametrize("method", METHODS)
def test_ragged_keys_go_along_and_own_labels_keep_their_masks(tmp_path, method):
    given = documents([4, 9, 2, 6, 3])
    samples = [
        {"text": "x", "id": row, "input_ids": text, "labels": [token if token % 3 else NO_LOSS for token in text]}
        | {"extra": {"spans": np.array([[token, -token] for token in text], np.float32)}}
        for row, text in enumerate(given)
    ]
    fields = {"input_ids": bw.fields.Ragged("int32"), "labels": bw.fields.Ragged("int16")}
    ds = pack(tmp_path, samples, fields | {("extra", "spans"): bw.fields.Ragged(pad_value=-1)})
    rows = ds.pack_sequences(7, method=method, overflow="split", separator=SEPARATOR, pad_value=99)[:]
    assert list(rows.keys(True, True)) == ["input_ids", "position_ids", "labels", ("extra", "spans")]
    assert (rows["extra", "spans"].dtype, rows["extra", "spans"].shape[1:]) == (torch.float32, (7, 2))
    tokens, spans, labels = rows["input_ids"], rows["extra", "spans"], rows["labels"]
    is_text, is_padding = (tokens != 99) & (tokens != SEPARATOR), tokens == 99
    assert spans[is_text].equal(torch.stack([tokens[is_text], -tokens[is_text]], 1).float())
    assert spans[is_padding].unique().tolist() == [-1]
    assert sorted(spans[tokens == SEPARATOR][:, 0].tolist()) == [text[-1] for text in given]
    has_loss = (spans[..., 0] % 3 != 0) & ~is_padding & (rows["position_ids"] > 0)
    assert labels.equal(torch.where(has_loss, tokens, NO_LOSS))


def test_documents_of_one_length_pack_although_a_table_holds_them_as_arrays():
    ds = bw.open({"input_ids": documents([3] * 4), "weights": [[0.5] * 3] * 4, "features": [[1, 2]] * 4})
    rows = ds.pack_sequences(7)[:]
    assert rows["input_ids"].tolist() == [[2, 3, 4, 5, 6, 7, 0], [8, 9, 10, 11, 12, 13, 0]]
    assert rows["weights"].tolist() == [[0.5] * 6 + [0]] * 2
    assert "features" not in rows


def test_cut_keeps_the_start_of_a_long_document():
    given = documents([3, 11, 8, 2])
    rows = corpus(given).pack_sequences(8, overflow="cut", separator=SEPARATOR)
    assert sorted(texts(rows)) == sorted([*text, SEPARATOR][:8] for text in given)


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_gives_another_packing_and_another_fingerprint(method):
    ds = corpus(documents(range(1, 60)))
    packings = [ds.pack_sequences(100, method=method, seed=seed) for seed in (None, 0, 1, 1)]
    rows = [frozenset(frozenset(row) for row in packed["input_ids"].tolist()) for packed in packings]
    assert len(set(rows)) == 3
    assert rows[2] == rows[3]
    with pytest.raises(bw.BatchwireError, match="data"):
        bw.Loader(packings[1], 2).load_state_dict(bw.Loader(packings[2], 2).state_dict())


@pytest.mark.parametrize("seed", [None, 0])
def test_text_fills_99_percent_of_its_rows(seed):
    lengths = like_text(40_000)
    assert lengths.sum() / (2048 * len(of_lengths(lengths).pack_sequences(2048, seed=seed))) > 0.995


@pytest.mark.parametrize(("method", "mean"), [("fit", 12), pytest.param("concat", 3, marks=pytest.mark.slow)])
def test_planning_ten_million_documents_takes_at_most_32_bytes_each(method, mean):
    of_lengths([1, 2]).pack_sequences(4, method=method)
    count = 10_000_000
    ds = of_lengths(np.tile(like_text(1000, mean, 30), count // 1000))
    tracemalloc.start()
    try:
        packed = ds.pack_sequences(16, method=method, overflow="split", seed=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 8 * count < peak <= 32 * count
    assert packed[-1]["position_ids"][0] == 0


def test_views_go_over_and_under_a_packing(tmp_path):
    given = documents(like_text(200, 9, 32))
    ds = corpus(given)
    train, val = ds.rename({"input_ids": "ids"}).split([150, 50])
    parts = [part.pack_sequences(32, key="ids").rename({"ids": "input_ids"}) for part in (train, val)]
    assert sorted(texts(bw.open(parts))) == given
    backwards = bw.open([ds, ds]).select(slice(299, 99, -1)).pack_sequences(32, method="concat")
    assert flat(texts(backwards)) == flat(given[99::-1] + given[:99:-1])
    packed = ds.pack_sequences(32)
    assert sorted(flat(map(texts, packed.split([0.5, 0.5])))) == given
    for same in (pickle.loads(pickle.dumps(packed)), pack(tmp_path, packed)):
        assert_same_batches(bw.Loader(same, 7), bw.Loader(packed, 7))


@pytest.mark.parametrize("keys", [None, ["labels"], ["weights", "input_ids"]])
def test_a_loader_gives_the_rows_of_the_dataset_whether_or_not_they_are_written_in_place(keys):
    given = documents(like_text(300, 9, 32))
    packed = corpus(given, weights=[[token / 2 for token in text] for text in given]).pack_sequences(32)
    unchanged = S.PerSample(lambda sample, rng: sample)
    for ds in (packed, packed.select([5, 1, 5]), bw.open([packed, packed[:]]), bw.open([packed, packed])):
        for stages in ([], [unchanged]):
            rows = torch.cat(list(bw.Loader(ds, 7, True, keys=keys, stages=stages, return_index=True)))
            assert_same_batches([rows.exclude("index")], [ds[rows["index"]].select(*keys or ds.schema)])


@pytest.mark.parametrize("shuffle", [True, "quasi"])
@pytest.mark.parametrize("source_key", [None, "source"])
def test_a_mixture_goes_over_and_under_a_packing(shuffle, source_key):
    given = documents(like_text(120, 9, 32))
    web, code = corpus(given[:90]), corpus(given[90:])
    packed = {"web": web.pack_sequences(32), "code": code.pack_sequences(32, seed=1)}
    shares = {name: len(rows) for name, rows in packed.items()}
    over = bw.mix(packed, shares, source_key=source_key)
    under = bw.mix({"web": web, "code": code}, {"web": 3, "code": 1}, source_key=source_key).pack_sequences(32)
    for ds in (over, under):
        assert sorted(flat(map(texts, bw.Loader(ds, 5, shuffle)))) == given


def test_stored_lengths_are_found_without_making_the_values(tmp_path, monkeypatch):
    given = documents([3, 0, 5, 2])
    table, stored = corpus(given), pack(tmp_path / "packed", corpus(given))
    declared = bw.open({"input_ids": given}, fields={"input_ids": bw.fields.Ragged("int64", pad_value=9)})
    megatron = bw.open(write_megatron(tmp_path / "text", given))
    views = bw.open([table, stored]).select([7, 2, 4]).rename({"input_ids": "ids"})
    own = bw.open([{"input_ids": text} for text in given], fields={"input_ids": bw.fields.Ragged("int32")})
    assert bw.open([table, own])["input_ids_length"].tolist() == [3, 0, 5, 2] * 2
    monkeypatch.delattr("batchwire.data.scans.read_through")
    for ds in (table, stored, declared, megatron):
        assert ds["input_ids_length"].tolist() == [3, 0, 5, 2]
    assert views["ids_length"].tolist() == [2, 5, 3]


def test_a_dataset_with_no_tokens_packs_to_no_rows():
    for ds in (corpus([[], []]), corpus([[2], [3, 4]]).select([])):
        assert [len(ds.pack_sequences(4, method=method)) for method in METHODS] == [0, 0]


def test_a_document_that_is_too_long_is_named():
    ds = corpus(documents([3, 8, 2, 11])).select([2, 3, 1])
    with pytest.raises(
        bw.SchemaError, match=r'sample 1, which was sample 3.*"input_ids": it has 11 .*"split"'
    ) as caught:
        ds.pack_sequences(8)
    assert (caught.value.sample, caught.value.key) == (1, ("input_ids",))
    with pytest.raises(bw.SchemaError, match=r"11 tokens and a separator, but a row holds 8\. 1 more"):
        ds.pack_sequences(8, separator=1)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"labels": [[1], [1, 2], [1]]}, 'sample 2.*"labels": it has 1 items, but "input_ids" has 3'),
        ({"spans": [[1], [], [1]]}, 'sample 1.*"spans": it has 0 items, but "input_ids" has 2'),
        ({"labels": [[1], [1], [1]]}, 'sample 1.*"labels": it has 1 items, but "input_ids" has 2'),
        ({"labels": [0, 1, 0]}, r'"labels" is int64 \[\], not a sequence'),
        ({"position_ids": [[0], [0, 1], [0, 1, 2]]}, 'makes "position_ids"'),
        ({"attention_mask": [[1], [1, 0], [1, 1, 1]]}, 'sample 1.*"attention_mask": it marks padding'),
    ],
)
def test_keys_that_cannot_be_packed_are_named_and_can_be_left_out(others, message):
    ds = corpus(documents([1, 2, 3]), **others)
    with pytest.raises(bw.SchemaError, match=message):
        ds.pack_sequences(8)
    assert len(bw.open(ds, keys="input_ids").pack_sequences(8)) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"length": 0}, "length must be"),
        ({"length": 2**40}, "length must be"),
        ({"method": "best"}, "method must be"),
        ({"overflow": "drop"}, "overflow must be"),
        ({"method": "concat", "overflow": "cut"}, "keeps every token"),
        ({"pad_value": None}, "pad_value must be"),
        ({"separator": 0.5}, "separator must be"),
        ({"seed": "a"}, "seed must be"),
        ({"key": "tokens"}, 'names "tokens"'),
        ({"key": "text"}, '"text" is text, not a sequence of integers'),
        ({"key": "scores"}, "not a sequence of integers"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(bw.BatchwireError, match=message):
        corpus([[2], [3, 4]], text=["a", "b"], scores=[[0.5], [1, 2]]).pack_sequences(**{"length": 8, **arguments})


def test_a_document_whose_length_changes_after_packing_is_an_error():
    samples = [{"input_ids": text} for text in documents([2, 3, 4])]
    packed = bw.open(samples, fields={"input_ids": bw.fields.Ragged("int64")}).pack_sequences(8)
    assert sorted(texts(torch.cat(list(bw.Loader(packed, 2))))) == documents([2, 3, 4])
    samples[1]["input_ids"] = [7]
    with pytest.raises(bw.SchemaError, match="sample 1 had 3 tokens when it was packed, and now has 1"):
        list(bw.Loader(packed, 2))
