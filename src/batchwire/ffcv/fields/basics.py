"""The fields and decoders for single numbers."""

from typing import Any

import torch

from batchwire.ffcv.fields.base import Field
from batchwire.ffcv.pipeline.operation import Decoder
from batchwire.fields.array import Array
from batchwire.schema import Spec


def _number(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


class IntField(Field):
    """An int64. A value of any numeric type is taken if it is a whole number."""

    def _native(self) -> Array:
        return Array(torch.int64, ())

    def _prepared(self, value: Any, row: int) -> object:
        number = _number(value)
        return int(number) if isinstance(number, bool | float) and float(number).is_integer() else number


class FloatField(Field):
    """A float64."""

    def _native(self) -> Array:
        return Array(torch.float64, ())

    def _prepared(self, value: Any, row: int) -> object:
        number = _number(value)
        return float(number) if isinstance(number, bool) else number


class IntDecoder(Decoder):
    """Gives an `IntField` as int64 `[B, 1]`."""

    @staticmethod
    def _reads(stored: Spec) -> bool:
        return stored == Spec("array", torch.int64, ())


class FloatDecoder(Decoder):
    """Gives a `FloatField` as float64 `[B, 1]`."""

    @staticmethod
    def _reads(stored: Spec) -> bool:
        return stored == Spec("array", torch.float64, ())
