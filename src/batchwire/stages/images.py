"""The two families of stages that change an image's pixels: geometry and retouching."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch

from batchwire.errors import PlanError
from batchwire.fields.meaning import FRAMES, lies_on_pixels
from batchwire.fields.table import field_of, layout_of
from batchwire.native.jit import Ints, Records
from batchwire.pixels.render import MOST_CHANNELS
from batchwire.schema import Spec
from batchwire.stages.base import Stage

PerChannel: TypeAlias = float | Sequence[float]


class ImageStage(Stage):
    """A stage that changes the pixels of images. A plain array that its `keys=` names is taken for an image."""

    moves: ClassVar[bool] = False
    """Whether it moves pixels, so that masks and boxes must go along with the image."""
    fill: tuple[float, ...] = (0.0,)
    """The colour of what it pads or erases."""
    mask_fill: int = 0
    """What it pads masks with."""

    def _set_fills(self, fill: PerChannel | None, mask_fill: int) -> None:
        if isinstance(fill, Mapping):
            raise self._check.refusal("fill", "the colour for images, with mask_fill= for masks", fill)
        if not isinstance(mask_fill, numbers.Integral):
            raise self._check.refusal("mask_fill", "an integer", mask_fill)
        self.fill, self.mask_fill = self._check.numbers("fill", 0 if fill is None else fill), int(mask_fill)


class Geometry(ImageStage, ABC):
    """Moves pixels about, by editing each image's viewport. The planner renders many such edits at once."""

    moves = True
    resizes: bool = False
    erases: ClassVar[bool] = False
    noise: bool = False
    """Whether what it erases becomes noise rather than `fill`."""
    border: str = "constant"
    """What it pads with: `fill`, or else the image's own pixels."""
    fits_any_size: bool = False
    """Whether a mask of another size than its image still lines up with it afterwards."""

    def pads(self, spec: Spec) -> bool:
        """Whether it may show what lies beyond the edge of such an image."""
        return False

    @abstractmethod
    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        """Applies the stage to `viewports[i]`, drawing from `rng_key` at `positions[i]`."""


class Retouching(ImageStage, ABC):
    """Recolours or warps an image at its own size, by writing a short program of ops for each sample."""

    recolours: ClassVar[bool] = True
    slots: int = 1
    """The length of its programs."""
    draws: int = 0
    """How many uniform numbers it needs for a sample."""

    @abstractmethod
    def write(self, ops: Records, draws: np.ndarray, sizes: Ints) -> None:
        """Fills in `ops`, `[n, slots]` and zeroed, from `draws`, `[n, draws]`, for images of `sizes`, `[n, 2]`."""


def is_image(spec: Spec) -> bool:
    """Whether a key holds pixels that lead: those of a mask only follow an image's."""
    return layout_of(spec).has_size and not field_of(spec).follows_image


def is_clip(spec: Spec) -> bool:
    """Whether a key holds pictures of one size that share their draws: `[T, C, H, W]`, or `[T, H, W]` of masks."""
    return layout_of(spec).is_clip


def frame_count(spec: Spec) -> int:
    """The number of frames in each sample, which is 1 unless it is a clip."""
    return spec.dims[0] if is_clip(spec) else 1


def can_be_image(spec: Spec) -> bool:
    """Whether a key is a plain array that can be taken for an image or a clip."""
    if not (layout_of(spec).is_fixed and spec.dtype == torch.uint8 and len(spec.dims) in (2, 3, 4)) or 0 in spec.dims:
        return False
    image = as_image(spec)
    if not is_clip(image):
        return True
    if len(spec.dims) == 3:  # Grey frames. An image with many channels has its shortest side last, not first.
        return not lies_on_pixels(spec) and spec.dims[0] < min(image.size)
    return image.channels <= MOST_CHANNELS and (spec.meaning == "video" or not lies_on_pixels(spec))


def is_video(spec: Spec) -> bool:
    """Whether a key is an array that is known to be a clip or a buffer's frames, so that no stage need name it."""
    if spec.meaning == FRAMES:
        return can_be_image(spec) and min(as_image(spec).size) > MOST_CHANNELS
    return spec.meaning == "video" and len(spec.shape) == 4 and can_be_image(spec)


def is_planar(array: Spec) -> bool:
    """Whether a plain array that is taken for a picture has its channels before its sides, as in `[T, C, H, W]`."""
    if array.meaning == FRAMES and len(array.dims) == 3:
        return array.dims[-1] > MOST_CHANNELS
    return len(array.dims) == 4 and (array.meaning == "video" or array.dims[-1] > MOST_CHANNELS)


def as_image(array: Spec) -> Spec:
    """The spec of a plain array, of two to four sides, that is taken for an image or a clip."""
    dims = array.dims
    if is_planar(array):
        return Spec("image", array.dtype, dims)
    if len(dims) == 2 or dims[-1] > MOST_CHANNELS:
        dims = (*dims, 1)
    return Spec("image", array.dtype, (*dims[:-3], dims[-1], *dims[-3:-1]))


def between(bounds: tuple[Any, Any], draws: np.ndarray) -> Any:
    """Maps uniform draws from [0, 1) to a range."""
    return bounds[0] + (bounds[1] - bounds[0]) * draws


def per_channel(name: str, values: tuple[float, ...], spec: Spec) -> tuple[float, ...]:
    """One value for each channel of an image, from an argument that may have only one in all."""
    channels = spec.channels
    if len(values) not in (1, channels):
        raise PlanError(f"has {channels} channel(s), but {name} has {len(values)} values. Give 1 or {channels}")
    return values * (channels // len(values))
