"""HDF5 files through h5py: finding their arrays without leaving their folder, and reading rows in any thread."""

import contextlib
import functools
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchwire import extras
from batchwire.data.sources.files import map_file
from batchwire.errors import FormatError
from batchwire.schema import quote

DAMAGE = (KeyError, RuntimeError, ValueError, TypeError)
"""What h5py raises for a file that it cannot parse, beside `OSError`."""

_MOST_LINKS, _MOST_OPEN_ARRAYS = 16, 64

_turn = threading.RLock()
"""Held around h5py, which runs one call at a time anyway. A fork waits for it, so no child starts amid a call."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


def _h5py() -> Any:
    return extras.imported("h5py", "hdf5", "HDF5")


class StoredArray(NamedTuple):
    """An array of at least one dimension, which holds nothing open."""

    path: Path
    version: tuple[int, ...]
    """What tells its file from another that has taken its place."""
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    mapped: np.ndarray | None
    """Its bytes, if they lie in the file as they would in memory."""


class Explorer:
    """Follows the links of one file. It never lets h5py do that, which would open any file that a link names."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self._folders = path.parent.resolve(), path.resolve().parent  # A cache may keep its files as links.
        self._open = functools.cache(lambda file: stack.enter_context(_h5py().File(file, "r")))
        self._map, self._version = functools.cache(map_file), functools.cache(_version)
        self._checked: set[Any] = set()
        self.root = self._open(path)

    @staticmethod
    def is_group(node: Any) -> bool:
        return isinstance(node, _h5py().Group)

    def find(self, node: Any, name: str, links: int = 0) -> Any:
        """The group or array at a path inside a group, after so many links."""
        h5py = _h5py()
        if links > _MOST_LINKS:
            raise FormatError(f"the links to {quote(name)} go round in a circle")
        node = node.file if name.startswith("/") else node
        for part in (part for part in name.split("/") if part not in ("", ".")):
            link = node.get(part, getlink=True) if self.is_group(node) else None
            if link is None:
                raise FormatError(f"it refers to {quote(name)}, which is not in {quote(node.file.filename)}")
            if isinstance(link, h5py.HardLink):
                node = node[part]
            else:
                start = self._other_file(node, link.filename) if isinstance(link, h5py.ExternalLink) else node
                node = self.find(start, link.path, links + 1)
        return node

    def _other_file(self, node: Any, name: str) -> Any:
        path = Path(node.file.filename).parent / name
        if not any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in self._folders):
            raise FormatError(
                f"{quote(node.name)} refers to {quote(name)}, outside the file's folder, which is never read. Keep "
                "that file in the folder and refer to it there, or leave the key out with keys="
            )
        if not path.is_file():
            raise FormatError(f"{quote(node.name)} refers to the file {quote(path)}, which is missing")
        return self._open(path)

    def check(self, node: Any, links: int = 0) -> None:
        """Refuses an array whose values lie outside the folder, or are missing. HDF5 would give zeros for those."""
        if node.external:
            raise FormatError(
                f"{quote(node.name)} keeps its values in raw files, which may be anywhere. Copy them in with h5repack, "
                "or leave the key out with keys="
            )
        if not node.is_virtual or node.id in self._checked:
            return
        for source in node.virtual_sources():
            if "%" in source.file_name + source.dset_name:
                raise FormatError(f"{quote(node.name)} is made of files or arrays that a pattern names. Name each one")
            file = node.file if source.file_name == "." else self._other_file(node, source.file_name)
            inner = self.find(file, source.dset_name, links + 1)
            if not isinstance(inner, _h5py().Dataset):
                raise FormatError(f"{quote(node.name)} is made of {quote(source.dset_name)}, which is no array")
            self.check(inner, links + 1)
        self._checked.add(node.id)

    def array(self, node: Any) -> StoredArray | None:
        """Describes an array. A single value has no rows, and gives `None`."""
        if not getattr(node, "shape", None):
            return None
        self.check(node)
        path, shape, dtype, mapped = Path(node.file.filename), node.shape, node.dtype, None
        start, size = node.id.get_offset(), math.prod(shape) * dtype.itemsize
        is_plain = dtype.kind in "biufc" and dtype.isnative and node.id.get_type() == _h5py().h5t.py_create(dtype, True)
        if is_plain and start is not None and node.id.get_storage_size() == size:
            mapped = self._map(path)[start : start + size]
            if len(mapped) < size:
                raise FormatError(f"it is truncated or damaged: {quote(node.name)} lies beyond its end")
        return StoredArray(path, self._version(path), node.name, shape, dtype, mapped)


@contextlib.contextmanager
def exploring(path: Path) -> Iterator[Explorer]:
    with _turn, contextlib.ExitStack() as stack:
        yield Explorer(path, stack)


class RowReader:
    """Reads the arrays that are not mapped. It keeps the latest few open, each with its cache of chunks."""

    def __init__(self) -> None:
        self._open: OrderedDict[tuple[Path, str], Any] = OrderedDict()
        self._process = os.getpid()

    def read(self, array: StoredArray, start: int, stop: int) -> np.ndarray:
        try:
            with _turn:
                return np.asarray(self._opened(array)[start:stop])
        except FormatError:
            raise
        except (OSError, *DAMAGE) as error:
            raise FormatError(f"{quote(array.name)} is damaged or unreadable: {quote(error)}") from error

    def _opened(self, array: StoredArray) -> Any:
        if self._process != os.getpid():  # A forked process must not share its parent's place in a file.
            self._open, self._process = OrderedDict(), os.getpid()
        place = array.path, array.name
        if place not in self._open:
            if _version(array.path) != array.version:
                raise FormatError(f"{quote(array.path)} changed after it was opened. Open it again")
            if len(self._open) == _MOST_OPEN_ARRAYS:
                self._open.popitem(last=False)  # A file closes with its last array.
            self._open[place] = _h5py().File(array.path, "r")[array.name]
        self._open.move_to_end(place)
        return self._open[place]


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
