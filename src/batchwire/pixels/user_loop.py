"""The compiled loop that runs a user's function on each sample's value, in place and without the GIL."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np

from batchwire.errors import PlanError
from batchwire.native.jit import Ints, routine
from batchwire.native.memory import array_at, bytes_at
from batchwire.rng import bits

Loop: TypeAlias = Callable[[Ints, Ints, int, Ints], None]
"""It is given the values' addresses, the first two sides of each, `[n, 2]`, an RNG key and the samples' positions."""

_STATE_WORDS = 5  # SFC64's three words and its counter, then the half of a draw that it keeps for later


@routine
def _keep(value: Any, result: Any) -> None:
    if result is not None:
        if result.shape != value.shape:
            raise ValueError("the function returned another shape. Use PerSample for that")
        # A copy, since it may be a view of `value`. Slice assignment would take seconds to compile.
        target, source = value.reshape(-1), result.copy().reshape(-1)
        for j in range(len(target)):
            target[j] = source[j]


@routine
def _reseed(state_address: int, rng_key: int, position: int) -> None:
    state = array_at(state_address, _STATE_WORDS, np.uint64)
    for word in range(3):
        state[word] = bits(bits(rng_key, position), word)
    state[3], state[4] = 1, 0


def value_at(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """One sample's value in place, for a function that runs in plain Python. It does not keep the memory alive."""
    return bytes_at(address, int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)


def compile_loop(source: Callable[..., Any], dtype: np.dtype[Any], ndim: int, rest: tuple[Any, ...]) -> Loop:
    """Compiles `source(value, rng)` for values with `ndim` sides, of which `rest` are those after the first two."""
    given = numba.typeof(np.empty((1,) * ndim, dtype))
    try:
        function = numba.njit(source, nogil=True, boundscheck=True)
        function.compile((given, numba.typeof(np.random.default_rng(0))))
    except Exception as error:
        raise PlanError(
            f"is given to function(value, rng) as {given}, which numba cannot compile. Mend the function, or use "
            f"PerSample for plain Python. numba says:\n{error}"
        ) from None
    returned = function.nopython_signatures[0].return_type
    if returned != numba.none and (getattr(returned, "dtype", None), getattr(returned, "ndim", 0)) != (
        given.dtype,
        ndim,
    ):
        raise PlanError(f"is {given}, but the function returns {returned}. Return the same type, or always nothing")
    element, inner = dtype.type, int(np.prod(rest))

    def loop(addresses: Ints, sides: Ints, rng_key: int, positions: Ints, rng: Any, state_address: int) -> None:
        for i in range(len(addresses)):
            shape = ((sides[i, 0], sides[i, 1]) + rest)[:ndim]  # noqa: RUF005 (numba cannot unpack here)
            value = array_at(addresses[i], sides[i, 0] * sides[i, 1] * inner, element).reshape(shape)
            _reseed(state_address, rng_key, positions[i])
            _keep(value, function(value, rng))

    compiled = numba.njit(loop, nogil=True)

    def run(addresses: Ints, sides: Ints, rng_key: int, positions: Ints) -> None:
        rng = np.random.Generator(np.random.SFC64(0))
        compiled(addresses, sides, rng_key, positions, rng, rng.bit_generator.ctypes.state_address)

    return run
