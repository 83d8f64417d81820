"""Steps on images and masks, and on the boxes that follow them."""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from batchwire.codecs.decode import decode
from batchwire.codecs.jpeg_tiles import TILE
from batchwire.dtypes import carrier
from batchwire.errors import SchemaError
from batchwire.loading.steps.base import DECODING, Chunk, Fill, Placed, names_of
from batchwire.loading.steps.values import private_copy
from batchwire.native.jit import Bytes, Floats, Ints, Records, brief_kernel
from batchwire.native.memory import address_of
from batchwire.native.refs import IMAGE_REF, RAW, TILED, UPRIGHT, Refs, raw_refs
from batchwire.native.targets import TARGET
from batchwire.pixels import boxes, render_plain
from batchwire.pixels import programs as ops
from batchwire.pixels.render import Finish, render, repaint
from batchwire.pixels.resample import regions_of
from batchwire.pixels.viewport import X, Y, whole_viewports
from batchwire.rng import uniforms
from batchwire.schema import Key, Spec, key_name
from batchwire.stages.erasing import paint_noise
from batchwire.stages.images import Geometry, Retouching

_MOSAIC_BYTES = 28 << 20  # With its padding under 32 MiB, above which malloc maps fresh pages each time.
_WHOLE_BYTES = 1 << 20  # Untouched JPEGs take a call each anyway, so they are drawn while they are still in the cache.


def _edit(placed: Placed[Geometry], chunk: Chunk, viewports: Records) -> None:
    rng_key = placed.rng_key(chunk.seed, chunk.epoch)
    if not placed.conditions:
        placed.stage.edit(viewports, rng_key, chunk.positions)
        return
    active = placed.active(chunk.seed, chunk.epoch, chunk.positions)
    chosen = viewports[active]
    placed.stage.edit(chosen, rng_key, chunk.positions[active])
    viewports[active] = chosen


def _programs(stages: Sequence[Placed[Retouching]], chunk: Chunk, sizes: Ints) -> Records:
    programs, at = np.zeros((len(sizes), sum(placed.stage.slots for placed in stages)), ops.OP), 0
    for placed in stages:
        own = programs[:, at : (at := at + placed.stage.slots)]
        draws = uniforms(placed.rng_key(chunk.seed, chunk.epoch), chunk.positions, placed.stage.draws)
        placed.stage.write(own, draws, sizes)
        if placed.conditions:
            own["code"][~placed.active(chunk.seed, chunk.epoch, chunk.positions)] = ops.NOTHING
    return programs


@dataclass(frozen=True)
class Render:
    """Decodes an image key and applies fused stages to it, in one pass over its pixels."""

    key: Key
    source: Spec
    """What it reads: an image, a mask, or a plain array to be seen as an image."""
    edits: Sequence[Placed[Geometry]]
    finish: Finish
    result: Spec
    final: bool
    """Whether it writes into the batch. If not, it leaves raw pixels, unconverted, for the next step."""
    names: Sequence[str]
    fills: tuple[Fill, Fill]
    """Of the padding and the hole."""

    def room(self, chunk: Chunk) -> Ints:
        """The bytes of pixels that a step which is not final will leave, for each sample."""
        sizes = self._viewports(chunk)[1]["size"]
        return np.asarray(sizes[:, Y] * sizes[:, X] * self._pixel_bytes)

    def run(self, chunk: Chunk) -> None:
        pixel_bytes = self._pixel_bytes
        given = chunk.refs[self.key]  # Its owner must outlive the drawing, though the chunk gets other refs.
        refs, viewports = self._viewports(chunk)
        if self.final:
            _check_sizes(viewports, *self.result.size)
            targets = chunk.targets[self.key]
        else:
            chunk.refs[self.key] = room = Refs(*_room_for(viewports, pixel_bytes))
            targets = np.array(room.table[["address", "length"]], TARGET)
        regions = self._regions(refs, viewports)
        for part in _parts(refs, regions, pixel_bytes):
            began = time.perf_counter()
            lines = decode(refs[part], regions[part], pixel_bytes)
            chunk.seconds[DECODING] += time.perf_counter() - began
            self._draw(viewports[part], regions[part], lines.addresses, targets[part])
            del lines  # Or two parts would be held while the next is decoded.
        del given
        self._touch_up(chunk, viewports, targets)

    @functools.cached_property
    def _pixel_bytes(self) -> int:
        return self.result.channels * self.source.dtype.itemsize

    def _viewports(self, chunk: Chunk) -> tuple[Records, Records]:
        """The refs as images, and how the edits cut each result from them."""
        refs = chunk.refs[self.key].table
        if not self.source.is_picture:
            refs = raw_refs(refs, self.source.dims[0], self.source.dims[1], self._pixel_bytes)
        viewports = whole_viewports(refs)
        for placed in self.edits:
            if placed.leader is not None:
                placed.line_up(chunk, self.key, viewports["size"])
            _edit(placed, chunk, viewports)
        return refs, viewports

    def _regions(self, refs: Records, viewports: Records) -> Records:
        return regions_of(viewports)

    def _draw(self, viewports: Records, regions: Records, lines: Ints, targets: Records) -> None:
        render(viewports, regions, lines, self.finish, self._early_colours, targets, self.final)

    @functools.cached_property
    def _early_colours(self) -> Bytes:
        colours = (0 if fill.casts_before else fill.colour for fill in self.fills)
        return np.array([np.broadcast_to(colour, self.result.channels) for colour in colours], np.uint8)

    def _touch_up(self, chunk: Chunk, viewports: Records, targets: Records) -> None:
        if any(fill.casts_before for fill in self.fills):
            repaint(viewports, self.finish, targets)

    @property
    def drawing(self) -> str:
        """Its name without the decoding, which is timed apart."""
        return f"{key_name(self.key)}: {' + '.join(name for name in self.names if name != 'decode') or 'copy'}"

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {' + '.join(self.names)}"


