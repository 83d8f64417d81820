"""Files as mapped bytes."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchwire.errors import FormatError, SchemaError
from batchwire.jit import Bytes
from batchwire.schema import quote

_PIECES, _PIECE_BYTES = 32, 4096


def map_file(path: Path) -> Bytes:
    """The mapping holds no descriptor, so any number of shards can be open."""
    with pa.memory_map(bytes(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def sampled_digest(data: Bytes) -> bytes:
    """Of the size and of pieces from the first byte to the last, so that it is quick at any size."""
    digest = hashlib.sha256(str(len(data)).encode())
    for start in np.linspace(0, max(0, len(data) - _PIECE_BYTES), _PIECES, dtype=np.int64):
        digest.update(data[start : start + _PIECE_BYTES].data)
    return digest.digest()


@contextlib.contextmanager
def naming_file(path: Path, *damage: type[Exception]) -> Iterator[None]:
    """Makes errors name the file. `damage` is what a library raises for a file that it cannot parse."""
    unreadable: tuple[type[Exception], ...] = (OSError, *damage)
    try:
        yield
    except (FormatError, SchemaError) as error:
        raise type(error)(f"{quote(path)}: {error}") from error
    except unreadable as error:
        raise FormatError(f"{quote(path)} is damaged or unreadable: {quote(error)}") from error
