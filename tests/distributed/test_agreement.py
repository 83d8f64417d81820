"""Ranks that run one program get no alarm however late one is, and a real difference is named on every rank."""

import contextlib
import datetime
import itertools
import os
import secrets
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import batchwire as bw
from batchwire.loading.sampling import agreement
from tests.distributed.spmd import on_ranks
from tests.helpers import numbers, rows_of


def make(size=40, **options):
    return bw.Loader(numbers(size), **{"batch_size": 2, "shuffle": True, "num_workers": 0, **options})


def unchecked(size=40, **options):
    return make(size, shard=(dist.get_rank(), dist.get_world_size()), **options)


def epoch_of(epoch):
    loader = unchecked()
    loader.set_epoch(epoch)
    return rows_of(loader)


def sync():
    dist.all_reduce(torch.ones(1))


def patience(seconds):
    return mock.patch.object(agreement, "PATIENCE", seconds)


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


# Each habit yields its batches, and SYNC wherever the ranks meet in a collective.
SYNC = object()


def synced(batches, every=1):
    for step, batch in enumerate(batches, 1):
        yield batch
        if step % every == 0:
            yield SYNC


def cycled(loader):
    while True:
        yield from loader


def training_and_validation(make):
    train, validation = make(), make(13, shuffle=False)
    for _ in range(2):
        yield from synced(train)
        yield from validation
        yield SYNC


def inference_without_collectives(make):
    first, second = make(), make(3)
    for _ in range(3):
        yield from itertools.chain(first, second)


def accumulation_across_epochs(make):
    yield from synced(itertools.islice(cycled(make()), 28), every=4)


def step_based_cycling_of_a_one_step_epoch(make):
    yield from synced(itertools.islice(cycled(make(4)), 12), every=3)


def rollback(make):
    loader = make()
    at_start = loader.state_dict()
    yield from itertools.islice(loader, 5)
    midway = loader.state_dict()
    for state, steps in [(at_start, 2), (midway, 3), (midway, None), (midway, None), (at_start, 8), (at_start, 1)]:
        loader.load_state_dict(state)
        yield from itertools.islice(loader, steps)
    yield from synced(loader, every=5)


def nested_loops_over_one_loader(make):
    loader = make(24)
    for _ in range(2):
        for step, batch in enumerate(loader):
            yield batch
            if step % 2:
                yield from loader
        yield SYNC


def validation_in_the_middle_of_an_epoch(make):
    train, validation = make(), make(8)
    for step, batch in enumerate(train):
        yield batch
        if step % 3 == 2:
            yield from validation
            yield SYNC


def zipped_loaders_of_two_lengths(make):
    long, short = make(), make(12)
    for _ in range(3):
        for pair in zip(long, short, strict=False):
            yield from pair
        yield SYNC


def a_loader_zipped_with_itself(make):
    loader = make(16)
    for _ in range(2):
        for pair in zip(loader, loader, strict=True):
            yield from synced(pair, every=2)


def early_stopping(make):
    loader = make()
    for steps in (1, 3, None, 9, 1):
        yield from itertools.islice(loader, steps)


def a_new_iterator_for_each_batch(make):
    loader = make()
    yield from synced((next(iter(loader)) for _ in range(6)), every=2)


def a_loader_rebuilt_each_epoch(make):
    for epoch in range(4):
        loader = make(batch_size=2 + epoch)
        loader.set_epoch(epoch)
        yield from loader


def the_same_epoch_again_and_again(make):
    loader = make(12)
    for epoch in (0, 0, 0, 1, 1, 0):
        loader.set_epoch(epoch)
        yield from loader


def leaving_at_different_steps_with_set_epoch(make):
    loader = make()
    for epoch in range(3):
        loader.set_epoch(epoch)
        yield from itertools.islice(loader, 1 + 20 * dist.get_rank())


