"""Picks the destination that fits a path or a URL."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchwire.data.remote.location import is_remote
from batchwire.data.remote.uploading import RemoteDestination
from batchwire.data.store.base import Destination
from batchwire.data.store.local import LocalDestination


def destination_of(path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> Destination:
    if is_remote(path):
        return RemoteDestination(path, storage_options)
    if storage_options is not None:
        raise TypeError("storage_options= is for URLs, other than file://")
    return LocalDestination(Path(os.fspath(path).removeprefix("file://")))
