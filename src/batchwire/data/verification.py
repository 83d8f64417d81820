"""`batchwire.verify`: checks every byte of a packed dataset."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from tqdm.auto import tqdm

from batchwire.data import opening
from batchwire.data.destination import destination_of
from batchwire.data.store.base import Destination
from batchwire.data.store.manifest import MANIFEST, Manifest, Part
from batchwire.errors import FormatError
from batchwire.schema import quote
from batchwire.threads import ordered_map, thread_count


def verify(
    path: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    num_workers: int | None = None,
    progress: bool = True,
) -> None:
    """Reads the whole of a dataset that `write` made, and raises a `FormatError` that names each damaged file.

    The manifest and every part are compared with their checksums, so any changed byte is found.

    Args:
        path: The dataset's folder, or its URL.
        storage_options: For a URL, the arguments of its fsspec file system.
        num_workers: Parts that are read at once. By default one per usable core.
        progress: Whether to show a progress bar on standard error.

    >>> import tempfile, batchwire as bw
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rows = len(bw.write(folder, [{"x": 1}], progress=False))
    ...     verify(folder, progress=False)
    """
    destination, workers = destination_of(path, storage_options), thread_count(num_workers)
    manifest = destination.manifest()
    if manifest is None:
        raise FileNotFoundError(
            f"there is no dataset at {quote(destination.name)}: it has no {MANIFEST}. Only a packed dataset has "
            "checksums to verify"
        )
    while faults := _faults(destination, manifest, workers, progress):
        latest = destination.manifest()
        if latest is None or set(manifest.parts) <= set(latest.parts):
            raise FormatError("\n".join(faults))
        manifest = latest  # It was overwritten meanwhile.
    opening.open(path, storage_options=storage_options)  # A manifest with no checksum may still misdescribe its parts.


def _faults(destination: Destination, manifest: Manifest, workers: int, progress: bool) -> list[str]:
    faults = []
    if manifest.edited:
        faults.append(
            f"{quote(f'{destination.name}/{MANIFEST}')} is damaged or was edited: it does not fit its checksum"
        )
    total = sum(part.bytes for part in manifest.parts)
    with (
        tqdm(total=total, desc="Verifying", unit="B", unit_scale=True, disable=not progress) as bar,
        ordered_map(functools.partial(_fault, destination), manifest.parts, workers, ahead=2 * workers) as results,
    ):
        for part, fault in zip(manifest.parts, results, strict=True):
            faults += [fault] if fault else []
            bar.update(part.bytes)
    return faults


def _fault(destination: Destination, part: Part) -> str | None:
    name = f"{destination.name}/{part.file}"
    try:
        with destination.open(part) as file:
            part.check(file, name)
    except FormatError as error:
        return str(error)
    except FileNotFoundError:
        return f"{quote(name)} is missing"
    except OSError as error:
        error.add_note(f"While verifying {quote(name)}")
        raise
    return None
