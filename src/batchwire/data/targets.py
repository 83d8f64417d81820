"""Picks the target that fits a path or a URL."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchwire.data import opening
from batchwire.data.dataset import Dataset
from batchwire.data.local import LocalTarget
from batchwire.data.target import Target


def target_of(path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> Target:
    if storage_options is not None:
        raise TypeError("storage_options= is for URLs")
    return LocalTarget(Path(path))


def reopen(path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> Dataset:
    """What `write` returns."""
    return opening.open(path)
