"""Reads a manifest or a part from a URL."""

import io
import threading
from http import HTTPStatus
from typing import Any, BinaryIO

from batchwire.data.remote.failures import Failure
from batchwire.data.remote.location import Location
from batchwire.data.store.manifest import MANIFEST, Manifest, Part, check_size
from batchwire.errors import FormatError
from batchwire.schema import quote

PIECE_BYTES = 16 << 20
"""The size of one request, which is all that a failure loses, and all that a download holds in memory."""

_MANIFEST_TRIES = 4  # A mistyped address should not take a minute to report.
_CHECKSUM_TRIES = 3


def read_manifest(location: Location, tries: int = _MANIFEST_TRIES) -> tuple[Manifest, str | None]:
    """The manifest and its ETag, where the store has them. The manifest is never older than the tag."""
    name = location.name(MANIFEST)

    def read(files: Any, path: str) -> tuple[bytes, str | None]:
        files.invalidate_cache()
        found = files.info(path)
        check_size(found["size"] or 0, name)
        return files.cat_file(path), found.get("ETag")

    data, tag = location.request(MANIFEST, read, tries=tries)
    return Manifest.parse(data, name), tag


def download(location: Location, part: Part, stop: threading.Event, file: BinaryIO) -> None:
    """Fills the file with exactly the bytes that the manifest describes, or raises."""
    for tries_left in reversed(range(_CHECKSUM_TRIES)):
        file.seek(0)
        file.truncate()
        reader = PartReader(location, part, stop, file)
        try:
            part.check(io.BufferedReader(reader), location.name(part.file))
            break
        except FormatError:
            if reader.missing or not tries_left:
                raise


class PartReader(io.RawIOBase):
    """An object from its start to one byte past the part's end, if it has that. `copy` is given the same bytes."""

    def __init__(
        self, location: Location, part: Part, stop: threading.Event | None = None, copy: BinaryIO | None = None
    ) -> None:
        self._location, self._part, self._stop, self._copy = location, part, stop, copy
        self._piece, self._fetched, self._ended, self.missing = io.BytesIO(), 0, False, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._piece.readinto(buffer)) and not self._ended:
            self._piece = io.BytesIO(self._next_piece())
        return count

    def _next_piece(self) -> bytes:
        try:
            piece = self._location.request(self._part.file, self._get, self._stop)
        except FileNotFoundError:
            self.missing = True
            raise FormatError(
                f"{quote(self._location.name(self._part.file))} is missing. "
                "If the dataset was overwritten after it was opened, open it again"
            ) from None
        self._fetched += len(piece)
        self._ended = len(piece) != PIECE_BYTES or self._fetched >= self._part.bytes
        if self._copy is not None:
            self._copy.write(piece)
        return piece

    def _get(self, files: Any, path: str) -> bytes:
        start = self._fetched
        end = start + PIECE_BYTES if start + PIECE_BYTES < self._part.bytes else self._part.bytes + 1
        try:
            return bytes(files.cat_file(path, start=start, end=end))
        except Exception as error:
            if Failure.of(error).status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""  # The object ends before `start`, which the check of its size reports.
            raise
