"""Sound as a picture."""

import numpy as np

MOST_CHANNELS = 16
_HEIGHT, _WIDTH = 224, 448
_PAPER, _WAVE = (255, 255, 255), (30, 100, 190)


def wave_of(samples: np.ndarray) -> np.ndarray:
    """Draws `[n]` or `[n, channels]` as `[H, W, 3]`. Each channel has a band, from -1 to 1 or as far as it goes."""
    pixels = np.full((_HEIGHT, _WIDTH, 3), _PAPER, np.uint8)
    if not len(samples):
        return pixels
    samples = np.nan_to_num(samples.reshape(len(samples), -1), posinf=0, neginf=0)
    firsts, peak = np.arange(_WIDTH) * len(samples) // _WIDTH, max(float(np.abs(samples).max()), 1)
    for band, channel in zip(np.array_split(pixels, samples.shape[1]), samples.T, strict=True):
        extremes = np.maximum.reduceat(channel, firsts), np.minimum.reduceat(channel, firsts)
        top, bottom = (np.round((1 - values / peak) / 2 * (len(band) - 1)) for values in extremes)
        lines = np.arange(len(band))[:, None]
        band[(top <= lines) & (lines <= bottom)] = _WAVE
    return pixels
