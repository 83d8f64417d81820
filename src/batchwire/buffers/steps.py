"""Reads what the buffers' `extend` is given: several steps of each environment."""

from collections.abc import Mapping, Sized
from typing import Any

import torch
from tensordict import TensorDict, is_tensor_collection

from batchwire.batch import nest
from batchwire.buffers.columns import FLAGS, MASK, Columns, Tensors, leaves_of
from batchwire.buffers.tensors import as_mask
from batchwire.errors import SchemaError
from batchwire.schema import key_name


def many_steps(
    steps: Any, mask: Any, num_envs: int, columns: Columns | None, envs: Sized | None = None
) -> tuple[Any, torch.Tensor | None]:
    """Returns the steps as a TensorDict of batch size `[len(envs), T]` or `[T]`, and which of them are real.

    A step is real unless `mask` or its own `("collector", "mask")` is False. `columns` is the schema, if it is fixed.
    """
    count = num_envs if envs is None else len(envs)
    if not is_tensor_collection(steps):
        if not isinstance(steps, Mapping):
            raise SchemaError(f"extend takes a TensorDict or a dict of arrays, not {type(steps).__name__}")
        leaves = leaves_of(steps)
        steps = TensorDict(nest(leaves), _batch_size(leaves, count, columns))
    batch = tuple(steps.batch_size)
    if batch[:-1] != (count,) and not (len(batch) == 1 and count == 1):
        fix = f"The first size is {'num_envs' if envs is None else 'the length of envs'}"
        if envs is None and len(batch) == 2:
            fix += f": if those are {batch[0]} environments, make the buffer with num_envs={batch[0]}"
        raise SchemaError(f"extend takes the batch size [{count}, T], with time last, not {list(batch)}. {fix}")
    if "time" in steps.names[:-1]:
        raise SchemaError('extend takes time last, but the first dimension is named "time". Transpose the steps')
    real = None if mask is None else as_mask(mask, batch)
    if steps.get(MASK, None) is None:
        return steps, real
    kept = as_mask(steps.get(MASK), batch)
    return steps.exclude(MASK), kept if real is None else kept & real.to(kept.device)


def _batch_size(leaves: Tensors, count: int, columns: Columns | None) -> torch.Size:
    """Works out the batch size of a dict that has the steps of `count` environments."""
    if not leaves:
        raise SchemaError("the steps have no keys")
    key, first = next(iter(leaves.items()))
    dims = 2 if count > 1 or _has_environments(leaves, columns) else 1
    for other, leaf in leaves.items():
        if leaf.shape[:dims] != first.shape[:dims]:
            raise SchemaError(
                f"{key_name(other)} has shape {list(leaf.shape)}, but {key_name(key)} has {list(first.shape)}. "
                f"Every array must start with [{f'{count}, T' if dims == 2 else 'T'}]"
            )
    return first.shape[:dims]


def _has_environments(leaves: Tensors, columns: Columns | None) -> bool:
    """Whether the arrays for one environment have a dimension before time, which they may leave out."""
    key, first = next(iter(leaves.items()))
    if columns and key in columns.specs:
        return first.ndim == len(columns.specs[key].dims) + 2
    if first.ndim < 2 or any(leaf.shape[:2] != first.shape[:2] for leaf in leaves.values()):
        return False
    # A flag has one value a step, so with more than that the arrays are of several environments.
    return len(first) == 1 or (first.shape[1] > 1 and any(flag in leaves for flag in FLAGS))
