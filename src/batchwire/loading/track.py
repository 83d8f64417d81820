"""The stages of one key, and how they fuse into steps."""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from batchwire.dtypes import to_numpy
from batchwire.errors import PlanError
from batchwire.loading.steps import Copy, Edit, Render, Step
from batchwire.schema import Key, Spec, key_name
from batchwire.stages.base import Geometry, per_channel
from batchwire.stages.conversion import Affine, Conversion
from batchwire.stages.formats import ELEMENTS
from batchwire.stages.render import Finish

_UNCHANGED = Affine(torch.uint8)


class Cast(NamedTuple):
    """A conversion in its place in a pipeline."""

    name: str
    affine: Affine
    on_host: bool


class _Fill(NamedTuple):
    colour: tuple[float, ...] = (0.0,)
    casts_before: int = 0
    label: str = ""


@dataclass
class _Pass:
    """Geometry that fits in one view."""

    result: Spec
    edits: list[Edit] = field(default_factory=list)
    padding: _Fill | None = None
    hole: _Fill | None = None

    def accepts(self, stage: Geometry, padding: _Fill | None) -> bool:
        if stage.resizes and (self.padding or self.hole or any(edit.stage.resizes for edit in self.edits)):
            return False
        if stage.erases and self.hole:
            return False
        return not (padding and self.padding and padding[:2] != self.padding[:2])


class Track:
    """Conversions commute with geometry, to within rounding, so they all run after it whatever their place."""

    def __init__(self, key: Key, source: Spec) -> None:
        self.key, self.source, self.spec = key, source, source
        self.casts: list[Cast] = []
        self.last_stage = ""
        self._passes = [_Pass(source)] if source.kind == "image" else []

    def see_as_image(self) -> None:
        if self.spec.kind == "image":
            return
        shape = self.spec.dims
        channels = shape[2] if len(shape) == 3 else 1
        if self.source.dtype != torch.uint8 or len(shape) not in (2, 3) or 0 in shape or channels > 4:
            raise PlanError(
                f"is {self.source}, which is not an image. Only a uint8 [H, W] or [H, W, C] array with up to 4 "
                "channels can be treated as one"
            )
        self.spec = Spec("image", self.spec.dtype, (channels, *shape[:2]))
        self._passes = [_Pass(self.spec)]

    def convert(self, stage: Conversion, name: str) -> None:
        if self.spec.kind == "text":
            raise PlanError("is text, which has no dtype. Leave it out")
        self.casts.append(Cast(name, stage.affine(self.spec), stage.on_host))
        self.spec = stage.output(self.spec)

    def edit(self, edit: Edit) -> None:
        stage = edit.stage
        pads = stage.pads(self.spec)
        fill = self._fill(edit) if pads or stage.erases else None
        current = self._passes[-1]
        if not current.accepts(stage, fill if pads else None):
            if late := next((old for old in (current.padding, current.hole) if old and old.casts_before), None):
                raise PlanError(
                    f"was converted by {self.casts[0].name} and then filled by {late.label}, but this stage "
                    f"needs uint8. Move {self.casts[0].name} to the end"
                )
            self._passes.append(current := _Pass(self.spec))
        current.edits.append(edit)
        current.result = self.spec = stage.output(self.spec)
        if pads:
            current.padding = fill
        if stage.erases:
            current.hole = fill

    def _fill(self, edit: Edit) -> _Fill:
        colour = per_channel("fill", edit.stage.fill, self.spec)
        if self.spec.dtype == torch.uint8 and not all(value in range(256) for value in colour):
            raise PlanError(f"is uint8, but the fill is {list(edit.stage.fill)}. Give whole numbers from 0 to 255")
        if self._fusable() < len(self.casts):
            raise PlanError(f"is {self.spec}, which kernels do not write. Move {self.casts[-1].name} after this stage")
        return _Fill(colour, len(self.casts), edit.label)

    def _fusable(self) -> int:
        """How many conversions, from the first, a kernel can do as one. None may round but the last."""
        before = torch.uint8
        for count, cast in enumerate(self.casts):
            after = cast.affine.dtype
            if not self._passes or after not in ELEMENTS or before not in (after, torch.uint8, torch.float32):
                return count
            if (after == torch.uint8 and before != after) or (before.itemsize == 2 and cast.affine != Affine(after)):
                return count
            before = after
        return len(self.casts)

    def fuse(self, on_cpu: bool, planar: bool) -> tuple[list[Step], Spec, list[Cast]]:
        """The steps for the threads, what they yield, and the conversions that are left to torch."""
        if not self._passes:
            return [Copy(self.key, self.source)], self.source, self.casts
        last = self._passes[-1]
        fused = self._fusable()
        if not on_cpu:  # Only what must be, so that uint8 crosses the bus.
            needed = [fill.casts_before for fill in (last.padding, last.hole) if fill]
            needed += [count for count, cast in enumerate(self.casts, 1) if cast.on_host]
            fused = min(fused, max(needed, default=0))
        steps: list[Step] = []
        source = self.source
        for current in self._passes:
            final = current is last
            casts = self.casts[:fused] if final else []
            result = replace(current.result, dtype=_compose(casts).dtype)
            names = ["decode"] if not steps and source.kind == "image" else []
            names += [type(edit.stage).__name__ for edit in current.edits] + [cast.name for cast in casts]
            finish = _finish(current, casts, result, planar and final)
            steps.append(Render(self.key, source, current.edits, finish, result, final, names or ["copy"]))
            source = result
        return steps, source, self.casts[fused:]

    def check_batchable(self) -> None:
        if not self.spec.varies:
            return
        stage, extent = self.last_stage and f"{self.last_stage}: ", self.spec.extent
        sizes = " (from {}x{} to {}x{})".format(*extent[0], *extent[1]) if extent else ""
        raise PlanError(
            f"{stage}{key_name(self.key)} varies in size{sizes}, so it cannot form a batch. "
            "Add Resize((height, width)), CenterCrop or RandomResizedCrop"
        )


def _compose(casts: list[Cast]) -> Affine:
    return functools.reduce(Affine.then, (cast.affine for cast in casts), _UNCHANGED)


def _finish(current: _Pass, casts: list[Cast], result: Spec, planar: bool) -> Finish:
    channels, whole = result.dims[0], _compose(casts)

    def element(fill: _Fill | None) -> np.ndarray:
        colour, casts_before, _ = fill or _Fill()
        pixel = torch.tensor(colour, dtype=torch.float32, device="cpu").view(1, -1, 1, 1).expand(1, channels, 1, 1)
        converted = replace(_compose(casts[casts_before:]), dtype=whole.dtype)(pixel)
        return np.array(to_numpy(converted.flatten()).view(ELEMENTS[whole.dtype]))

    scale, shift = (np.full(channels, values, np.float32) for values in (whole.scale, whole.shift))
    return Finish(scale, shift, element(current.padding), element(current.hole), planar)
