"""Every spelling of a dtype, and how each torch dtype is held in NumPy."""

import functools
import math
import re
from typing import Any, TypeAlias

import numpy as np
import torch

DTypeLike: TypeAlias = torch.dtype | np.dtype[Any] | type | str

FULL_SCALE = {torch.uint8: 255, torch.uint16: 65535}
"""The value of white in images of each integer dtype."""

# NumPy reads "float" as float64 and torch as float32.
_AMBIGUOUS = frozenset({"float", "int", "complex"})
# Not asked of NumPy, to which ml_dtypes adds names that torch cannot exchange with it.
_IN_NUMPY = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


def as_dtype(spelling: DTypeLike) -> torch.dtype:
    """The torch dtype meant by `torch.int64`, `np.int64`, `"int64"` or `int`; else a `TypeError`."""
    if isinstance(spelling, torch.dtype):
        return spelling
    if isinstance(spelling, str):
        if spelling in _AMBIGUOUS:
            raise TypeError(f'dtype "{spelling}" has one width in NumPy and another in torch; add the width')
        named = vars(torch).get(spelling.removeprefix("torch."))
        if isinstance(named, torch.dtype):
            return named
    try:
        named = None if spelling is None else vars(torch).get(np.dtype(spelling).name)
    except TypeError:
        named = None
    if not isinstance(named, torch.dtype):
        raise TypeError(f'{spelling!r} is not a dtype that torch has, such as torch.float32 or "int64"')
    return named


def dtype_name(dtype: torch.dtype) -> str:
    """The name used in messages and stored files, such as `float32`."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def carrier(dtype: torch.dtype) -> np.dtype[Any]:
    """NumPy's twin of `dtype`, or an unsigned integer of its width where there is none (bfloat16)."""
    name = dtype_name(dtype)
    return np.dtype(name if _IN_NUMPY.fullmatch(name) else f"u{dtype.itemsize}")


def holds(dtype: torch.dtype, value: float) -> bool:
    """Whether the dtype can hold the value. A floating dtype may round it, but not past its range."""
    try:
        held = torch.tensor(value, dtype=dtype, device="cpu").item()
        if dtype.is_floating_point or dtype.is_complex:
            return abs(value) <= torch.finfo(dtype).max or held == value or math.isnan(value)
    except (OverflowError, RuntimeError, ValueError):
        return False
    return held == value


def has_data(tensor: torch.Tensor) -> bool:
    """Whether its values lie at its address. Those of a subclass that wraps others, such as a DTensor, do not."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return False
    if type(tensor) is torch.Tensor or not tensor.numel():
        return True
    return tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()


def fits_storage(tensor: torch.Tensor) -> bool:
    """Whether a dense tensor's storage still has all its values. `untyped_storage().resize_` can take them away."""
    last = sum((side - 1) * stride for side, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    return not tensor.numel() or bool(needed <= tensor.untyped_storage().nbytes())


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's bits as an array of its carrier dtype, sharing memory where that is possible."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    return plain.view(as_dtype(carrier(tensor.dtype))).numpy()


def to_torch(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `to_numpy`. The result is on the CPU, whatever torch's default device."""
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
