"""`categories=`: text that is numbered by the names that occur in it."""

import unicodedata
from collections.abc import Iterable

import numpy as np

from batchwire.data import scans
from batchwire.data.class_names import Doubt, Names, names_in
from batchwire.data.source import Source
from batchwire.data.views.relabelled import Relabelled
from batchwire.data.views.view import Selection
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.text import TEXT
from batchwire.schema import Key, key_name, keys_under, quote


def categorised(source: Source, keys: Iterable[Key]) -> tuple[Source, list[Doubt]]:
    """Numbers each key's text in sorted order. A key that has class names already stays as it is."""
    found = {}
    for key in (leaf for outer in keys for leaf in keys_under(outer, source.specs, "categories=")):
        if source.specs[key] == TEXT:
            found[key] = sorted(set(scans.column(_rows_with(source, key), key)))
        elif key not in names_in(source).by_key:
            raise SchemaError(
                f"categories= numbers text, but {key_name(key)} is {source.specs[key]}. Leave it out; or for numbers "
                "in a CSV file, declare it as fields.Text()"
            )
    doubts = [doubt for key, names in found.items() for doubt in _misspelt(key, names)[:1]]
    return Relabelled(source, Names(None, found)) if found else source, doubts


def _rows_with(source: Source, key: Key) -> Source:
    """Leaves out the rows in which this key is null. A row that lacks only another key still has a name to give."""
    has_key = np.ones(len(source), bool)
    for row in source.known_faults():
        try:
            source.read(np.array([row]), [key])
        except (FormatError, SchemaError):
            has_key[row] = False
    return Selection(source, np.flatnonzero(has_key))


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
