"""The files of one write, which appear all at once or not at all."""

import contextlib
import hashlib
import os
import re
import secrets
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, Self

import pyarrow as pa

from batchwire.data.manifest import MANIFEST, PART_NAME, Manifest, Part
from batchwire.schema import Key, Spec, quote

BLOCK_BYTES = 16 << 20
"""Rows are held in memory until they make a record batch of this size."""
PART_BYTES = 256 << 20

_DRAFT_NAME = re.compile(r"manifest-[0-9a-f]+\.tmp")


class Transaction:
    """Parts get names of their own, and mean nothing until a manifest that lists them is renamed into place."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self._folder, self._overwrite = folder, overwrite
        self._token = secrets.token_hex(6)
        self._draft = folder / f"manifest-{self._token}.tmp"
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._part: _PartFile | None = None
        self._parts: list[Part] = []
        self._published = False

    def __enter__(self) -> Self:
        if (self._folder / MANIFEST).exists():
            if not self._overwrite:
                raise self._exists()
            Manifest.read(self._folder)  # Only a dataset of ours may be replaced.
        elif self._folder.exists() and not all(_is_leftover(path.name) for path in self._folder.iterdir()):
            raise FileExistsError(f"{quote(self._folder)} holds files but no dataset. Write to a new or empty folder")
        self._made = [path for path in (self._folder, *self._folder.parents) if not path.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._part is not None:
            self._part.abandon()
        self._draft.unlink(missing_ok=True)
        if self._published:
            return
        for path in self._folder.glob(f"part-*-{self._token}.arrow"):
            path.unlink()
        with contextlib.suppress(OSError):
            for path in self._made:
                path.rmdir()

    def add(self, rows: pa.RecordBatch) -> None:
        self._held.append(rows)
        self._held_bytes += rows.get_total_buffer_size()
        if self._held_bytes >= BLOCK_BYTES:
            self._write_block()

    def commit(self, specs: dict[Key, Spec], classes: list[str] | None) -> None:
        self._write_block()
        self._finish_part()
        with self._draft.open("xb") as file:
            file.write(Manifest(specs, self._parts, classes).to_json().encode())
            _sync(file)
        _sync_folder(self._folder)
        target = self._folder / MANIFEST
        replaced = Manifest.read(self._folder).parts if self._overwrite and target.exists() else []
        # Set first: an interrupt just after the rename must not delete the parts that it published.
        self._published = True
        try:
            self._publish(target)
        except OSError:
            self._published = False
            raise
        for folder in (self._folder, *(path.parent for path in self._made)):
            _sync_folder(folder)
        for part in replaced:
            with contextlib.suppress(OSError):  # Windows keeps a file that a reader has mapped.
                (self._folder / part.file).unlink()

    def _publish(self, target: Path) -> None:
        if not self._overwrite:
            with contextlib.suppress(OSError):  # Unlike a rename, a link fails if another writer came first.
                target.hardlink_to(self._draft)
                return
            if target.exists():
                raise self._exists()
        self._draft.replace(target)

    def _exists(self) -> FileExistsError:
        return FileExistsError(f'{quote(self._folder)} holds a dataset. Pass mode="overwrite" to replace it')

    def _write_block(self) -> None:
        if not self._held:
            return
        block = pa.concat_batches(self._held)
        self._held, self._held_bytes = [], 0
        if self._part is None:
            self._part = _PartFile(self._folder / f"part-{len(self._parts):05}-{self._token}.arrow", block.schema)
        self._part.add(block)
        if self._part.size >= PART_BYTES:
            self._finish_part()

    def _finish_part(self) -> None:
        if self._part is not None:
            self._parts.append(self._part.finish())
            self._part = None


class _PartFile:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._name, self._rows = path.name, 0
        self._file = path.open("x+b")
        self._writer = pa.ipc.new_file(self._file, schema)

    @property
    def size(self) -> int:
        return self._file.tell()

    def add(self, block: pa.RecordBatch) -> None:
        self._writer.write_batch(block)
        self._rows += len(block)

    def finish(self) -> Part:
        self._writer.close()
        with self._file:
            size = self.size
            _sync(self._file)
            self._file.seek(0)
            return Part(self._name, self._rows, size, hashlib.file_digest(self._file, "sha256").hexdigest())

    def abandon(self) -> None:
        with contextlib.suppress(OSError):  # A full disk fails the last flush too.
            self._file.close()


def _is_leftover(name: str) -> bool:
    """What a killed write leaves, or the system adds."""
    return bool(name.startswith(".") or PART_NAME.fullmatch(name) or _DRAFT_NAME.fullmatch(name))


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
