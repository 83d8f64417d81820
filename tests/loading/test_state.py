import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import batchwire as bw
from tests.helpers import assert_same_batches, flat, numbers, pack, rows_of, training_stages

pytestmark = pytest.mark.filterwarnings("ignore:.*size 0")


def make(size=20, batch=4, **options):
    return bw.Loader(numbers(size), batch, **{"shuffle": True, "num_workers": 0, **options})


def endless(loader):
    while True:
        yield from loader


def after(steps, loader):
    list(itertools.islice(endless(loader), steps))
    return json.loads(json.dumps(loader.state_dict()))


def resumed(state, loader):
    loader.load_state_dict(state)
    return loader


def epoch(number, loader):
    loader.set_epoch(number)
    return rows_of(loader)


@pytest.mark.parametrize("steps", [0, 1, 3, 4, 5, 8])
@pytest.mark.parametrize(
    "order",
    [
        {"shuffle": True},
        {"shuffle": True, "drop_last": True},
        {"weights": range(10)},
        {"order": lambda _, rng: rng.permutation(10)},
    ],
    ids=["shuffled", "drop_last", "weights", "function"],
)
def test_a_resume_gives_the_batches_that_would_have_followed(tiled, steps, order):
    def loader():
        return bw.Loader(tiled, 3, stages=training_stages(), num_workers=2, **order)

    unbroken = list(itertools.islice(endless(loader()), steps + 7))
    once = resumed(after(steps, loader()), loader())
    assert_same_batches(itertools.islice(endless(once), 2), unbroken[steps : steps + 2])
    twice = resumed(once.state_dict(), loader())
    assert len(twice) == len(loader())
    assert_same_batches(itertools.islice(endless(twice), 5), unbroken[steps + 2 :])


@given(
    size=st.integers(1, 80),
    worlds=st.tuples(*[st.integers(1, 4)] * 2),
    batches=st.tuples(*[st.integers(1, 7)] * 2),
    data=st.data(),
)
def test_another_world_and_batch_size_continue_the_same_order(size, worlds, batches, data):
    before, later = (
        [make(size, batch, shard=(rank, world)) for rank in range(world)]
        for world, batch in zip(worlds, batches, strict=True)
    )
    steps = data.draw(st.integers(0, len(before[0]) - 1))
    seen = flat(flat(zip(*(rows_of(itertools.islice(loader, steps)) for loader in before), strict=True)))
    assert all(loader.state_dict() == before[0].state_dict() for loader in before)
    rest = flat(flat(zip(*(rows_of(resumed(before[-1].state_dict(), loader)) for loader in later), strict=True)))
    order = flat(rows_of(make(size)))
    assert seen + rest == order or (seen == order and rest == flat(epoch(1, make(size))))


def test_state_after_the_last_batch_starts_the_next_epoch_never_an_empty_loop():
    assert rows_of(resumed(after(5, make()), make())) == epoch(1, make())
    assert rows_of(resumed(after(4, make()), make(batch=8, drop_last=True))) == epoch(1, make(batch=8, drop_last=True))


def test_set_epoch_keeps_a_loaded_position_in_its_own_epoch_only():
    assert epoch(1, resumed(after(7, make()), make())) == epoch(1, make())[2:]
    assert epoch(0, resumed(after(7, make()), make())) == epoch(0, make())


def test_after_a_break_the_loader_moves_on_but_its_state_does_not():
    loader = make()
    state = after(2, loader)
    assert rows_of(loader) == epoch(1, make())
    assert rows_of(resumed(state, loader)) == epoch(0, make())[2:]


def test_a_frameworks_epoch_is_a_floor():
    def hinted(hint, loader):
        batches = iter(loader)
        loader.sampler.set_epoch(hint)
        return rows_of(batches)

    assert hinted(3, make()) == epoch(3, make())
    assert hinted(0, resumed(after(7, make()), make())) == epoch(1, make())[2:]
    assert hinted(2, resumed(after(7, make()), make())) == epoch(2, make())
    chosen = make()
    chosen.set_epoch(1)
    assert hinted(5, chosen) == epoch(1, make())


def test_peek_shows_the_next_batch_and_changes_nothing():
    loader = resumed(after(7, make()), make())
    state = loader.state_dict()
    assert rows_of([loader.peek(), loader.peek()]) == [epoch(1, make())[2]] * 2
    assert loader.state_dict() == state
    assert rows_of(loader) == epoch(1, make())[2:]
    with pytest.raises(bw.PlanError, match="no batches"):
        make(size=3, drop_last=True).peek()


def test_the_sampler_has_the_rows_of_the_next_loop():
    loader = make(size=23, shard=(1, 2))
    assert len(loader.sampler) == 11
    assert (list(loader.batch_sampler), list(loader.sampler)) == (rows := rows_of(loader), flat(rows))


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: make(seed=1), "seed: 0, where this loader has 1"),
        (lambda: make(size=21), "dataset: '20 rows"),
        (lambda: bw.Loader(numbers(20) + 1, shuffle=True), "dataset"),
        (lambda: make(shuffle=False), "order: 'shuffled', where this loader has 'sequential'"),
        (lambda: make(indices=range(19, -1, -1)), "order"),
        (lambda: make(weights=[1] * 20), "order"),
    ],
)
def test_state_from_something_else_is_refused_naming_the_difference(other, difference):
    loader = other()
    before = loader.state_dict()
    with pytest.raises(bw.MismatchError, match=f"from another {difference}"):
        loader.load_state_dict(after(2, make()))
    assert loader.state_dict() == before


def test_a_dataset_is_known_by_its_content_not_its_place(tmp_path):
    state = after(2, bw.Loader(pack(tmp_path / "a", numbers(9))))
    assert rows_of(resumed(state, bw.Loader((tmp_path / "a").rename(tmp_path / "moved"), 9))) == [list(range(2, 9))]
    with pytest.raises(bw.MismatchError, match="dataset"):
        resumed(state, bw.Loader(pack(tmp_path / "b", numbers(9) + 1)))


@pytest.mark.parametrize("change", [{"version": 2}, {"position": 21}, {"epoch": -1}, {"position": "3"}, None])
def test_damaged_or_newer_state_is_refused(change):
    with pytest.raises(bw.FormatError):
        make().load_state_dict({} if change is None else {**after(2, make()), **change})


@pytest.mark.parametrize("steps", [4, 5])
def test_a_program_may_count_its_epochs_from_the_states(steps):
    state = after(steps, make())
    loader = resumed(state, make())
    got = flat(epoch(number, loader) for number in range(state["epoch"], 3))
    assert got == flat(epoch(number, make()) for number in range(3))[steps:]


def test_a_look_from_inside_a_loop_does_not_move_its_state():
    loader = make()
    loop = iter(loader)
    next(loop), next(iter(loader)), next(loop)
    assert loader.state_dict() == after(2, make())


def test_splits_of_a_torch_dataset_are_told_apart():
    def split(rows, start=0):
        return bw.Loader(Subset(ConcatDataset([TensorDataset(torch.arange(start, start + 16))]), rows), 2)

    state = after(1, split(range(8)))
    assert rows_of(resumed(state, split(list(range(8)))), "0")[0] == [2, 3]
    for other in (split(range(8, 16)), split(range(8), start=1)):
        with pytest.raises(bw.MismatchError, match="dataset"):
            resumed(state, other)
