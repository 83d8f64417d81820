"""The `Keypoints` field, for points that move with their image."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from batchwire.dtypes import DTypeLike, carrier
from batchwire.errors import SchemaError
from batchwire.fields.base import Marks, are_sides
from batchwire.fields.layouts.fixed import MAX_ELEMENTS
from batchwire.fields.layouts.ragged import RaggedLayout
from batchwire.fields.meaning import meaning_of
from batchwire.fields.padded import FollowingField
from batchwire.native.refs import Refs
from batchwire.pixels import keypoints
from batchwire.pixels.moves import Move
from batchwire.schema import Spec


@dataclass(frozen=True, init=False)
class Keypoints(FollowingField):
    """Points `[n, 2]`, or `[n, K, 2]` for `n` objects, as `x, y` in pixels, which geometric stages move.

    A third number is the point's visibility, as in COCO. It becomes 0 when the point leaves the image. A batch
    holds key `k` padded, as `[B, length, ...]`, and each `n` as `k + "_length"`.

    Args:
        dtype: float32, float64, int32 or int64. Integers are truncated when they move, as in torchvision. By
            default float64 if the first sample has that or Python numbers, else float32.
        flip_pairs: Pairs of indices of points that change places in a flip, such as the left and the right eye.
        length: The `n` of every batch. More in a sample is an error. By default, the batch's most.
        pad_value: What to pad with.

    >>> Keypoints(flip_pairs=[(1, 2), (3, 4)])
    Keypoints(dtype=None, flip_pairs=((1, 2), (3, 4)), length=None, pad_value=0)
    """

    dtype: torch.dtype | None
    flip_pairs: tuple[tuple[int, ...], ...]
    length: int | None
    pad_value: float

    kind = implied_meaning = "keypoints"
    holds_coordinates = was_array = True
    dtypes = (torch.float32, torch.float64, torch.int32, torch.int64)

    def __init__(
        self,
        dtype: DTypeLike | None = None,
        *,
        flip_pairs: Iterable[Sequence[int]] = (),
        length: int | None = None,
        pad_value: float = 0,
    ) -> None:
        object.__setattr__(self, "flip_pairs", _checked_pairs(flip_pairs))
        super().__init__(dtype, length, pad_value)

    @classmethod
    def of_spec(cls, spec: Spec) -> Self:
        return cls(spec.dtype, length=spec.pad_to, pad_value=spec.pad_value, **dict(spec.arguments))

    @classmethod
    def inferred(cls, value: Any) -> Self | None:
        is_typed = isinstance(value, torch.Tensor) and meaning_of(value) == cls.kind
        return cls(value.dtype) if is_typed and cls.can_store(value.dtype, value.shape[1:]) else None

    @classmethod
    def can_store(cls, dtype: torch.dtype, item_shape: tuple[Any, ...]) -> bool:
        has_columns = len(item_shape) <= 2 and item_shape[-1:] in ((2,), (3,))
        return dtype in cls.dtypes and has_columns and are_sides(item_shape, 1, MAX_ELEMENTS)

    @classmethod
    def spec_of_entry(cls, entry: Mapping[str, Any]) -> Spec | None:
        spec = super().spec_of_entry(entry)
        return spec and cls(flip_pairs=entry.get("flip_pairs", ()))._with_pairs(spec)

    @classmethod
    def spec_of_array(cls, array: np.ndarray, dtype: torch.dtype) -> Spec | None:
        fits = array.shape == (0,) or cls.can_store(dtype, array.shape[1:])
        return Spec(cls.kind, dtype, (None, *array.shape[1:])) if fits else None

    @classmethod
    def kept_spec(cls, former: Spec, value: object, is_untouched: bool) -> Spec | None:
        """Changed points may not count in pixels any more. They become an array that stages refuse to leave behind."""
        return super().kept_spec(former if is_untouched else replace(former, meaning=cls.kind), value, is_untouched)

    @classmethod
    def torchvision_obstacle(cls, spec: Spec) -> str | None:
        if spec.dims[-1:] == (3,):
            return "torchvision's KeyPoints have no visibility. Use batchwire's stages, or give it only [..., :2]"
        return None

    @classmethod
    def follow(cls, refs: Refs, spec: Spec, moves: Sequence[Move]) -> Refs:
        moved, like = RaggedLayout(spec).copied(refs), np.empty((0, *spec.dims), carrier(spec.dtype))
        pairs = np.array(dict(spec.arguments).get("flip_pairs", ()), np.int64).reshape(-1, 2)
        for move in moves:
            if move.programs is None:
                keypoints.follow_viewports(moved.table, like, move.viewports, pairs)
            else:
                keypoints.follow_warps(moved.table, like, move.programs, move.sizes, pairs)
        return moved

    @classmethod
    def marks(cls, value: np.ndarray) -> Marks:
        objects = value if value.ndim == 3 else value[None]
        return Marks(points=[points[(points[:, 2:] > 0).all(1), :2] for points in objects])

    def capture(self, value: object, spec: Spec | None) -> tuple[bytes, Spec]:
        points, dtype = self._coordinates(value, spec)
        if spec is None:
            if not self.can_store(dtype, points.shape[1:]):
                raise SchemaError(
                    f"keypoints are [n, 2] or [n, K, 2], or with visibility [n, 3] or [n, K, 3], not "
                    f"{list(points.shape)}. Reshape them, as a flat list of COCO's to [-1, 17, 3]"
                )
            spec = self._with_pairs(self._spec(dtype, points.shape[1:]))
        if len(points) and points.shape[1:] != spec.dims:
            raise SchemaError(f"found the shape {list(points.shape)} where the field is {spec}. Only n may vary")
        highest = max(map(max, self.flip_pairs), default=-1)
        if len(points) and points.shape[-2] <= highest:
            raise SchemaError(f"it has {points.shape[-2]} points, but flip_pairs names point {highest}. Count from 0")
        self._check_length(len(points))
        return self._exact(points, dtype).tobytes(), spec

    def _with_pairs(self, spec: Spec) -> Spec:
        return replace(spec, arguments=(("flip_pairs", self.flip_pairs),)) if self.flip_pairs else spec


def _checked_pairs(given: Any) -> tuple[tuple[int, ...], ...]:
    pairs = np.array(list(given) if isinstance(given, Iterable) else [given], object)
    indices = pairs.reshape(-1).tolist()
    are_indices = all(isinstance(index, int | np.integer) and 0 <= index < MAX_ELEMENTS for index in indices)
    if len(pairs) and not (pairs.shape[1:] == (2,) and are_indices and len(set(indices)) == len(indices)):
        raise SchemaError(
            f"Keypoints: flip_pairs must be pairs of indices, such as [(1, 2), (3, 4)], with no index twice, "
            f"not {repr(given)[:80]}"
        )
    return tuple(tuple(map(int, pair)) for pair in pairs.tolist())
