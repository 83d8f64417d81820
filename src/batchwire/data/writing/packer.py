"""Turns a feed's samples into Arrow rows. They are checked in order, and encoded on threads."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import torch

from batchwire.data.source import spread_rows
from batchwire.data.store.blocks import column_of, record_batch
from batchwire.data.store.joining import check_specs
from batchwire.data.writing.feed import Feed, Numbered, Sample
from batchwire.errors import FormatError, SchemaError, faults_in
from batchwire.fields import detections
from batchwire.fields.base import Field
from batchwire.fields.encoder import MOST_SAMPLES_AHEAD, SampleEncoder, settled_encoder
from batchwire.fields.layouts.encoded import INDEXED_TYPE, sizes_in
from batchwire.fields.layouts.fixed import FixedLayout
from batchwire.fields.table import field_of, layout_of
from batchwire.native.jit import Ints
from batchwire.schema import Key, Spec
from batchwire.threads import ordered_map

Refusal: TypeAlias = SchemaError | FormatError
_Result: TypeAlias = pa.RecordBatch | Refusal
_Captured: TypeAlias = tuple[int, dict[Key, Any]]

_GROUP_ROWS, _GROUP_BYTES = 1024, 2 << 20
_COLUMN_ROWS = 1 << 17


class Model(NamedTuple):
    """The keys that samples must have, and where those come from, such as "on rank 0"."""

    place: str
    specs: Mapping[Key, Spec]


class Packer:
    """Packs a feed's samples.

    `refuse` is given the error of each sample that cannot be stored, in the calling thread. It may raise it.
    """

    def __init__(self, feed: Feed, fields: Mapping[Key, Field], refuse: Callable[[Refusal], object]) -> None:
        self._feed, self._fields, self._refuse = feed, fields, refuse
        self._pending: Iterator[Numbered] = iter(feed)
        self._encoder: SampleEncoder | None = None
        self._refused_rows = 0
        self.specs: dict[Key, Spec] = {}
        """The specs are empty if there are no samples. Image sizes are filled in as the rows are made."""
        self.has_seek_indexes = False

    def prime(self, model: Model | None) -> None:
        """Settles the specs from the first good sample, which is kept for `batches`. It may be called again."""
        self._encoder, self.specs = None, {}
        if model is not None:
            self._feed.whole |= {key for key, spec in model.specs.items() if field_of(spec).takes_dicts}
        while (numbered := next(self._pending, None)) is not None:
            row, sample = numbered
            refusal = sample if isinstance(sample, Exception) else self._settle(row, sample, model)
            if refusal is None:
                self._pending = itertools.chain([(row, sample)], self._pending)
                return
            self._refused_rows += 1
            self._refuse(refusal)

    @contextlib.contextmanager
    def batches(self, workers: int) -> Iterator[Iterator[pa.RecordBatch]]:
        """Gives the record batches in order, after `prime`. The threads end with the block."""
        if self._encoder is None:
            yield iter(())
            return
        work: tuple[Callable[[Any], list[_Result]], Iterable[Any]] = self._encode, self._groups()
        if self._by_column():
            row_bytes = sum(spec.nbytes for spec in self.specs.values())
            work = self._copy, self._feed.rows(min(_COLUMN_ROWS, _GROUP_BYTES // max(row_bytes, 1) + 1))
        with ordered_map(*work, workers, ahead=2 * workers) as results, self._feed.reading():
            yield self._measured(itertools.chain.from_iterable(results))

    def _settle(self, row: int, sample: Sample, model: Model | None) -> Refusal | None:
        """Takes the specs from this sample, or returns the reason why it cannot be stored."""
        specs = model.specs if model else {}
        try:
            known = {key: field_of(spec).of_spec(spec) for key, spec in specs.items()}
            whole = detections.completed(sample, known)
            known = {key: field for key, field in known.items() if key in whole}
            ordered = {**{key: whole[key] for key in known}, **whole}  # The model's order is that of the columns.
            encoder = settled_encoder(ordered, self._later(sample, ordered), {**known, **self._fields})
            if model is not None:
                check_specs(model.place, model.specs, "in this sample", encoder.specs)
        except SchemaError as error:
            return self._named(row, error)
        self._encoder, self.specs = encoder, encoder.specs
        for key, spec in specs.items():  # No field declares a meaning, so one that other samples showed would be lost.
            self.specs[key] = replace(self.specs[key], meaning=self.specs[key].meaning or spec.meaning)
        return None

    def _later(self, *held: Sample) -> Iterator[Sample]:
        """Looks at later samples, and leaves them to be packed. Those that are `held` are made to outlast that."""
        feed = self._feed
        later = map(feed.fetch, spread_rows(feed.length or 0, MOST_SAMPLES_AHEAD).tolist())
        for sample in held:
            sample.update(_lasting(sample))
        for _, found in later if feed.indexed else self._ahead():
            if not isinstance(found, Exception):
                yield found

    def _ahead(self) -> Iterator[Numbered]:
        rest, seen = self._pending, list[Numbered]()
        self._pending = itertools.chain(seen, rest)
        for row, sample in rest:
            seen.append((row, sample if isinstance(sample, Exception) else _lasting(sample)))
            yield seen[-1]

    def _captured(self, encoder: SampleEncoder, row: int, sample: Sample) -> dict[Key, Any] | Refusal:
        try:
            return encoder.capture(sample)
        except SchemaError as error:
            return self._named(row, error)

    def _named(self, row: int, error: Refusal) -> Refusal:
        named = error.at(self._feed.name(row), sample=row)
        named.__cause__ = error.__cause__
        return named

    def _groups(self) -> Iterator[list[_Captured]]:
        """Captures the samples in order, and cuts them into groups that one thread encodes at once."""
        assert self._encoder is not None
        group, nbytes = [], 0
        for row, sample in self._pending:
            values = sample if isinstance(sample, Exception) else self._captured(self._encoder, row, sample)
            if isinstance(values, SchemaError | FormatError):
                self._refuse(values)
                continue
            group.append((row, values))
            nbytes += self._encoder.expected_bytes(values)
            if len(group) >= _GROUP_ROWS or nbytes >= _GROUP_BYTES:
                yield group
                group, nbytes = [], 0
        if group:
            yield group

    def _encode(self, group: list[_Captured]) -> list[_Result]:
        encoder = self._encoder
        assert encoder is not None
        rows, samples = zip(*group, strict=True)
        return self._without_faults(rows, lambda part: encoder.columns(samples[part]))

    def _by_column(self) -> bool:
        """Whether the source holds only arrays, which are stored as they are, so that no sample need be made."""
        source = self._feed.source
        if source is None or source.runs_python or self._refused_rows or source.specs != self.specs:
            return False
        return all(layout_of(spec).is_fixed for spec in self.specs.values())

    def _copy(self, rows: Ints) -> list[_Result]:
        source = self._feed.source
        assert source is not None

        def columns(part: slice) -> dict[Key, pa.Array]:
            refs = source.read(rows[part], self.specs)
            return {key: FixedLayout(spec).column_of_refs(refs[key]) for key, spec in self.specs.items()}

        return self._without_faults(rows, columns)

    def _without_faults(
        self, rows: Sequence[int] | Ints, columns: Callable[[slice], dict[Key, pa.Array]]
    ) -> list[_Result]:
        """The rows as record batches, with a refusal in the place of each row that `columns` fails on."""
        results: list[_Result] = []

        def attempt(part: slice) -> Refusal | None:
            try:
                results.append(record_batch(columns(part)))
            except (SchemaError, FormatError) as error:
                return error
            return None

        everything = slice(0, len(rows))
        failure = attempt(everything)
        if failure is not None:
            for at, error in faults_in(everything, failure, attempt):
                results.append(self._named(int(rows[at]), error))
        return results

    def _measured(self, results: Iterable[_Result]) -> Iterator[pa.RecordBatch]:
        """The batches among the results. The specs of pictures are widened to their sizes as they pass."""
        pictures = [key for key, spec in self.specs.items() if layout_of(spec).has_size]
        for result in results:
            if isinstance(result, SchemaError | FormatError):
                self._refuse(result)
                continue
            for key in pictures:
                column = column_of(result, key)
                self.specs[key] = self.specs[key].covering(sizes_in(column))
                self.has_seek_indexes |= column.type == INDEXED_TYPE
            yield result


def _lasting(sample: Sample) -> Sample:
    """A copy of a sample whose maker may reuse its buffers, or delete its files, when it makes the next."""

    def copied(value: object) -> object:
        if isinstance(value, Path) and value.is_file():
            return value.read_bytes()
        return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)

    return {key: copied(value) for key, value in sample.items()}
