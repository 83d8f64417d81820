"""Turns what the buffers are given into plain tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from batchwire.batch import CPU
from batchwire.dtypes import dtype_name, has_data
from batchwire.errors import SchemaError
from batchwire.schema import Key


def as_tensor(name: str, value: Any) -> torch.Tensor:
    """Returns a tensor as it is, and converts anything else as NumPy reads it."""
    if isinstance(value, torch.Tensor):
        return value
    try:
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError, RuntimeError):
        raise SchemaError(f"{name} must be a tensor or an array of numbers, not this {type(value).__name__}") from None


def parts_of(value: Any, key: Key) -> dict[Key, Any]:
    """Returns the arrays of a value of a Gymnasium space by key. A tuple's items are under "0", "1", ..."""
    if not isinstance(value, Mapping | tuple):
        return {key: value}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {at: array for name, child in items for at, array in parts_of(child, (*key, str(name))).items()}


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor with its values in plain, contiguous CPU memory, for a kernel to read at its address."""
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_neg() or tensor.is_conj()):
        return tensor
    return tensor.detach().to(CPU).resolve_conj().resolve_neg().contiguous()


def as_index(index: Any) -> torch.Tensor:
    tensor = index if type(index) is torch.Tensor else as_tensor("index", index)
    if not has_data(tensor):
        raise SchemaError("index must be a dense tensor with data")
    if tensor.dtype != torch.int64:
        raise SchemaError(f'index must be the int64 "index" of a sample, not {tensor.dtype}')
    return tensor


def as_mask(mask: Any, batch: tuple[int, ...]) -> torch.Tensor:
    """Returns a bool tensor of shape `batch`. The mask may have one more dimension of size 1."""
    tensor = as_tensor("mask", mask)
    if type(tensor) is not torch.Tensor and not has_data(tensor):
        raise SchemaError(f"mask is not a dense tensor with data, but a {type(tensor).__name__}. Give a plain tensor")
    if tensor.dtype != torch.bool or tensor.shape not in (batch, (*batch, 1)):
        raise SchemaError(f"mask must be bool {list(batch)}, not {dtype_name(tensor.dtype)} {list(tensor.shape)}")
    return tensor if tensor.shape == batch else tensor.squeeze(-1)


def spread(marks: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
    """Gives one value a step as many dimensions as the leaf has, so that it broadcasts over the leaf's own."""
    return marks.reshape(marks.shape + (1,) * (leaf.ndim - marks.ndim))
