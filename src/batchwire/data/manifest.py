"""`manifest.json`: the format version, the schema and the parts of a packed dataset."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from batchwire.data.entries import field_entry, field_spec
from batchwire.errors import FormatError
from batchwire.schema import Key, Spec, as_key, quote

MANIFEST = "manifest.json"
PART_NAME = re.compile(r"part-[0-9]+-[0-9a-f]+\.arrow")
_FORMAT, _VERSION = "batchwire", 1


@dataclass(frozen=True)
class Part:
    file: str
    rows: int
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    specs: dict[Key, Spec]
    parts: list[Part]
    classes: list[str] | None

    def to_json(self) -> str:
        document = {
            "format": _FORMAT,
            "version": _VERSION,
            "fields": [field_entry(key, spec) for key, spec in self.specs.items()],
            "classes": self.classes,
            "parts": [asdict(part) for part in self.parts],
        }
        return json.dumps(document, indent=1) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        text = path.read_bytes()
        try:
            return cls._parse(json.loads(text))
        except FormatError as error:
            raise FormatError(f"{quote(path)}: {error}") from None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise FormatError(f"{quote(path)} is damaged: {error!r}") from error

    @classmethod
    def _parse(cls, document: Any) -> "Manifest":
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise FormatError("not the manifest of a batchwire dataset")
        if document["version"] != _VERSION:
            raise FormatError(
                f"format version {document['version']!r} is not one that this release reads ({_VERSION}). "
                "Upgrade batchwire"
            )
        specs = {as_key(tuple(entry["key"])): field_spec(entry) for entry in document["fields"]}
        parts = [Part(**entry) for entry in document["parts"]]
        for part in parts:
            if not PART_NAME.fullmatch(part.file):
                raise FormatError(f"{quote(part.file)} is not the name of a part")
        return cls(specs, parts, document["classes"])
