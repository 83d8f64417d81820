"""`bw.mix`: shares, passes that outlast epochs, and resumes."""

import collections
import itertools
import json
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import batchwire as bw
from batchwire import stages as S
from tests.tokens import numbered_corpus

SIZES = {"web": 53, "code": 19, "maths": 4}
WEIGHTS = {"web": 0.5, "code": 0.3, "maths": 0.2}
ORDERS = {
    "plain": {},
    "shuffled": {"shuffle": True},
    "quasi": {"shuffle": "quasi", "window_bytes": 3 * 160},
}


def mixture(weights=WEIGHTS, sizes=SIZES, **options):
    sources = {name: {"row": torch.arange(size)} for name, size in sizes.items()}
    return bw.mix(sources, weights, source_key="source", **options)


def samples_in(batch):
    return list(zip(batch["source"], batch["row"].tolist(), strict=True))


def ranks_of(data, world, batch_size, state=None, **options):
    loaders = [bw.Loader(data, batch_size, shard=(rank, world), num_workers=0, **options) for rank in range(world)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def steps_of(loaders):
    """The samples of each step, over all ranks, from epoch to epoch."""
    while True:
        for batches in zip(*loaders, strict=True):
            yield [sample for batch in batches for sample in samples_in(batch)]


def take(loaders, steps):
    return list(itertools.islice(steps_of(loaders), steps))


def assert_whole_passes(steps, sizes=SIZES):
    """After every step, no row of a source has come twice more than another."""
    counts = {name: np.zeros(size, int) for name, size in sizes.items()}
    for step in steps:
        for name, row in step:
            counts[name][row] += 1
        assert all(np.ptp(seen) <= 1 for seen in counts.values()), counts
    assert all(seen.min() >= 1 for seen in counts.values())


@pytest.mark.parametrize(
    "weights",
    [[7, 3], [1, 1, 1], [100] + [1] * 100, [1.618**n for n in range(14)], np.random.default_rng(0).random(30) ** 3],
    ids=["two", "equal", "one and many", "the deepest tree", "random"],
)
def test_any_stretch_of_the_global_order_holds_each_share_to_within_four_rows(weights):
    sizes = {str(number): 400 + number for number in range(len(weights))}
    loaders = ranks_of(mixture(weights, sizes, length=3001), 2, 500, shuffle=True)
    order = np.array([int(name) for step in take(loaders, 8) for name, _ in step])
    assert len(order) == 2 * 3001
    for source, share in enumerate(np.array(weights) / sum(weights)):
        lead = np.cumsum([0, *((order == source) - share)])
        assert np.ptp(lead) < 4  # The greatest error of any stretch.


@pytest.mark.filterwarnings("ignore:.*some batches have size 0")
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_a_source_gives_all_its_rows_before_it_repeats_one_through_epochs_resumes_and_new_weights(order, drop_last):
    rng, steps, state = np.random.default_rng(1), [], None
    for _ in range(14):
        weights = WEIGHTS if rng.random() < 0.5 else rng.integers(0, 4, 3) + np.array([1, 0, 0])
        world, batch_size = int(rng.integers(1, 5)), int(rng.integers(1, 8))
        loaders = ranks_of(mixture(weights), world, batch_size, state, drop_last=drop_last, **ORDERS[order])
        steps += take(loaders, int(rng.integers(1, 12)))
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert state["epoch"] >= 2
    assert_whole_passes(steps)


@pytest.mark.parametrize("order", ORDERS)
def test_a_resume_from_any_step_gives_the_batches_of_a_run_that_was_not_stopped(order):
    def make(state=None):
        return ranks_of(mixture(length=37), 3, 4, state, **ORDERS[order])  # The last step borrows.

    loaders, whole, states = make(), [], []
    for step in itertools.islice(steps_of(loaders), 14):
        whole.append(step)
        states.append(loaders[0].state_dict())
    assert_whole_passes(whole)
    for done, state in enumerate(states[:9], 1):
        assert take(make(state), 5) == whole[done : done + 5]
    chosen = make()
    for loader in chosen:
        loader.set_epoch(2)
    assert take(chosen, 4) == whole[8:12]


def test_a_shuffled_order_is_the_same_at_any_world_size_and_differs_by_pass_and_seed():
    def order(world, **options):
        steps = take(ranks_of(mixture(length=120), world, 12 // world, shuffle=True, **options), 20)
        return [row for step in steps for name, row in step if name == "code"]

    assert order(1) == order(3) != order(1, seed=1)
    assert order(1)[:19] != order(1)[19:38] != list(range(19))


def test_new_weights_hold_from_the_next_sample_on():
    before = ranks_of(mixture(), 1, 10, shuffle=True)
    take(before, 3)
    after = ranks_of(mixture({"maths": 3, "code": 1, "web": 0}), 1, 40, before[0].state_dict(), shuffle=True)
    assert collections.Counter(name for name, _ in take(after, 1)[0]) == {"maths": 30, "code": 10}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("epochs", [[0, 1, 2, 3], [1, 2, 3]], ids=["the state's epoch", "the next"])
def test_a_loop_that_sets_epochs_goes_on_where_new_weights_have_ended_the_epoch(order, epochs):
    before = ranks_of(mixture(), 1, 10, **ORDERS[order])
    steps = take(before, 7)
    (after,) = ranks_of(mixture([1, 1, 1], length=30), 1, 10, before[0].state_dict(), **ORDERS[order])
    for epoch in epochs:
        after.set_epoch(epoch)
        steps += map(samples_in, after)
    assert len(steps) == 7 + 9
    assert_whole_passes(steps)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_chosen_epoch_that_a_larger_batch_has_ended_is_empty_so_that_the_next_comes_once(is_mixed):
    data = mixture([1], {"web": 10}) if is_mixed else {"row": torch.arange(10)}
    before = bw.Loader(data, 2, True, drop_last=True)
    list(itertools.islice(before, 4))
    chosen, unchosen = (ranks_of(data, 1, 4, before.state_dict(), shuffle=True, drop_last=True)[0] for _ in range(2))
    chosen.set_epoch(0)
    assert list(chosen) == []
    chosen.set_epoch(1)
    assert [batch["row"].tolist() for batch in chosen] == [batch["row"].tolist() for batch in unchosen] != []


@pytest.mark.parametrize("order", ORDERS)
def test_a_source_can_be_added_at_a_resume(order):
    options = ORDERS[order] | {"window_bytes": 2 * 160}
    before = ranks_of(mixture([1, 1], {"maths": 4, "web": 53}), 2, 3, **options)
    steps = take(before, 5)
    if order == "quasi":
        with pytest.raises(bw.MismatchError, match=r"window_bytes .* must be 3/2 of what it was"):
            ranks_of(mixture(), 3, 4, before[0].state_dict(), **options)
    after = ranks_of(mixture(), 3, 4, before[0].state_dict(), **ORDERS[order])
    steps += take(after, 3)
    assert_whole_passes(steps + take(ranks_of(mixture(), 1, 7, after[0].state_dict(), **ORDERS[order]), 20))


def test_a_mixture_is_a_dataset_with_every_row_of_its_sources(tmp_path):
    mixed = pickle.loads(pickle.dumps(mixture()))
    rows = samples_in(mixed[:])
    assert set(rows) == {(name, row) for name, size in SIZES.items() for row in range(size)} != set(rows[:-1])
    assert rows == [sample for batch in bw.Loader(mixed, 9) for sample in samples_in(batch)]
    assert samples_in(bw.write(tmp_path / "mixed", mixed, progress=False)[:]) == rows
    assert samples_in(mixed.select([5, 2])[:]) == [rows[5], rows[2]]
    loader = bw.Loader(mixed, 9, True, return_index=True)
    for batch in itertools.chain(loader, loader):
        assert samples_in(mixed[batch["index"]]) == samples_in(batch)


def test_views_that_change_only_keys_keep_the_passes():
    mixed = bw.open(mixture(length=20).rename({"row": "x"}), keys=["source", "x"]).rename({"x": "row"})
    assert_whole_passes(take(ranks_of(mixed, 1, 5, **ORDERS["quasi"]), 30))


def test_images_of_several_sizes_mix():
    def images(side, level):
        samples = [{"image": np.full((side, side, 3), level, np.uint8)}] * 5
        return bw.open(samples, fields={"image": bw.fields.Image()})

    mixed = bw.mix({"dark": images(9, 10), "light": images(12, 200)}, [1, 3], source_key="source")
    (batch,) = bw.Loader(mixed, 64, True, stages=[S.CenterCrop(8)])
    assert batch["image"].amax((1, 2, 3)).tolist() == [{"dark": 10, "light": 200}[name] for name in batch["source"]]


def test_windows_of_episodes_mix():
    def windows(first):
        steps = {"action": first + torch.arange(6), "episode_index": torch.arange(6) // 3}
        return bw.open(steps).windows({"action": [0, 1]})

    (batch,) = bw.Loader(bw.mix([windows(0), windows(10)], [1, 1]), 12, True)
    pairs = [[0, 1], [1, 2], [2, 2], [3, 4], [4, 5], [5, 5]]
    assert sorted(batch["action"].tolist()) == pairs + (np.array(pairs) + 10).tolist()


@pytest.mark.parametrize("source_key", [None, "source"])
def test_packed_sequences_mix(source_key):
    sources = [numbered_corpus([3, 5, 2] * 4).pack_sequences(8), numbered_corpus([7, 1, 4]).pack_sequences(8)]
    mixed = bw.mix([bw.open(source, keys=["input_ids", "labels"]) for source in sources], [2, 1], source_key=source_key)
    (batch,) = bw.Loader(mixed, 64, True, return_index=True)
    assert torch.equal(batch["labels"], mixed[batch["index"]]["labels"])
    assert set(map(tuple, batch["input_ids"].tolist())) == {
        tuple(row) for one in sources for row in one["input_ids"].tolist()
    }


class Counting:
    def __len__(self):
        return 5 * 10**9

    def __getitem__(self, row):
        return {"row": row}


@pytest.mark.parametrize("shuffle", [True, "quasi"])
def test_a_mixture_keeps_nothing_for_each_row(shuffle):
    def first_batch():
        loader = bw.Loader(bw.mix([Counting(), Counting()], [9, 1]), 16, shuffle, num_workers=0)
        loader.set_epoch(1000)
        return loader.peek()["row"], loader.state_dict()

    first_batch()  # It compiles.
    tracemalloc.start()
    rows, state = first_batch()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert len(set(rows.tolist())) == 16
    assert len(json.dumps(state)) < 500


ROWS = {"row": torch.arange(3)}


@pytest.mark.parametrize(
    ("datasets", "weights", "message"),
    [
        ({"a": ROWS, "b": ROWS}, {"a": 1, "b": -1}, 'the weight of source "b" must be .* not -1'),
        ({"a": ROWS, "b": ROWS}, [float("nan"), 1], 'the weight of source "a" must be .* not nan'),
        ({"a": ROWS, "b": ROWS}, [1, "1"], 'the weight of source "b" must be'),
        ({"a": ROWS, "b": ROWS}, {"a": 1}, 'source "b" has no weight'),
        ({"a": ROWS}, {"a": 1, "c": 1}, 'a weight for "c", but the sources are "a"'),
        ({"a": ROWS, "b": ROWS}, [1], 'a number for each of the sources "a", "b"'),
        ({"a": ROWS, "b": ROWS}, {0.3, 0.7}, "a dict or a list"),
        ([ROWS, ROWS], {0: 1, 1: 1}, 'a weight for the int 0, but the sources are "0", "1"'),
        ({"a": ROWS, "b": ROWS}, [0, 0], "are all 0"),
        ({"a": ROWS, "b": ROWS}, [1, 1e-30], 'source "b" is too small'),
        ({"a": ROWS, "b": {"row": torch.arange(0)}}, [1, 1], 'source "b" has no rows'),
        ({"a": ROWS, "b": {"x": torch.arange(3)}}, [1, 1], 'source "b" has the keys "x", but source "a" has "row"'),
        ({"a": ROWS, "b": {"row": torch.zeros(3)}}, [1, 1], '"row" is float32 .* in source "b", but int64'),
        ({}, {}, "datasets must be a dict"),
        ([{"source": torch.arange(3)}], [1], 'have the key "source" already'),
    ],
)
def test_a_bad_mixture_is_refused_by_name(datasets, weights, message):
    with pytest.raises(bw.BatchwireError, match=message):
        bw.mix(datasets, weights, source_key="source")


def test_a_window_that_is_too_small_for_a_source_is_quoted_as_it_was_given():
    mixed = bw.mix({"a": {"x": torch.zeros(100, 64)}, "b": {"x": torch.ones(100, 64)}}, [1, 1])
    with pytest.raises(bw.PlanError, match=r'window_bytes=900 leaves each of 2 sources 450 bytes.*source "a"'):
        bw.Loader(mixed, 2, "quasi", window_bytes=900)


def test_tokens_of_two_dtypes_mix_once_they_are_packed_or_cast_as_the_error_says(tmp_path):
    def written(name, rows, dtype):
        samples, fields = ({"input_ids": ids} for ids in rows), {"input_ids": bw.fields.Ragged(dtype)}
        return bw.write(tmp_path / name, samples, fields, progress=False)

    narrow, wide = written("narrow", [[1, 2]], "uint16"), written("wide", [[70_000, 3]], "int32")
    with pytest.raises(bw.SchemaError, match="cast the samples of one and write those"):
        bw.mix([narrow, wide], [1, 1])
    cast = written("cast", (row["input_ids"].int() for row in narrow), "int32")
    for sources in [cast, wide], [narrow.pack_sequences(2), wide.pack_sequences(2)]:
        assert bw.mix(sources, [1, 1])["input_ids"].tolist() == [[1, 2], [70_000, 3]]


def test_an_error_names_the_source_and_its_row():
    def fail(sample, rng):
        return {"row": 1 // int(sample["row"] != 3 or sample["source"] != "code")}

    with pytest.raises(bw.StageError, match='in source "code" is sample 3'):
        list(bw.Loader(mixture(), 8, True, stages=[S.PerSample(fail)]))


def test_a_state_of_other_sources_or_a_damaged_one_is_refused():
    loader = bw.Loader(mixture(), 8, True)
    state = loader.state_dict()
    with pytest.raises(bw.MismatchError, match="another dataset"):
        bw.Loader(mixture(sizes=SIZES | {"web": 54}), 8, True).load_state_dict(state)
    with pytest.raises(bw.MismatchError, match="another dataset"):
        bw.Loader(mixture([1] * 4, SIZES | {"web": 54, "new": 1}), 8, True).load_state_dict(state)
    with pytest.raises(bw.MismatchError, match='the source "code", which this one lacks'):
        bw.Loader(mixture([1, 1], {"web": 53, "maths": 4}), 8, True).load_state_dict(state)
    with pytest.raises(bw.MismatchError, match="another order"):
        bw.Loader(mixture(), 8).load_state_dict(state)
    for entry in None, {"given": -1, "splits": []}, {"given": 5, "splits": [[2, 1]]}, {"given": 5, "splits": [[0, 0]]}:
        with pytest.raises(bw.FormatError, match='where source "code" was'):
            loader.load_state_dict(state | {"sources": state["sources"] | {"code": entry}})
