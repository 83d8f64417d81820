"""What the sources for folders of files share: the walk, and the labels that subfolders give."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from batchwire.data.class_names import LABEL, Doubt
from batchwire.data.source import Source
from batchwire.data.sources.folder_hints import METADATA, folder_doubt
from batchwire.data.views.relabelled import label_numbers
from batchwire.errors import FormatError, SchemaError, warn_user
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, array_refs
from batchwire.schema import Key, Spec, quote


class FileKind(NamedTuple):
    """The files that are a folder's rows."""

    plural: str
    extensions: tuple[str, ...]
    passed_over: tuple[str, ...]
    """The extensions of files that are like those, but are left out."""
    warning: str
    """What to say of them, with places for their `count` and an `example`."""


class _Entry(NamedTuple):
    """A file in the folder, and why it cannot be read if that is known. Entries sort as torchvision walks them."""

    folder: str
    name: str
    fault: str = ""


class ClassFolders(Source):
    """A row for each file of a kind, with a label if they lie in subfolders. A subclass writes `_file_refs`.

    What is known to be unreadable is a row too, so that it fails, or is skipped, as a damaged file does.
    `classes` are the names in the order of their labels, where the default is the subfolders in sorted order.
    """

    doubts: list[Doubt]

    def __init__(self, root: Path, specs: Mapping[Key, Spec], kind: FileKind, classes: list[str] | None) -> None:
        self._root = root.absolute()
        folders, by_class, classless, metadata = _scan(self._root, kind)
        filled = [name for name, entries in zip(folders, by_class, strict=True) if _any_sound(entries)]
        self.specs, self.doubts = dict(specs), []
        numbers = np.arange(len(folders) + 1, dtype=np.int64)
        if filled:
            self.classes, self.specs[LABEL] = classes or folders, Spec("array", torch.int64, ())
            homeless = "it has no class. Move it into a class's folder, or away"
            classless = [entry._replace(fault=entry.fault or homeless) for entry in classless]
            if classes is None:
                self._doubt_empty(folders, by_class, kind)
            else:
                labels = dict(zip(filled, self._numbers(filled, classes), strict=True))
                numbers[:-1] = [labels.get(name, number) for number, name in enumerate(folders)]
        doubt = folder_doubt(self._root, filled, metadata) if classes is None else None
        if doubt:
            self.doubts.append(Doubt(LABEL, doubt))
        groups = [*by_class, classless]
        self._files = [f"{entry.folder}/{entry.name}" for entries in groups for entry in entries]
        self._labels = np.repeat(numbers, [len(entries) for entries in groups])
        self._numbering = b"" if (np.arange(len(numbers)) == numbers).all() else b"\0\0" + numbers.tobytes()
        entries = (entry for entries in groups for entry in entries)
        self._faults = {row: entry.fault for row, entry in enumerate(entries) if entry.fault}

    def _numbers(self, filled: list[str], classes: list[str]) -> list[int]:
        try:
            return label_numbers(filled, classes)
        except SchemaError as error:
            raise error.at(quote(self._root)) from None

    def _doubt_empty(self, classes: list[str], by_class: list[list[_Entry]], kind: FileKind) -> None:
        empty = [name for name, entries in zip(classes, by_class, strict=True) if not entries]
        if empty:
            message = (
                f"{quote(self._root / empty[0])} has no {kind.plural}, but takes label {classes.index(empty[0])} as a "
                "class. If it is no class, move it away. If it is one, name the classes with classes="
            )
            self.doubts.append(Doubt(LABEL, message))

    def __len__(self) -> int:
        return len(self._files)

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        paths = [self._readable_path(row) for row in rows.tolist()]
        return {key: array_refs(self._labels[rows]) if key == LABEL else self._file_refs(paths) for key in keys}

    @abstractmethod
    def _file_refs(self, paths: list[Path]) -> Refs: ...

    def _readable_path(self, row: int) -> Path:
        if row in self._faults:
            raise FormatError(self._faults[row])
        return self._root / self._files[row]

    def known_faults(self) -> Ints:
        return np.array(list(self._faults), np.int64)

    def identity(self) -> bytes:
        return os.fsencode("\0".join(self._files)) + self._numbering

    def name(self, row: int) -> str:
        return f"sample {row} ({quote(self._root / self._files[row])})"


def _any_sound(entries: list[_Entry]) -> bool:
    return any(not entry.fault for entry in entries)


def _scan(root: Path, kind: FileKind) -> tuple[list[str], list[list[_Entry]], list[_Entry], list[Path]]:
    """The subfolders, the files under each, the files beside them, and the files of metadata."""
    above = (root.resolve(),)
    classes, classless = _listing(root, kind, ".")
    groups = [*(sorted(_entries_under(root, kind, name, above)) for name in classes), sorted(classless)]
    metadata = [root / entry.folder / entry.name for entries in groups for entry in entries if entry.name in METADATA]
    if metadata:
        groups = [[entry for entry in entries if entry.name not in METADATA] for entries in groups]
    others = [entry for entries in groups for entry in entries if entry.name.lower().endswith(kind.passed_over)]
    if others:
        example = quote(root / others[0].folder / others[0].name)
        warn_user(kind.warning.format(count=len(others), example=example))
        groups = [
            [entry for entry in entries if not entry.name.lower().endswith(kind.passed_over)] for entries in groups
        ]
    return classes, groups[:-1], groups[-1], metadata


def _entries_under(root: Path, kind: FileKind, folder: str, above: tuple[Path, ...]) -> Iterator[_Entry]:
    real = (root / folder).resolve()
    if any(parent.is_relative_to(real) for parent in above):
        yield _Entry(folder, "", "it links to a folder that contains it. Remove the link")
        return
    try:
        folders, files = _listing(root, kind, folder)
    except OSError as error:
        yield _Entry(folder, "", f"it cannot be listed: {error.strerror}")
        return
    yield from files
    for name in folders:
        yield from _entries_under(root, kind, f"{folder}/{name}", (*above, real))


def _listing(root: Path, kind: FileKind, folder: str) -> tuple[list[str], list[_Entry]]:
    folders, files = [], []
    with os.scandir(root / folder) as scan:
        for entry in (entry for entry in scan if not entry.name.startswith(".")):
            # A link to a disk that is not mounted may stand for a whole class.
            if entry.is_symlink() and not Path(entry).exists():
                if entry.name.lower().endswith(kind.extensions) or "." not in entry.name:
                    files.append(_Entry(folder, entry.name, "it is a link that leads nowhere. Mend it, or remove it"))
            elif entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(kind.extensions + kind.passed_over) or entry.name in METADATA:
                files.append(_Entry(folder, entry.name, "" if entry.is_file() else "it is not a regular file"))
    return sorted(folders), files