@dataclass(frozen=True)
class RenderWithNoise(Render):
    scale: Floats
    shift: Floats

    def _touch_up(self, chunk: Chunk, viewports: Records, targets: Records) -> None:
        if self.fills[0].casts_before:
            repaint(viewports, self.finish, targets)
        rng_key = next(placed for placed in self.edits if placed.stage.noise).rng_key(chunk.seed, chunk.epoch)
        paint_noise(viewports, self.finish, self.scale, self.shift, rng_key, chunk.positions, targets)


@dataclass(frozen=True)
class RenderNearest(Render):
    border: str

    def _regions(self, refs: Records, viewports: Records) -> Records:
        return render_plain.whole_regions(refs)

    def _draw(self, viewports: Records, regions: Records, lines: Ints, targets: Records) -> None:
        render_plain.render_nearest(viewports, regions, lines, self.finish, targets, render_plain.BORDERS[self.border])


class RenderWide(Render):
    def _draw(self, viewports: Records, regions: Records, lines: Ints, targets: Records) -> None:
        highest = 0 if self.source.dtype.is_floating_point else torch.iinfo(self.source.dtype).max
        render_plain.render_wide(viewports, regions, lines, self.finish, targets, float(highest))


@dataclass(frozen=True)
class Retouch:
    """Runs the programs of neighbouring stages on raw pixels that an earlier step has made for this key."""

    key: Key
    stages: Sequence[Placed[Retouching]]
    fills: np.ndarray
    """`[slots, channels]`, as unsigned integers of the pixels' width."""
    result: Spec

    def run(self, chunk: Chunk) -> None:
        refs = chunk.refs[self.key].table
        sizes = np.stack([refs["height"], refs["width"]], 1)
        for placed in self.stages:
            if placed.leader is not None:
                placed.line_up(chunk, self.key, sizes)
        programs, is_mask = _programs(self.stages, chunk, sizes), self.result.kind == "mask"
        if is_mask:
            programs["bilinear"] = False
        recolours = not is_mask and any(placed.stage.recolours for placed in self.stages)
        (ops.run_programs if recolours else ops.run_warps)(refs, programs, self.fills)
        if (channels := self.fills.shape[1]) != self.result.channels:
            room = Refs(*_room_for(whole_viewports(refs), self.result.channels))
            ops.copy_grey(refs, channels, room.table, self.result.channels)
            chunk.refs[self.key] = room

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {' + '.join(names_of(self.stages))}"


@dataclass(frozen=True)
class Follow:
    """Moves boxes as earlier steps have moved their image."""

    key: Key
    stages: Sequence[Placed[Geometry] | Placed[Retouching]]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        chunk.refs[self.key] = own = private_copy(chunk.refs[self.key], self.result)
        like = np.empty(0, carrier(self.result.dtype))
        for placed in self.stages:
            assert placed.leader is not None
            sizes = chunk.sizes[placed.label, placed.leader]
            if isinstance(placed.stage, Retouching):
                boxes.follow_warps(own.table, like, _programs([placed], chunk, sizes), sizes)
                continue
            canvases = np.zeros(len(sizes), IMAGE_REF)
            canvases["height"], canvases["width"] = sizes.T
            viewports = whole_viewports(canvases)
            _edit(placed, chunk, viewports)
            boxes.follow_viewports(own.table, like, viewports)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {' + '.join(names_of(self.stages))}"


@brief_kernel
def _check_sizes(viewports: Records, height: int, width: int) -> None:
    for i in range(len(viewports)):
        if viewports[i, Y]["size"] != height or viewports[i, X]["size"] != width:
            raise SchemaError("its size is not that of the other images. Add Resize, CenterCrop or RandomResizedCrop")


@brief_kernel
def _room_for(viewports: Records, pixel_bytes: int) -> tuple[Records, np.ndarray]:
    refs, total = np.empty(len(viewports), IMAGE_REF), 0
    for i in range(len(viewports)):
        ref = refs[i]
        ref["height"], ref["width"] = viewports[i, Y]["size"], viewports[i, X]["size"]
        ref["address"], ref["length"] = total, ref["height"] * ref["width"] * pixel_bytes
        ref["encoding"], ref["orientation"] = RAW, UPRIGHT
        total += ref["length"]
    pixels = np.empty(total, np.uint8)
    for i in range(len(viewports)):
        refs[i]["address"] += address_of(pixels)
    return refs, pixels


def _parts(refs: Records, regions: Records, pixel_bytes: int) -> Iterator[slice]:
    """Cuts a chunk so that large photos are not all decoded at once."""
    cuts = _cuts(refs, regions, pixel_bytes, _MOSAIC_BYTES, _WHOLE_BYTES)
    return itertools.starmap(slice, itertools.pairwise(cuts.tolist()))


@brief_kernel
def _cuts(refs: Records, regions: Records, pixel_bytes: int, mosaic_bytes: int, whole_bytes: int) -> Ints:
    cuts, count, held = np.empty(len(refs) + 1, np.int64), 1, 0.0
    cuts[0] = 0
    for i in range(len(refs)):
        if refs[i]["encoding"] == RAW:
            continue
        if refs[i]["encoding"] == TILED:
            share = (regions[i]["height"] + TILE) * (regions[i]["width"] + TILE) * pixel_bytes / mosaic_bytes
        else:
            share = refs[i]["height"] * refs[i]["width"] * pixel_bytes / whole_bytes
        if held and held + share > 1:
            cuts[count], count, held = i, count + 1, 0.0
        held += share
    cuts[count] = len(refs)
    return cuts[: count + 1]
