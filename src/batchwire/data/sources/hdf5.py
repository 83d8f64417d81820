"""The source for HDF5 files: plain arrays, or a group of arrays for each episode, as robomimic has them."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from batchwire.data.sources.columns import Column, ColumnSource, array_spec, locate, object_column, refusing_key
from batchwire.data.sources.files import map_file, naming_file, sampled_digest
from batchwire.data.sources.hdf5_files import DAMAGE, Explorer, RowReader, StoredArray, exploring
from batchwire.data.sources.options import Options
from batchwire.data.sources.values import encoded_column, parse_text
from batchwire.dtypes import carrier
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.array import Array
from batchwire.fields.base import Field
from batchwire.fields.layouts.fixed import MAX_ELEMENTS
from batchwire.fields.padded import PaddedField
from batchwire.fields.ragged import Ragged
from batchwire.fields.text import TEXT
from batchwire.native.in_place import Chunked
from batchwire.native.refs import Refs, array_refs
from batchwire.schema import EPISODE, FRAME, MAX_DEPTH, Key, Spec, is_under, key_name, key_names, quote

_EPISODE_NAME = re.compile(r"(?:demo|episode|ep|traj|trajectory)[-_]?([0-9]{1,18})", re.IGNORECASE)
_INDEX = Spec("array", torch.int64, ())
_MOST_MEMBERS, _MOST_ROWS = 4096, 2**40


class _Part(NamedTuple):
    """The arrays of one episode, or of a file without episodes."""

    place: str
    """What a message calls it."""
    episode: int | None
    arrays: dict[Key, StoredArray]


class Hdf5Source(ColumnSource):
    """Files whose rows follow each other. Episodes are numbered through all of them, before `split` leaves any out."""

    def __init__(self, paths: Sequence[Path], options: Options) -> None:
        parts: list[_Part] = []
        self._identity, episodes = b"" if options.split is None else quote(options.split).encode(), 0
        for path in paths:
            with naming_file(path, *DAMAGE), exploring(path) as explorer:
                found, count = _parts_of(path, explorer, options, episodes)
                self._identity += sampled_digest(map_file(path))
            parts += found
            episodes += count
        first, self._rows = parts[0], _Rows(parts)
        has_episodes = all(part.episode is not None for part in parts)
        added = [key for key in (EPISODE, FRAME) if has_episodes and key not in first.arrays]
        try:
            keys = options.chosen([*first.arrays, *added])
            columns = {key: self._rows.index(key) if key in added else self._rows.column(key, options) for key in keys}
        except SchemaError as error:
            raise error.at(first.place) from error
        super().__init__(len(self._rows), columns, (paths, options))

    def identity(self) -> bytes:
        return self._identity

    def name(self, row: int) -> str:
        return self._rows.name(row)


class _Rows:
    """The rows of all parts in turn, from which the columns read."""

    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts, self._reader = parts, RowReader()
        self._starts = np.cumsum([0, *(_row_count(part, parts[0]) for part in parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def name(self, row: int) -> str:
        part, frame = locate(self._starts, row)
        return f"sample {row} (row {frame} of {self._parts[part].place})"

    def index(self, key: Key) -> Column:
        """The column of episode numbers, or of each row's place in its episode."""
        episodes = np.array([part.episode for part in self._parts], np.int64)

        def refs(rows: np.ndarray) -> Refs:
            parts, frames = locate(self._starts, rows)
            return array_refs(episodes[parts] if key == EPISODE else frames)

        return Column(_INDEX, refs)

    def column(self, key: Key, options: Options) -> Column:
        arrays, field = [part.arrays[key] for part in self._parts], options.fields.get(key)
        shape, dtype = arrays[0].shape[1:], arrays[0].dtype
        items = _varying_items(dtype)
        is_text = not shape and (dtype.kind == "S" or items in (str, bytes))
        if math.prod(shape) > MAX_ELEMENTS:
            raise SchemaError(f"a row has over {MAX_ELEMENTS:,} numbers. Leave it out with keys=").at(key=key)
        if field is None and not shape and isinstance(items, np.dtype):
            field = Ragged()
        value = functools.partial(self._value, arrays, is_text, field)
        if field is not None:
            return encoded_column(key, field, value, len(self), options)
        if is_text:
            return object_column(TEXT, value)
        with refusing_key(key):
            spec = array_spec(dtype, shape)
        if all(array.mapped is not None or not array.shape[0] for array in arrays):
            chunks = [pa.array(np.empty(0, np.uint8) if array.mapped is None else array.mapped) for array in arrays]
            return Column(spec, functools.partial(Chunked(chunks, self._starts, 1).even_refs, nbytes=spec.nbytes))
        return Column(spec, functools.partial(self._copied, arrays, spec))

    def _copied(self, arrays: Sequence[StoredArray], spec: Spec, rows: np.ndarray) -> Refs:
        """Reads each row once, and rows that follow each other in one call, as those of a window do."""
        distinct, order = np.unique(rows, return_inverse=True)
        parts, frames = locate(self._starts, distinct)
        values = np.empty((len(distinct), *spec.dims), carrier(spec.dtype))
        firsts = np.flatnonzero((np.diff(distinct, prepend=-2) > 1) | (frames == 0)).tolist()
        for first, end in zip(firsts, [*firsts[1:], len(distinct)], strict=False):
            values[first:end] = self._reader.read(arrays[parts[first]], frames[first], frames[end - 1] + 1)
        return Refs(array_refs(values).table[order], values)

    def _value(self, arrays: Sequence[StoredArray], is_text: bool, field: Field | None, row: int) -> object:
        """One row for a field to take. Strings and lists of uint8 are bytes for a field that takes files."""
        part, frame = locate(self._starts, row)
        array = arrays[part]
        if array.mapped is None:
            value = self._reader.read(array, frame, frame + 1)[0]
        else:
            value = array.mapped.view(array.dtype).reshape(array.shape)[frame]
        if is_text:
            return parse_text(bytes(value)) if field is None or field.python_type is str else bytes(value)
        takes_numbers = isinstance(field, Array | PaddedField) and not field.takes_dicts
        return value.tobytes() if value.dtype == np.uint8 and value.ndim == 1 and not takes_numbers else value


