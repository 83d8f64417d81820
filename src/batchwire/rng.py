"""Counter-based randomness: a draw is a function of its stream, a position and a count.

Nothing here has state, so a sample gets the same draws in any thread, on any rank, after any resume.
Saved loader state relies on these functions staying as they are.
"""

import hashlib

import numpy as np

from batchwire.jit import routine

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def stream_of(seed: int, epoch: int, purpose: str) -> int:
    """Names an independent stream. The parts are hashed, so seed 1 at epoch 0 is not seed 0 at epoch 1."""
    digest = hashlib.blake2b(f"{seed}/{epoch}/{purpose}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1  # 63 bits: numba then always sees an int64


@routine
def bits(stream: int | np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of the SplitMix64 generator seeded with `stream`."""
    value = np.uint64(stream) + np.uint64(counter + 1) * _GOLDEN
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@routine
def uniform(stream: int, position: int, draw: int) -> float:
    """Draw number `draw` of the sample at `position`, in [0, 1)."""
    return float(bits(bits(stream, position), draw) >> np.uint64(11)) * 2.0**-53


@routine
def below(stream: int, position: int, draw: int, bound: int) -> int:
    """Draw number `draw` of the sample at `position`, as an integer in [0, bound)."""
    return int(uniform(stream, position, draw) * bound)