HABITS = [
    training_and_validation,
    inference_without_collectives,
    accumulation_across_epochs,
    step_based_cycling_of_a_one_step_epoch,
    rollback,
    nested_loops_over_one_loader,
    validation_in_the_middle_of_an_epoch,
    zipped_loaders_of_two_lengths,
    a_loader_zipped_with_itself,
    early_stopping,
    a_new_iterator_for_each_batch,
    a_loader_rebuilt_each_epoch,
    the_same_epoch_again_and_again,
    leaving_at_different_steps_with_set_epoch,
]


def play(habit, store, late_rank=None, late_at=None):
    """The rows of a habit's batches. The late rank stands still until the other can go no further: nothing is later."""
    rows, meetings, rank = [], 0, dist.get_rank()
    events = habit(make)
    for point in itertools.count():
        if (rank, point) == (late_rank, late_at):
            store.wait([f"{1 - rank} reached {meetings}"])
        event = next(events, None)
        if event is None or event is SYNC:
            store.set(f"{rank} reached {meetings}", "")
            meetings += 1
            sync()
        if event is None:
            break
        rows += [] if event is SYNC else [event["row"].tolist()]
    return rows


def keep_a_habit(habit, path):
    events = list(habit(unchecked))
    expected = rows_of(event for event in events if event is not SYNC)
    most = torch.tensor(len(events))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    store = dist.FileStore(path, -1)
    with no_warning():
        with patience(1000):  # A wait that nobody will end is then a hang.
            assert play(habit, dist.PrefixStore("punctual", store)) == expected
        with patience(0):
            for point in range(int(most)):
                assert play(habit, dist.PrefixStore(str(point), store), point % 2, point) == expected


@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.__name__)
def test_ordinary_habits_raise_no_alarm_wherever_a_rank_is_late(ranks, habit, tmp_path):
    ranks.run(2, keep_a_habit, habit, str(tmp_path / "store"))


@on_ranks(2)
def test_the_next_epoch_begins_without_waiting_for_the_other_ranks(rank, world_size):
    loader = make()
    list(loader)
    with patience(1000), no_warning():
        if rank == 1:
            dist.barrier()
        assert [rows_of(loader), rows_of(loader)] == [epoch_of(1), epoch_of(2)]
        if rank == 0:
            dist.barrier()


def differing_loaders(odd):
    at_other_epoch, resumed, started = make(), make(), make(shard=None)
    at_other_epoch.set_epoch(odd)
    next(iter(started))
    if odd:
        resumed.load_state_dict(started.state_dict())
    return [
        ("seed", make(seed=int(odd))),
        ("dataset", make(40 + odd)),
        ("dataset", make(1 if odd else 40, drop_last=True)),
        ("order", make(shuffle=odd)),
        ("batch size", make(batch_size=2 + odd)),
        ("drop_last", make(drop_last=odd)),
        ("epoch", at_other_epoch),
        ("position", resumed),
    ]


@on_ranks(2, 3)
def test_a_difference_is_named_on_every_rank_before_any_batch(rank, world_size):
    for name, loader in differing_loaders(odd=rank == 1):
        for _ in range(2):
            named = rf"the {name} is .* on rank \d but .*peek\(\).*shard=None"
            with patience(60), pytest.raises(bw.MismatchError, match=named):
                next(iter(loader))
    assert rows_of(make()) == epoch_of(0)


@on_ranks(2, 3)
def test_a_late_rank_that_differs_frees_the_others_from_their_collective_so_that_all_raise(rank, world_size):
    for accumulation in (1, 3):
        loader, steps = make(80, seed=int(rank == 1)), 0
        with patience(0), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if rank == 1:
                dist.barrier()
            with pytest.raises(bw.MismatchError, match=r"the seed is 0 on rank . but 1 on rank 1"):  # noqa: PT012
                for steps, _ in enumerate(loader, 1):
                    if steps == accumulation and rank != 1:
                        dist.barrier()
                    if steps % accumulation == 0:
                        sync()
        assert steps == accumulation
        assert rank != 1 or "the seed is" in str(caught[0].message)


