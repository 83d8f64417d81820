"""A folder of downloaded parts with a size limit, which the processes of a machine share.

A part is named for its checksum, and gets that name only once it is whole, checked and on disk. Until then it is
a *draft*, named also for the node that downloads it. A free lock shows that a draft's download has died only on that
node, since a folder that nodes share may have separate locks on each.
"""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from batchwire.data.remote.location import Stopped
from batchwire.data.remote.locks import Hold, Locks, locks_at
from batchwire.data.store.manifest import Part
from batchwire.files import sync
from batchwire.schema import quote

_DEFAULT_LIMIT = 64 << 30
_POLL_SECONDS = 0.02
_WARM_BYTES = 16 << 20
_ABANDONED_NANOSECONDS = 24 * 3600 * 10**9  # Far more than any pause in a download, or difference between clocks.
_FILE = re.compile(
    r"(?P<sha256>[0-9a-f]{64})-(?P<bytes>[0-9]+)\.(?:part|(?:(?P<node>[0-9a-f]{12})-)?(?P<draft>[0-9a-f]{12})\.draft)"
)

# The byte that is claimed to count and make room. Each part has two more: see `_reading` and `_downloading`.
_COUNTING = 0

_pledges: weakref.WeakKeyDictionary[Locks, dict[object, set[tuple[str, int]]]] = weakref.WeakKeyDictionary()


class _Entry(NamedTuple):
    used: int
    path: Path
    sha256: str
    bytes: int
    draft: bool
    node: str | None


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchwire"


def _this_node() -> str:
    """Identifies this node. Hosts can have one name, so on Linux the kernel that keeps the locks counts too."""
    boot = b""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return hashlib.sha256(os.fsencode(socket.gethostname()) + boot).hexdigest()[:12]


