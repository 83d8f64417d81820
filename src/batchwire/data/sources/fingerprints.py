"""Fingerprints for sources whose keys are not those of the data as it is given.

Saved loader state holds a fingerprint, which covers the schema. It is that of the plain data: a table's stored
columns, or the arrays that a map-style dataset returns. What a reader adds to those, or leaves out, is no part of it.
"""

import hashlib
from abc import abstractmethod

from batchwire.data.source import Source
from batchwire.schema import Key, Schema, Spec

_GUESSED_BYTES = 128 << 10
"""What `shuffle="quasi"` takes a value to have that is not a plain array."""


class Interpreted(Source):
    """A source whose `specs` may differ from those that its fingerprint covers."""

    @abstractmethod
    def plain_specs(self) -> dict[Key, Spec]: ...

    def fingerprint(self) -> str:
        outline = f"{len(self)} {Schema(self.plain_specs())}".encode()
        return hashlib.sha256(outline + self.identity()).hexdigest()[:32]


def with_plain_keys(specs: dict[Key, Spec], source: Source) -> dict[Key, Spec]:
    """The specs of samples that hold whole rows of `source`, with its plain keys in the place of its own."""
    plain = plain_specs(source)
    if plain.keys() == source.specs.keys() or not source.specs.keys() <= specs.keys():
        return specs
    added = {key: spec for key, spec in specs.items() if key not in source.specs}
    return {key: specs.get(key, spec) for key, spec in plain.items()} | added


def plain_bytes(source: Interpreted) -> int | None:
    """The size of a map-style dataset's samples, where its `specs` would suggest another.

    `shuffle="quasi"` cuts its windows by this, so it is part of what saved loader state means.
    """
    specs = source.plain_specs()
    if specs == source.specs:
        return None
    return len(source) * sum(spec.nbytes if spec.kind == "array" else _GUESSED_BYTES for spec in specs.values())


def plain_specs(source: Source) -> dict[Key, Spec]:
    return source.plain_specs() if isinstance(source, Interpreted) else source.specs
