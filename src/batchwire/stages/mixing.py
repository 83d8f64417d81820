"""Stages that mix each row of a batch with the row before it. They run in torch, on the batch's device."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch

from batchwire.errors import SchemaError
from batchwire.schema import KeyLike, as_key
from batchwire.stages.base import Keys, Stage


class Mixing(Stage, ABC):
    """Mixes the images of neighbouring rows, and their labels in proportion."""

    random = True
    works_on = frozenset({"batches"})
    images_only: ClassVar[bool] = True
    """Whether a plain array that `keys=` names is taken for an image."""

    def __init__(
        self, alpha: float = 1.0, num_classes: int | None = None, *, labels: KeyLike = "label", keys: Keys = None
    ) -> None:
        super().__init__(keys, alpha=alpha, num_classes=num_classes)
        if min(self._check.numbers("alpha", alpha)) <= 0:
            raise self._check.refusal("alpha", "above 0", alpha)
        self._alpha = self._check.number("alpha", alpha, math.inf)
        self.num_classes = None if num_classes is None else self._check.integer("num_classes", num_classes, 1)
        self.labels = as_key(labels)

    @abstractmethod
    def mix(self, images: list[torch.Tensor], rng: np.random.Generator) -> tuple[list[torch.Tensor], float]:
        """New batches of images, and the share that each row keeps of itself."""


def blend(rows: torch.Tensor, kept: float) -> torch.Tensor:
    """Each row keeps the share `kept` of itself, and takes the rest from the row before."""
    if not rows.dtype.is_floating_point:
        return blend(rows.float(), kept).round_().to(rows.dtype)
    return torch.cat([rows[-1:], rows[:-1]]).lerp_(rows, kept)  # `roll` would lose the memory format.


def one_hot(labels: torch.Tensor, classes: int) -> torch.Tensor:
    labels = labels.long()
    outside = labels[(labels < 0) | (labels >= classes)]
    if len(outside):
        raise SchemaError(f"the label {int(outside[0])} is not one of num_classes={classes}")
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


class MixUp(Mixing):
    """Blends each image and its label with those of the row before, by one random share for the batch.

    Args:
        alpha: The share is drawn from Beta(alpha, alpha).
        num_classes: For integer labels `[B]`, which become float32 `[B, num_classes]`. Labels that are
            probabilities already need none.
        labels: The labels' key.

    >>> MixUp(0.2, num_classes=1000)
    MixUp(alpha=0.2, num_classes=1000)
    """

    images_only = False

    def mix(self, images: list[torch.Tensor], rng: np.random.Generator) -> tuple[list[torch.Tensor], float]:
        kept = rng.beta(self._alpha, self._alpha)
        return [blend(batch, kept) for batch in images], kept


class CutMix(Mixing):
    """Pastes one random rectangle of the row before into each image, and blends the labels by its area.

    The arguments are those of `MixUp`.

    >>> CutMix(num_classes=1000)
    CutMix(alpha=1.0, num_classes=1000)
    """

    def mix(self, images: list[torch.Tensor], rng: np.random.Generator) -> tuple[list[torch.Tensor], float]:
        size = images[0].shape[-2:]
        if any(batch.shape[-2:] != size for batch in images):
            raise SchemaError("the images differ in size. Resize them alike, or name one with keys=")
        reach = math.sqrt(1 - rng.beta(self._alpha, self._alpha)) / 2
        down, across = (_around(int(rng.integers(side)), int(reach * side), side) for side in size)
        mixed = [batch.clone() for batch in images]
        for target, batch in zip(mixed, images, strict=True):
            target[..., down, across] = batch[..., down, across].roll(1, 0)
        return mixed, 1 - (down.stop - down.start) * (across.stop - across.start) / size.numel()


def _around(centre: int, reach: int, side: int) -> slice:
    return slice(max(centre - reach, 0), min(centre + reach, side))
