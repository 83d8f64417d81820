"""Turns what the buffers are given into plain tensors."""

from typing import Any

import numpy as np
import torch

from batchwire.batch import CPU
from batchwire.dtypes import dtype_name, has_data
from batchwire.errors import SchemaError


def as_tensor(name: str, value: Any) -> torch.Tensor:
    """Returns a tensor as it is, and converts anything else as NumPy reads it."""
    if isinstance(value, torch.Tensor):
        return value
    try:
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError, RuntimeError):
        raise SchemaError(f"{name} must be a tensor or an array of numbers, not this {type(value).__name__}") from None


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor with its values in plain, contiguous CPU memory, for a kernel to read at its address."""
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_neg() or tensor.is_conj()):
        return tensor
    return tensor.detach().to(CPU).resolve_conj().resolve_neg().contiguous()


def as_mask(mask: Any, batch: tuple[int, ...]) -> torch.Tensor:
    """Returns a bool tensor of shape `batch`. The mask may have one more dimension of size 1."""
    tensor = as_tensor("mask", mask)
    if type(tensor) is not torch.Tensor and not has_data(tensor):
        raise SchemaError(f"mask is not a dense tensor with data, but a {type(tensor).__name__}. Give a plain tensor")
    if tensor.dtype != torch.bool or tensor.shape not in (batch, (*batch, 1)):
        raise SchemaError(f"mask must be bool {list(batch)}, not {dtype_name(tensor.dtype)} {list(tensor.shape)}")
    return tensor if tensor.shape == batch else tensor.squeeze(-1)
