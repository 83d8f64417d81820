"""The work that a thread does on a chunk of samples."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from batchwire.data.cells import IMAGE_CELL, RAW, UPRIGHT, Cells, raw_cells
from batchwire.data.decode import decode
from batchwire.data.source import Source
from batchwire.data.tiles import TILE
from batchwire.errors import SchemaError
from batchwire.jit import Ints, Records, brief_kernel
from batchwire.memory import address_of, copy_rows
from batchwire.rng import stream_of
from batchwire.schema import Key, Spec, key_name, key_names
from batchwire.stages.base import Geometry
from batchwire.stages.render import Finish, render
from batchwire.stages.resample import windows_of
from batchwire.stages.view import X, Y, whole_views

INDEX = ("index",)
_DECODED_BYTES = 32 << 20


@dataclass
class Chunk:
    """Samples that go through the steps together. They may be part of a batch, or span several."""

    seed: int
    epoch: int
    positions: Ints
    rows: Ints
    targets: dict[Key, np.ndarray]
    """For each key, the address of each sample's place in its batch. For text, room for the strings."""
    cells: dict[Key, Cells] = field(default_factory=dict)
    """Where each key's value is so far."""

    def only(self, i: int) -> "Chunk":
        targets = {key: addresses[i : i + 1] for key, addresses in self.targets.items()}
        return Chunk(self.seed, self.epoch, self.positions[i : i + 1], self.rows[i : i + 1], targets)


class Step(Protocol):
    """Its `str` names it in the plan and in errors."""

    @property
    def result(self) -> object:
        """What it yields, for the plan."""

    def run(self, chunk: Chunk) -> None: ...


@dataclass(frozen=True)
class Read:
    source: Source
    specs: dict[Key, Spec]
    with_index: bool

    @property
    def result(self) -> str:
        return ", ".join(map(str, self.specs.values()))

    def run(self, chunk: Chunk) -> None:
        chunk.cells = self.source.read(chunk.rows, self.specs)
        if self.with_index:
            chunk.cells[INDEX] = Cells(address_of(chunk.rows) + 8 * np.arange(len(chunk.rows)), chunk.rows)

    def __str__(self) -> str:
        return f"read {key_names(self.specs)}"


@dataclass(frozen=True)
class Copy:
    key: Key
    result: Spec

    def run(self, chunk: Chunk) -> None:
        if self.result.kind == "text":
            chunk.targets[self.key][:] = chunk.cells[self.key].table
        else:
            copy_rows(chunk.targets[self.key], chunk.cells[self.key].table, self.result.nbytes)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: copy"


class Edit(NamedTuple):
    """A geometric stage in its place in a pipeline."""

    stage: Geometry
    label: str
    stream: str


@dataclass(frozen=True)
class Render:
    """Decodes an image key and applies fused stages to it, in one pass over its pixels."""

    key: Key
    source: Spec
    """What it reads: an image, or a plain array to be seen as one."""
    edits: Sequence[Edit]
    finish: Finish
    result: Spec
    final: bool
    """Whether it writes into the batch. If not, it leaves uint8 images for the next pass."""
    names: Sequence[str]

    def run(self, chunk: Chunk) -> None:
        channels, given = self.result.dims[0], chunk.cells[self.key]
        cells = (
            given.table
            if self.source.kind == "image"
            else raw_cells(given.table, self.source.dims[0], self.source.dims[1], channels)
        )
        views = whole_views(cells)
        for edit in self.edits:
            edit.stage.edit(views, stream_of(chunk.seed, chunk.epoch, edit.stream), chunk.positions)
        if self.final:
            _check_sizes(views, *self.result.dims[1:])
            targets = chunk.targets[self.key]
        else:
            table, pixels = _room_for(views, channels)
            chunk.cells[self.key], targets = Cells(table, pixels), table["address"].copy()
        windows = windows_of(views)
        for part in _parts(cells, channels):
            lines = decode(cells[part], windows[part], channels)
            render(views[part], windows[part], lines.addresses, self.finish, targets[part])

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {' + '.join(self.names)}"


@brief_kernel
def _check_sizes(views: Records, height: int, width: int) -> None:
    for i in range(len(views)):
        if views[i, Y]["size"] != height or views[i, X]["size"] != width:
            raise SchemaError("its size is not that of the other images. Add Resize, CenterCrop or RandomResizedCrop")


@brief_kernel
def _room_for(views: Records, channels: int) -> tuple[Records, np.ndarray]:
    cells, total = np.empty(len(views), IMAGE_CELL), 0
    for i in range(len(views)):
        cell = cells[i]
        cell["height"], cell["width"] = views[i, Y]["size"], views[i, X]["size"]
        cell["address"], cell["length"] = total, cell["height"] * cell["width"] * channels
        cell["encoding"], cell["orientation"] = RAW, UPRIGHT
        total += cell["length"]
    pixels = np.empty(total, np.uint8)
    for i in range(len(views)):
        cells[i]["address"] += address_of(pixels)
    return cells, pixels


def _parts(cells: Records, channels: int) -> Iterator[slice]:
    """Cuts a chunk so that large photos are not all decoded at once."""
    return itertools.starmap(slice, itertools.pairwise(_cuts(cells, channels).tolist()))


@brief_kernel
def _cuts(cells: Records, channels: int) -> Ints:
    cuts, count, held = np.empty(len(cells) + 1, np.int64), 1, 0
    cuts[0] = 0
    for i in range(len(cells)):
        if cells[i]["encoding"] == RAW:
            continue
        area = (cells[i]["height"] + TILE) * (cells[i]["width"] + TILE)
        if held and held + area * channels > _DECODED_BYTES:
            cuts[count], count, held = i, count + 1, 0
        held += area * channels
    cuts[count] = len(cells)
    return cuts[: count + 1]
