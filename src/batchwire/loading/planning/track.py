"""The stages of one key so far."""

from dataclasses import replace

from batchwire.errors import PlanError
from batchwire.loading.steps.base import Cast, Placed, Step
from batchwire.loading.steps.pictures import Follow
from batchwire.loading.steps.user import RunKernel
from batchwire.loading.steps.values import Copy
from batchwire.schema import Key, Spec, quote
from batchwire.stages.conversion import Conversion
from batchwire.stages.images import Geometry, Retouching
from batchwire.stages.user_kernel import Kernel


class Track:
    """Conversions are put off until the end, where they can be fused or left to the device.

    A `PlanError` from here reads on from the key's name.
    """

    def __init__(self, key: Key, stored: Spec) -> None:
        self.key = key
        self.spec = stored
        """What the stages so far make of the key."""
        self.casts: list[Cast] = []
        self.steps: list[Step] = []
        self.last_stage = ""
        self.was_array = False
        """Whether it is an image only because a stage's `keys=` named it."""
        self._stored_dtype = stored.dtype

    @property
    def unconverted(self) -> Spec:
        return replace(self.spec, dtype=self._stored_dtype)

    def convert(self, stage: Conversion, name: str) -> None:
        if self.spec.is_object:
            raise PlanError(f"is {self.spec}, which has no dtype. Leave it out")
        self.casts.append(Cast(name, stage.affine(self.spec), stage.on_host))
        self.spec = stage.output(self.spec)

    def follow(self, placed: Placed[Geometry] | Placed[Retouching]) -> None:
        """For boxes."""
        self._check_unconverted()
        if self.spec.meaning:
            raise PlanError(
                f"is {quote(self.spec.meaning)}, but only XYXY boxes can move. Convert them after this stage"
            )
        if not (self.spec.dtype.is_floating_point and self.spec.dtype.itemsize >= 4):
            raise PlanError(f"is {self.spec}. Boxes must be float32 or float64")
        last = self.steps[-1] if self.steps else None
        earlier = self.steps.pop().stages if isinstance(last, Follow) else []  # type: ignore[attr-defined]
        self.steps.append(Follow(self.key, [*earlier, placed], self.spec))

    def run_kernel(self, placed: Placed[Kernel]) -> None:
        self._check_unconverted()
        self.steps.append(RunKernel(self.key, placed, placed.stage.output(self.spec)))

    def settle(self) -> list[Step]:
        """Hands over the steps that leave the `unconverted` value in a chunk's refs."""
        steps, self.steps = self.steps, []
        return steps

    def finish(self, on_cpu: bool, planar: bool) -> tuple[list[Step], Spec, list[Cast]]:
        """The remaining steps for the threads, what they yield, and the conversions that are left to torch."""
        copies = [Copy(self.key, self.unconverted)] if self.spec.kind == "array" else []
        return [*self.settle(), *copies], self.unconverted, self.casts

    def _check_unconverted(self) -> None:
        if self.casts:
            name = self.casts[0].name
            raise PlanError(f"was converted by {name}, but this stage works on stored values. Move {name} after it")
