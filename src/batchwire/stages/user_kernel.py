"""The stage that compiles the user's own function."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np

from batchwire.dtypes import carrier, dtype_name
from batchwire.errors import PlanError
from batchwire.native.jit import Ints, routine
from batchwire.native.memory import array_at
from batchwire.rng import bits
from batchwire.schema import Spec
from batchwire.stages.base import Keys
from batchwire.stages.user import UserStage

_Loop: TypeAlias = Callable[[Ints, Ints, int, Ints, np.random.Generator, int], None]
_STATE_WORDS = 5  # SFC64's three words and its counter, then the half of a draw that it keeps for later


class Kernel(UserStage):
    """Compiles `function(value, rng)` with numba, and runs it on each sample's value without the GIL.

    It changes `value` in place, or returns an array of the same shape and dtype. `value` is a NumPy array: `[H, W, C]`
    for an image, and `[1]` for a scalar. `rng` is a NumPy generator, which starts alike for all keys of one sample.
    Indices are checked, unless `NUMBA_BOUNDSCHECK=0` is set. The function is compiled when the loader is made.

    Args:
        keys: The keys to run on: images, masks, boxes, arrays or ragged ones. By default, every image.

    >>> def drop_a_channel(image, rng):
    ...     image[:, :, rng.integers(0, 3)] = 0
    >>> Kernel(drop_a_channel)
    Kernel(drop_a_channel)
    """

    def __init__(self, function: Callable[..., Any], *, keys: Keys = None) -> None:
        super().__init__(function, keys)
        self._loops: dict[tuple[object, ...], _Loop] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loops": {}}

    def output(self, spec: Spec) -> Spec:
        self._loop(spec)
        return spec

    def run(self, spec: Spec, addresses: Ints, sides: Ints, stream: int, positions: Ints, rows: Ints) -> None:
        """`sides`, `[n, 2]`, starts the shape of each value. Its second column is unused for values of one side."""
        rng = np.random.Generator(np.random.SFC64(0))
        self._loop(spec)(addresses, sides, stream, positions, rng, rng.bit_generator.ctypes.state_address)

    def _loop(self, spec: Spec) -> _Loop:
        if spec.is_object or carrier(spec.dtype).name != dtype_name(spec.dtype) or dtype_name(spec.dtype) == "float16":
            raise PlanError(f"is {spec}, for which numba has no arrays. Use PerSample")
        rest = (spec.channels,) if spec.kind == "image" else spec.shape[2:]
        variant = carrier(spec.dtype), max(len(spec.shape), 1), rest
        if variant not in self._loops:
            self._loops[variant] = _compile(getattr(self.function, "py_func", self.function), *variant)
        return self._loops[variant]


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
def _reseed(state_address: int, stream: int, position: int) -> None:
    state = array_at(state_address, _STATE_WORDS, np.uint64)
    for word in range(3):
        state[word] = bits(bits(stream, position), word)
    state[3], state[4] = 1, 0


def _compile(source: Callable[..., Any], dtype: np.dtype[Any], ndim: int, rest: tuple[Any, ...]) -> _Loop:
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

    def loop(addresses: Ints, sides: Ints, stream: int, positions: Ints, rng: Any, state_address: int) -> None:
        for i in range(len(addresses)):
            shape = ((sides[i, 0], sides[i, 1]) + rest)[:ndim]  # noqa: RUF005 (numba cannot unpack here)
            value = array_at(addresses[i], sides[i, 0] * sides[i, 1] * inner, element).reshape(shape)
            _reseed(state_address, stream, positions[i])
            _keep(value, function(value, rng))

    compiled: _Loop = numba.njit(loop, nogil=True)
    return compiled
