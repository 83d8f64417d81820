"""The files of one write, which appear all at once or not at all."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Literal, TypeAlias

from batchwire.data.store.base import Destination
from batchwire.data.store.joining import joined
from batchwire.data.store.manifest import Manifest, Part
from batchwire.data.store.parts import PartWriter
from batchwire.schema import quote

Mode: TypeAlias = Literal["create", "append", "overwrite"]


@contextlib.contextmanager
def begin(destination: Destination, mode: Mode, part_size: int) -> Iterator["Transaction"]:
    """Starts a write. Its parts are removed when the block ends, unless they were offered for a commit."""
    found = destination.manifest()  # This raises for a manifest of someone else's, which must not be replaced.
    if found is not None and mode == "create":
        raise _exists(destination)
    token = secrets.token_hex(6)
    with destination.writing(token):
        transaction = Transaction(destination, mode, found, PartWriter(destination, token, part_size))
        try:
            yield transaction
        except BaseException as error:
            transaction.parts.abandon(error)
            raise
        finally:
            if not transaction.offered:
                destination.delete(transaction.parts.files)


class Transaction:
    def __init__(self, destination: Destination, mode: Mode, found: Manifest | None, parts: PartWriter) -> None:
        self.destination, self.mode, self.parts = destination, mode, parts
        self.found = found
        """The dataset as it was when the write began."""
        self.offered = False
        """Whether a manifest may list the parts, now or later. An answer that got lost looks like a failure."""
        self._replaced: list[Part] = []

    def commit(self, written: Manifest) -> None:
        """Publishes the written parts, after those that are there or in their place, as the mode says."""
        refusals = []

        def change(current: Manifest | None) -> Manifest:
            if current is not None and written.parts[0] in current.parts:  # An earlier try did arrive.
                return current
            try:
                return self._next(current, written)
            except Exception as error:
                refusals.append(error)
                raise

        self.offered = True
        try:
            self.destination.publish(change)
        finally:
            if refusals:
                self.destination.delete([part.file for part in written.parts])
        self.destination.delete([part.file for part in self._replaced])

    def _next(self, current: Manifest | None, written: Manifest) -> Manifest:
        if current is None:
            return written
        if self.mode == "create":
            raise _exists(self.destination)
        if self.mode == "append":
            return joined({f"in {quote(self.destination.name)}": current, "in the new samples": written})
        if self.found is None or current.parts != self.found.parts:
            raise FileExistsError(
                f"another writer changed {quote(self.destination.name)} during this overwrite, which would have lost "
                "its rows. Nothing was replaced"
            )
        self._replaced = current.parts
        return written


def _exists(destination: Destination) -> FileExistsError:
    return FileExistsError(
        f'{quote(destination.name)} holds a dataset. Pass mode="overwrite" to replace it, or mode="append" to add to it'
    )
