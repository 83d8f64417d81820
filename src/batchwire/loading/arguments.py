"""Checks each of the loader's arguments by itself. `samplers.py` checks those that choose the samples together."""

import contextlib
import multiprocessing
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from batchwire.arguments import Checks, integer
from batchwire.dtypes import as_dtype
from batchwire.errors import PlanError
from batchwire.processes import Processes
from batchwire.stages.base import Stage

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


def as_sizes(batch_size: Any, max_tokens: Any) -> tuple[int | None, int | None]:
    """Returns both arguments. Under a budget, `batch_size` is `None` unless it was given."""
    if max_tokens is None:
        return integer("batch_size", batch_size, 1), None
    is_given = batch_size is not None and not isinstance(batch_size, _Default)
    size = Checks(bits=40).integer
    return size("batch_size", batch_size, 1) if is_given else None, size("max_tokens", max_tokens, 1)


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
