"""Opens what the SOURCE arguments name."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchwire.cli import values
from batchwire.cli.terminal import UsageError
from batchwire.data import opening
from batchwire.data.class_names import names_in
from batchwire.data.dataset import Dataset
from batchwire.data.remote.location import Location, is_remote, is_url
from batchwire.data.sources.options import Options
from batchwire.data.views.relabelled import ClassesLike
from batchwire.errors import BatchwireError, warn_user
from batchwire.fields.audio import Audio
from batchwire.fields.base import Field
from batchwire.fields.table import FIELDS
from batchwire.schema import KeyLike, quote


def open_sources(arguments: Namespace, *others: str) -> Dataset:
    """Opens the sources, in which a bad row fails only when it is read. `others` are the command's other paths."""
    check_storage_options(arguments, [*arguments.sources, *others, arguments.classes or ""])
    if not any(map(is_url, arguments.sources)) and (arguments.cache_dir or arguments.cache_limit):
        raise UsageError("--cache-dir and --cache-limit are for a SOURCE that is a URL")
    declared = {key: _field(kind, arguments.exif) for key, kind in arguments.fields or ()}
    if arguments.sample_rate or arguments.channels:
        sounds = [key for key, field in declared.items() if isinstance(field, Audio)] or [("audio",)]
        declared |= dict.fromkeys(sounds, Audio(arguments.sample_rate, arguments.channels))
    keys, skips = arguments.keys and list(dict.fromkeys(arguments.keys)), getattr(arguments, "on_error", "") == "skip"
    options = Options(keys, declared, arguments.exif, dict(arguments.fill or ()), skips, split=arguments.split)
    remote = arguments.storage_options, arguments.cache_dir, arguments.cache_limit
    try:
        with reaching([*arguments.sources, arguments.classes or ""]):
            classes = None if arguments.classes is None else _classes(arguments.classes, remote)
            data = _data(arguments.sources)
            source, doubts = opening.open_source(data, options, remote, classes, arguments.categories or ())
    except TypeError as error:
        if "split=" in str(error):
            raise UsageError("--split is for HDF5 files") from error
        if not (declared or arguments.fill) and arguments.exif:
            raise
        raise UsageError(
            "--field is for tables, NumPy, HDF5 and tar shards, and for a folder's image=mask. --no-exif is for those "
            "and image folders, --sample-rate and --channels for those and audio folders, and --fill for tables and "
            "tar shards. Other data keeps the fields that it has"
        ) from error
    for doubt in doubts:
        warn_user(doubt.message)
    return Dataset(source)


def _classes(path: str, remote: tuple[Any, Any, Any]) -> ClassesLike:
    """The lines of a text file, or the class names of other data."""
    if path.lower().endswith(".txt"):
        lines = local_file("--classes", path).read_text("utf-8-sig", "surrogateescape").rstrip("\n").split("\n")
        if "\0" in "".join(lines):  # As in the UTF-16 that PowerShell writes.
            raise UsageError(f"--classes: {quote(path)} is not UTF-8 text. Save it as UTF-8")
        if not all(lines):
            raise UsageError(f"--classes: line {lines.index('') + 1} of {quote(path)} is empty. Give one name a line")
        return lines
    names = names_in(opening.open_source(path, None, remote)[0])
    if len(names.by_key) > 1:
        return dict[KeyLike, list[str]](names.by_key.items())
    if names.classes is None:
        raise UsageError(f"--classes: {shown(path)} has no class names. Give a .txt file with one name a line")
    return names.classes


@contextlib.contextmanager
def reaching(paths: Sequence[str]) -> Iterator[None]:
    """Reports an unknown protocol or option, which fsspec refuses with a plain `ValueError`."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, BatchwireError) or not any(map(is_url, paths)):
            raise
        raise UsageError(error) from error


def check_storage_options(arguments: Namespace, paths: Sequence[str]) -> None:
    if arguments.storage_options is not None and not any(map(is_remote, paths)):
        raise UsageError("--storage-options is for URLs, such as s3://bucket/train")


def storage_options_for(path: str, arguments: Namespace) -> dict[str, Any] | None:
    return arguments.storage_options if is_remote(path) else None


def shown(path: str) -> str:
    """A path or URL for the terminal, without the credentials that a URL may hold."""
    return quote(Location(path, None) if is_url(path) else path)


def local_file(flag: str, path: str) -> Path:
    if is_url(path):
        raise UsageError(f"{flag} takes the path of a local file, not a URL")
    return Path(path)


def _field(kind: str, exif: bool) -> Field:
    field = FIELDS[kind]()
    return field if exif else field.without_exif()


def _data(sources: list[str]) -> Any:
    pairs = [source.partition("=")[::2] for source in sources if _is_keyed(source)]
    if not pairs:
        return sources
    if len(dict(pairs)) < len(sources):
        raise UsageError("KEY=FILE.npy must be the form of every SOURCE or of none, each with a key of its own")
    return {values.key(name): path for name, path in pairs}


def _is_keyed(source: str) -> bool:
    """Whether a source is KEY=FILE. A path may have "=" in it too, as in `split=train/*.npy`."""
    name, _, path = source.partition("=")
    plain = Path(source).exists() or Path(f"{name}={path.partition('/')[0]}").is_dir() or name.startswith("[")
    return bool(name) and path.lower().endswith(".npy") and not plain
