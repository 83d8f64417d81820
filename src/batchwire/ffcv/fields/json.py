"""The field for JSON values."""

import json
from typing import Any

import numpy as np
import torch

from batchwire.errors import SchemaError
from batchwire.ffcv.fields.bytes import BytesField
from batchwire.fields.json import Json


class JSONField(BytesField):
    """Whatever `json.dumps` takes, but for NaN and infinity. A batch holds it as bytes, for `unpack`."""

    def _native(self) -> Json:
        return Json()

    def _prepared(self, value: Any, row: int) -> object:
        return json.loads(json.dumps(value))

    @staticmethod
    def unpack(batch: torch.Tensor | np.ndarray) -> Any:
        """The list of values in uint8 `[B, n]`, or the one value in `[n]`, on any device.

        >>> JSONField.unpack(np.frombuffer(b"[1]\\0\\0null\\0", np.uint8).reshape(2, 5))
        [[1], None]
        """
        array = batch.cpu().numpy() if isinstance(batch, torch.Tensor) else np.asarray(batch)
        if array.dtype != np.uint8 or array.ndim not in (1, 2):
            raise SchemaError(f"unpack takes uint8 [B, n] or [n], not {array.dtype} {list(array.shape)}")
        values = [json.loads(row.tobytes().partition(b"\0")[0]) for row in np.atleast_2d(array)]
        return values if array.ndim == 2 else values[0]
