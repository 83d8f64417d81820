"""What the planner asks of a stage."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from batchwire.errors import PlanError
from batchwire.native.jit import Ints, Records
from batchwire.schema import KeyLike, Size, Spec, as_keys

Keys: TypeAlias = KeyLike | Iterable[KeyLike] | None
PerChannel: TypeAlias = float | Sequence[float]
Range: TypeAlias = tuple[float, float]


class Stage:
    """Holds arguments only, so that one stage can serve many loaders and threads."""

    random: ClassVar[bool] = False
    """Whether it draws. Only such stages are numbered for their stream, so adding others changes no draw."""
    images_only: ClassVar[bool] = True
    """Whether a plain array that `keys=` names is taken for an image."""
    moves: ClassVar[bool] = False
    """Whether masks and boxes go along with the image."""

    def __init__(self, keys: Keys, **shown: object) -> None:
        self.keys = None if keys is None else as_keys(keys)
        self._shown = shown

    def output(self, spec: Spec) -> Spec:
        """What the stage makes of a key. A `PlanError` here reads on from the key's name."""
        return spec

    @property
    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self._shown.items() if value is not None)
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _refuse(self, name: str, wanted: str, value: object) -> PlanError:
        return PlanError(f"{type(self).__name__}: {name} must be {wanted}, not {value!r}")

    def _integer(self, name: str, value: Any, least: int) -> int:
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not least <= int(value) < 2**20:
            raise self._refuse(name, f"an integer of at least {least} (and under 2**20)", value)
        return int(value)

    def _size(self, name: str, value: Any) -> Size:
        sides = list(value) if isinstance(value, Iterable) else [value]
        if len(sides) not in (1, 2):
            raise self._refuse(name, "one side or (height, width)", value)
        return self._integer(name, sides[0], 1), self._integer(name, sides[-1], 1)

    def _numbers(self, name: str, value: Any) -> tuple[float, ...]:
        items = value.tolist() if hasattr(value, "tolist") else value
        items = list(items) if isinstance(items, Iterable) else [items]
        if not items or not all(isinstance(item, numbers.Real) and math.isfinite(item) for item in items):
            raise self._refuse(name, "a finite number or a list of them", value)
        return tuple(map(float, items))

    def _number(self, name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
        number, *more = self._numbers(name, value)
        if more or not least <= number <= most:
            raise self._refuse(name, f"one number from {least:g} to {most:g}", value)
        return number

    def _probability(self, p: Any) -> float:
        return self._number("p", p, 0, 1)

    def _range(self, name: str, value: Any, least: float = 0, most: float = math.inf) -> Range:
        bounds = self._numbers(name, value)
        if len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
            raise self._refuse(name, f"(least, most), in order and from {least:g} to {most:g}", value)
        return bounds[0], bounds[1]

    def _positive_range(self, name: str, value: Any) -> Range:
        bounds = self._range(name, value)
        if bounds[0] == 0:
            raise self._refuse(name, "above 0", value)
        return bounds

    def _spread(self, name: str, value: Any, centre: float, least: float = -math.inf, most: float = math.inf) -> Range:
        """A range, which one number gives as the most distance from `centre`."""
        if not isinstance(value, numbers.Real):
            return self._range(name, value, least, most)
        distance = self._number(name, value, 0, most - centre)
        return max(centre - distance, least), centre + distance

    def _choice(self, name: str, value: Any, options: Iterable[str]) -> str:
        chosen = getattr(value, "value", value)  # torchvision's InterpolationMode
        if not isinstance(chosen, str) or chosen not in options:
            raise self._refuse(name, " or ".join(f'"{option}"' for option in options), value)
        return chosen


class Filling(Stage):
    """A stage that may show what is not in the image."""

    fill: tuple[float, ...] = (0.0,)
    """The colour of what it pads or erases."""
    mask_fill: int = 0

    def _set_fills(self, fill: PerChannel | None, mask_fill: int) -> None:
        if isinstance(fill, Mapping):
            raise self._refuse("fill", "the colour for images, with mask_fill= for masks", fill)
        if not isinstance(mask_fill, numbers.Integral):
            raise self._refuse("mask_fill", "an integer", mask_fill)
        self.fill, self.mask_fill = self._numbers("fill", 0 if fill is None else fill), int(mask_fill)


class Geometry(Filling, ABC):
    """Moves pixels about, by editing each image's view. The planner renders many such edits at once."""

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
    def edit(self, views: Records, stream: int, positions: Ints) -> None:
        """Applies the stage to `views[i]`, drawing from `stream` at `positions[i]`."""


class Retouching(Filling, ABC):
    """Recolours or warps an image at its own size, by writing a short program of ops for each sample."""

    recolours: ClassVar[bool] = True
    slots: int = 1
    """The length of its programs."""
    draws: int = 0
    """How many uniform numbers it needs for a sample."""

    @abstractmethod
    def write(self, ops: Records, draws: np.ndarray, sizes: Ints) -> None:
        """Fills in `ops`, `[n, slots]` and zeroed, from `draws`, `[n, draws]`, for images of `sizes`, `[n, 2]`."""


def between(bounds: tuple[Any, Any], draws: np.ndarray) -> Any:
    return bounds[0] + (bounds[1] - bounds[0]) * draws


def per_channel(name: str, values: tuple[float, ...], spec: Spec) -> tuple[float, ...]:
    channels = spec.channels
    if len(values) not in (1, channels):
        raise PlanError(f"has {channels} channel(s), but {name} has {len(values)} values. Give 1 or {channels}")
    return values * (channels // len(values))
