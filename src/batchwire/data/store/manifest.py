"""`manifest.json`: the format version, the schema and the parts of a packed dataset."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from batchwire.data.class_names import Names, label_key
from batchwire.data.store.blocks import arrow_schema
from batchwire.errors import FormatError
from batchwire.fields.json import is_nested_past
from batchwire.fields.table import entry_of, spec_of_entry
from batchwire.schema import MAX_DEPTH, Key, Spec, as_key, key_name, nested_in_value, quote

MANIFEST = "manifest.json"
PART_NAME = re.compile(r"part-[0-9]{1,20}-[0-9a-f]{1,64}\.arrow")
MAX_BYTES = 256 << 20
"""The largest manifest that is read or written. It has room for 1.5 million parts."""
MAX_NESTING = 16
"""How deep a manifest's JSON may nest. A nested key adds nothing, since it is a flat list of names."""

PLAIN_VERSION, INDEXED_VERSION = 1, 2
"""A dataset has the second version only if it has seek indexes, which a release that knows only the first refuses."""

_FORMAT = "batchwire"
_MEMBERS = {"format", "version", "fields", "classes", "parts", "sha256"}
_SHA256 = re.compile(r"[0-9a-f]{64}")
_SEAL = b' "sha256": "%s"}\n'
_SEAL_BYTES = len(_SEAL % bytes(64))
_MAX_COUNT = 2**62


@dataclass(frozen=True)
class Part:
    file: str
    rows: int
    bytes: int
    sha256: str

    def path_in(self, folder: Path) -> Path:
        """The part's path. A link may lead only into the folder, or to where a linked manifest lies, as in a cache."""
        path = folder / self.file
        try:
            if path.is_symlink():
                homes = (folder.resolve(), (folder / MANIFEST).resolve().parent)
                if not any(map(path.resolve(strict=True).is_relative_to, homes)):
                    raise FormatError(f"{quote(path)} is a link to a file outside the dataset. Copy the file in")
            regular = stat.S_ISREG(path.stat().st_mode)
        except (OSError, RuntimeError) as error:  # The latter for a loop of links.
            raise FormatError(f"{quote(path)} is missing or damaged: {error}") from error
        if not regular:  # Opening a pipe would wait for ever.
            raise FormatError(f"{quote(path)} is missing or damaged: it is not a regular file")
        return path

    def check(self, file: BinaryIO, name: str) -> None:
        """Reads the file to its end, and raises unless it is this part."""
        digest, size = hashlib.sha256(), 0
        for chunk in iter(lambda: file.read(1 << 20), b""):
            digest.update(chunk)
            size += len(chunk)
            if size > self.bytes:
                break
        if size != self.bytes:
            found = size if size < self.bytes else "more"
            raise FormatError(f"{quote(name)} is damaged: it should have {self.bytes} bytes, but has {found}")
        if digest.hexdigest() != self.sha256:
            raise FormatError(f"{quote(name)} is damaged: its checksum is not the one in the manifest")


