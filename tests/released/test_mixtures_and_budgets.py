"""Mixtures and token budgets give the rows that they gave when they were added, and go on from the states of then."""

import json

import pytest

import batchwire as bw
from batchwire import stages as S
from tests.helpers import numbers
from tests.released.pins import pinned_file, pinned_value
from tests.released.test_orders import assert_as_released, resumed, state_after

LENGTHS = [1 + row * row % 23 for row in range(30)] + [128 + row % 7 for row in range(11)]
WEIGHTS = {"web": 0.6, "code": 0.3, "maths": 0.1}
SHARDS = [None, (0, 2), (2, 3)]


def documents():
    samples = [{"row": row, "input_ids": [1] * length} for row, length in enumerate(LENGTHS)]
    return bw.open(samples, fields={"input_ids": bw.fields.Ragged()})


def mixture(data, weights=WEIGHTS):
    rows = {"web": slice(0, 25), "code": slice(25, 38), "maths": slice(38, 41)}
    return bw.mix({name: data.select(rows[name]) for name in WEIGHTS}, weights)


MIXTURES = {
    "mixture": {},
    "mixture, shuffle": {"shuffle": True},
    "mixture, shuffle, drop_last": {"shuffle": True, "drop_last": True},
    "mixture, quasi": {"shuffle": "quasi", "window_bytes": 3 * 96},
}
BUDGETS = {
    "budget": {},
    "budget, shuffle": {"shuffle": True},
    "budget, shuffle, drop_last": {"shuffle": True, "drop_last": True},
    "budget, cap, multiple": {"shuffle": True, "batch_size": 5, "stages": [S.PadSequences(multiple=8)]},
    "budget, indices": {"shuffle": True, "indices": [*range(40, 0, -2), 4]},
    "budget, mixture": {"shuffle": True},
}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_gives_the_rows_that_it_first_gave(name):
    def make(batch_size, shard):
        return bw.Loader(
            mixture(bw.open(numbers(41))), batch_size, shard=shard, num_workers=0, seed=5, **MIXTURES[name]
        )

    assert_as_released(name, make, SHARDS)


@pytest.mark.filterwarnings("ignore:.*some batches have size 0")
@pytest.mark.parametrize("name", BUDGETS)
def test_a_budget_gives_the_batches_that_it_first_gave(name):
    data = mixture(documents()) if "mixture" in name else documents()

    def make(_, shard):
        return bw.Loader(data, max_tokens=280, shard=shard, num_workers=0, seed=5, **BUDGETS[name])

    assert_as_released(name, make, SHARDS)


FROZEN_STATES = {
    "mixture": lambda weights, shard: bw.Loader(
        mixture(bw.open(numbers(41)), weights), 3, "quasi", window_bytes=3 * 96, shard=shard
    ),
    "budget": lambda weights, shard: bw.Loader(documents(), max_tokens=280, shuffle=True, shard=shard),
}


@pytest.mark.parametrize("name", FROZEN_STATES)
def test_a_frozen_state_is_still_saved_and_goes_on_as_it_did_at_another_size_and_under_other_weights(name):
    before = FROZEN_STATES[name](WEIGHTS, (0, 2))
    before.set_epoch(1)
    state = state_after(before, 2)
    path = pinned_file(f"loader-state-1-{name}.json", lambda path: path.write_text(json.dumps(state) + "\n"))
    assert state == json.loads(path.read_text())
    rows = resumed(FROZEN_STATES[name]([1, 2, 1], (1, 3)), state)
    assert rows == pinned_value("orders-1.jsonl", f"frozen state, {name}", lambda: rows)
