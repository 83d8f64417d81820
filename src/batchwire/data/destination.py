"""Picks the target that fits a path or a URL."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchwire.data.remote.location import is_remote
from batchwire.data.remote.target import RemoteTarget
from batchwire.data.store.local import LocalTarget
from batchwire.data.store.target import Target


def target_of(path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> Target:
    if is_remote(path):
        return RemoteTarget(path, storage_options)
    if storage_options is not None:
        raise TypeError("storage_options= is for URLs, other than file://")
    return LocalTarget(Path(os.fspath(path).removeprefix("file://")))