@dataclass(frozen=True)
class Manifest:
    specs: dict[Key, Spec]
    parts: list[Part]
    classes: list[str] | None
    settings: dict[Key, dict[str, Any]] = field(default_factory=dict)
    """The arguments of image fields, for later appends."""
    label_names: Mapping[Key, list[str]] = field(default_factory=dict)
    """The class names of each key, where `classes` alone does not tell them."""
    version: int = PLAIN_VERSION
    edited: bool = field(default=False, compare=False)
    """Whether a JSON tool has rewritten it, after which its checksum tells nothing."""

    def to_bytes(self) -> bytes:
        """The JSON has a line for each field and part, and a last one with the checksum of all that is before it."""
        implied = {label_key(self.specs, Names(self.classes)): self.classes}
        label_names = {} if self.label_names == implied else self.label_names
        fields = [
            entry_of(key, spec)
            | ({"settings": self.settings[key]} if key in self.settings else {})
            | ({"classes": label_names[key]} if key in label_names else {})
            for key, spec in self.specs.items()
        ]
        body = (
            f'{{"format": "{_FORMAT}",\n "version": {self.version},\n "fields": {_lines(fields)},\n'
            f' "classes": {json.dumps(self.classes)},\n "parts": {_lines([vars(part) for part in self.parts])},\n'
        ).encode()
        if len(body) + _SEAL_BYTES > MAX_BYTES:
            raise FormatError(f"the manifest would be over the limit of {MAX_BYTES:,} bytes. Pass a larger part_size")
        return body + _SEAL % hashlib.sha256(body).hexdigest().encode()

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not stat.S_ISREG(path.stat().st_mode):
            raise FormatError(f"{quote(path)} is not a regular file")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            check_size(size, str(path))
            return cls.parse(file.read(size), str(path))

    @classmethod
    def parse(cls, data: bytes, name: str) -> "Manifest":
        """Checks and reads a manifest. `name` says in errors where the bytes came from."""
        check_size(len(data), name)
        try:
            if is_nested_past(data, MAX_NESTING):
                raise FormatError(f"it nests deeper than the limit of {MAX_NESTING}")
            return cls._of(json.loads(data.decode()), data)
        except FormatError as error:
            raise FormatError(f"{quote(name)}: {error}") from None
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise FormatError(f"{quote(name)} is damaged: {type(error).__name__} {quote(str(error)[:200])}") from error

    @classmethod
    def _of(cls, document: Any, data: bytes) -> "Manifest":
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise FormatError("not the manifest of a batchwire dataset")
        version = document["version"]
        if type(version) is not int or not PLAIN_VERSION <= version <= INDEXED_VERSION:
            raise FormatError(
                f"format version {version!r:.40} is not one that this release reads (up to {INDEXED_VERSION}). "
                "Upgrade batchwire"
            )
        unknown = document.keys() - _MEMBERS
        if unknown:  # Such as "sha256" with a flipped bit.
            raise FormatError(f"it is damaged: no manifest has {quote(min(unknown)[:40])}")
        sealed = data.endswith(b"\n" + _SEAL % str(document.get("sha256")).encode())
        if sealed and hashlib.sha256(data[:-_SEAL_BYTES]).hexdigest() != document["sha256"]:
            raise FormatError('it is damaged: its checksum is wrong. If you edited it, remove its last "sha256"')
        specs, settings, label_names = _fields(document["fields"])
        classes = None if document["classes"] is None else _classes(document["classes"])
        edited = "sha256" in document and not sealed
        return cls(specs, _parts(document["parts"]), classes, settings, label_names, version, edited)


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise FormatError(f"{quote(name)} has {size:,} bytes, over the limit for a manifest of {MAX_BYTES:,}")


def _lines(entries: list[dict[str, Any]]) -> str:
    return "[\n  " + ",\n  ".join(map(json.dumps, entries)) + "]"


def _classes(names: Any) -> list[str]:
    if type(names) is not list or not all(type(name) is str for name in names):
        raise FormatError("it is damaged: its classes are not a list of names")
    return names


def _fields(entries: Any) -> tuple[dict[Key, Spec], dict[Key, dict[str, Any]], dict[Key, list[str]]]:
    specs, settings, label_names = {}, {}, {}
    for entry in entries:
        if type(entry["key"]) is not list or len(entry["key"]) > MAX_DEPTH:
            raise FormatError(f"it is damaged: a key is a list of at most {MAX_DEPTH} names")
        key = as_key(tuple(entry["key"]))
        if "settings" in entry:
            settings[key] = dict(entry.pop("settings"))
        if "classes" in entry:
            label_names[key] = _classes(entry.pop("classes"))
        specs[key] = spec_of_entry(entry)
    if not specs or len(specs) < len(entries):
        raise FormatError("it is damaged: it has no fields, or one twice")
    nested = nested_in_value(specs)
    if nested is not None:
        raise FormatError(f"it is damaged: {key_name(nested[0])} holds both a value and other keys")
    arrow_schema(specs)  # JSON can spell sides and names that Arrow cannot, such as a lone surrogate.
    return specs, settings, label_names


def _parts(entries: Any) -> list[Part]:
    parts = [Part(**entry) for entry in entries]
    for part in parts:
        if not PART_NAME.fullmatch(part.file):
            raise FormatError(f"{quote(part.file[:200])} is not the name of a part")
        counts = type(part.rows) is type(part.bytes) is int and part.rows > 0 and 0 < part.bytes < _MAX_COUNT
        if not (counts and _SHA256.fullmatch(part.sha256)):
            raise FormatError(f"it is damaged: the rows, bytes or checksum of {quote(part.file)} are impossible")
    if not parts or len({part.file for part in parts}) < len(parts) or sum(part.rows for part in parts) > _MAX_COUNT:
        raise FormatError("it is damaged: it has no parts, one twice, or too many rows")
    return parts
