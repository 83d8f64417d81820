"""Chooses the sampler and the order that a loader's arguments describe, and refuses those that do not go together."""

import sys
from typing import Any, NamedTuple

from batchwire.arguments import integer
from batchwire.data import opening
from batchwire.data.dataset import source_of
from batchwire.data.source import Source
from batchwire.data.views.mixture import mixture_in
from batchwire.errors import PlanError
from batchwire.loading.planning.plan import Request, make_plan
from batchwire.loading.planning.scope import expand
from batchwire.loading.sampling.base import ShardedSampler
from batchwire.loading.sampling.budgeted import Budget, BudgetedSampler
from batchwire.loading.sampling.indexed import IndexedSampler
from batchwire.loading.sampling.mixed import MixedOrder
from batchwire.loading.sampling.order import (
    FunctionOrder,
    Order,
    PlainOrder,
    ShuffledOrder,
    WeightedOrder,
    checked_rows,
)
from batchwire.loading.sampling.quasi import QuasiOrder
from batchwire.loading.sampling.sharding import Sharding
from batchwire.loading.sampling.stream import Stream, as_stream
from batchwire.loading.sampling.streaming import StreamSampler
from batchwire.processes import Processes
from batchwire.schema import Key, Schema, key_name
from batchwire.stages.base import Stage
from batchwire.stages.segments import Segmenting
from batchwire.stages.sequences import length_multiples

_OF_NUMBERED_ROWS = ("max_tokens", "indices", "weights", "order", "window_bytes")


class Sampling(NamedTuple):
    """The arguments of a loader that its sampler is made from, under their own names."""

    dataset: Any
    """What `opened` has made of it."""
    batch_size: int | None
    """It is `None` only under `max_tokens`."""
    max_tokens: int | None
    shuffle: Any
    drop_last: bool
    seed: int
    indices: Any
    weights: Any
    order: Any
    window_bytes: int | None
    num_workers: int | None

    def first_given(self, *names: str) -> str | None:
        return next((name for name in names if getattr(self, name) is not None), None)


def opened(dataset: Any, keys: list[Key] | None) -> Any:
    """Returns a loader's `dataset` as a replay buffer, a `Stream` or a `Dataset`."""
    return dataset if _is_replay_buffer(dataset) else as_stream(dataset) or opening.open_to_load(dataset, keys)


def _is_replay_buffer(dataset: Any) -> bool:
    """The buffers are slow to import, and a program that has one has imported them."""
    module = sys.modules.get("batchwire.buffers.replay")
    return isinstance(dataset, getattr(module, "ReplayBuffer", ()))


def sampler_for(given: Sampling, request: Request, sharding: Sharding, processes: Processes) -> ShardedSampler:
    """Returns the sampler for a stream, a replay buffer or numbered rows."""
    if isinstance(given.dataset, Stream):
        return _for_stream(given, sharding, processes)
    if _is_replay_buffer(given.dataset):
        return _for_replay(given, request, sharding)
    if given.shuffle not in (True, False, None, "quasi"):
        raise PlanError(f'shuffle must be True, False or "quasi", not {given.shuffle!r}')
    source = source_of(given.dataset)
    window_bytes = source.read_ahead.window_bytes() if given.window_bytes is None else given.window_bytes
    window_bytes = integer("window_bytes", window_bytes, 1)
    if given.max_tokens is None:
        order = _order(source, given, window_bytes)
        return IndexedSampler(source, order, sharding, given.batch_size or 1, given.drop_last, window_bytes)
    _refuse_orders_under_a_budget(given)
    rows = None if given.indices is None else checked_rows("indices", given.indices, len(source))
    budget, shuffle = _budget(source, given.max_tokens, given.batch_size, request), bool(given.shuffle)
    return BudgetedSampler(source, budget, shuffle, given.seed, rows, sharding, given.drop_last, window_bytes)


def _for_stream(given: Sampling, sharding: Sharding, processes: Processes) -> ShardedSampler:
    if given.shuffle:
        raise PlanError("a stream has no rows to shuffle. Pass batchwire.stream(data, shuffle_buffer=10_000) instead")
    name = given.first_given(*_OF_NUMBERED_ROWS)
    if name:
        raise PlanError(f"{name}= needs numbered rows, which a stream lacks. Leave it out, or pack the stream first")
    return StreamSampler(given.dataset, sharding, given.batch_size or 1, given.drop_last, given.seed, processes)


