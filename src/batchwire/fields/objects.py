"""What the fields of the object layout share."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from batchwire.fields.base import Field
from batchwire.schema import Spec


class ObjectField(Field):
    """A field without arguments whose values are Python values. Each such kind has only one spec."""

    @classmethod
    def of_spec(cls, spec: Spec) -> Self:
        return cls()

    @classmethod
    def spec_of_entry(cls, entry: Mapping[str, Any]) -> Spec:
        return Spec(cls.kind, torch.uint8, ())

    @classmethod
    def spec_of_array(cls, array: np.ndarray, dtype: torch.dtype) -> None:
        return None