def _parts_of(path: Path, explorer: Explorer, options: Options, first_episode: int) -> tuple[list[_Part], int]:
    """The parts of a file that `split` asks for, and the number of all its episodes."""
    root, split = explorer.root, options.split
    for group in [explorer.find(root, "data"), root] if "data" in list(root) else [root]:
        names = _episode_names(explorer, group)
        if names:
            listed = set(names if split is None else _listed(explorer, split, names))
            return [
                _Part(f"{quote(name)} in {quote(path)}", number, _arrays(explorer, explorer.find(group, name), options))
                for number, name in enumerate(names, first_episode)
                if name in listed
            ], len(names)
    if split is not None and not (split in list(root) and explorer.is_group(explorer.find(root, split))):
        raise SchemaError(f"split= names {quote(split)}, but the file has no such group, and no episodes")
    is_episode = _EPISODE_NAME.fullmatch(path.stem) is not None
    arrays = _arrays(explorer, explorer.find(root, split or "/"), options)
    return [_Part(quote(path), first_episode if is_episode else None, arrays)], int(is_episode)


def _episode_names(explorer: Explorer, group: Any) -> list[str]:
    """The members of a group that are episodes, in the order of their numbers. Only the first is looked into."""
    matches = filter(None, map(_EPISODE_NAME.fullmatch, group if explorer.is_group(group) else ()))
    names = [match[0] for match in sorted(matches, key=lambda match: (int(match[1]), match[0]))]
    return names if names and explorer.is_group(explorer.find(group, names[0])) else []


