import collections
import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import batchwire as bw
from batchwire.loading.sampling.order import ShuffledOrder
from tests.helpers import flat, numbers, rows_of


def epoch(size, batch, **options):
    return rows_of(bw.Loader(numbers(size), batch, num_workers=0, **options))


def shuffled(size, seed=0, epoch=0):
    return ShuffledOrder(size, seed, None).rows(epoch, splits=())


@settings(max_examples=150)
@given(size=st.integers(0, 120), world=st.integers(1, 8), batch=st.integers(1, 12), shuffle=st.booleans())
def test_ranks_take_equal_steps_and_together_read_the_order_once(size, world, batch, shuffle):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ranks = [epoch(size, batch, shuffle=shuffle, shard=(rank, world)) for rank in range(world)]
    steps = list(zip(*ranks, strict=True))
    sizes = [len(rows) for step in steps for rows in step]
    assert flat(flat(steps)) == flat(epoch(size, 1000, shuffle=shuffle))
    assert sorted(flat(flat(steps))) == list(range(size))
    assert len(steps) == -(-size // (world * batch)) == len(bw.Loader(numbers(size), batch, shard=(0, world)))
    assert all(count == batch for count in sizes[: -2 * world])
    assert all(count <= batch for count in sizes)
    assert (0 in sizes) == (size < world * len(steps))
    assert sum("drop_last" in str(warning.message) for warning in caught) == (world if 0 in sizes else 0)


def test_the_tail_borrows_from_the_step_before_only_when_it_must():
    def steps(size):
        return list(zip(*(epoch(size, 3, shard=(rank, 3)) for rank in range(3)), strict=True))

    assert steps(10) == [([0, 1, 2], [3, 4], [5, 6]), ([7], [8], [9])]
    assert steps(13) == [([0, 1, 2], [3, 4, 5], [6, 7, 8]), ([9, 10], [11], [12])]


@given(size=st.integers(0, 60), world=st.integers(1, 4), batch=st.integers(1, 8))
def test_drop_last_gives_full_steps_only(size, world, batch):
    steps = list(zip(*(epoch(size, batch, drop_last=True, shard=(rank, world)) for rank in range(world)), strict=True))
    assert all(len(rows) == batch for rows in flat(steps))
    assert flat(flat(steps)) == list(range(size - size % (world * batch)))


def test_empty_batches_have_the_right_shapes_and_warn_once(lossless):
    loader = bw.Loader(lossless, 4, stages=[bw.stages.CenterCrop(8)], indices=[0], shard=(1, 2))
    with pytest.warns(UserWarning, match="drop_last") as caught:
        batches = [*loader, *loader]
    assert len(caught) == 1
    assert [(batch.batch_size, batch["image"].shape) for batch in batches] == [((0,), (0, 3, 8, 8))] * 2


@pytest.mark.parametrize("size", [1, 2, 255, 256, 257, 1024, 99_991])
def test_a_shuffle_is_a_permutation(size):
    np.testing.assert_array_equal(np.sort(shuffled(size)(np.arange(size))), np.arange(size))


def test_every_permutation_of_a_few_rows_is_equally_likely():
    counts = collections.Counter(tuple(shuffled(5, epoch=epoch)(np.arange(5))) for epoch in range(12_000))
    assert chisquare([counts[order] for order in itertools.permutations(range(5))]).pvalue > 1e-3


@pytest.mark.parametrize("size", [100_000, 10**12])
def test_neighbours_in_a_shuffle_are_independent_at_any_size(size):
    classes = shuffled(size)(np.arange(20_000)) * 10 // size
    assert chisquare(np.bincount(classes[::2] * 10 + classes[1::2], minlength=100)).pvalue > 1e-3


def test_each_loop_is_a_new_epoch_and_seed_and_epoch_are_not_added():
    loader = bw.Loader(numbers(50), 50, shuffle=True)
    first, second = rows_of(loader), rows_of(loader)
    assert len({str(order) for order in (first, second, epoch(50, 50, shuffle=True, seed=1))}) == 3
    loader.set_epoch(0)
    assert (rows_of(loader), rows_of(loader)) == (first, second)


def test_indices_choose_and_order_the_rows():
    assert epoch(10, 2, indices=[7, 2, 2, -1]) == [[7, 2], [2, 9]]
    assert sorted(flat(epoch(100, 7, indices=range(10, 60), shuffle=True))) == list(range(10, 60))


def test_weights_are_drawn_in_proportion_alike_on_all_ranks():
    weights = np.tile([0, 1, 3, 6], 2500)
    rows = flat(epoch(10_000, 1000, weights=weights))
    counts = np.bincount(np.array(rows) % 4, minlength=4)
    assert counts[0] == 0
    assert chisquare(counts[1:], [1000, 3000, 6000]).pvalue > 1e-3
    halves = (epoch(10_000, 500, weights=weights, shard=(rank, 2)) for rank in range(2))
    assert flat(flat(zip(*halves, strict=True))) == rows
    assert flat(epoch(10, 3, indices=[4, 5, 6], weights=[0, 1, 0])) == [5, 5, 5]


def test_an_order_function_is_given_each_epoch_and_its_own_generator():
    def evens_first(epoch, rng):
        return [*rng.permutation(np.arange(0, 40, 2)), epoch]

    loader = bw.Loader(numbers(40), 21, order=evens_first)
    (first,), (second,) = rows_of(loader), rows_of(loader)
    assert (sorted(first[:-1]), first[-1], second[-1]) == (list(range(0, 40, 2)), 0, 1)
    assert first[:-1] != second[:-1]
    assert epoch(40, 11, order=evens_first, shard=(1, 2)) == [first[11:]]


def test_an_order_function_must_keep_its_length():
    loader = bw.Loader(numbers(9), order=lambda epoch, rng: range(3 + epoch))
    list(loader)
    with pytest.raises(bw.PlanError, match="4 rows for epoch 1"):
        list(loader)
