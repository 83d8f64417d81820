"""Checks the loader's arguments, and turns them into what the engine takes."""

import contextlib
import multiprocessing
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from batchwire.arguments import Checks, integer
from batchwire.data.source import Source
from batchwire.data.views.mixture import mixture_in
from batchwire.dtypes import as_dtype
from batchwire.errors import PlanError
from batchwire.loading.planning.scope import expand
from batchwire.loading.sampling.budgeted import Budget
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
from batchwire.processes import Processes
from batchwire.schema import Key, Schema, key_name
from batchwire.stages.base import Stage
from batchwire.stages.sequences import length_multiples

_INSTEAD = {
    "sampler": "Use shuffle=, indices=, weights= or order=; sharding is automatic",
    "batch_sampler": "Use batch_size= or max_tokens= with shuffle=, indices=, weights= or order=",
    "collate_fn": "Batches are TensorDicts; use stages= to change them",
    "generator": "Use seed=",
    "worker_init_fn": "Randomness comes from seed=. Do the rest at the first sample, where get_worker_info() works",
    "pin_memory": 'Pass device="cuda", which pins by itself',
}


class _Default(int):
    """A default that can be told from the same number given by the user."""


ONE_ROW = _Default(1)


def refuse_unknown(arguments: Mapping[str, object]) -> None:
    for name in arguments:
        raise TypeError(f"Loader has no argument {name!r}. {_INSTEAD.get(name, 'Leave it out')}")


def as_stages(stages: Iterable[Stage]) -> list[Stage]:
    if not isinstance(stages, Iterable):
        raise PlanError(f"stages must be a list, such as [{stages!r}]")
    return list(stages)


def as_processes(number: Any, context: Any, persistent: Any) -> Processes:
    count = 0 if number is None else integer("processes", number, 0)
    if not count and (context is not None or persistent):
        raise TypeError("multiprocessing_context= and persistent_workers= are for processes=. Pass that, or neither")
    methods = multiprocessing.get_all_start_methods()
    if not (context is None or context in methods or isinstance(context, multiprocessing.context.BaseContext)):
        raise PlanError(f"multiprocessing_context must be a context or one of {methods}, not {context!r}")
    return Processes(count, context, bool(persistent), is_default=number is None)


def refuse_orders(shuffle: Any, **arguments: Any) -> None:
    """Refuses, for a stream, the arguments that choose among numbered rows."""
    if shuffle:
        raise PlanError("a stream has no rows to shuffle. Pass batchwire.stream(data, shuffle_buffer=10_000) instead")
    for name in (name for name, value in arguments.items() if value is not None):
        raise PlanError(f"{name}= needs numbered rows, which a stream lacks. Leave it out, or pack the stream first")


def refuse_for_replay(shuffle: Any, return_index: Any, **arguments: Any) -> None:
    """`shuffle=True` is let pass, since it says what a replay buffer does anyway."""
    arguments |= {"shuffle": shuffle if isinstance(shuffle, str) else None, "return_index": return_index or None}
    for name in (name for name, value in arguments.items() if value is not None):
        raise PlanError(
            f'{name}= is not for a replay buffer, which draws its own samples and gives their "index". Leave it out'
        )


def as_order(
    source: Source, shuffle: Any, seed: int, indices: Any, weights: Any, function: Any, window_bytes: int
) -> Order:
    """Returns the order that a loader's arguments describe together."""
    is_quasi = isinstance(shuffle, str) and shuffle == "quasi"
    if is_quasi and (weights is not None or function is not None):
        raise PlanError(
            f'shuffle="quasi" reads runs of neighbouring rows, so it cannot follow '
            f"{'order' if weights is None else 'weights'}=. Leave one of them out. "
            "To see some rows more often, repeat them in indices="
        )
    _check_shuffle(shuffle)
    mixture, _ = mixture_in(source)
    if mixture is not None and indices is None and weights is None and function is None:
        return MixedOrder.of_rows(mixture, shuffle, seed, window_bytes)
    rows = None if indices is None else checked_rows("indices", indices, len(source))
    if is_quasi:
        return QuasiOrder(source, seed, rows, window_bytes)
    if function is not None:
        if not callable(function) or shuffle or indices is not None or weights is not None:
            raise PlanError("order must be a function order(epoch, rng), without shuffle, indices or weights")
        return FunctionOrder(len(source), seed, function)
    if weights is not None:
        return WeightedOrder(len(source), seed, rows, weights)
    return ShuffledOrder(len(source), seed, rows) if shuffle else PlainOrder(len(source), seed, rows)