def _listed(explorer: Explorer, split: str, episodes: Sequence[str]) -> list[str]:
    """The episodes that robomimic's `mask/NAME` lists."""
    masks = explorer.find(explorer.root, "mask") if "mask" in list(explorer.root) else {}
    if split not in list(masks):
        known = f"its splits are {', '.join(map(quote, masks))}" if len(masks) else 'it has no "mask" group of splits'
        raise SchemaError(f'split= names {quote(split)}, but {known}. Or use ds.split(by="episode_index")')
    mask = explorer.find(masks, split)
    array = explorer.array(mask)
    if array is None or len(array.shape) > 1 or not 0 < array.shape[0] <= 2 * len(episodes):
        raise FormatError(f"the split {quote(split)} is empty, or is no list of its {len(episodes)} episodes")
    names = list(mask.asstr("utf-8")[()])
    unknown = sorted(set(names) - set(episodes))
    if unknown:
        raise FormatError(f"the split {quote(split)} lists the episode {quote(unknown[0])}, which is missing")
    return names


def _arrays(explorer: Explorer, group: Any, options: Options) -> dict[Key, StoredArray]:
    """The arrays under a group that `keys=` asks for, or all if it asks for none of them. No other link is followed."""
    found, waiting, members = {}, [((), group)], 0
    while waiting:
        key, node = waiting.pop()
        if not explorer.is_group(node):
            found[key] = explorer.array(node)
            continue
        members += len(node)
        if members > _MOST_MEMBERS or len(key) == MAX_DEPTH:
            raise SchemaError(
                f"{quote(group.name)} has over {_MOST_MEMBERS} members or {MAX_DEPTH} levels, or contains itself. "
                'Choose with keys=. Groups are taken for episodes if they have such names as "demo_0" or "episode_0"'
            )
        for inner in reversed([(*key, name) for name in node]):
            if any(is_under(inner, wanted) or is_under(wanted, inner) for wanted in options.keys or [()]):
                waiting.append((inner, explorer.find(node, inner[-1])))
    arrays: dict[Key, StoredArray] = {key: array for key, array in found.items() if array is not None}
    if () in found or not (arrays or options.keys):
        raise FormatError(f"{quote(group.name)} is no group of arrays with rows")
    return arrays or _arrays(explorer, group, options._replace(keys=None))


def _row_count(part: _Part, first: _Part) -> int:
    """The number of rows in a part, whose arrays must agree on it, and be like those of the first part."""
    for key in {**first.arrays, **part.arrays}:
        here, there = _outline(part.arrays, key), _outline(first.arrays, key)
        if here != there:
            raise SchemaError(
                f"{part.place}: {key_name(key)} is {here}, but {there} in {first.place}. Leave it out with keys="
            )
    by_length: dict[int, list[Key]] = {}
    for key, array in part.arrays.items():
        by_length.setdefault(array.shape[0], []).append(key)
    if len(by_length) > 1:
        lengths = "; ".join(f"{length:,} in {key_names(keys)}" for length, keys in by_length.items())
        raise SchemaError(
            f"{part.place}: the arrays need one number of rows, but there are {lengths}. Choose among them with keys=, "
            "or one group with split="
        )
    if max(by_length) > _MOST_ROWS:
        raise FormatError(f"{part.place}: it declares over {_MOST_ROWS:,} rows")
    return max(by_length)


def _varying_items(dtype: Any) -> Any:
    """The type of the items, which h5py notes for strings and for lists that vary in length, or else None."""
    return (dtype.metadata or {}).get("vlen")


def _outline(arrays: Mapping[Key, StoredArray], key: Key) -> str:
    if key not in arrays:
        return "missing"
    dtype = arrays[key].dtype
    items = bytes if dtype.kind == "S" else _varying_items(dtype)
    name = "text" if items in (str, bytes) else dtype.name if items is None else f"lists of {items}"
    return f"{name} {list(arrays[key].shape[1:])}"
