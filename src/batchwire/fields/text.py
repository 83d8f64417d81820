"""The `Text` field, for strings."""

from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import torch

from batchwire.errors import SchemaError
from batchwire.fields.layouts.objects import ObjectLayout, Stored
from batchwire.fields.objects import ObjectField
from batchwire.schema import Spec

TEXT = Spec("text", torch.uint8, ())


@dataclass(frozen=True)
class Text(ObjectField):
    """A string of any length, stored as UTF-8. A batch holds its strings in a `NonTensorStack`.

    >>> Text()
    Text()
    """

    kind = "text"
    python_type = str
    is_plain = True

    @classmethod
    def layout(cls, spec: Spec) -> ObjectLayout:
        return ObjectLayout(spec, pa.large_string(), _parse_text)

    @classmethod
    def inferred(cls, value: Any) -> Self | None:
        return cls() if isinstance(value, str) else None

    def capture(self, value: object, spec: Spec | None) -> tuple[bytes, Spec]:
        if not isinstance(value, str):
            raise SchemaError(f"found {type(value).__name__} where the field is text. Convert it with str()")
        return value.encode(), TEXT


def _parse_text(data: Stored) -> str:
    return str(data, "utf-8")
