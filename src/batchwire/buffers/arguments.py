"""Checks of what the buffers are given, steps aside."""

import math
import numbers
from typing import Any

import numpy as np
import torch

from batchwire.batch import CPU
from batchwire.dtypes import dtype_name
from batchwire.errors import PlanError, SchemaError


def whole(name: str, value: Any, least: float = 1) -> int:
    if type(value) is int and value >= least:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        bound = f" of at least {least}" if math.isfinite(least) else ""
        raise PlanError(f"{name} must be an integer{bound}, not {value!r}")
    return int(value)


def number(name: str, value: Any, most: float = 1.0) -> float:
    if type(value) is float and 0 <= value < most:
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= most or math.isinf(value):
        bounds = f"from 0 to {most:g}" if math.isfinite(most) else "that is finite and not negative"
        raise PlanError(f"{name} must be a number {bounds}, not {value!r}")
    return float(value)


def as_tensor(name: str, value: Any) -> torch.Tensor:
    """A tensor as it is, and anything else as NumPy reads it."""
    if isinstance(value, torch.Tensor):
        return value
    try:
        return torch.from_numpy(np.array(value, order="C"))
    except (TypeError, ValueError, RuntimeError):
        raise SchemaError(f"{name} must be a tensor or an array of numbers, not this {type(value).__name__}") from None


def has_data(tensor: torch.Tensor) -> bool:
    """False also for a subclass that wraps other tensors, such as a DTensor: its own address is null."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return False
    if type(tensor) is torch.Tensor or not tensor.numel():
        return True
    return tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with its values in plain, contiguous CPU memory, for a kernel to read at its address."""
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_neg() or tensor.is_conj()):
        return tensor
    return tensor.detach().to(CPU).resolve_conj().resolve_neg().contiguous()


def as_mask(mask: Any, batch: tuple[int, ...]) -> torch.Tensor:
    tensor = as_tensor("mask", mask)
    if type(tensor) is not torch.Tensor and not has_data(tensor):
        raise SchemaError(f"mask is not a dense tensor with data, but a {type(tensor).__name__}. Give a plain tensor")
    if tensor.dtype != torch.bool or tensor.shape not in (batch, (*batch, 1)):
        raise SchemaError(f"mask must be bool {list(batch)}, not {dtype_name(tensor.dtype)} {list(tensor.shape)}")
    return tensor if tensor.shape == batch else tensor.squeeze(-1)
