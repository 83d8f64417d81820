"""Two private helpers of `torch.compile` that make `add` and `sample` quicker, and what serves without them."""

import importlib
from collections.abc import Callable
from typing import Any

import torch


def _private(name: str) -> Any:
    try:
        return getattr(importlib.import_module("torch._C._dynamo.guards"), name)
    except (ImportError, AttributeError):
        return None


def guards_of(leaves: list[torch.Tensor]) -> Any:
    """Returns what tells in one call whether other tensors are laid out as these are, or False if torch lacks it."""
    try:
        return _private("TensorGuards")(*leaves, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except TypeError:
        return False


def _stock_empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def allocator() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """Returns a function that makes an empty CPU tensor from its shape, strides and dtype."""
    return _private("_empty_strided_cpu") or _stock_empty
