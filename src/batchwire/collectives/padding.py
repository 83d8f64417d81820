"""The arguments `pad_value` and `pad_side`, each of which is for all leaves or by key."""

import numbers
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from batchwire.collectives.structure import Path, Structure, path_name, rule_for, rules_of
from batchwire.errors import SchemaError

Side: TypeAlias = Literal["left", "right"]
PadValue: TypeAlias = float | Mapping[Any, float] | None
PadSide: TypeAlias = Side | Mapping[Any, Side]


class Padding(NamedTuple):
    """The value and the side for each path that has one. A path covers everything under it."""

    values: tuple[tuple[Path, float], ...]
    sides: tuple[tuple[Path, Side], ...] = ()

    @classmethod
    def parse(cls, pad_value: PadValue, pad_side: PadSide) -> "Padding | None":
        """Returns `None` if nothing is to be padded."""
        if pad_value is None and pad_side == "right":
            return None
        values, sides = () if pad_value is None else rules_of(pad_value), rules_of(pad_side)
        for path, value in values:
            # False suits a key that is a mask, but pad_value=True is someone who takes it for a switch.
            if not isinstance(value, numbers.Real) or (isinstance(value, bool) and not path):
                raise TypeError(f"pad_value is the number to pad with, such as 0, or a dict of them, not {value!r}")
        for _, side in sides:
            if side not in ("left", "right"):
                raise ValueError(f'pad_side must be "left", "right" or a dict of them, not {side!r}')
        return cls(values, sides) if values else None

    def value(self, path: Path) -> float | None:
        return rule_for(path, dict(self.values))

    def is_left(self, path: Path) -> bool:
        return rule_for(path, dict(self.sides)) == "left"

    def check_keys(self, structure: Structure) -> None:
        for name, rules in (("pad_value", self.values), ("pad_side", self.sides)):
            for path, _ in rules:
                if path not in structure.nodes:
                    raise SchemaError(f"{name} names {path_name(path)}, which is not in the input; remove it")

    def spelled(self) -> tuple[str, str]:
        """Spells both arguments, in the same way on every rank that gave equal ones."""
        values = {path: f"{float(value):.17g}" for path, value in self.values}
        return _spell(values), _spell({path: f'"{side}"' for path, side in self.sides})


def _spell(rules: dict[Path, str]) -> str:
    if list(rules) == [()]:
        return rules[()]
    return "{" + ", ".join(sorted(f"{path_name(path)}: {text}" for path, text in rules.items())) + "}"
