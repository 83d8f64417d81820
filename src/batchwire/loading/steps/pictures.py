"""Steps on images and masks, and on the objects that follow them.

Each step first makes its draws, which give a viewport or a program for each sample. Kernels then take those with a flat
list of frames, and know nothing of samples or clips.
"""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from batchwire.codecs.decode import Lines, decode, parts_to_decode
from batchwire.dtypes import carrier
from batchwire.errors import SchemaError
from batchwire.fields.table import field_of, layout_of
from batchwire.loading.steps.base import DECODING, Chunk, Fill, Placed, names_of
from batchwire.native.jit import Bytes, Floats, Ints, Records
from batchwire.native.refs import PLANAR, RAW, Refs, object_refs, raw_refs
from batchwire.native.targets import array_targets
from batchwire.pixels import render_plain
from batchwire.pixels.frames import Frames, frames_of, repeated, split
from batchwire.pixels.moves import Move
from batchwire.pixels.programs import NOTHING, OP, copy_grey, run_programs, run_warps
from batchwire.pixels.render import Finish, paint_noise, render, repaint
from batchwire.pixels.resample import regions_of
from batchwire.pixels.viewport import X, Y, all_have_size, room_for, whole_viewports
from batchwire.rng import uniforms
from batchwire.schema import Key, Spec, key_name
from batchwire.stages.images import Geometry, Retouching, as_image, frame_count, is_image, is_planar

TO_ONE_SIZE = "Add Resize((height, width)), CenterCrop or RandomResizedCrop, or end with PadToLargest()"


def _edit(placed: Placed[Geometry], chunk: Chunk, viewports: Records) -> None:
    """Applies a stage to the viewports of the samples that its conditions hold for."""
    rng_key = placed.rng_key(chunk.seed, chunk.epoch)
    if not placed.conditions:
        placed.stage.edit(viewports, rng_key, chunk.positions)
        return
    active = placed.active(chunk.seed, chunk.epoch, chunk.positions)
    chosen = viewports[active]
    placed.stage.edit(chosen, rng_key, chunk.positions[active])
    viewports[active] = chosen


def _programs(stages: Sequence[Placed[Retouching]], chunk: Chunk, sizes: Ints) -> Records:
    """The program of each sample, `[n, slots]`, which has the ops of one stage after those of another."""
    programs, at = np.zeros((len(sizes), sum(placed.stage.slots for placed in stages)), OP), 0
    for placed in stages:
        ops = programs[:, at : at + placed.stage.slots]
        at += placed.stage.slots
        draws = uniforms(placed.rng_key(chunk.seed, chunk.epoch), chunk.positions, placed.stage.draws)
        placed.stage.write(ops, draws, sizes)
        if placed.conditions:
            ops["code"][~placed.active(chunk.seed, chunk.epoch, chunk.positions)] = NOTHING
    return programs


class Margin(NamedTuple):
    """How pictures of different sizes are padded to one batch."""

    multiple: int
    pixel: np.ndarray
    """The colour, `[channels, 1, 1]`, in the carrier of the batch's dtype."""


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
    """The colours of the padding and of the hole."""
    margin: Margin | None = field(default=None, kw_only=True)
    """With this, a final step leaves an array for each sample, since the batch's size is not known yet."""

    def room(self, chunk: Chunk) -> Ints:
        """The bytes of pixels that a step which is not final will leave, for each sample."""
        sizes = self._viewports(chunk, self._frames(chunk).sizes)["size"]
        return np.asarray(sizes[:, Y] * sizes[:, X] * (self._pixel_bytes * self._count))

    def run(self, chunk: Chunk) -> None:
        given = chunk.refs[self.key]  # Its owner must outlive the drawing, though the chunk gets other refs.
        refs, sizes = self._frames(chunk)
        viewports = self._viewports(chunk, sizes)
        viewports, targets = repeated(viewports, self._count), split(self._targets(chunk, viewports), self._count)
        self._render(chunk, refs, viewports, targets)
        del given
        self._touch_up(chunk, viewports, targets)

    @functools.cached_property
    def _pixel_bytes(self) -> int:
        return self.result.channels * self.source.dtype.itemsize

    @functools.cached_property
    def _count(self) -> int:
        return frame_count(self.result)

    @functools.cached_property
    def _array(self) -> tuple[int, int, int, int] | None:
        """The bytes, the size and the encoding of a source that is a plain array."""
        if layout_of(self.source).has_size:
            return None
        return self.source.nbytes, *as_image(self.source).size, PLANAR if is_planar(self.source) else RAW

    def _frames(self, chunk: Chunk) -> Frames:
        table = chunk.refs[self.key].table
        return frames_of(raw_refs(table, *self._array) if self._array else table, self._count)

    def _viewports(self, chunk: Chunk, sizes: Ints) -> Records:
        """How the edits cut each sample's result from a source of its size."""
        viewports = whole_viewports(sizes)
        for placed in self.edits:
            if placed.leader is not None:
                placed.line_up(chunk, self.key, viewports["size"])
            _edit(placed, chunk, viewports)
        return viewports

    def _targets(self, chunk: Chunk, viewports: Records) -> Records:
        """Where the results go: into the batch, or into new memory that the key's refs then point to."""
        if not self.final:
            refs, targets, owner = room_for(viewports, self._pixel_bytes * self._count)
            chunk.refs[self.key] = Refs(refs, owner)
            return targets
        if self.margin:
            return self._arrays(chunk, viewports["size"].tolist())
        if not all_have_size(viewports, *self.result.size):
            raise SchemaError(f"its size is not that of the other images. {TO_ONE_SIZE}")
        return chunk.targets[self.key]

    def _arrays(self, chunk: Chunk, sizes: list[list[int]]) -> Records:
        """Gives each sample a new array, which is laid out as the batch will be. Returns their targets."""
        outer, dtype = self.result.dims, carrier(self.result.dtype)
        if self.finish.planar or not is_image(self.result):
            memory = arrays = [np.empty((*outer, *size), dtype) for size in sizes]
        else:
            memory = [np.empty((*outer[:-1], *size, outer[-1]), dtype) for size in sizes]
            arrays = [np.moveaxis(array, -1, -3) for array in memory]
        chunk.refs[self.key] = object_refs(arrays)
        return np.concatenate([array_targets(array[None]) for array in memory])

    def _render(self, chunk: Chunk, refs: Records, viewports: Records, targets: Records) -> None:
        """Draws each frame through its viewport into its target."""
        regions = self._regions(refs, viewports)
        parts, touched = parts_to_decode(refs, regions, self._pixel_bytes)
        if self.source.varies:
            chunk.touched.append(touched)
        if self.result.varies:
            chunk.touched.append(sum(targets["length"].tolist()))
        for part in parts:
            began = time.perf_counter()
            lines = decode(refs[part], regions[part], self._pixel_bytes)
            chunk.seconds[DECODING] += time.perf_counter() - began
            self._draw(viewports[part], regions[part], lines, targets[part])
            del lines  # Or two parts would be held while the next is decoded.

    def _regions(self, refs: Records, viewports: Records) -> Records:
        return regions_of(viewports)

    def _draw(self, viewports: Records, regions: Records, lines: Lines, targets: Records) -> None:
        render(viewports, regions, lines.addresses, self.finish, self._early_colours, targets, self.final)

    @functools.cached_property
    def _early_colours(self) -> Bytes:
        """The fills that are painted before the conversions. `_touch_up` paints the others."""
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
    """Fills the hole with normal noise, converted by `scale` and `shift`."""

    scale: Floats
    shift: Floats

    def _touch_up(self, chunk: Chunk, viewports: Records, targets: Records) -> None:
        if self.fills[0].casts_before:
            repaint(viewports, self.finish, targets)
        rng_key = next(placed for placed in self.edits if placed.stage.noise).rng_key(chunk.seed, chunk.epoch)
        positions = repeated(chunk.positions, self._count)
        paint_noise(viewports, self.finish, self.scale, self.shift, rng_key, positions, targets)


