"""Bytes of any length."""

from typing import Any

import numpy as np
import torch

from batchwire.ffcv.fields.base import Field
from batchwire.ffcv.pipeline.operation import Decoder
from batchwire.ffcv.source import holds_bytes
from batchwire.fields.base import Field as NativeField
from batchwire.fields.ragged import Ragged
from batchwire.schema import Spec


class BytesField(Field):
    """A uint8 array of any length, or `bytes`."""

    def _native(self) -> NativeField:
        return Ragged(torch.uint8, ())  # Unlike `Bytes`, its lengths can be read without its values.

    def _prepared(self, value: Any, row: int) -> object:
        return np.frombuffer(value, np.uint8) if isinstance(value, bytes | bytearray) else value


class BytesDecoder(Decoder):
    """Gives a `BytesField` or a `JSONField` as uint8 `[B, n]`, padded with zeros to the dataset's longest."""

    @staticmethod
    def _reads(stored: Spec) -> bool:
        return holds_bytes(stored)
