"""FFCV's writer, which here writes batchwire's format."""

import contextlib
import importlib
import itertools
import os
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader

from batchwire.arguments import integer
from batchwire.data.samples import classes_of
from batchwire.data.writing.writer import write
from batchwire.errors import SchemaError
from batchwire.ffcv.fields.base import Field, native_field
from batchwire.schema import quote
from batchwire.threads import ordered_map, thread_count

__all__ = ["DatasetWriter"]

_Made: TypeAlias = dict[str, object] | SchemaError
"""A sample, or why there is none. As a value, an error leaves a worker with its own row."""


class DatasetWriter:
    """Writes samples that are tuples, matched to `fields` by position. It replaces a dataset that it wrote before.

    Args:
        fname: The folder to make, whatever its suffix. FFCV itself cannot read it.
        page_size: Ignored.
        num_workers: Under 1, one for each core.

    >>> import tempfile
    >>> from batchwire.ffcv import Loader
    >>> from batchwire.ffcv.fields import IntField
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     DatasetWriter(f"{folder}/a.beton", {"y": IntField()}, num_workers=1).from_indexed_dataset([(7,), (8,)])
    ...     Loader(f"{folder}/a.beton", 2).peek()["y"].tolist()
    [[7], [8]]
    """

    def __init__(
        self,
        fname: str | os.PathLike[str],
        fields: Mapping[str, Field],
        page_size: int = 8 << 20,
        num_workers: int = -1,
    ) -> None:
        self.fname, self.fields, self.page_size = fname, dict(fields), page_size
        self.num_workers = thread_count(num_workers if integer("num_workers", num_workers) > 0 else None)
        self._native_fields()

    def from_indexed_dataset(
        self,
        dataset: Any,
        indices: Sequence[int] | np.ndarray | None = None,
        chunksize: int = 100,
        shuffle_indices: bool = False,
    ) -> None:
        """Writes `dataset[i]` for each of `indices`, by default all. Several workers are processes.

        Args:
            chunksize: The samples that a worker makes at a time.
            shuffle_indices: Whether to write them in a random order, which is the same each time.
        """
        order = np.arange(len(dataset)) if indices is None else np.asarray(indices)
        if shuffle_indices:
            order = np.random.default_rng(0).permutation(order)
        samples = _Indexed(dataset, order, self.fields)
        workers = min(self.num_workers, -(-len(order) // integer("chunksize", chunksize, 1)))
        with contextlib.closing(_in_processes(samples, chunksize, workers)) as made:
            self._write(made, len(order), classes_of(dataset))

    def from_webdataset(self, shards: Iterable[str], pipeline: Callable[[Any], Iterable[Any]]) -> None:
        """Writes what `pipeline(webdataset.WebDataset(shard))` yields, for each shard in turn. Workers are threads."""
        try:
            webdataset = importlib.import_module("webdataset")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "from_webdataset needs `pip install webdataset`. batchwire.write(path, shards) reads shards without it"
            ) from error
        datasets = (pipeline(webdataset.WebDataset(str(shard), shardshuffle=False)) for shard in shards)
        samples = enumerate(itertools.chain.from_iterable(datasets))
        workers = self.num_workers
        with ordered_map(lambda numbered: _prepared(self.fields, *numbered), samples, workers, 2 * workers) as made:
            self._write(made, None, None)

    def _native_fields(self) -> dict[Any, Any]:
        native = {}
        for name, field in self.fields.items():
            try:
                native[name] = native_field(field)
            except (ValueError, TypeError) as error:
                raise SchemaError(f"fields[{quote(name)}], {type(field).__name__}: {error}") from None
        return native

    def _write(self, made: Iterator[_Made], length: int | None, classes: list[str] | None) -> None:
        if Path(self.fname).is_file():
            raise FileExistsError(
                f"{quote(self.fname)} is a file, and a dataset here is a folder. Loader reads a .beton file as it is; "
                "to write anew, remove it or choose another name"
            )
        # Processes start at the first sample. They must not inherit the write's threads and locks.
        made = itertools.chain(list(itertools.islice(made, 1)), made)
        write(self.fname, _Stream(made, length, classes), self._native_fields(), mode="overwrite", num_workers=1)


class _Stream:
    """Samples, with what `write` asks of a dataset."""

    def __init__(self, made: Iterator[_Made], length: int | None, classes: list[str] | None) -> None:
        self._made, self._length, self.classes = made, length, classes

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the length is not known")
        return self._length

    def __iter__(self) -> Iterator[dict[str, object]]:
        for sample in self._made:
            if isinstance(sample, SchemaError):
                raise sample
            yield sample


class _Indexed(torch.utils.data.Dataset[_Made]):
    def __init__(self, dataset: Any, order: np.ndarray, fields: Mapping[str, Field]) -> None:
        self._dataset, self._order, self._fields = dataset, order, fields

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, row: int) -> _Made:
        index = self._order[row].item()
        try:
            return _prepared(self._fields, row, self._dataset[index])
        except Exception as cause:
            error = SchemaError(f"dataset[{index!r}] raised {type(cause).__name__}: {cause}")
            error.add_note(traceback.format_exc())
            return error


def _in_processes(samples: _Indexed, chunksize: int, workers: int) -> Generator[_Made, None, None]:
    """A dataset's own code, such as decoding, is most of the work, and need not be safe in threads."""
    if workers < 2:
        yield from map(samples.__getitem__, range(len(samples)))
        return
    with torch.device("cpu"):
        chunks = iter(DataLoader(samples, chunksize, num_workers=workers, collate_fn=list, generator=torch.Generator()))
    for chunk in chunks:
        yield from chunk


def _prepared(fields: Mapping[str, Field], row: int, sample: Any) -> _Made:
    if not isinstance(sample, tuple | list) or len(sample) != len(fields):
        found = f"{len(sample)} items" if isinstance(sample, tuple | list) else f"a {type(sample).__name__}"
        return SchemaError(f"a sample must be a tuple with an item for each of {len(fields)} field(s), not {found}")
    values = {}
    for (name, field), value in zip(fields.items(), sample, strict=True):
        try:
            values[name] = field._prepared(value, row)
        except (ValueError, TypeError, RuntimeError, OSError) as error:
            return SchemaError(f"{quote(name)}: {error}")
    return values
