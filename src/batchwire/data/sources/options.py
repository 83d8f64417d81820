"""The arguments of `batchwire.open` that a source needs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from batchwire.errors import SchemaError
from batchwire.fields.base import Field
from batchwire.schema import Key, is_under, key_name, key_names


class Options(NamedTuple):
    keys: list[Key] | None
    fields: Mapping[Key, Field]
    exif: bool

    def chosen(self, found: Collection[Key]) -> list[Key]:
        """The leaves to open, in the order of `keys`. A key stands for all the leaves under it."""
        chosen = [leaf for key in self.keys or [()] for leaf in _under(key, found)]
        unknown = [key for key in self.fields if key not in chosen]
        if unknown:
            raise SchemaError(f"fields= names {key_names(unknown)}, but the keys are {key_names(chosen)}")
        return list(dict.fromkeys(chosen))

    def touched(self, outer: Collection[Key]) -> list[Key]:
        """The top-level keys that must be read to find the chosen leaves."""
        return list(dict.fromkeys(found for key in self.keys or [()] for found in _under(key[:1], outer)))


def _under(key: Key, found: Collection[Key]) -> list[Key]:
    if not found:
        raise SchemaError("it has no keys")
    leaves = [leaf for leaf in found if is_under(leaf, key)]
    if not leaves:
        raise SchemaError(f"keys= names {key_name(key)}, but the keys are {key_names(found)}")
    return leaves
