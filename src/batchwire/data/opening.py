"""`batchwire.open`: picks the source that fits."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict, is_leaf_nontensor, is_tensor_collection
from tensordict.utils import is_non_tensor

from batchwire.batch import nest
from batchwire.data import paths
from batchwire.data.categories import categorised
from batchwire.data.class_names import LABEL, Doubt, Names, label_key, names_in
from batchwire.data.dataset import Dataset, source_of
from batchwire.data.remote.location import is_url
from batchwire.data.samples import is_hugging_face, is_map_style, parts_of
from batchwire.data.source import Source
from batchwire.data.sources.audio_folder import AUDIO_KEY, AudioFolderSource
from batchwire.data.sources.beton import BetonSource
from batchwire.data.sources.class_folders import ClassFolders
from batchwire.data.sources.folder import FolderSource
from batchwire.data.sources.hdf5 import Hdf5Source
from batchwire.data.sources.held import HeldSource, held_columns, is_pandas
from batchwire.data.sources.indexed import IndexedSource
from batchwire.data.sources.lazy_stacks import uneven_fields
from batchwire.data.sources.lerobot import LeRobotSource
from batchwire.data.sources.lerobot_metadata import is_lerobot
from batchwire.data.sources.metadata import listed_files
from batchwire.data.sources.npy import NumpySource
from batchwire.data.sources.options import Options
from batchwire.data.sources.packed import PackedSource
from batchwire.data.sources.tables import TableSource, held_table, is_table
from batchwire.data.sources.tensor_dataset import TensorDatasetSource, holds_only_tensors
from batchwire.data.sources.tensors import TensorSource
from batchwire.data.sources.token_files import TokenFileSource
from batchwire.data.sources.video_folder import VIDEO_KEY, VideoFolderSource
from batchwire.data.sources.webdataset import WebDatasetSource
from batchwire.data.sources.wrappers import WrapperSource, check_meanings, unwrapped, wraps_only_ours
from batchwire.data.store.manifest import MANIFEST
from batchwire.data.views.joined import JoinedSource
from batchwire.data.views.readable import without_unreadable
from batchwire.data.views.relabelled import ClassesLike, Relabelled, given_names
from batchwire.data.views.view import View
from batchwire.errors import SchemaError, warn_user
from batchwire.fields.base import Field
from batchwire.fields.encoder import declared
from batchwire.fields.text import TEXT
from batchwire.schema import Key, KeyLike, as_key, as_keys, is_under, quote


def open(
    data: Any,
    *,
    keys: KeyLike | Iterable[KeyLike] | None = None,
    names: Sequence[KeyLike] | None = None,
    fields: Mapping[KeyLike, Field] | None = None,
    classes: ClassesLike | None = None,
    categories: KeyLike | Iterable[KeyLike] | None = None,
    fill: Mapping[KeyLike, Any] | None = None,
    split: str | None = None,
    exif: bool = True,
    on_error: Literal["raise", "skip"] = "raise",
    thread_safe: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_limit: int | None = None,
) -> Dataset:
    """Opens data for reading, without loading it.

    Args:
        data: The folder of a dataset that `write` made; a folder of images, videos or sound files; a LeRobot dataset's
            folder; a `.npy`, `.npz`, HDF5, CSV, TSV, JSON Lines, Parquet, Arrow, WebDataset `.tar`, FFCV `.beton` or
            token `.bin` file, or a glob of them; a dict with an array, a list or a `.npy` file for each key; a
            DataFrame, a Hugging Face dataset or a pyarrow table; a TensorDict, whose first batch dimension counts the
            rows; or any map-style dataset. A list of paths and datasets is opened as one.
        keys: The keys to open, in this order. By default, all.
        names: For a map-style dataset, as for `write`.
        fields: How to read some keys of a map-style dataset, a table, or NumPy, HDF5 or tar files, as for `write`.
            A column of paths gives its files. An image folder's `"image"` may be a `Mask()`, an `Image()`, or an
            `Image(dtype="uint8")`, which keeps 8 bits of 16-bit files. A flat token file needs its dtype, as in
            `{"input_ids": Ragged("uint16")}`. A folder of sound files takes `{"audio": Audio(...)}`.
        classes: The class names in the order of their labels, such as another split's `classes`; or `{key: names}`.
            Subfolders, labels that have names and labels that are text are numbered by it. Bare numbers get the names.
        categories: Keys of text to number by the names that occur in them, in sorted order. Those become class names.
        fill: For a table or tar shards, `{key: value}` for the rows that lack a value. Without it, a table's missing
            float is NaN, JSON is `None` and a key that is declared `Ragged()` is empty, unless `on_error="skip"` drops
            such rows.
        split: For HDF5, the episodes that robomimic's `mask/<split>` lists, or in a file without episodes, the group of
            that name.
        exif: Whether to turn image files upright, as their EXIF orientation says.
        on_error: `"skip"` reads every row now and leaves out those that fail, with a warning. `Dataset.skipped`
            lists them.
        thread_safe: For a map-style dataset, your word that several threads may be in its `__getitem__` at once.
            Without it they take turns, since a shared file position or buffer would silently mix up samples.
        storage_options: For the URL of a dataset that `write` made, such as `"s3://bucket/train"`, the arguments of
            its fsspec file system.
        cache_dir: For a URL, the folder that its parts are downloaded to. The ranks of a machine share it.
        cache_limit: The bytes that this folder may hold. By default 64 GiB, or half the room on its disk if less.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> ds = open(TensorDict({"x": torch.zeros(5, 2)}, [5]))
    >>> ds
    Dataset(5 rows, {"x": float32 [2]})
    >>> open([ds, ds])[[9, 1]].batch_size
    torch.Size([2])
    """
    if on_error not in ("raise", "skip"):
        raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}')
    remote = storage_options, cache_dir, cache_limit
    if remote != (None, None, None) and not any(map(is_url, data if _is_several(data) else [data])):
        raise TypeError("storage_options=, cache_dir= and cache_limit= are for URLs")
    if names is not None and has_own_keys(data):
        raise TypeError("this data has keys of its own. names= is for map-style datasets of tuples")
    if not isinstance(fill, Mapping | None):
        raise TypeError(f'fill= takes a value for each key, as in fill={{"age": -1}}, not {type(fill).__name__}')
    fills = {as_key(key): one.item() if isinstance(one, np.generic) else one for key, one in (fill or {}).items()}
    options = Options(
        None if keys is None else as_keys(keys), declared(fields), exif, fills, on_error == "skip", split=split
    )
    if options.keys == []:
        raise ValueError("keys= is empty. Name at least one key, or leave it out for all")
    tuple_keys = None if names is None else list(map(as_key, names))
    opener = _Opener(options, tuple_keys, thread_safe, remote, given_names(classes), as_keys(categories or []))
    return _dataset(data, opener)


def open_to_load(data: Any, keys: list[Key] | None) -> Dataset:
    """Opens all keys, as `open` does, but warns only of those that a loader's `keys=` chooses.

    If one cannot be read, only the chosen are opened. That is not the first choice, since it is another fingerprint.
    """
    try:
        return _dataset(data, _Opener(Options()), loaded=keys)
    except SchemaError:
        if not keys or not has_own_keys(data):
            raise
    return _dataset(data, _Opener(Options(keys)))


def _dataset(data: Any, opener: "_Opener", loaded: list[Key] | None = None) -> Dataset:
    source = opener.whole(data)
    for doubt in opener.doubts:
        key = doubt.key or label_key(source.specs, names_in(source))
        is_loaded = loaded is None or key is None or any(is_under(key, outer) for outer in loaded)
        if is_loaded and not doubt.is_about_storing:
            warn_user(doubt.message)
    if opener.options.skips:
        source = without_unreadable(source)
    else:
        for row in source.known_faults()[:1].tolist():
            source.read_one(row, source.specs)  # Better now than hours into an epoch.
    return data if isinstance(data, Dataset) and source is source_of(data) else Dataset(source)


def open_source(
    data: Any,
    options: Options | None = None,
    remote: tuple[Any, Any, Any] = (None, None, None),
    classes: ClassesLike | None = None,
    categories: Sequence[Key] = (),
) -> tuple[Source, list[Doubt]]:
    """Opens as `open` does, but a row known to be unreadable fails only when it is read, and the caller warns."""
    opener = _Opener(options or Options(), remote=remote, classes=given_names(classes), categories=categories)
    return opener.whole(data), opener.doubts


def has_own_keys(data: Any) -> bool:
    """Whether this is data that has a source of its own, rather than samples."""
    whole = _is_path(data) or isinstance(data, Dataset) or is_tensor_collection(data) or bool(held_columns(data))
    return whole or _is_several(data) or _is_arrays(data) or is_table(data) or is_hugging_face(data, "DatasetDict")


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _is_arrays(data: Any) -> bool:
    values = data.values() if isinstance(data, dict) else ()
    return bool(values) and all(_is_path(path) and Path(path).suffix.lower() == ".npy" for path in values)


def _is_several(data: Any) -> bool:
    """Whether this is a list of datasets. Only its ends are looked at, since it may be a million samples instead."""
    ends = [*data[:1], *data[-1:]] if isinstance(data, list | tuple) else []
    return any(
        isinstance(item, torch.utils.data.Dataset)
        or any(is_one(item) for is_one in (_is_path, is_hugging_face, is_table, is_pandas, _is_arrays))
        for item in ends
    )


@dataclass(frozen=True)
class _Opener:
    """The arguments of one `open`, and the ways to apply them to each kind of data."""

    options: Options
    names: list[Key] | None = None
    thread_safe: bool = False
    remote: tuple[Any, Any, Any] = (None, None, None)
    classes: Names | None = None
    categories: Sequence[Key] = ()
    doubts: list[Doubt] = field(default_factory=list)
    """What to warn of, for all that has been opened."""

    def whole(self, data: Any) -> Source:
        """The source, with its categories numbered by the names in all of its parts."""
        source = self.source(data)
        return self._categorised(source, self.categories) if self.categories else source

    def _categorised(self, source: Source, keys: Sequence[Key]) -> Source:
        source, doubts = categorised(source, keys)
        self.doubts.extend(doubts)
        return source

    def source(self, data: Any) -> Source:
        items = list(data) if _is_several(data) else [data]
        if all(_is_path(item) and not is_url(item) for item in items):
            return self._files([path for item in items for path in paths.expand(item)], paths.fixed_folder(items))
        self._refuse_split()
        if _is_several(data):
            titles = [quote(item) if _is_path(item) else f"dataset {index}" for index, item in enumerate(items)]
            return self._joined(list(map(self.source, items)), titles)
        if _is_arrays(data):
            files = {as_key(key): paths.existing(path) for key, path in data.items()}
            self._refuse_fill()
            return self._labelled(NumpySource(files, self.options))
        columns = held_columns(data)
        if columns:
            return self._held(columns)
        if is_table(data):
            return self._labelled(*held_table(data, self.options))
        if is_url(data):
            from batchwire.data.remote.source import open_url  # Its locks are not on Windows.

            return self._as_stored(open_url(data, *self.remote))
        uneven = uneven_fields(data)
        if uneven:
            options = self.options._replace(fields={**uneven, **self.options.fields})
            return replace(self, options=options)._indexed(data.tensordicts)
        if is_tensor_collection(data) and data.batch_dims and self.options.fields:
            leaves = data.items(True, True, is_leaf=is_leaf_nontensor)
            return self._held({as_key(key): one.tolist() if is_non_tensor(one) else one for key, one in leaves})
        if isinstance(data, Dataset) or is_tensor_collection(data):
            return self._as_stored(source_of(data) if isinstance(data, Dataset) else TensorSource(data))
        wrapped = self._wrapped(data)
        return self._indexed(data) if wrapped is None else wrapped

    def _refuse_split(self) -> None:
        if self.options.split is not None:
            raise TypeError("split= is for HDF5 files. Open another dataset's split by its own path, or call ds.split")

    def _refuse_fill(self) -> None:
        if self.options.fill:
            raise TypeError("fill= is for tables and tar shards. Other data has no missing values to fill")

    def _held(self, columns: dict[Key, Any]) -> Source:
        lengths = {len(column) for column in columns.values()}
        are_tensors = all(isinstance(column, torch.Tensor) for column in columns.values())
        if are_tensors and len(lengths) == 1 and not (self.options.fields or self.options.fill):
            return self._narrowed(TensorSource(TensorDict(nest(columns), list(lengths))))
        return self._labelled(HeldSource(columns, self.options, Path.cwd()))

    def _files(self, files: list[Path], base: Path) -> Source:
        formats = {None if path.is_dir() else paths.format_of(path) for path in files}
        if formats & {"hdf5", "numpy", "tokens"}:
            self._refuse_fill()
        if formats == {"hdf5"}:
            return self._labelled(Hdf5Source(files, self.options))
        self._refuse_split()
        if formats == {"table"}:
            table = TableSource(files, self.options, base)
            return self._labelled(table, table.doubts)
        if formats == {"tar"}:
            shards = WebDatasetSource(files, self.options)
            return self._labelled(shards, shards.doubts)
        if formats == {"tokens"}:  # A pattern may match both files of a pair.
            files = [path for path in files if path.suffix != ".idx" or path.with_suffix(".bin") not in files]
        if len(files) > 1:
            return self._joined([self._files([path], base) for path in files], list(map(quote, files)))
        if formats == {"tokens"}:
            return self._labelled(TokenFileSource(files[0], self.options))
        if formats == {"numpy"}:
            return self._labelled(NumpySource(files[0], self.options))
        return self._as_stored(BetonSource(files[0])) if formats == {"beton"} else self._folder(files[0])

    def _folder(self, folder: Path) -> Source:
        if (folder / MANIFEST).exists():
            return self._as_stored(PackedSource(folder))
        if is_lerobot(folder):
            recording = LeRobotSource(folder, self.options)
            return self._labelled(recording, recording.doubts)
        tables = paths.partitioned_tables(folder)
        if tables:
            return self._files(tables, folder)
        listed = listed_files(folder, self.options)
        if listed is not None:
            labelled = self._labelled(listed, listed.doubts)
            return self._categorised(labelled, [LABEL]) if labelled.specs.get(LABEL) == TEXT else labelled
        classes = self.classes and (self.classes.classes or self.classes.by_key.get(LABEL))
        source: ClassFolders | None = None
        if not self.options.fields.keys() & {VIDEO_KEY, AUDIO_KEY}:
            source = FolderSource(folder, self.options.exif, self.options.fields, classes or None)
        if not source and AUDIO_KEY not in self.options.fields:
            source = VideoFolderSource(folder, self.options.fields, classes or None)
        if not source:
            source = AudioFolderSource(folder, self.options.fields, classes or None)
        if not len(source):
            raise paths.no_dataset(folder)
        return self._narrowed(source, source.doubts)

    def _wrapped(self, data: Any) -> Source | None:
        """The source for a `TensorDataset`, or a `Subset` or `ConcatDataset` whose parts can be read in its place."""
        if wraps_only_ours(data):
            check_meanings(data)
        is_native = holds_only_tensors(data) or (wraps_only_ours(data) and self.names is None)
        as_they_are = is_native and not self.options.fields and self.options.exif
        if as_they_are and not parts_of(data):
            return self._narrowed(TensorDatasetSource(data, self.names))
        if self.classes is not None and parts_of(data) and not hasattr(data, "classes") and not as_they_are:
            return unwrapped(data, self._indexed, self.doubts)  # Each part has its own labels to number.
        if not as_they_are:
            return None
        inner = replace(self, doubts=[])
        try:
            source = WrapperSource(data, functools.partial(unwrapped, data, inner.source, inner.doubts))
        except SchemaError:
            if self.classes is not None:
                raise
            return None  # The parts have different fields, and may still give samples that are alike.
        self.doubts.extend(inner.doubts)
        return self._chosen(source)

    def _indexed(self, data: Any) -> Source:
        if is_hugging_face(data, "DatasetDict"):
            raise TypeError(f"a DatasetDict holds the splits {', '.join(map(quote, data))}. Give one of them")
        if isinstance(data, torch.utils.data.DataLoader):
            raise TypeError("a DataLoader gives batches, not samples. Give its .dataset")
        if isinstance(data, Mapping):
            raise TypeError("cannot open this dict. Give each key an array or a list, with an item for each row")
        if not is_map_style(data):
            raise TypeError(
                f"cannot open a {type(data).__name__}. Give a path, a TensorDict or a map-style dataset; "
                "or give an iterable to batchwire.Loader or batchwire.write"
            )
        if not self.options.exif:
            raise TypeError("for a map-style dataset, declare each image key as fields.Image(exif=False)")
        source = IndexedSource(data, self.names, self.options.fields, self.thread_safe)
        return self._narrowed(source, source.doubts)

    def _as_stored(self, source: Source) -> Source:
        """As `_narrowed`, for data whose fields are settled."""
        if self.options.fields or not self.options.exif:
            raise TypeError(
                "this data has fields of its own. Give fields= and exif= where it is first opened, or pack it with "
                "other fields: batchwire.write(path, data, fields)"
            )
        return self._narrowed(source)

    def _narrowed(self, source: Source, doubts: Iterable[Doubt] = ()) -> Source:
        """Applies `keys=` and `classes=` to a source that has all the keys of its data."""
        self._refuse_fill()
        chosen = self._chosen(source)
        if self.options.keys is not None:
            labels = label_key(source.specs, names_in(source))
            doubts = [doubt for doubt in doubts if (doubt.key or labels) in (None, *chosen.specs)]
        return self._labelled(chosen, doubts)

    def _chosen(self, source: Source) -> Source:
        keys = self.options.keys
        return source if keys is None else View(source, Options(keys).chosen(source.specs))

    def _labelled(self, source: Source, doubts: Iterable[Doubt] = ()) -> Source:
        """Applies `classes=` to a source that has only the chosen keys, and notes its warnings."""
        self.doubts.extend(doubts)
        return source if self.classes is None else Relabelled(source, self.classes, self.options.keys is not None)

    def _joined(self, sources: list[Source], titles: list[str]) -> Source:
        if len(sources) == 1:
            return sources[0]
        joined = JoinedSource(sources, titles)
        self.doubts.extend(joined.doubts)
        return joined
