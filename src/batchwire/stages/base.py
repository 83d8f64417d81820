"""What the planner asks of a stage."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeAlias

from batchwire.errors import PlanError
from batchwire.jit import Ints, Records
from batchwire.schema import KeyLike, Size, Spec, as_keys

Keys: TypeAlias = KeyLike | Iterable[KeyLike] | None
PerChannel: TypeAlias = float | Sequence[float]


class Stage(ABC):
    """Holds arguments only, so that one stage can serve many loaders and threads."""

    random: ClassVar[bool] = False
    """Whether it draws. Only such stages are numbered for their stream, so adding others changes no draw."""
    images_only: ClassVar[bool] = True

    def __init__(self, keys: Keys, **shown: object) -> None:
        self.keys = None if keys is None else as_keys(keys)
        self._shown = shown

    @abstractmethod
    def output(self, spec: Spec) -> Spec:
        """What the stage makes of a key. A `PlanError` here reads on from the key's name."""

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


class Geometry(Stage):
    """Moves pixels about, by editing each image's view. The planner renders many such edits at once."""

    resizes: bool = False
    erases: ClassVar[bool] = False
    fill: tuple[float, ...] = (0.0,)
    """The colour of what it pads or erases."""

    def pads(self, spec: Spec) -> bool:
        """Whether it may show what lies beyond the edge of such an image."""
        return False

    @abstractmethod
    def edit(self, views: Records, stream: int, positions: Ints) -> None:
        """Applies the stage to `views[i]`, drawing from `stream` at `positions[i]`."""


def per_channel(name: str, values: tuple[float, ...], spec: Spec) -> tuple[float, ...]:
    channels = spec.dims[0]
    if len(values) not in (1, channels):
        raise PlanError(f"has {channels} channel(s), but {name} has {len(values)} values. Give 1 or {channels}")
    return values * (channels // len(values))
