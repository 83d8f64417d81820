"""The view for `Dataset.windows`: some keys hold the rows before and after each row, within its episode."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from batchwire.arguments import Checks
from batchwire.data import scans
from batchwire.data.source import ReadAhead, Source
from batchwire.data.views.view import MappedReadAhead, View
from batchwire.errors import PlanError, SchemaError, quote, warn_user
from batchwire.fields.json import JSON
from batchwire.fields.table import field_of, layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, object_refs
from batchwire.native.windows import rows_around, rows_kept, stacked
from batchwire.schema import EPISODE, FRAME, Key, KeyLike, Spec, as_key, clash, key_name, keys_under, pad_key

Offsets = tuple[int, ...]

_MOST_OFFSETS, _OFFSET_BITS = 1 << 20, 48
_OWN_ROW: Offsets = ()
_PUT_IN_ORDER = (
    "Put the rows in order with select. If these are two episodes, as in joined datasets, call windows on each dataset "
    "before they are joined"
)

_check = Checks("windows", bits=_OFFSET_BITS)


class Request(NamedTuple):
    """The arguments of `Dataset.windows` that need no row to be read, checked."""

    leaves: dict[Key, Offsets]
    """The offsets of each key that gets a window."""
    pads: dict[Key, Offsets]
    """The offsets of each key that says where a window was clamped."""
    drop_first: int
    drop_last: int

    @classmethod
    def of(cls, specs: Mapping[Key, Spec], windows: Mapping[KeyLike, Any], first: int, last: int) -> "Request":
        if not isinstance(windows, Mapping):
            raise _check.refusal("the first argument", 'the offsets of each key, as in {"action": range(16)}', windows)
        named = {as_key(key): _as_offsets(as_key(key), offsets) for key, offsets in windows.items()}
        leaves = {leaf: named[key] for key in sorted(named, key=len) for leaf in keys_under(key, specs, "windows")}
        for key, offsets in leaves.items():
            _windowed(key, specs[key], len(offsets))
        pads = {pad_key(key): offsets for key, offsets in named.items()}
        for key in pads:
            if clash(key, specs):
                raise SchemaError(f"windows adds {key_name(key)}, but the data has that key too. Rename it first")
        return cls(leaves, pads, _check.integer("drop_first", first, 0), _check.integer("drop_last", last, 0))


class Windows(View):
    """Episode `e` has the inner rows from `bounds[e]` up to `bounds[e + 1]`."""

    def __init__(self, inner: Source, request: Request, bounds: Ints) -> None:
        super().__init__(inner)
        self._request, self._bounds = request, bounds
        self._offsets = request.leaves | request.pads
        self._arrays = {offsets: np.array(offsets, np.int64) for offsets in self._offsets.values()}
        self.specs = self._with_windows(inner.specs)
        kept = np.diff(bounds) - request.drop_first - request.drop_last
        if len(kept) and kept.max() < 1:
            raise PlanError(
                f"windows: drop_first={request.drop_first} and drop_last={request.drop_last} leave no row, since the "
                f"longest episode has {np.diff(bounds).max()}. Drop fewer"
            )
        self._starts = np.concatenate([[0], np.cumsum(kept[kept > 0])])
        self._firsts = bounds[:-1][kept > 0] + request.drop_first

    def _with_windows(self, specs: Mapping[Key, Spec]) -> dict[Key, Spec]:
        windowed = {key: _windowed(key, specs[key], len(offsets)) for key, offsets in self._request.leaves.items()}
        pads = {key: Spec("array", torch.bool, (len(offsets),)) for key, offsets in self._request.pads.items()}
        return {**specs, **windowed, **pads}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def inner_rows(self, rows: Ints) -> Ints:
        return rows if len(self) == len(self.inner) else rows_kept(self._starts, self._firsts, rows)

    def inner_keys(self, keys: Iterable[Key]) -> Iterable[Key]:
        return [key for key in keys if key not in self._request.pads]

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        wanted, centres = list(keys), self.inner_rows(rows)
        by_offsets: dict[Offsets, list[Key]] = {}
        for key in wanted:
            by_offsets.setdefault(self._offsets.get(key, _OWN_ROW), []).append(key)
        refs: dict[Key, Refs] = {}
        for offsets, alike in by_offsets.items():
            refs |= self._read_around(centres, offsets, alike) if offsets else self.inner.read(centres, alike)
        return {key: refs[key] for key in wanted}

    def _read_around(self, centres: Ints, offsets: Offsets, keys: list[Key]) -> dict[Key, Refs]:
        around, *is_pad = rows_around(self._bounds, centres, self._arrays[offsets])
        stored = list(self.inner_keys(keys))
        found = self.inner.read(around, stored) if stored else {}
        return {
            key: _grouped(found[key], self.inner.specs[key], len(offsets)) if key in found else Refs(*is_pad)
            for key in keys
        }

    def widened(self, spans: Ints, keys: Iterable[Key]) -> Ints:
        """The spans of inner rows that these keys read for the given spans of inner rows."""
        offsets = [offset for key in keys for offset in self._request.leaves.get(key, (0,))] or [0]
        firsts = rows_around(self._bounds, spans[:, 0].copy(), np.array([min(offsets)]))[0]
        lasts = rows_around(self._bounds, spans[:, 1] - 1, np.array([max(offsets)]))[0]
        return np.column_stack([firsts, lasts + 1])

    @property
    def read_ahead(self) -> ReadAhead:
        return _WidenedReadAhead(self)

    def name(self, row: int) -> str:
        return f"{super().name(row)} (with the rows in its windows)"

    def identity(self) -> bytes:
        leaves, pads, *dropped = self._request
        arguments = json.dumps([sorted(leaves.items()), sorted(pads), dropped]).encode()
        return self.inner.identity() + arguments + hashlib.sha256(self._bounds.data).digest()

    def measured_specs(self) -> dict[Key, Spec]:
        return self._with_windows(self.inner.measured_specs())


class _WidenedReadAhead(MappedReadAhead):
    """A window reaches past both ends of the span that its row is in."""

    _view: Windows

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        self._inner.will_read(*self._widened(spans, keys))

    def done_with(self, spans: Ints, keys: Iterable[Key]) -> None:
        self._inner.done_with(*self._widened(spans, keys))

    def window_bytes(self) -> int:
        """Each part may bring both its neighbours, which the cache must hold too."""
        return max(super().window_bytes() // (1 if self.parts() is None else 2), 1)

    def _widened(self, spans: Ints, keys: Iterable[Key]) -> tuple[Ints, Iterable[Key]]:
        stored = self._view.inner_keys(keys)
        return self._view.widened(self._inner_spans(spans), stored), stored


def episode_bounds(source: Source, key: Key) -> Ints:
    """The first row of each episode, and the number of rows."""
    groups = scans.group_numbers(source, key)
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    if len(firsts) > groups.max(initial=-1) + 1:
        first_runs = np.unique(groups[firsts], return_index=True)[1]
        again = int(np.setdiff1d(np.arange(len(firsts)), first_runs)[0])
        row, last = int(firsts[again]), int(firsts[first_runs[groups[firsts[again]]] + 1]) - 1
        raise SchemaError(
            f"windows: the rows of {_episode_name(source, key, row)} are not together. It stops at row {last}, and "
            f"goes on at row {row}. {_PUT_IN_ORDER}"
        )
    frames = source.specs.get(FRAME)
    if key == EPISODE and frames is not None and frames.dtype == torch.int64 and frames.shape == ():
        _check_frames(source, groups)
    return np.append(firsts, len(groups))


def _check_frames(source: Source, groups: Ints) -> None:
    """Refuses an episode whose frame numbers do not rise, and warns of one in which they rise unevenly."""
    frames = scans.column(source, FRAME).numpy()
    steps, goes_on = np.diff(frames), np.diff(groups) == 0

    def told(row: int, count: int) -> str:
        numbers = ", ".join(map(str, frames[row : row + count]))
        return f"windows: {key_name(FRAME)} goes {numbers} from row {row} on, in {_episode_name(source, EPISODE, row)}"

    renaming = f"If it is meant so, rename {key_name(FRAME)}"
    for row in np.flatnonzero(goes_on & (steps < 1))[:1].tolist():
        raise SchemaError(f"{told(row, 2)}. {_PUT_IN_ORDER}. {renaming}")
    for row in np.flatnonzero(goes_on[:-1] & goes_on[1:] & (np.diff(steps) != 0))[:1].tolist():
        warn_user(
            f"{told(row, 3)}, so a window there jumps in time. Split with by={key_name(EPISODE)}, select single rows "
            f"after windows, and leave out the whole of an episode that has lost rows. {renaming}"
        )


def _episode_name(source: Source, key: Key, row: int) -> str:
    value = layout_of(source.specs[key]).decoded(source.read_one(row, [key])[key])
    return f"episode {value.tolist() if isinstance(value, torch.Tensor) else quote(value)} in {key_name(key)}"


def _as_offsets(key: Key, given: Any) -> Offsets:
    name = f"the offsets of {key_name(key)}"
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list | tuple | range) or not 0 < len(values) <= _MOST_OFFSETS:
        raise _check.refusal(name, f"a list or a range of 1 to {_MOST_OFFSETS:,} integers, such as [-1, 0]", given)
    for offset in values:
        if isinstance(offset, bool) or not isinstance(offset, Integral) or abs(int(offset)) >> _OFFSET_BITS:
            raise _check.refusal(f"each of {name}", "a whole number of rows (for seconds, round(t * fps))", offset)
    return tuple(map(int, values))


def _windowed(key: Key, spec: Spec, count: int) -> Spec:
    """The spec of `count` values of a key. Text and JSON become a JSON list."""
    layout = layout_of(spec)
    if field_of(spec).python_type in (str, object):
        return JSON
    if not (layout.is_fixed or layout.has_size) or layout.is_clip:
        raise SchemaError(
            f"windows: {key_name(key)} is {spec}, but only arrays, single images and masks, text and JSON can have a "
            "window. Leave it out, and it is the row's own"
        )
    return replace(spec, shape=(count, *spec.shape), meaning="video" if spec.meaning == "image" else spec.meaning)


def _grouped(refs: Refs, spec: Spec, count: int) -> Refs:
    """Makes the refs of each `count` values of a spec into that of one window."""
    layout = layout_of(spec)
    if layout.is_fixed:
        return stacked(refs, count, spec.nbytes)
    table = refs.table.reshape(-1, count)
    return Refs(table, refs.owner) if layout.has_size else object_refs(table.tolist())
