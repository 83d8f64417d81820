"""One key of all rows: its values, the groups that it forms, and its statistics."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch

from batchwire.data.costs import read_through
from batchwire.data.source import Source, counts_in
from batchwire.dtypes import FULL_SCALE, carrier, to_numpy
from batchwire.errors import FormatError, SchemaError, faults_in
from batchwire.fields.layouts.base import CollatedLayout
from batchwire.fields.table import field_of, layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import RAGGED_REF, Refs
from batchwire.schema import Key
from batchwire.threads import ordered_map, thread_count

_Result = TypeVar("_Result")

_PICTURES_A_TASK, _ROWS_A_TASK, _BYTES_A_TASK = 16, 1 << 16, 4 << 20
_MOST_RUNS = 16


def column(source: Source, key: Key) -> Any:
    """A tensor with the key's value in each row, padded if it is ragged. Python values come as a list."""
    layout = layout_of(source.specs[key])
    if isinstance(layout, CollatedLayout):
        return layout.joined(list(_each_portion(source, key, lambda refs: layout.part(refs.table))))
    parts = list(_each_portion(source, key, layout.gather)) or [layout.gather(layout.no_refs())]
    if all(isinstance(part, torch.Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(parts)
    return [picture for part in parts for picture in part]


def lengths(source: Source, key: Key) -> Ints:
    """The length of a ragged key in each row."""
    every = np.empty(len(source), np.int64)
    for rows, found in each_length(source, [key]):
        every[rows] = found[key]
    return every


def each_length(source: Source, keys: Sequence[Key]) -> Iterator[tuple[slice, dict[Key, Ints]]]:
    """The lengths of padded keys, for one run of rows after another. Values are made only if the source needs to."""
    are_ragged = all(layout_of(source.specs[key]).ref_dtype == RAGGED_REF for key in keys)

    def counts(rows: Ints) -> dict[Key, Ints]:
        if not keys:
            return {}
        known = source.lengths(rows, keys) if are_ragged else None
        if known is not None:
            return known
        portions = [counts_in(refs) for refs in read_through(source, rows, keys)]
        return {key: np.concatenate([portion[key] for portion in portions]) for key in keys}

    # Scattered rows at a URL visit every part once for each run, so the runs are few.
    most = max(_ROWS_A_TASK, -(-len(source) // _MOST_RUNS))
    for start in range(0, len(source), most):
        end = min(start + most, len(source))
        yield slice(start, end), naming_faults(source, np.arange(start, end), counts)


def group_numbers(source: Source, key: Key) -> Ints:
    """A number for each row, from 0 up, which rows share if they have the same value of the key."""
    spec = source.specs[key]
    if field_of(spec).python_type in (str, bytes):
        numbers: dict[object, int] = {}
        return np.array([numbers.setdefault(value, len(numbers)) for value in column(source, key)], np.int64)
    if not layout_of(spec).is_fixed:
        raise SchemaError(f"it is {spec}, which cannot group rows. Name a key that holds a number or text").at(key=key)
    values = to_numpy(column(source, key)).reshape(len(source), math.prod(spec.dims))
    return np.unique(values, return_inverse=True, axis=None if values.shape[1] == 1 else 0)[1].reshape(-1)


def statistics(source: Source, key: Key) -> dict[str, torch.Tensor]:
    """What `Dataset.stats` gives."""
    spec, layout = source.specs[key], layout_of(source.specs[key])
    if not layout.is_tensor or spec.dtype.is_complex:
        raise SchemaError(f"it is {spec}, and only real numbers have statistics").at(key=key)
    if not layout.has_size and None in spec.shape[1:]:
        raise SchemaError(f"it is {spec}, whose items differ in shape and so have no statistics").at(key=key)
    shape = (spec.channels,) if layout.has_size else spec.dims
    dtype, recorded = np.result_type(carrier(spec.dtype), np.float32), source.recorded_statistics(key)
    if recorded and all(value.size == math.prod(shape) for value in recorded.values()):
        return {name: torch.from_numpy(value.reshape(shape).astype(dtype)) for name, value in recorded.items()}
    nothing = _Moments.of(np.empty((0, *shape)))

    def moments(refs: Refs) -> _Moments:
        if layout.is_fixed:
            return _Moments.of(layout.gather(refs).double().numpy())
        values = (layout.decoded(refs, at).double().numpy() for at in range(len(refs.table)))
        if layout.has_size:
            planes = (pixels.reshape(-1, *shape, pixels.shape[-2] * pixels.shape[-1]) for pixels in values)
            return functools.reduce(_Moments.joined, (_Moments.of(plane.T) for frames in planes for plane in frames))
        return _Moments.of(np.concatenate(list(values)))

    total = functools.reduce(_Moments.joined, _each_portion(source, key, moments), nothing)
    scale = FULL_SCALE.get(spec.dtype, 1) if layout.has_size and not field_of(spec).follows_image else 1
    is_constant = total.least == total.most  # The rounding of a sum would give it a std, which Normalize divides by.
    std = np.where(is_constant, 0, np.sqrt(total.squares / np.maximum(total.count, 1)))
    found = {"mean": np.where(is_constant, total.least, total.mean), "std": std, "min": total.least, "max": total.most}
    return {
        name: torch.from_numpy(np.where(total.count, value / scale, np.nan).astype(dtype))
        for name, value in found.items()
    }


class _Moments(NamedTuple):
    """Sums over some rows, which join without the cancellation of a plain sum of squares. NaN is passed over."""

    count: Any
    mean: Any
    squares: Any
    """The sum of squared distances from the mean."""
    least: Any
    most: Any

    @classmethod
    @np.errstate(invalid="ignore")  # Infinities give NaN.
    def of(cls, values: np.ndarray) -> Self:
        known = ~np.isnan(values)
        count = known.sum(0)
        mean = values.sum(0, where=known) / np.maximum(count, 1)
        least, most = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
        return cls(count, mean, np.square(values - mean).sum(0, where=known), least, most)

    @np.errstate(invalid="ignore")
    def joined(self, other: Self) -> Self:
        count, distance = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + distance**2 * self.count * share
        least, most = np.minimum(self.least, other.least), np.maximum(self.most, other.most)
        return type(self)(count, self.mean + distance * share, squares, least, most)


def _each_portion(source: Source, key: Key, function: Callable[[Refs], _Result]) -> Iterator[_Result]:
    """Calls a function on the refs of all rows, a few at a time and on threads. The results come in order."""
    spec = source.specs[key]
    most = _PICTURES_A_TASK if layout_of(spec).has_size else min(_ROWS_A_TASK, _BYTES_A_TASK // (spec.nbytes + 1) + 1)

    def results(rows: Ints) -> list[_Result]:
        return [function(portion[key]) for portion in read_through(source, rows, [key])]

    tasks = (np.arange(start, min(start + most, len(source))) for start in range(0, len(source), most))
    workers = 0 if source.runs_python else thread_count(None)
    with ordered_map(lambda rows: naming_faults(source, rows, results), tasks, workers, 2 * workers) as done:
        for portions in done:
            yield from portions


def naming_faults(source: Source, rows: Ints, work: Callable[[Ints], _Result]) -> _Result:
    """Does some work on many rows at once. If it fails, the error names the first row that is at fault."""

    def attempt(part: slice) -> SchemaError | FormatError | None:
        try:
            work(rows[part])
        except (SchemaError, FormatError) as error:
            return error
        return None

    try:
        return work(rows)
    except (SchemaError, FormatError) as failure:
        for at, error in faults_in(slice(0, len(rows)), failure, attempt):
            raise error.at(source.name(int(rows[at])), sample=int(rows[at])) from error
        raise
