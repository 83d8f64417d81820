"""The `Bytes` field, for bytes that are stored and given back as they are."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch

from batchwire.codecs.image_files import reader_of
from batchwire.errors import SchemaError
from batchwire.fields.layouts.objects import ObjectLayout
from batchwire.fields.objects import ObjectField
from batchwire.schema import Spec

BYTES = Spec("bytes", torch.uint8, ())


@dataclass(frozen=True)
class Bytes(ObjectField):
    """Bytes of any length, or the contents of a `pathlib.Path`. A batch holds them in a `NonTensorStack`.

    >>> Bytes()
    Bytes()
    """

    kind = "bytes"
    python_type = bytes

    @classmethod
    def layout(cls, spec: Spec) -> ObjectLayout:
        return ObjectLayout(spec, pa.large_binary(), bytes)

    @classmethod
    def kept_spec(cls, former: Spec, value: object, is_untouched: bool) -> Spec | None:
        """Bytes that are an image file are inferred to be an image, as anywhere else."""
        return former if isinstance(value, bytes) and not reader_of(value) else None

    def capture(self, value: object, spec: Spec | None) -> tuple[bytes, Spec]:
        if not isinstance(value, bytes | bytearray | memoryview | Path):
            raise SchemaError(f"found {type(value).__name__} where the field is bytes. Give bytes or a pathlib.Path")
        return value.read_bytes() if isinstance(value, Path) else bytes(value), BYTES
