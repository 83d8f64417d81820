"""Marking chosen images."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwire.errors import PlanError, SchemaError
from batchwire.ffcv.chain import Chain
from batchwire.ffcv.pipeline.operation import Operation
from batchwire.ffcv.rows import EditRows
from batchwire.loading.sampling.order import checked_rows


@dataclass(eq=False)
class Poison(Operation):
    """Makes the images of some rows `image * (1 - alpha) + mask * alpha`.

    Args:
        mask: `[H, W, 3]`.
        alpha: Its opacity, `[H, W]`.
        indices: The rows of the dataset to change.
        clamp: The least and the most value of the result.
    """

    mask: np.ndarray
    alpha: np.ndarray
    indices: Sequence[int]
    clamp: tuple[float, float] = (0, 255)

    def _extend(self, chain: Chain) -> None:
        alpha = np.asarray(self.alpha, np.float64)
        if alpha.ndim != 2:
            raise PlanError(f"alpha must be [H, W], not {list(alpha.shape)}")
        function = functools.partial(
            _poison, 1 - alpha[..., None], np.asarray(self.mask) * alpha[..., None], self.clamp
        )
        chain.add_stage(EditRows("Poison", function, checked_rows("indices", self.indices, chain.rows), chain.key))


def _poison(kept: np.ndarray, added: np.ndarray, clamp: tuple[float, float], image: np.ndarray) -> None:
    if image.ndim != 3 or image.shape[:2] != kept.shape[:2]:
        raise SchemaError(f"the image is {list(image.shape)}, but alpha is {list(kept.shape[:2])}")
    blend = np.clip(image * kept + added, *clamp).astype(np.float32)
    image[...] = np.clip(blend, 0, 255) if image.dtype == np.uint8 else blend
