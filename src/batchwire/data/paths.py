"""From a path or a pattern to files, and from a file's name to its format."""

import glob
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias

from batchwire.data.sources import text_tables
from batchwire.errors import FormatError
from batchwire.schema import quote

Format: TypeAlias = Literal["beton", "hdf5", "numpy", "table", "tar", "tokens"]

_FORMATS: dict[Format, tuple[str, ...]] = {
    "beton": (".beton", ".ffcv"),
    "hdf5": (".h5", ".hdf5"),
    "numpy": (".npy", ".npz"),
    "table": (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc", *text_tables.SUFFIXES),
    "tar": (".tar", ".tar.gz", ".tgz"),
    "tokens": (".bin", ".idx"),
}
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_WILDCARD = re.compile(rf"[*?[]|{_RANGE.pattern}")
_OUR_PART = re.compile(r"part-\d+-[0-9a-f]+\.arrow")


def expand(pattern: str | os.PathLike[str]) -> list[Path]:
    """The files that a pattern means: itself if it exists, or each of a range such as `{00..15}`, or a glob's."""
    text = os.fspath(pattern)
    if text and Path(text).exists():
        return [Path(text).absolute()]
    found = _RANGE.search(text)
    if found and int(found[1]) <= int(found[2]):
        numbers = (str(number).zfill(len(found[1])) for number in range(int(found[1]), int(found[2]) + 1))
        return [path for number in numbers for path in expand(text[: found.start()] + number + text[found.end() :])]
    matches = glob.glob(text, recursive=True)  # noqa: PTH207  `Path.glob` takes no absolute pattern.
    return [existing(match) for match in sorted(matches, key=_natural) or [text]]


def fixed_folder(patterns: Iterable[str | os.PathLike[str]]) -> Path:
    """The deepest folder that all these paths and patterns spell out in full. Below it, their files' folders vary."""
    folders = []
    for path in (Path(pattern).absolute() for pattern in patterns):
        plain = itertools.takewhile(lambda name: not _WILDCARD.search(name), path.parent.parts)
        folders.append(path.parts if path.is_dir() else path.parent.parts if path.exists() else tuple(plain))
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))
    return Path(*(names[0] for names in shared))


def partitioned_tables(folder: Path) -> list[Path]:
    """The tables of a folder that is partitioned as in `label=0/part.parquet`, and otherwise none."""
    with os.scandir(folder) as entries:  # An image folder may have millions, and is told by its first.
        if not all(entry.name.startswith((".", "_")) or (entry.is_dir() and "=" in entry.name) for entry in entries):
            return []
    found = []
    for partition in _visible(folder):
        inside = _visible(partition)
        are_tables = all(path.is_file() and _format(path.name) == "table" for path in inside)
        tables = inside if are_tables else partitioned_tables(partition)
        if inside and not tables:
            return []
        found += tables
    return found


def _visible(folder: Path) -> list[Path]:
    """The entries of a folder, without markers such as `_SUCCESS`, which pyarrow passes over too."""
    return sorted(folder.glob("[!._]*"), key=lambda path: _natural(path.name))


def existing(path: str | os.PathLike[str]) -> Path:
    if not (path and Path(path).exists()):
        raise FileNotFoundError(f"there is no dataset, image folder or file at {quote(path)}")
    return Path(path).absolute()


def _natural(text: str) -> tuple[list[int | str], str]:
    """A sort key that puts `shard-9` before `shard-10`."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", text))], text


def format_of(path: Path) -> Format:
    known = _format(path.name)
    if known and path.is_file():
        return known
    suffixes = ", ".join(itertools.chain(*_FORMATS.values()))
    raise FormatError(
        f"{quote(path)} is a file of no known format. Give a folder, or a file that ends in {suffixes}. Or read it "
        "with its own library, and give the DataFrame, the dict of arrays or the list of samples"
    )


def _format(name: str) -> Format | None:
    return next((known for known, suffixes in _FORMATS.items() if name.lower().endswith(suffixes)), None)


def no_dataset(folder: Path) -> FormatError:
    """The error for a folder that cannot be opened.

    A folder of shards is not opened whole: it often holds several splits, or the parts of an unfinished write.
    """
    shards = sorted(path for path in folder.glob("[!.]*") if _format(path.name) and not _OUR_PART.fullmatch(path.name))
    shards = [path for path in shards if path.suffix != ".json"]  # More often that describes the shards.
    hint = f". For its shards, give a pattern such as {quote(folder / f'*{shards[0].suffix}')}" if shards else ""
    return FormatError(
        f"{quote(folder)} is neither a dataset (it has no manifest.json) nor an image folder (it has no images){hint}"
    )
