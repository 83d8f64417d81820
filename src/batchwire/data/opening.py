"""`batchwire.open`: picks the source that fits."""

import os
from pathlib import Path
from typing import Any, TypeAlias

from tensordict import TensorDictBase, is_tensor_collection

from batchwire.data.dataset import Dataset
from batchwire.data.folder import FolderSource
from batchwire.data.manifest import MANIFEST
from batchwire.data.packed import PackedSource
from batchwire.data.tensors import TensorSource
from batchwire.errors import FormatError
from batchwire.schema import quote

Openable: TypeAlias = str | os.PathLike[str] | TensorDictBase | Dataset


def open(data: Openable) -> Dataset:
    """Opens data for reading, without loading it.

    Args:
        data: The folder of a dataset that `write` made; a folder of images with a subfolder for each
            class, which gives the keys `"image"` and `"label"`; or a TensorDict, in memory or
            memory-mapped, whose first batch dimension counts the rows.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> ds = open(TensorDict({"x": torch.zeros(5, 2)}, [5]))
    >>> ds
    Dataset(5 rows, {"x": float32 [2]})
    >>> ds[[3, 1]].batch_size
    torch.Size([2])
    """
    if isinstance(data, Dataset):
        return data
    if not is_openable(data):
        raise TypeError(
            f"cannot open a {type(data).__name__}. Give a path or a TensorDict, or pack it first with batchwire.write"
        )
    if not isinstance(data, str | os.PathLike):
        return Dataset(TensorSource(data))
    path = Path(data)
    if not path.exists():
        raise FileNotFoundError(f"there is no dataset or image folder at {quote(path)}")
    if not path.is_dir():
        raise FormatError(f"{quote(path)} is a file. Give the folder of a dataset, or an image folder")
    return Dataset(PackedSource(path) if (path / MANIFEST).exists() else FolderSource(path))


def is_openable(data: Any) -> bool:
    return isinstance(data, str | os.PathLike | Dataset) or is_tensor_collection(data)
