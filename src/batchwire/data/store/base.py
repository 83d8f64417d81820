"""What writing and verifying need from the place where a dataset is kept."""

import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from batchwire.data.store.manifest import Manifest, Part

Change: TypeAlias = Callable[[Manifest | None], Manifest]
"""Makes the next manifest from the one that is there, if any. It may refuse by raising, and may be called again."""


class Destination(ABC):
    """A folder or a URL. Its parts have unique names, and mean nothing until a published manifest lists them."""

    name: str
    """The path or URL, for messages."""

    @abstractmethod
    def manifest(self) -> Manifest | None:
        """Reads the manifest that is published now, if there is one."""

    @abstractmethod
    def open(self, part: Part) -> AbstractContextManager[BinaryIO]:
        """Opens a part, to be read from start to end."""

    @abstractmethod
    def writing(self, token: str) -> AbstractContextManager[object]:
        """Encloses a write whose parts have `token` in their names. Refuses a place with other files but no dataset."""

    @abstractmethod
    def create(self, file: str) -> AbstractContextManager[BinaryIO]:
        """A new part, which is written from start to end. It is lasting once the block is left and `flush` returns."""

    def flush(self) -> None:  # noqa: B027
        """Waits for parts that are still on their way, and raises if one did not arrive."""

    @abstractmethod
    def publish(self, change: Change) -> None:
        """Replaces the manifest atomically: no other writer's comes between the reading and the writing."""

    @abstractmethod
    def delete(self, files: list[str]) -> None:
        """Removes parts that no manifest lists, as far as it can. Some may never have been finished."""

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty local folder for the length of the block, inside `writing`."""
        with tempfile.TemporaryDirectory(prefix="batchwire-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
