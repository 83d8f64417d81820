"""What every field tells the writer, the reader and the planner."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from batchwire.fields.layouts.base import Layout
from batchwire.native.refs import Refs
from batchwire.pixels.moves import Move
from batchwire.schema import Key, Kind, Spec


class Marks(NamedTuple):
    """What a preview draws over an image for one value. Each object gets a colour of its own."""

    points: Sequence[np.ndarray] = ()
    """For each object, `[k, 2]` points `x, y`."""
    regions: Sequence[np.ndarray] | np.ndarray = ()
    """For each object, `[H, W]` bools."""


class Field(ABC):
    """One kind of value. The class tells what holds for the kind, and an instance has the user's arguments.

    An instance never changes, so one may serve many keys. Every field is listed in `table.FIELDS`.
    """

    kind: ClassVar[Kind]
    """The field's name in a spec and in a manifest."""
    follows_image: ClassVar[bool] = False
    """Whether geometric stages move it with the nearest image."""
    holds_coordinates: ClassVar[bool] = False
    """Whether its numbers count in its image's pixels. The loader's `dtype=` spares those: rounding would move them."""
    holds_labels: ClassVar[bool] = False
    """Whether its integers may be the numbers of classes."""
    can_be_mixed: ClassVar[bool] = False
    """Whether MixUp and CutMix may blend it."""
    takes_dicts: ClassVar[bool] = False
    """Whether a dict under its key is one value, and not more keys."""
    takes_meaning: ClassVar[bool] = False
    """Whether a stored spec of this kind may say what its numbers stand for."""
    implied_meaning: ClassVar[str | None] = None
    """The meaning that the kind has by itself, which chooses the type that torchvision is shown."""
    is_plain: ClassVar[bool] = False
    """Whether a value that was read is inferred to be of this field again, so that nothing need record its field."""
    was_array: ClassVar[bool] = False
    """Whether the first release took the values that it is inferred from for arrays. Fingerprints still do."""
    python_type: ClassVar[type | None] = None
    """The type of every value, if the values are no tensors."""

    @classmethod
    @abstractmethod
    def layout(cls, spec: Spec) -> Layout:
        """How the values of a spec of this kind lie in memory."""

    @classmethod
    @abstractmethod
    def of_spec(cls, spec: Spec) -> Self:
        """The field that takes the values of a spec as they are, and gives that spec again."""

    @classmethod
    def inferred(cls, value: Any) -> Self | None:
        """The field for an undeclared key, if the type of its first value calls for this kind."""
        return None

    @classmethod
    @abstractmethod
    def spec_of_entry(cls, entry: Mapping[str, Any]) -> Spec | None:
        """The spec in a manifest's entry, without its meaning. `None` refuses an entry that no write could make."""

    @classmethod
    @abstractmethod
    def spec_of_array(cls, array: np.ndarray, dtype: torch.dtype) -> Spec | None:
        """The spec of an array from a user's function, with any channels last. `None` refuses its shape."""

    @classmethod
    def kept_spec(cls, former: Spec, value: object, is_untouched: bool) -> Spec | None:
        """The spec that a value keeps, which a user's wrapper gives in place of one that was read as `former`.

        `is_untouched` says that it is the very tensor that was read. `None` leaves the value to be inferred.
        """
        return None

    @classmethod
    def follow(cls, refs: Refs, spec: Spec, moves: Sequence[Move]) -> Refs:
        """New refs of the values after the moves of their images. It is needed if `follows_image` is set."""
        raise NotImplementedError

    @classmethod
    def marks(cls, value: np.ndarray) -> Marks | None:
        """What a preview draws over the image for a value. With `None`, it is described in words."""
        return None

    @classmethod
    def torchvision_obstacle(cls, spec: Spec) -> str | None:
        """Why torchvision's transforms would move such values wrongly, and what to do instead."""
        return None

    def followed(self, captured: Any, spec: Spec, move: Move) -> Any:
        """A captured value after its image's move. It is needed if `follows_image` is set."""
        layout = self.layout(spec)
        refs = layout.refs_of_stored(self.encode([captured], spec, False, ()))
        return self.capture(layout.value(self.follow(refs, spec, [move])), spec)[0]

    @abstractmethod
    def capture(self, value: object, spec: Spec | None) -> tuple[Any, Spec]:
        """Checks and copies a value, which its maker may then reuse, close or delete.

        `spec` is `None` for a key's first value, which settles it. Returns the copy and the key's spec.
        """

    def encode(self, captured: Sequence[Any], spec: Spec, verify: bool, coordinates: Sequence[Key]) -> Sequence[Any]:
        """Turns captured values into the stored values of the layout. Slow work belongs here, since any thread runs it.

        `verify` checks even what is stored as it came. `coordinates` are the sample's keys that count in pixels
        and cannot follow their image.
        """
        return captured

    def expected_bytes(self, captured: Any, spec: Spec) -> int:
        """The bytes that a captured value will take once it is encoded."""
        return len(captured)

    def without_exif(self) -> Self:
        """This field, leaving files as they lie whatever their EXIF orientation says."""
        return self


def are_sides(sides: tuple[Any, ...], least: int, most_elements: int) -> bool:
    """Whether numbers from a manifest are integers of at least `least`, with a product of at most `most_elements`."""
    return all(type(side) is int and side >= least for side in sides) and math.prod(sides) <= most_elements
