"""Every order gives the rows that it gave in the release, and goes on from the release's state."""

import itertools

import numpy as np
import pytest

import batchwire as bw
from batchwire import ffcv
from batchwire.ffcv.loader import OrderOption
from tests.helpers import numbers, pack
from tests.released.pins import pinned_value

ROWS = 41
SOME = [(7 * row) % 37 for row in range(26)] + [3, 3, 40]


def own_order(epoch, rng):
    return np.roll(rng.permutation(ROWS)[:30], epoch)


ORDERS = {
    "plain": {},
    "plain, drop_last": {"drop_last": True},
    "shuffle": {"shuffle": True},
    "shuffle, drop_last": {"shuffle": True, "drop_last": True},
    "shuffle, default seed": {"shuffle": True, "seed": 0},
    "quasi": {"shuffle": "quasi"},
    "quasi, small window": {"shuffle": "quasi", "window_bytes": 160},
    "quasi, small window, drop_last": {"shuffle": "quasi", "window_bytes": 160, "drop_last": True},
    "indices": {"indices": SOME},
    "indices, shuffle": {"indices": SOME, "shuffle": True},
    "indices, quasi": {"indices": SOME, "shuffle": "quasi", "window_bytes": 160},
    "weights": {"weights": [row % 5 for row in range(ROWS)]},
    "weights, indices": {"weights": [1 + row % 3 for row in SOME], "indices": SOME},
    "function": {"order": own_order},
}


def rows_in(batches):
    return [batch["row"].flatten().tolist() for batch in batches]


def epoch_of(loader, epoch):
    loader.set_epoch(epoch)
    return rows_in(loader)


def state_after(loader, steps):
    for _ in itertools.islice(loader, steps):
        pass
    return loader.state_dict()


def resumed(loader, state):
    """The rest of the state's epoch, and the next."""
    loader.load_state_dict(state)
    return [rows_in(loader), rows_in(loader)]


def assert_as_released(name, make, shards):
    """`make(batch_size, shard)` builds the loader. It is stopped on one shard, and again after a resume on another."""

    def observe(states):
        rows = {f"shard {shard}, epoch {n}": epoch_of(make(4, shard), n) for shard in shards for n in (0, 1, 1000)}
        for (stop, state), shard in itertools.product(enumerate(states), shards):
            rows[f"shard {shard}, from stop {stop}"] = resumed(make(3, shard), state)
        return rows

    def record():
        first, second = make(4, shards[-1]), make(2, shards[0])
        first.set_epoch(2)
        states = [state_after(first, 1)]
        second.load_state_dict(states[0])
        states.append(state_after(second, 3))
        return {"states": states, "rows": observe(states)}

    pin = pinned_value("orders-1.jsonl", name, record)
    assert observe(pin["states"]) == pin["rows"]


@pytest.mark.parametrize("name", ORDERS)
def test_an_order_gives_the_rows_of_the_release(name):
    def make(batch_size, shard):
        return bw.Loader(numbers(ROWS), batch_size, shard=shard, num_workers=0, **{"seed": 5, **ORDERS[name]})

    assert_as_released(name, make, [None, (0, 2), (2, 3)])


@pytest.mark.parametrize("order", OrderOption, ids=lambda order: order.name)
@pytest.mark.parametrize("indices", [None, SOME], ids=["all", "indices"])
def test_an_ffcv_order_gives_the_rows_of_the_release(order, indices):
    def make(batch_size, shard):
        return ffcv.Loader(numbers(ROWS), batch_size, order=order, indices=indices)

    assert_as_released(f"ffcv {order.name}{', indices' if indices else ''}", make, [None])


class Counting:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        return {"row": row}


@pytest.mark.parametrize("shuffle", [True, "quasi"])
@pytest.mark.parametrize("length", [2, 1000, 1_281_167, 5 * 10**9])
def test_a_shuffle_of_any_length_begins_as_in_the_release(shuffle, length):
    loader = bw.Loader(Counting(length), 12, shuffle, seed=5, window_bytes=1 << 22, num_workers=0)
    rows = loader.peek()["row"].tolist()
    assert rows == pinned_value("orders-1.jsonl", f"first of {length} rows, shuffle={shuffle}", lambda: rows)


def test_a_shuffled_write_stores_the_rows_in_the_order_of_the_release(tmp_path):
    rows = pack(tmp_path, numbers(ROWS), shuffle=True, seed=5)[:]["row"].tolist()
    assert rows == pinned_value("orders-1.jsonl", "write", lambda: rows)
