"""Joins pictures of different sizes into one batch."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from batchwire.dtypes import to_numpy
from batchwire.loading.runtime.pool import Pool
from batchwire.loading.steps.pictures import Margin
from batchwire.schema import Spec


class Padder:
    """Collates a key whose last step has left an array for each sample. It pads them below and to the right."""

    is_measured = False

    def __init__(self, spec: Spec, margin: Margin, pool: Pool) -> None:
        self._outer, self._margin, self._pool = spec.dims, margin, pool

    def part(self, table: np.ndarray) -> list[np.ndarray]:
        return list(table)

    def part_weight(self, table: np.ndarray, part: list[np.ndarray]) -> int:
        return sum(picture.nbytes for picture in part)

    def joined(self, parts: Sequence[list[np.ndarray]]) -> torch.Tensor:
        pictures, (multiple, pixel) = list(itertools.chain.from_iterable(parts)), self._margin
        largest = (max((picture.shape[axis] for picture in pictures), default=0) for axis in (-2, -1))
        with torch.inference_mode(False):
            leaf = self._pool.take(len(pictures), (*self._outer, *(side + -side % multiple for side in largest)))
        for row, picture in zip(to_numpy(leaf), pictures, strict=True):
            height, width = picture.shape[-2:]
            row[..., :height, :width] = picture
            row[..., :height, width:] = row[..., height:, :] = pixel
        return leaf
