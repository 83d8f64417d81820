"""Stages that change the colours of uint8 images of 1 or 3 channels."""

import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from batchwire.native.jit import Ints, Records
from batchwire.pixels.programs import BLUR, BRIGHTNESS, CONTRAST, HUE, NOTHING, SATURATION, SOLARIZE
from batchwire.schema import Spec
from batchwire.stages.base import Keys
from batchwire.stages.images import Retouching, between

Spread: TypeAlias = float | Sequence[float] | None


class ColorJitter(Retouching):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness: The range of its factor: `(least, most)`, or one number for the most distance from 1.
        contrast: Likewise.
        saturation: Likewise.
        hue: The range of its shift, in turns from -0.5 to 0.5, or one number for the most distance from 0.

    >>> ColorJitter(0.4, 0.4, hue=0.1)
    ColorJitter(brightness=0.4, contrast=0.4, hue=0.1)
    """

    random = True
    slots, draws = 4, 8

    def __init__(
        self,
        brightness: Spread = None,
        contrast: Spread = None,
        saturation: Spread = None,
        hue: Spread = None,
        *,
        keys: Keys = None,
    ) -> None:
        factors = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        super().__init__(keys, **factors, hue=hue)
        ranges = [self._check.spread(name, 0 if value is None else value, 1, 0) for name, value in factors.items()]
        ranges.append(self._check.spread("hue", 0 if hue is None else hue, 0, -0.5, 0.5))
        self._least, self._most = np.transpose(ranges)
        idle = (self._least == self._most) & (self._least == (1, 1, 1, 0))
        self._codes = np.where(idle, NOTHING, (BRIGHTNESS, CONTRAST, SATURATION, HUE))

    def write(self, ops: Records, draws: np.ndarray, sizes: Ints) -> None:
        order = np.argsort(draws[:, 4:], axis=1)
        ops["code"] = self._codes[order]
        ops["amount"] = between((self._least[order], self._most[order]), draws[:, :4])


class Grayscale(Retouching):
    """Makes each image grey, with `num_output_channels` equal channels: 1 or 3.

    >>> Grayscale(3)
    Grayscale(num_output_channels=3)
    """

    def __init__(self, num_output_channels: int = 1, *, keys: Keys = None) -> None:
        super().__init__(keys, num_output_channels=num_output_channels)
        if num_output_channels not in (1, 3):
            raise self._check.refusal("num_output_channels", "1 or 3", num_output_channels)
        self._channels = int(num_output_channels)

    def output(self, spec: Spec) -> Spec:
        return replace(spec, shape=(*spec.shape[:-3], self._channels, *spec.shape[-2:]))

    def write(self, ops: Records, draws: np.ndarray, sizes: Ints) -> None:
        ops["code"] = SATURATION


class RandomGrayscale(Retouching):
    """Makes each image grey with probability `p`. It keeps its number of channels.

    >>> RandomGrayscale(0.2)
    RandomGrayscale(p=0.2)
    """

    random = True
    draws = 1

    def __init__(self, p: float = 0.1, *, keys: Keys = None) -> None:
        super().__init__(keys, p=p)
        self._p = self._check.number("p", p)

    def write(self, ops: Records, draws: np.ndarray, sizes: Ints) -> None:
        ops["code"] = np.where(draws < self._p, SATURATION, NOTHING)


class RandomSolarize(Retouching):
    """With probability `p`, inverts the values that are at least `threshold`, which is from 0 to 255.

    >>> RandomSolarize(128, p=0.2)
    RandomSolarize(threshold=128, p=0.2)
    """

    random = True
    draws = 1

    def __init__(self, threshold: float, p: float = 0.5, *, keys: Keys = None) -> None:
        super().__init__(keys, threshold=threshold, p=p)
        self._threshold, self._p = self._check.number("threshold", threshold, 255), self._check.number("p", p)

    def write(self, ops: Records, draws: np.ndarray, sizes: Ints) -> None:
        ops["code"], ops["amount"] = np.where(draws < self._p, SOLARIZE, NOTHING), self._threshold


class GaussianBlur(Retouching):
    """Blurs each image.

    Args:
        kernel_size: One odd side, or `(width, height)`.
        sigma: The standard deviation in pixels, or the range to draw it from.

    >>> GaussianBlur(23)
    GaussianBlur(kernel_size=23, sigma=(0.1, 2.0))
    """

    random = True
    draws = 1

    def __init__(
        self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0), *, keys: Keys = None
    ) -> None:
        super().__init__(keys, kernel_size=kernel_size, sigma=sigma)
        self._sides = self._check.size("kernel_size", kernel_size)
        if not all(side % 2 for side in self._sides):
            raise self._check.refusal("kernel_size", "odd", kernel_size)
        self._sigma = self._check.positive_range("sigma", (sigma, sigma) if isinstance(sigma, numbers.Real) else sigma)

    def write(self, ops: Records, draws: np.ndarray, sizes: Ints) -> None:
        ops["code"], ops["amount"] = BLUR, between(self._sigma, draws)
        ops["radius_x"], ops["radius_y"] = (side // 2 for side in self._sides)
