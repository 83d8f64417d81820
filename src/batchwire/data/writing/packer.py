"""From a feed's samples to Arrow rows: checked in order, encoded on threads, and by column where they are arrays."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from batchwire.data.source import Source
from batchwire.data.store.blocks import column_of, record_batch
from batchwire.data.store.joining import check_specs
from batchwire.data.writing.feed import Feed, Numbered, Sample
from batchwire.dtypes import to_numpy
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.base import Field
from batchwire.fields.encoder import SampleEncoder
from batchwire.fields.layouts.encoded import sizes_in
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
    """`refuse` is given the error of each sample that cannot be stored, in the calling thread. It may raise it."""

    def __init__(self, feed: Feed, fields: Mapping[Key, Field], refuse: Callable[[Refusal], object]) -> None:
        self._feed, self._fields, self._refuse = feed, fields, refuse
        self._pending: Iterator[Numbered] = iter(feed)
        self._encoder: SampleEncoder | None = None
        self._refused_rows = 0
        self.specs: dict[Key, Spec] = {}
        """Empty if there are no samples. Image sizes are filled in as the rows are made."""

    def prime(self, model: Model | None) -> None:
        """Settles the specs from the first good sample, which is kept for `batches`. It may be called again."""
        self._encoder, self.specs = None, {}
        if model is not None:
            self._feed.whole |= {key for key, spec in model.specs.items() if field_of(spec).takes_dicts}
        for row, sample in self._pending:
            encoder = sample if isinstance(sample, Exception) else self._attempt(row, self._encoder_for, sample, model)
            if isinstance(encoder, SampleEncoder):
                self._encoder, self.specs = encoder, encoder.specs
                self._pending = itertools.chain([(row, sample)], self._pending)
                return
            self._refused_rows += 1
            self._refuse(encoder)

    @contextlib.contextmanager
    def batches(self, workers: int) -> Iterator[Iterator[pa.RecordBatch]]:
        if self._encoder is None:
            yield iter(())
            return
        work: tuple[Callable[[Any], list[_Result]], Iterable[Any]] = self._encode, self._groups()
        if self._by_column():
            row_bytes = sum(spec.nbytes for spec in self.specs.values())
            work = self._columns, self._feed.rows(min(_COLUMN_ROWS, _GROUP_BYTES // max(row_bytes, 1) + 1))
        with ordered_map(*work, workers, ahead=2 * workers) as results, self._feed.reading():
            yield self._measured(itertools.chain.from_iterable(results))

    def _encoder_for(self, sample: Sample, model: Model | None) -> SampleEncoder:
        specs = model.specs if model else {}
        known = {key: field_of(spec).of_spec(spec) for key, spec in specs.items() if key in sample}
        ordered = {**{key: sample[key] for key in known}, **sample}  # The model's order is that of the columns.
        encoder = SampleEncoder(ordered, {**known, **self._fields})
        encoder.capture(sample)
        if model is not None:
            check_specs(model.place, model.specs, "in this sample", encoder.specs)
        return encoder

    def _attempt(self, row: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result, or the refusal, which names the sample."""
        try:
            return function(*arguments)
        except SchemaError as error:
            named = error.at(self._feed.name(row), sample=row)
            named.__cause__ = error.__cause__
            return named

    def _groups(self) -> Iterator[list[_Captured]]:
        assert self._encoder is not None
        group, nbytes = [], 0
        for row, sample in self._pending:
            values = sample if isinstance(sample, Exception) else self._attempt(row, self._encoder.capture, sample)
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
        with contextlib.suppress(SchemaError):  # Then one by one, to find those at fault.
            return [self._encoded([values for _, values in group])]
        return [self._attempt(row, self._encoded, [values]) for row, values in group]

    def _encoded(self, samples: list[dict[Key, Any]]) -> pa.RecordBatch:
        assert self._encoder is not None
        return record_batch(self._encoder.columns(samples))

    def _by_column(self) -> bool:
        source = self._feed.source
        if source is None or source.runs_python or self._refused_rows or source.specs != self.specs:
            return False
        return all(layout_of(spec).is_fixed for spec in self.specs.values())

    def _columns(self, rows: Ints) -> list[_Result]:
        source = self._feed.source
        assert source is not None
        with contextlib.suppress(SchemaError, FormatError):
            return [self._gathered(source, rows)]
        results: list[_Result] = []
        for row in rows.reshape(-1, 1):
            try:
                with source.naming(int(row[0])):
                    results.append(self._gathered(source, row))
            except (SchemaError, FormatError) as error:
                results.append(error)
        return results

    def _gathered(self, source: Source, rows: Ints) -> pa.RecordBatch:
        refs = source.read(rows, self.specs)
        columns = {}
        for key, spec in self.specs.items():
            layout = FixedLayout(spec)
            columns[key] = layout.column_over(to_numpy(layout.gather(refs[key])).reshape(-1), len(rows))
        return record_batch(columns)

    def _measured(self, results: Iterable[_Result]) -> Iterator[pa.RecordBatch]:
        """The batches among the results. The specs of pictures are widened to their sizes as they pass."""
        pictures = [key for key, spec in self.specs.items() if layout_of(spec).has_size]
        for result in results:
            if isinstance(result, SchemaError | FormatError):
                self._refuse(result)
                continue
            for key in pictures:
                self.specs[key] = self.specs[key].covering(sizes_in(column_of(result, key)))
            yield result
