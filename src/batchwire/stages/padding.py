"""Stages that add a margin."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from batchwire.errors import PlanError
from batchwire.native.jit import Ints, Records
from batchwire.pixels import edits
from batchwire.pixels.render_plain import BORDERS
from batchwire.schema import Size, Spec
from batchwire.stages.base import Keys
from batchwire.stages.images import Geometry, PerChannel

PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]


class _Padding(Geometry):
    def _set_padding(self, padding: Any, padding_mode: PaddingMode) -> None:
        given = list(padding) if isinstance(padding, Iterable) else [padding]
        if len(given) not in (1, 2, 4):
            raise self._check.refusal("padding", "one number, (left and right, top and bottom), or all four", padding)
        left, top, right, bottom = (self._check.integer("padding", side, 0) for side in given * (4 // len(given)))
        self._before, self._added = (top, left), (top + bottom, left + right)
        self.border = self._check.choice("padding_mode", padding_mode, BORDERS)

    def _padded(self, size: Size) -> Size:
        return size[0] + self._added[0], size[1] + self._added[1]


class Pad(_Padding):
    """Adds a margin to each image.

    Args:
        padding: One width for all sides, `(left and right, top and bottom)`, or `(left, top, right, bottom)`.
        fill: The margin's colour: one value, or one per channel.
        padding_mode: `"edge"`, `"reflect"` or `"symmetric"` take the margin from the image, as in `numpy.pad`.
        mask_fill: The margin of masks.

    >>> Pad(4, padding_mode="reflect")
    Pad(padding=4, fill=0, padding_mode='reflect')
    """

    def __init__(
        self,
        padding: int | Sequence[int],
        fill: PerChannel = 0,
        padding_mode: PaddingMode = "constant",
        *,
        mask_fill: int = 0,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys, padding=padding, fill=fill, padding_mode=padding_mode)
        self._set_padding(padding, padding_mode)
        self._set_fills(fill, mask_fill)

    def output(self, spec: Spec) -> Spec:
        return spec.sized(None if spec.varies else self._padded(spec.size))

    def pads(self, spec: Spec) -> bool:
        return any(self._added)

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        edits.pad(viewports, self._before, self._added)


class PadToLargest(Geometry):
    """Pads images and their masks, below and to the right, to the largest height and width in their batch.

    The batch gains the true height and width of each image, `[B, 2]`, under its key with `"_size"` added. Boxes and
    keypoints stay as they are. Stages that change pixels come before it, except for `Normalize` and `Convert`.

    Args:
        multiple: The batch's height and width are rounded up to a multiple of this, such as a network's stride.
        fill: The margin's colour: one value, or one per channel. After `Normalize`, 0 is the mean colour.
        mask_fill: The margin of masks.

    >>> PadToLargest(32)
    PadToLargest(multiple=32, fill=0)
    """

    def __init__(self, multiple: int = 1, fill: PerChannel = 0, *, mask_fill: int = 0, keys: Keys = None) -> None:
        super().__init__(keys, multiple=multiple, fill=fill)
        self.multiple = self._check.integer("multiple", multiple, 1)
        self._set_fills(fill, mask_fill)

    def output(self, spec: Spec) -> Spec:
        return spec.sized(None)

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        """Each image keeps its own size until its batch is whole."""


class RandomCrop(_Padding):
    """Keeps a random part of each image, after padding it: `[C, H, W]` becomes `[C, *size]`.

    Args:
        size: One side, or `(height, width)`.
        padding: As for `Pad`, as are `fill`, `padding_mode` and `mask_fill`.
        pad_if_needed: Whether to pad an image that is still too small, rather than refuse it.

    >>> RandomCrop(32, padding=4)
    RandomCrop(size=32, padding=4)
    """

    random = True

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: PerChannel = 0,
        padding_mode: PaddingMode = "constant",
        *,
        mask_fill: int = 0,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys, size=size, padding=padding, pad_if_needed=pad_if_needed or None)
        self._target, self._if_needed = self._check.size("size", size), bool(pad_if_needed)
        self._set_padding(0 if padding is None else padding, padding_mode)
        self._set_fills(fill, mask_fill)

    def _too_small(self, size: Size) -> bool:
        return any(side < wanted for side, wanted in zip(self._padded(size), self._target, strict=True))

    def output(self, spec: Spec) -> Spec:
        if not self._if_needed and not spec.varies and self._too_small(spec.size):
            raise PlanError("is {}x{}, which is smaller than the crop. Give pad_if_needed=True".format(*spec.size))
        return spec.sized(self._target)

    def pads(self, spec: Spec) -> bool:
        return any(self._added) or (self._if_needed and (spec.varies or self._too_small(spec.size)))

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        edits.random_crop(viewports, rng_key, positions, self._target, self._before, self._added, self._if_needed)
