"""`batchwire.preview`: a contact sheet of a dataset or a batch."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
from tensordict import is_tensor_collection

from batchwire.arguments import integer
from batchwire.data import opening
from batchwire.data.class_names import LABEL
from batchwire.data.dataset import Dataset, as_rows, source_of
from batchwire.data.source import Source
from batchwire.errors import SchemaError
from batchwire.fields.table import FIELDS, layout_of
from batchwire.loading.planning.plan import Plan
from batchwire.loading.planning.report import PlanReport
from batchwire.loading.steps.values import Read
from batchwire.previews.cards import Names, cards_of
from batchwire.previews.drawing import sheet_of
from batchwire.previews.levels import conversions
from batchwire.previews.samples import Sample, samples_of, settled_kinds
from batchwire.schema import Key, KeyLike, Kind, as_key, key_name


def preview(
    data: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    batch: Any = None,
    count: int = 16,
    rows: Sequence[int] | None = None,
    size: int = 224,
    columns: int | None = None,
    classes: Sequence[str] | Mapping[KeyLike, Sequence[str]] | None = None,
    kinds: Mapping[KeyLike, Kind] | None = None,
) -> PIL.Image.Image:
    """Draws samples on a contact sheet: each image with its masks, boxes and keypoints, above its other values.

    Audio is drawn as its waveform, and a whole video as four of its frames.

    Args:
        data: A loader, whose next batch is drawn as its stages leave it, with normalisation undone. Its state does
            not change. Or anything that `open` takes, such as a batch alone.
        path: A file to save the sheet to, such as `"sheet.png"`.
        batch: With a loader, a batch of it to draw instead, on any device.
        count: How many samples to draw: the first of a batch, or rows from all over a dataset.
        rows: The rows of the dataset or the batch to draw instead.
        size: The longer side of each image on the sheet, in pixels.
        columns: Samples side by side. By default the sheet is roughly square.
        classes: The names of the values of `"label"`, or `{key: names}`. By default, those that the data records.
        kinds: What some keys are, such as `{"target": "mask"}`, where neither a schema nor a plan tells.

    >>> import torch, batchwire as bw
    >>> pairs = [(PIL.Image.new("RGB", (40, 30), "teal"), label) for label in range(4)]
    >>> loader = bw.Loader(pairs, 4, stages=[bw.stages.RandomCrop(24), bw.stages.Normalize(0.5, 0.25)])
    >>> sheet = preview(loader, size=48)
    >>> sheet.getpixel((30, 30))
    (0, 128, 128)
    """
    count, size = integer("count", count, 1), integer("size", size, 16)
    columns = None if columns is None else integer("columns", columns, 1)
    plan = _plan_of(data)
    if batch is not None and (plan is None or not is_tensor_collection(batch)):
        raise TypeError("batch= is a TensorDict, and goes with the loader that made it: preview(loader, batch=batch)")
    if plan is None:
        source = source_of(opening.open(data))
        samples, specs = _read(source, _chosen(rows, _spread(source, count), len(source))), source.specs
    else:
        batch = data.peek() if batch is None else batch
        plan = _plan_of(data) or plan  # An FFCV loader plans again if its operations have changed.
        chosen = _chosen(rows, list(range(min(count, len(batch)))), len(batch))
        samples, specs, source = samples_of(batch, chosen), plan.schema.specs, _read_step(plan).source
    known = settled_kinds(samples, specs, _given_kinds(kinds))
    cards = cards_of(samples, known, specs, _names(source, classes), conversions(plan) if plan else {})
    sheet = sheet_of(cards, size, columns)
    if path is not None:
        sheet.save(path)
    return sheet


def _plan_of(data: Any) -> Plan | None:
    """The plan, if `data` is a loader. Fabric's wrapper is no `Loader`, but has a loader's attributes."""
    report = getattr(data, "__dict__", {}).get("plan")
    return report._plan if isinstance(report, PlanReport) else None


def _read_step(plan: Plan) -> Read:
    return next(step for step in plan.steps if isinstance(step, Read))


def _spread(source: Source, count: int) -> list[int]:
    """Picks rows from all over the data, which is often sorted by class.

    At a URL, the rows stay in the first parts, since each part is a download.
    """
    end, parts = len(source), source.read_ahead.parts()
    if parts is not None:
        end = next((int(total) for total in np.cumsum(parts[:, 0]) if total >= count), end)
    if end <= count:
        return list(range(end))
    # Each is at another place in its stretch, or labels that take turns would all be alike.
    stretches = itertools.pairwise(at * end // count for at in range(count + 1))
    return [low + int(at * 0.618034 % 1 * (high - low)) for at, (low, high) in enumerate(stretches)]


def _chosen(rows: Sequence[int] | None, default: list[int], length: int) -> list[int]:
    chosen: list[int] = default if rows is None else as_rows(rows, length).reshape(-1).tolist()
    if not chosen:
        raise SchemaError("there are no samples to draw")
    return chosen


def _read(source: Source, rows: list[int]) -> list[Sample]:
    dataset = Dataset(source)
    return [Sample.of(row, dataset[row]) for row in rows]


def _given_kinds(kinds: Mapping[KeyLike, Kind] | None) -> dict[Key, Kind]:
    given = {as_key(key): kind for key, kind in (kinds or {}).items()}
    for key, kind in given.items():
        if kind not in tuple(FIELDS):
            raise SchemaError(f'the kind of {key_name(key)} must be such as "image", "mask" or "boxes", not {kind!r}')
    return given


def _names(source: Source, classes: Sequence[str] | Mapping[KeyLike, Sequence[str]] | None) -> Names:
    if isinstance(classes, Mapping):
        return {**_names(source, None), **{as_key(key): names for key, names in classes.items()}}
    if classes is None and source.label_names:
        return source.label_names
    # Tuples and WebDataset shards do not call their labels "label", so a sole number is taken for them.
    scalars = [key for key, spec in source.specs.items() if layout_of(spec).is_fixed and not spec.shape]
    key = scalars[0] if len(scalars) == 1 else LABEL
    names = source.classes if classes is None else classes
    return {**source.label_names, **({} if names is None else {key: names})}
