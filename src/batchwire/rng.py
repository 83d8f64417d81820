"""Counter-based randomness: a draw is a function of an RNG key, a position and a count.

Nothing here has state, so a sample gets the same draws in any thread, on any rank, after any resume.
Saved loader state relies on these functions staying as they are.
"""

import functools
import hashlib
import math

import numpy as np

from batchwire.native.jit import Ints, brief_kernel, routine

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 8
_LEAST_SIDE = 16  # A Feistel network on a smaller square reaches some permutations more often than others.


@functools.lru_cache(256)
def rng_key_of(seed: int, epoch: int, purpose: str) -> int:
    """The key of an independent sequence of draws.

    The parts are hashed, so seed 1 at epoch 0 is not seed 0 at epoch 1.
    """
    digest = hashlib.blake2b(f"{seed}/{epoch}/{purpose}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1  # 63 bits: numba then always sees an int64


@routine
def bits(rng_key: int | np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of the SplitMix64 generator seeded with `rng_key`."""
    value = np.uint64(rng_key) + np.uint64(counter + 1) * _GOLDEN
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@routine
def uniform(rng_key: int, position: int, draw: int) -> float:
    """Draw number `draw` of the sample at `position`, in [0, 1)."""
    return float(bits(bits(rng_key, position), draw) >> np.uint64(11)) * 2.0**-53


@routine
def below(rng_key: int, position: int, draw: int, bound: int) -> int:
    """Draw number `draw` of the sample at `position`, as an integer in [0, bound)."""
    return int(uniform(rng_key, position, draw) * bound)


@brief_kernel
def permuted(rng_key: int, positions: Ints, length: int) -> Ints:
    """A Feistel network permutes a square just over `length`. Repeating it until in range permutes the rest."""
    side = max(int(math.sqrt(length)) + 1, _LEAST_SIDE)
    keys = np.empty(_ROUNDS, np.uint64)
    for turn in range(_ROUNDS):
        keys[turn] = bits(rng_key, turn)
    high, low = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        high[i], low[i] = divmod(positions[i], side)
    for key in keys:  # Round by round over all positions, which vectorises.
        for i in range(len(positions)):
            high[i], low[i] = _round(key, high[i], low[i], side)
    for i in range(len(positions)):
        while high[i] * side + low[i] >= length:
            for key in keys:
                high[i], low[i] = _round(key, high[i], low[i], side)
        high[i] = high[i] * side + low[i]
    return high


@routine
def _round(key: np.uint64, high: int, low: int, side: int) -> tuple[int, int]:
    total = high + int(np.int64((bits(key, low) >> np.uint64(32)) * np.uint64(side) >> np.uint64(32)))
    return low, total - side if total >= side else total


@brief_kernel
def uniforms(rng_key: int, positions: Ints, count: int) -> np.ndarray:
    """The first `count` draws of each sample, `[len(positions), count]`."""
    draws = np.empty((len(positions), count), np.float64)
    for i in range(len(positions)):
        for draw in range(count):
            draws[i, draw] = uniform(rng_key, positions[i], draw)
    return draws


def generator(rng_key: int, position: int) -> np.random.Generator:
    """A NumPy generator for Python code that draws for one sample or batch."""
    return np.random.default_rng((rng_key, position))
