"""Checks on the loader's own arguments."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from batchwire.dtypes import as_dtype
from batchwire.errors import PlanError

_INSTEAD = {
    "sampler": "Use shuffle=, indices=, weights= or order=; sharding is automatic",
    "batch_sampler": "Use batch_size= with shuffle=, indices=, weights= or order=",
    "collate_fn": "Batches are TensorDicts; use stages= to change them",
    "generator": "Use seed=",
    "worker_init_fn": "Workers are threads, and randomness comes from seed=",
    "pin_memory": 'Pass device="cuda", which pins by itself',
}


def refuse_unknown(arguments: Mapping[str, object]) -> None:
    for name in arguments:
        raise TypeError(f"Loader has no argument {name!r}. {_INSTEAD.get(name, 'Leave it out')}")


def refuse_with_quasi(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise PlanError(
                f'shuffle="quasi" reads runs of neighbouring rows, so it cannot follow {name}=. Leave one of them out. '
                "To see some rows more often, repeat them in indices="
            )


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
    """Where a model's inputs go: with its first floating parameter."""
    tensors = [*model.parameters(), *model.buffers()]
    if not tensors:
        raise PlanError("the model has no parameters to follow. Pass a device or a dtype")
    # float8 weights take wider inputs.
    floating = next((tensor for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1), None)
    return (tensors[0].device, None) if floating is None else (floating.device, floating.dtype)
