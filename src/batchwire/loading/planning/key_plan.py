"""The plan of one key: what the stages so far do to it."""

from dataclasses import replace
from typing import Any

from batchwire.errors import PlanError
from batchwire.fields.padded import FollowingField
from batchwire.fields.table import field_of, layout_of
from batchwire.loading.steps.base import Cast, Placed, Step
from batchwire.loading.steps.pictures import Follow
from batchwire.loading.steps.values import Copy, Decode
from batchwire.schema import Key, Spec, quote
from batchwire.stages.conversion import Conversion


class KeyPlan:
    """Collects the steps of one key. Conversions wait until the end, where they can be fused or left to the device.

    The message of a `PlanError` from here follows the key's name, which the caller adds.
    """

    def __init__(self, key: Key, stored: Spec) -> None:
        self.key = key
        self.spec = stored
        """What the stages so far make of the key."""
        self.casts: list[Cast] = []
        self.steps: list[Step] = []
        self.last_stage = ""
        """The label of the last stage that applied to it."""
        self.was_array = False
        """Whether it is an image only because a stage's `keys=` named it."""
        self.runs_last = False
        """Whether its steps need what those of a key that follows an image have found, such as which boxes stay."""
        self._stored_dtype = stored.dtype

    @property
    def unconverted(self) -> Spec:
        """What its steps yield, before the conversions."""
        return replace(self.spec, dtype=self._stored_dtype)

    def convert(self, stage: Conversion, name: str) -> None:
        if not layout_of(self.spec).is_tensor:
            raise PlanError(f"is {self.spec}, which has no dtype. Leave it out")
        self.casts.append(Cast(name, stage.affine(self.spec), stage.on_host))
        self.spec = stage.output(self.spec)

    def transform(self, placed: Placed[Any]) -> None:
        """Adds a stage that changes an image: this key, or the one that it follows."""
        raise PlanError(f"is {self.spec}, which cannot move with an image. Leave it out with keys=")

    def make_writable(self) -> None:
        """Prepares for a step that changes the stored values in place."""
        self._check_unconverted()
        if None in self.spec.shape[1:] and layout_of(self.spec).has_lengths:
            raise PlanError(f"is {self.spec}, which is not held as an array. Use PerSample")

    def settle(self) -> list[Step]:
        """Hands over the steps that leave the `unconverted` value in a chunk's refs."""
        steps, self.steps = self.steps, []
        return steps

    def finish(self, on_cpu: bool, planar: bool) -> tuple[list[Step], Spec, list[Cast]]:
        """The remaining steps for the threads, what they yield, and the conversions that are left to torch."""
        layout, steps = layout_of(self.spec), self.settle()
        if layout.decodes_when_copied:
            steps.append(Decode(self.key, self.unconverted))
        if layout.is_fixed:
            steps.append(Copy(self.key, self.unconverted))
        return steps, self.unconverted, self.casts

    def _check_unconverted(self) -> None:
        if self.casts:
            name = self.casts[0].name
            raise PlanError(f"was converted by {name}, but this stage works on stored values. Move {name} after it")


class FollowerPlan(KeyPlan):
    """The plan of an image's objects, such as boxes, which are moved as its pixels were."""

    def transform(self, placed: Placed[Any]) -> None:
        if placed.leader is None:
            raise PlanError("has no image to follow. Name that in keys= too")
        self._check_unconverted()
        if self.spec.meaning:
            raise PlanError(
                f"is {quote(self.spec.meaning)}, but only XYXY boxes can move. Convert them after this stage"
            )
        field = field_of(self.spec)
        if issubclass(field, FollowingField) and self.spec.dtype not in field.dtypes:
            raise PlanError(f"is {self.spec}. {field.__name__} must be {field.dtype_names()}")
        last = self.steps[-1] if self.steps else None
        if isinstance(last, Follow):
            self.steps[-1] = Follow(self.key, [*last.stages, placed], self.spec)
        else:
            self.steps.append(Follow(self.key, [placed], self.spec))
