"""Reads what the buffers' `extend` is given: several steps of each environment."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection

from batchwire.batch import nest
from batchwire.buffers.columns import MASK, Columns, Tensors, leaves_of
from batchwire.buffers.tensors import as_mask
from batchwire.errors import SchemaError
from batchwire.schema import key_name


def many_steps(steps: Any, mask: Any, num_envs: int, columns: Columns | None) -> tuple[Any, torch.Tensor | None]:
    """Returns the steps as a TensorDict of batch size `[num_envs, T]` or `[T]`, and which of them are real.

    A step is real unless `mask` or its own `("collector", "mask")` is False. `columns` is the schema, if it is fixed.
    """
    if not is_tensor_collection(steps):
        if not isinstance(steps, Mapping):
            raise SchemaError(f"extend takes a TensorDict or a dict of arrays, not {type(steps).__name__}")
        leaves = leaves_of(steps)
        steps = TensorDict(nest(leaves), _batch_size(leaves, num_envs, columns))
    batch = tuple(steps.batch_size)
    if batch[:-1] != (num_envs,) and not (len(batch) == 1 and num_envs == 1):
        fix = f". For so many environments, make the buffer with num_envs={batch[0]}" if len(batch) == 2 else ""
        raise SchemaError(
            f"extend of {num_envs} environments (num_envs) takes the batch size [{num_envs}, T], with time last, "
            f"not {list(batch)}{fix}"
        )
    if "time" in steps.names[:-1]:
        raise SchemaError('extend takes time last, but the first dimension is named "time". Transpose the steps')
    real = None if mask is None else as_mask(mask, batch)
    if steps.get(MASK, None) is None:
        return steps, real
    kept = as_mask(steps.get(MASK), batch)
    return steps.exclude(MASK), kept if real is None else kept & real.to(kept.device)


def _batch_size(leaves: Tensors, num_envs: int, columns: Columns | None) -> torch.Size:
    """Works out the batch size of a dict. That of one environment is `[T]`, unless every array starts with `[1, T]`."""
    if not leaves:
        raise SchemaError("the steps have no keys")
    key, first = next(iter(leaves.items()))
    dims = 2
    if num_envs == 1 and columns and key in columns.specs:
        dims = 2 if first.ndim == len(columns.specs[key].dims) + 2 else 1
    elif num_envs == 1:
        dims = 2 if first.ndim > 1 and {leaf.shape[:2] for leaf in leaves.values()} == {(1, first.shape[1])} else 1
    for other, leaf in leaves.items():
        if leaf.shape[:dims] != first.shape[:dims]:
            raise SchemaError(
                f"{key_name(other)} has shape {list(leaf.shape)}, but {key_name(key)} has {list(first.shape)}. "
                f"With num_envs={num_envs}, every array must start with [{f'{num_envs}, T' if dims == 2 else 'T'}]"
            )
    return first.shape[:dims]