@dataclass(frozen=True)
class RenderNearest(Render):
    """Copies the nearest pixel, as masks, mirrored borders and unusual images need."""

    border: str

    def _regions(self, refs: Records, viewports: Records) -> Records:
        return render_plain.whole_regions(refs)

    def _draw(self, viewports: Records, regions: Records, lines: Lines, targets: Records) -> None:
        border = render_plain.BORDERS[self.border]
        render_plain.render_nearest(viewports, regions, lines.addresses, self.finish, targets, border, self.final)


class RenderWide(Render):
    """Resizes images that are not uint8, or that have many channels."""

    def _draw(self, viewports: Records, regions: Records, lines: Lines, targets: Records) -> None:
        highest = 0 if self.source.dtype.is_floating_point else torch.iinfo(self.source.dtype).max
        render_plain.render_wide(viewports, regions, lines.addresses, self.finish, targets, float(highest))


@dataclass(frozen=True)
class Retouch:
    """Runs the programs of neighbouring stages on raw pixels that an earlier step has made for this key."""

    key: Key
    stages: Sequence[Placed[Retouching]]
    fills: np.ndarray
    """`[slots, channels]`, as unsigned integers of the pixels' width."""
    result: Spec

    def run(self, chunk: Chunk) -> None:
        count = frame_count(self.result)
        refs, sizes = frames_of(chunk.refs[self.key].table, count)
        for placed in self.stages:
            if placed.leader is not None:
                placed.line_up(chunk, self.key, sizes)
        programs, is_mask = _programs(self.stages, chunk, sizes), not is_image(self.result)
        if is_mask:
            programs["bilinear"] = False
        recolours = not is_mask and any(placed.stage.recolours for placed in self.stages)
        (run_programs if recolours else run_warps)(refs, repeated(programs, count), self.fills)
        channels = self.fills.shape[1]
        if channels != self.result.channels:
            grey_refs, targets, owner = room_for(whole_viewports(sizes), self.result.channels * count)
            copy_grey(refs, channels, split(targets, count), self.result.channels)
            chunk.refs[self.key] = Refs(grey_refs, owner)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {' + '.join(names_of(self.stages))}"


@dataclass(frozen=True)
class Follow:
    """Repeats the draws of the stages that have moved an image, and lets a key's field do the same to its values."""

    key: Key
    stages: Sequence[Placed[Geometry] | Placed[Retouching]]
    result: Spec

    def run(self, chunk: Chunk) -> None:
        moves = []
        for placed in self.stages:
            assert placed.leader is not None
            sizes = chunk.sizes[placed.label, placed.leader]
            viewports = whole_viewports(sizes)
            if isinstance(placed.stage, Retouching):
                moves.append(Move(sizes, viewports, _programs([placed], chunk, sizes)))
            else:
                _edit(placed, chunk, viewports)
                moves.append(Move(sizes, viewports, border=placed.stage.border))
        chunk.refs[self.key] = field_of(self.result).follow(chunk.refs[self.key], self.result, moves)

    def __str__(self) -> str:
        return f"{key_name(self.key)}: {' + '.join(names_of(self.stages))}"