@on_ranks(2)
def test_a_late_rank_raises_at_once_if_the_others_are_far_ahead_and_they_hear_of_it_next(rank, world_size):
    for size, steps in [(400, 70), (40, None)]:
        loader = make(size, seed=rank)
        batches = cycled(loader)
        with patience(0):
            if rank == 0:
                list(itertools.islice(batches, steps or len(loader)))
            dist.barrier()
            if rank == 0:
                dist.barrier()
            with pytest.raises(bw.MismatchError, match="the seed is"):
                list(itertools.islice(batches, 1 if rank else 100))
            if rank == 1:
                dist.barrier()


@on_ranks(2)
def test_a_look_at_a_batch_on_one_rank_is_named_on_both_during_training(rank, world_size):
    loader = make()
    with patience(0), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if rank == 0:
            next(iter(loader))
        with pytest.raises(bw.MismatchError, match=r"rank 0 has moved on to epoch 1.*loader\.peek\(\)"):  # noqa: PT012
            for _ in loader:
                sync()


@on_ranks(2)
def test_a_whole_pass_on_one_rank_is_named_on_both_once_they_train_together(rank, world_size):
    loader = make()
    if rank == 0:
        with patience(0):
            list(loader)
    dist.barrier()
    with warnings.catch_warnings(), pytest.raises(bw.MismatchError, match="rank 0 has moved on"):  # noqa: PT012
        warnings.simplefilter("ignore")
        for _ in loader:
            sync()


@on_ranks(2)
def test_an_order_function_that_differs_only_in_a_later_epoch_is_named_on_both(rank, world_size):
    loader = make(shuffle=False, order=lambda epoch, rng: torch.arange(40).roll(epoch * rank))
    with warnings.catch_warnings(), pytest.raises(bw.MismatchError, match="the order of this epoch is"):  # noqa: PT012
        warnings.simplefilter("ignore")
        for _ in itertools.islice(cycled(loader), 23):
            sync()


@on_ranks(2)
def test_a_loader_works_again_once_the_difference_is_mended(rank, world_size):
    loader = make()
    loader.set_epoch(rank)
    with pytest.raises(bw.MismatchError, match="the epoch is"):
        next(iter(loader))
    loader.set_epoch(0)
    with no_warning():
        assert [rows_of(loader), rows_of(loader)] == [epoch_of(0), epoch_of(1)]


@on_ranks(2)
def test_an_epoch_that_only_one_rank_left_early_is_named_on_both(rank, world_size):
    loader = make()
    list(itertools.islice(loader, None if rank else 3))
    dist.barrier()
    with warnings.catch_warnings(), pytest.raises(bw.MismatchError, match="the epoch before this one is"):  # noqa: PT012
        warnings.simplefilter("ignore")  # The rank that finished does not wait, so the other may have to catch up.
        for _ in loader:
            sync()


@on_ranks(2)
def test_a_rank_that_repeats_an_epoch_while_the_other_goes_on_is_named_on_both(rank, world_size):
    loader = make()
    with warnings.catch_warnings(), pytest.raises(bw.MismatchError, match="rank 0 goes on with epoch 0"):  # noqa: PT012
        warnings.simplefilter("ignore")
        for epoch in range(2):
            loader.set_epoch(epoch * rank)
            for _ in loader:
                sync()


@on_ranks(2)
def test_validation_on_one_rank_does_not_hang_and_is_named_once_the_others_have_gone_past_it(rank, world_size):
    train, validation = make(), make(20)
    list(train)
    if rank == 0:
        with patience(0), no_warning():
            list(validation)
    told = pytest.warns(UserWarning, match="only its share .* other ranks have left out.*shard=None")
    with no_warning() if rank else told:
        for _ in train:
            sync()
    if rank == 1:  # Later loaders are matched by the order in which they first loop.
        list(validation)


@on_ranks(2)
def test_each_fix_that_the_error_names_works(rank, world_size):
    loader = make()
    with no_warning():
        if rank == 0:
            assert rows_of([loader.peek()]) == epoch_of(0)[:1]
            assert len(list(make(shard=None))) == 20
        for epoch in range(2):
            if rank == 0:
                with patience(0):
                    next(iter(loader))
            loader.set_epoch(epoch)
            assert rows_of(loader) == epoch_of(epoch)
        assert rows_of(loader) == epoch_of(2)


