"""`categories=`: text that is numbered by the names that occur in it."""

import unicodedata
from collections.abc import Iterable

import numpy as np

from batchwire.data import scans
from batchwire.data.class_names import Doubt, Names, names_in
from batchwire.data.source import Source
from batchwire.data.views.relabelled import Relabelled
from batchwire.data.views.view import Selection
from batchwire.errors import SchemaError
from batchwire.fields.text import TEXT
from batchwire.schema import Key, key_name, keys_under, quote


def categorised(source: Source, keys: Iterable[Key]) -> tuple[Source, list[Doubt]]:
    """Numbers each key's text in sorted order. A key that has class names already stays as it is."""
    readable = Selection(source, np.delete(np.arange(len(source)), source.known_faults()))
    found = {}
    for key in (leaf for outer in keys for leaf in keys_under(outer, source.specs, "categories=")):
        if source.specs[key] == TEXT:
            found[key] = sorted(set(scans.column(readable, key)))
        elif key not in names_in(source).by_key:
            raise SchemaError(
                f"categories= numbers text, but {key_name(key)} is {source.specs[key]}. Leave it out; or for numbers "
                "in a CSV file, declare it as fields.Text()"
            )
    doubts = [doubt for key, names in found.items() for doubt in _misspelt(key, names)[:1]]
    return Relabelled(source, Names(None, found)) if found else source, doubts


def _misspelt(key: Key, names: list[str]) -> list[Doubt]:
    """Spots names that are blank, or differ only as those of one class do when it is typed twice."""
    first_spelling, doubts = dict[str, str](), []
    for name in names:
        plain = unicodedata.normalize("NFKC", name).strip().rstrip(".").casefold()
        other = first_spelling.setdefault(plain, name)
        if other != name or not name.strip():
            found = f"both {quote(other)} and {quote(name)} as classes" if name.strip() else "a class without a name"
            doubts.append(Doubt(key, f"{key_name(key)} has {found}. If that is meant, name the classes with classes="))
    return doubts
