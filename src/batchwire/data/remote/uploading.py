"""A dataset at a URL, as the destination of writes."""

import contextlib
import functools
import io
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from batchwire.data.remote.conditions import Spelling, find_spelling, put_if, speaks_s3
from batchwire.data.remote.download import PartReader, read_manifest
from batchwire.data.remote.location import Location
from batchwire.data.store.base import Change, Destination
from batchwire.data.store.manifest import MANIFEST, PART_NAME, Manifest, Part
from batchwire.errors import FormatError, warn_user
from batchwire.schema import quote

_UPLOADS = 2
_COMMIT_TRIES = 100


class RemoteDestination(Destination):
    """Parts are written to local files, and uploaded while the next is made.

    The manifest is replaced only if it is still the one that was read, where the store can promise that.
    """

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._location = Location(url, options)
        self.name = str(self._location)
        self._uploads: deque[Future[None]] = deque()
        self._stop = threading.Event()

    def manifest(self) -> Manifest | None:
        try:
            return read_manifest(self._location)[0]
        except FileNotFoundError:
            return None

    def _manifest_to_replace(self) -> tuple[Manifest | None, str | None]:
        """The manifest and its ETag. The whole write is at stake, so the store gets every try."""
        try:
            return read_manifest(self._location, tries=0)
        except FileNotFoundError:
            return None, None

    def open(self, part: Part) -> BinaryIO:
        return io.BufferedReader(PartReader(self._location, part))

    @contextlib.contextmanager
    def writing(self, token: str) -> Iterator[None]:
        self._draft = f".write-{token}"
        if self.manifest() is None:
            self._refuse_other_files()
        self._location.request("", _make_folder)
        self._spelling = self._try_conditions()
        with (
            tempfile.TemporaryDirectory(prefix="batchwire-", ignore_cleanup_errors=True) as staging,
            ThreadPoolExecutor(_UPLOADS, "upload-batchwire") as self._uploader,
        ):
            self._staging = Path(staging)
            try:
                yield
            finally:
                self._stop.set()

    def _try_conditions(self) -> Spelling | None:
        """How the store wants an ETag spelled, or None if it has no conditional writes."""
        if not speaks_s3(self._location.connect()[0]):
            return None
        spelling = self._location.request(self._draft, find_spelling)
        with contextlib.suppress(OSError):  # A writer need not be allowed to delete.
            self._location.request(self._draft, _remove, tries=2)
        return spelling

    def _refuse_other_files(self) -> None:
        """Refuses a folder that holds other files. Parts are let be, since a running write may have made them."""
        try:
            paths = self._location.request("", _contents)
        except FileNotFoundError:
            return
        names = [PurePosixPath(path).name for path in paths]
        others = [name for name in names if not (name.startswith(".") or PART_NAME.fullmatch(name))]
        if others and MANIFEST not in others:
            raise FileExistsError(
                f"{quote(self.name)} holds files, such as {quote(min(others))}, but no dataset. Write to a new prefix"
            )

    @contextlib.contextmanager
    def create(self, file: str) -> Iterator[BinaryIO]:
        self._wait_for_uploads(_UPLOADS)
        with (self._staging / file).open("xb") as opened:
            yield opened
        self._uploads.append(self._uploader.submit(self._upload, self._staging / file))

    def _upload(self, staged: Path) -> None:
        def put(files: Any, path: str) -> None:
            files.put_file(str(staged), path)
            size = files.size(path)
            if size != staged.stat().st_size:
                raise OSError(f"{size} bytes arrived, of {staged.stat().st_size}")

        self._location.request(staged.name, put, self._stop)
        staged.unlink()

    def flush(self) -> None:
        self._wait_for_uploads(0)

    def _wait_for_uploads(self, left: int) -> None:
        while len(self._uploads) > left:
            self._uploads[0].result()
            self._uploads.popleft()

    def publish(self, change: Change) -> None:
        """Ends only on reading a manifest that has the change, so a put may fail, or succeed unheard."""
        for attempt in range(_COMMIT_TRIES):
            old, tag = self._manifest_to_replace()
            new = change(old)
            if new is old:
                return
            if attempt:
                self._check_still_there(new.parts[-1])
            elif old is not None and self._spelling is None:
                warn_user(f"{quote(self.name)} has no conditional writes. Let one process at a time write")
            if self._spelling is None:
                self._replace(new.to_bytes())
                continue
            condition = None if tag is None else self._spelling(tag)
            if self._location.request(MANIFEST, functools.partial(put_if, new.to_bytes(), condition)):
                return
        raise OSError(f"other writers changed {quote(self.name)} during each of {_COMMIT_TRIES} tries to commit")

    def _check_still_there(self, part: Part) -> None:
        """A put that succeeded unheard may have been overwritten since, and its parts deleted."""
        try:
            self._location.request(part.file, lambda files, path: files.info(path))
        except FileNotFoundError:
            raise FormatError(f"{quote(self._location.name(part.file))} was removed by another writer") from None

    def _replace(self, data: bytes) -> None:
        def put(files: Any, path: str) -> None:
            if files.async_impl:  # An object store, where an object appears whole.
                files.pipe_file(path, data)
            else:
                draft = path.removesuffix(MANIFEST) + self._draft
                files.pipe_file(draft, data)
                files.mv(draft, path)

        self._location.request(MANIFEST, put)

    def delete(self, files: list[str]) -> None:
        self._stop.set()
        wait(self._uploads)  # One that is under way would bring its part back.
        for file in files:
            try:
                self._location.request(file, _remove, tries=2)
            except FileNotFoundError:
                continue
            except OSError as error:
                warn_user(f"Parts that no manifest lists are left in {quote(self.name)}. {error}")
                return


def _contents(files: Any, folder: str) -> list[str]:
    """The paths in a folder, without the empty object that stands for the folder itself."""
    return [path for path in files.ls(folder, detail=False) if path.strip("/") != folder.strip("/")]


def _make_folder(files: Any, folder: str) -> None:
    if not files.async_impl:  # Object stores have no folders, and would make a bucket.
        files.makedirs(folder, exist_ok=True)


def _remove(files: Any, path: str) -> None:
    files.rm_file(path)
