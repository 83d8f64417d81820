"""`batchwire.open`: picks the source that fits."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensordict import is_tensor_collection

from batchwire.data.dataset import Dataset
from batchwire.data.encoder import Field, declared
from batchwire.data.folder import FolderSource
from batchwire.data.indexed import IndexedSource
from batchwire.data.manifest import MANIFEST
from batchwire.data.packed import PackedSource
from batchwire.data.readers.beton import BetonSource
from batchwire.data.remote.location import is_url
from batchwire.data.samples import is_map_style
from batchwire.data.tensors import TensorSource
from batchwire.errors import FormatError
from batchwire.schema import KeyLike, as_key, quote


def open(
    data: Any,
    *,
    names: Sequence[KeyLike] | None = None,
    fields: Mapping[KeyLike, Field] | None = None,
    thread_safe: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_limit: int | None = None,
) -> Dataset:
    """Opens data for reading, without loading it.

    Args:
        data: The folder of a dataset that `write` made; a folder of images with a subfolder for each class, which
            gives the keys `"image"` and `"label"`; a TensorDict, in memory or memory-mapped, whose first batch
            dimension counts the rows; or any map-style dataset of dicts, tuples or TensorDicts.
        names: For a map-style dataset, as for `write`.
        fields: Likewise.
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
    >>> ds[[3, 1]].batch_size
    torch.Size([2])
    """
    if not is_url(data) and (storage_options, cache_dir, cache_limit) != (None, None, None):
        raise TypeError("storage_options=, cache_dir= and cache_limit= are for URLs")
    if not has_own_keys(data):
        if not is_map_style(data):
            raise TypeError(
                f"cannot open a {type(data).__name__}. Give a path, a TensorDict or a map-style dataset; "
                "or pack an iterable first, with batchwire.write"
            )
        keys = None if names is None else [as_key(name) for name in names]
        return Dataset(IndexedSource(data, keys, declared(fields), thread_safe))
    if names is not None or fields is not None:
        raise TypeError("this data has keys and fields of its own. names= and fields= are for map-style datasets")
    if isinstance(data, Dataset):
        return data
    if is_url(data):
        from batchwire.data.remote.source import open_url  # Its locks are not on Windows.

        return Dataset(open_url(data, storage_options, cache_dir, cache_limit))
    if not isinstance(data, str | os.PathLike):
        return Dataset(TensorSource(data))
    path = Path(data)
    if not path.exists():
        raise FileNotFoundError(f"there is no dataset or image folder at {quote(path)}")
    if path.suffix.lower() in (".beton", ".ffcv") and path.is_file():
        return Dataset(BetonSource(path))
    if not path.is_dir():
        raise FormatError(f"{quote(path)} is a file. Give the folder of a dataset, or an image folder")
    return Dataset(PackedSource(path) if (path / MANIFEST).exists() else FolderSource(path))


def has_own_keys(data: Any) -> bool:
    return isinstance(data, str | os.PathLike | Dataset) or is_tensor_collection(data)