def _check_shuffle(shuffle: Any) -> None:
    if shuffle not in (True, False, None, "quasi"):
        raise PlanError(f'shuffle must be True, False or "quasi", not {shuffle!r}')


def as_sizes(batch_size: Any, max_tokens: Any) -> tuple[int | None, int | None]:
    """Returns both arguments. Under a budget, `batch_size` is `None` unless it was given."""
    if max_tokens is None:
        return integer("batch_size", batch_size, 1), None
    is_given = batch_size is not None and not isinstance(batch_size, _Default)
    size = Checks(bits=40).integer
    return size("batch_size", batch_size, 1) if is_given else None, size("max_tokens", max_tokens, 1)


def as_budget(
    source: Source, max_tokens: int, most_rows: int | None, keys: list[Key] | None, stages: list[Stage]
) -> Budget:
    specs = {key: source.specs[key] for key in (source.specs if keys is None else expand(keys, source.specs, "keys="))}
    multiples = length_multiples(specs, stages)
    if not multiples:
        raise PlanError(
            f"max_tokens= goes by the lengths of rows, but there is no ragged key in {Schema(specs)}. Use batch_size=, "
            "or declare fields.Ragged()"
        )
    return Budget(max_tokens, most_rows, multiples)


def refuse_wider_padding(source: Source, budget: Budget, stages: list[Stage]) -> None:
    """Batches that are already formed have room only for the padding that they were formed with."""
    for key, multiple in length_multiples({key: source.specs[key] for key in budget.multiples}, stages).items():
        if budget.multiples[key] % multiple:
            raise PlanError(
                f"set_stages: multiple={multiple} could take {key_name(key)} over max_tokens={budget.max_tokens}. "
                f"The batches were formed for multiple={budget.multiples[key]}, so give these stages to a new loader"
            )


def as_budgeted_rows(source: Source, shuffle: Any, indices: Any, **others: Any) -> np.ndarray | None:
    """Returns `indices`, and refuses the orders that a budget cannot follow."""
    _check_shuffle(shuffle)
    if shuffle == "quasi":
        raise PlanError(
            'max_tokens= takes rows of like length from all over the data, so it cannot follow shuffle="quasi". '
            "Use shuffle=True, or dataset.pack_sequences with batch_size="
        )
    for name in (name for name, value in others.items() if value is not None):
        raise PlanError(
            f"max_tokens= cannot follow {name}=, under which the number of steps would vary by epoch. List the rows in "
            "indices=, or give parts of the data their shares with batchwire.mix"
        )
    return None if indices is None else checked_rows("indices", indices, len(source))


def as_device(device: Any) -> torch.device:
    try:
        checked = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise PlanError(f"device={device!r}: {error}") from None
    if checked.type == "cuda" and (checked.index or 0) >= torch.cuda.device_count():
        raise PlanError(f"device={device!r}, but torch sees {torch.cuda.device_count()} CUDA device(s)")
    return checked


def is_dtype(target: Any) -> bool:
    with contextlib.suppress(TypeError):
        return bool(isinstance(target, Mapping) or as_dtype(target))
    return False


def placement_of(model: torch.nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """Returns the device and dtype for a model's inputs, which are those of its first floating parameter."""
    tensors = [*model.parameters(), *model.buffers()]
    if not tensors:
        raise PlanError("the model has no parameters to follow. Pass a device or a dtype")
    # float8 weights take wider inputs.
    floating = next((tensor for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1), None)
    return (tensors[0].device, None) if floating is None else (floating.device, floating.dtype)
