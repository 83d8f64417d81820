"""What all stages have in common, whatever they work on."""

from collections.abc import Iterable
from typing import ClassVar, Literal, TypeAlias

from batchwire.arguments import Checks
from batchwire.schema import KeyLike, Spec, as_keys

Keys: TypeAlias = KeyLike | Iterable[KeyLike] | None
Level: TypeAlias = Literal["samples", "batches"]


class Stage:
    """A stage holds only its arguments, so one stage can serve many loaders and threads.

    Every stage belongs to a family: a subclass for which `loading/planning/families/` says how it joins a plan.
    """

    random: ClassVar[bool] = False
    """Whether it draws random numbers. Only such stages are numbered for that, so adding others changes no draw."""
    works_on: frozenset[Level] = frozenset({"samples"})
    """Stages that work on samples come before those that work on batches. With neither, a stage may stand anywhere."""

    def __init__(self, keys: Keys, **shown: object) -> None:
        self.keys = None if keys is None else as_keys(keys)
        self._shown = shown

    def output(self, spec: Spec) -> Spec:
        """What the stage makes of a key. The message of a `PlanError` from here follows the key's name."""
        return spec

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def _check(self) -> Checks:
        return Checks(type(self).__name__, bits=20, takes_lists=True)

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self._shown.items() if value is not None)
        return f"{type(self).__name__}({', '.join(arguments)})"