class SimulatedGroup:
    """One rank's view of a group of any size, on a real store whose requests are counted."""

    def __init__(self, store, rank, size):
        self.store, self.rank, self.size, self.requests = store, rank, size, 0

    def get_group_store(self):
        return self

    def __getattr__(self, method):
        found = getattr(self.store, method)
        self.requests += 1
        return found

    def agreement(self, restarts=0):
        members = {"get_process_group_ranks": lambda _: list(range(self.size)), "get_rank": lambda: self.rank}
        with (
            mock.patch.multiple(dist, **members),
            mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT=str(restarts)),
        ):
            return agreement.Agreement(self)


def loop(side, epoch=0, steps=4, seed=0):
    """Begins a loop, and returns its steps."""
    with patience(0):
        return side.begin(agreement.Place(epoch, 0), steps, {"seed": seed}, chosen=False)


@pytest.fixture(params=["tcp", "file"])
def store(request, tmp_path):
    if request.param == "file":
        return dist.FileStore(str(tmp_path / "store"), -1)
    return dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=datetime.timedelta(seconds=10))


@pytest.mark.parametrize(
    ("first_attempt", "restarts"),
    [([0, 1], (1, 1)), ([0, 1], (0, 0)), ([0, 1], (0, 1)), ([0, 1], (1, 0)), ([0], (1, 1)), ([1], (1, 1))],
    ids=str,
)
@pytest.mark.parametrize("first_back", [0, 1])
def test_a_restart_leaves_no_trace_in_a_store_that_outlives_it(store, first_attempt, restarts, first_back):
    """Nodes count restarts for themselves, and a rank may have died before its first loop."""
    groups = [SimulatedGroup(store, rank, 2) for rank in first_attempt]
    for group in groups:
        list(loop(group.agreement()))
    next(loop(groups[0].agreement(), seed=5))

    groups = [SimulatedGroup(store, rank, 2) for rank in (first_back, 1 - first_back)]
    with no_warning():
        for seed in (7, 8):
            loops = [loop(group.agreement(restarts[group.rank]), epoch=3, seed=seed) for group in groups]
            assert len(list(zip(*loops, strict=True))) == 4
    loop(groups[0].agreement(), seed=1)
    with pytest.raises(bw.MismatchError, match="the seed is 1"):
        loop(groups[1].agreement(), seed=2)


def test_requests_and_keys_stay_bounded_at_1024_ranks():
    store = dist.HashStore()
    groups = [SimulatedGroup(store, rank, 1024) for rank in range(1024)]
    keys = []
    for _ in range(2):  # A new loader.
        sides = [group.agreement() for group in groups]
        for epoch in range(2):
            groups[0].requests = 0
            assert sum(1 for _ in zip(*(loop(side, epoch, steps=256) for side in sides), strict=True)) == 256
            assert groups[0].requests < 50
            keys.append(store.num_keys())
    assert keys == [1024 + 1] * 4


def test_ranks_that_race_all_stop_at_one_step(store):
    def run(side, seed):
        time.sleep(secrets.randbelow(3) / 1000)
        steps = 0
        try:
            for steps, _ in enumerate(loop(side, steps=20, seed=seed), 1):  # noqa: B007
                meeting.wait(10)
        except bw.MismatchError:
            stops.append(steps)

    groups = [SimulatedGroup(store, rank, 4) for rank in range(4)]
    with patience(0), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(30):
            meeting, stops = threading.Barrier(4), []
            threads = [threading.Thread(target=run, args=(group.agreement(), group.rank // 3)) for group in groups]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert stops in ([0] * 4, [1] * 4)


def test_loops_go_on_unchecked_once_the_store_has_gone():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    side = SimulatedGroup(dist.TCPStore("127.0.0.1", server.port), 1, 2).agreement()
    steps = loop(side)
    del server
    with no_warning():
        assert len(list(steps)) == 4
        assert len(list(itertools.islice(loop(side, epoch=1), 4))) == 4
