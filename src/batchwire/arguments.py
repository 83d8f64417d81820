"""Checks of numbers that users pass."""

import math
import numbers
from typing import Any

import torch

from batchwire.errors import PlanError


def integer(name: str, value: Any, least: float = -math.inf) -> int:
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
