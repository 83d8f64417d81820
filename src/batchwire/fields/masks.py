"""The `Masks` field: a binary mask for each object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from batchwire.dtypes import DTypeLike
from batchwire.errors import SchemaError
from batchwire.fields.base import Marks
from batchwire.fields.layouts.runs import RunsLayout, checked_runs, runs_refs, stored_runs
from batchwire.fields.meaning import torchvision_type
from batchwire.fields.numbers import with_dtype
from batchwire.fields.padded import FollowingField
from batchwire.native.refs import Refs
from batchwire.pixels.moves import Move
from batchwire.pixels.runs import Runs
from batchwire.schema import Spec


@dataclass(frozen=True, init=False)
class Masks(FollowingField):
    """Any number of masks of 0 and 1, `[n, H, W]`, which may overlap. Geometric stages move them with the image.

    They are stored as runs of pixels. A batch holds key `k` padded with zeros, as `[B, length, H, W]`, and the
    counts as `k + "_length"`. Bools and integers of any dtype are taken.

    Args:
        dtype: bool or uint8. By default bool if the first sample has that, else uint8.
        length: The number of masks in every batch. More in a sample is an error. By default, the batch's most.

    >>> Masks("bool")
    Masks(dtype=torch.bool, length=None)
    """

    dtype: torch.dtype | None
    length: int | None

    kind = "masks"
    implied_meaning = "mask"
    dtypes = (torch.bool, torch.uint8)

    def __init__(self, dtype: DTypeLike | None = None, *, length: int | None = None) -> None:
        super().__init__(dtype, length, 0)

    @classmethod
    def layout(cls, spec: Spec) -> RunsLayout:
        return RunsLayout(spec)

    @classmethod
    def of_spec(cls, spec: Spec) -> Self:
        return cls(spec.dtype, length=spec.pad_to)

    @classmethod
    def inferred(cls, value: Any) -> Self | None:
        """`[1, H, W]` is left to `Mask`, since torchvision reads a label for each pixel so."""
        return cls() if torchvision_type(value) == "Mask" and value.ndim == 3 and len(value) != 1 else None

    @classmethod
    def can_store(cls, dtype: torch.dtype, item_shape: tuple[Any, ...]) -> bool:
        return item_shape == (None, None) and dtype in cls.dtypes

    @classmethod
    def spec_of_array(cls, array: np.ndarray, dtype: torch.dtype) -> Spec | None:
        fits = array.shape == (0,) or (array.ndim == 3 and dtype in cls.dtypes)
        return Spec(cls.kind, dtype, (None, None, None)) if fits else None

    @classmethod
    def follow(cls, refs: Refs, spec: Spec, moves: Sequence[Move]) -> Refs:
        return runs_refs(_moved(runs, moves, at) for at, runs in enumerate(refs.table["runs"]))

    @classmethod
    def marks(cls, value: np.ndarray) -> Marks:
        return Marks(regions=value != 0)

    def capture(self, value: object, spec: Spec | None) -> tuple[bytes, Spec]:
        array, given = with_dtype(value, None)
        if given.is_floating_point and array.size:
            raise SchemaError("masks hold integers or bools, not floats. Give masks > 0.5")
        runs = checked_runs(array if array.size else array.astype(bool))
        self._check_length(runs.count)
        dtype = self.dtype or (torch.bool if given == torch.bool else torch.uint8)
        return stored_runs(runs), spec or self._spec(dtype, (None, None))


def _moved(runs: Runs, moves: Sequence[Move], at: int) -> Runs:
    if not runs.count:  # They may have had no size.
        return Runs.of_masks(np.empty((0, *moves[-1].viewports["size"][at]), bool))
    labels = runs.labels()
    for move in moves:
        if labels.shape != tuple(move.sizes[at]):
            raise SchemaError(
                "the masks are {}x{} but their image is {}x{}, so they cannot move together. "
                "Give them the image's size".format(*labels.shape, *move.sizes[at])
            )
        labels = move.labels(labels, at)
    return runs.at_labels(labels)
