"""The stage that drops the objects which geometry has cut away."""

import math

import numpy as np

from batchwire.native.jit import Ints, Records
from batchwire.schema import as_keys
from batchwire.stages.base import Keys
from batchwire.stages.images import Geometry


class SanitizeBoundingBoxes(Geometry):
    """Drops each box that is too small or not inside its image, and its label, mask and keypoints with it.

    Args:
        min_size: The least width and height to keep, in pixels.
        min_area: The least area to keep.
        labels: The keys that have an item for each box, or `[]` for none. By default they are the `Masks` and
            `Keypoints`, the keys with "label" in their name, "area", "bbox", "categories", "category",
            "category_id", "classes", "cls", "id" and "iscrowd", and the undeclared keys whose length was found to
            change with the number of boxes. `Masks` and `Keypoints` `[n, K, ...]` need not be named: they lose the
            same items in every sample that has as many of them as boxes.
        keys: The keys of boxes. By default, all.

    >>> SanitizeBoundingBoxes(2, labels=["labels", "scores"])
    SanitizeBoundingBoxes(min_size=2, min_area=1.0, labels=['labels', 'scores'])
    """

    moves = False

    def __init__(self, min_size: float = 1.0, min_area: float = 1.0, *, labels: Keys = None, keys: Keys = None) -> None:
        super().__init__(keys, min_size=min_size, min_area=min_area, labels=labels)
        self._min_size = self._check.number("min_size", min_size, math.inf)
        self._min_area = self._check.number("min_area", min_area, math.inf)
        self.labels = None if labels is None else as_keys(labels)

    def edit(self, viewports: Records, rng_key: int, positions: Ints) -> None:
        """It changes no viewport. It is a geometric stage in order to learn the image's size without rendering it."""

    def keeps(self, boxes: np.ndarray, height: float, width: float) -> np.ndarray:
        """For each of `[n, 4]` boxes in an image of this size, whether it stays."""
        sides = boxes[:, 2:] - boxes[:, :2]
        is_inside = ((boxes >= 0) & (boxes <= (width, height, width, height))).all(1)
        return np.asarray(is_inside & (sides >= self._min_size).all(1) & (sides.prod(1) >= self._min_area))
