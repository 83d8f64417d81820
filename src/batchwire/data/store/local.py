"""A dataset's folder on a file system, as the destination of writes.

A write holds a lock on its *lease*, `.write-<token>`, for as long as it runs, and notes there the parts that it is
about to replace. Whoever can lock a lease may remove those, and the files with that token, unless the manifest lists
them. No other file is ever removed. Publishing and tidying take turns, under the lock `.commit`.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from batchwire.data.store.base import Change, Destination
from batchwire.data.store.manifest import MANIFEST, PART_NAME, Manifest, Part
from batchwire.errors import FormatError, warn_user
from batchwire.files import NO_ROOM, Held, locked, sync, sync_folder
from batchwire.schema import quote

_LEASE = re.compile(r"\.write-([0-9a-f]+)")


class LocalDestination(Destination):
    def __init__(self, folder: Path) -> None:
        self._folder, self.name = folder.absolute(), str(folder.absolute())

    def manifest(self) -> Manifest | None:
        try:
            return Manifest.read(self._folder)
        except FileNotFoundError:
            return None

    def open(self, part: Part) -> BinaryIO:
        return part.path_in(self._folder).open("rb")

    @contextlib.contextmanager
    def writing(self, token: str) -> Iterator[None]:
        self._token = token
        self._made = [path for path in (self._folder, *self._folder.parents) if not path.exists()]
        with contextlib.ExitStack() as stack:
            stack.callback(self._unmake)
            self._refuse_other_files()
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lease = stack.enter_context(locked(self._folder / f".write-{token}"))
            try:
                self._tidy_dead()
                sync_folder(self._folder)  # After a power cut, no part is there without its lease.
                yield
            except BaseException as error:
                if isinstance(error, OSError) and error.errno in NO_ROOM and error.filename is None:
                    error.filename = self.name  # A failed write to an open file names none.
                with contextlib.suppress(OSError, FormatError):  # Then the lease stays, for a later write.
                    self._tidy(token, self._lease)
                raise
            self._lease.remove()

    def create(self, file: str) -> contextlib.AbstractContextManager[BinaryIO]:
        return _new_file(self._folder / file)

    def publish(self, change: Change) -> None:
        with self._turn() as exclusive:
            old = self.manifest()
            new = change(old)
            before, after = _files(old), _files(new)
            for file in after - before:
                if not (self._folder / file).exists():
                    raise FormatError(
                        f"{quote(self._folder / file)} is missing. It was removed during the write, or written by a "
                        "rank that does not share this folder"
                    )
            if old is not None and not exclusive:
                warn_user(f"{quote(self.name)} has no file locks. Let one process at a time write")
            with os.fdopen(self._lease.descriptor, "wb", closefd=False) as lease:
                lease.write("".join(f"{file}\n" for file in before - after).encode())
                sync(lease)
            draft = self._folder / f".write-{self._token}.json"
            with _new_file(draft) as opened:
                opened.write(new.to_bytes())
            if old is not None:
                with contextlib.suppress(OSError):
                    shutil.copymode(self._folder / MANIFEST, draft)
            sync_folder(self._folder)
            draft.replace(self._folder / MANIFEST)
            for folder in (self._folder, *(path.parent for path in self._made)):
                sync_folder(folder)

    def delete(self, files: list[str]) -> None:
        for file in files:
            with contextlib.suppress(OSError):  # Windows keeps a file that a reader has mapped.
                (self._folder / file).unlink()

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Beside the dataset, where there is room for its like, and where it is tidied after a kill."""
        folder = self._folder / f".write-{self._token}.scratch"
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _refuse_other_files(self) -> None:
        if self._made or self.manifest() is not None:
            return
        with self._turn():
            names = self._names()
            tokens = {match[1] for match in map(_LEASE.fullmatch, names) if match}
            others = [name for name in names if not name.startswith(".") and _token_of(name) not in tokens]
        if others and MANIFEST not in others:
            raise FileExistsError(
                f"{quote(self.name)} holds files, such as {quote(min(others))}, but no dataset. "
                "Write to a new or empty folder"
            )

    @contextlib.contextmanager
    def _turn(self) -> Iterator[bool]:
        with locked(self._folder / ".commit") as held:
            try:
                yield held.exclusive
            finally:
                held.remove()

    def _tidy_dead(self) -> None:
        for match in map(_LEASE.fullmatch, self._names()):
            if match and match[1] != self._token:
                with contextlib.suppress(OSError), locked(self._folder / match[0], create=False, wait=False) as lease:
                    if lease.exclusive:
                        self._tidy(match[1], lease)

    def _tidy(self, token: str, lease: Held) -> None:
        with self._turn(), os.fdopen(lease.descriptor, "rb", closefd=False) as notes:
            notes.seek(0)
            replaced = set(filter(PART_NAME.fullmatch, notes.read().decode("ascii", "replace").split()))
            listed = _files(self.manifest())
            for name in self._names():
                if (name in replaced or _token_of(name) == token) and name not in listed:
                    (self._folder / name).unlink(missing_ok=True)
            shutil.rmtree(self._folder / f".write-{token}.scratch", ignore_errors=True)
            self.delete([f".write-{token}.json"])
            lease.remove()

    def _unmake(self) -> None:
        with contextlib.suppress(OSError):
            for path in self._made:
                path.rmdir()

    def _names(self) -> list[str]:
        return [path.name for path in self._folder.iterdir()]


def _files(manifest: Manifest | None) -> set[str]:
    return set() if manifest is None else {part.file for part in manifest.parts}


def _token_of(name: str) -> str | None:
    return name.removesuffix(".arrow").rpartition("-")[2] if PART_NAME.fullmatch(name) else None


@contextlib.contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    file = path.open("xb")
    try:
        yield file
        sync(file)
    except BaseException:
        with contextlib.suppress(OSError):  # A full disk fails the last flush too.
            file.close()
        raise
    file.close()
