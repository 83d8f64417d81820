"""The file of a saved buffer: an uncompressed zip of a JSON header and raw arrays, replaced whole or not at all."""

import contextlib
import json
import math
import os
import re
import secrets
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from batchwire.errors import FormatError
from batchwire.files import lock, sync, sync_folder
from batchwire.native.jit import Bytes
from batchwire.schema import quote

HEADER = "batchwire-replay.json"
_NAME_IN_FOLDER = "replay.zip"
_NAME_AT = 30  # Where a zip file has the name of its first member.
_HEADER_BYTES = 16 << 20
_CHUNK_BYTES = 4 << 20


def locate(path: str | os.PathLike[str]) -> Path:
    """Returns the file that a path stands for, which in a folder is `replay.zip`."""
    given = Path(path)
    return (given / _NAME_IN_FOLDER if given.is_dir() else given).resolve()


def write(target: Path, header: dict[str, Any], sections: Mapping[str, list[Bytes]], check: Callable[[], None]) -> None:
    """Writes a draft and renames it. `check` runs once the sections were read, and keeps the old file by raising."""
    if target.exists() and not (target.is_file() and (_is_ours(target) or not target.stat().st_size)):
        raise FileExistsError(f"{quote(target)} exists and is not a saved buffer. Save under another name")
    made = [folder for folder in target.parents if not folder.exists()]
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_drafts(target)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):
                lock(file.fileno(), wait=True)
            _fill(file, header, sections)
            check()
            sync(file)
            if sys.platform == "win32":
                file.close()
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    for path in (target, *made):
        sync_folder(path.parent)


def _fill(file: IO[bytes], header: dict[str, Any], sections: Mapping[str, list[Bytes]]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(header, indent=1))
        for name, arrays in sections.items():
            with archive.open(name, "w", force_zip64=True) as member:
                for chunk in _chunks(arrays):
                    member.write(chunk.ravel().data)


def _chunks(arrays: list[Bytes]) -> Iterator[Bytes]:
    for array in arrays:
        count = _CHUNK_BYTES // math.prod(array.shape[1:])
        yield from (array[at : at + count] for at in range(0, len(array), count))


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_NAME_AT + len(HEADER))
    return start.startswith(b"PK") and start[_NAME_AT:] == HEADER.encode()


def _remove_drafts(target: Path) -> None:
    """Removes the drafts that killed saves left, each as large as the buffer. Windows refuses for one that is open."""
    name = re.compile(rf"\.{re.escape(target.name)}\.[0-9a-f]{{16}}\.draft")
    for path in target.parent.iterdir():
        with contextlib.suppress(OSError):
            if name.fullmatch(path.name) and _is_ours(path):
                with path.open("r+b") as file:
                    abandoned = lock(file.fileno(), wait=False) or sys.platform == "win32"
                if abandoned:
                    path.unlink()


class Reader:
    """Gives the header and the sections of an open save."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        if HEADER not in archive.namelist():
            raise FormatError("not a saved replay buffer")
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1 or member.header_offset < 0:
                raise FormatError(f"{quote(member.filename)} is compressed, encrypted or misplaced")
        if self.size(HEADER) > _HEADER_BYTES:
            raise FormatError(f"its header is over {_HEADER_BYTES >> 20} MiB")
        self.header = json.loads(archive.read(HEADER))

    def size(self, name: str) -> int:
        return self._archive.getinfo(name).file_size

    def read(self, name: str, arrays: list[Bytes]) -> None:
        with self._archive.open(name) as member:  # It checks the CRC at the last byte.
            for chunk in _chunks(arrays):
                chunk[:] = np.frombuffer(member.read(chunk.size), np.uint8).reshape(chunk.shape)


@contextlib.contextmanager
def reading(source: Path) -> Iterator[Reader]:
    """Turns whatever damage does inside the block into a `FormatError` that names the file."""
    with source.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield Reader(archive)
        except FormatError as error:
            raise FormatError(f"{quote(source)}: {error}") from None
        except (zipfile.BadZipFile, EOFError, ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
            raise FormatError(f"{quote(source)} is damaged, or is not a saved replay buffer: {error!r}") from error
