"""The arguments of `batchwire.open` that a source needs."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from batchwire.errors import SchemaError
from batchwire.fields.base import Field
from batchwire.schema import Key, key_names, keys_under


class Options(NamedTuple):
    keys: list[Key] | None = None
    fields: Mapping[Key, Field] = {}
    exif: bool = True
    fill: Mapping[Key, Any] = {}
    skips: bool = False
    """Whether unreadable rows are left out. Those with a null are among them, unless `fill` names its key."""
    stored_as: Mapping[Key, Field] = {}
    """The fields in which a write is about to store the keys."""
    split: str | None = None

    def field(self, key: Key) -> Field | None:
        """The field that says what a key's values are meant to be."""
        return self.fields.get(key) or self.stored_as.get(key)

    def chosen(self, found: Collection[Key]) -> list[Key]:
        """The leaves to open, in the order of `keys`. A key stands for all the leaves under it."""
        chosen = _under(self.keys or [()], found)
        for argument, named in (("fields=", self.fields), ("fill=", self.fill)):
            unknown = [key for key in named if key not in chosen]
            if unknown:
                raise SchemaError(f"{argument} names {key_names(unknown)}, but the keys are {key_names(chosen)}")
        return list(chosen)

    def touched(self, outer: Collection[Key]) -> list[Key]:
        """The top-level keys that must be read to find the chosen leaves."""
        return list(_under([key[:1] for key in self.keys or [()]], outer))


def _under(wanted: list[Key], found: Collection[Key]) -> dict[Key, None]:
    """The leaves under each wanted key in turn. A leaf is not searched for, since a table may have thousands."""
    leaves = set(found)
    return {leaf: None for key in wanted for leaf in ([key] if key in leaves else keys_under(key, found, "keys="))}