def _for_replay(given: Sampling, request: Request, sharding: Sharding) -> ShardedSampler:
    from batchwire.loading.sampling.replaying import ReplaySampler  # It imports the buffers.

    name = given.first_given(*_OF_NUMBERED_ROWS)
    if isinstance(given.shuffle, str):  # `shuffle=True` passes, since it says what a replay buffer does anyway.
        name = "shuffle"
    elif request.return_index:
        name = "return_index"
    if name:
        raise PlanError(
            f'{name}= is not for a replay buffer, which draws its own samples and gives their "index". Leave it out'
        )
    return ReplaySampler(given.dataset, sharding, given.batch_size or 1, given.seed, given.num_workers != 0)


def _order(source: Source, given: Sampling, window_bytes: int) -> Order:
    is_quasi, seed, drawn_by = given.shuffle == "quasi", given.seed, given.first_given("weights", "order")
    if is_quasi and drawn_by:
        raise PlanError(
            f'shuffle="quasi" reads runs of neighbouring rows, so it cannot follow {drawn_by}=. Leave one of them out. '
            "To see some rows more often, repeat them in indices="
        )
    mixture, _ = mixture_in(source)
    if mixture is not None and given.indices is None and not drawn_by:
        return MixedOrder.of_rows(mixture, given.shuffle, seed, window_bytes)
    rows = None if given.indices is None else checked_rows("indices", given.indices, len(source))
    if is_quasi:
        return QuasiOrder(source, seed, rows, window_bytes)
    if given.order is not None:
        if not callable(given.order) or given.shuffle or given.first_given("indices", "weights"):
            raise PlanError("order must be a function order(epoch, rng), without shuffle, indices or weights")
        return FunctionOrder(len(source), seed, given.order)
    if given.weights is not None:
        return WeightedOrder(len(source), seed, rows, given.weights)
    return ShuffledOrder(len(source), seed, rows) if given.shuffle else PlainOrder(len(source), seed, rows)


def _refuse_orders_under_a_budget(given: Sampling) -> None:
    if given.shuffle == "quasi":
        raise PlanError(
            'max_tokens= takes rows of like length from all over the data, so it cannot follow shuffle="quasi". '
            "Use shuffle=True, or dataset.pack_sequences with batch_size="
        )
    name = given.first_given("weights", "order")
    if name:
        raise PlanError(
            f"max_tokens= cannot follow {name}=, under which the number of steps would vary by epoch. List the rows in "
            "indices=, or give parts of the data their shares with batchwire.mix"
        )


def _budget(source: Source, max_tokens: int, most_rows: int | None, request: Request) -> Budget:
    keys = source.specs if request.keys is None else expand(request.keys, source.specs, "keys=")
    specs = {key: source.specs[key] for key in keys}
    multiples = length_multiples(specs, request.stages)
    if not multiples:
        raise PlanError(
            f"max_tokens= goes by the lengths of rows, but there is no ragged key in {Schema(specs)}. Use batch_size=, "
            "or declare fields.Ragged()"
        )
    least_width = 1  # An empty row counts as one, or a batch could have any number of rows.
    # A key that is cut into segments has one width in every batch, whatever its stored lengths are.
    cuts = any(isinstance(stage, Segmenting) for stage in request.stages)
    for key, spec in make_plan(source, request).staged.items() if cuts else ():
        if key in multiples and spec.pad_to:
            width = spec.pad_to + -spec.pad_to % multiples.pop(key)
            if width > max_tokens:
                raise PlanError(f"has rows of {width} items, which is over max_tokens={max_tokens}").at(key=key)
            least_width = max(least_width, width)
    return Budget(max_tokens, most_rows, multiples, least_width)


def check_new_stages(sampler: ShardedSampler, stages: list[Stage]) -> None:
    """A budget's batches are already formed, and have room only for the padding that they were formed with."""
    if not isinstance(sampler, BudgetedSampler):
        return
    budget = sampler.budget
    for key, multiple in length_multiples({key: sampler.source.specs[key] for key in budget.multiples}, stages).items():
        if budget.multiples[key] % multiple:
            raise PlanError(
                f"set_stages: multiple={multiple} could take {key_name(key)} over max_tokens={budget.max_tokens}. "
                f"The batches were formed for multiple={budget.multiples[key]}, so give these stages to a new loader"
            )
