"""A short cut for the commonest samples: a flat tuple or dict of tensors, arrays and numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from batchwire.dtypes import carrier
from batchwire.fields.table import layout_of
from batchwire.schema import Key, Spec

_NUMBERS = {int: torch.int64, float: torch.float64, bool: torch.bool}


class PlainSamples:
    """Copies samples that are just like the first straight into columns. Any other is left to the full checks."""

    def __init__(self, first: Any, specs: Mapping[Key, Spec]) -> None:
        self._type, self._names = type(first), tuple(first) if type(first) is dict else None
        values = first.values() if self._names else first
        self._forms = [
            (type(value), getattr(value, "dtype", None), spec.shape)
            for value, spec in zip(values, specs.values(), strict=True)
        ]
        self._specs = specs

    @staticmethod
    def suits(first: Any, specs: Mapping[Key, Spec]) -> bool:
        """Whether a first sample, from which these specs were inferred, is plain."""
        if type(first) not in (tuple, list, dict) or len(first) != len(specs):
            return False
        return all(map(_is_plain, first.values() if type(first) is dict else first, specs.values()))

    def columns(self, rows: int) -> dict[Key, np.ndarray]:
        return {key: np.empty((rows, *spec.dims), carrier(spec.dtype)) for key, spec in self._specs.items()}

    def copy(self, sample: Any, columns: dict[Key, np.ndarray], at: int) -> bool:
        """Returns whether the sample was like the first, and so is in row `at`."""
        if type(sample) is not self._type or (self._names and tuple(sample) != self._names):
            return False
        values = sample.values() if self._names else sample
        try:
            for value, (kind, dtype, shape), column in zip(values, self._forms, columns.values(), strict=True):
                if type(value) is not kind or (dtype is not None and (value.dtype != dtype or value.shape != shape)):
                    return False
                if kind is torch.Tensor:
                    if value.untyped_storage().nbytes() < value.nbytes:  # It may have been resized.
                        return False
                    value = value.numpy()
                column[at] = value
        except (OverflowError, RuntimeError, TypeError, ValueError):
            return False
        return True


def _is_plain(value: Any, spec: Spec) -> bool:
    if not layout_of(spec).is_fixed or spec.meaning:
        return False
    if type(value) is np.ndarray or isinstance(value, np.number):
        return value.dtype.kind in "iufc"  # The bytes of NumPy's bools need mending.
    return type(value) is torch.Tensor or _NUMBERS.get(type(value)) == spec.dtype
