"""What the fields of the encoded layout share. A *picture* is an image or a mask."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from batchwire.codecs import image_files
from batchwire.errors import DamagedImageError, FormatError, SchemaError
from batchwire.fields.base import are_sides
from batchwire.native.refs import MAX_PIXELS, RAW, VIDEO, StoredImage
from batchwire.schema import Spec, quote


class File(NamedTuple):
    """An image file that is yet to be decoded."""

    data: bytes
    path: Path | None

    @classmethod
    def of(cls, value: bytes | bytearray | Path) -> "File":
        return cls(value.read_bytes(), value) if isinstance(value, Path) else cls(bytes(value), None)

    @property
    def is_jpeg(self) -> bool:
        return self.data.startswith(image_files.JPEG_MAGIC)

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        """Makes errors about the data name the file."""
        try:
            yield
        except (FormatError, SchemaError) as error:
            fix = "" if image_files.reader_of(self.data) else ". If it is no picture, pass fields.Bytes()"
            error_type = DamagedImageError if isinstance(error, DamagedImageError) else SchemaError
            raise error_type(f"{quote(self.path) if self.path else 'the bytes'}: {error}{fix}") from error


Captured: TypeAlias = File | StoredImage


def picture_bytes(captured: Captured, spec: Spec, keeps_jpegs: bool) -> int:
    """The bytes that a picture will be stored in. As pixels, it can take a thousand times its file's size."""
    pixel_bytes = spec.channels * spec.dtype.itemsize
    if isinstance(captured, StoredImage):
        is_kept = captured.encoding == RAW or (captured.encoding != VIDEO and captured.channels == spec.channels)
        return len(captured.data) if is_kept else captured.height * captured.width * pixel_bytes
    if not (captured.is_jpeg and keeps_jpegs):
        with contextlib.suppress(FormatError):  # `encode` reports that.
            height, width = image_files.declared_size(captured.data)
            return max(height * width * pixel_bytes, len(captured.data))
    return len(captured.data)


def with_sizes(spec: Spec, entry: Mapping[str, Any], is_valid: bool) -> Spec | None:
    """A picture's spec with the size or the extent in its manifest's entry. `None` if those or the rest are invalid."""
    sizes = [(height, width) for height, width in entry.get("extent", [spec.shape[-2:]])]
    if not (is_valid and sizes and all(are_sides(size, 1, MAX_PIXELS) for size in sizes)):
        return None
    return spec.sized(None).covering(sizes)
