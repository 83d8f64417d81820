"""From the values that a model sees back to colours."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from batchwire.loading.planning.plan import Plan
from batchwire.loading.steps.batch import LateConversion
from batchwire.loading.steps.pictures import Render
from batchwire.schema import Key
from batchwire.stages.conversion import Affine

_TOLERANCE = 0.02
"""How far outside the range of colours a value may be, for the rounding of half precision."""
_LEAST_IN_RANGE = 0.8
"""The noise of `RandomErasing` is partly outside the range of colours."""


def conversions(plan: Plan) -> dict[Key, Affine]:
    """What a plan does to the values of each key, all told."""
    found: dict[Key, Affine] = {}
    for key, affine in _in_order(plan):
        found[key] = found[key].then(affine) if key in found else affine
    return {key: affine for key, affine in found.items() if (set(affine.scale), set(affine.shift)) != ({1}, {0})}


def _in_order(plan: Plan) -> Iterator[tuple[Key, Affine]]:
    for step in plan.steps:
        if isinstance(step, Render) and step.final:
            yield step.key, Affine(step.result.dtype, tuple(step.finish.scale), tuple(step.finish.shift))
    for tail in [*plan.before_transfer, *plan.after_transfer]:
        yield tail.key, tail.cast.affine
    for late in (step for step in plan.batch_steps if isinstance(step, LateConversion)):
        for key, spec in plan.schema.specs.items():
            if spec.kind == "image" and key in late.keys:
                yield key, late.stage.affine(replace(spec, dtype=torch.float32))


def as_colours(images: Sequence[np.ndarray], conversion: Affine | None) -> list[np.ndarray]:
    """Images `[C, H, W]` of one key as uint8 `[H, W, 3 or 4]`, all on one scale.

    Values that fit neither 0..1 nor 0..255 once the conversion is undone are stretched from black to white.
    """
    if images[0].dtype != np.uint8:
        values = [_undone(image, conversion) for image in images]
        low, high = _range(values, conversion is not None)
        scaled = (np.nan_to_num((image - low) * (255 / (high - low or 1))) for image in values)
        images = [image.clip(0, 255).round().astype(np.uint8) for image in scaled]
    return [np.ascontiguousarray(image[_shown(len(image))].transpose(1, 2, 0)) for image in images]


def _shown(channels: int) -> list[int]:
    return [0, 0, 0] if channels < 3 else [0, 1, 2, 3] if channels == 4 else [0, 1, 2]


def _undone(image: np.ndarray, conversion: Affine | None) -> np.ndarray:
    values = image.astype(np.float32)
    if conversion is None or not {len(conversion.scale), len(conversion.shift)} <= {1, len(image)}:
        return values
    scale, shift = (np.array(terms, np.float32)[:, None, None] for terms in (conversion.scale, conversion.shift))
    return np.asarray((values - shift) / scale)


def _range(images: Sequence[np.ndarray], undone: bool) -> tuple[float, float]:
    values = np.concatenate([image[np.isfinite(image)] for image in images])
    if not values.size:
        return 0, 1

    def share_under(white: int) -> float:
        return float(np.mean((values >= -_TOLERANCE * white) & (values <= (1 + _TOLERANCE) * white)))

    if share_under(1) == 1:
        return 0, 1
    if (share_under(255) >= _LEAST_IN_RANGE) if undone else (share_under(255) == 1 and values.min() >= 0):
        return 0, 255
    return float(values.min()), float(values.max())
