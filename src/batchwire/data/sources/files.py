"""Files as mapped bytes."""

import contextlib
import hashlib
import mmap
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from batchwire.errors import FormatError, SchemaError
from batchwire.files import NO_ROOM
from batchwire.native.jit import Bytes
from batchwire.schema import quote

_PIECES, _PIECE_BYTES = 32, 4096


def map_file(path: Path) -> Bytes:
    """Maps a file. The mapping holds no descriptor, so any number of shards can be open."""
    with pa.memory_map(bytes(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def unpacked(write: Callable[[IO[bytes]], object]) -> Bytes:
    """What `write` writes, mapped from a temporary file that lasts only as long as the mapping."""
    try:
        with tempfile.NamedTemporaryFile(prefix="batchwire-") as file:
            write(file)
            file.flush()
            if sys.platform == "win32":  # It refuses to open the file again, and has no low limit on open files.
                return _map_open_file(file)
            return map_file(Path(file.name))
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        message = f"{quote(tempfile.gettempdir())} has no room to unpack compressed data. Point TMPDIR at a larger disk"
        raise OSError(error.errno, message) from error


def _map_open_file(file: IO[bytes]) -> Bytes:
    """The mapping keeps a descriptor of its own. An empty file cannot be mapped."""
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"", np.uint8)


def sampled_digest(data: Bytes) -> bytes:
    """A digest of the size and of some pieces from the first byte to the last, which is quick at any size."""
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
        raise error.at(quote(path)) from error
    except unreadable as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        raise FormatError(f"{quote(path)} is damaged or unreadable: {quote(error)}") from error
