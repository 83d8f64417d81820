"""The `Text` field."""

from dataclasses import dataclass

import torch

from batchwire.errors import SchemaError
from batchwire.schema import Spec

TEXT = Spec("text", torch.uint8, ())


@dataclass(frozen=True)
class Text:
    """A string of any length, stored as UTF-8. A batch holds its strings in a `NonTensorStack`.

    >>> Text()
    Text()
    """


class TextEncoder:
    spec = TEXT

    def capture(self, value: object) -> bytes:
        if not isinstance(value, str):
            raise SchemaError(f"found {type(value).__name__} where the field is text. Convert it with str()")
        return value.encode()
