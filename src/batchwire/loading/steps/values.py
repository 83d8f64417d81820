"""Steps that read, copy and check values of any kind."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from batchwire.data.source import Source
from batchwire.errors import SchemaError
from batchwire.fields.layouts.fixed import FixedLayout
from batchwire.fields.layouts.ragged import RaggedLayout
from batchwire.fields.table import layout_of
from batchwire.loading.steps.base import Cast, Chunk
from batchwire.native.refs import Refs, array_refs
from batchwire.native.targets import copy_rows
from batchwire.schema import Key, Spec, key_name, key_names, length_key
from batchwire.stages.mixing import one_hot

INDEX = ("index",)


def private_copy(refs: Refs, spec: Spec) -> Refs:
    """The refs of a copy of fixed or ragged values, which a step may change in place."""
    layout = layout_of(spec)
    assert isinstance(layout, FixedLayout | RaggedLayout)
    return layout.copied(refs)


def converted(values: torch.Tensor, casts: Sequence[Cast]) -> torch.Tensor:
    """The values after each of the conversions in turn."""
    for cast in casts:
        values = cast.affine(values)
    return values


@dataclass(frozen=True)
class Read:
    """Finds the values of a chunk's rows in the source."""

    source: Source
    specs: dict[Key, Spec]
    with_index: bool
    into_batch: bool = False
    """Whether the source writes the values to their targets, so that they have no refs."""

    @property
    def result(self) -> str:
        return ", ".join(map(str, self.specs.values()))

    def run(self, chunk: Chunk) -> None:
        if self.into_batch:
            self.source.read_into(chunk.rows, {key: chunk.targets[key] for key in self.specs})
        else:
            chunk.refs = self.source.read(chunk.rows, self.specs)
        if self.with_index:
            chunk.refs[INDEX] = array_refs(chunk.rows)

    def __str__(self) -> str:
        return f"read {key_names(self.specs)}"


@dataclass(frozen=True)
class Copy:
    """Puts an array into its batch."""

    key: Key
    result: Spec

    def run(self, chunk: Chunk) -> None:
        copy_rows(chunk.targets[self.key], chunk.refs[self.key].table, self.result.nbytes)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: copy"


@dataclass(frozen=True)
class Decode:
    """Decodes what the stages have left of a sound. As a step, that is timed, and its errors name their sample."""

    key: Key
    result: Spec

    def run(self, chunk: Chunk) -> None:
        chunk.refs[self.key] = private_copy(chunk.refs[self.key], self.result)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: decode"


@dataclass(frozen=True)
class ConvertItems:
    """Runs the conversions of a ragged key before the batch is padded, so that the padding keeps its value."""

    key: Key
    stored: Spec
    casts: Sequence[Cast]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        layout = layout_of(self.stored)
        assert isinstance(layout, RaggedLayout)
        chunk.refs[self.key] = layout.converted(chunk.refs[self.key], lambda items: converted(items, self.casts))

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {' + '.join(cast.name for cast in self.casts)}"


@dataclass(frozen=True)
class Share:
    """Gives a view's key the value of another. Whatever changes a value copies it first."""

    key: Key
    origin: Key
    result: Spec

    def run(self, chunk: Chunk) -> None:
        chunk.refs[self.key] = chunk.refs[self.origin]

    def __str__(self) -> str:
        return f"{key_name(self.key)}: from {key_name(self.origin)}"


@dataclass(frozen=True)
class Count:
    """Makes the lengths of a padded key."""

    key: Key
    most: int | None
    result = Spec("array", torch.int64, ())

    def run(self, chunk: Chunk) -> None:
        counts = chunk.refs[self.key].table["count"].copy()
        if self.most is not None and counts.max() > self.most:
            raise SchemaError(
                f"it has {counts.max()} items, but is padded to a length of {self.most}. If a PerSample made it "
                "longer, declare it anew in that stage's fields="
            )
        chunk.refs[length_key(self.key)] = array_refs(counts)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: count"


@dataclass(frozen=True)
class Measure:
    """Makes the true sizes of a padded picture, from those at which the stage with this label met it."""

    key: Key
    label: str
    result = Spec("array", torch.int64, (2,))

    @property
    def size_key(self) -> Key:
        return (*self.key[:-1], f"{self.key[-1]}_size")

    def run(self, chunk: Chunk) -> None:
        chunk.refs[self.size_key] = array_refs(chunk.sizes[self.label, self.key])

    def __str__(self) -> str:
        return f"{key_name(self.key)}: measure"


@dataclass(frozen=True)
class OneHot:
    """Makes labels one-hot. That is done on the host, where a wrong label is found without waiting for a device."""

    key: Key
    stored: Spec
    casts: Sequence[Cast]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        labels = converted(layout_of(self.stored).gather(chunk.refs[self.key]), self.casts)
        chunk.refs[self.key] = array_refs(one_hot(labels, self.result.dims[0]).numpy())

    def __str__(self) -> str:
        return f"{key_name(self.key)}: one-hot"
