"""Checks of the numbers and choices that users pass to a loader, a stage or a buffer."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, TypeAlias

import torch

from batchwire.errors import PlanError

Range: TypeAlias = tuple[float, float]


class Checks:
    """Each method returns an argument in plain Python types, or raises a `PlanError` that says what it must be.

    Args:
        owner: What the arguments were given to. It starts each message.
        bits: Integers must be under `2**bits`.
        takes_lists: Whether a single number may come in a list or an array.
    """

    def __init__(self, owner: str = "", bits: int | None = None, takes_lists: bool = False) -> None:
        self._prefix, self._takes_lists = owner and f"{owner}: ", takes_lists
        self._bits, self._limit = bits, math.inf if bits is None else 2**bits

    def refusal(self, name: str, wanted: str, value: object) -> PlanError:
        return PlanError(f"{self._prefix}{name} must be {wanted}, not {value!r}")

    def integer(self, name: str, value: Any, least: float = -math.inf) -> int:
        is_integer = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
        if not (is_integer and least <= value < self._limit):
            wanted = f"an integer of at least {least}" if math.isfinite(least) else "an integer"
            raise self.refusal(name, f"{wanted} (and under 2**{self._bits})" if self._bits else wanted, value)
        return int(value)

    def number(self, name: str, value: Any, most: float = 1.0) -> float:
        """A finite number from 0 to `most`."""
        if type(value) is float and 0 <= value < most:
            return value
        if self._takes_lists:
            items, wanted = self.numbers(name, value), f"one number from 0 to {most:g}"
        else:
            value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
            items = (float(value),) if _is_finite(value) else ()
            wanted = f"a number from 0 to {most:g}" if most < math.inf else "a number that is finite and not negative"
        if len(items) != 1 or not 0 <= items[0] <= most:
            raise self.refusal(name, wanted, value)
        return items[0]

    def numbers(self, name: str, value: Any) -> tuple[float, ...]:
        items = value.tolist() if hasattr(value, "tolist") else value
        items = list(items) if isinstance(items, Iterable) else [items]
        if not items or not all(map(_is_finite, items)):
            raise self.refusal(name, "a finite number or a list of them", value)
        return tuple(map(float, items))

    def size(self, name: str, value: Any) -> tuple[int, int]:
        sides = list(value) if isinstance(value, Iterable) else [value]
        if len(sides) not in (1, 2):
            raise self.refusal(name, "one side or (height, width)", value)
        return self.integer(name, sides[0], 1), self.integer(name, sides[-1], 1)

    def range(self, name: str, value: Any, least: float = 0, most: float = math.inf) -> Range:
        bounds = self.numbers(name, value)
        if len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
            raise self.refusal(name, f"(least, most), in order and from {least:g} to {most:g}", value)
        return bounds[0], bounds[1]

    def positive_range(self, name: str, value: Any) -> Range:
        bounds = self.range(name, value)
        if bounds[0] == 0:
            raise self.refusal(name, "above 0", value)
        return bounds

    def spread(self, name: str, value: Any, centre: float, least: float = -math.inf, most: float = math.inf) -> Range:
        """A range, which may be given as one number: the greatest distance from `centre`."""
        if not isinstance(value, Real):
            return self.range(name, value, least, most)
        distance = self.number(name, value, most - centre)
        return max(centre - distance, least), centre + distance

    def choice(self, name: str, value: Any, options: Iterable[str]) -> str:
        chosen = getattr(value, "value", value)  # torchvision's InterpolationMode
        if not isinstance(chosen, str) or chosen not in options:
            raise self.refusal(name, " or ".join(f'"{option}"' for option in options), value)
        return chosen


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


integer, number = Checks().integer, Checks().number
