"""The samples of a stream that are on their way into batches."""

from collections.abc import Iterable
from typing import Any

from batchwire.data.source import Source, sampled_specs
from batchwire.data.sources.sample_reader import SampleReader
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec


class StreamSource(Source):
    """Has only the rows that are in `samples`. A plan is made with one that holds the stream's first sample."""

    runs_python = True

    def __init__(self, reader: SampleReader, samples: dict[int, dict[Key, Any]]) -> None:
        self.reader, self.samples, self.specs = reader, samples, reader.specs
        self.classes, self.label_names = reader.class_names

    def __len__(self) -> int:
        return len(self.samples)

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        return self.reader.refs([self.samples[row] for row in rows.tolist()], keys)

    def identity(self) -> bytes:
        return b"stream"

    def measured_specs(self) -> dict[Key, Spec]:
        return sampled_specs(self)
