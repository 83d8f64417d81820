"""The plan of an image or a mask, whose stages fuse into a few passes over its pixels."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from batchwire.dtypes import carrier, dtype_name, holds
from batchwire.errors import PlanError
from batchwire.fields.table import field_of, layout_of
from batchwire.loading.planning import fusion
from batchwire.loading.planning.key_plan import KeyPlan
from batchwire.loading.steps.base import Cast, Fill, Placed, Step, names_of
from batchwire.loading.steps.pictures import Margin, Render, RenderNearest, RenderWide, RenderWithNoise, Retouch
from batchwire.pixels.render import MOST_CHANNELS
from batchwire.schema import Key, Spec
from batchwire.stages.conversion import Affine, Standardized
from batchwire.stages.images import (
    Geometry,
    ImageStage,
    Retouching,
    as_image,
    can_be_image,
    is_image,
    is_planar,
    is_video,
    per_channel,
)
from batchwire.stages.padding import PadToLargest

_RESIZABLE = (torch.uint8, torch.uint16, torch.float32)


@dataclass
class _Pass:
    """Geometric stages that fit in one viewport, so that one kernel applies them all."""

    edits: list[Placed[Geometry]] = field(default_factory=list)
    padding: Fill | None = None
    hole: Fill | None = None
    border: str = "constant"

    @property
    def resizes(self) -> bool:
        return any(placed.stage.resizes for placed in self.edits)

    def accepts(self, stage: Geometry, padding: Fill | None, alone: bool) -> bool:
        """Whether a stage can join. With `alone`, it can only be the first."""
        if self.edits and (alone or self.border != "constant"):
            return False
        if stage.resizes and (self.padding or self.hole or self.resizes):
            return False
        if stage.erases and self.hole:
            return False
        if padding and self.padding:  # A pass has one colour of padding.
            return (padding.colour, padding.casts_before) == (self.padding.colour, self.padding.casts_before)
        return True


class PicturePlan(KeyPlan):
    """Gathers geometric stages into an *open pass*, and closes that with a step when a stage cannot join it.

    Conversions commute with geometry, to within rounding, so they run after it whatever their place.
    """

    def __init__(self, key: Key, stored: Spec, decoded: bool = False) -> None:
        super().__init__(key, stored if layout_of(stored).has_size else as_image(stored))
        self._input = stored
        """What the open pass reads."""
        self._decoded = decoded or field_of(stored).follows_image
        """Whether that is raw pixels, as a mask's always are."""
        self._private = False
        """Whether those pixels are a copy that no other key shares."""
        self._pass = _Pass()
        self.padded_by: Placed[PadToLargest] | None = None
        """The stage that pads it to its batch's size, after which nothing may change its pixels."""
        self._margin: Fill | None = None

    @classmethod
    def of_array(cls, array: KeyPlan) -> "PicturePlan":
        """Carries on the plan of a plain array as that of an image or a clip."""
        stored = array.unconverted
        if not can_be_image(stored):
            raise PlanError(
                f"is {stored}, which is not an image. Only a uint8 array with up to {MOST_CHANNELS} channels can be "
                "treated as one: [H, W] or [H, W, C], or as a clip [T, H, W, C], [T, C, H, W] or [T, H, W]. "
                "Give grey frames as [T, H, W, 1] unless T is their shortest side"
            )
        if any(isinstance(cast.affine, Standardized) for cast in array.casts):
            raise PlanError("was normalised number by number, and so is no image. Give a mean for each channel")
        image = cls(array.key, stored)
        image.spec, image.casts, image.steps = as_image(array.spec), array.casts, array.steps
        image.last_stage, image.was_array = array.last_stage, not is_video(stored)
        return image

    @property
    def _can_convert(self) -> bool:
        """Whether its pixels suit `render`, the only kernel that converts while it draws."""
        return is_image(self.spec) and self._stored_dtype == torch.uint8 and self.spec.channels <= MOST_CHANNELS

    def transform(self, placed: Placed[Any]) -> None:
        self._check_unpadded()
        if isinstance(placed.stage, Geometry):
            self._edit(placed)
        else:
            self._retouch(placed)
        if isinstance(placed.stage, PadToLargest):
            self.padded_by, self._margin = placed, self._fill(placed.stage, placed.label)

    def _check_unpadded(self) -> None:
        if self.padded_by:
            raise PlanError(f"was padded to its batch's size by {self.padded_by.label}. Move this stage before that")

    def _edit(self, placed: Placed[Geometry]) -> None:
        stage, is_mask = placed.stage, field_of(self.spec).follows_image
        if stage.resizes and not is_mask and self._stored_dtype not in _RESIZABLE:
            raise PlanError(f"is {self.unconverted}, but only uint8, uint16 and float32 images can be resized")
        if stage.noise and not (self._can_convert and self.spec.dtype.is_floating_point):
            raise PlanError(f'is {self.spec}, but "random" is noise for a normalised uint8 image. Put Normalize first')
        pads = stage.pads(self.spec)
        mirrors = pads and stage.border != "constant"
        fill = self._fill(stage, placed.label) if (pads and not mirrors) or stage.erases else None
        # Picking the nearest pixel is lopsided, so it does not commute with a flip.
        if not self._pass.accepts(stage, fill if pads else None, alone=mirrors or (is_mask and stage.resizes)):
            self._close_pass()
        self._pass.edits.append(placed)
        self.spec = stage.output(self.spec)
        if mirrors:
            self._pass.border = stage.border
        elif pads:
            self._pass.padding = fill
        elif stage.erases:
            self._pass.hole = fill

    def _retouch(self, placed: Placed[Retouching]) -> None:
        stage, spec = placed.stage, self.spec
        self._check_unconverted()
        if is_image(spec) and stage.recolours and (spec.dtype != torch.uint8 or spec.channels not in (1, 3)):
            raise PlanError(
                f"is {spec}, but this stage is for uint8 images of 1 or 3 channels. Leave it out with keys="
            )
        if is_image(spec) and spec.dtype not in (torch.uint8, torch.uint16):
            raise PlanError(f"is {spec}, but this stage is for uint8 and uint16 images")
        if placed.conditions and stage.output(spec).channels != spec.channels:
            raise PlanError("cannot have other channels in only some samples. Use RandomGrayscale")
        fills = np.tile(fusion.pixel_of(self._fill(stage, placed.label).colour, spec, as_bits=True), (stage.slots, 1))
        stages = [placed]
        self.make_writable()
        last = self.steps[-1] if self.steps else None
        if isinstance(last, Retouch) and last.fills.shape[1] == spec.channels:
            self.steps.pop()
            stages, fills = [*last.stages, placed], np.concatenate([last.fills, fills])
        self._input = self.spec = stage.output(spec)
        self.steps.append(Retouch(self.key, stages, fills, self.spec))

    def make_writable(self) -> None:
        self._check_unpadded()
        super().make_writable()
        if self._pass.edits or not self._private:
            self._close_pass()

    def settle(self) -> list[Step]:
        """The steps also decode the pixels."""
        self._check_unpadded()
        if self._pass.edits or not self._decoded:
            self._close_pass()
        self._private = False
        return super().settle()

    def finish(self, on_cpu: bool, planar: bool) -> tuple[list[Step], Spec, list[Cast]]:
        if planar and self._planes_are_alike():
            steps, grey, left = self._as_grey_frames().finish(on_cpu, planar)
            return steps, replace(self.spec, dtype=grey.dtype), self.casts[len(self.casts) - len(left) :]
        fused = fusion.fusable(self.casts) if self._can_convert else 0
        if not on_cpu:  # Fuse only the conversions that need it, so that uint8 crosses the bus.
            needed = [fill.casts_before for fill in (self._pass.padding, self._pass.hole, self._margin) if fill]
            needed += [count for count, cast in enumerate(self.casts, 1) if cast.on_host]
            fused = min(fused, max(needed, default=0))
        if self._can_convert and self._pass.border != "constant" and (fused or (planar and self.spec.channels > 1)):
            self._close_pass()  # The kernel that mirrors does not convert, and is slow to separate channels.
        last = self._render(self.casts[:fused], final=True, planar=planar)
        if self.padded_by and self._margin:
            if self._can_convert:
                pixel = fusion.converted_pixel(self._margin, self.casts[:fused], self.spec.channels)
            else:
                pixel = fusion.pixel_of(self._margin.colour, last.result, as_bits=False)
            pixel = pixel.view(carrier(last.result.dtype)).reshape(-1, 1, 1)
            last = replace(last, margin=Margin(self.padded_by.stage.multiple, pixel))
        return [*self.steps, last], last.result, self.casts[fused:]

    def _planes_are_alike(self) -> bool:
        """Whether the open pass reads an array with its channels first, and does the same to each of them."""
        if layout_of(self._input).has_size or not is_planar(self._input) or self.padded_by:
            return False
        colours = [fill.colour for fill in (self._pass.padding, self._pass.hole) if fill]
        factors = [values for cast in self.casts for values in (cast.affine.scale, cast.affine.shift)]
        # A resize rounds one channel otherwise than it does several, and noise is drawn for all of a pixel's in turn.
        only_moves = not self._pass.resizes and not any(placed.stage.noise for placed in self._pass.edits)
        return only_moves and all(len(set(values)) == 1 for values in (*colours, *factors))

    def _as_grey_frames(self) -> "PicturePlan":
        """This plan with each channel as a frame of its own, which saves interleaving them and parting them again."""
        grey, frames = copy.copy(self), math.prod(self._input.dims[:-2])
        grey._input = Spec("array", torch.uint8, (frames, *self._input.size, 1))
        grey.spec, grey.steps = replace(self.spec, shape=(frames, 1, *self.spec.size)), list(self.steps)
        padding, hole = (
            fill and fill._replace(colour=fill.colour[:1]) for fill in (self._pass.padding, self._pass.hole)
        )
        grey._pass = replace(self._pass, padding=padding, hole=hole)
        grey.casts = [
            cast._replace(affine=Affine(cast.affine.dtype, cast.affine.scale[:1], cast.affine.shift[:1]))
            for cast in self.casts
        ]
        return grey

    def _fill(self, stage: ImageStage, label: str) -> Fill:
        is_mask, dtype = field_of(self.spec).follows_image, self.spec.dtype
        colour = (stage.mask_fill,) if is_mask else per_channel("fill", stage.fill, self.spec)
        if self.casts and not (self._can_convert and fusion.fusable(self.casts) == len(self.casts)):
            raise PlanError(f"is {self.spec}, which kernels do not write. Move {self.casts[-1].name} after this stage")
        if not dtype.is_floating_point and not all(holds(dtype, value) for value in colour):
            low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            given = f"mask_fill is {stage.mask_fill}" if is_mask else f"the fill is {list(stage.fill)}"
            raise PlanError(f"is {dtype_name(dtype)}, but {given}. Give whole numbers from {low} to {high}")
        return Fill(colour, len(self.casts), label)

    def _close_pass(self) -> None:
        """Ends the open pass with a step that leaves raw, unconverted pixels for the next."""
        late = next((fill for fill in (self._pass.padding, self._pass.hole) if fill and fill.casts_before), None)
        if late:
            raise PlanError(
                f"was converted by {self.casts[0].name} and then filled by {late.label}, which only the last pass "
                f"over the pixels can do. Move {self.casts[0].name} to the end, with the stages that fill after it"
            )
        self.steps.append(self._render([], final=False, planar=False))
        self._input, self._pass, self._decoded, self._private = self.unconverted, _Pass(), True, True

    def _render(self, casts: list[Cast], final: bool, planar: bool) -> Render:
        current, spec = self._pass, self.unconverted
        padding, hole = current.padding or Fill(), current.hole or Fill()
        names = ["decode"] if is_image(self._input) and not self._decoded else []
        names = [*names, *names_of(current.edits), *(cast.name for cast in casts)] or ["copy"]
        if not self._can_convert or current.border != "constant":
            blends = current.resizes and is_image(spec)
            finish = fusion.plain_finish(padding, hole, spec, planar, as_bits=not blends)
            arguments = self.key, self._input, current.edits, finish, spec, final, names, (padding, hole)
            return RenderWide(*arguments) if blends else RenderNearest(*arguments, current.border)
        finish = fusion.converting_finish(padding, hole, casts, spec.channels, planar)
        result = replace(spec, dtype=fusion.compose(casts).dtype)
        arguments = self.key, self._input, current.edits, finish, result, final, names, (padding, hole)
        if any(placed.stage.noise for placed in current.edits):
            return RenderWithNoise(
                *arguments, *fusion.by_channel(fusion.compose(casts[hole.casts_before :]), spec.channels)
            )
        return Render(*arguments)


def padding_of(plan: KeyPlan) -> Placed[PadToLargest] | None:
    """The stage that pads a key to the size of its batch, if there is one."""
    return plan.padded_by if isinstance(plan, PicturePlan) else None