class Cache:
    """The cache as one process uses it. Parts that are held are never removed."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        if sys.platform == "win32":
            raise OSError(
                "a dataset at a URL cannot be read on Windows, which lacks the file locks that the cache needs. "
                "Copy its files to a folder, and open that"
            )
        self.folder, self._node = folder / "parts-1", _this_node()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._locks = locks_at(self.folder / "lock")
            with self._locks.claim(_COUNTING):  # Fails here on a file system without locks.
                pass
        except OSError as error:
            raise self._unusable(error) from error
        if limit is None:
            room = shutil.disk_usage(self.folder).free + sum(entry.bytes for entry in self._entries())
            limit = min(_DEFAULT_LIMIT, room // 2)
        self.limit, self.exceeded = limit, False

    def path(self, part: Part) -> Path:
        return self.folder / f"{part.sha256}-{part.bytes}.part"

    def hold(self, part: Part) -> Hold:
        """Keeps the part in the cache, from now or from when it arrives."""
        return self._locks.hold(_reading(part.sha256))

    @contextlib.contextmanager
    def pledge(self, parts: Iterable[Part]) -> Iterator[bool]:
        """Whether these parts fit, together with those that this process has been promised room for already."""
        pledges, token = _pledges.setdefault(self._locks, {}), object()
        pledges[token] = {(part.sha256, part.bytes) for part in parts}
        fits = sum(nbytes for _, nbytes in set().union(*pledges.values())) <= self.limit
        if not fits:
            pledges[token] = set()
        try:
            yield fits
        finally:
            del pledges[token]

    def has(self, part: Part) -> bool:
        """Whether the whole part is in the cache. Asking counts as a use of it."""
        try:
            whole = self.path(part).stat().st_size == part.bytes
        except FileNotFoundError:
            return False
        with contextlib.suppress(OSError):  # Another user's file.
            os.utime(self.path(part))
        return whole

    def fill(self, part: Part, download: Callable[[BinaryIO], None], stop: threading.Event, needed: bool) -> bool:
        """Downloads a part that the caller holds, or waits for whoever is doing so.

        If held parts leave no room, a part that is `needed` goes over the limit, and for any other this returns False.
        """
        while not self.has(part):
            with self._locks.claim(_downloading(part.sha256)) as mine:
                if mine:
                    return self.has(part) or self._download(part, download, stop, needed)
            if stop.wait(_POLL_SECONDS):
                raise Stopped
        return True

    def warm(self, part: Part, stop: threading.Event) -> None:
        """Reads a part into the page cache in order, where the system can, before it is read at random."""
        if sys.platform != "linux":  # Elsewhere `sendfile` writes only to sockets.
            return
        with contextlib.suppress(OSError), self.path(part).open("rb") as file, Path(os.devnull).open("wb") as nowhere:
            for start in range(0, part.bytes, _WARM_BYTES):
                if not stop.is_set():
                    os.sendfile(nowhere.fileno(), file.fileno(), start, _WARM_BYTES)

    def trim(self) -> None:
        """Gets back under the limit, as far as held parts allow, unless someone else is at it."""
        with contextlib.suppress(OSError), self._locks.claim(_COUNTING) as mine:
            if mine:
                self._make_room(0)

    def _download(self, part: Part, download: Callable[[BinaryIO], None], stop: threading.Event, needed: bool) -> bool:
        stem = f"{part.sha256}-{part.bytes}.{self._node}"
        draft = self.folder / f"{stem}-{secrets.token_hex(6)}.draft"
        try:
            with self._counting(stop):
                self.folder.mkdir(parents=True, exist_ok=True)
                for dead in self.folder.glob(f"{stem}-*.draft"):
                    if _FILE.fullmatch(dead.name):
                        dead.unlink(missing_ok=True)
                if not self._make_room(part.bytes):
                    if not needed:
                        return False
                    self.exceeded = True
                file = draft.open("xb")  # From here on, its name counts for the whole part.
            with file:
                download(file)
                sync(file)
            with self._counting(stop):  # Or whoever is counting could miss it under both names.
                # Another node may have finished first. On NFS, replacing its copy would crash whoever has that mapped.
                if not self.has(part):
                    with contextlib.suppress(FileNotFoundError):  # The reader finds no part, and asks again.
                        draft.replace(self.path(part))
        except OSError as error:
            if error.errno is None:  # The store's errors have none.
                raise
            raise self._unusable(error) from error
        finally:
            draft.unlink(missing_ok=True)
        return True

    @contextlib.contextmanager
    def _counting(self, stop: threading.Event) -> Iterator[None]:
        while True:
            with self._locks.claim(_COUNTING) as mine:
                if mine:
                    yield
                    return
            if stop.wait(_POLL_SECONDS):
                raise Stopped

    def _make_room(self, nbytes: int) -> bool:
        """Removes what killed downloads left, and then the parts that have gone unused for longest."""
        entries = sorted(self._entries(), key=lambda entry: (not entry.draft, entry.used))
        excess = sum(entry.bytes for entry in entries) + nbytes - self.limit
        for entry in entries:
            if self._may_be_dead(entry) if entry.draft else excess > 0:
                byte = (_downloading if entry.draft else _reading)(entry.sha256)
                excess -= entry.bytes * self._locks.remove_unless_held(byte, entry.path)
        return excess <= 0

    def _may_be_dead(self, draft: _Entry) -> bool:
        """Whether a free lock would mean that nobody is writing the draft."""
        return draft.node == self._node or time.time_ns() - draft.used > _ABANDONED_NANOSECONDS

    def _entries(self) -> list[_Entry]:
        entries = []
        for path in list(self.folder.iterdir()):
            name = _FILE.fullmatch(path.name)
            if name:
                with contextlib.suppress(FileNotFoundError):
                    used, draft = path.stat().st_mtime_ns, name["draft"] is not None
                    entries.append(_Entry(used, path, name["sha256"], int(name["bytes"]), draft, name["node"]))
        return entries

    def _unusable(self, error: OSError) -> OSError:
        return type(error)(
            f"cannot write to the cache in {quote(self.folder)}: {error.strerror}. "
            "Pass batchwire.open another cache_dir=, or a cache_limit= that the disk has room for"
        )


def _reading(sha256: str) -> int:
    return 2 * int(sha256[:15], 16) + 1


def _downloading(sha256: str) -> int:
    return _reading(sha256) + 1
