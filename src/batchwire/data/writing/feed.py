"""What `batchwire.write` is given, as numbered flat samples."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from batchwire.data import opening
from batchwire.data.class_names import Doubt, Names, label_key, names_in
from batchwire.data.dataset import source_of
from batchwire.data.first_sample import examined
from batchwire.data.origins import with_specs
from batchwire.data.samples import class_names_of, flatten, is_map_style, tuple_names
from batchwire.data.source import Source
from batchwire.data.sources.options import Options
from batchwire.data.sources.wrappers import WrapperSource, check_meanings, unwrapped, wraps_only_ours
from batchwire.data.views.relabelled import ClassesLike, Numbering, Relabelled, given_names
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.base import Field
from batchwire.fields.encoder import SampleEncoder, whole_keys
from batchwire.fields.image import Image
from batchwire.native.jit import Ints
from batchwire.rng import permuted, rng_key_of
from batchwire.schema import Key, Spec, key_names

Sample: TypeAlias = dict[Key, object]
Numbered: TypeAlias = tuple[int, Sample | SchemaError | FormatError]
"""A row with its sample, or with the error that says why there is none. The error names the row."""

_ROWS_AT_ONCE = 4096


class Feed:
    """The samples of a write. It gives all of them, in their order, unless `select` is called."""

    def __init__(
        self,
        samples: Any,
        names: Sequence[Key] | None,
        fields: Mapping[Key, Field],
        classes: ClassesLike | None = None,
        skips: bool = False,
    ) -> None:
        self._options = Options(None, {}, exif=True, skips=skips, stored_as=fields)
        self._samples, self._names, self._fields, self._named = samples, names, fields, False
        self._classes, self._given = classes, given_names(classes)
        self._numbering: Numbering | None = None
        self.source: Source | None = None
        self.doubts: list[Doubt] = []
        """What to warn of, once the first sample has been read."""
        self._kept: dict[Key, Spec] = {}
        if opening.has_own_keys(samples):
            if names is not None:
                raise SchemaError("an opened dataset has keys of its own. names= is for samples that are tuples")
            try:
                self.source, self.doubts = opening.open_source(samples, self._options, classes=classes)
            except SchemaError as error:
                error.add_note("For options such as keys=, call batchwire.open, and write the dataset that it gives")
                raise
            if isinstance(self.source, WrapperSource):
                self.source = self.source.inner
        elif isinstance(samples, Mapping):
            raise TypeError(
                "samples is one dict. Give a list of samples, or a dict with an array or a list for each key"
            )
        elif not isinstance(samples, Iterable) and not hasattr(samples, "__getitem__"):
            raise TypeError(
                f"cannot write a {type(samples).__name__}. Give the samples themselves: what a generator function "
                "returns, or what you gave to batchwire.stream, with its names= and fields="
            )
        elif names is None and wraps_only_ours(samples):
            check_meanings(samples)
            with contextlib.suppress(SchemaError):  # Parts with different fields may still give samples that are alike.
                as_numbered = source_of if hasattr(samples, "classes") else lambda part: self._numbered(source_of(part))
                self.source = self._numbered(unwrapped(samples, as_numbered, self.doubts))
            self.expect_arrays([key for key, field in fields.items() if not isinstance(field, Image)])
        self.names: Names = class_names_of(samples)[0] if self.source is None else names_in(self.source)
        """The class names. The first sample may add to them."""
        self.indexed = self.source is not None or is_map_style(samples)
        """Whether rows can be read in any order."""
        self.length = _length(samples if self.source is None else self.source)
        self.positions = range(self.length or 0)
        self.whole = whole_keys(fields)
        """The keys under which a dict is one value."""
        self._rng_key: int | None = None

    def _numbered(self, source: Source) -> Source:
        return source if self._given is None else Relabelled(source, self._given)

    def expect_arrays(self, keys: Iterable[Key]) -> None:
        """Notes keys that are not stored as images. If a `Subset` or `ConcatDataset` has images there, it is indexed.

        Its source would give image files, where the fields expect the tensors that its samples hold.
        """
        specs = self.source.specs if self.source is not None and wraps_only_ours(self._samples) else {}
        if any(key in specs and specs[key].kind == "image" for key in keys):
            self.source, self.doubts = None, []

    def expect_keys(self, keys: Collection[Key]) -> None:
        """Notes the keys of the dataset that is appended to. If it lacks a table's partition keys, they are dropped."""
        source = self.source
        if source is None or source.specs.keys() == set(keys) or source.plain_specs().keys() != set(keys):
            return
        with contextlib.suppress(SchemaError):  # The table was opened without its index. The packer names that key.
            options = self._options._replace(keys=list(keys))
            self.source, self.doubts = opening.open_source(self._samples, options, classes=self._classes)
            self.names = names_in(self.source)
            if lost := [key for key in source.specs if key not in keys]:
                message = (
                    f"the dataset that is appended to lacks {key_names(lost)}, so the new rows lose that too. To have "
                    "it, pack the dataset again. Otherwise name the other keys in batchwire.open's keys="
                )
                self.doubts.append(Doubt(None, message))

    def select(self, rank: int, size: int, seed: int | None) -> None:
        """Keeps one of `size` consecutive shares of an indexed feed, after a shuffle if there is a seed."""
        length = len(self.positions)
        self.positions = range(length * rank // size, length * (rank + 1) // size)
        self._rng_key = None if seed is None else rng_key_of(seed, 0, "write")

    def rows(self, at_once: int) -> Iterator[Ints]:
        """The selected rows of an indexed feed, in order and `at_once` at a time."""
        for start in self.positions[::at_once]:
            positions = np.arange(start, min(start + at_once, self.positions.stop), dtype=np.int64)
            yield positions if self._rng_key is None else permuted(self._rng_key, positions, self.length or 0)

    def __iter__(self) -> Iterator[Numbered]:
        if self.indexed:  # Iterating over a map-style dataset would take any IndexError inside it for the end.
            return (self.fetch(row) for rows in self.rows(_ROWS_AT_ONCE) for row in rows.tolist())
        return self._iterated(iter(self._samples))

    def fetch(self, row: int) -> Numbered:
        try:
            if self.source is not None:
                return row, self.source.sample(row)
            sample = self._samples[row]
        except Exception as error:
            if self.source is not None and isinstance(error, SchemaError | FormatError):
                return row, error
            if self.source is not None and not self.source.runs_python:
                raise  # Such as a network that is down, which is no fault of this sample.
            return row, self._unmade(row, error)
        return self._flat(row, sample)

    def name(self, row: int) -> str:
        return f"sample {row}" if self.source is None else self.source.name(row)

    def reading(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.source is None else self.source.looping(self._rng_key is not None)

    def _iterated(self, samples: Iterator[Any]) -> Iterator[Numbered]:
        for row in itertools.count():
            try:
                sample = next(samples)
            except StopIteration:
                return
            except Exception as error:  # A generator ends with its error, so to go on would drop all the rest.
                raise self._unmade(row, error) from error
            yield self._flat(row, sample)

    def _flat(self, row: int, sample: object) -> Numbered:
        names = self._names if self._named else tuple_names(sample, self._names, list(self._fields))
        try:
            flat = flatten(sample, names, self.whole, self._fields)
            if not self._named:
                self._kept, self.names, self.doubts = examined(flat, self._samples, self._fields)
                specs = {} if self._given is None else self._label_specs(flat)
        except SchemaError as error:
            return row, SchemaError(str(error)).at(sample=row)
        if not self._named and self._given is not None:
            self._number_by(self._given, specs)
        self._names, self._named = names, True
        if self._numbering is not None:
            try:
                flat |= {
                    key: self._numbering.numbered(key, flat[key]) for key in self._numbering.changed if key in flat
                }
            except SchemaError as error:
                return row, error.at(sample=row)
        return row, with_specs(flat, self._kept)

    def _label_specs(self, first: Sample) -> dict[Key, Spec]:
        """The first sample's specs. The field that is declared for a text is meant for the number that it becomes."""
        fields = {
            key: field
            for key, field in self._fields.items()
            if not (field.holds_labels and isinstance(first.get(key), str))
        }
        encoder = SampleEncoder(with_specs(first, self._kept), fields)
        encoder.capture(first)
        return encoder.specs

    def _number_by(self, given: Names, specs: dict[Key, Spec]) -> None:
        if class_names_of(self._samples)[1]:
            raise SchemaError(
                "the parts of this ConcatDataset number their labels differently. To number each part by classes=, "
                "write batchwire.open(samples, classes=...) in its place"
            )
        key = label_key(specs, self.names)
        by_key = {} if key is None or self.names.classes is None else {key: self.names.classes}
        self._numbering = Numbering(specs, Names(self.names.classes, {**self.names.by_key, **by_key}), given)
        self.names = self._numbering.names
        self._kept = {key: spec for key, spec in self._kept.items() if spec == self._numbering.specs[key]}

    def _unmade(self, row: int, cause: Exception) -> SchemaError:
        error = SchemaError(f"{self.name(row)} could not be made: {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        return error


def _length(samples: Any) -> int | None:
    try:
        return len(samples)
    except TypeError:
        return None
