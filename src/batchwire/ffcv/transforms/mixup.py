"""Mixup. Its operations are in different pipelines, and agree because each draws from the batch's one seed."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

from batchwire.errors import PlanError, SchemaError
from batchwire.ffcv.chain import Call, Chain
from batchwire.ffcv.pipeline.operation import Operation
from batchwire.stages.mixing import one_hot


@dataclass(eq=False)
class _Mixup(Operation):
    alpha: float
    same_lambda: bool

    def _settings(self, chain: Chain) -> tuple[float, bool]:
        if not 0 < self.alpha < math.inf:
            raise PlanError(f"alpha must be above 0, not {self.alpha!r}")
        settings = float(self.alpha), bool(self.same_lambda)
        chain.mixups.add(settings)
        return settings


class ImageMixup(_Mixup):
    """Blends each image with the one before it in the batch. It keeps a share `lambda` of its own.

    Args:
        alpha: `lambda` is drawn from Beta(alpha, alpha).
        same_lambda: Whether one draw serves the whole batch.
    """

    def _extend(self, chain: Chain) -> None:
        chain.add_call(Call("ImageMixup", functools.partial(_mix_images, *self._settings(chain)), seeded=True))


class LabelMixup(_Mixup):
    """Gives float32 `[B, 3]`: each label, the one before it, and the `lambda` of `ImageMixup` with these arguments."""

    def _extend(self, chain: Chain) -> None:
        chain.add_call(Call("LabelMixup", functools.partial(_mix_labels, *self._settings(chain)), seeded=True))


@dataclass(eq=False)
class MixupToOneHot(Operation):
    """Makes the `[B, 3]` of `LabelMixup` into probabilities, `[B, num_classes]`."""

    num_classes: int

    def _extend(self, chain: Chain) -> None:
        chain.add_call(Call("MixupToOneHot", functools.partial(_probabilities, self.num_classes)))


def _lambdas(alpha: float, same: bool, batch: torch.Tensor, seed: int) -> torch.Tensor:
    draws = np.random.default_rng(seed).beta(alpha, alpha, 1 if same else len(batch))
    return torch.from_numpy(draws.astype(np.float32)).to(batch.device, non_blocking=True).expand(len(batch))


def _mix_images(alpha: float, same: bool, images: torch.Tensor, seed: int) -> torch.Tensor:
    floats = images.to(torch.promote_types(images.dtype, torch.float32))
    mixed = torch.empty_like(floats)  # `roll` would lose the memory format.
    mixed[1:], mixed[:1] = floats[:-1], floats[-1:]
    kept = _lambdas(alpha, same, floats, seed).to(floats.dtype)
    mixed.lerp_(floats, kept.reshape(len(floats), *[1] * (floats.ndim - 1)))
    return (mixed if images.is_floating_point() else mixed.round_()).to(images.dtype)


def _mix_labels(alpha: float, same: bool, labels: torch.Tensor, seed: int) -> torch.Tensor:
    if labels.shape[1:].numel() != 1:
        raise SchemaError(f"it needs one label a sample, not {list(labels.shape[1:])}. ImageMixup blends any array")
    flat = labels.flatten().float()
    return torch.stack([flat, flat.roll(1), _lambdas(alpha, same, flat, seed)], 1)


def _probabilities(classes: int, mixed: torch.Tensor) -> torch.Tensor:
    if mixed.shape[1:] != (3,):
        raise SchemaError(f"it needs samples of shape [3], not {list(mixed.shape[1:])}. Put LabelMixup before it")
    pairs = one_hot(mixed[:, :2].flatten(), classes).view(len(mixed), 2, classes).to(mixed.dtype)
    return pairs[:, 1].lerp(pairs[:, 0], mixed[:, 2:])
